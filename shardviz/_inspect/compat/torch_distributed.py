"""What a DTensor, its mesh and FSDP2 say of themselves. Nothing here communicates."""

import sys
from collections.abc import Container, Iterator
from typing import Any, NamedTuple, TypeGuard

import numpy as np
import torch
from numpy.typing import NDArray

from shardviz._compat.torch_modes import without_modes


class Part(NamedTuple):
    """What one dimension of a mesh does to a tensor."""

    dim: int | None = None
    """The tensor's dimension that it shards."""
    factor: int = 1
    """Into how many parts that dimension is taken to be sharded already."""
    reduction: str = ""
    """Of a Partial, such as "sum" or "2-norm"."""


def is_dtensor(value: object) -> TypeGuard[Any]:
    loaded = sys.modules.get("torch.distributed.tensor")
    return loaded is not None and isinstance(value, getattr(loaded, "DTensor", ()))


def is_flattened(tensor: torch.Tensor) -> bool:
    """Whether it is one of FSDP1's flat parameters, or a view into one."""
    marks = ("_is_flat_param", "_fsdp_flattened")
    return any(getattr(each, mark, False) for each in (tensor, tensor._base) for mark in marks)


def local_tensor(tensor: Any) -> torch.Tensor:
    return tensor._local_tensor


def parts_of(tensor: Any) -> tuple[Part, ...] | None:
    """None if it has a placement of another kind."""
    parts = []
    for each in tensor.placements:
        if type(each).__name__ in ("Shard", "_StridedShard"):
            parts.append(Part(each.dim % tensor.ndim, int(getattr(each, "split_factor", 1))))
        elif type(each).__name__ == "_NormPartial":  # whose reduce_op says "sum"
            parts.append(Part(reduction=f"{float(each.norm_type):g}-norm"))
        elif each.is_partial() or each.is_replicate():
            parts.append(Part(reduction=str(each.reduce_op) if each.is_partial() else ""))
        else:
            return None
    return tuple(parts)


def root_of(mesh: Any) -> Any:
    """The mesh that this one was sliced from."""
    if hasattr(mesh, "_get_root_mesh"):
        return mesh._get_root_mesh()
    return sys.modules["torch.distributed.device_mesh"]._mesh_resources.get_root_mesh(mesh)


def ranks_of(mesh: Any) -> NDArray[np.int64]:
    with without_modes(), torch.device("cpu"):
        return np.array(mesh.mesh.tolist(), np.int64)


def is_fsdp_module(module: object) -> bool:
    loaded = sys.modules.get("torch.distributed.fsdp")
    return loaded is not None and isinstance(module, getattr(loaded, "FSDPModule", ()))


def sums_gradients(module: torch.nn.Module) -> bool:
    """Whether DDP has it, as a wrapper or through `replicate`."""
    kinds = {cls.__name__ for cls in type(module).__mro__}
    return not kinds.isdisjoint(("DistributedDataParallel", "DDP"))


def _fsdp_groups(module: Any) -> Iterator[Any]:
    state = module._get_fsdp_state()
    return filter(None, getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group])


def _fsdp_parameters(module: Any) -> Iterator[Any]:
    return (each for group in _fsdp_groups(module) for each in group.fsdp_params)


def _in_use(parameter: Any) -> object:
    return getattr(parameter._module_info.module, parameter._module_info.param_name, None)


def resharded() -> dict[int, Any]:
    """FSDP2's own parameters, by the ids of the gathered ones that stand in for them for now."""
    return {
        id(getattr(each, name)): each.sharded_param
        for _, each in _all_fsdp_parameters()
        for name in ("_unsharded_param", "_sharded_post_forward_param")
        if getattr(each, name, None) is not None
    }


def gathered(parameters: Container[int]) -> Iterator[tuple[int, Any, Any]]:
    """What FSDP2 now holds beside the shards of the parameters with these ids.

    Gives the id, and as DTensors or None, the gathered weight and its unreduced gradient.
    """
    for group, each in _all_fsdp_parameters():
        whole = getattr(each, "_unsharded_param", None)
        if whole is None or id(each.sharded_param) not in parameters:
            continue
        count = each.mesh_info.mesh.ndim
        weight = getattr(each, "_sharded_post_forward_param", None)
        if _local(whole).untyped_storage().size():
            weight = _beside_shard(each, whole, False, count)
        grad = each.unsharded_accumulated_grad if whole.grad is None else whole.grad
        grad = None if grad is None else _beside_shard(each, grad, True, count)
        # HSDP keeps a group's scattered gradients in one buffer, until it adds the replicas'.
        if grad is None and group._partial_reduce_output is not None and whole.requires_grad:
            shape = _local(each.sharded_param).shape
            grad = _beside_shard(each, group._partial_reduce_output[0].expand(shape), True, 1)
        yield id(each.sharded_param), weight, grad


def in_forward() -> set[int]:
    """The ids of the parameters whose module's forward pass is running, or has raised."""
    pairs = _all_fsdp_parameters()
    return {id(p.sharded_param) for group, p in pairs if group._training_state.name == "FORWARD"}


def _local(tensor: Any) -> torch.Tensor:
    return local_tensor(tensor) if is_dtensor(tensor) else tensor


def _beside_shard(parameter: Any, tensor: Any, is_partial: bool, count: int) -> Any:
    """Not sharded over the first `count` dimensions of the shard's mesh, which are FSDP's."""
    from torch.distributed.tensor import DTensor, Partial, Replicate

    shard = parameter.sharded_param
    placements = [Partial() if is_partial else Replicate()] * count + [*shard.placements[count:]]
    local, mesh = _local(tensor).detach(), shard.device_mesh
    return DTensor.from_local(local, mesh, placements, shape=shard.shape, stride=shard.stride())


def _all_fsdp_parameters() -> Iterator[tuple[Any, Any]]:
    """Each with its group."""
    states = sys.modules.get("torch.distributed._composable_state")
    modules = filter(is_fsdp_module, list(getattr(states, "_module_state_mapping", ())))
    # The modules of one call of fully_shard share their group.
    groups = {id(group): group for module in modules for group in _fsdp_groups(module)}
    return ((group, each) for group in groups.values() for each in group.fsdp_params)


def fsdp_meshes(module: Any) -> dict[int, Any]:
    """By the id of each parameter that this module's `fully_shard` took, the mesh it was given."""
    return {
        id(tensor): each.mesh_info.mesh
        for each in _fsdp_parameters(module)
        for tensor in (each.sharded_param, _in_use(each))
        if is_dtensor(tensor)  # it adopts a DTensor that is put in its place
    }


def fsdp_holders(module: Any) -> set[torch.nn.Module]:
    """The modules whose parameters this module's `fully_shard` took."""
    return {each._module_info.module for each in _fsdp_parameters(module)}
