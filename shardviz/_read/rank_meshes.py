"""Puts a DTensor's mesh among all the ranks, so that one rank can draw the whole world.

A mesh that was sliced from another has siblings, which run the same code and so hold the same
tensors. A pipeline's other stages don't, and are left out.
"""

import re
from dataclasses import replace
from functools import lru_cache

import numpy as np

from shardviz._records.placement import RANK, DeviceMesh, Placement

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
    own, theirs = _coordinates(mesh), _coordinates(target)
    names: dict[str, tuple[str, ...]] = {}
    for axis in (*sum(placement.spec, ()), *placement.unreduced):
        # How far one step along each of the target's axes goes along this one.
        steps = {name: int(own[axis][theirs[name] == 1].min(initial=len(mesh))) for name in theirs}
        along = (name for name, step in steps.items() if 0 < step < mesh.sizes[axis])
        names[axis] = tuple(sorted(along, key=lambda name: -steps[name]))
        if not np.array_equal(
            own[axis], sum(steps[n] * theirs[n] for n in names[axis]) + 0 * own[axis]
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
