"""A device mesh that puts models on itself."""

import math
from collections.abc import Mapping
from typing import Any, Self, TypeVar

import jax
from jax.sharding import AxisType

from shardviz._place import models
from shardviz._place.devices import mesh_devices
from shardviz._place.sharders import SingleAxisSharder
from shardviz._place.specs import Sharder
from shardviz._records.mesh_sizes import axis_sizes

Model = TypeVar("Model")


class Mesh:
    """Devices arranged along named axes, with a default sharder.

    Args:
        jax_mesh: A `jax.sharding.Mesh`, or axis sizes such as `{"data": 2, "model": 4}`, which
            give a mesh of Auto axes.
        sharder: A callable `(name, shapedtype) -> PartitionSpec`. A mesh of one axis defaults to
            a SingleAxisSharder over it.

    Example:
        model = sv.Mesh.fsdp_mesh().shard_model(model)
    """

    __module__ = "shardviz"

    def __init__(
        self, jax_mesh: jax.sharding.Mesh | Mapping[str, int], sharder: Sharder | None = None
    ) -> None:
        self.jax_mesh = jax_mesh if isinstance(jax_mesh, jax.sharding.Mesh) else _make(jax_mesh)
        if sharder is None and len(self.jax_mesh.axis_names) == 1:
            sharder = SingleAxisSharder(self.jax_mesh.axis_names[0], self.jax_mesh.size)
        self._sharder = None if sharder is None else _callable(sharder)

    @classmethod
    def fsdp_mesh(cls, axis_name: str = "fsdp") -> Self:
        """All devices on one axis, which splits each tensor's first dimension that divides."""
        size = len(mesh_devices())
        return cls({axis_name: size}, SingleAxisSharder(axis_name, size, True))

    def shard_model(self, model: Model, override_sharder: Sharder | None = None) -> Model:
        """Moves every tensor into its shards, and returns the model.

        A torch or NNX module changes in place, and a pytree comes back as a new tree. Ties,
        dtypes and `requires_grad` are kept. A bad spec raises ShardingError before anything moves.
        """
        return models.shard_model(model, self.jax_mesh, self._choose(override_sharder))

    def _choose(self, override: Sharder | None) -> Sharder:
        if override is not None:
            return _callable(override)
        if self._sharder is None:
            raise ValueError(
                f"{self} has several axes and no sharder. Pass one to Mesh(..., sharder) or as "
                "override_sharder, such as ParallelSharder or RuleSharder."
            )
        return self._sharder

    def __repr__(self) -> str:
        sharder = "" if self._sharder is None else f", {self._sharder!r}"
        return f"Mesh({dict(self.jax_mesh.shape)}{sharder})"


def _callable(sharder: Any) -> Sharder:
    if not callable(sharder) or isinstance(sharder, type):
        raise TypeError(
            f"A sharder is a callable (name, shapedtype) -> PartitionSpec, not {sharder!r}."
        )
    return sharder


def _make(mesh: Mapping[str, int]) -> jax.sharding.Mesh:
    sizes = axis_sizes(mesh)
    needed, devices = math.prod(sizes.values()), mesh_devices()
    if needed > len(devices):
        raise ValueError(
            f"The mesh {sizes} needs {needed} devices, and JAX has {len(devices)}. Restart the "
            f"kernel and call shardviz.ensure_devices({needed}) first."
        )
    # Auto axes, because slice writes and gathers in torchax raise under Explicit ones.
    kinds = (AxisType.Auto,) * len(sizes)
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), kinds, devices=devices[:needed])
