"""Runs a function under each of JAX's transforms, to see where the results lie."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from shardviz._autodiff.derivatives import with_leading_dims
from shardviz._autodiff.dimensions import inherited_parts
from shardviz._model.inspection import inspect
from shardviz._read.jax_arrays import read_array
from shardviz._records import words
from shardviz._records.outcome import TRANSFORMS, Outcome
from shardviz._records.types import Tree
from shardviz._runtime.static_values import partition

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
