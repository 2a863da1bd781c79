"""The places in torch and transformers where a call can be caught that no mode ever sees."""

import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import torch
import torch.utils.checkpoint
from torch.autograd.function import FunctionCtx, FunctionMeta, _SingleLevelFunction

from shardviz._compat.patches import Replacement, ScopedPatch
from shardviz._compat.torchax_tensors import is_on_jax
from shardviz._torch.compat import transformers_hooks

Function = Callable[..., Any]


class _Thread(threading.local):
    had_gradients: bool | None = None
    """Set while torch's own `apply` is on its way to `forward`."""


_thread = _Thread()


def replacement(apply: Function, is_ours: Callable[..., bool]) -> Replacement:
    """What to put where, so that `apply(function, args)` takes the calls whose arguments are ours.

    Replacing `Function.apply` wouldn't do, because it may have been looked up long ago.
    """
    if not isinstance(vars(torch.autograd.Function)["apply"], classmethod):
        look_up = _catching_forward(apply, is_ours)
        return ScopedPatch.AUTOGRAD_FUNCTIONS, FunctionMeta, "__getattribute__", look_up

    def parents_apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        if not kwargs and is_ours(*args):
            return apply(cls, args)
        return super(_SingleLevelFunction, cls).apply(*args, **kwargs)

    return ScopedPatch.AUTOGRAD_FUNCTIONS, _SingleLevelFunction, "apply", classmethod(parents_apply)


def _catching_forward(apply: Function, is_ours: Callable[..., bool]) -> Function:
    """From torch 2.14 `apply` is written in C, and all that shows is what it asks of the class.

    It asks for the class of the context, turns gradients off, and then asks for `forward`.
    """

    def look_up(cls: Any, name: str) -> Any:
        found = type.__getattribute__(cls, name)
        if name == "_backward_cls":
            _thread.had_gradients = torch.is_grad_enabled()
        if name != "forward" or _thread.had_gradients is None:
            return found
        had_gradients, _thread.had_gradients = _thread.had_gradients, None

        def forward(*args: Any, **kwargs: Any) -> Any:
            if not is_ours(*args, *kwargs.values()):
                return found(*args, **kwargs)
            context = args[0] if args and isinstance(args[0], FunctionCtx) else None
            inputs = _by_position(found, args, kwargs)[context is not None :]
            with torch.set_grad_enabled(had_gradients):
                result = apply(cls, inputs)
            if context is not None:  # or torch would put a view without gradients in their place
                results = result if isinstance(result, tuple) else (result,)
                context.mark_dirty(*(r for r in results if any(r is arg for arg in inputs)))
            return result

        return forward

    return look_up


def _by_position(forward: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not kwargs:
        return args
    bound = inspect.signature(forward).bind(*args, **kwargs)
    bound.apply_defaults()
    if bound.kwargs:
        raise TypeError(
            f"{forward.__qualname__} takes {', '.join(bound.kwargs)} only by keyword, which an "
            "autograd.Function can't do on JAX. Make it a positional parameter."
        )
    return bound.args


class Overrides(NamedTuple):
    """Each takes over where its arguments are traced."""

    function: Function
    """Gets an autograd.Function and its arguments."""
    checkpoint: Function
    """Gets a function, its arguments and its keywords."""
    averaging_batch_norm: Function


def _is_traced(*values: object) -> bool:
    return any(is_on_jax(value) and isinstance(value.jax(), jax.core.Tracer) for value in values)


def replacements(overrides: Overrides, is_hooked: Callable[[], bool]) -> Iterator[Replacement]:
    yield replacement(overrides.function, lambda *args: is_hooked() and _is_traced(*args))

    # checkpoint may have been looked up long ago, but it calls what it finds under this name.
    plain = torch.utils.checkpoint.checkpoint.__wrapped__  # type: ignore[attr-defined]
    original = vars(plain).get("__dynamo_disable", plain)

    def checkpoint(function: Function, *args: Any, **kwargs: Any) -> Any:
        if not (is_hooked() and _is_traced(*jax.tree.leaves((args, kwargs)))):
            return original(function, *args, **kwargs)
        options = {"preserve_rng_state", *plain.__kwdefaults__}
        return overrides.checkpoint(
            function, args, {k: v for k, v in kwargs.items() if k not in options}
        )

    yield ScopedPatch.CHECKPOINT, plain, "__dynamo_disable", checkpoint

    norm = torch.nn.modules.batchnorm._BatchNorm

    def forward(module: Any, input: torch.Tensor, original: Function = norm.forward) -> Any:
        is_averaging = module.momentum is None and module.training and module.track_running_stats
        if not (is_averaging and is_hooked() and _is_traced(input)):
            return original(module, input)
        module._check_input_dim(input)
        return overrides.averaging_batch_norm(module, input)

    yield ScopedPatch.BATCH_NORM, norm, "forward", forward

    transformer = torch.nn.modules.transformer

    def detect(
        mask: Any, *args: Any, original: Function = transformer._detect_is_causal_mask
    ) -> bool:
        """It is only a hint, for which torch would compare the mask's values."""
        return args[:1] == (True,) if _is_traced(mask) else original(mask, *args)

    yield ScopedPatch.CAUSAL_HINT, transformer, "_detect_is_causal_mask", detect
    if makers := transformers_hooks.mask_makers():
        yield ScopedPatch.MASKS, makers, "sdpa", transformers_hooks.describing(makers["sdpa"])
