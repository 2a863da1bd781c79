"""The parts of a torch module, and a torch optimizer's state, named as in `named_parameters`."""

import gc
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any

import torch

from shardviz._compat import torch_internals, torchax_tensors
from shardviz._core.types import Kind
from shardviz._inspect.compat.torch_distributed import is_dtensor, resharded
from shardviz._models.members import Member, Slot


def module_parts(member: Member, leaves_of: Callable[[object], list[Member]]) -> Iterator[Member]:
    if parts := torchax_tensors.jittable_parts(member.value):
        model, stores = parts
        return _as_run_by_torchax(member, leaves_of({member.name: model}), stores)
    return _own_children(member)


def _own_children(member: Member) -> Iterator[Member]:
    module = member.value
    parameters, buffers, submodules = torch_internals.module_stores(module)
    attributes = vars(module)
    plain = [key for key in torch_internals.plain_attributes(module) if _may_hold(attributes[key])]
    prefix = f"{member.name}." if member.name else ""
    groups: tuple[tuple[dict[str, Any], Iterable[str], Kind], ...] = (
        (parameters, parameters, "parameter"),
        (buffers, buffers, "buffer"),
        (submodules, submodules, ""),
        (attributes, plain, "attribute"),
    )
    for store, keys, kind in groups:
        for key in keys:
            yield Member(prefix + key, store[key], kind, (Slot(store, key),))


def _may_hold(value: object) -> bool:
    return isinstance(value, torch.Tensor) or (
        isinstance(value, list | tuple | dict) and len(value) > 0
    )


def _as_run_by_torchax(
    wrapper: Member, leaves: list[Member], stores: list[dict[str, Any]]
) -> Iterator[Member]:
    """torchax's JittableModule runs on its own dicts of tensors, which users reassign."""

    def copies(leaf: Member) -> tuple[Slot, ...]:
        key = leaf.name.removeprefix(f"{wrapper.name}.") if wrapper.name else leaf.name
        return tuple(Slot(store, key) for store in stores if key in store)

    running = {id(leaf.value): slot.holder[slot.key] for leaf in leaves for slot in copies(leaf)}
    for leaf in leaves:
        value = running.get(id(leaf.value), leaf.value)
        yield leaf._replace(value=value, slots=leaf.slots + copies(leaf))


MASTER_COPY = "master"
"""The key under which a prepared optimizer keeps a weight in float32."""


def optimizer_state(member: Member) -> Iterator[Member]:
    optimizer: torch.optim.Optimizer = member.value
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    in_models = cache(lambda: _names_in_models(set(map(id, parameters))))  # it walks the heap
    names = {id(parameter): str(position) for position, parameter in enumerate(parameters)}
    names |= _given_names(optimizer) or in_models()
    states = {names[id(p)]: (p, state) for p, state in optimizer.state.items() if id(p) in names}
    prefix = f"{member.name}." if member.name else ""
    for key in dict.fromkeys(key for _, state in states.values() for key in state):
        for name, (owner, state) in states.items():
            if key in state:
                start = f"{prefix}{key}."
                slots = (Slot(state, key),)
                kind: Kind = "master copy" if key == MASTER_COPY else "optimizer state"
                yield Member(start + name, state[key], kind, slots, None, start, state_of=owner)
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        # Sharding gives a model new parameters. A plain old one with state shows through that.
        for position, parameter in enumerate(parameters):
            is_idle = type(parameter) is torch.nn.Parameter and parameter not in optimizer.state
            if (is_idle or is_dtensor(parameter)) and id(parameter) not in in_models():
                yield Member(f"{prefix}params.{position}", parameter, "optimizer state")


def _given_names(optimizer: torch.optim.Optimizer) -> dict[int, str]:
    """The parameters' names, if the optimizer was made from `named_parameters()`."""
    groups = optimizer.param_groups
    if not all("param_names" in group for group in groups):
        return {}
    pairs = (zip(group["params"], group["param_names"], strict=True) for group in groups)
    return {id(parameter): name for each in pairs for parameter, name in each}


def _names_in_models(wanted: set[int]) -> dict[int, str]:
    """An optimizer doesn't know its model, so the outermost modules that exist are asked."""
    modules = [each for each in gc.get_objects() if issubclass(type(each), torch.nn.Module)]
    complete = [module for module in modules if "_modules" in vars(module)]
    inner = {id(child) for module in complete for child in module.children()}
    names, stored = dict[int, str](), resharded()
    for module in (module for module in complete if id(module) not in inner):
        keys = ((id(stored.get(id(p), p)), name) for name, p in module.named_parameters())
        own = {key: name for key, name in keys if key in wanted}
        # Two models may each have a `weight`, and the state of one must not hide the other's.
        clashes = {*own.values()} & {name for key, name in names.items() if key not in own}
        prefix = f"{type(module).__name__}#{len(names)}." if clashes else ""
        names = {key: prefix + name for key, name in own.items()} | names
    return names
