"""The layouts of all the tensors in one object."""

from __future__ import annotations

import fnmatch
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from shardviz._records import words
from shardviz._records.chips import Chip
from shardviz._records.placement import DeviceMesh, Placement
from shardviz._records.tensor import TensorLayout

MAX_TENSORS = 300_000

Match = str | re.Pattern[str]


@dataclass(frozen=True)
class Snapshot:
    title: str
    tensors: tuple[TensorLayout, ...]
    hidden: int = 0
    """How many more tensors the object has, which a `match` left out."""
    idle_devices: int = 0
    """How many devices stand empty, when nothing spans more than one."""
    torch: bool = False
    chip: Chip | None = None
    """What a plan is measured against."""

    @cached_property
    def by_name(self) -> dict[str, TensorLayout]:
        """Each tensor under each of its names."""
        return {name: tensor for tensor in self.tensors for name in tensor.names}

    @cached_property
    def by_placement(self) -> dict[Placement, list[TensorLayout]]:
        groups: dict[Placement, list[TensorLayout]] = {}
        for tensor in self.tensors:
            groups.setdefault(tensor.placement, []).append(tensor)
        return groups

    def where(self, test: Callable[[Placement], bool]) -> list[TensorLayout]:
        return [
            t for placement, group in self.by_placement.items() if test(placement) for t in group
        ]

    @cached_property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    @cached_property
    def meshes(self) -> list[DeviceMesh]:
        """The meshes in use. The first is the main one: several devices, named, most bytes."""
        held: Counter[DeviceMesh] = Counter()
        for placement, group in self.by_placement.items():
            if placement.mesh:
                held[placement.mesh] += sum(tensor.nbytes for tensor in group)
        return sorted(held, key=lambda mesh: (len(mesh) == 1, not mesh.named, -held[mesh]))

    def matching(self, match: Match) -> Snapshot:
        pattern = name_pattern(match)
        kept = tuple(t for t in self.tensors if any(map(pattern.search, t.names)))
        if not kept:
            names = words.some([repr(tensor.name) for tensor in self.tensors])
            raise ValueError(f"No tensor's name matches {match!r}. The names are {names}.")
        return replace(self, tensors=kept, hidden=self.hidden + len(self.tensors) - len(kept))


def name_pattern(match: Match) -> re.Pattern[str]:
    """A pattern that finds a regex, a piece of a name, or a glob of a whole name."""
    if isinstance(match, re.Pattern):
        return match
    if not isinstance(match, str):
        raise TypeError(f"match takes a string or a compiled regex, not {type(match).__name__}.")
    return re.compile(f"{re.escape(match)}|^{fnmatch.translate(match)}", re.IGNORECASE)
