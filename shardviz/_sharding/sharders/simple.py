"""Sharders that look at one tensor at a time."""

from collections.abc import Mapping
from typing import Any

from jax.sharding import PartitionSpec

from shardviz._core.errors import ShardingError
from shardviz._models.structure import is_surely_weight
from shardviz._sharding.sharders.assignment import Sharder, Target, current_question, introduce
from shardviz._sharding.sharders.specs import described, partition_spec


class SingleAxisSharder:
    """Shards the first dimension that divides by `axis_size` over one mesh axis, as FSDP does.

    In a model's stack of layers or experts, it takes one of the other dimensions if it can.

    Args:
        axis_name: The mesh axis.
        axis_size: Its number of devices.
        replicate_unshardable: Replicate a tensor with no such dimension, instead of raising
            ShardingError.
    """

    __module__ = "shardviz"

    def __init__(self, axis_name: str, axis_size: int, replicate_unshardable: bool = False) -> None:
        if not hasattr(axis_size, "__index__") or axis_size < 1:
            raise ValueError(f"axis_size is a number of devices, at least 1, not {axis_size!r}.")
        self.axis_name = axis_name
        self.axis_size = axis_size
        self.replicate_unshardable = replicate_unshardable

    def __call__(self, name: str, shapedtype: Any) -> PartitionSpec:
        shape = tuple(shapedtype.shape)
        dims = [dim for dim, size in enumerate(shape) if size % self.axis_size == 0]
        stacked = _stack_dims(name, shapedtype) if len(dims) > 1 else 0
        dim = min(dims, key=lambda dim: dim < stacked, default=None)
        if dim is None and not self.replicate_unshardable:
            raise ShardingError.about(
                described(name, shape),
                f"no dimension is a multiple of {self.axis_name}={self.axis_size}; pad one to a "
                f"multiple of {self.axis_size}, or use SingleAxisSharder({self.axis_name!r}, "
                f"{self.axis_size}, replicate_unshardable=True)",
            )
        return PartitionSpec(*(self.axis_name if d == dim else None for d in range(len(shape))))

    def __repr__(self) -> str:
        arguments = (self.axis_name, self.axis_size, self.replicate_unshardable)
        return f"SingleAxisSharder{arguments!r}"


def _stack_dims(name: str, shapedtype: Any) -> int:
    question = current_question(shapedtype)
    if question is None or not question.is_about(name, tuple(shapedtype.shape)):
        return 0
    structure = question.target.structure
    dims = structure.stack_dims.get(name, 0)
    return dims if dims and is_surely_weight(question.tensor, structure.roles.get(name)) else 0


class Annotated:
    """Follows a Flax model's own partitioning annotations, and `fallback` where it has none."""

    def __init__(self, fallback: Sharder | None) -> None:
        self._fallback = fallback

    def __call__(self, name: str, shapedtype: Any) -> PartitionSpec:
        question = current_question(shapedtype)
        assert question is not None
        spec, sizes = question.tensor.annotation, question.target.axis_sizes
        if spec is not None and (self._fallback is None or sizes.keys() >= {*sum(spec, ())}):
            return partition_spec(spec)
        return PartitionSpec() if self._fallback is None else self._fallback(name, shapedtype)

    def _meet(self, target: Target) -> None:
        sizes = target.axis_sizes
        if self._fallback is None and all(t.annotation is None for t in target.structure.tensors):
            raise ValueError(
                f"The mesh {dict(sizes)} has several axes and no sharder. Pass one, such as "
                f"ParallelSharder(fsdp={next(iter(sizes))!r}) or a RuleSharder."
            )
        introduce(self._fallback, target)


def default_sharder(axis_sizes: Mapping[str, int]) -> Annotated:
    (name, size), *others = axis_sizes.items()
    return Annotated(None if others else SingleAxisSharder(name, size))
