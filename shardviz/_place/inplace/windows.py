"""Reads and writes the part of an array that torch's sizes, strides and offset describe."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Window:
    shape: Shape
    strides: Shape
    offset: int

    def read(self, whole: Any) -> Any:
        grid, index = self._locate(whole.shape)
        part = whole.reshape(grid)[index].reshape([self.shape[d] for d in self._order])
        return part.transpose(np.argsort(self._order).tolist())

    def write(self, whole: Any, values: Any) -> Any:
        values = values.transpose(self._order)
        if values.size == whole.size:
            return values.reshape(whole.shape)
        grid, index = self._locate(whole.shape)
        part = np.broadcast_to(False, grid)[index].shape
        return whole.reshape(grid).at[index].set(values.reshape(part)).reshape(whole.shape)

    @property
    def repeats_elements(self) -> bool:
        return any(n > 1 and not s for n, s in zip(self.shape, self.strides, strict=True))

    @property
    def _order(self) -> list[int]:
        return sorted(range(len(self.shape)), key=lambda d: -self.strides[d])

    def _locate(self, whole: Shape) -> tuple[Shape, Any]:
        """A shape for the whole, and the index that then gives the window in `_order`.

        Slices of the whole's own shape come first, as they move the least between devices.
        """
        steps = [(self.shape[d], self.strides[d]) for d in self._order if self.shape[d] != 1]
        cuts = [math.prod(whole)]
        for stride in [stride for _, stride in steps] + [1]:
            cuts += [stride] if stride and cuts[-1] % stride == 0 else []
        for grid in (whole, tuple(outer // inner for outer, inner in pairwise(cuts))):
            slices = self._slices(grid, steps)
            if slices is not None:
                return grid, slices
        positions = np.array(self.offset)
        for size, stride in steps:
            positions = positions[..., None] + stride * np.arange(size)
        return (cuts[0],), positions

    def _slices(self, grid: Shape, steps: list[tuple[int, int]]) -> tuple[slice, ...] | None:
        if 0 in self.shape:
            return None
        units = [math.prod(grid[axis + 1 :]) for axis in range(len(grid))]
        starts = [self.offset // unit % size for unit, size in zip(units, grid, strict=True)]
        slices, previous = [slice(start, start + 1) for start in starts], -1
        for size, stride in steps:
            axis = next((axis for axis, unit in enumerate(units) if unit <= stride), -1)
            if axis <= previous or stride % units[axis]:
                return None
            step = stride // units[axis]
            stop = starts[axis] + step * (size - 1) + 1
            if stop > grid[axis]:
                return None
            slices[axis], previous = slice(starts[axis], stop, step), axis
        return tuple(slices)
