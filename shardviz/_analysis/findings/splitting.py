"""Findings about how tensors are split over the mesh."""

import math
import re
from collections.abc import Iterator, Sequence

from shardviz._analysis.findings.declared import without_followers
from shardviz._analysis.findings.wording import finding, is_tiny, subject, total, use_strategy
from shardviz._records import remedies, words
from shardviz._records.finding import Finding
from shardviz._records.placement import DeviceMesh, Spec
from shardviz._records.remedies import Remedy
from shardviz._records.snapshot import Snapshot
from shardviz._records.tensor import TensorLayout
from shardviz._records.types import UNTRAINED_KINDS, Kind

_LARGE_BYTES = 2**18
_ALWAYS_LARGE_BYTES = 2**26
_LARGE_SHARE = 0.02  # of the bytes on a device
_BATCH = re.compile(r"(^|\.)(batch|inputs?|input_ids|labels?|tokens|targets?|x|y)($|\.)")
# Tensor parallelism leaves position tables and expert routers whole by design.
_USUALLY_WHOLE = re.compile(r"pos_|position|wpe|token_type|router|\.gate\.(weight|kernel)$")
_STORAGE_AXES = ("fsdp", "data", "dp", "batch")


def used_axes(snapshot: Snapshot) -> list[str]:
    """The axes of the main mesh that split something."""
    main = snapshot.meshes[0]
    used = {a for p in snapshot.by_placement if p.mesh == main for axes in p.spec for a in axes}
    return [axis for axis, size in main.axes if axis in used and size > 1]


def replicated(snapshot: Snapshot) -> Iterator[Finding]:
    whole = snapshot.where(lambda p: p.memory == "device" and 1 < p.copies == p.device_count)
    large = [t for t in whole if t.nbytes >= _LARGE_BYTES and _could_split(t)]
    large = without_followers(large, snapshot)
    if not large:
        return
    split = snapshot.where(lambda placement: placement.copies < placement.device_count)
    # ZeRO splits state beside whole parameters, and data parallelism splits the batch.
    kinds = {t.kind for t in split if not is_tiny(t) and not _BATCH.search(t.name)}
    on_a_device = sum(tensor.shard_nbytes for tensor in (*whole, *split))
    large = [t for t in large if t.kind in kinds or _belongs_to_split_model(t, kinds)]
    if total(large) < min(_ALWAYS_LARGE_BYTES, _LARGE_SHARE * on_a_device):
        return
    wasted = sum(tensor.nbytes * (tensor.copies - 1) for tensor in large)
    yield finding(
        "replicated",
        "warning",
        large,
        wasted,
        f"{subject(large, 'is', 'are', 'large tensor')} replicated, wasting {words.size(wasted)}.",
        f"Every device holds {words.size(total(large))} of these, while other tensors are split.",
        _splitting_further(large, used_axes(snapshot)),
    )


def _belongs_to_split_model(tensor: TensorLayout, split_kinds: set[Kind]) -> bool:
    return tensor.kind in UNTRAINED_KINDS and "parameter" in split_kinds


def _splitting_further(tensors: Sequence[TensorLayout], axes: Sequence[str]) -> remedies.Respec:
    return remedies.Respec(tuple((tensor.name, split_further(tensor, axes)) for tensor in tensors))


def _could_split(tensor: TensorLayout) -> bool:
    """False where a sharder has given its reason, or where no split exists."""
    mesh = tensor.placement.mesh
    if tensor.note or mesh is None or _USUALLY_WHOLE.search(tensor.name):
        return False
    if tensor.heads and all(tensor.heads.count % size for _, size in mesh.axes if size > 1):
        return False
    return any(split_further(tensor, [axis for axis, size in mesh.axes if size > 1]))


def split_further(tensor: TensorLayout, axes: Sequence[str]) -> Spec:
    """The tensor's spec with as many of these axes added as divide it."""
    assert tensor.placement.mesh is not None
    sizes, spec = tensor.placement.mesh.sizes, list(tensor.placement.spec)
    units = list(tensor.shape)
    if tensor.heads:
        units[tensor.heads.dim] = 1 if tensor.heads.fused else tensor.heads.count
    for axis in axes:
        if axis in sizes and axis not in sum(spec, ()):
            for dim in sorted(range(len(spec)), key=lambda d: (bool(spec[d]), -units[d])):
                if units[dim] % math.prod(sizes[a] for a in (*spec[dim], axis)) == 0:
                    spec[dim] += (axis,)
                    break
    return tuple(spec)


def _storage_axes(snapshot: Snapshot) -> set[str]:
    """The axes that look like FSDP's: they split an attention weight's input, not its heads.

    Such weights are gathered before use, so where the cuts fall doesn't matter.
    """
    return {
        axis
        for tensor in snapshot.tensors
        if tensor.heads
        for dim, axes in enumerate(tensor.placement.spec)
        if dim != tensor.heads.dim
        for axis in axes
    } | {"fsdp"}


def cut_heads(snapshot: Snapshot) -> Iterator[Finding]:
    storage = _storage_axes(snapshot)
    cuts: dict[tuple[bool, DeviceMesh, tuple[str, ...]], list[TensorLayout]] = {}
    for tensor in snapshot.tensors:
        heads, mesh = tensor.heads, tensor.placement.mesh
        if heads and mesh and mesh.named and tensor.placement.spec[heads.dim]:
            axes = tuple(axis for axis in tensor.placement.spec[heads.dim] if axis not in storage)
            parts = math.prod(mesh.sizes[axis] for axis in axes)
            if parts > 1 and (heads.fused or heads.count % parts):
                cuts.setdefault((heads.fused, mesh, axes), []).append(tensor)
    for (fused, mesh, axes), tensors in cuts.items():
        named = " × ".join(f"{axis}={mesh.sizes[axis]}" for axis in axes)
        counts = sorted({tensor.heads.count for tensor in tensors if tensor.heads}, reverse=True)
        if fused:
            headline = f"{named} cuts through a fused QKV."
            detail = (
                "A head's query, key and value land on different devices, and must be exchanged "
                "in every layer."
            )
        else:
            common = math.gcd(*counts)
            advice = f"; an axis of {common} would keep them whole" if common > 1 else ""
            sizes = f" ({' and '.join(map(str, counts))} of them)" if counts != [1] else ""
            headline = f"{named} cuts through attention heads{sizes}."
            detail = f"That adds all-gathers to every layer{advice}."
        detail += f" It affects {words.size(total(tensors))}."
        fsdp = next((axis for axis in used_axes(snapshot) if axis not in axes), None)
        remedy = use_strategy(fsdp=fsdp, tensor=axes[-1])
        code = "split-qkv" if fused else "split-heads"
        yield finding(code, "warning", tensors, total(tensors), headline, detail, remedy)


def unused_axes(snapshot: Snapshot) -> Iterator[Finding]:
    if not snapshot.meshes or not snapshot.meshes[0].named:
        return
    mesh, used = snapshot.meshes[0], used_axes(snapshot)
    unused = [axis for axis, size in mesh.axes if size > 1 and axis not in used]
    on_mesh = snapshot.where(lambda placement: placement.mesh == mesh)
    if not unused or all(map(is_tiny, on_mesh)):
        return
    copies = math.prod(mesh.sizes[axis] for axis in unused)
    stored = sum(tensor.nbytes * tensor.copies for tensor in on_mesh)
    extra = stored - stored // copies
    remedy: Remedy
    if len(unused) == 1 and len(used) <= 1 and not {*used} & {*_STORAGE_AXES} and len(on_mesh) > 1:
        remedy = use_strategy(fsdp=unused[0], tensor=next(iter(used), None))
    else:
        remedy = _splitting_further(sorted(on_mesh, key=lambda tensor: -tensor.nbytes)[:2], unused)
    yield finding(
        "unused-axis",
        "note",
        [],
        extra,
        f"Nothing is split over {' or '.join(f'{axis}={mesh.sizes[axis]}' for axis in unused)}.",
        f"That is right for an axis that splits the batch; the copies take {words.size(extra)}.",
        remedy,
    )
