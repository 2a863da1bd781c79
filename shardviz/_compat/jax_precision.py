"""Makes JAX compute in exactly the dtypes asked for."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.experimental

# XLA would otherwise skip the rounding of a 16-bit value that is used again.
AS_WRITTEN = {"xla_allow_excess_precision": False}


@contextlib.contextmanager
def computing_on(mesh: Any, wide: bool) -> Iterator[None]:
    """Overrides the caller's mesh, and allows 64-bit values if `wide`."""
    home: Any = jax if hasattr(jax, "enable_x64") else jax.experimental  # it moved after jax 0.7
    with jax.set_mesh(mesh), home.enable_x64(True) if wide else contextlib.nullcontext():
        yield
