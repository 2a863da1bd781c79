"""Findings about tensors that aren't on the mesh with the rest."""

from collections.abc import Iterator

from shardviz._analysis.findings.declared import without_followers
from shardviz._analysis.findings.wording import finding, is_tiny, severity_of, subject, total
from shardviz._analysis.memory import memory_use
from shardviz._records import remedies, words
from shardviz._records.finding import Finding
from shardviz._records.placement import DeviceMesh, Placement, device_name
from shardviz._records.remedies import Remedy
from shardviz._records.snapshot import Snapshot
from shardviz._records.tensor import TensorLayout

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
    if empty := snapshot.where(lambda placement: placement.memory == "meta"):
        yield finding(
            "meta",
            "warning",
            empty,
            total(empty),
            f"{subject(empty, 'has', 'have')} a shape but no data ({words.size(total(empty))}).",
            "The model can be planned with sv.plan, but can't run.",
            remedies.Initialize(),
        )


def _onto_the_mesh(tensors: list[TensorLayout]) -> Remedy:
    is_state = tensors and all(tensor.kind == "optimizer state" for tensor in tensors)
    return remedies.FollowParameters("optimizer state") if is_state else remedies.Shard()


def left_behind(snapshot: Snapshot) -> Iterator[Finding]:
    span = max(map(len, snapshot.meshes), default=0)
    alone = snapshot.where(lambda placement: placement.device_count == 1)
    alone = without_followers(alone, snapshot) if span > 1 else alone
    if alone and (span > 1 or (snapshot.idle_devices and not all(map(is_tiny, alone)))):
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
            _onto_the_mesh(alone),
        )
    if host := snapshot.where(lambda placement: placement.memory == "host"):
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
    if len(snapshot.meshes) < 2 and not any(tensor.cuts for tensor in snapshot.tensors):
        return
    tensors = [tensor for tensor in snapshot.tensors if not is_tiny(tensor)]
    held = memory_use(tensors).devices
    fullest = max(held, key=held.__getitem__, default=None)
    if fullest is None or held[fullest] <= _UNEVEN_RATIO * min(held.values()):
        return
    excess = held[fullest] - sum(held.values()) // len(held)
    partial = [tensor for tensor in tensors if 0 < tensor.placement.device_count < len(held)]
    yield finding(
        "uneven",
        "warning",
        partial,
        excess,
        f"{device_name(fullest)} holds {words.size(excess)} more than the average device.",
        f"It has {words.size(held[fullest])} and the emptiest {words.size(min(held.values()))}, so "
        "it will run out first.",
        _onto_the_mesh(partial),
    )
