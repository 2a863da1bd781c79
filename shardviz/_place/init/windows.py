"""The part of a storage that a view sees, as arithmetic on flat positions."""

import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import torch

Shape = tuple[int, ...]


def row_major(shape: Shape) -> Shape:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def _divide(position: Any, by: int) -> tuple[Any, Any]:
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
        reach = 0
        for stride, size, _ in self._dims():
            if stride <= reach:
                return True
            reach += (size - 1) * stride
        return False

    def to_storage(self, position: Any) -> Any:
        found = jnp.full_like(position, self.offset)
        for stride, size, step in self._dims():
            found += _divide(_divide(position, step)[0], size)[1] * stride
        return found

    def from_storage(self, position: Any) -> tuple[Any, Any]:
        """Whether the window sees a position of the storage, and if so where."""
        rest, found = position - self.offset, jnp.zeros_like(position)
        inside = rest >= 0
        for stride, size, step in reversed(self._dims()):
            index, rest = _divide(rest, stride)
            inside &= index < size
            found += index * step
        return inside & (rest == 0), found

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
