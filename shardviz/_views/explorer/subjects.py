"""The model that is being explored."""

import fnmatch
import glob
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import jax

from shardviz._core.snapshot import Snapshot
from shardviz._core.tensor import TensorLayout
from shardviz._core.types import Shape
from shardviz._inspect.memory import bytes_by_part
from shardviz._inspect.pairing import parameter_of
from shardviz._planner.layouts import lay_out
from shardviz._planner.planner import Planner, Terms
from shardviz._sharding.sharders.assignment import Sharder

_LAYER_NUMBER = re.compile(r"(?<![^._])\d+(?=\.)")


class Subject(Planner):
    def __init__(
        self, model: Any, sample: Any = None, code: str = "model", imports: Sequence[str] = ()
    ) -> None:
        super().__init__(model, sample)
        self.code, self.imports = code, imports
        self.tensors = self.shapes(None).snapshot.tensors

    @classmethod
    def of_shape(cls, shape: Shape) -> "Subject":
        code = f'jax.ShapeDtypeStruct({shape}, "float32")'
        return cls(jax.ShapeDtypeStruct(shape, "float32"), code=code, imports=["import jax"])

    @cached_property
    def groups(self) -> dict[str, list[TensorLayout]]:
        """The tensors, under globs that take in all of their layers and nothing else."""
        groups: dict[str, list[TensorLayout]] = {}
        for tensor in self.tensors:
            groups.setdefault(_LAYER_NUMBER.sub("*", glob.escape(tensor.name)), []).append(tensor)
        names, exact = [name for tensor in self.tensors for name in tensor.names], {}
        for pattern, group in groups.items():
            own = {name for tensor in group for name in tensor.names}
            alike = len({tensor.shape for tensor in group}) == 1
            if len(group) > 1 and alike and own >= {*fnmatch.filter(names, pattern)}:
                exact[pattern] = group
            else:
                exact |= {glob.escape(tensor.name): [tensor] for tensor in group}
        return exact

    def samples(self, plan: Snapshot) -> Counter[str]:
        """One tensor of each kind in this plan, and how many it stands for."""
        frozen, firsts = self.shapes(None).frozen, dict[object, str]()
        return Counter(
            firsts.setdefault((pattern, t.dtype, t.placement, t.name in frozen), t.name)
            for pattern, group in self.groups.items()
            for t in (plan.by_name[tensor.name] for tensor in group)
        )

    def device_bytes(
        self, samples: Counter[str], sizes: Mapping[str, int], sharder: Sharder, terms: Terms
    ) -> Counter[str]:
        """A device's bytes by kind, from one layer's worth of work."""
        model = self.shapes(terms.dtype)
        tensors = tuple(model.snapshot.by_name[name] for name in samples)
        few = replace(model, snapshot=replace(model.snapshot, tensors=tensors))
        plan = lay_out(few, sizes, sharder, terms.optimizer, None)
        owners = parameter_of(plan)
        return bytes_by_part((t, samples[owners.get(t.name, t).name]) for t in plan.tensors)
