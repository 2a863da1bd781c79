"""FSDP, tensor and expert parallelism, from what the model is made of."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from jax.sharding import PartitionSpec

from shardviz._place.devices import mesh_devices
from shardviz._place.specs import Choice, Target, partition_spec
from shardviz._read.model_facts import ModelFacts
from shardviz._read.roles import Follower, Role, roles
from shardviz._records.errors import ShardingError
from shardviz._records.placement import META, Spec
from shardviz._records.tensor import TensorLayout

_LARGE_BYTES = 2**20
_ZERO_STAGE_OF = {"optimizer state": 1, "master copy": 1, "gradient": 2}
_ATTENTION = ("query", "key", "fused", "out")


class ParallelSharder:
    """Splits a model for FSDP, tensor or expert parallelism, alone or combined.

    It follows transformers' `tp_plan` where there is one, and otherwise recognises attention, MLPs,
    embeddings, experts and LoRA adapters. It never cuts through an attention head. After it has
    sharded a model, `reasons` says, by name, why a tensor got the next best layout.

    Args:
        fsdp: The mesh axis that splits every weight, to be gathered when it is used.
        tensor: The mesh axis for Megatron's layout, which splits the computation too.
        expert: The mesh axis that splits stacked experts.
        zero: What the fsdp axis splits: optimizer state (1), gradients too (2), or all (3).
        head_dim: The size of a head, for a bare tree of weights that can't tell it.

    Example:
        sv.Mesh({"data": 2, "model": 4}, sv.ParallelSharder(fsdp="data", tensor="model"))
    """

    def __init__(
        self,
        fsdp: str | None = None,
        tensor: str | None = None,
        expert: str | None = None,
        zero: int = 3,
        *,
        head_dim: int | None = None,
    ) -> None:
        self.fsdp, self.tensor, self.expert = fsdp, tensor, expert
        self.zero, self.head_dim = zero, head_dim
        self.reasons: dict[str, str] = {}
        self._latest: Target | None = None
        for use, axis in self._axes().items():
            if not isinstance(axis, str):
                raise TypeError(f"{use}= takes the name of a mesh axis, not {axis!r}.")
        if fsdp is not None and fsdp == tensor:
            raise ValueError(f"fsdp and tensor both name {fsdp!r}; give each an axis of its own.")
        if zero not in (1, 2, 3):
            raise ValueError(f"zero is ZeRO's stage, 1, 2 or 3, not {zero!r}.")
        if head_dim is not None and (not isinstance(head_dim, int) or head_dim < 1):
            raise ValueError(f"head_dim is a whole number from 1 up, not {head_dim!r}.")

    def _axes(self) -> dict[str, str]:
        uses = {"fsdp": self.fsdp, "tensor": self.tensor, "expert": self.expert}
        return {use: axis for use, axis in uses.items() if axis is not None}

    def _for_target(self, target: Target) -> Callable[[TensorLayout], Choice]:
        for use, axis in self._axes().items():
            if axis not in target.axis_sizes:
                known = ", ".join(map(repr, target.axis_sizes))
                raise ShardingError(
                    f"ParallelSharder has {use}={axis!r}, but the mesh has only the axes {known}."
                )
        planner = _Planner(self, target)
        self._latest, self.reasons = target, {}

        def choose(tensor: TensorLayout) -> Choice:
            choice = planner.choose(tensor)
            if choice.note:
                self.reasons[tensor.name] = choice.note
            return choice

        return choose

    def __call__(self, name: str, shapedtype: Any) -> PartitionSpec:
        """The spec of one tensor, in the model and mesh that this sharder last met, if any."""
        tensor = TensorLayout(name, tuple(shapedtype.shape), "", shapedtype.dtype.itemsize, META)
        if self._latest is None:
            # Nothing is known of the mesh. One axis has all devices; several are checked later.
            axes = set(self._axes().values())
            sizes = dict.fromkeys(axes, len(mesh_devices()) if len(axes) == 1 else 1)
            target = Target(ModelFacts(), [], sizes)
        else:
            target = self._latest
        others = [other for other in target.tensors if name not in other.names]
        target = Target(replace(target.facts, roles={}), [*others, tensor], target.axis_sizes)
        return _Planner(self, target).choose(tensor).spec

    def __repr__(self) -> str:
        options = {**self._axes(), "zero": self.zero, "head_dim": self.head_dim}
        shown = (
            f"{k}={json.dumps(v)}"
            for k, v in options.items()
            if v is not None and (k, v) != ("zero", 3)
        )
        return f"ParallelSharder({', '.join(shown)})"


class _Planner:
    """A ParallelSharder at work on one model and mesh."""

    def __init__(self, sharder: ParallelSharder, target: Target) -> None:
        facts = target.facts
        if sharder.head_dim:
            facts = replace(facts, head_sizes={**facts.head_sizes, "": sharder.head_dim}, roles={})
        self._sharder, self._sizes = sharder, target.axis_sizes
        self._roles = roles(target.tensors, facts)
        self._tensors = {name: tensor for tensor in target.tensors for name in tensor.names}
        self._known: dict[tuple[object, ...], tuple[Spec, Choice]] = {}

    def choose(self, tensor: TensorLayout) -> Choice:
        fsdp = self._sharder.zero >= _ZERO_STAGE_OF.get(tensor.kind, 3)
        if tensor.kind in ("buffer", "attribute") and tensor.nbytes < _LARGE_BYTES:
            fsdp = False
        role = next((self._roles[name] for name in tensor.names if name in self._roles), None)
        if not isinstance(role, Follower):
            return self._decide(tensor, role, fsdp)[1]
        base = self._tensors[role.base]
        base_role = self._roles.get(base.name, self._roles[role.base])
        assert isinstance(base_role, Role)
        spec, _ = self._decide(base, base_role, fsdp)
        own = (spec[role.dims[d]] if d in role.dims else () for d in range(len(tensor.shape)))
        return Choice(partition_spec(tuple(own)))

    def _decide(self, tensor: TensorLayout, role: Role | None, fsdp: bool) -> tuple[Spec, Choice]:
        large = tensor.nbytes >= _LARGE_BYTES
        key = (tensor.shape, large, fsdp, role and tuple(vars(role).values())[1:])
        if key not in self._known:
            draft, sharder = _Draft(tensor.shape, role, self._sizes, large), self._sharder
            if sharder.expert and role and role.expert:
                draft.split_experts(sharder.expert)
            if sharder.tensor:
                draft.split_computation(sharder.tensor)
            if sharder.fsdp and fsdp:
                draft.split_storage(sharder.fsdp)
            spec = tuple(draft.spec)
            self._known[key] = spec, Choice(partition_spec(spec), "; ".join(draft.notes))
        return self._known[key]


class _Draft:
    """One tensor's spec, as axes are added to it."""

    def __init__(
        self, shape: tuple[int, ...], role: Role | None, sizes: Mapping[str, int], large: bool
    ) -> None:
        self.shape, self.role, self.sizes, self.large = shape, role, sizes, large
        self.spec: list[tuple[str, ...]] = [()] * len(shape)
        self.notes: list[str] = []

    def _has(self, axis: str) -> bool:
        return any(axis in axes for axes in self.spec)

    def _add(self, axis: str, dim: int) -> bool:
        """Splits a dimension further, unless it doesn't divide or a head would be cut."""
        parts = math.prod(self.sizes[a] for a in (*self.spec[dim], axis))
        heads = self.role.heads if self.role else None
        cuts = heads and heads.dim == dim and parts > 1 and (heads.fused or heads.count % parts)
        if cuts or self.shape[dim] % parts:
            return False
        self.spec[dim] += (axis,)
        return True

    def split_experts(self, axis: str) -> None:
        if len(self.shape) < 3:
            self.notes.append(f"the experts aren't stacked, so {axis} splits each one's weights")
        elif self._add(axis, 0):
            return
        else:
            self.notes.append(
                f"{self.shape[0]} experts don't divide by {axis}={self.sizes[axis]}, "
                "so it splits each one's weights"
            )
        self.split_storage(axis)

    def split_computation(self, axis: str) -> None:
        role, named = self.role, f"{axis}={self.sizes[axis]}"
        dim = role.split_dim if role else None
        if self._has(axis):
            return
        if role is None or dim is None:
            if self.large:
                self.notes.append(f"not a layer that tensor parallelism splits over {axis}")
        elif role.part == "fused":
            moved = (
                "its input is split instead" if self._add(axis, role.in_dim) else "it stays whole"
            )
            self.notes.append(f"{named} would part this fused QKV's queries from its keys; {moved}")
        elif role.query_heads % self.sizes[axis]:
            self.notes.append(
                f"{role.query_heads} heads don't divide by {named}, so it is left off"
            )
        elif self._add(axis, dim):
            if role.part in _ATTENTION and not role.heads and self.sizes[axis] > 1:
                self.notes.append("the head size isn't known; pass head_dim= to keep heads whole")
        elif role.heads:
            count = role.heads.count if role.heads.dim == dim else self.shape[dim]
            self.notes.append(f"{count} key/value heads don't divide by {named}, so it is left off")
        else:
            other = role.in_dim + role.out_dim - dim
            # Splitting an MLP across its model dimension would only add communication.
            moved_over = role.part in ("vocabulary", "") and self._add(axis, other)
            outcome = f"dimension {other} is split instead" if moved_over else "it is left off"
            self.notes.append(f"{self.shape[dim]} doesn't divide by {named}, so {outcome}")

    def split_storage(self, axis: str) -> None:
        free_first = sorted(range(len(self.shape)), key=lambda dim: bool(self.spec[dim]))
        if self._has(axis) or any(self._add(axis, dim) for dim in free_first):
            return
        if len(self.shape) > 1 or self.large:
            self.notes.append(f"no dimension divides by {axis}={self.sizes[axis]}")
