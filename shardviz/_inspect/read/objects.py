"""Reads where each distinct tensor of an object is placed."""

import sys
from collections.abc import Hashable
from dataclasses import replace
from functools import cache
from types import ModuleType
from typing import Any, NamedTuple

from shardviz._core.placement import full_spec
from shardviz._core.tensor import GATHERED, TensorLayout
from shardviz._inspect.read.jax_arrays import read_array
from shardviz._inspect.read.leaves import leaves
from shardviz._models.members import Member, is_torch


class Found(NamedTuple):
    """One tensor, and every place in the object that refers to it."""

    layout: TensorLayout
    leaves: list[Member]

    @property
    def value(self) -> Any:
        return self.leaves[0].value

    @property
    def array(self) -> Any:
        """The value, or for a torchax tensor the JAX array in it."""
        value: Any = self.value
        return value.jax() if hasattr(value, "jax") else value

    @property
    def is_view(self) -> bool:
        """True for a torchax View, which has no array until it is asked for one."""
        return hasattr(self.value, "source_jax")

    @property
    def sharding(self) -> Any:
        return (self.value.source_jax() if self.is_view else self.array).sharding

    @property
    def parameter(self) -> Any:
        """For a `.grad`, the torch parameter that has it."""
        return self.leaves[0].parameter


def find(obj: object) -> list[Found]:
    """The distinct tensors of an object, in model order."""
    return found_among(leaves(obj))


def found_among(members: list[Member], gradients: bool = False) -> list[Found]:
    groups = _tied_groups(_uniquely_named(members))
    if gradients:
        groups += _gradients(groups) + _gathered(groups)
    layouts = list(map(_layout, groups))
    if any(layout.placement.is_on_ranks for layout in layouts):
        from shardviz._inspect.read.dtensors import among_ranks

        layouts = among_ranks([group[0].value for group in groups], layouts)
    if any(layout.kind == "gathered" for layout in layouts):
        from shardviz._inspect.compat.torch_distributed import in_forward

        unfinished = in_forward()
        layouts = [
            replace(layout, in_forward=id(group[0].parameter) in unfinished)
            for layout, group in zip(layouts, groups, strict=True)
        ]
    return list(map(Found, layouts, groups))


def _gradients(groups: list[list[Member]]) -> list[list[Member]]:
    firsts = (group[0] for group in groups)
    return [
        [Member(f"{first.name}.grad", first.value.grad, "gradient", parameter=first.value)]
        for first in firsts
        if first.kind == "parameter" and is_torch(first.value)
        if first.value.is_leaf and first.value.grad is not None
    ]


def _gathered(groups: list[list[Member]]) -> list[list[Member]]:
    if "torch.distributed.fsdp" not in sys.modules:
        return []
    from shardviz._inspect.compat import torch_distributed

    weights = {id(group[0].value): group[0] for group in groups if group[0].kind == "parameter"}
    return [
        [Member(weights[number].name + suffix, value, "gathered", parameter=weights[number].value)]
        for number, weight, grad in torch_distributed.gathered(weights)
        for suffix, value in ((GATHERED, weight), (f"{GATHERED}.grad", grad))
        if value is not None
    ]


def _tied_groups(members: list[Member]) -> list[list[Member]]:
    owned = {id(member.value) for member in members if member.slots}
    groups: dict[Hashable, list[Member]] = {}
    for member in members:
        key: Hashable = id(member.value)
        if is_torch(member.value):
            key = _torch_reader().identity(member.value, key in owned)
        groups.setdefault(key, []).append(member)
    return list(groups.values())


def _layout(group: list[Member]) -> TensorLayout:
    first = group[0]
    reader = _torch_reader().read_tensor if is_torch(first.value) else read_array
    layout = reader(first.name, first.value, first.kind)
    for owner in (first.parameter, first.state_of):
        layout = layout if owner is None else _torch_reader().as_part_of(owner, layout)
    if len(group) > 1:
        layout = replace(layout, aliases=tuple(member.name for member in group[1:]))
    if first.annotation is not None:
        spec = full_spec(first.annotation, len(layout.shape))
        layout = replace(layout, annotation=tuple(tuple(map(str, axes)) for axes in spec))
    return layout


@cache
def _torch_reader() -> ModuleType:
    """Loaded only once a torch tensor has been met, so that JAX-only use never imports torch."""
    from shardviz._inspect.read import torch_tensors

    return torch_tensors


def _uniquely_named(members: list[Member]) -> list[Member]:
    """{"a.b": x, "a": {"b": y}} has two tensors called a.b; the second becomes a.b#2."""
    uses: dict[str, int] = {}
    for i, member in enumerate(members):
        name = base = member.name or "tensor"
        while name in uses:
            uses[base] += 1
            name = f"{base}#{uses[base]}"
        uses[name] = 1
        if name != member.name:
            members[i] = member._replace(name=name)
    return members
