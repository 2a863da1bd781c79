"""Groups the buffers that are alike in every layer."""

from collections.abc import Sequence
from typing import NamedTuple

from shardviz._core.program import Buffer
from shardviz._inspect.folding import fold


class LikeBuffers(NamedTuple):
    label: str
    items: list[Buffer]

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self.items)


class _Named(NamedTuple):
    name: str
    buffers: list[Buffer]


def like_buffers(buffers: Sequence[Buffer]) -> list[LikeBuffers]:
    """The most bytes first."""
    equal: dict[Buffer, list[Buffer]] = {}
    for buffer in buffers:
        equal.setdefault(buffer, []).append(buffer)

    def likeness(named: _Named) -> object:
        first = named.buffers[0]
        return first.kind, first.shape, first.dtype, first.source, first.phase, len(named.buffers)

    groups = [LikeBuffers(b.name, same) for b, same in equal.items() if not b.module]
    of_modules = [_Named(b.module, same) for b, same in equal.items() if b.module]
    for section in fold(of_modules, likeness):
        for each in section.folds:
            items = [buffer for named in each.items for buffer in named.buffers]
            groups.append(LikeBuffers(each.label, items))
    return sorted(groups, key=lambda group: -group.nbytes)
