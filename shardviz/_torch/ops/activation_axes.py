"""Which mesh axes shard the activations of the model that is being traced, if that is known."""

import contextlib
import math
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

from jax.sharding import Mesh


class ActivationAxes(NamedTuple):
    mesh: Mesh
    batch: tuple[str, ...]
    tensor: tuple[str, ...]

    def dividing(self, axes: tuple[str, ...], *sizes: int) -> tuple[str, ...] | None:
        """As many of the axes as divide all the sizes, as an entry of a PartitionSpec."""
        chosen: tuple[str, ...] = ()
        for axis in axes:
            parts = math.prod(self.mesh.shape[each] for each in (*chosen, axis))
            if all(size % parts == 0 for size in sizes):
                chosen += (axis,)
        return chosen or None


_current: ContextVar[ActivationAxes | None] = ContextVar("activation axes", default=None)


def current() -> ActivationAxes | None:
    return _current.get()


@contextlib.contextmanager
def assumed(axes: ActivationAxes) -> Iterator[None]:
    token = _current.set(axes)
    try:
        yield
    finally:
        _current.reset(token)
