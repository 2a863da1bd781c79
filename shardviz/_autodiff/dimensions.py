"""Tells which dimensions of a function's input live on in each of its results."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from shardviz._read.jax_arrays import read_array
from shardviz._records.types import Tree


def inherited_parts(function: Callable[[Tree], Tree], x: Tree) -> list[int]:
    """For each leaf of the result, into how many parts the dimensions that it inherits are split.

    Sizes don't tell: `x.T @ x` is as long as a square `x`, and has summed its rows away.
    """
    inputs, structure = jax.tree.flatten(x)

    def flat(*leaves: Any) -> list[Any]:
        return jax.tree.leaves(function(jax.tree.unflatten(structure, leaves)))

    shapes = jax.eval_shape(flat, *inputs)
    most = [1] * len(shapes)
    for position, leaf in enumerate(inputs):
        parts = [1] * len(shapes)
        splits = read_array("", leaf).splits if isinstance(leaf, jax.Array) else ()
        for dim in (dim for dim, count in enumerate(splits) if count > 1):

            def of_leaf(leaf: Any, position: int = position) -> list[Any]:
                return flat(*inputs[:position], leaf, *inputs[position + 1 :])

            kept = _by_resizing(of_leaf, leaf, dim, shapes) or _by_dependence(of_leaf, leaf, dim)
            parts = [
                n * splits[dim] if is_kept else n
                for n, is_kept in zip(parts, kept or (), strict=False)
            ] or parts
        most = list(map(max, most, parts))
    return most


def _by_resizing(
    function: Callable[[Any], list[Any]], x: jax.Array, dim: int, shapes: list[Any]
) -> list[bool] | None:
    """A result has the dimension if it grows with it. None if the function allows no other size."""
    grown = tuple(2 * size if d == dim else size for d, size in enumerate(x.shape))
    try:
        results = jax.eval_shape(
            function, jax.ShapeDtypeStruct(grown, x.dtype, sharding=x.sharding)
        )
        return [new.shape != old.shape for new, old in zip(results, shapes, strict=True)]
    except Exception:  # whatever the function raises for a size that it doesn't expect
        return None


def _by_dependence(
    function: Callable[[Any], list[Any]], x: jax.Array, dim: int
) -> list[bool] | None:
    """A result has the dimension if the last slice along it reaches just a part of that result."""
    marked = np.zeros(x.shape, x.dtype)
    try:
        np.moveaxis(marked, dim, 0)[-1] = math.nan
        with jax.debug_nans(False):
            _, tangents = jax.jvp(function, (x,), (jax.device_put(marked, x.sharding),))
    except Exception:  # it has no forward derivative
        return None
    reached = (
        np.isnan(t) if jnp.issubdtype(t.dtype, jnp.inexact) else np.zeros(()) for t in tangents
    )
    return [bool(each.any() and not each.all()) for each in reached]
