"""All that the explorer's controls say, as they say it, whether or not it makes a plan."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from shardviz._explorer.typed import mesh_text
from shardviz._records.jobs import Job, Training
from shardviz._records.placement import Spec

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
