"""What the explorer's controls stand for: a plan, a sharder, and the code that makes them."""

import fnmatch
import glob
import json
import math
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax

from shardviz._analysis.memory import bytes_by_part
from shardviz._model.blueprints import Blueprint, blueprint
from shardviz._plan.layouts import lay_out
from shardviz._records.mesh_sizes import axis_uses
from shardviz._records.placement import MAX_RANK, Spec, spec_code
from shardviz._records.snapshot import Snapshot
from shardviz._records.tensor import TensorLayout
from shardviz._records.words import quoted
from shardviz._sharders.parallel import ParallelSharder
from shardviz._sharders.rules import RuleSharder
from shardviz._sharders.specs import partition_spec

STRATEGIES = {
    "FSDP + tensor parallel": (True, True, 3),
    "FSDP": (True, False, 3),
    "tensor parallel": (False, True, 3),
    "ZeRO-1 + tensor parallel": (True, True, 1),
    "ZeRO-2 + tensor parallel": (True, True, 2),
    "replicated": (False, False, 3),
}
"""Whether each uses the fsdp axis and the tensor axis, and its ZeRO stage."""

FIRST_SHAPE = (1024, 4096)
_LAYER_NUMBER = re.compile(r"(?<![^._])\d+(?=\.)")


@dataclass(frozen=True)
class Settings:
    axes: tuple[tuple[str, int], ...]
    strategy: str
    dtype: str | None = None
    optimizer: str | None = None
    chip: str | int | None = None
    overrides: tuple[tuple[str, Spec], ...] = ()

    @property
    def sizes(self) -> dict[str, int]:
        return dict(self.axes)

    @property
    def devices(self) -> int:
        return math.prod(self.sizes.values())

    def _parallel(self) -> ParallelSharder:
        fsdp, tensor, zero = STRATEGIES[self.strategy]
        uses = axis_uses(self.sizes)
        return ParallelSharder(
            uses.get("fsdp") if fsdp else None,
            uses.get("tensor") if tensor else None,
            uses.get("expert") if fsdp or tensor else None,
            zero,
        )

    def sharder(self) -> ParallelSharder | RuleSharder:
        rules = {pattern: partition_spec(spec) for pattern, spec in self.overrides}
        return RuleSharder(rules, self._parallel()) if rules else self._parallel()

    def code(self, subject: "Subject") -> str:
        lines = ["import shardviz as sv"]
        lines += [f"import {module}" for module in subject.imports]
        lines += ["from jax.sharding import PartitionSpec as P"] * bool(self.overrides)
        lines += ["", f"sharder = sv.{self._parallel()!r}"]
        if self.overrides:
            rules = (f"    {quoted(rule)}: {spec_code(spec)}," for rule, spec in self.overrides)
            lines += ["sharder = sv.RuleSharder({", *rules, "}, default=sharder)"]
        options = {"dtype": self.dtype, "optimizer": self.optimizer, "chip": self.chip}
        given = "".join(f", {key}={json.dumps(value)}" for key, value in options.items() if value)
        lines.append(f"plan = sv.plan({subject.code}, {json.dumps(self.sizes)}, sharder{given})")
        return "\n".join(lines)

    def on(self, sizes: Mapping[str, int]) -> "Settings":
        return replace(self, axes=tuple(sizes.items()))


def first_settings(
    sizes: Mapping[str, int],
    dtype: str | None,
    optimizer: str | None,
    chip: str | int | None,
    one_tensor: bool,
) -> Settings:
    settings = Settings(tuple(sizes.items()), next(iter(STRATEGIES)), dtype, optimizer, chip)
    if not one_tensor:
        return settings
    # An axis on each dimension, where they divide.
    fitting = [(name,) for name, size in sizes.items() if FIRST_SHAPE[0] % size == 0]
    return replace(settings, overrides=(("tensor", (*fitting, (), ())[:2]),))


class Subject:
    """The model being explored, read once."""

    def __init__(self, model: Any, code: str = "model", imports: Sequence[str] = ()) -> None:
        self.imports = imports
        self.code = quoted(str(model)) if isinstance(model, str | os.PathLike) else code
        self._by_dtype: dict[str | None, Blueprint] = {None: blueprint(model)}

    @classmethod
    def of_shape(cls, text: str) -> "Subject":
        """One tensor, from a shape such as "1024 × 4096" or "(8, 128)"."""
        parts = re.split(r"[\s,x×*]+", text.lower().strip(" ()[],"))
        valid = len(parts) <= MAX_RANK and all(re.fullmatch(r"[0-9]{1,15}", p) for p in parts)
        if not valid or math.prod(map(int, parts)) >= 2**56:
            raise ValueError(f"{text!r:.60} is not a workable shape; write it as 1024 × 4096.")
        shape = tuple(map(int, parts))
        code = f'jax.ShapeDtypeStruct({shape}, "float32")'
        return cls(jax.ShapeDtypeStruct(shape, "float32"), code, imports=["jax"])

    @cached_property
    def groups(self) -> dict[str, list[TensorLayout]]:
        """The tensors, under globs that take in all of their layers and nothing else."""
        groups: dict[str, list[TensorLayout]] = {}
        for tensor in self._by_dtype[None].snapshot.tensors:
            groups.setdefault(_LAYER_NUMBER.sub("*", glob.escape(tensor.name)), []).append(tensor)
        names, exact = list(self._by_dtype[None].snapshot.by_name), {}
        for pattern, group in groups.items():
            own = {name for tensor in group for name in tensor.names}
            alike = len({tensor.shape for tensor in group}) == 1
            if len(group) > 1 and alike and own >= {*fnmatch.filter(names, pattern)}:
                exact[pattern] = group
            else:
                exact |= {glob.escape(tensor.name): [tensor] for tensor in group}
        return exact

    def _blueprint(self, dtype: str | None) -> Blueprint:
        if dtype not in self._by_dtype:
            self._by_dtype[dtype] = self._by_dtype[None].cast(dtype)
        return self._by_dtype[dtype]

    def plan(self, settings: Settings) -> Snapshot:
        model = self._blueprint(settings.dtype)
        return lay_out(model, settings.sizes, settings.sharder(), settings.optimizer, settings.chip)

    @cached_property
    def _samples(self) -> Counter[str]:
        """One tensor of each kind, and how many it stands for."""
        frozen = self._by_dtype[None].frozen
        firsts: dict[object, str] = {}
        return Counter(
            firsts.setdefault((pattern, t.shape, t.dtype, t.name in frozen), t.name)
            for pattern, group in self.groups.items()
            for t in group
        )

    def device_bytes(self, settings: Settings) -> Counter[str]:
        """A device's bytes by kind, from one layer's worth of work."""
        model, counts = self._blueprint(settings.dtype), self._samples
        tensors = tuple(model.snapshot.by_name[name] for name in counts)
        sample = replace(model, snapshot=replace(model.snapshot, tensors=tensors))
        planned = lay_out(
            sample, settings.sizes, settings.sharder(), settings.optimizer, None
        ).tensors

        def count(tensor: TensorLayout) -> int:
            name = tensor.name
            while name not in counts:  # a gradient or state, whose name ends in its weight's
                name = name.partition(".")[2]
            return counts[name]

        return bytes_by_part((tensor, count(tensor)) for tensor in planned)
