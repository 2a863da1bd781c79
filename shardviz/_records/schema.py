"""What a saved layout holds. docs/file-format.md describes it.

These types are the format, and the records are not: a record can gain a field, and the file stays
as it is. A change here needs a new VERSION, a way to read the old one, and a file in tests/saved/.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NotRequired, TypedDict, cast

from shardviz._records import estimate_schema
from shardviz._records.chips import CHIPS, Chip
from shardviz._records.placement import DeviceMesh, Placement
from shardviz._records.snapshot import DeviceUsage, Snapshot
from shardviz._records.tensor import Heads, Holder, HolderKind, OutsideFsdp, TensorLayout
from shardviz._records.types import Kind

FORMAT = "shardviz-layout"
VERSION = 3
"""Each version so far has only added optional fields, so one reader takes them all."""


class SavedMesh(TypedDict):
    axes: tuple[tuple[str, int], ...]
    ids: tuple[int, ...]
    platform: NotRequired[str]
    named: NotRequired[bool]


class SavedPlacement(TypedDict, total=False):
    mesh: int | None
    spec: tuple[tuple[str, ...], ...]
    memory: str
    unreduced: tuple[str, ...]  # since version 2
    reductions: tuple[str, ...]  # since version 2


class SavedHeads(TypedDict):
    dim: int
    count: int
    fused: NotRequired[bool]


class SavedOutsideFsdp(TypedDict):
    module: str
    like: str
    trained: bool
    late: NotRequired[bool]


class SavedHolder(TypedDict):
    kind: HolderKind
    variables: tuple[str, ...]


class SavedTensor(TypedDict):
    name: str
    shape: tuple[int, ...]
    dtype: str
    itemsize: int
    placement: int
    aliases: NotRequired[tuple[str, ...]]
    kind: NotRequired[str]
    note: NotRequired[str]
    abstract: NotRequired[bool]
    cuts: NotRequired[tuple[tuple[int, ...], ...]]
    heads: NotRequired[SavedHeads | None]
    annotation: NotRequired[tuple[tuple[str, ...], ...] | None]
    lost_tie: NotRequired[str]
    scale_nbytes: NotRequired[int]  # since version 2
    strides: NotRequired[tuple[tuple[tuple[int, int], ...], ...]]  # since version 2
    on_meta: NotRequired[bool]  # since version 2
    outside_fsdp: NotRequired[SavedOutsideFsdp]  # since version 2
    has_style: NotRequired[bool]  # since version 2
    mesh_slice: NotRequired[tuple[str, ...]]  # since version 3
    frozen: NotRequired[bool]  # since version 3
    holder: NotRequired[SavedHolder]  # since version 3


class SavedChip(TypedDict):
    name: str
    memory: int
    link: NotRequired[int]


class SavedUsage(TypedDict):
    platform: str
    id: int
    used: int
    limit: int


class SavedLayout(TypedDict):
    format: str
    version: int
    meshes: tuple[SavedMesh, ...]
    placements: tuple[SavedPlacement, ...]
    title: str
    tensors: tuple[SavedTensor, ...]
    hidden: NotRequired[int]
    idle_devices: NotRequired[int]
    torch: NotRequired[bool]
    chip: NotRequired[SavedChip | None]
    usage: NotRequired[tuple[SavedUsage, ...]]  # since version 2
    estimate: NotRequired[estimate_schema.SavedEstimate]  # since version 2
    checkpoint: NotRequired[bool]  # since version 2


def _unless_usual(**fields: tuple[object, object]) -> dict[str, Any]:
    """Takes each optional field's value and its default, and leaves out those that are equal."""
    return {key: value for key, (value, default) in fields.items() if value != default}


def to_saved(snapshot: Snapshot) -> Mapping[str, Any]:
    """Meshes and placements are stored once, and referred to by position."""
    placements = {p: i for i, p in enumerate(snapshot.by_placement)}
    meshes = {m: i for i, m in enumerate(dict.fromkeys(p.mesh for p in placements if p.mesh))}
    chip = snapshot.chip
    usage = [
        {"platform": platform, "id": number, "used": used, "limit": limit}
        for (platform, number), used, limit in snapshot.usage
    ]
    saved_chip = chip and {"name": chip.name, "memory": chip.memory} | _unless_usual(
        link=(chip.link, 0)
    )
    estimate = snapshot.estimate and estimate_schema.to_saved(snapshot.estimate)
    return {
        "format": FORMAT,
        "version": VERSION,
        "meshes": [
            {"axes": mesh.axes, "ids": list(mesh.ids)}
            | _unless_usual(platform=(mesh.platform, ""), named=(mesh.named, True))
            for mesh in meshes
        ],
        "placements": [
            _unless_usual(
                mesh=(p.mesh and meshes[p.mesh], None),
                spec=(p.spec, ()),
                memory=(p.memory, "device"),
                unreduced=(p.unreduced, ()),
                reductions=(p.reductions, ()),
            )
            for p in placements
        ],
        "title": snapshot.title,
        "tensors": [_saved_tensor(t, placements[t.placement]) for t in snapshot.tensors],
    } | _unless_usual(
        hidden=(snapshot.hidden, 0),
        idle_devices=(snapshot.idle_devices, 0),
        torch=(snapshot.torch, False),
        chip=(saved_chip, None),
        usage=(usage, []),
        estimate=(estimate, None),
        checkpoint=(snapshot.is_checkpoint, False),
    )


def _saved_tensor(tensor: TensorLayout, placement: int) -> dict[str, Any]:
    heads, outside, holder = tensor.heads, tensor.outside_fsdp, tensor.holder
    saved_outside = outside and {
        "module": outside.module,
        "like": outside.like,
        "trained": outside.is_trained,
    } | _unless_usual(late=(outside.is_late, False))
    saved_heads = heads and {"dim": heads.dim, "count": heads.count} | _unless_usual(
        fused=(heads.fused, False)
    )
    return {
        "name": tensor.name,
        "shape": tensor.shape,
        "dtype": tensor.dtype,
        "itemsize": tensor.itemsize,
        "placement": placement,
    } | _unless_usual(
        aliases=(tensor.aliases, ()),
        kind=(tensor.kind, ""),
        note=(tensor.note, ""),
        abstract=(tensor.abstract, False),
        cuts=(tensor.cuts, ()),
        heads=(saved_heads, None),
        annotation=(tensor.annotation, None),
        lost_tie=(tensor.lost_tie, ""),
        scale_nbytes=(tensor.scale_nbytes, 0),
        strides=(tensor.strides, ()),
        on_meta=(tensor.on_meta, False),
        outside_fsdp=(saved_outside, None),
        has_style=(tensor.has_style, True),
        mesh_slice=(tensor.mesh_slice, ()),
        frozen=(tensor.is_frozen, False),
        holder=(holder and {"kind": holder.kind, "variables": holder.variables}, None),
    )


def mesh_from(saved: SavedMesh) -> DeviceMesh:
    platform, named = saved.get("platform", ""), saved.get("named", True)
    return DeviceMesh(axes=saved["axes"], ids=saved["ids"], platform=platform, named=named)


def placement_from(saved: SavedPlacement, meshes: list[DeviceMesh]) -> Placement:
    position = saved.get("mesh")
    return Placement(
        mesh=None if position is None else meshes[position],
        spec=saved.get("spec", ()),
        memory=saved.get("memory", "device"),
        unreduced=saved.get("unreduced", ()),
        reductions=saved.get("reductions", ()),
    )


def snapshot_from(saved: SavedLayout, placements: list[Placement]) -> Snapshot:
    chip, estimate = saved.get("chip"), saved.get("estimate")
    capacity = chip["memory"] if chip else 0
    return Snapshot(
        title=saved["title"],
        tensors=tuple(_tensor_from(tensor, placements) for tensor in saved["tensors"]),
        hidden=saved.get("hidden", 0),
        idle_devices=saved.get("idle_devices", 0),
        torch=saved.get("torch", False),
        chip=_chip_from(chip) if chip else None,
        estimate=estimate_schema.estimate_from(estimate, capacity) if estimate else None,
        is_checkpoint=saved.get("checkpoint", False),
        usage=tuple(
            DeviceUsage((each["platform"], each["id"]), each["used"], each["limit"])
            for each in saved.get("usage", ())
        ),
    )


def _tensor_from(saved: SavedTensor, placements: list[Placement]) -> TensorLayout:
    heads, outside, holder = saved.get("heads"), saved.get("outside_fsdp"), saved.get("holder")
    return TensorLayout(
        name=saved["name"],
        shape=saved["shape"],
        dtype=saved["dtype"],
        itemsize=saved["itemsize"],
        placement=placements[saved["placement"]],
        aliases=saved.get("aliases", ()),
        kind=cast(Kind, saved.get("kind", "")),
        note=saved.get("note", ""),
        abstract=saved.get("abstract", False),
        cuts=saved.get("cuts", ()),
        heads=Heads(heads["dim"], heads["count"], heads.get("fused", False)) if heads else None,
        annotation=saved.get("annotation"),
        lost_tie=saved.get("lost_tie", ""),
        scale_nbytes=saved.get("scale_nbytes", 0),
        strides=saved.get("strides", ()),
        on_meta=saved.get("on_meta", False),
        outside_fsdp=_outside_from(outside) if outside else None,
        has_style=saved.get("has_style", True),
        mesh_slice=saved.get("mesh_slice", ()),
        is_frozen=saved.get("frozen", False),
        holder=Holder(holder["kind"], holder["variables"]) if holder else None,
    )


def _outside_from(saved: SavedOutsideFsdp) -> OutsideFsdp:
    return OutsideFsdp(saved["module"], saved["like"], saved["trained"], saved.get("late", False))


def _chip_from(saved: SavedChip) -> Chip:
    """The saved figures stand, and whatever else is known of a chip comes from its name."""
    name, memory = saved["name"], saved["memory"]
    known = next((chip for chip in CHIPS.values() if chip.name == name), Chip(name, memory))
    return replace(known, memory=memory, link=saved.get("link", 0))
