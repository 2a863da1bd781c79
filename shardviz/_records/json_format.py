"""The saved form of a layout. docs/file-format.md describes it."""

from __future__ import annotations

import json
import math
import types
import typing
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from typing import Any

from shardviz._records.placement import MAX_DEVICES, MAX_RANK, OFF_DEVICE, DeviceMesh, Placement
from shardviz._records.snapshot import MAX_TENSORS, Snapshot
from shardviz._records.tensor import TensorLayout

FORMAT = "shardviz-layout"
VERSION = 1
MAX_FILE_BYTES = 128 * 2**20

Tables = Mapping[type, Any]
"""Meshes and placements are stored once, in tables, and referred to by position."""


class FormatError(ValueError):
    """Completes the sentence "The file ..."."""


def dumps(snapshot: Snapshot) -> str:
    placements = list(dict.fromkeys(tensor.placement for tensor in snapshot.tensors))
    meshes = list(dict.fromkeys(placement.mesh for placement in placements if placement.mesh))
    tables = {
        Placement: {placement: i for i, placement in enumerate(placements)},
        DeviceMesh: {mesh: i for i, mesh in enumerate(meshes)},
    }
    document = {
        "format": FORMAT,
        "version": VERSION,
        "meshes": [_encode_fields(mesh, tables) for mesh in meshes],
        "placements": [_encode_fields(placement, tables) for placement in placements],
        **_encode_fields(snapshot, tables),
    }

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
    if not isinstance(document, dict) or document.pop("format", None) != FORMAT:
        raise FormatError("is not a shardviz layout; `layout.save('name.json')` writes one")
    version = document.pop("version", None)
    _require(type(version) is int and version >= 1, f"its version is {version!r}")
    if version > VERSION:
        raise FormatError(
            f"has format version {version}, newer than this shardviz reads ({VERSION}); "
            "upgrade shardviz"
        )
    if isinstance(document.get("tensors"), list) and len(document["tensors"]) > MAX_TENSORS:
        raise FormatError(f"is too large: it has more than {MAX_TENSORS:,} tensors")
    tables: dict[type, Any] = {}
    for key, record in (("meshes", DeviceMesh), ("placements", Placement)):
        rows = document.pop(key, None)
        _require(isinstance(rows, list), f"it has no list of {key}")
        tables[record] = [
            _decode_fields(record, row, tables, f"{key}[{i}]") for i, row in enumerate(rows)
        ]
    snapshot = _decode_fields(Snapshot, document, tables, "layout")
    _check(snapshot, tables[DeviceMesh], tables[Placement])
    return snapshot


def _encode_fields(record: Any, tables: Tables) -> dict[str, Any]:
    values = ((field, getattr(record, field.name)) for field in fields(record))
    return {f.name: _encode(value, tables) for f, value in values if value != f.default}


def _encode(value: Any, tables: Tables) -> Any:
    if isinstance(value, tuple | range):
        return [_encode(item, tables) for item in value]
    if type(value) in tables:
        return tables[type(value)][value]
    return _encode_fields(value, tables) if is_dataclass(value) else value


@cache
def _schema(record: type) -> tuple[dict[str, Any], set[str]]:
    required = {field.name for field in fields(record) if field.default is MISSING}
    return typing.get_type_hints(record), required


def _decode_fields(record: type, value: Any, tables: Tables, where: str) -> Any:
    hints, required = _schema(record)
    _require(isinstance(value, dict), f"{where} is not an object")
    _require(required <= value.keys(), f"{where} lacks {sorted(required - value.keys())}")
    _require(value.keys() <= hints.keys(), f"{where} has unknown {sorted(value.keys() - hints)}")
    _require(value.get("ids") != [], f"{where} has no devices")
    return record(**{k: _decode(hints[k], v, tables, f"{where}.{k}") for k, v in value.items()})


def _decode(hint: Any, value: Any, tables: Tables, where: str) -> Any:
    """The value as the type that the record declares."""
    if hint in (str, int, bool):
        if type(value) is not hint or (hint is int and not 0 <= value < 2**63):
            expected = {str: "text", int: "a whole number", bool: "true or false"}[hint]
            _require(False, f"{where} is {value!r:.40}, not {expected}")
        return value
    if hint in tables:
        position = _decode(int, value, tables, where)
        _require(position < len(tables[hint]), f"{where} refers to a missing entry")
        return tables[hint][position]
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        return None if value is None else _decode(arguments[0], value, tables, where)
    if origin in (tuple, Sequence):
        _require(isinstance(value, list), f"{where} is not a list")
        if origin is Sequence or arguments[-1] is ...:
            arguments = arguments[:1] * len(value)
        _require(len(value) == len(arguments), f"{where} has the wrong length")
        return tuple(
            _decode(item_hint, item, tables, f"{where}[{i}]")
            for i, (item_hint, item) in enumerate(zip(arguments, value, strict=True))
        )
    return _decode_fields(hint, value, tables, where)


def _check(snapshot: Snapshot, meshes: list[DeviceMesh], placements: list[Placement]) -> None:
    """Refuses records that are each well formed but contradict one another."""
    for i, mesh in enumerate(meshes):
        if len(mesh) > MAX_DEVICES:
            raise FormatError(f"is too large: it has more than {MAX_DEVICES:,} devices")
        _require(len(mesh.sizes) == len(mesh.axes) <= MAX_RANK, f"meshes[{i}] has bad axes")
        filled = math.prod(mesh.sizes.values()) == len(mesh) == len(set(mesh.ids))
        _require(filled, f"the devices of meshes[{i}] don't fill its axes once each")
    for i, placement in enumerate(placements):
        used = [axis for axes in placement.spec for axis in axes]
        if placement.mesh:
            valid = len(set(used) & placement.mesh.sizes.keys()) == len(used)
        else:
            valid = not placement.spec and placement.memory in OFF_DEVICE
        _require(valid, f"placements[{i}] doesn't fit its mesh")
    _require(not snapshot.chip or snapshot.chip.memory > 0, "its chip has no memory")
    _require(bool(snapshot.tensors), "it has no tensors")
    names = sum(len(tensor.names) for tensor in snapshot.tensors)
    _require(len(snapshot.by_name) == names, "a tensor's name occurs twice")
    for tensor in snapshot.tensors:
        _require(_is_consistent(tensor), f"the shape of {tensor.name!r} doesn't fit its layout")


def _is_consistent(tensor: TensorLayout) -> bool:
    rank = len(tensor.shape)
    if rank > MAX_RANK or tensor.nbytes >= 2**63:
        return False
    if tensor.placement.mesh and len(tensor.placement.spec) != rank:
        return False
    if tensor.heads and (tensor.heads.dim >= rank or not tensor.heads.count):
        return False
    return not tensor.cuts or (
        len(tensor.cuts) == rank
        and all(
            len(edges) == parts + 1 and list(edges) == sorted(edges) and edges[::parts] == (0, size)
            for edges, parts, size in zip(tensor.cuts, tensor.splits, tensor.shape, strict=True)
        )
    )


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise FormatError(f"is damaged: {problem}")
