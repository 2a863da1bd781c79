"""The finding that a plan doesn't fit its chip."""

import math
from collections.abc import Iterator

from shardviz._analysis.findings.wording import finding
from shardviz._analysis.memory import memory_use
from shardviz._records import remedies, words
from shardviz._records.finding import Finding
from shardviz._records.mesh_sizes import axis_uses
from shardviz._records.snapshot import Snapshot

_SUGGESTED_FILL = 0.75  # leaves room for activations, and for what can't be split


def over_capacity(snapshot: Snapshot) -> Iterator[Finding]:
    chip = snapshot.chip
    if chip is None or not snapshot.meshes:
        return
    memory = memory_use(snapshot.tensors)
    excess = memory.fullest - chip.memory
    if excess <= 0:
        return
    headline = f"It doesn't fit: {words.size(excess)} too much for a {chip.name}."
    detail = (
        f"The fullest device needs {words.size(memory.fullest)} of {words.size(chip.memory)}, and "
        "activations are not counted."
    )
    sizes = dict(snapshot.meshes[0].sizes)
    uses = {"fsdp": "fsdp"} | axis_uses(sizes)
    shortfall = memory.distinct / (_SUGGESTED_FILL * chip.memory * len(snapshot.meshes[0]))
    growth = 2 ** max(
        int(memory.even_share > 0.9 * memory.fullest), math.ceil(math.log2(shortfall))
    )
    sizes[uses["fsdp"]] = sizes.get(uses["fsdp"], 1) * growth
    remedy = remedies.PlanAgain(tuple(sizes.items()), tuple(uses.items()))
    yield finding("over-capacity", "error", [], excess, headline, detail, remedy)
