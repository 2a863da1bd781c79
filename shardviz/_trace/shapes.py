"""Stands shapes in for the tensors of a call."""

from collections.abc import Iterable
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from shardviz._place.specs import shapedtype
from shardviz._read.leaves import is_tensor, is_torch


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

    def __init__(self, args: Any, kwargs: Any, mesh: Mesh | None) -> None:
        self._values, self._structure = jax.tree.flatten(jax.tree.map(shape_of, (args, kwargs)))
        self.shapes = {i: value for i, value in enumerate(self._values) if is_tensor(value)}
        self.mesh = mesh or widest_mesh(shape.sharding for shape in self.shapes.values())
        if self.mesh is not None:
            whole = NamedSharding(self.mesh, PartitionSpec())
            self.shapes = {i: placed(s, s.sharding or whole) for i, s in self.shapes.items()}

    def given(self, tensors: dict[int, Any]) -> tuple[Any, Any]:
        """`args` and `kwargs`, with these in the places of `shapes`."""
        values = dict(enumerate(self._values)) | tensors
        return jax.tree.unflatten(self._structure, values.values())
