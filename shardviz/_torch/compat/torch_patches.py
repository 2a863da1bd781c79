"""The places in torch and transformers where a call can be caught that no mode ever sees."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import torch
import torch.utils.checkpoint

from shardviz._compat.patches import Replacement, ScopedPatch
from shardviz._compat.torchax_tensors import is_on_jax
from shardviz._torch.compat import torch_functions, transformers_masks

Function = Callable[..., Any]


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
    yield torch_functions.replacement(
        overrides.function, lambda *args: is_hooked() and _is_traced(*args)
    )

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
    if makers := transformers_masks.mask_makers():
        yield ScopedPatch.MASKS, makers, "sdpa", transformers_masks.describing(makers["sdpa"])
