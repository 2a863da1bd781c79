"""The shapes and chunks of a torch.distributed.checkpoint folder. It needs no torch."""

import math
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from shardviz._core import words
from shardviz._core.placement import MAX_RANK, META, RANK, UNKNOWN, Placement
from shardviz._core.snapshot import MAX_TENSORS, Snapshot
from shardviz._core.tensor import TensorLayout
from shardviz._core.types import ITEMSIZES, is_float
from shardviz._models.compat.checkpoint_pickles import StoredTensor, stored_values

_METADATA = ".metadata"
_MAX_BYTES = 2**30
_ITEMSIZES = ITEMSIZES | {"complex128": 16, "float4_e2m1fn_x2": 1}
_GROUPS = re.compile(r"(^|.*\.)param_groups(\.|$)")
_STATE = re.compile(r"^optim(izer)?s?(_state(_dict)?)?\.|\.(exp_avg(_sq)?|momentum_buffer)$")


def metadata_at(path: Path) -> Path | None:
    file = path if path.name == _METADATA else path / _METADATA
    return file.resolve() if file.is_file() else None


def read(metadata: Path) -> Snapshot:
    if metadata.stat().st_size > _MAX_BYTES:
        raise ValueError(f"{metadata} is too large: the limit is {words.size(_MAX_BYTES)}.")
    try:
        stored = stored_values(metadata.read_bytes())
        if (count := sum(each is not None for each in stored.values())) > MAX_TENSORS:
            raise ValueError(f"it has {count:,} tensors, and the limit is {MAX_TENSORS:,}")
        tensors = [_layout(name, each) for name, each in stored.items() if each is not None]
    except ValueError as error:
        raise ValueError(
            f"{metadata} is damaged, or is not a distributed checkpoint's metadata ({error})."
        ) from None
    if not tensors:
        raise ValueError(
            f"{metadata} lists no tensors. Those that were saved with flatten_state_dict=False "
            "lie in pickles, which shardviz doesn't open. Save with the default planner."
        )
    starts = _optimizers(stored)
    marked = (
        replace(t, kind="optimizer state")
        if t.name.startswith(starts) or _STATE.search(t.name)
        else t
        for t in tensors
    )
    return Snapshot(metadata.parent.name, tuple(marked), torch=True, is_checkpoint=True)


def _optimizers(names: Iterable[str]) -> tuple[str, ...]:
    """How their tensors' names begin. Under any key, the state is beside the groups."""
    keys = {found[1] for name in names if (found := _GROUPS.match(name))}
    return tuple(f"{key}{part}." for key in keys for part in ("state", "param_groups"))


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
