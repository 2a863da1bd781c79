"""Draws the bytes on each device, laid out as the mesh."""

import numpy as np

from shardviz._core import words
from shardviz._core.placement import DeviceMesh, platform_name
from shardviz._inspect.memory import MemoryUse
from shardviz._views.legend import Legend, device_label, heat_color
from shardviz._views.page import Block, Cell, Grid, Line, Panel, Span, Stack, muted
from shardviz._views.parts.grids import even_bands

_MAX_CARDS = 16
_CARDS_ACROSS = 8
_MAX_DOTS = 256
_DOTS_ACROSS = 32


def memory_map(
    meshes: list[DeviceMesh],
    memory: MemoryUse,
    legend: Legend,
    before: MemoryUse | None = None,
    heading: str = "memory per device",
) -> Block:
    """With `before`, each device also shows how much it has changed since."""
    blocks: list[Block] = []
    others: dict[str, list[int]] = {}
    if meshes:
        blocks += _mesh_map(meshes[0], heading, memory, legend, before)
    if len(meshes) > 1:
        outside = {device for mesh in meshes[1:] for device in mesh.devices} - {*meshes[0].devices}
        for platform, number in sorted(outside):
            others.setdefault(platform, []).append(number)
    for platform, ids in others.items():
        mesh = DeviceMesh((("", len(ids)),), ids, platform, named=False)
        blocks += _mesh_map(mesh, "other devices", memory, legend, before)
    if memory.host or (before and before.host):
        change = f"({words.change(memory.host - before.host)})" if before else ""
        blocks.append(Line.of(Span("host memory", "muted"), words.size(memory.host), change))
    return Stack(tuple(blocks))


def _mesh_map(
    mesh: DeviceMesh, heading: str, memory: MemoryUse, legend: Legend, before: MemoryUse | None
) -> list[Block]:
    cards = len(mesh) <= _MAX_CARDS
    rows, directions = _arrange(mesh, _CARDS_ACROSS if cards else _DOTS_ACROSS)
    held = [memory.devices.get(device, 0) for device in mesh.devices]
    by_id, fullest = dict(zip(mesh.ids, held, strict=True)), memory.fullest
    # Devices that are all equally full are drawn warm; only the fullest of unequal ones is hot.
    ceiling = 0 if min(held) >= 0.99 * fullest else 0.6

    def cell(ids: list[int]) -> Cell:
        top = max(ids, key=by_id.__getitem__)
        nbytes = by_id[top]
        name = f"{platform_name(mesh.platform)} {device_label(ids)}"
        size = words.size(nbytes)
        change = (
            words.change(nbytes - before.devices.get((mesh.platform, top), 0)) if before else ""
        )
        share = nbytes / max(1, fullest)
        fill = (heat_color(0.4 * share + ceiling * share**8),)
        slots = legend.slots(mesh.platform, ids)
        if not cards:
            return Cell("", fill, tooltip=f"{name}: {size} {change}".strip(), slots=slots)
        accent = legend.color(mesh.platform, top)
        return Cell(name, fill, f"{size}\n{change}".strip(), f"{nbytes:,} bytes", slots, accent)

    across = even_bands(len(rows[0]), _DOTS_ACROSS)
    down = even_bands(len(rows), _MAX_DOTS // max(len(across), 16))
    blocks = [
        [sorted(n for r in band for n in rows[r][c.start : c.stop]) for c in across]
        for band in down
    ]
    panel = Panel(tuple(tuple(cell(ids) for ids in row if ids) for row in blocks))
    footnote = ""
    if not cards:
        low, high = words.size(min(held)), words.size(max(held))
        footnote = f"{high} on each" if low == high else f"{low} (pale) to {high} (hot)"
        if len(blocks[0][0]) > 1:
            footnote += f"; a cell is the fullest of {len(blocks[0][0]):,} devices"
    caption = f"{heading} ({directions})" if directions else heading
    return [muted(caption), Grid((panel,), "cards" if cards else "dots", footnote=footnote)]


def _arrange(mesh: DeviceMesh, width: int) -> tuple[list[list[int]], str]:
    """Rows of ids, and which way the axes run. A single axis wraps, as text does."""
    axes = [name for name, size in mesh.axes if size > 1]
    if not mesh.named or len(axes) < 2:
        ids = list(mesh.ids) if mesh.named else sorted(mesh.ids)
        width = max(width, len(ids) // 8)
        directions = f"{axes[0]} →" if mesh.named and axes else ""
        return [ids[i : i + width] for i in range(0, len(ids), width)], directions
    down, across = " × ".join(axes[:-1]), axes[-1]
    table = np.reshape(mesh.id_array, (-1, mesh.sizes[across]))
    if len(table) > max(4, table.shape[1]):  # a tall map would push the tensors off the screen
        table, down, across = table.T, across, down
    return table.tolist(), f"{down} ↓, {across} →"
