"""What a model's modules tell of its parameters, where it has DTensors."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from shardviz._core.tensor import OutsideFsdp, TensorLayout
from shardviz._inspect.compat import torch_distributed
from shardviz._inspect.compat.torch_distributed import is_dtensor, is_fsdp_module
from shardviz._inspect.read.objects import Found

_STYLED = (torch.nn.Linear, torch.nn.Embedding)


def with_module_facts(found: list[Found], modules: Mapping[str, Any]) -> list[Found]:
    meshes: dict[int, Any] = {}
    for module in filter(is_fsdp_module, modules.values()):
        meshes |= torch_distributed.fsdp_meshes(module)
    holders = {
        tensor.layout.name: names
        for tensor in found
        if tensor.layout.kind == "parameter"
        if (names := [name for name in _above(tensor.leaves[0].name) if name in modules])
    }
    examples: dict[str, str] = {}
    for tensor in (tensor for tensor in found if tensor.layout.name in holders):
        mesh, root = meshes.get(id(tensor.value)), holders[tensor.layout.name][-1]
        if mesh is not None and mesh.size() > 1 and not examples.get(root):
            is_alone = is_dtensor(tensor.value) and tensor.value.device_mesh == mesh
            examples[root] = tensor.layout.name if is_alone else ""

    def described(tensor: Found) -> TensorLayout:
        if not (names := holders.get(tensor.layout.name)):
            return tensor.layout
        root, above = names[-1], [modules[name] for name in names]
        called = next((name for name in names if _is_called(name, modules)), root)
        has_style = called == names[0] and isinstance(above[0], _STYLED)
        layout = replace(tensor.layout, has_style=has_style)
        if root not in examples or id(tensor.value) in meshes or _spans_all_ranks(tensor):
            return layout
        if any(map(torch_distributed.sums_gradients, above)):
            return layout
        target = called if any(map(is_fsdp_module, above)) else root
        is_late = _is_taken(modules[target], above)
        outside = OutsideFsdp(target, examples[root], tensor.value.requires_grad, is_late)
        return replace(layout, outside_fsdp=outside)

    return [Found(described(tensor), tensor.leaves) for tensor in found]


def _is_called(name: str, modules: Mapping[str, Any]) -> bool:
    """Torch's sharding works through hooks, which never run on a module that is only read."""
    is_container = type(modules[name]).forward is torch.nn.Module.forward
    parent = modules.get(name.rpartition(".")[0]) if name else None
    return not (is_container or isinstance(parent, torch.nn.MultiheadAttention))


def _is_taken(module: torch.nn.Module, above: list[torch.nn.Module]) -> bool:
    """Whether a `fully_shard` on it or above it has had it, so that another would fail."""
    taken = map(torch_distributed.fsdp_holders, filter(is_fsdp_module, above))
    return is_fsdp_module(module) or not set().union(*taken).isdisjoint(module.modules())


def _above(name: str) -> Iterator[str]:
    """ "a.b" and "a" and "", for "a.b.c"."""
    while name:
        name = name.rpartition(".")[0]
        yield name


def _spans_all_ranks(tensor: Found) -> bool:
    """Then DTensor itself keeps its copies alike."""
    devices = tensor.layout.placement.device_count
    return is_dtensor(tensor.value) and tensor.value.device_mesh.size() >= devices
