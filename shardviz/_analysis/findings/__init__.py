"""Says what is wrong with a layout."""

from shardviz._analysis.findings import capacity, declared, placement, splitting
from shardviz._analysis.fixes import with_fixes
from shardviz._records.bulk import collector_paused
from shardviz._records.finding import Finding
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
def findings(snapshot: Snapshot, earlier: Snapshot | None = None) -> list[Finding]:
    return with_fixes((found for check in _CHECKS for found in check(snapshot)), snapshot, earlier)
