"""The part of a storage that a view sees, by torch's sizes, strides and offset."""

import math
from itertools import pairwise
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import torch

from shardviz._core.types import Shape


def row_major(shape: Shape) -> Shape:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def _divide(position: jax.Array, by: int) -> tuple[jax.Array, jax.Array]:
    # Cheaper to compile than divmod, which corrects for signs.
    if by == 1:
        return position, jnp.zeros_like(position)
    divisor = jnp.asarray(by, position.dtype)
    return jax.lax.div(position, divisor), jax.lax.rem(position, divisor)


class Window(NamedTuple):
    shape: Shape
    strides: Shape
    offset: int = 0

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Self:
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def end(self) -> int:
        return self.offset + 1 + sum((size - 1) * stride for stride, size, _ in self._dims())

    def is_all_of(self, size: int) -> bool:
        """Whether it sees every element of a storage of this size, in order."""
        return self.size == size and all(stride == step for stride, _, step in self._dims())

    def overlaps_itself(self) -> bool:
        """Whether two of its elements may be one of the storage."""
        reach = 0
        for stride, size, _ in self._dims():
            if stride <= reach:
                return True
            reach += (size - 1) * stride
        return False

    def to_storage(self, position: jax.Array) -> jax.Array:
        """Where a flat position of the window is in the storage."""
        found = jnp.full_like(position, self.offset)
        for stride, size, step in self._dims():
            found += _divide(_divide(position, step)[0], size)[1] * stride
        return found

    def from_storage(self, position: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Whether the window sees a position of the storage, and if so where."""
        rest, found = position - self.offset, jnp.zeros_like(position)
        inside = rest >= 0
        for stride, size, step in reversed(self._dims()):
            index, rest = _divide(rest, stride)
            inside &= index < size
            found += index * step
        return inside & (rest == 0), found

    def read(self, whole: jax.Array) -> jax.Array:
        """The window's part of an array."""
        grid, index = self._locate(whole.shape)
        part = whole.reshape(grid)[index].reshape([self.shape[d] for d in self._order])
        return part.transpose(np.argsort(self._order).tolist())

    def write(self, whole: jax.Array, values: jax.Array) -> jax.Array:
        """The array with these values in the window."""
        values = values.transpose(self._order)
        if values.size == whole.size:
            return values.reshape(whole.shape)
        grid, index = self._locate(whole.shape)
        part = np.broadcast_to(False, grid)[index].shape
        return whole.reshape(grid).at[index].set(values.reshape(part)).reshape(whole.shape)

    @property
    def repeats_elements(self) -> bool:
        """Whether it is expanded, which is the only overlap that torch refuses to write to."""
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

    def _dims(self) -> list[tuple[int, int, int]]:
        """Each dimension's stride, size and row-major stride: innermost first, runs merged."""
        dims = zip(self.strides, self.shape, row_major(self.shape), strict=True)
        merged: list[tuple[int, int, int]] = []
        for stride, size, step in sorted(dim for dim in dims if dim[1] != 1):
            if merged and (stride, step) == (
                merged[-1][0] * merged[-1][1],
                math.prod(merged[-1][1:]),
            ):
                stride, inner, step = merged.pop()
                size *= inner
            merged.append((stride, size, step))
        return merged


def stacked(windows: list[Window]) -> Window | None:
    """Several windows as one with a new first dimension, if alike and evenly spaced."""
    shape, strides, offset = windows[0]
    gap = windows[1].offset - offset
    if any(window != (shape, strides, offset + i * gap) for i, window in enumerate(windows)):
        return None
    whole = Window((len(windows), *shape), (gap, *strides), offset)
    return None if whole.overlaps_itself() else whole
