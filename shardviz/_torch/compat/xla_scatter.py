"""Keeps scatters from a fault of XLA's, which jax 0.12.1 no longer has.

A scatter of one index along a sharded dimension also writes to every other shard, if the array was
whole just before: the compiler merges two slices and forgets that one index is clamped. A scatter
of two indices is compiled in another way, so it gets a second one that is out of bounds.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.lax import slicing

from shardviz._compat.jax_internals import is_being_compiled
from shardviz._compat.patches import Replacement, ScopedPatch

IS_NEEDED = jax.__version_info__ < (0, 12, 1)
_SCATTERS = ("scatter", "scatter_add", "scatter_sub", "scatter_mul", "scatter_min", "scatter_max")
_DROP = jax.lax.GatherScatterMode.FILL_OR_DROP


def replacements() -> Iterator[Replacement]:
    """Replaces the functions behind `array.at[...]`, which torchax's lowerings use too."""
    for name in _SCATTERS if IS_NEEDED else ():
        yield ScopedPatch.SCATTERS, slicing, name, _with_two_indices(getattr(slicing, name))


@functools.cache
def _with_two_indices(scatter: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    @functools.wraps(scatter)
    def padded(
        operand: Any, indices: Any, updates: Any, dimension_numbers: Any, **options: Any
    ) -> Any:
        dims = dimension_numbers
        is_one = indices.size and math.prod(indices.shape[:-1]) == 1
        drops = jax.lax.GatherScatterMode.from_any(options.get("mode")) is _DROP
        if not (is_one and drops and is_being_compiled(operand)) or dims.operand_batching_dims:
            return scatter(operand, indices, updates, dims, **options)
        window = tuple(updates.shape[dim] for dim in dims.update_window_dims)
        beyond = np.take(operand.shape, dims.scatter_dims_to_operand_dims).astype(indices.dtype)
        return scatter(
            operand,
            jnp.stack([indices.ravel(), beyond]),
            jnp.broadcast_to(updates.reshape(window), (2, *window)),
            dims._replace(update_window_dims=tuple(range(1, len(window) + 1))),
            **options,
        )

    return padded
