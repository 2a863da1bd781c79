"""All that the explorer's controls say, as it was typed, whether or not it makes a plan."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from shardviz._core.jobs import Job, Training
from shardviz._core.parsing import parse_count
from shardviz._core.placement import MAX_RANK, Spec
from shardviz._core.types import Shape
from shardviz._core.words import quoted

_TIMES = re.compile(r"[x×]|(?<!\*)\*(?!\*)")
_POWER = re.compile(r"\s*(\*\*|\^)\s*")


def shape(text: str) -> Shape:
    """Such as "1,024 × 4,096" or "(8, 128)". With a sign for times, commas group digits."""
    bare = _POWER.sub(r"\1", text.lower().strip(" ()[],"))
    sizes = [
        parse_count(part) for part in re.split(_TIMES if _TIMES.search(bare) else r"[\s,]+", bare)
    ]
    known = tuple(size for size in sizes if size is not None)
    if not len(sizes) == len(known) <= MAX_RANK or math.prod(filter(None, known)) >= 2**56:
        raise ValueError(f"{text!r:.60} is not a workable shape; write it as 1024 × 4096.")
    return known


def mesh_text(sizes: Mapping[str, int]) -> str:
    names = (name if name.isidentifier() else quoted(name) for name in sizes)
    return ", ".join(f"{name}={size}" for name, size in zip(names, sizes.values(), strict=True))


STRATEGIES = {
    "FSDP + tensor parallel": (True, True, 3),
    "FSDP": (True, False, 3),
    "tensor parallel": (False, True, 3),
    "ZeRO-1 + tensor parallel": (True, True, 1),
    "ZeRO-2 + tensor parallel": (True, True, 2),
    "replicated": (False, False, 3),
}
"""Whether each uses the fsdp axis and the tensor axis, and its ZeRO stage."""
GIVEN, ANNOTATED = "the mesh's own sharder", "as annotated"
BY_ZERO = {zero: name for name, (fsdp, tensor, zero) in STRATEGIES.items() if fsdp and tensor}
KINDS = {"weights": "", "train": "train", "serve": "serve"}


@dataclass(frozen=True)
class Inputs:
    """An empty string leaves a setting open."""

    model: str
    """A name, a path, the label of the object that was passed, or the shape of one tensor."""
    dtype: str = ""
    kind: str = ""
    batch: str = ""
    length: str = ""
    optimizer: str = ""
    remat: str = ""
    microbatches: str = ""
    cache_dtype: str = ""
    chip: str | int = ""
    devices: int = 1
    takes_best: bool = False
    mesh: str = ""
    strategy: str = BY_ZERO[3]
    overrides: tuple[tuple[str, Spec], ...] = ()
    group: str = ""
    """The tensors whose dimensions are on show."""
    pinned: bool = False
    anchor: tuple[tuple[str, int], ...] = ()
    """The last mesh that was chosen. Another number of devices starts from it."""

    def on(self, sizes: Mapping[str, int]) -> "Inputs":
        return replace(self, mesh=mesh_text(sizes), devices=math.prod(sizes.values()))

    def choosing(self, sizes: Mapping[str, int], zero: int | None = None) -> "Inputs":
        """An axis that an overruled tensor uses stays, with the size 1."""
        used = (axis for _, spec in self.overrides for axes in spec for axis in axes)
        sizes = {**sizes, **{axis: 1 for axis in used if axis not in sizes}}
        strategy = self.strategy if zero is None else BY_ZERO[zero]
        return replace(self.on(sizes), anchor=tuple(sizes.items()), strategy=strategy)

    def doing(self, job: Job) -> "Inputs":
        texts = {name: str(value or "") for name, value in vars(job).items()}
        texts["length"] = texts.pop("sequence" if isinstance(job, Training) else "context")
        return replace(self, kind="train" if isinstance(job, Training) else "serve", **texts)  # type: ignore[arg-type]

    def overruling(self, spec: Spec | None) -> "Inputs":
        others = tuple(override for override in self.overrides if override[0] != self.group)
        return replace(self, overrides=others if spec is None else (*others, (self.group, spec)))
