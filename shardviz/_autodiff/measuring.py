"""Runs a function under each of JAX's transforms, to see where the results lie."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from shardviz._autodiff.derivatives import with_leading_dims
from shardviz._model.inspection import snapshot_of
from shardviz._records import words
from shardviz._records.outcome import TRANSFORMS, Outcome
from shardviz._records.snapshot import Snapshot
from shardviz._records.tensor import TensorLayout
from shardviz._records.types import Tree
from shardviz._runtime.static_values import partition

_MAX_JACOBIAN_BYTES = 2**26
_BATCH = 2


class _TooLarge(Exception):
    pass


def measure(function: Callable[..., Any], x: Tree, rest: Tree, jit: bool) -> dict[str, Outcome]:
    """The outcome of each transform of `function(x, *rest)`, with respect to `x`."""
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
    source = snapshot_of(x)
    return {name: _outcome(measurements[name], source) for name in TRANSFORMS}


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


def _outcome(measurement: Callable[[], Any], source: Snapshot) -> Outcome:
    try:
        result = snapshot_of(measurement())
    except _TooLarge as error:
        return Outcome(reason=str(error), failure="not built")
    except Exception as error:  # whatever JAX raises for a transform that doesn't apply
        first_line = str(error).strip().partition("\n")[0]
        return Outcome(reason=first_line, failure=type(error).__name__)
    return Outcome(result, tuple(t.name for t in result.tensors if _has_lost(t, source)))


def _has_lost(result: TensorLayout, source: Snapshot) -> bool:
    """Whether a result that still has a split dimension of its input is split less."""
    own = [t for t in source.tensors if f".{result.name}".endswith(f".{t.name}")]
    return result.placement.mesh is not None and any(
        math.prod(result.splits) < math.prod(tensor.splits)
        and all(
            n in result.shape
            for n, parts in zip(tensor.shape, tensor.splits, strict=True)
            if parts > 1
        )
        and len(result.shape) >= len(tensor.shape)
        for tensor in own or source.tensors
    )
