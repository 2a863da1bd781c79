"""Writes a saved layout as JSON, and reads one only if it is sound. `schema` says what it holds."""

import json
import math
from collections import Counter
from typing import Any

import msgspec

from shardviz._core import schema
from shardviz._core.placement import MAX_DEVICES, MAX_RANK, OFF_DEVICE, DeviceMesh, Placement
from shardviz._core.schema import FORMAT, VERSION
from shardviz._core.snapshot import MAX_TENSORS, Snapshot
from shardviz._core.tensor import MAX_PIECES, TensorLayout

MAX_FILE_BYTES = 128 * 2**20


class FormatError(ValueError):
    """Completes the sentence "The file ..."."""


def dumps(snapshot: Snapshot) -> str:
    document = msgspec.to_builtins(schema.to_saved(snapshot))

    def section(value: Any) -> str:  # a record a line, so that version control can diff it
        if isinstance(value, list | tuple) and value:
            return "[\n  " + ",\n  ".join(map(json.dumps, value)) + "\n ]"
        return json.dumps(value)

    return "{\n" + ",\n".join(f' "{k}": {section(v)}' for k, v in document.items()) + "\n}\n"


def loads(data: bytes) -> Snapshot:
    if not data.strip():
        raise FormatError("is empty")
    if data.startswith(b"version https://git-lfs"):
        raise FormatError("is a Git LFS pointer; run `git lfs pull` to get the layout")
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"is damaged, or is not JSON, which alone loads: {error}") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise FormatError("is not a shardviz layout; `layout.save('name.json')` writes one")
    version: Any = document.get("version")
    _require(type(version) is int and version >= 1, f"its version is {version!r}, not a number")
    if version > VERSION:
        raise FormatError(
            f"has format version {version}, newer than this shardviz reads ({VERSION}); "
            "upgrade shardviz"
        )
    if isinstance(document.get("tensors"), list) and len(document["tensors"]) > MAX_TENSORS:
        raise FormatError(f"is too large: it has more than {MAX_TENSORS:,} tensors")
    try:
        saved = msgspec.convert(document, schema.SavedLayout)
        meshes, placements = schema.placements_from(saved)
        snapshot = schema.snapshot_from(saved, placements)
    except IndexError:
        raise FormatError("is damaged: a placement or tensor refers to a missing entry") from None
    except (msgspec.ValidationError, ValueError) as error:
        raise FormatError(f"is damaged: {str(error).rstrip('.')}") from None
    _check(snapshot, meshes, placements)
    return snapshot


def _check(snapshot: Snapshot, meshes: list[DeviceMesh], placements: list[Placement]) -> None:
    """Refuses records that are each well formed but contradict one another."""
    for i, mesh in enumerate(meshes):
        if len(mesh) > MAX_DEVICES:
            raise FormatError(f"is too large: it has more than {MAX_DEVICES:,} devices")
        _require(len(mesh.sizes) == len(mesh.axes) <= MAX_RANK, f"meshes[{i}] has bad axes")
        filled = math.prod(mesh.sizes.values()) == len(mesh) == len(set(mesh.ids))
        _require(filled, f"the devices of meshes[{i}] don't fill its axes once each")
    for i, placement in enumerate(placements):
        used = [axis for axes in (*placement.spec, placement.unreduced) for axis in axes]
        if placement.mesh:
            valid = len(set(used) & placement.mesh.sizes.keys()) == len(used)
        else:
            valid = not placement.spec and not used and placement.memory in OFF_DEVICE
        valid &= len(placement.reductions) in (0, len(placement.unreduced))
        _require(valid, f"placements[{i}], with the axes {used}, doesn't fit its mesh")
    _require(not snapshot.chip or snapshot.chip.memory > 0, "its chip has no memory")
    _require(
        not snapshot.estimate or bool(snapshot.meshes),
        "it has an estimate, but no tensor on a mesh",
    )
    _require(all(usage.limit for usage in snapshot.usage), "a device has no memory")
    for name, count in Counter(n for t in snapshot.tensors for n in t.names).most_common(1):
        _require(count == 1, f"the name {name!r} occurs twice")
    for tensor in snapshot.tensors:
        _require(_is_consistent(tensor), f"the shape of {tensor.name!r} doesn't fit its layout")


def _is_consistent(tensor: TensorLayout) -> bool:
    rank = len(tensor.shape)
    if rank > MAX_RANK or (tensor.scale_nbytes and 0 in tensor.shape) or tensor.nbytes >= 2**63:
        return False
    if tensor.placement.mesh and len(tensor.placement.spec) != rank:
        return False
    if tensor.heads and (tensor.heads.dim >= rank or not tensor.heads.count):
        return False
    if tensor.strides and not (len(tensor.strides) == rank and _has_whole_runs(tensor)):
        return False
    return not tensor.cuts or (
        len(tensor.cuts) == rank
        and all(
            len(edges) == parts + 1 and list(edges) == sorted(edges) and edges[::parts] == (0, size)
            for edges, parts, size in zip(tensor.cuts, tensor.splits, tensor.shape, strict=True)
        )
    )


def _has_whole_runs(tensor: TensorLayout) -> bool:
    return math.prod(map(len, tensor.strides)) <= MAX_PIECES and all(
        runs
        and list(runs) == sorted(runs)
        and runs[-1][0] == size
        and max(at for _, at in runs) < n
        for runs, size, n in zip(tensor.strides, tensor.shape, tensor.splits, strict=True)
    )


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise FormatError(f"is damaged: {problem}")
