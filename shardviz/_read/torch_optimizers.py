"""A torch optimizer's state, under the names of its parameters."""

import gc
from collections.abc import Iterator

import torch

from shardviz._read.members import Member, Slot
from shardviz._records.types import Kind

MASTER_COPY = "master"
"""The key under which a prepared optimizer keeps a weight in float32."""


def children(member: Member) -> Iterator[Member]:
    optimizer: torch.optim.Optimizer = member.value
    names = _parameter_names(optimizer)
    states = {names[id(p)]: state for p, state in optimizer.state.items() if id(p) in names}
    prefix = f"{member.name}." if member.name else ""
    for key in dict.fromkeys(key for state in states.values() for key in state):
        for name, state in states.items():
            if key in state:
                start = f"{prefix}{key}."
                slots = (Slot(state, key),)
                kind: Kind = "master copy" if key == MASTER_COPY else "optimizer state"
                yield Member(start + name, state[key], kind, slots, None, start)
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        yield from _replaced_parameters(optimizer, prefix)


def _replaced_parameters(optimizer: torch.optim.Optimizer, prefix: str) -> Iterator[Member]:
    """Sharding gives a model new ones. The old get no gradient, and so never any state."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    idle = {id(p) for p in parameters if type(p) is torch.nn.Parameter and p not in optimizer.state}
    replaced = idle and idle - _names_in_models(idle).keys()
    for position, parameter in enumerate(parameters):
        if id(parameter) in replaced:
            yield Member(f"{prefix}params.{position}", parameter, "optimizer state")


def _parameter_names(optimizer: torch.optim.Optimizer) -> dict[int, str]:
    groups = optimizer.param_groups
    parameters = [parameter for group in groups for parameter in group["params"]]
    names = {id(parameter): str(position) for position, parameter in enumerate(parameters)}
    if all("param_names" in group for group in groups):
        return dict(
            zip(names, (name for group in groups for name in group["param_names"]), strict=True)
        )
    return names | {key: name for key, name in _names_in_models(set(names)).items() if key in names}


def _names_in_models(wanted: set[int]) -> dict[int, str]:
    """An optimizer doesn't know its model, so the outermost modules that exist are asked."""
    modules = [each for each in gc.get_objects() if issubclass(type(each), torch.nn.Module)]
    complete = [module for module in modules if "_modules" in vars(module)]
    inner = {id(child) for module in complete for child in module.children()}
    names: dict[int, str] = {}
    for module in (module for module in complete if id(module) not in inner):
        own = {id(p): name for name, p in module.named_parameters() if id(p) in wanted}
        # Two models may each have a `weight`, and the state of one must not hide the other's.
        clashes = {*own.values()} & {name for key, name in names.items() if key not in own}
        prefix = f"{type(module).__name__}#{len(names)}." if clashes else ""
        names = {key: prefix + name for key, name in own.items()} | names
    return names
