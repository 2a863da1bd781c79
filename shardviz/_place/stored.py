"""Tensors in safetensors files, read a slice at a time."""

import math
from dataclasses import dataclass

import numpy as np
from safetensors import safe_open

from shardviz._model.checkpoints import Entry
from shardviz._place.arrays import Array
from shardviz._place.torch_tensors import array_of
from shardviz._records.types import Shape

_COMPARED_AT_ONCE = 2**22  # elements


@dataclass(frozen=True)
class Stored:
    """A tensor in a file. With `stacked`, it is one row of a stack of experts."""

    key: str
    entry: Entry
    stacked: bool = False

    @property
    def dtype(self) -> str:
        return self.entry.dtype

    @property
    def shape(self) -> Shape:
        return (1,) * self.stacked + self.entry.shape

    def read(self, index: tuple[slice, ...]) -> Array:
        # Opened for each slice, so that mapped pages don't pile up in this process.
        with safe_open(self.entry.file, "pt") as file:
            if not self.entry.shape:
                return array_of(file.get_tensor(self.key))
            part = array_of(file.get_slice(self.key)[index[self.stacked :]])
        return part[None] if self.stacked else part


@dataclass(frozen=True)
class Joined:
    """Stored tensors laid end to end along one dimension."""

    parts: list["Source"]
    dim: int

    @property
    def dtype(self) -> str:
        return self.parts[0].dtype

    @property
    def shape(self) -> Shape:
        shapes = [part.shape for part in self.parts]
        if len({shape[: self.dim] + shape[self.dim + 1 :] for shape in shapes}) > 1:
            return ()
        return tuple(
            sum(s) if d == self.dim else s[0] for d, s in enumerate(zip(*shapes, strict=True))
        )

    def read(self, index: tuple[slice, ...]) -> Array:
        start, stop, _ = index[self.dim].indices(self.shape[self.dim])
        pieces = []
        for part in self.parts:
            size = part.shape[self.dim]
            if start < size and stop > 0:
                own = slice(max(start, 0), min(stop, size))
                pieces.append(part.read((*index[: self.dim], own, *index[self.dim + 1 :])))
            start, stop = start - size, stop - size
        return np.concatenate(pieces, self.dim)


@dataclass(frozen=True)
class Scaled:
    """An FP8 weight, times the scale of each of its blocks."""

    weight: Stored
    scales: Stored
    block: Shape
    """Its size in each of the weight's dimensions."""
    dtype = "float32"

    @property
    def shape(self) -> Shape:
        return self.weight.shape

    def read(self, index: tuple[slice, ...]) -> Array:
        dims = list(zip(index, self.shape, self.block, strict=True))
        blocks = np.ix_(*(np.arange(*part.indices(size)) // step for part, size, step in dims))
        scales = self.scales.read((slice(None),) * len(self.scales.shape))
        scales = scales.astype("float32").reshape([-(-size // step) for _, size, step in dims])
        return self.weight.read(index).astype("float32") * scales[blocks]


Source = Stored | Joined | Scaled


def are_equal(a: Source, b: Source) -> bool:
    if a.shape != b.shape:
        return False
    if not a.shape:
        return bool(a.read(()) == b.read(()))
    rows, rest = a.shape[0], (slice(None),) * (len(a.shape) - 1)
    step = max(1, _COMPARED_AT_ONCE // max(1, math.prod(a.shape[1:])))
    indexes = ((slice(start, min(rows, start + step)), *rest) for start in range(0, rows, step))
    return all(np.array_equal(a.read(index), b.read(index)) for index in indexes)
