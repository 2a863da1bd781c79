"""Findings about tensors that aren't on the mesh with the rest."""

import math
from collections.abc import Iterator

from shardviz._core import remedies, words
from shardviz._core.finding import Finding
from shardviz._core.placement import DeviceMesh, Placement, device_name
from shardviz._core.snapshot import Snapshot
from shardviz._core.tensor import TensorLayout
from shardviz._core.types import LOOSE_KINDS
from shardviz._inspect.findings.wording import finding, severity_of, subject, total
from shardviz._inspect.memory import memory_of, memory_use
from shardviz._inspect.pairing import parameter_of

_UNEVEN_RATIO = 1.25


def without_data(snapshot: Snapshot) -> Iterator[Finding]:
    if gone := snapshot.where(lambda placement: placement.memory == "deleted"):
        yield finding(
            "deleted",
            "error",
            gone,
            total(gone),
            f"{subject(gone, 'has', 'have')} been deleted ({words.size(total(gone))}).",
            "A jitted function that donates its arguments deletes them, and returns live ones.",
            remedies.UseResult(),
        )
    empty = snapshot.where(lambda placement: placement.memory == "meta")
    if empty := empty + [t for t in snapshot.where(lambda p: p.is_on_ranks) if t.on_meta]:
        yield finding(
            "meta",
            "warning",
            empty,
            total(empty),
            f"{subject(empty, 'has', 'have')} a shape but no data ({words.size(total(empty))}).",
            "The model can be planned with sv.plan, but can't run.",
            remedies.Initialize(),
        )


def left_behind(snapshot: Snapshot) -> Iterator[Finding]:
    span = max(map(len, snapshot.meshes), default=0)
    alone = snapshot.where(lambda p: p.device_count == 1 and not p.is_ranks_own)
    # Where its parameter is on the mesh, a gradient or state is reported as unlike that.
    parameters = parameter_of(snapshot)
    alone = [t for t in alone if parameters.get(t.name, t).placement.device_count <= 1]
    if alone and (
        span > 1 or (snapshot.idle_devices and not all(tensor.is_tiny for tensor in alone))
    ):
        devices = sorted({t.placement.mesh.devices[0] for t in alone if t.placement.mesh})
        where = f"{device_name(devices[0])} alone" if len(devices) == 1 else "one device each"
        idle = subject(range(snapshot.idle_devices), "holds", "hold", "other device")
        yield finding(
            "one-device",
            severity_of(alone),
            alone,
            total(alone),
            f"{subject(alone, 'sits', 'sit')} on {where} ({words.size(total(alone))}).",
            f"The rest span {span} devices." if span > 1 else f"{idle} nothing.",
            remedies.Shard(),
        )
    # A torch optimizer counts its steps on the host, by design.
    host = snapshot.where(lambda placement: placement.memory == "host")
    if host := [tensor for tensor in host if tensor.shape or tensor.kind != "optimizer state"]:
        yield finding(
            "on-host",
            severity_of(host),
            host,
            total(host),
            f"{subject(host, 'is', 'are')} on the host ({words.size(total(host))}).",
            "The rest are on devices." if span else "Nothing has been placed on a device.",
            remedies.Shard(),
        )


def mixed_meshes(snapshot: Snapshot) -> Iterator[Finding]:
    if len(snapshot.meshes) < 2:
        return
    main = snapshot.meshes[0]
    if strays := snapshot.where(lambda placement: _is_foreign(placement, main)):
        other = strays[0].placement.mesh
        assert other is not None
        how = ", with other devices or another order" if other.axes == main.axes else ""
        yield finding(
            "mixed-meshes",
            severity_of(strays),
            strays,
            total(strays),
            f"{subject(strays, 'is', 'are')} on another mesh ({words.size(total(strays))}).",
            f"Most are on {main}, and these on {other}{how}; using them together reshards or "
            "fails.",
            remedies.Shard(),
        )


def _is_foreign(placement: Placement, main: DeviceMesh) -> bool:
    mesh = placement.mesh
    if mesh is None or len(mesh) == 1 or mesh == main:
        return False
    if not mesh.named:
        return set(mesh.devices) != set(main.devices)
    return mesh.devices != main.devices or any(placement.spec)


def uneven(snapshot: Snapshot) -> Iterator[Finding]:
    lopsided = [t for t in snapshot.where(lambda p: p.is_on_ranks) if _is_lopsided(t)]
    if len(snapshot.meshes) < 2 and not (lopsided or any(t.cuts for t in snapshot.tensors)):
        return
    tensors = [t for t in snapshot.tensors if not (t.is_tiny or t.placement.is_ranks_own)]
    tensors = [tensor for tensor in tensors if tensor.kind != "gathered"]
    large = memory_use(tensors).devices.values()
    if max(large, default=0) <= _UNEVEN_RATIO * min(large, default=0):
        return
    held = memory_of(snapshot).devices  # tiny tensors too, as on the devices' cards
    fullest = max(held, key=held.__getitem__)
    excess = held[fullest] - sum(held.values()) // len(held)
    partial = [t for t in tensors if 0 < t.placement.device_count < len(large)]
    partial = [tensor for tensor in partial if tensor.kind not in LOOSE_KINDS]
    why = " Their sharded dimensions don't divide by the ranks." if lopsided and not partial else ""
    # Tensors on the main mesh are where a fix would put them, though others reach further.
    can_move = all(t.placement.mesh != snapshot.meshes[0] for t in partial)
    yield finding(
        "uneven",
        "warning",
        partial or lopsided,
        excess,
        f"{device_name(fullest)} holds {words.size(excess)} more than the average device.",
        f"It has {words.size(held[fullest])} and the emptiest {words.size(min(held.values()))}, so "
        f"it will run out first.{why}",
        remedies.SplitEvenly() if why else remedies.Shard() if can_move else None,
    )


def _is_lopsided(tensor: TensorLayout) -> bool:
    evenly = tensor.nbytes / math.prod(tensor.splits)
    return not tensor.is_tiny and tensor.shard_nbytes > evenly


def no_longer_split(snapshot: Snapshot, earlier: Snapshot) -> Iterator[Finding]:
    whole = snapshot.where(lambda placement: 1 < placement.copies == placement.device_count)
    lost = {
        tensor.name: old.placement.spec
        for tensor in whole
        if (old := earlier.by_name.get(tensor.name)) and not (tensor.is_tiny or tensor.abstract)
        if (old.shape, old.placement.mesh) == (tensor.shape, tensor.placement.mesh)
        if old.copies < tensor.copies and not tensor.note
    }
    if tensors := [snapshot.by_name[name] for name in lost]:
        extra = sum(t.shard_nbytes - earlier.by_name[t.name].shard_nbytes for t in tensors)
        yield finding(
            "lost-sharding",
            "warning",
            tensors,
            extra,
            f"{subject(tensors, 'was', 'were')} sharded, and {'is' if len(lost) == 1 else 'are'} "
            "now replicated on every device.",
            f"A device holds {words.size(extra)} more.",
            remedies.Respec(tuple(lost.items())),
        )
