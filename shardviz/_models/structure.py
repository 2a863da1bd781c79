"""A model's tensors, with the part that each plays, and which are stacks of layers or experts."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from shardviz._core.tensor import Follower, TensorLayout
from shardviz._models.facts import ModelFacts
from shardviz._models.roles import Role, recognise

_STACK_NAME = re.compile(r"layer|block|stack|scan", re.IGNORECASE)
_NOT_WEIGHTS = ("activation", "cache")
_LARGEST_KERNEL = 16


def stack_dims(
    tensors: Mapping[str, TensorLayout], roles: Mapping[str, Role | Follower], facts: ModelFacts
) -> dict[str, int]:
    """For each stack, how many of its first dimensions count its layers or experts."""
    found = {
        name: dims
        for name, tensor in tensors.items()
        if len(tensor.shape) > 2 and (dims := _dims(name, tensor, roles.get(name), facts))
    }
    # Norms and biases are stacked too. Nothing but the length tells them from a matrix.
    lengths = {
        (_scope(name), tensors[name].shape[0]) for name in found if not _is_expert(roles, name)
    }
    for name, tensor in tensors.items() if lengths else ():
        is_vector = len(tensor.shape) == 2 and not isinstance(roles.get(name), Role)
        if is_vector and (_scope(name), tensor.shape[0]) in lengths:
            found[name] = 1
    return found


def is_surely_weight(tensor: TensorLayout, role: Role | Follower | None) -> bool:
    """A bare array of three dimensions is as likely a batch."""
    return bool(role or tensor.kind == "parameter" or _STACK_NAME.search(tensor.name))


def _dims(name: str, tensor: TensorLayout, role: Role | Follower | None, facts: ModelFacts) -> int:
    owner, _, leaf = name.rpartition(".")
    kind = facts.layers.get(owner)
    if kind == "convolution" or tensor.kind in _NOT_WEIGHTS or isinstance(role, Follower):
        return 0
    if name == "tensor" and not tensor.kind:  # an array by itself is no part of a model
        return 0
    if role:
        return min(role.in_dim, role.out_dim)
    is_convolution = kind is None and leaf == "weight" and tensor.shape[-1] <= _LARGEST_KERNEL
    return 0 if is_convolution or tensor.shape[0] == 1 else 1


def _is_expert(roles: Mapping[str, Role | Follower], name: str) -> bool:
    role = roles.get(name)
    return isinstance(role, Role) and role.expert


def _scope(name: str) -> str:
    return name.partition(".")[0] if "." in name else ""


@dataclass(frozen=True, eq=False)
class Structure:
    tensors: Sequence[TensorLayout]
    facts: ModelFacts

    @cached_property
    def by_name(self) -> dict[str, TensorLayout]:
        return {name: tensor for tensor in self.tensors for name in tensor.names}

    @cached_property
    def roles(self) -> dict[str, Role | Follower]:
        return recognise({name: t.shape for name, t in self.by_name.items()}, self.facts)

    @cached_property
    def stack_dims(self) -> dict[str, int]:
        """For each stack of layers or experts, how many of its first dimensions count those."""
        if all(len(tensor.shape) < 3 for tensor in self.tensors):
            return {}
        return stack_dims(self.by_name, self.roles, self.facts)

    def with_tensors(self, tensors: Sequence[TensorLayout]) -> "Structure":
        """These added, or in place of those of their names."""
        names = {tensor.name for tensor in tensors}
        others = (other for other in self.tensors if names.isdisjoint(other.names))
        return Structure([*others, *tensors], self.facts)

    def described_tensors(self) -> Sequence[TensorLayout]:
        """The tensors, with their attention heads, adapters' bases, and the ties they have lost."""
        tensors, facts = self.tensors, self.facts
        has_attention = facts.head_sizes or facts.head_counts
        if has_attention or any(tensor.name.endswith("query.kernel") for tensor in tensors):
            heads = {n: r.heads for n, r in self.roles.items() if isinstance(r, Role) and r.heads}
            tensors = [replace(t, heads=heads[t.name]) if t.name in heads else t for t in tensors]
        if any(".lora_" in tensor.name for tensor in tensors):
            bases = {n: r for n, r in self.roles.items() if isinstance(r, Follower)}
            tensors = [replace(t, follows=bases[t.name]) if t.name in bases else t for t in tensors]
        lost = {
            self.by_name[tied].name: source
            for tied, source in facts.ties.items()
            if tied in self.by_name and source in self.by_name
            if self.by_name[tied] is not self.by_name[source]
        }
        if lost:
            tensors = [replace(t, lost_tie=lost[t.name]) if t.name in lost else t for t in tensors]
        return tensors
