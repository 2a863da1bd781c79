"""The finding that a plan doesn't fit its chip."""

from collections.abc import Callable, Iterator

from shardviz._analysis.findings.wording import finding
from shardviz._analysis.memory import memory_of
from shardviz._records import remedies, words
from shardviz._records.finding import Finding
from shardviz._records.snapshot import Snapshot

Refit = Callable[[Snapshot], remedies.PlanAgain | None]
"""Finds a mesh on which a plan fits. That takes sharders, which analyses don't have."""


def over_capacity(snapshot: Snapshot, refit: Refit) -> Iterator[Finding]:
    chip = snapshot.chip
    if chip is None or not snapshot.meshes:
        return
    fullest = memory_of(snapshot).fullest
    if fullest <= chip.memory:
        return
    remedy = refit(snapshot)
    yield finding(
        "over-capacity",
        "error",
        [],
        fullest - chip.memory,
        f"It doesn't fit: {words.size(fullest - chip.memory)} too much for a {chip.name}.",
        f"The fullest device needs {words.size(fullest)} of {words.size(chip.memory)}, and "
        "activations are not counted."
        + ("" if remedy else " No mesh of such chips would hold it."),
        remedy,
    )
