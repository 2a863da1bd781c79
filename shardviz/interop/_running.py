"""The one way in which interop runs torch code."""

import contextlib
from collections.abc import Callable, Iterator

import jax

from shardviz._compat import torchax_lowerings, torchax_state


@contextlib.contextmanager
def running_torch(key: Callable[[], jax.Array] | None = None) -> Iterator[None]:
    """Turns on torchax and our lowerings, and leaves everything as it was found.

    Args:
        key: Gives the key from which random ops derive theirs. It is called only if one runs.
    """
    with torchax_state.random_keys(key), torchax_state.environment(), torchax_lowerings.lowerings():
        yield
