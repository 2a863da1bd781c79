"""Runs a function under each of JAX's transforms, to see which results lose their sharding."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from shardviz._core import words
from shardviz._core.autodiff_outcome import TRANSFORMS, Outcome
from shardviz._core.types import Tree
from shardviz._inspect.inspection import inspect
from shardviz._inspect.read.jax_arrays import read_array
from shardviz._sharding.derivatives import with_leading_dims
from shardviz._sharding.static_values import partition


def inherited_parts(function: Callable[[Tree], Tree], x: Tree) -> list[int]:
    """For each leaf of the result, into how many parts the dimensions that it inherits are sharded.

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


_MAX_JACOBIAN_BYTES = 2**26
_BATCH = 2


class _TooLarge(Exception):
    pass


def measure(given: Callable[..., Any], x: Tree, rest: Tree, jit: bool) -> dict[str, Outcome]:
    """The outcome of each transform of `given(x, *rest)`, with respect to `x`."""

    def function(*args: Tree) -> Tree:
        # New containers for each call, since an NNX model updates its own state.
        return given(*jax.tree.map(lambda leaf: leaf, args))

    arrays, with_arrays = partition(rest, lambda leaf: isinstance(leaf, jax.Array))

    def run(transform: Callable[..., Any], *inputs: Any) -> Any:
        def program(arrays: list[jax.Array], *inputs: Any) -> Any:
            return transform(lambda x: function(x, *with_arrays(arrays)), *inputs)

        return (jax.jit(program) if jit else program)(arrays, *inputs)

    y = run(lambda f, x: f(x), x)  # an error here is the user's own, so it isn't caught

    def jacobian(transform: Callable[..., Any], basis: Any) -> Any:
        # Beside the Jacobian itself, JAX builds an identity matrix of one side's size.
        nbytes = 4 * _size(basis) * max(_size(x), _size(y))
        if nbytes > _MAX_JACOBIAN_BYTES:
            raise _TooLarge(f"it would take {words.size(nbytes)}")
        return run(lambda f, x: transform(f)(x), x)

    measurements: dict[str, Callable[[], Any]] = {
        "forward": lambda: y,
        "vmap": lambda: run(lambda f, xs: jax.vmap(f)(xs), jax.tree.map(_batch_of, x)),
        "grad": lambda: run(lambda f, x: jax.grad(lambda x: _sum(f(x)))(x), x),
        "jacrev": lambda: jacobian(jax.jacrev, y),
        "jacfwd": lambda: jacobian(jax.jacfwd, x),
        # An array is a tangent of its own shape and layout.
        "jvp": lambda: run(lambda f, x, tangent: jax.jvp(f, (x,), (tangent,))[1], x, x),
        "vjp": lambda: run(lambda f, x, cotangent: jax.vjp(f, x)[1](cotangent)[0], x, y),
    }
    inputs = [
        read_array("", leaf) if isinstance(leaf, jax.Array) else None for leaf in jax.tree.leaves(x)
    ]
    own = [math.prod(tensor.splits) if tensor else 1 for tensor in inputs]
    inherited = cache(lambda: inherited_parts(lambda x: function(x, *rest), x))

    def has_lost(transform: str, position: int, parts: int) -> bool:
        """Whether a result's leaf is in fewer parts than the dimensions that it has from `x`."""
        if transform in ("forward", "vmap", "jvp"):
            return parts < max(own, default=1) and parts < inherited()[position]
        return parts < own[position % len(own)]  # a Jacobian has x's leaves once for each result

    return {name: _outcome(measurements[name], partial(has_lost, name)) for name in TRANSFORMS}


def _size(tree: Tree) -> int:
    return sum(np.size(leaf) for leaf in jax.tree.leaves(tree))


def _sum(tree: Tree) -> jax.Array | int:
    return sum(jnp.sum(leaf) for leaf in jax.tree.leaves(tree))


def _batch_of(x: jax.Array) -> jax.Array:
    batch = jnp.stack([x] * _BATCH)
    sharding = getattr(x, "sharding", None)
    if not isinstance(sharding, NamedSharding):
        return batch
    return jax.device_put(batch, with_leading_dims(sharding, 1))


def _outcome(measurement: Callable[[], Any], has_lost: Callable[[int, int], bool]) -> Outcome:
    try:
        tree = measurement()
        found, _, result = inspect(tree)
    except _TooLarge as error:
        return Outcome(reason=str(error), failure="not built")
    except Exception as error:  # whatever JAX raises for a transform that doesn't apply
        first_line = str(error).strip().partition("\n")[0]
        return Outcome(reason=first_line, failure=type(error).__name__)
    positions = {id(leaf): position for position, leaf in enumerate(jax.tree.leaves(tree))}
    lost = (
        layout.name
        for layout, (leaf, *_) in found
        if layout.placement.mesh and has_lost(positions[id(leaf.value)], math.prod(layout.splits))
    )
    return Outcome(result, tuple(lost))
