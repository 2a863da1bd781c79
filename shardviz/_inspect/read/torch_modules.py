"""The parts of a torch module, named as in its `named_parameters`."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from shardviz._compat import torch_internals, torchax_tensors
from shardviz._core.types import Kind
from shardviz._models.members import Member, Slot


def children(member: Member, leaves_of: Callable[[object], list[Member]]) -> Iterator[Member]:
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
