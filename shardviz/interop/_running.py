"""The one way in which interop runs torch code."""

import contextlib
from collections.abc import Callable, Iterator

import jax

from shardviz._compat import torchax_lowerings, torchax_state

Key = Callable[[], jax.Array]


@contextlib.contextmanager
def running_torch(key: Key | None = None) -> Iterator[None]:
    """Turns on torchax and our lowerings, and leaves everything as it was found.

    Args:
        key: Passed by a transform. It gives the key from which random ops derive theirs, and is
            called only if one runs.
    """
    with (
        torchax_state.random_keys(key),
        torchax_state.environment(),
        torchax_lowerings.lowerings(differentiable=key is not None),
    ):
        yield
