"""Has `clip_grad_norm_` run two programs, where torch would run two ops for each gradient."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import torch

from shardviz._compat import jax_precision, torch_dynamo, torch_internals
from shardviz._compat.torch_subclasses import past_subclasses
from shardviz._prepare.tensors import Resident, gradient_of
from shardviz._runtime.inplace import aliases


@cache
def install() -> None:
    torch_internals.wrap_clipping(_total_norm, _clip)


def _are_resident(tensors: list[Any]) -> bool:
    """All on one mesh."""
    is_ours = all(isinstance(tensor, Resident) for tensor in tensors)
    return is_ours and len({getattr(t.jax().sharding, "mesh", None) for t in tensors}) == 1


@partial(jax.jit, static_argnums=1)
def _norm(arrays: list[jax.Array], order: float) -> jax.Array:
    def norm(array: jax.Array) -> jax.Array:
        size = jnp.abs(array.astype(jnp.promote_types(array.dtype, jnp.float32)))
        return size.max(initial=0) if order == jnp.inf else (size**order).sum() ** (1 / order)

    return norm(jnp.stack(list(map(norm, arrays)))).astype(jnp.result_type(*arrays))


@torch_dynamo.skipped
def _total_norm(theirs: Callable[..., Any], tensors: Any, order: float = 2.0, *rest: Any) -> Any:
    tensors = [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)
    if not (_are_resident(tensors) and float(order) > 0):
        return theirs(tensors, order, *rest)
    arrays = [tensor.jax() for tensor in tensors]
    with jax_precision.keeping(arrays):
        total = Resident.of(_norm(arrays, float(order)))
    if rest[:1] == (True,) and not math.isfinite(total.item()):
        return theirs([total.cpu()], order, *rest)  # which raises
    return total


@jax.jit
def _clipped(arrays: list[jax.Array], most: float, total: jax.Array) -> list[jax.Array]:
    wide = total.astype(jnp.promote_types(total.dtype, jnp.float32))
    factor = jnp.minimum(most / (wide + 1e-6), 1)
    return [(array * factor).astype(array.dtype) for array in arrays]


@torch_dynamo.skipped
def _clip(theirs: Callable[..., Any], parameters: Any, most: float, total: Any, *rest: Any) -> None:
    parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    if not all(isinstance(parameter, Resident) for parameter in parameters):
        return theirs(parameters, most, total, *rest)
    with past_subclasses():
        grads = [grad for grad in map(gradient_of, parameters) if grad is not None]
    if not (_are_resident(grads) and isinstance(total, Resident)):
        return theirs(parameters, most, total, *rest)
    arrays = [grad.jax() for grad in grads]
    with jax_precision.keeping(arrays):
        clipped = _clipped(arrays, float(most), total.jax())
    for grad, array in zip(grads, clipped, strict=True):
        aliases.rebind(grad, array)
    return None
