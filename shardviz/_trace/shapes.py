"""Stands shapes in for the tensors of a call."""

from collections.abc import Iterable
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from shardviz._read.members import is_tensor, is_torch
from shardviz._records.types import Tree
from shardviz._runtime.static_values import partition
from shardviz._sharders.specs import shapedtype


def shape_of(value: Any) -> Any:
    """A tensor's shape and dtype, with its sharding if it lies on a mesh. Other values pass."""
    if not is_tensor(value):
        return value
    if is_torch(value) and hasattr(value, "jax"):
        value = value.jax()
    elif is_torch(value):
        value = shapedtype(tuple(value.shape), str(value.dtype).removeprefix("torch."))
    sharding = getattr(value, "sharding", None)
    on_mesh = isinstance(sharding, NamedSharding) or (sharding and sharding.num_devices > 1)
    dtype = jax.dtypes.canonicalize_dtype(value.dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct(value.shape, dtype, sharding=sharding if on_mesh else None)


def placed(shape: Any, sharding: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape.shape, shape.dtype, sharding=sharding)


def widest_mesh(shardings: Iterable[Any]) -> Mesh | None:
    named = (sharding for sharding in shardings if isinstance(sharding, NamedSharding))
    meshes: list[Any] = [sharding.mesh for sharding in named if not sharding.mesh.empty]
    if not all(isinstance(mesh, Mesh) for mesh in meshes):
        raise ValueError("An AbstractMesh can't be compiled for. Emulate it with ensure_devices.")
    return max(meshes, key=lambda mesh: (mesh.size, len(mesh.shape)), default=None)


class Arguments:
    """A call's arguments. Tensors go to the compiler; flags and numbers stay Python values."""

    def __init__(self, args: Tree, kwargs: Tree, mesh: Mesh | None) -> None:
        shapes, self.given = partition(jax.tree.map(shape_of, (args, kwargs)), is_tensor)
        """Makes `args` and `kwargs`, with other values in the places of `shapes`."""
        self.mesh = mesh or widest_mesh(shape.sharding for shape in shapes)
        whole = self.mesh and NamedSharding(self.mesh, PartitionSpec())
        self.shapes = [placed(shape, shape.sharding or whole) for shape in shapes]
