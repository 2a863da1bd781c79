"""Stand-ins for the tensor attributes that torchax defines itself, and so never dispatches."""

import copy
from typing import Any

import jax
import jax.numpy as jnp
import torch

from shardviz._compat import torchax_tensors
from shardviz._compat.torch_modes import plain_torch
from shardviz._compat.torchax_tensors import JaxTensor, is_on_jax, wrap
from shardviz._sharding.torch_conversion import array_of
from shardviz._torch.ops.inplace import aliases, resharding, writes


def _detach(tensor: JaxTensor) -> JaxTensor:
    geometry = aliases.link_of(tensor).geometry
    return aliases.view(tensor, geometry, jax.lax.stop_gradient(tensor.jax()), detached=True)


def _flatten(tensor: JaxTensor, start_dim: int = 0, end_dim: int = -1) -> JaxTensor:
    link = aliases.link_of(tensor)
    with plain_torch():
        geometry = link.geometry.flatten(start_dim, end_dim)
        shape = tuple(geometry.shape)
    return aliases.view(tensor, geometry, tensor.jax().reshape(shape))


def set_data(tensor: JaxTensor, source: object) -> None:
    """As in torch, the shape and dtype are the source's. The layout stays."""
    if not isinstance(source, torch.Tensor):
        raise TypeError(f"A tensor's data has to be a tensor, not {type(source).__name__}.")
    values = array_of(source)
    placed = resharding.laid_out_as(values, tensor.jax())
    stays = resharding.sharding_of(values) == resharding.sharding_of(placed)
    # A whole tensor of another sharding is let go, or it would stay as a hidden second copy.
    is_part = is_on_jax(source) and aliases.is_part(source)
    aliases.become(tensor, source if is_on_jax(source) and (stays or is_part) else wrap(placed))
    torchax_tensors.store(tensor, placed)


def _assign_data(tensor: JaxTensor, source: object) -> None:
    """Gradients still go to the tensor, and not to the source."""
    old = tensor.jax()
    set_data(tensor, source)
    if (old.shape, old.dtype) == ((new := tensor.jax()).shape, new.dtype):
        torchax_tensors.store(tensor, aliases.unseen_by_grad(old, new))


def swap(a: JaxTensor, b: JaxTensor) -> None:
    first = _detach(a)
    set_data(a, b)
    set_data(b, first)


def _deepcopy(tensor: JaxTensor, memo: dict[int, Any]) -> JaxTensor:
    twin = wrap(resharding.laid_out_as(jnp.array(tensor.jax()), tensor.jax()))
    memo[id(tensor)] = twin.requires_grad_(tensor.requires_grad)
    vars(twin).update(copy.deepcopy(torchax_tensors.added_attributes(tensor), memo))
    return twin


ATTRIBUTES = {
    # PEFT copies its modules_to_save, and torchax fails on trying to copy its environment too.
    "__deepcopy__": _deepcopy,
    "__setitem__": writes.assign,
    "data": property(_detach, _assign_data),
    "detach": _detach,
    "flatten": _flatten,
    # torchax says True, which makes torch.nn.init and load_state_dict skip the tensor or warn.
    "is_meta": property(lambda tensor: False),
    # torchax's casts the tensor itself.
    "type_as": lambda tensor, other: tensor.to(other.dtype),
}
