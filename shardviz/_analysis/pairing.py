"""Finds the parameter that a gradient or an optimizer's tensor belongs to."""

from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

from shardviz._records.types import Shape

T = TypeVar("T")


def _endings(name: str) -> Iterator[str]:
    """ "a.b.c", "b.c", "c"."""
    while name:
        yield name
        name = name.partition(".")[2]


class Parameters(Generic[T]):
    """Looks parameters up by shape and by the longest ending that two names share."""

    def __init__(self, parameters: Iterable[tuple[str, Shape, T]]) -> None:
        self._whole: dict[tuple[str, Shape], T] = {}
        self._partial: dict[tuple[str, Shape], list[T]] = {}
        for name, shape, parameter in parameters:
            self._whole[name, shape] = parameter
            for ending in _endings(name):
                self._partial.setdefault((ending, shape), []).append(parameter)

    def owner_of(self, name: str, shape: Shape) -> T | None:
        for key in ((ending, shape) for ending in (*_endings(name), "")):
            if key in self._whole:
                return self._whole[key]
            if len(self._partial.get(key, ())) == 1:
                return self._partial[key][0]
        return None
