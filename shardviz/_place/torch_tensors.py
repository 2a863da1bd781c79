"""Converts between torch tensors and arrays."""

from typing import Any

import jax
import jax.numpy as jnp
import torch
import torchax

from shardviz._compat import torch_internals
from shardviz._read.torch_tensors import NOTE_ATTRIBUTE
from shardviz._records.tensor import TensorLayout

_SAME_WIDTH = {1: torch.uint8, 2: torch.int16}


def jax_dtype(dtype: torch.dtype) -> Any:
    return jnp.dtype(str(dtype).removeprefix("torch."))


def is_on_jax(tensor: Any) -> bool:
    return torch_internals.is_torchax_tensor(tensor) or torch_internals.is_torchax_view(tensor)


def array_of(tensor: Any) -> Any:
    """A torchax tensor's JAX array, or a NumPy view of any other tensor."""
    if is_on_jax(tensor):
        return tensor.jax()
    with torch_internals.plain_torch():
        host = tensor.detach().cpu().resolve_conj().resolve_neg()
        # NumPy lacks bfloat16 and float8, so narrow types cross as plain bits.
        bits = host.view(_SAME_WIDTH.get(host.dtype.itemsize, host.dtype))
        return bits.numpy().view(jax_dtype(host.dtype))


def replacement(original: Any, array: jax.Array, in_place: bool = False) -> Any:
    """A torchax tensor that can stand in for `original`: a parameter if it is one, and so on."""
    if in_place and torch_internals.is_torchax_tensor(original):
        # The same object, so that optimizers and wrappers that refer to it stay valid.
        torch_internals.set_array(original, array)
        return original
    with torch_internals.plain_torch():
        tensor = torchax.tensor.Tensor(array, torchax.default_env(), original.requires_grad)
        if isinstance(original, torch.nn.Parameter):
            tensor = torch.nn.Parameter(tensor, original.requires_grad)
    if not is_on_jax(original):
        vars(tensor).update(vars(original))
    return tensor


def record_note(tensor: Any, layout: TensorLayout) -> None:
    """Keeps the sharder's reason with the tensor, where `show` will find it."""
    vars(tensor).pop(NOTE_ATTRIBUTE, None)
    if layout.note:
        vars(tensor)[NOTE_ATTRIBUTE] = (layout.placement, layout.note)
