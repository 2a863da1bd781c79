"""Reads the layouts of JAX and NumPy arrays."""

import itertools
from dataclasses import replace
from functools import lru_cache
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec, Sharding

from shardviz._compat import jax_internals
from shardviz._core.placement import (
    DELETED,
    HOST,
    LOCAL,
    META,
    UNKNOWN,
    DeviceMesh,
    Placement,
    full_spec,
)
from shardviz._core.tensor import TensorLayout
from shardviz._core.types import Kind


def read_array(name: str, array: Any, kind: Kind = "") -> TensorLayout:
    abstract = isinstance(array, jax.ShapeDtypeStruct)
    if isinstance(array, jax.core.Tracer):
        placement = LOCAL if jax_internals.is_device_local(array) else UNKNOWN
    elif isinstance(array, np.ndarray | np.generic):
        placement = HOST
    elif not abstract and array.is_deleted():
        placement = DELETED
    else:
        placement = read_sharding(array.sharding, len(array.shape))
    return TensorLayout(
        name,
        array.shape,
        *_describe_dtype(array.dtype),
        placement,
        kind=kind,
        abstract=abstract and placement.mesh is not None,
    )


@lru_cache(maxsize=256)
def _describe_dtype(dtype: Any) -> tuple[str, int]:
    return str(dtype), dtype.itemsize


@lru_cache(maxsize=1024)
def read_sharding(sharding: Sharding | None, ndim: int) -> Placement:
    if isinstance(sharding, NamedSharding) and not sharding.mesh.empty:
        entries: tuple[tuple[object, ...], ...] = full_spec(sharding.spec, ndim)[:ndim]
        if (PartitionSpec.UNCONSTRAINED,) in entries:
            return UNKNOWN
        spec = tuple(tuple(map(str, axes)) for axes in entries)
        unreduced = tuple(str(a) for a in sharding.mesh.axis_names if a in sharding.spec.unreduced)
        concrete = isinstance(sharding.mesh, Mesh)
        memory = _memory(sharding, sharding.mesh.devices.flat[0]) if concrete else "device"
        return Placement(read_mesh(sharding.mesh), spec, memory, unreduced)
    if not isinstance(sharding, Sharding) or isinstance(sharding, NamedSharding):
        return META
    devices = jax_internals.device_order(sharding)
    splits, order = jax_internals.tile_grid(sharding, ndim)
    holders = np.array([devices[i].id for i in order]).reshape(*splits, -1)
    return Placement.of_holders(holders, devices[0].platform, _memory(sharding, devices[0]))


def _memory(sharding: Sharding, device: Any) -> str:
    kind = sharding.memory_kind
    local = device.process_index == device.client.process_index()
    is_default = kind is None or (local and kind == device.default_memory().kind)
    return "device" if is_default else str(kind)


@lru_cache(maxsize=64)
def read_mesh(mesh: Mesh | AbstractMesh) -> DeviceMesh:
    sizes = {str(name): size for name, size in mesh.shape.items()}
    if isinstance(mesh, AbstractMesh):
        return DeviceMesh.of_sizes(sizes)
    devices = mesh.devices.ravel()
    ids, explicit = [device.id for device in devices], tuple(map(str, mesh.explicit_axes))
    return DeviceMesh(tuple(sizes.items()), ids, devices[0].platform, explicit=explicit)


def with_axis_names(placement: Placement, mesh: DeviceMesh) -> Placement:
    """The same placement as a spec over `mesh`, if one exists."""
    if placement.mesh is None or placement.mesh.named:
        return placement
    axes = [axis for axis, size in mesh.axes if size > 1]
    choices = [
        [
            chosen
            for length in range(len(axes) + 1)
            for chosen in itertools.permutations(axes, length)
            if mesh.parts(chosen) == parts
        ]
        for parts in placement.splits
    ]
    for spec in itertools.product(*choices):
        used = sum(spec, ())
        named = replace(placement, mesh=mesh, spec=spec)
        if len(set(used)) == len(used) and named.location == placement.location:
            return named
    return placement
