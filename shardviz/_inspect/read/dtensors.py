"""Reads where the shards of a DTensor are placed among all the ranks, from its metadata alone.

A mesh that was sliced from another has siblings, which run the same code and so hold the same
tensors. A pipeline's other stages don't, and are left out.
"""

import itertools
import math
import re
import weakref
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from shardviz._core import words
from shardviz._core.placement import RANK, SUM, UNKNOWN, DeviceMesh, Placement
from shardviz._core.tensor import MAX_PIECES, Runs, TensorLayout
from shardviz._inspect.compat import torch_distributed
from shardviz._inspect.compat.torch_distributed import is_dtensor, local_tensor

OTHERS = "others"
"""The axis of a mesh's siblings, where that has no name of its own."""
_PIPELINE = re.compile(r"pp|pipe(line)?(_parallel)?|stages?", re.IGNORECASE)


def own_stage(root: DeviceMesh, own: DeviceMesh) -> DeviceMesh:
    ranks, axes = root.id_array, list(root.axes)
    for dim, (axis, _) in reversed(list(enumerate(axes))):
        stages = np.unique(np.argwhere(np.isin(ranks, own.ids))[:, dim])
        if _PIPELINE.fullmatch(axis) and len(stages) == 1 and len(axes) > 1:
            ranks = ranks.take(stages[0], dim)
            del axes[dim]
    return DeviceMesh(tuple(axes), ranks.ravel().tolist(), RANK)


@lru_cache(maxsize=64)
def with_siblings(own: DeviceMesh, root: DeviceMesh) -> DeviceMesh:
    """Each sibling is the same pattern of the root's positions, begun at the first that is free."""
    position = {rank: number for number, rank in enumerate(root.ids)}
    pattern = np.array([position[rank] for rank in own.ids])
    pattern -= pattern.min()
    is_free, ids, ranks = np.ones(len(root), bool), root.id_array.ravel(), []
    for start in range(len(root)):
        if is_free[start]:
            if start + pattern.max() >= len(root) or not is_free[start + pattern].all():
                return own
            is_free[start + pattern] = False
            ranks += ids[start + pattern].tolist()
    siblings = len(root) // len(own)
    return DeviceMesh(((OTHERS, siblings), *own.axes), ranks, RANK) if siblings > 1 else own


@lru_cache(maxsize=1024)
def expressed_on(placement: Placement, target: DeviceMesh) -> Placement:
    """The same tiles on the target's axes, if each of its own is some of those together."""
    mesh = placement.mesh
    if mesh is None or mesh == target or {*mesh.ids} != {*target.ids}:
        return placement
    own, original = _coordinates(mesh), _coordinates(target)
    names: dict[str, tuple[str, ...]] = {}
    for axis in (*sum(placement.spec, ()), *placement.unreduced):
        # How far one step along each of the target's axes goes along this one.
        steps = {
            name: int(own[axis][original[name] == 1].min(initial=len(mesh))) for name in original
        }
        along = (name for name, step in steps.items() if 0 < step < mesh.sizes[axis])
        names[axis] = tuple(sorted(along, key=lambda name: -steps[name]))
        if not np.array_equal(
            own[axis], sum(steps[n] * original[n] for n in names[axis]) + 0 * own[axis]
        ):
            return placement

    def renamed(axes: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(name for axis in axes for name in names[axis])

    spec = tuple(map(renamed, placement.spec))
    ops = zip(placement.unreduced, placement.reductions, strict=False)
    return replace(
        placement,
        mesh=target,
        spec=spec,
        unreduced=renamed(placement.unreduced),
        reductions=tuple(op for axis, op in ops for _ in names[axis]),
    )


@lru_cache(maxsize=64)
def _coordinates(mesh: DeviceMesh) -> dict[str, np.ndarray]:
    """Along each axis, those of the ranks in rising order."""
    along = np.unravel_index(np.argsort(mesh.id_array.ravel()), mesh.id_array.shape)
    return dict(zip(mesh.sizes, along, strict=True))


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
        with_siblings(own, world),
        tuple(dim.axes for dim in dims),
        "unpinned_host" if is_offloaded else "device",
        tuple(pending),
        () if {*pending.values()} <= {SUM} else tuple(pending.values()),
    )
    is_strided = any(dim.is_strided for dim in dims)
    notes = ["strided: a rank holds several pieces"] if is_strided else []
    if local.is_meta:
        notes.append("no data yet")
    return replace(
        blank,
        placement=expressed_on(placement, world),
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
        by_root[root] = own, own_stage(_read_mesh(root), own)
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
    """Divides as `torch.chunk` does, with empty chunks at the end."""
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
    widest = max(meshes, key=lambda m: (OTHERS not in m.sizes, len(m.axes)), default=None)

    def placed(tensor: Any, layout: TensorLayout) -> TensorLayout:
        mesh = layout.placement.mesh
        if mesh and widest and OTHERS in mesh.sizes:
            return replace(layout, placement=expressed_on(layout.placement, widest))
        is_plain = isinstance(tensor, torch.Tensor) and not is_dtensor(tensor)
        if not is_plain or layout.placement.memory not in ("host", "device"):
            return layout
        if tensor.device.type != example.device_mesh.device_type:
            return layout
        own = Placement(
            DeviceMesh((), [_this_rank()], RANK, named=False), ((),) * len(layout.shape)
        )
        where = f", on {tensor.device}" if tensor.device.type != "cpu" else ""
        return replace(layout, placement=own, note=f"a plain tensor, this rank's own{where}")

    return list(map(placed, tensors, layouts))
