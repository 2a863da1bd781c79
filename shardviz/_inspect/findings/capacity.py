"""The finding that a plan doesn't fit its chip."""

import math
from collections.abc import Iterator

from shardviz._core import remedies, words
from shardviz._core.estimate import Estimate, Option
from shardviz._core.finding import Finding
from shardviz._core.hardware import Chip
from shardviz._core.snapshot import Snapshot
from shardviz._inspect.findings.wording import finding
from shardviz._inspect.memory import memory_of


def excess(snapshot: Snapshot) -> int:
    """The bytes by which a plan's fullest device is over its chip's memory, or 0."""
    if snapshot.chip is None or not snapshot.meshes:
        return 0
    fullest = snapshot.estimate.peak_nbytes if snapshot.estimate else memory_of(snapshot).fullest
    return max(fullest - snapshot.chip.memory, 0)


def over_capacity(snapshot: Snapshot, remedy: remedies.PlanAgain | None) -> Iterator[Finding]:
    chip, estimate, over = snapshot.chip, snapshot.estimate, excess(snapshot)
    if chip is None or not over:
        return
    fullest = chip.memory + over
    needs = f"The fullest device needs {words.size(fullest)} of {words.size(chip.memory)}"
    if estimate:
        detail = (
            f"{needs}, by an estimate. {_what_would(estimate, len(snapshot.meshes[0]), remedy)}"
        )
    else:
        detail = f"{needs}, and activations are not counted."
        detail += "" if remedy else " No mesh of such chips would hold it."
    headline = f"It doesn't fit: {words.size(over)} too much for {words.one(chip.name)}."
    yield finding("over-capacity", "error", [], over, headline, detail, remedy)


def nothing_fits(closest: Option, chip: Chip, remedy: remedies.PlanAgain | None) -> Finding:
    estimate, devices = closest.estimate, closest.devices
    return finding(
        "over-capacity",
        "error",
        [],
        estimate.peak_nbytes - chip.memory,
        f"Nothing fits on {devices:,} × {chip.name}.",
        f"The closest is {closest.mesh}, which needs {words.size(estimate.peak_nbytes)} of "
        f"{words.size(chip.memory)}. {_what_would(estimate, devices, remedy)}",
        remedy,
    )


def _what_would(estimate: Estimate, devices: int, remedy: remedies.PlanAgain | None) -> str:
    smaller = estimate.largest_batch
    batch = f"A batch of {smaller:,} would fit here. " if smaller else ""
    if remedy is None:
        shorter = "shorter sequences, narrower weights or a chip with more memory"
        return (
            f"{batch}No mesh that this batch divides over would hold the job: it takes {shorter}."
        )
    count = math.prod(size for _, size in remedy.sizes)
    where = "the same devices" if count == devices else f"{count:,} devices"
    return f"{batch}The whole job fits on {where}:"
