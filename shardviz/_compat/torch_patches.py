"""The places in torch and transformers where a call can be caught that no mode ever sees."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import torch
import torch.utils.checkpoint

from shardviz._compat import torch_functions, transformers_masks
from shardviz._compat.torchax_tensors import is_on_jax

Function = Callable[..., Any]


class Mends(NamedTuple):
    """Each takes over where its arguments are traced."""

    function: Function
    """Gets an autograd.Function and its arguments."""
    checkpoint: Function
    """Gets a function, its arguments and its keywords."""
    averaging_batch_norm: Function


def _is_traced(*values: object) -> bool:
    return any(is_on_jax(value) and isinstance(value.jax(), jax.core.Tracer) for value in values)


def replacements(mends: Mends, is_hooked: Callable[[], bool]) -> Iterator[tuple[Any, str, Any]]:
    """What to put where, as an owner or a dict, a name and a value."""
    yield torch_functions.replacement(
        mends.function, lambda *args: is_hooked() and _is_traced(*args)
    )

    # checkpoint may have been looked up long ago, but it calls what it finds under this name.
    plain = torch.utils.checkpoint.checkpoint.__wrapped__  # type: ignore[attr-defined]
    theirs = vars(plain).get("__dynamo_disable", plain)

    def checkpoint(function: Function, *args: Any, **kwargs: Any) -> Any:
        if not (is_hooked() and _is_traced(*jax.tree.leaves((args, kwargs)))):
            return theirs(function, *args, **kwargs)
        options = {"preserve_rng_state", *plain.__kwdefaults__}
        return mends.checkpoint(
            function, args, {k: v for k, v in kwargs.items() if k not in options}
        )

    yield plain, "__dynamo_disable", checkpoint

    norm = torch.nn.modules.batchnorm._BatchNorm

    def forward(module: Any, input: torch.Tensor, theirs: Function = norm.forward) -> Any:
        is_averaging = module.momentum is None and module.training and module.track_running_stats
        if not (is_averaging and is_hooked() and _is_traced(input)):
            return theirs(module, input)
        module._check_input_dim(input)
        return mends.averaging_batch_norm(module, input)

    yield norm, "forward", forward

    transformer = torch.nn.modules.transformer

    def detect(
        mask: Any, *args: Any, theirs: Function = transformer._detect_is_causal_mask
    ) -> bool:
        """It is only a hint, for which torch would compare the mask's values."""
        return args[:1] == (True,) if _is_traced(mask) else theirs(mask, *args)

    yield transformer, "_detect_is_causal_mask", detect
    if makers := transformers_masks.mask_makers():
        yield makers, "sdpa", transformers_masks.describing(makers["sdpa"])
