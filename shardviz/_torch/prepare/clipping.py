"""Has `clip_grad_norm_` run two programs, where torch would run two ops for each gradient."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import torch

from shardviz._compat import torch_internals
from shardviz._compat.torch_modes import past_subclasses
from shardviz._torch.compat import jax_precision, torch_dynamo
from shardviz._torch.ops.inplace import aliases
from shardviz._torch.prepare.tensors.mesh_tensor import MeshTensor, gradient_of


@cache
def install() -> None:
    torch_internals.wrap_clipping(_total_norm, _clip)


def _are_on_one_mesh(tensors: list[Any]) -> bool:
    is_ours = all(isinstance(tensor, MeshTensor) for tensor in tensors)
    return is_ours and len({getattr(t.jax().sharding, "mesh", None) for t in tensors}) == 1


@partial(jax.jit, static_argnums=1)
def _norm(arrays: list[jax.Array], order: float) -> jax.Array:
    def norm(array: jax.Array) -> jax.Array:
        size = jnp.abs(array.astype(jnp.promote_types(array.dtype, jnp.float32)))
        return size.max(initial=0) if order == jnp.inf else (size**order).sum() ** (1 / order)

    return norm(jnp.stack(list(map(norm, arrays)))).astype(jnp.result_type(*arrays))


@torch_dynamo.skipped
def _total_norm(original: Callable[..., Any], tensors: Any, order: float = 2.0, *rest: Any) -> Any:
    tensors = [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)
    if not (_are_on_one_mesh(tensors) and float(order) > 0):
        return original(tensors, order, *rest)
    arrays = [tensor.jax() for tensor in tensors]
    with jax_precision.keeping(arrays):
        total_norm = MeshTensor.of(_norm(arrays, float(order)))
    if rest[:1] == (True,) and not math.isfinite(total_norm.item()):
        return original([total_norm.cpu()], order, *rest)  # which raises
    return total_norm


@jax.jit
def _clipped(arrays: list[jax.Array], max_norm: float, total_norm: jax.Array) -> list[jax.Array]:
    wide = total_norm.astype(jnp.promote_types(total_norm.dtype, jnp.float32))
    factor = jnp.minimum(max_norm / (wide + 1e-6), 1)
    return [(array * factor).astype(array.dtype) for array in arrays]


@torch_dynamo.skipped
def _clip(
    original: Callable[..., Any], parameters: Any, max_norm: float, total_norm: Any, *rest: Any
) -> None:
    parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    if not all(isinstance(parameter, MeshTensor) for parameter in parameters):
        return original(parameters, max_norm, total_norm, *rest)
    with past_subclasses():
        grads = [grad for grad in map(gradient_of, parameters) if grad is not None]
    if not (_are_on_one_mesh(grads) and isinstance(total_norm, MeshTensor)):
        return original(parameters, max_norm, total_norm, *rest)
    arrays = [grad.jax() for grad in grads]
    with jax_precision.keeping(arrays):
        clipped = _clipped(arrays, float(max_norm), total_norm.jax())
    for grad, array in zip(grads, clipped, strict=True):
        aliases.rebind(grad, array)
    return None
