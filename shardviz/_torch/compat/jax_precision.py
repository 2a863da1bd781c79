"""Makes JAX compute in exactly the dtypes asked for."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.experimental
import numpy as np

# XLA would otherwise skip the rounding of a 16-bit value that is used again.
AS_WRITTEN = {"xla_allow_excess_precision": False}
_WIDE = frozenset(map(np.dtype, ("int64", "uint64", "float64", "complex128")))


def x64(is_enabled: bool = True) -> contextlib.AbstractContextManager[object]:
    """Within it, this thread's JAX keeps 64-bit values, or narrows them to 32 bits."""
    home: Any = jax if hasattr(jax, "enable_x64") else jax.experimental  # it moved after jax 0.7
    return home.enable_x64(is_enabled)


def is_x64() -> bool:
    return bool(jax.config.jax_enable_x64)  # type: ignore[attr-defined,unused-ignore]


def is_wide(array: Any) -> bool:
    return array.dtype in _WIDE


def keeping(arrays: Iterable[Any]) -> contextlib.AbstractContextManager[object]:
    """`x64` if one of the arrays needs it. Without it, Python's numbers cross in 32 bits."""
    return x64() if any(map(is_wide, arrays)) else contextlib.nullcontext()


@contextlib.contextmanager
def computing_on(mesh: Any, wide: bool) -> Iterator[None]:
    """Overrides the caller's mesh, and allows 64-bit values if `wide`."""
    with jax.set_mesh(mesh), x64() if wide else contextlib.nullcontext():
        yield
