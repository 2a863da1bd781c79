"""Findings about cuts through attention heads."""

import math
from collections.abc import Iterator

from shardviz._core import remedies, words
from shardviz._core.finding import Finding
from shardviz._core.placement import DeviceMesh, Spec
from shardviz._core.snapshot import Snapshot
from shardviz._core.tensor import TensorLayout
from shardviz._inspect.findings.wording import finding, total
from shardviz._inspect.suggestions import fits, storage_axes, with_followers


def cut_heads(snapshot: Snapshot) -> Iterator[Finding]:
    storage = storage_axes(snapshot)
    cuts: dict[tuple[bool, DeviceMesh, tuple[str, ...]], list[TensorLayout]] = {}
    for tensor in snapshot.tensors:
        heads, mesh = tensor.heads, tensor.placement.mesh
        if heads and mesh and mesh.named and tensor.placement.spec[heads.dim]:
            axes = tuple(axis for axis in tensor.placement.spec[heads.dim] if axis not in storage)
            parts = mesh.parts(axes)
            if parts > 1 and (not tensor.note if heads.fused else heads.count % parts):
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
        specs = {tensor.name: _with_whole_heads(tensor, axes, mesh) for tensor in tensors}
        remedy = remedies.Respec(with_followers(snapshot, specs))
        code = "split-qkv" if fused else "split-heads"
        # nn.MultiheadAttention gathers the whole output. Other layers exchange less than any other
        # split of them would.
        if fused and not any(tensor.name.endswith("in_proj_weight") for tensor in tensors):
            detail += " No other sharding costs less."
            yield finding(code, "note", tensors, total(tensors), headline, detail, None)
        else:
            yield finding(code, "warning", tensors, total(tensors), headline, detail, remedy)


def _with_whole_heads(tensor: TensorLayout, cutting: tuple[str, ...], mesh: DeviceMesh) -> Spec:
    """Takes the axes off the heads. As ParallelSharder does, it shards a fused QKV's input."""
    assert tensor.heads is not None
    spec = [tuple(axis for axis in axes if axis not in cutting) for axes in tensor.placement.spec]
    if tensor.heads.fused and len(spec) == 2:
        moved = list(spec)
        moved[1 - tensor.heads.dim] += cutting
        return tuple(moved if fits(tuple(moved), tensor, mesh) else spec)
    return tuple(spec)
