"""Draws a collective device by device: what each holds before it, and what after."""

import itertools

import numpy as np

from shardviz._core import words
from shardviz._core.placement import DeviceMesh, platform_name
from shardviz._core.program import Collective
from shardviz._core.tensor import TensorLayout
from shardviz._views.legend import NEUTRAL, Legend, device_label
from shardviz._views.page import Cell, Exchange, Grid, Panel

_MOST_DEVICES = 8
_OF_A_LARGE_GROUP = 4
_MOST_CELLS = 64
_EMPTY = Cell("", ())

Box = tuple[tuple[int, int], ...]
"""A start and a stop in each dimension."""
Boxes = dict[int, list[Box]]
"""What each device holds, by its id."""


def exchange(collective: Collective, mesh: DeviceMesh, legend: Legend) -> Exchange | None:
    if not collective.movement.groups:
        return None
    peers = _peers(collective, mesh)
    shown = list(peers)
    before, after, is_schematic = _holdings(collective, peers)
    rows = _cells([before[d] + after[d] for d in shown])
    is_sum = "reduce" in collective.kind

    def color(device: int) -> str:
        return legend.color(mesh.platform, device)

    def old(device: int, box: Box) -> Cell:
        if not _holds(before[device], box):
            return _EMPTY
        return Cell("", (color(device),), is_partial=is_sum)

    def new(device: int, box: Box) -> Cell:
        if not _holds(after[device], box):
            return _EMPTY
        if is_sum:
            return Cell("Σ", legend.stripes(mesh.platform, peers[device]))
        if collective.kind == "collective-permute":
            return Cell("", tuple(map(color, peers[device])))
        senders = (p for p in (device, *peers[device]) if p in before and _holds(before[p], box))
        return Cell("", (next(map(color, senders), NEUTRAL),))

    def side(title: str) -> Grid:
        cell = old if title == "before" else new
        panels = (
            Panel(
                tuple(tuple(cell(device, box) for box in row) for row in rows),
                f"{platform_name(mesh.platform)} {device}",
            )
            for device in shown
        )
        return Grid(tuple(panels), "devices", across=title)

    sources = tuple(tuple(shown.index(p) for p in peers[d] if p in peers) for d in shown)
    remarks = [_what_happens(collective), _which_devices(collective, mesh, shown)]
    remarks += ["The picture is of the buffer that moves."] if is_schematic else []
    return Exchange(side("before"), side("after"), sources, " ".join(filter(None, remarks)))


def _peers(collective: Collective, mesh: DeviceMesh) -> dict[int, tuple[int, ...]]:
    """The devices that are drawn, each with those that it receives from."""
    groups, is_small = collective.movement.groups, len(mesh) <= _MOST_DEVICES
    if collective.kind == "collective-permute":
        moving = (device for pair in groups if pair[0] != pair[1] for device in pair)
        shown = mesh.ids if is_small else list(dict.fromkeys(moving))[:_OF_A_LARGE_GROUP]
        sources = {target: (source,) for source, target in groups}
        return {device: sources.get(device, ()) for device in sorted(shown)}
    if is_small:
        return dict(sorted((device, group) for group in groups for device in group))
    most = _MOST_DEVICES if len(groups[0]) <= _MOST_DEVICES else _OF_A_LARGE_GROUP
    return dict.fromkeys(groups[0][:most], groups[0])


def _holdings(
    collective: Collective, peers: dict[int, tuple[int, ...]]
) -> tuple[Boxes, Boxes, bool]:
    """The devices' tiles, or if those aren't known or are too many, the parts of the buffer."""
    old, new = collective.movement.before, collective.movement.after
    if old and new and old.shape == new.shape and old.placement.mesh and new.placement.mesh:
        is_permute = collective.kind == "collective-permute"
        is_shift = is_permute and old.shard_shape != collective.shape  # only an edge moves
        before = {device: [_tile(old, device)] for device in peers}
        after = {
            device: [_tile(old, source) for source in group] if is_permute else [_tile(new, device)]
            for device, group in peers.items()
        }
        rows = _cells([before[device] + after[device] for device in peers])
        if len(rows) * len(rows[0]) <= _MOST_CELLS and not is_shift:
            return before, after, False
    before, after = {}, {}
    for device, group in peers.items():
        size = collective.group_size
        at = group.index(device) if device in group else 0
        own, whole, one = (at, at + 1), (0, size), (0, 1)
        sides: dict[str, tuple[Box, Box]] = {
            "all-gather": ((own,), (whole,)),
            "reduce-scatter": ((whole,), (own,)),
            "all-to-all": ((own, whole), (whole, own)),
        }
        first, then = sides.get(collective.kind, ((one,), (one,)))
        before[device], after[device] = [first], [then] if group else []
    return before, after, True


def _tile(tensor: TensorLayout, device: int) -> Box:
    *position, _ = np.argwhere(tensor.placement.holders == device)[0].tolist()
    return tuple((tensor.edge(d, i), tensor.edge(d, i + 1)) for d, i in enumerate(position))


def _cells(held: list[list[Box]]) -> list[list[Box]]:
    """The array, cut wherever one of these boxes ends. The last dimension runs across."""
    boxes = [box for own in held for box in own]
    spans = [
        list(itertools.pairwise(sorted({edge for span in dim for edge in span}))) or [dim[0]]
        for dim in zip(*boxes, strict=True)
    ]
    cut = [dim for dim, own in enumerate(spans) if len(own) > 1]
    across = cut[-1] if len(cut) > 1 else -1
    cells = list(itertools.product(*spans))
    width = len(spans[across]) if spans else 1
    return [cells[start : start + width] for start in range(0, len(cells), width)]


def _holds(boxes: list[Box], cell: Box) -> bool:
    def within(box: Box) -> bool:
        return all(
            a <= start and stop <= b for (a, b), (start, stop) in zip(box, cell, strict=True)
        )

    return any(map(within, boxes))


def _what_happens(collective: Collective) -> str:
    size, count = words.size(collective.nbytes), collective.group_size
    part = words.size(collective.nbytes / count)
    others = "the other device" if count == 2 else f"the {count - 1:,} other devices"
    others += f" along {' and '.join(collective.axes)}"
    match collective.kind:
        case "all-gather":
            return f"Each device sends its {part} to {others}, and ends with {size}."
        case "all-reduce" if collective.movement.is_scattered:
            return f"Each device combines its {size} with {others}, and keeps {part} of the result."
        case "all-reduce":
            return f"Each device combines its {size} with {others}, and all end with the result."
        case "reduce-scatter":
            return f"Each device combines its terms with {others}, and ends with {size} of the sum."
        case "all-to-all":
            return f"Each device cuts its {size} into {count:,} parts, and trades with {others}."
    return f"A device sends {size} to one other device."


def _which_devices(collective: Collective, mesh: DeviceMesh, shown: list[int]) -> str:
    groups = collective.movement.groups
    if collective.kind == "collective-permute":
        pairs = [f"{source} → {target}" for source, target in groups if source != target]
        return f"The routes are {words.some(pairs, _MOST_DEVICES)}."
    if len(shown) == len(mesh):
        listed = "; ".join(device_label(sorted(group)) for group in sorted(groups))
        return f"The groups are {listed}." if len(groups) > 1 else ""
    drawn = f"{len(shown)} devices of " if len(shown) < len(groups[0]) else ""
    of = f"one of {len(groups):,} groups" if len(groups) > 1 else "the group"
    return f"Shown: {drawn}{of}."
