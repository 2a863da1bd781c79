"""Puts new values where old ones lie."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec, Sharding

from shardviz._compat import jax_internals
from shardviz._compat.traced_layouts import laid_out_like
from shardviz._place import arrays
from shardviz._place.specs import partition_spec
from shardviz._records.placement import full_spec


def is_traced(*values: Any) -> bool:
    return any(isinstance(value, jax.core.Tracer) for value in values)


def sharding_of(array: Any) -> Sharding | None:
    """None for a tracer, and for an array that JAX is still free to move."""
    return array.sharding if not is_traced(array) and getattr(array, "committed", False) else None


def like(new: Any, old: Any) -> Any:
    """`new`, a JAX or NumPy array, in the layout of `old`."""
    if is_traced(old):
        # Under other kinds of axes, the layout is part of the type or the value is one shard.
        auto = all(kind == AxisType.Auto for kind in jax.typeof(old).sharding.mesh.axis_types)
        new, tie = jnp.asarray(new), auto and new.shape == old.shape
        return laid_out_like(new, old) if tie else new
    sharding = sharding_of(old)
    if sharding is None:
        # Committing it to its one device would stop it from mixing with sharded arrays.
        free = isinstance(new, jax.Array) and sharding_of(new) is None
        return new if free else jnp.asarray(np.array(new))
    if new.shape != old.shape:
        sharding = _fitted(sharding, new.shape)
    if is_traced(new):
        return jax.lax.with_sharding_constraint(new, sharding)
    return arrays.move(new, sharding)


def full_like(array: Any, value: Any, dtype: Any) -> Any:
    return jnp.full(array.shape, value, dtype, device=sharding_of(array))


def _fitted(sharding: Sharding, shape: tuple[int, ...]) -> Sharding:
    """The sharding without the splits that another shape doesn't allow."""
    if not isinstance(sharding, NamedSharding):
        return sharding
    spec = [
        () if size % math.prod(sharding.mesh.shape[axis] for axis in axes) else axes
        for size, axes in zip(shape, full_spec(sharding.spec, len(shape)), strict=False)
    ]
    return sharding.update(spec=partition_spec(tuple(spec)))


def beside(operand: Any, destination: Any) -> Any:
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


def on_auto_axes(array: Any) -> Any:
    """The same shards on Auto axes, because a scatter or a reshape can raise on Explicit ones."""
    sharding = sharding_of(array)
    if not isinstance(sharding, NamedSharding) or AxisType.Explicit not in sharding.mesh.axis_types:
        return array
    if not jax.sharding.get_abstract_mesh().empty:  # under set_mesh, no other mesh is allowed
        return array
    names = sharding.mesh.axis_names
    mesh = Mesh(sharding.mesh.devices, names, axis_types=(AxisType.Auto,) * len(names))
    return jax.device_put(array, sharding.update(mesh=mesh))
