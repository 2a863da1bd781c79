"""Reads where the pieces of a DTensor lie, from its metadata alone."""

import itertools
import math
import weakref
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from shardviz._compat import torch_distributed
from shardviz._compat.torch_distributed import is_dtensor, local_tensor
from shardviz._read import rank_meshes
from shardviz._records import words
from shardviz._records.placement import RANK, SUM, UNKNOWN, DeviceMesh, Placement
from shardviz._records.tensor import MAX_PIECES, Runs, TensorLayout

Pieces = list[range]


def read_dtensor(tensor: Any, blank: TensorLayout) -> TensorLayout:
    """`blank` has its name, shape and dtype."""
    parts, local = torch_distributed.parts_of(tensor), local_tensor(tensor)
    if parts is None:
        return replace(
            blank, note=f"a DTensor placed as {tensor.placements}, which shardviz can't read"
        )
    own, world = _meshes(tensor.device_mesh)
    by_axis = dict(zip(own.sizes, parts, strict=True))
    dims = [
        _dimension(
            size,
            tuple((axis, own.sizes[axis], p.factor) for axis, p in by_axis.items() if p.dim == dim),
        )
        for dim, size in enumerate(blank.shape)
    ]
    if math.prod(len(dim.runs) for dim in dims) > MAX_PIECES:
        return replace(
            blank, placement=UNKNOWN, note="a DTensor that is strided into too many pieces"
        )
    if (expected := _own_shape(own, dims)) not in (None, tuple(local.shape)):
        shapes = (
            f"{words.shape(local.shape)}, where its placements give {words.shape(expected or ())}"
        )
        return replace(blank, note=f"a DTensor whose part on this rank is {shapes}")
    is_offloaded = local.device.type == "cpu" and tensor.device_mesh.device_type != "cpu"
    pending = {
        a: part.reduction for a, part in by_axis.items() if part.reduction and own.sizes[a] > 1
    }
    placement = Placement(
        rank_meshes.with_siblings(own, world),
        tuple(dim.axes for dim in dims),
        "unpinned_host" if is_offloaded else "device",
        tuple(pending),
        () if {*pending.values()} <= {SUM} else tuple(pending.values()),
    )
    is_strided = any(dim.is_strided for dim in dims)
    notes = ["strided: a rank holds several pieces"] * is_strided + ["no data yet"] * local.is_meta
    return replace(
        blank,
        placement=rank_meshes.expressed_on(placement, world),
        cuts=() if all(dim.is_usual for dim in dims) else tuple(dim.edges for dim in dims),
        strides=tuple(dim.runs for dim in dims) if is_strided else (),
        note="; ".join(notes),
        on_meta=local.is_meta,
        mesh_slice=() if own.axes == world.axes else tuple(own.sizes),
        is_frozen=blank.kind == "parameter" and not tensor.requires_grad,
    )


def _read_mesh(mesh: Any) -> DeviceMesh:
    ranks = torch_distributed.ranks_of(mesh)
    names = mesh.mesh_dim_names or tuple(f"mesh_dim{dim}" for dim in range(ranks.ndim))
    return DeviceMesh(tuple(zip(names, ranks.shape, strict=True)), ranks.ravel().tolist(), RANK)


_known: Any = weakref.WeakKeyDictionary()


def _meshes(mesh: Any) -> tuple[DeviceMesh, DeviceMesh]:
    """Its own ranks, and those of the mesh that it was sliced from."""
    root = torch_distributed.root_of(mesh)
    by_root = _known.setdefault(mesh, weakref.WeakKeyDictionary())
    if root not in by_root:
        own = _read_mesh(mesh)
        by_root[root] = own, rank_meshes.own_stage(_read_mesh(root), own)
    return by_root[root]


class _Dimension(NamedTuple):
    axes: tuple[str, ...]
    """Major first."""
    edges: tuple[int, ...]
    runs: Runs
    is_strided: bool
    is_usual: bool
    """Whether it is cut as JAX would cut it."""


def _this_rank() -> int:
    return torch.distributed.get_rank() if torch.distributed.is_initialized() else 0


def _own_shape(mesh: DeviceMesh, dims: list[_Dimension]) -> tuple[int, ...] | None:
    """Of this rank's part, unless it is no member of the mesh."""
    if (rank := _this_rank()) not in mesh.ids:
        return None
    at = dict(
        zip(mesh.sizes, np.unravel_index(mesh.ids.index(rank), mesh.id_array.shape), strict=True)
    )
    shape = []
    for dim in dims:
        position = 0
        for axis in dim.axes:
            position = position * mesh.sizes[axis] + int(at[axis])
        shape.append(dim.edges[position + 1] - dim.edges[position])
    return tuple(shape)


@lru_cache(maxsize=1024)
def _dimension(size: int, splits: tuple[tuple[str, int, int], ...]) -> _Dimension:
    """Each split is a mesh axis, its size and its split factor, in the order of the mesh."""
    held: dict[tuple[int, ...], Pieces] = {(): [range(size)]}
    for _, count, factor in splits:
        held = {
            (*at, i): share
            for at, pieces in held.items()
            for i, share in enumerate(_shares(pieces, count, factor))
        }

    def in_order(order: Sequence[int]) -> list[Pieces]:
        return [held[at] for at in sorted(held, key=lambda at: [at[i] for i in order])]

    # FSDP2 over tensor parallelism strides, so that the later axis is the major one.
    orders = list(itertools.permutations(range(len(splits))))
    order = next((each for each in orders if _is_consecutive(in_order(each))), None)
    shards = in_order(order or orders[0])
    edges = (0, *itertools.accumulate(sum(map(len, pieces)) for pieces in shards))
    runs = tuple(sorted((piece.stop, at) for at, pieces in enumerate(shards) for piece in pieces))
    usual = tuple(min(size, at * -(-size // len(shards))) for at in range(len(edges)))
    return _Dimension(
        tuple(splits[i][0] for i in order or orders[0]),
        edges,
        runs if order is None else tuple((end, at) for at, end in enumerate(edges[1:])),
        order is None,
        edges == usual,
    )


def _is_consecutive(shards: list[Pieces]) -> bool:
    pieces = [piece for shard in shards for piece in shard]
    return all(before.stop == after.start for before, after in itertools.pairwise(pieces))


def _shares(pieces: Pieces, count: int, factor: int) -> list[Pieces]:
    """As torch splits: into `factor` parts, of each of which every rank takes a chunk."""
    parts = [_chunks(part, count) for part in _chunks(pieces, factor)]
    return [_joined([piece for part in parts for piece in part[i]]) for i in range(count)]


def _chunks(pieces: Pieces, count: int) -> list[Pieces]:
    """Like `torch.chunk`, with empty chunks at the end."""
    width, taken = max(1, -(-sum(map(len, pieces)) // count)), 0
    chunks: list[Pieces] = [[] for _ in range(count)]
    for piece in pieces:
        while piece:
            number, used = divmod(taken, width)
            first, piece = piece[: width - used], piece[width - used :]
            chunks[number].append(first)
            taken += len(first)
    return chunks


def _joined(pieces: Pieces) -> Pieces:
    joined: Pieces = []
    for piece in pieces:
        start = joined.pop().start if joined and joined[-1].stop == piece.start else piece.start
        joined.append(range(start, piece.stop))
    return joined


def among_ranks(tensors: Sequence[Any], layouts: list[TensorLayout]) -> list[TensorLayout]:
    """Where there are DTensors, a plain tensor is this rank's own, and slices share one mesh."""
    example = next(filter(is_dtensor, tensors))
    meshes = dict.fromkeys(mesh for t in layouts if (mesh := t.placement.mesh) and mesh.named)
    widest = max(
        meshes, key=lambda m: (rank_meshes.OTHERS not in m.sizes, len(m.axes)), default=None
    )

    def placed(tensor: Any, layout: TensorLayout) -> TensorLayout:
        mesh = layout.placement.mesh
        if mesh and widest and rank_meshes.OTHERS in mesh.sizes:
            return replace(layout, placement=rank_meshes.expressed_on(layout.placement, widest))
        is_plain = isinstance(tensor, torch.Tensor) and not is_dtensor(tensor)
        if not is_plain or layout.placement.memory not in ("host", "device"):
            return layout
        if tensor.device.type != example.device_mesh.device_type:
            return layout
        own = Placement(
            DeviceMesh((), [_this_rank()], RANK, named=False), ((),) * len(layout.shape)
        )
        where = f", on {tensor.device}" * (tensor.device.type != "cpu")
        return replace(layout, placement=own, note=f"a plain tensor, this rank's own{where}")

    return list(map(placed, tensors, layouts))
