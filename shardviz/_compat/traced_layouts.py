"""Ties one traced value's layout to another's, which JAX 0.12 has no call for."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

import jax
import jax.numpy as jnp

_MODULE = "jax.experimental.shard_alike"
_shard_alike = import_module(_MODULE).shard_alike if find_spec(_MODULE) else None


def laid_out_like(new: Any, old: Any) -> Any:
    """`new`, which the compiler is to lay out as it does `old`, an array of the same shape."""
    if _shard_alike is not None:
        return _shard_alike(new, old)[0]
    # Only a hint: an elementwise op tends to follow its first operand. The barrier keeps the op.
    never = jax.lax.optimization_barrier(jnp.asarray(False))
    return jnp.where(never, old.astype(new.dtype), new)
