"""Writes a saved layout as JSON, and reads one only if it is sound. `schema` says what it holds."""

import json
import math
import types
import typing
from functools import cache
from typing import Any

from shardviz._records import schema
from shardviz._records.placement import MAX_DEVICES, MAX_RANK, OFF_DEVICE, DeviceMesh, Placement
from shardviz._records.schema import FORMAT, VERSION
from shardviz._records.snapshot import MAX_TENSORS, Snapshot
from shardviz._records.tensor import MAX_PIECES, TensorLayout

MAX_FILE_BYTES = 128 * 2**20


class FormatError(ValueError):
    """Completes the sentence "The file ..."."""


def dumps(snapshot: Snapshot) -> str:
    document = schema.to_saved(snapshot)

    def section(value: Any) -> str:  # a record a line, so that version control can diff it
        if isinstance(value, list) and value:
            return "[\n  " + ",\n  ".join(map(json.dumps, value)) + "\n ]"
        return json.dumps(value)

    return "{\n" + ",\n".join(f' "{k}": {section(v)}' for k, v in document.items()) + "\n}\n"


def loads(data: bytes) -> Snapshot:
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"is damaged, or is not JSON: {error}") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise FormatError("is not a shardviz layout; `layout.save('name.json')` writes one")
    version: Any = document.get("version")
    _require(type(version) is int and version >= 1, f"its version is {version!r}")
    if version > VERSION:
        raise FormatError(
            f"has format version {version}, newer than this shardviz reads ({VERSION}); "
            "upgrade shardviz"
        )
    if isinstance(document.get("tensors"), list) and len(document["tensors"]) > MAX_TENSORS:
        raise FormatError(f"is too large: it has more than {MAX_TENSORS:,} tensors")
    saved: schema.SavedLayout = _decode(schema.SavedLayout, document, "layout")
    for i, mesh in enumerate(saved["meshes"]):
        _require(bool(mesh["ids"]), f"meshes[{i}] has no devices")
    try:
        meshes = list(map(schema.mesh_from, saved["meshes"]))
        placements = [schema.placement_from(each, meshes) for each in saved["placements"]]
        snapshot = schema.snapshot_from(saved, placements)
    except IndexError:
        raise FormatError("is damaged: a placement or tensor refers to a missing entry") from None
    except ValueError as error:
        raise FormatError(f"is damaged: {str(error).rstrip('.')}") from None
    _check(snapshot, meshes, placements)
    return snapshot


_hints = cache(typing.get_type_hints)


def _decode(hint: Any, value: object, where: str) -> Any:
    """The value as the type that the schema declares."""
    if hint in (str, int, bool):
        if type(value) is not hint or (isinstance(value, int) and not 0 <= value < 2**63):
            expected = {str: "text", int: "a whole number", bool: "true or false"}[hint]
            raise FormatError(f"is damaged: {where} is {value!r:.40}, not {expected}")
        return value
    if hint is float:
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        _require(is_number and 0 <= value < 2**63, f"{where} is {value!r:.40}, not a number")  # type: ignore[operator]
        return value
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        return None if value is None else _decode(arguments[0], value, where)
    if origin is typing.Literal:
        _require(value in arguments, f"{where} is {value!r:.40}, not one of {arguments}")
        return value
    if origin is tuple:
        if not isinstance(value, list):
            raise FormatError(f"is damaged: {where} is not a list")
        arguments = arguments[:1] * len(value) if arguments[-1] is ... else arguments
        _require(len(value) == len(arguments), f"{where} has the wrong length")
        return tuple(_decode(arguments[i], item, f"{where}[{i}]") for i, item in enumerate(value))
    if not isinstance(value, dict):
        raise FormatError(f"is damaged: {where} is not an object")
    hints, required = _hints(hint), hint.__required_keys__
    _require(required <= value.keys(), f"{where} lacks {sorted(required - value.keys())}")
    _require(value.keys() <= hints.keys(), f"{where} has unknown {sorted(value.keys() - hints)}")
    return {key: _decode(hints[key], item, f"{where}.{key}") for key, item in value.items()}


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
        _require(valid, f"placements[{i}] doesn't fit its mesh")
    _require(not snapshot.chip or snapshot.chip.memory > 0, "its chip has no memory")
    _require(not snapshot.estimate or bool(snapshot.meshes), "its estimate has no mesh")
    _require(all(usage.limit for usage in snapshot.usage), "a device has no memory")
    names = sum(len(tensor.names) for tensor in snapshot.tensors)
    _require(len(snapshot.by_name) == names, "a tensor's name occurs twice")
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
