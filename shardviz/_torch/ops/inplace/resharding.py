"""Gives new values the sharding of the old ones."""

import contextlib
import math
import threading
from collections.abc import Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec, Sharding
from jax.typing import DTypeLike

from shardviz._compat import jax_internals
from shardviz._core.placement import full_spec
from shardviz._core.types import Shape
from shardviz._sharding import arrays
from shardviz._sharding.arrays import Array
from shardviz._sharding.compat.traced_layouts import laid_out_like
from shardviz._sharding.sharders.specs import partition_spec

AnyArray = TypeVar("AnyArray", bound=Array)


class _Thread(threading.local):
    keeping_all = False


_thread = _Thread()


@contextlib.contextmanager
def keeping_all() -> Iterator[None]:
    """Within it, writes also keep the layouts that JAX chose, as of a traced value.

    Otherwise a write leaves those free, so that a model's temporaries go where the compiler wants.
    """
    before, _thread.keeping_all = _thread.keeping_all, True
    try:
        yield
    finally:
        _thread.keeping_all = before


def is_keeping_all() -> bool:
    return _thread.keeping_all


def is_traced(*values: object) -> bool:
    return any(isinstance(value, jax.core.Tracer) for value in values)


def sharding_of(array: Array) -> Sharding | None:
    """None for a tracer, and for an array that JAX is still free to move."""
    is_placed = isinstance(array, jax.Array) and not is_traced(array) and array.committed
    return array.sharding if is_placed else None  # type: ignore[union-attr]


def laid_out_as(new: Array, old: jax.Array) -> jax.Array:
    """`new` in the layout of `old`."""
    sharding = sharding_of(old)
    if sharding is not None:
        if new.shape != old.shape:
            sharding = _fitted(sharding, new.shape)
        if is_traced(new):
            return jax.lax.with_sharding_constraint(new, sharding)
        return arrays.move(new, sharding)
    if not isinstance(new, jax.Array):
        new = jnp.asarray(np.array(new))
    if not _thread.keeping_all:
        return new
    if is_traced(old):
        # Under other kinds of axes, the layout is part of the type or the value is one shard.
        auto = all(kind == AxisType.Auto for kind in jax.typeof(old).sharding.mesh.axis_types)
        return laid_out_like(new, old) if auto and new.shape == old.shape else new
    # Committing it to its one device would stop it from mixing with sharded arrays.
    return new if sharding_of(new) is None else jnp.asarray(np.array(new))


def full_like(array: jax.Array, value: Any, dtype: DTypeLike) -> jax.Array:
    return jnp.full(array.shape, value, dtype, device=sharding_of(array))


def _fitted(sharding: Sharding, shape: Shape) -> Sharding:
    """The sharding without the splits that another shape doesn't allow."""
    if not isinstance(sharding, NamedSharding):
        return sharding
    spec = [
        () if size % math.prod(sharding.mesh.shape[axis] for axis in axes) else axes
        for size, axes in zip(shape, full_spec(sharding.spec, len(shape)), strict=False)
    ]
    return sharding.update(spec=partition_spec(tuple(spec)))


def on_devices_of(operand: Array, destination: jax.Array) -> jax.Array:
    """`operand` on devices where it can meet `destination` in one op."""
    sharding = sharding_of(destination)
    if is_traced(operand) or sharding is None:
        return jnp.asarray(operand)
    if isinstance(operand, jax.Array):
        current = sharding_of(operand)
        if current is None or _same_devices(current, sharding):
            return operand
    if operand.shape != destination.shape and isinstance(sharding, NamedSharding):
        sharding = sharding.update(spec=PartitionSpec())
    return arrays.move(operand, sharding)


def _same_devices(a: Sharding, b: Sharding) -> bool:
    if isinstance(a, NamedSharding) and isinstance(b, NamedSharding):
        return a.mesh == b.mesh
    return jax_internals.device_order(a) == jax_internals.device_order(b)


def on_auto_axes(array: AnyArray) -> AnyArray:
    """The same shards on Auto axes, because a scatter or a reshape can raise on Explicit ones."""
    sharding = sharding_of(array)
    if not isinstance(sharding, NamedSharding) or AxisType.Explicit not in sharding.mesh.axis_types:
        return array
    if not jax.sharding.get_abstract_mesh().empty:  # under set_mesh, no other mesh is allowed
        return array
    names = sharding.mesh.axis_names
    mesh = Mesh(sharding.mesh.devices, names, axis_types=(AxisType.Auto,) * len(names))
    return jax.device_put(array, sharding.update(mesh=mesh))
