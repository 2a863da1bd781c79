"""Catches the calls of a `torch.autograd.Function`, which no mode ever sees."""

import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import FunctionCtx, FunctionMeta, _SingleLevelFunction

from shardviz._compat.patches import Replacement, ScopedPatch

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
