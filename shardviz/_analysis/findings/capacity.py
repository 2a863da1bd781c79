"""The finding that a plan doesn't fit its chip."""

import math
from collections.abc import Callable, Iterator

from shardviz._analysis.findings.wording import finding
from shardviz._analysis.memory import memory_of
from shardviz._records import remedies, words
from shardviz._records.chips import Chip
from shardviz._records.estimate import Estimate, Option
from shardviz._records.finding import Finding
from shardviz._records.snapshot import Snapshot

Refit = Callable[[Snapshot], remedies.PlanAgain | None]
"""Finds a mesh on which a plan fits. That takes sharders, which analyses don't have."""


def over_capacity(snapshot: Snapshot, refit: Refit) -> Iterator[Finding]:
    chip = snapshot.chip
    if chip is None or not snapshot.meshes:
        return
    estimate = snapshot.estimate
    fullest = estimate.peak_nbytes if estimate else memory_of(snapshot).fullest
    if fullest <= chip.memory:
        return
    remedy = refit(snapshot)
    needs = f"The fullest device needs {words.size(fullest)} of {words.size(chip.memory)}"
    if estimate:
        detail = (
            f"{needs}, by an estimate. {_what_would(estimate, len(snapshot.meshes[0]), remedy)}"
        )
    else:
        detail = f"{needs}, and activations are not counted."
        detail += "" if remedy else " No mesh of such chips would hold it."
    over = fullest - chip.memory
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
