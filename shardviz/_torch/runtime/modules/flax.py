"""A Flax linen module as a torch module."""

from collections.abc import Mapping
from typing import Any

import jax
import torch
from flax.traverse_util import flatten_dict, unflatten_dict

from shardviz._compat import torch_internals
from shardviz._compat.torch_modes import plain_torch
from shardviz._compat.torchax_tensors import JaxTensor, is_on_jax, wrap
from shardviz._core.types import Tree
from shardviz._models.members import is_torch
from shardviz._sharding.torch_conversion import array_of
from shardviz._torch.compat import torchax_device, torchax_state
from shardviz._torch.ops.inplace import aliases


def to_arrays(tree: Tree) -> Tree:
    return jax.tree.map(lambda value: array_of(value) if is_torch(value) else value, tree)


def _to_torch(tree: Tree) -> Tree:
    return jax.tree.map(lambda value: wrap(value) if isinstance(value, jax.Array) else value, tree)


class FlaxModule(torch.nn.Module):
    """A linen module whose "params" are parameters, and whose other variables are buffers.

    In training mode it draws dropout keys and updates its buffers, unless the caller passes
    `rngs` or `mutable`.
    """

    def __init__(self, flax_module: Any, variables: Mapping[str, Any]) -> None:
        super().__init__()
        self.flax_module = flax_module
        self._paths = {}
        for path, tensor in _to_torch(flatten_dict(variables)).items():
            *parents, key = self._paths[path] = [str(part).replace(".", "_") for part in path]
            owner = _descendant(self, parents)
            parameters, buffers, _ = torch_internals.module_stores(owner)
            if path[0] == "params":
                with plain_torch():
                    parameters[key] = torch.nn.Parameter(tensor, tensor.is_floating_point())
            else:
                buffers[key] = tensor

    def _tensor(self, path: tuple[str, ...]) -> JaxTensor:
        *parents, key = self._paths[path]
        parameters, buffers, _ = torch_internals.module_stores(_descendant(self, parents))
        return parameters[key] if key in parameters else buffers[key]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        tensors = {path: self._tensor(path) for path in self._paths}
        variables, args, kwargs = to_arrays((unflatten_dict(tensors), args, kwargs))
        state = sorted(variables.keys() - {"params"})
        if self.training and "rngs" not in kwargs:
            kwargs["rngs"] = {"dropout": torchax_state.next_key()}
        if not (self.training and state) or "mutable" in kwargs:
            return _to_torch(self.flax_module.apply(variables, *args, **kwargs))
        result, updated = self.flax_module.apply(variables, *args, mutable=state, **kwargs)
        for path, array in flatten_dict(updated).items():
            aliases.overwrite(tensors[path], array)
        return _to_torch(result)

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """Moving to "jax" changes nothing, since the variables are there already."""
        targets = [str(target).partition(":")[0] for target in (*args, *kwargs.values())]
        is_to_jax = targets in (["jax"], [torchax_device.DEVICE.type])
        if is_to_jax and all(map(is_on_jax, self.parameters())):
            return self
        return super().to(*args, **kwargs)


def _descendant(module: torch.nn.Module, path: list[str]) -> torch.nn.Module:
    for key in path:
        children = torch_internals.module_stores(module)[2]
        if key not in children:
            children[key] = torch.nn.Module()
        module = children[key]
    return module
