"""The shapes and chunks of a torch.distributed.checkpoint folder. It needs no torch."""

import math
import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from shardviz._compat.checkpoint_pickles import StoredTensor, stored_tensors
from shardviz._records import words
from shardviz._records.dtypes import ITEMSIZES, is_float
from shardviz._records.placement import MAX_RANK, META, RANK, UNKNOWN, Placement
from shardviz._records.snapshot import MAX_TENSORS, Snapshot
from shardviz._records.tensor import TensorLayout

_METADATA = ".metadata"
_MAX_BYTES = 2**30
_ITEMSIZES = ITEMSIZES | {"complex128": 16, "float4_e2m1fn_x2": 1}
_STATE = re.compile(
    r"(^|\.)(optim(izer)?s?(_state)?|param_groups)\.|\.(exp_avg(_sq)?|momentum_buffer|step)$"
)


def metadata_at(path: Path) -> Path | None:
    file = path if path.name == _METADATA else path / _METADATA
    return file.resolve() if file.is_file() else None


def read(metadata: Path) -> Snapshot:
    if metadata.stat().st_size > _MAX_BYTES:
        raise ValueError(f"{metadata} is too large: the limit is {words.size(_MAX_BYTES)}.")
    try:
        stored = stored_tensors(metadata.read_bytes())
        if not 0 < len(stored) <= MAX_TENSORS:
            raise ValueError(f"it has {len(stored):,} tensors, not 1 to {MAX_TENSORS:,}")
        tensors = tuple(map(_layout, stored, stored.values()))
    except ValueError as error:
        raise ValueError(
            f"{metadata} is damaged, or is not a distributed checkpoint's metadata ({error})."
        ) from None
    return Snapshot(metadata.parent.name, tensors, torch=True, is_checkpoint=True)


def weights(metadata: Path) -> list[TensorLayout]:
    """As shapes to plan with, and without counters, random state or an optimizer's state."""
    tensors = read(metadata).tensors
    own = (tensor for tensor in tensors if tensor.kind != "optimizer state")
    kept = [tensor for tensor in own if is_float(tensor.dtype) or len(tensor.shape) > 1] or tensors
    return [replace(t, placement=META, cuts=(), note="", kind="") for t in kept]


def _layout(name: str, stored: StoredTensor) -> TensorLayout:
    shape, dtype, chunks = stored
    if dtype not in _ITEMSIZES or len(shape) > MAX_RANK or math.prod(shape) >= 2**56:
        raise ValueError(f"{name!r:.60} has the dtype {dtype!r:.30} and the shape {shape!r:.60}")
    if any(len(shape) != len(part) for chunk in chunks for part in chunk[:2]):
        raise ValueError(f"a chunk of {name!r:.60} doesn't fit its shape")
    tensor = TensorLayout(name, shape, dtype, _ITEMSIZES[dtype], UNKNOWN)
    tensor = replace(tensor, kind="optimizer state") if _STATE.search(name) else tensor
    chunks = sorted(chunk for chunk in chunks if 0 not in chunk.shape) or chunks[:1]
    cuts = tuple(
        (*sorted({0, *(chunk.start[dim] for chunk in chunks)}), size)
        for dim, size in enumerate(shape)
    )
    splits, ranks = [len(edges) - 1 for edges in cuts], [chunk.rank for chunk in chunks]
    is_grid = math.prod(splits) == len(chunks) == len({*ranks} - {None})
    if is_grid:
        placement = Placement.of_holders(np.array(ranks).reshape(*splits, 1), RANK)
        placed = replace(tensor, placement=placement, cuts=cuts)
        spans = [tuple((a, a + n) for a, n in zip(c.start, c.shape, strict=True)) for c in chunks]
        if [tile.index for tile in placed.tiles()] == spans:
            even = replace(placed, cuts=())
            return even if even.tiles() == placed.tiles() else placed
    why = "stored in chunks that form no grid with one for each rank"
    return replace(tensor, note=why)
