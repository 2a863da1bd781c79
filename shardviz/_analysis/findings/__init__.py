"""Says what is wrong with a layout."""

from dataclasses import replace

from shardviz._analysis.findings import (
    capacity,
    copies,
    declared,
    heads,
    placement,
    ranks,
    unchecked,
)
from shardviz._analysis.fixes import with_fixes
from shardviz._records.bulk import collector_paused
from shardviz._records.finding import Finding
from shardviz._records.snapshot import Snapshot
from shardviz._records.types import LOOSE_KINDS

_CHECKS = (
    placement.without_data,
    placement.left_behind,
    ranks.outside_fsdp,
    ranks.plain_weights,
    ranks.stray_state,
    ranks.mesh_slices,
    placement.mixed_meshes,
    copies.needless_copies,
    heads.cut_heads,
    copies.unused_axes,
    declared.lost_ties,
    declared.ignored_annotations,
    declared.unlike_parameters,
    unchecked.unknown,
)

LABELS = {
    "deleted": "deleted",
    "meta": "no data",
    "one-device": "on one device",
    "on-host": "on the host",
    "outside-fsdp": "outside FSDP",
    "mixed-meshes": "other mesh",
    "mesh-slice": "",
    "gathered": "",
    "uneven": "",
    "replicated": "replicated",
    "partly-replicated": "copied along an axis",
    "split-heads": "splits heads",
    "split-qkv": "splits QKV",
    "unused-axis": "",
    "lost-tie": "lost its tie",
    "annotation": "not as annotated",
    "unlike-parameters": "unlike its parameter",
    "over-capacity": "",
    "unknown": "",
    "unreached": "",
    "lost-sharding": "no longer split",
    "regathered": "gathers, then splits",
    "unpartitioned": "works on the whole",
    "batch-unsplit": "whole batch",
    "replicated-gradients": "",
    "attention-gather": "gathers",
    "large-temporary": "large temporary",
    "heavy-traffic": "",
}
"""Every code, with the mark that it leaves on its rows."""
UNCHECKED = ("unknown", "unreached")
"""The codes that say which tensors a tick doesn't cover."""
WITHOUT_TICK = (*UNCHECKED, "mesh-slice", "gathered")
"""The notes that may well be meant, but that a tick would talk over."""


@collector_paused()
def findings(
    snapshot: Snapshot, refit: capacity.Refit, earlier: Snapshot | None = None
) -> list[Finding]:
    """With `earlier`, also what has gone wrong since."""
    if snapshot.is_checkpoint:
        return [unchecked.stored_once(), *unchecked.unknown(snapshot)]
    judged = snapshot
    if any(tensor.kind in LOOSE_KINDS for tensor in snapshot.tensors):  # no fix can reach these
        judged = replace(
            snapshot, tensors=tuple(t for t in snapshot.tensors if t.kind not in LOOSE_KINDS)
        )
    found = [each for check in _CHECKS for each in check(judged)]
    found += [*capacity.over_capacity(snapshot, refit), *placement.uneven(snapshot)]
    found += [*ranks.gathered(snapshot), *unchecked.unreached(snapshot)]
    if earlier:
        named = {name for each in found if each.severity != "note" for name in each.names}
        found += (f for f in placement.no_longer_split(judged, earlier) if not named >= {*f.names})
    return with_fixes(found, judged, earlier)
