"""Ties one traced value's layout to another's, which JAX has no dependable call for.

`shard_alike` is gone from JAX 0.12. Before that it let layouts flow both ways, so that on a mesh of
two axes a gradient could end up sharded over an axis that its parameter doesn't use.
"""

from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jax.experimental.custom_partitioning import custom_partitioning


def laid_out_like(new: jax.Array, old: jax.Array) -> jax.Array:
    """`new`, which the compiler is to lay out as it does `old`, an array of the same shape."""
    if not new.ndim:
        return new
    old = jax.lax.stop_gradient(old)
    # An elementwise op invites the compiler to compute `new` in that layout in the first place.
    never = jax.lax.optimization_barrier(jnp.asarray(False))
    return _forced(jnp.where(never, old.astype(new.dtype), new), old)


@jax.custom_jvp
@custom_vmap
def _forced(new: jax.Array, old: jax.Array) -> jax.Array:
    # libtpu has no custom partitioning, so there the invitation has to do.
    forced = _first_laid_out_as_second(new.ndim)
    return jax.lax.platform_dependent(new, old, tpu=lambda new, _: new, default=forced)


_forced.defjvp(lambda primals, tangents: (_forced(*primals), tangents[0]))


@_forced.fun.def_vmap  # type: ignore[attr-defined]
def _forced_batch(size: int, batched: list[bool], *operands: Any) -> tuple[Any, bool]:
    pairs = zip(operands, batched, strict=True)
    return _forced(*(x if b else jnp.broadcast_to(x, (size, *x.shape)) for x, b in pairs)), True


@cache
def _first_laid_out_as_second(rank: int) -> Any:
    def first(new: jax.Array, old: jax.Array) -> jax.Array:
        return new

    def partition(mesh: Any, operands: Any, _result: Any) -> Any:
        sharding = operands[1].sharding
        return mesh, first, sharding, (sharding, sharding)

    own, shared = (" ".join(f"{letter}{dim}" for dim in range(rank)) for letter in "no")
    op = custom_partitioning(first)
    op.def_partition(
        partition=partition,
        decode_shardings=False,  # a layout over part of an axis has no PartitionSpec
        infer_sharding_from_operands=lambda _mesh, operands, _result: operands[1].sharding,
        sharding_rule=f"{own}, {shared} -> {shared}",
    )
    return op
