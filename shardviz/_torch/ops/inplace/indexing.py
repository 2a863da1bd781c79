"""`tensor[index]` and assignment to it."""

import operator
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from shardviz._compat.torch_modes import plain_torch
from shardviz._compat.torchax_tensors import JaxTensor, wrap
from shardviz._sharding.arrays import Array
from shardviz._sharding.torch_conversion import array_of
from shardviz._torch.ops import op_checks
from shardviz._torch.ops.inplace import aliases, resharding, writes


def get(tensor: JaxTensor, index: Any) -> JaxTensor:
    basic, advanced = _split(index)
    link = aliases.link_of(tensor)
    with plain_torch():
        geometry = link.geometry[basic]
    array = tensor.jax()[basic]
    if advanced is None:
        return aliases.view(tensor, geometry, array)
    op_checks.require_valid_index("tensor[index]", advanced, array.shape)
    if all(entry.shape == () and entry.dtype != np.bool_ for entry in _arrays_in(advanced)):
        return aliases.picked(aliases.view(tensor, geometry, array), advanced)
    return wrap(array[_on_devices_of(advanced, array)])


def assign(tensor: JaxTensor, index: Any, value: Any) -> None:
    basic, advanced = _split(index)
    target = get(tensor, basic)
    values = writes.values_of(value)
    while values.ndim and values.shape[0] == 1:  # torch drops these before it broadcasts
        values = values.reshape(values.shape[1:])
    if advanced is None:
        writes.copy(target, values)
    else:
        put(target, advanced, values)


def put(tensor: JaxTensor, index: tuple[Any, ...], values: Array, accumulate: bool = False) -> None:
    old = resharding.on_auto_axes(tensor.jax())
    op_checks.require_valid_index("tensor[index] = value", index, old.shape)
    if not resharding.is_traced(*index):
        on_host = tuple(np.asarray(i) if hasattr(i, "shape") else i for i in index)
        writes.check_broadcast(values.shape, np.broadcast_to(False, old.shape)[on_host].shape)
    index, values = (
        _on_devices_of(index, old),
        resharding.on_devices_of(values.astype(old.dtype), old),
    )
    mask = index[0]
    if len(index) == 1 and getattr(mask, "dtype", None) == np.bool_ and _fills(mask, values, old):
        # This form has a static shape, so it also works on a traced mask.
        mask = mask.reshape(mask.shape + (1,) * (old.ndim - mask.ndim))
        new = jnp.where(mask, old + values if accumulate else values, old)
    else:
        new = old.at[index].add(values) if accumulate else old.at[index].set(values)
    aliases.write(tensor, new)


def _arrays_in(index: Iterable[Any]) -> list[Array]:
    return [entry for entry in index if hasattr(entry, "shape")]


def _fills(mask: Array, values: Array, old: jax.Array) -> bool:
    return mask.shape == old.shape[: mask.ndim] and values.ndim <= old.ndim - mask.ndim


def _on_devices_of(index: tuple[Any, ...], array: jax.Array) -> tuple[Any, ...]:
    return tuple(resharding.on_devices_of(i, array) if hasattr(i, "sharding") else i for i in index)


def _split(index: Any) -> tuple[tuple[Any, ...], tuple[Any, ...] | None]:
    """The index of a view, and what is left to gather from that view, in the order torch uses."""
    if isinstance(index, list) and not all(isinstance(i, int | np.integer) for i in index):
        index = tuple(index)
    entries = [_entry(entry) for entry in (index if isinstance(index, tuple) else (index,))]
    if not _arrays_in(entries):
        return tuple(entries), None
    basic: list[Any] = []
    advanced: list[Any] = []
    for entry in entries:
        if hasattr(entry, "shape"):
            basic += [slice(None)] * (entry.ndim if entry.dtype == np.bool_ else 1)
            advanced.append(entry)
        else:
            basic.append(entry)
            advanced += [] if isinstance(entry, int) else [... if entry is ... else slice(None)]
    return tuple(basic), tuple(advanced)


def _entry(entry: Any) -> Any:
    if isinstance(entry, slice):
        bounds = (entry.start, entry.stop, entry.step)
        return slice(*(None if bound is None else operator.index(bound) for bound in bounds))
    if isinstance(entry, torch.Tensor):
        entry = array_of(entry)
        if entry.dtype == np.uint8:  # torch's old kind of mask
            entry = entry != 0
    elif isinstance(entry, list | tuple | range | bool):
        entry = np.asarray(entry, int if entry in ([], (), range(0)) else None)
    if getattr(entry, "shape", None) == () and entry.dtype != np.bool_:
        return entry if resharding.is_traced(entry) else operator.index(entry)
    return entry
