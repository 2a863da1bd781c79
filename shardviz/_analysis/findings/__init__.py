"""Says what is wrong with a layout."""

from collections.abc import Iterable

from shardviz._analysis.findings import capacity, declared, placement, splitting
from shardviz._records.bulk import collector_paused
from shardviz._records.finding import SEVERITIES, Finding
from shardviz._records.snapshot import Snapshot

_CHECKS = (
    capacity.over_capacity,
    placement.without_data,
    placement.left_behind,
    placement.mixed_meshes,
    placement.uneven,
    splitting.replicated,
    splitting.cut_heads,
    splitting.unused_axes,
    declared.lost_ties,
    declared.ignored_annotations,
    declared.unlike_parameters,
)

LABELS = {
    "deleted": "deleted",
    "meta": "no data",
    "one-device": "on one device",
    "on-host": "on the host",
    "mixed-meshes": "other mesh",
    "uneven": "",
    "replicated": "replicated",
    "split-heads": "splits heads",
    "split-qkv": "splits QKV",
    "unused-axis": "",
    "lost-tie": "lost its tie",
    "annotation": "not as annotated",
    "unlike-parameters": "unlike its parameter",
    "over-capacity": "",
    "lost-sharding": "",
    "regathered": "gathers, then splits",
    "batch-unsplit": "whole batch",
    "replicated-gradients": "",
    "attention-gather": "gathers",
}
"""Every code, with the mark that it leaves on its rows."""


@collector_paused()
def findings(snapshot: Snapshot) -> list[Finding]:
    return ranked(finding for check in _CHECKS for finding in check(snapshot))


def ranked(found: Iterable[Finding]) -> list[Finding]:
    return sorted(found, key=lambda finding: (SEVERITIES.index(finding.severity), -finding.nbytes))
