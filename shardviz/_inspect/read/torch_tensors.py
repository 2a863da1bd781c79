"""Reads the layouts of torch and torchax tensors."""

import bisect
import itertools
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from shardviz._compat import torch_internals, torchax_tensors
from shardviz._compat.torchax_tensors import is_on_jax, is_torchax_tensor, is_torchax_view
from shardviz._core import words
from shardviz._core.placement import HOST, META, UNKNOWN, Placement
from shardviz._core.tensor import TensorLayout
from shardviz._core.types import Kind
from shardviz._inspect.compat import torch_distributed
from shardviz._inspect.read.dtensors import read_dtensor
from shardviz._inspect.read.jax_arrays import read_array, with_axis_names

NOTE_ATTRIBUTE = "_shardviz_note"
"""Holds a sharder's reason for a placement. It counts only while that placement lasts."""
_FLATTENED = "flattened by FSDP1, which doesn't tell where its parts are"


def read_tensor(name: str, tensor: torch.Tensor, kind: Kind = "") -> TensorLayout:
    if is_torchax_tensor(tensor):
        layout = read_array(name, tensor.jax(), kind)
        placement, note = vars(tensor).get(NOTE_ATTRIBUTE, (None, ""))
        return replace(layout, note=note) if placement == layout.placement else layout
    if is_torchax_view(tensor):
        # A view's own .jax() would compute a new array, so its source is sliced on paper.
        array, indexes = torchax_tensors.view_source(tensor)
        source = layout = read_array(name, array, kind)
        for index in indexes:
            layout = _sliced(layout, index)
        return replace(layout, note=f"a view of a {words.shape(source.shape)} tensor")
    dtype = str(tensor.dtype).removeprefix("torch.")
    if torch.nn.parameter.is_lazy(tensor):
        return TensorLayout(name, (0,), dtype, 0, META, kind=kind, note="lazy, not yet run")
    blank = TensorLayout(
        name, tuple(tensor.shape), dtype, tensor.dtype.itemsize, UNKNOWN, kind=kind
    )
    if torch_distributed.is_dtensor(tensor):
        return read_dtensor(tensor, blank)
    if torch_distributed.is_flattened(tensor):
        return replace(blank, note=_FLATTENED)
    if _is_wrapper(tensor):
        return replace(
            blank, note=f"a {type(tensor).__name__}, which keeps its data in a way of its own"
        )
    placement = {"cpu": HOST, "meta": META}.get(tensor.device.type) or Placement.of_holders(
        np.full((1,) * (tensor.ndim + 1), tensor.device.index or 0), tensor.device.type
    )
    return replace(blank, placement=placement)


def as_part_of(parameter: torch.Tensor, layout: TensorLayout) -> TensorLayout:
    """The gradient or state of one of FSDP1's parameters looks like a plain tensor."""
    if layout.shape and not is_on_jax(parameter) and torch_distributed.is_flattened(parameter):
        return replace(layout, placement=UNKNOWN, note=_FLATTENED)
    return layout


def _is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether it is of a subclass whose `device` says nothing about where its data is placed."""
    cls = type(tensor)
    if cls in (torch.Tensor, torch.nn.Parameter):
        return False
    return cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def identity(tensor: torch.Tensor, in_module: bool) -> Hashable:
    """A key that is equal for two tensors that are tied."""
    if is_torchax_tensor(tensor):
        # A state_dict wraps each array anew. In a module, though, two parameters that share an
        # immutable array part at the first update.
        return id(tensor if in_module else tensor.jax())
    if torch_distributed.is_dtensor(tensor):
        return identity(torch_distributed.local_tensor(tensor), in_module), tensor.shape
    if is_torchax_view(tensor) or torch.nn.parameter.is_lazy(tensor):
        return id(tensor)
    if tensor.layout != torch.strided or not tensor.numel():
        return id(tensor)
    storage = torch_internals.storage_id(tensor)
    return storage, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _sliced(layout: TensorLayout, index: Any) -> TensorLayout:
    """The layout of `tensor[index]` where it is placed, for ints, slices, None and ellipsis."""
    entries = list(index) if isinstance(index, tuple) else [index]
    if Ellipsis not in entries:
        entries.append(Ellipsis)
    at = entries.index(Ellipsis)
    missing = len(layout.shape) - sum(e is not None and e is not Ellipsis for e in entries)
    entries[at : at + 1] = [slice(None)] * missing

    mesh = layout.placement.mesh
    holders: Any = layout.placement.holders if mesh else np.zeros((*layout.splits, 1), np.int64)
    cuts: list[tuple[int, ...]] = []
    dims = itertools.count()
    for entry in entries:
        if entry is None:
            holders = np.expand_dims(holders, len(cuts))
            cuts.append((0, 1))
            continue
        dim = next(dims)
        edges = [layout.edge(dim, i) for i in range(layout.splits[dim] + 1)]
        taken = range(layout.shape[dim])[entry]
        if isinstance(taken, int):
            holders = holders.take(bisect.bisect_right(edges, taken) - 1, len(cuts))
            continue
        ascending = taken if taken.step > 0 else taken[::-1]
        counts = np.diff([bisect.bisect_left(ascending, edge) for edge in edges])
        tiles = np.flatnonzero(counts)[:: 1 if taken.step > 0 else -1].tolist() or [0]
        holders = holders.take(tiles, len(cuts))
        cuts.append((0, *itertools.accumulate(counts[tiles].tolist())))

    placement = layout.placement
    if mesh:
        unnamed = Placement.of_holders(holders, mesh.platform, placement.memory)
        placement = with_axis_names(unnamed, mesh)
    even = all(len(set(np.diff(edges))) == 1 for edges in cuts)
    shape = tuple(edges[-1] for edges in cuts)
    return replace(layout, shape=shape, placement=placement, cuts=() if even else tuple(cuts))
