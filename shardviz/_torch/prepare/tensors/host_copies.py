"""The memory that a tensor on the mesh shows to what saves it: a copy of its array on the host."""

import weakref
from typing import Any, NamedTuple

import jax
import torch

from shardviz._compat.torch_modes import plain_torch
from shardviz._compat.torchax_tensors import JaxTensor
from shardviz._sharding.torch_conversion import is_on_other_processes, to_host
from shardviz._torch.ops.inplace import aliases
from shardviz._torch.prepare import processes

_copies: dict[int, tuple[Any, Any]] = {}


class StorageMark(NamedTuple):
    """Enough of a storage to tell which tensors are tied. It points at no memory."""

    identity: int
    size: int

    def data_ptr(self) -> int:
        return self.identity

    def nbytes(self) -> int:
        return self.size


def lies_in(tensor: JaxTensor) -> tuple[jax.Array, int]:
    """The array that stands for its storage, and the byte at which it begins there.

    Savers tell ties from the addresses of a tensor's first and last elements, so a view's address
    must be within its base's copy.
    """
    link = aliases.link_of(tensor) if aliases.is_view(tensor) else None
    if link and isinstance(link.memory, aliases.Memory):
        return link.memory.array, link.window.offset * tensor.dtype.itemsize
    return tensor.jax(), 0


def of(array: jax.Array) -> torch.Tensor:
    """A copy on the host. All copies of one array share their memory for as long as any lives."""
    key = id(array)
    source, memory = _copies.get(key, (lambda: None,) * 2)
    storage: Any = memory() if source() is array else None
    with plain_torch():
        if _any_process_lacks(array, has_copy=storage is not None):
            fresh = to_host(array).untyped_storage()
            storage = fresh if storage is None else storage
            _copies[key] = (
                weakref.ref(array, lambda _: _copies.pop(key, None)),
                weakref.ref(storage),
            )
        dtype = getattr(torch, array.dtype.name)
        return torch.empty(0, dtype=dtype).set_(storage).view(array.shape)


def _any_process_lacks(array: jax.Array, has_copy: bool) -> bool:
    """Every process must join a gather, also one whose garbage collector has left it a copy."""
    if is_on_other_processes(array):
        return not processes.of_each_device(has_copy, array.sharding.device_set).all()
    return not has_copy
