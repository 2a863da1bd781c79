"""Where a prepared model's tensors, gradients, optimizer state and batches go."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import torch
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from shardviz._compat import tpu_compiler
from shardviz._compat.torchax_tensors import is_on_jax
from shardviz._model.inspection import Inspection, inspect
from shardviz._place import arrays, models
from shardviz._place.torch_tensors import array_of
from shardviz._prepare import identities, processes
from shardviz._prepare.tensors import HELD, Resident
from shardviz._read.jax_arrays import read_mesh
from shardviz._records.errors import ShardingError
from shardviz._records.types import Kind
from shardviz._runtime.activation_axes import ActivationAxes
from shardviz._sharders.asking import Assignment, Sharder
from shardviz._sharders.specs import partition_spec


@dataclass(frozen=True, eq=False)
class Placer:
    axes: ActivationAxes
    sharder: Sharder
    all_layers: bool = False
    """As `Mesh.for_chip` was told."""

    def __deepcopy__(self, _memo: object) -> "Placer":
        return self  # devices can't be copied

    @property
    def mesh(self) -> Mesh:
        return self.axes.mesh

    @property
    def is_absent(self) -> bool:
        return tpu_compiler.is_absent(self.mesh.devices.flat[0])

    def settle(self, model: torch.nn.Module) -> Inspection:
        """Shards the tensors that aren't on the mesh, and makes all of them residents."""
        found, own = inspect(model, gradients=True), read_mesh(self.mesh)
        strays = {
            t.layout.name
            for t in found.found
            if t.parameter is None and not (t.layout.placement.mesh == own and is_on_jax(t.value))
        }
        if strays:
            processes.require_same_weights(
                self.mesh, {t.layout.name: t.value for t in found.found if t.layout.name in strays}
            )
            with identities.kept(model):
                models.move(model, found, strays, self.mesh, self.sharder)
                del found  # it would keep old tensors, and so the graphs that use the parameters
            found = inspect(model, gradients=True)
        for leaf in (leaf for tensor in found.found for leaf in tensor.leaves):
            if is_on_jax(leaf.value):
                setattr(Resident.adopt(leaf.value), HELD, True)
        return found

    def followers(self, model: Inspection, kind: Kind) -> dict[str, NamedSharding]:
        """By a parameter's name, the sharding of its gradient or state: its own, or ZeRO's."""
        tensors = [t for t in model.snapshot.tensors if t.kind == "parameter"]
        own = read_mesh(self.mesh)
        asked = Assignment(self.sharder, model.structure, own)
        found: dict[str, NamedSharding] = {}
        for tensor in tensors:
            spec = tensor.placement.spec
            # A parameter that lies otherwise than the sharder says is followed as it is.
            with contextlib.suppress(ShardingError):
                if tensor.placement.mesh != own or asked.placements([tensor])[0][0].spec == spec:
                    spec = asked.placements([tensor], kind)[0][0].spec
            found |= dict.fromkeys(tensor.names, NamedSharding(self.mesh, partition_spec(spec)))
        return found

    def batch(self, values: Sequence[Any]) -> list[jax.Array]:
        """The arrays of a call's tensors. Those from the host are split by example."""
        placed = []
        for value, sharding in zip(values, batch_shardings(self.axes, values), strict=True):
            array = array_of(value) if isinstance(value, torch.Tensor) else value
            if not isinstance(array, jax.Array):
                if problem := arrays.narrowing_problem(f"A {array.shape} input", array):
                    raise ValueError(f"A {array.shape} input can't go to JAX: {problem}.")
                array = put(array, sharding)
            placed.append(array)
        return placed


def put(array: Any, sharding: NamedSharding) -> jax.Array:
    if not sharding.is_fully_addressable:
        return arrays.from_host(array, sharding)
    return jax.device_put(np.array(array, jax.dtypes.canonicalize_dtype(array.dtype)), sharding)


def example_count(values: Sequence[Any]) -> int:
    """The first dimension of the input of the highest rank."""
    largest = max(values, key=lambda value: len(value.shape), default=None)
    return largest.shape[0] if largest is not None and len(largest.shape) else 1


def batch_shardings(axes: ActivationAxes, values: Sequence[Any]) -> list[NamedSharding]:
    examples = example_count(values)
    split = NamedSharding(axes.mesh, PartitionSpec(axes.dividing(axes.batch, examples)))
    whole = NamedSharding(axes.mesh, PartitionSpec())
    return [split if tuple(value.shape[:1]) == (examples,) else whole for value in values]
