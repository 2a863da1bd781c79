"""Draws the fullest device's memory by kind, against a chip's capacity."""

from collections.abc import Mapping

from shardviz._core import words
from shardviz._core.placement import device_name
from shardviz._core.snapshot import ALL_ARRAYS, Snapshot
from shardviz._core.types import TRAINING_KINDS
from shardviz._inspect.memory import MemoryUse, held_by_part
from shardviz._views.page import Bar, Block, Line, Span, muted, swatch

PART_COLORS = {
    "weights": "#5b8fd0",
    "gradients": "#e8a040",
    "optimizer state": "#6db862",
    "master copy": "#b088cf",
    "cache": "#76d3cb",
    "activations": "#76d3cb",
    "gathered weights": "#a9c5ea",
    "logits": "#e07b7b",
    "temporaries": "#e07b7b",
    "other arrays": "#8fa1ba",
}
_MAX_USAGE_BARS = 8


def stacked_bar(
    held: Mapping[str, int], scale: int, capacity: int, text: str = "", width: int = 280
) -> Bar:
    whole = max(scale, sum(held.values()))  # a bar past the scale just fills it
    parts = tuple(
        (held[kind] / whole, color) for kind, color in PART_COLORS.items() if held.get(kind)
    )
    return Bar(parts, text, width, limit=capacity / scale if capacity <= scale else 0)


def budget(snapshot: Snapshot, fullest: int) -> list[Block]:
    """Nothing, unless there is a chip or more than one kind to compare."""
    chip = snapshot.chip
    if chip is None and all(tensor.kind not in TRAINING_KINDS for tensor in snapshot.tensors):
        return []
    held = held_by_part(snapshot)
    if chip is None and len(held) < 2:
        return []
    scale = max(held.total(), chip.memory if chip else 1)
    blocks: list[Block] = [
        muted("on the fullest device"),
        stacked_bar(held, scale, chip.memory if chip else 0),
    ]
    blocks += [
        swatch(f"{words.part(kind)} {words.size(held[kind])}", color)
        for kind, color in PART_COLORS.items()
        if held[kind]
    ]
    if chip:
        spare = chip.memory - fullest
        verdict = Span(f"{words.size(abs(spare))} {'over' if spare < 0 else 'to spare'}", "strong")
        blocks.append(
            Line.of(
                verdict,
                "the" if spare < 0 else "of",
                f"{words.size(chip.memory)} on {words.one(chip.name)}",
            )
        )
    return (
        blocks if snapshot.title == ALL_ARRAYS else [*blocks, muted("Activations are not counted.")]
    )


def usage(snapshot: Snapshot, memory: MemoryUse) -> list[Block]:
    """What the fullest devices themselves report, against their limits."""
    fullest = sorted(snapshot.usage, key=lambda each: -each.used / each.limit)[:_MAX_USAGE_BARS]
    blocks: list[Block] = []
    other = PART_COLORS["other arrays"]
    for device, used, limit in sorted(fullest):
        listed = min(used, memory.devices.get(device, 0))
        parts = ((listed / limit, PART_COLORS["weights"]), ((used - listed) / limit, other))
        text = f"{device_name(device)}: {words.size(used)} of {words.size(limit)}"
        blocks.append(Bar(parts, f"{text}, {words.size(used - listed)} not in arrays", width=120))
    which = "each device" if len(fullest) == len(snapshot.usage) else "the fullest devices"
    return [muted(f"in use on {which}, as reported"), *blocks] if blocks else []
