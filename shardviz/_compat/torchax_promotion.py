"""In torch, a tensor of no dimensions widens no other of its kind. In torchax it does."""

from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import torch

from shardviz._compat.aten_ops import Args, Kwargs, is_aten, is_elementwise
from shardviz._compat.torchax_tensors import is_on_jax, wrap

_KINDS = jnp.integer, jnp.floating, jnp.complexfloating
_UNTAGGED = {torch.ops.aten.floor_divide.default, torch.ops.aten.rsub.Tensor}


def as_in_torch(op: Any, args: Args, kwargs: Kwargs, result: Any) -> Any:
    """Else a learnt float32 scale would make all later bfloat16 activations float32."""
    if not (is_aten(op) and (is_elementwise(op) or op in _UNTAGGED) and is_on_jax(result)):
        return result
    arrays = [value.jax() for value in (*args, *kwargs.values()) if is_on_jax(value)]
    if all(each.ndim for each in arrays):
        return result
    array = result.jax()
    dtypes = [each.dtype for each in arrays if each.ndim and _kind(each) == _kind(array)]
    dtype = reduce(jnp.promote_types, dtypes) if dtypes else array.dtype
    return result if dtype == array.dtype else wrap(array.astype(dtype))


def _kind(array: jax.Array) -> list[bool]:
    return [jnp.issubdtype(array.dtype, kind) for kind in _KINDS]
