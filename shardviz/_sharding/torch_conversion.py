"""Converts between torch tensors and arrays."""

import gc
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.experimental import multihost_utils

from shardviz._compat import torch_internals, torchax_tensors
from shardviz._compat.torch_modes import plain_torch
from shardviz._compat.torchax_tensors import JaxTensor, is_on_jax
from shardviz._core.tensor import TensorLayout
from shardviz._inspect.read.objects import Found
from shardviz._inspect.read.torch_tensors import NOTE_ATTRIBUTE
from shardviz._sharding import arrays
from shardviz._sharding.arrays import Array

_SAME_WIDTH = {1: torch.uint8, 2: torch.int16}


class StandIn(torch.Tensor):
    """A CPU tensor whose current values are on the mesh, so that its own memory may be stale."""

    def current(self) -> torch.Tensor:
        raise NotImplementedError


def jax_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    return jnp.dtype(str(dtype).removeprefix("torch."))


def array_of(tensor: torch.Tensor) -> Array:
    """A torchax tensor's JAX array, or a NumPy view of any other tensor."""
    if isinstance(tensor, StandIn):
        tensor = tensor.current()
    if is_on_jax(tensor):
        return tensor.jax()
    with plain_torch():
        host = tensor.detach().cpu().resolve_conj().resolve_neg()
        # NumPy lacks bfloat16 and float8, so narrow types cross as plain bits.
        bits = host.view(_SAME_WIDTH.get(host.dtype.itemsize, host.dtype))
        return bits.numpy().view(jax_dtype(host.dtype))


def is_on_other_processes(array: Array) -> bool:
    """Whether this process lacks some of its values."""
    return isinstance(array, jax.Array) and not (
        array.is_fully_addressable or array.is_fully_replicated
    )


def to_host(array: jax.Array) -> torch.Tensor:
    """A copy as a CPU tensor. With several processes, all must ask for it."""
    if is_on_other_processes(array):
        array = multihost_utils.process_allgather(array, tiled=True)
    with plain_torch():
        bits = torch.from_numpy(np.array(array, order="C").reshape(-1).view(np.uint8))
        return bits.view(getattr(torch, array.dtype.name)).reshape(array.shape)


def replacement(original: torch.Tensor, array: jax.Array, in_place: bool = False) -> JaxTensor:
    """A torchax tensor that can stand in for `original`: a parameter if it is one, and so on."""
    if in_place and torchax_tensors.is_torchax_tensor(original):
        # The same object, so that optimizers and wrappers that refer to it stay valid.
        torchax_tensors.set_array(original, array)
        return original
    with plain_torch():
        tensor: Any = torchax_tensors.wrap(array, original.requires_grad)
        if isinstance(original, torch.nn.Parameter):
            tensor = torch.nn.Parameter(tensor, original.requires_grad)
    if not is_on_jax(original):
        vars(tensor).update(vars(original))
        torch_internals.carry_hooks(original, tensor)
    return tensor


def install(
    tensor: Found, layout: TensorLayout, array: jax.Array, replaced: Mapping[int, torch.Tensor]
) -> JaxTensor:
    """The tensor to stand in for a moved one. `replaced` has those moved before, by old id."""
    owned = [leaf for leaf in tensor.leaves if leaf.slots or leaf.parameter is not None]
    new = replacement((owned or tensor.leaves)[0].value, array, in_place=bool(owned))
    if tensor.value.dtype.itemsize > array.dtype.itemsize >= 4 and not is_on_jax(tensor.value):
        vars(new)[torchax_tensors.NARROWED] = True
    # The sharder's reason stays with the tensor, where `show` will find it.
    vars(new).pop(NOTE_ATTRIBUTE, None)
    if layout.note:
        vars(new)[NOTE_ATTRIBUTE] = (layout.placement, layout.note)
    if tensor.parameter is not None and new is not tensor.value:
        with plain_torch():
            replaced.get(id(tensor.parameter), tensor.parameter).grad = new
    return new


def update_optimizers(replaced: Mapping[int, JaxTensor]) -> None:
    """A CPU parameter can't become a JAX one in place, and an optimizer would keep the old."""
    if not (replaced and torch_internals.any_optimizer_was_made()):
        return
    for optimizer in gc.get_objects():
        if not issubclass(type(optimizer), torch.optim.Optimizer):
            continue
        for group in vars(optimizer).get("param_groups", ()):
            for position, old in enumerate(group["params"]):
                if (new := replaced.get(id(old))) is not None:
                    group["params"][position] = new
                    if old in optimizer.state:
                        state = optimizer.state.pop(old).items()
                        optimizer.state[new] = {key: _beside(new, each) for key, each in state}


def _beside(parameter: JaxTensor, state: object) -> object:
    array = parameter.jax()
    if not isinstance(state, torch.Tensor) or not state.ndim:
        return state
    sharding: Any = array.sharding
    if state.shape != array.shape:
        sharding = sharding.update(spec=jax.sharding.PartitionSpec())
    return replacement(state, arrays.move(array_of(state), sharding))
