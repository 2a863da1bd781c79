"""Keeps a torch model's activations sharded by batch."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import torch
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from shardviz._compat import jax_internals, torch_internals
from shardviz._compat.torchax_tensors import is_on_jax
from shardviz._sharding.torch_conversion import replacement
from shardviz._torch.runtime.modules.jittable import unwrapped


@dataclass(frozen=True)
class BatchSplit:
    """A forward hook that constrains a module's output, and so its gradient as well."""

    mesh: Mesh
    axes: tuple[str, ...]

    def __call__(self, _module: torch.nn.Module, _args: object, output: Any) -> Any:
        return self.constrained(output)

    def constrained(self, output: Any) -> Any:
        if type(output) is tuple:
            return tuple(map(self._constrained, output))
        return self._constrained(output)

    def __deepcopy__(self, _memo: object) -> "BatchSplit":
        return self  # devices can't be copied

    def _constrained(self, tensor: Any) -> Any:
        array = tensor.jax() if is_on_jax(tensor) else None
        if array is None or array.ndim < 2 or not jax_internals.is_being_compiled(array):
            return tensor
        # A trace may be for other devices than those that the model is placed on.
        mesh: Any = jax.sharding.get_abstract_mesh()
        mesh = mesh if {*self.axes} <= {*mesh.auto_axes} else self.mesh
        if array.shape[0] == 1:  # a table that every example shares, such as rotary angles
            spec = PartitionSpec()
        elif array.shape[0] % math.prod(mesh.shape[axis] for axis in self.axes) == 0:
            spec = PartitionSpec(self.axes, *[PartitionSpec.UNCONSTRAINED] * (array.ndim - 1))
        else:
            return tensor
        constrained = jax.lax.with_sharding_constraint(array, NamedSharding(mesh, spec))
        return replacement(tensor, constrained)


def keep_batch_split(model: object, mesh: Mesh, axes: tuple[str, ...]) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(
            f"keep_batch_split takes a torch module, not {type(model).__name__}. "
            "In JAX code, use jax.lax.with_sharding_constraint."
        )
    if not set(axes) <= set(mesh.auto_axes) or len(set(axes)) != len(axes):
        raise ValueError(
            f"The batch is sharded over some of the Auto axes {mesh.auto_axes}, not {axes}."
        )
    for module in unwrapped(model).modules():
        torch_internals.remove_forward_hooks(module, BatchSplit)
        if axes:
            module.register_forward_hook(BatchSplit(mesh, axes))


def is_batch_kept_split(model: torch.nn.Module) -> bool:
    tables = torch_internals.hook_tables(model)
    return any(isinstance(hook, BatchSplit) for table in tables for hook in table.values())
