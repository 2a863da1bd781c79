"""Sharders that look at one tensor at a time."""

import difflib
import fnmatch
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from jax.sharding import PartitionSpec

from shardviz._place.specs import Choice, Sharder, Target, chooser, partition_spec, unshardable
from shardviz._records.tensor import TensorLayout

_REPLICATED = PartitionSpec()
_CALLER = 7  # frames from a sharder up to the call of shard_model


class SingleAxisSharder:
    """Splits the first dimension that divides by `axis_size` over one mesh axis, as FSDP does.

    Args:
        axis_name: The mesh axis.
        axis_size: Its number of devices.
        replicate_unshardable: Replicate a tensor with no such dimension, instead of raising
            ShardingError.
    """

    def __init__(self, axis_name: str, axis_size: int, replicate_unshardable: bool = False) -> None:
        if not hasattr(axis_size, "__index__") or axis_size < 1:
            raise ValueError(f"axis_size is a number of devices, at least 1, not {axis_size!r}.")
        self.axis_name = axis_name
        self.axis_size = axis_size
        self.replicate_unshardable = replicate_unshardable

    def __call__(self, name: str, shapedtype: Any) -> PartitionSpec:
        shape = tuple(shapedtype.shape)
        dim = next((d for d, size in enumerate(shape) if size % self.axis_size == 0), None)
        if dim is None and not self.replicate_unshardable:
            raise unshardable(
                name,
                shape,
                f"no dimension is a multiple of {self.axis_name}={self.axis_size}; pad one to a "
                f"multiple of {self.axis_size}, or use SingleAxisSharder({self.axis_name!r}, "
                f"{self.axis_size}, replicate_unshardable=True)",
            )
        return PartitionSpec(*(self.axis_name if d == dim else None for d in range(len(shape))))

    def __repr__(self) -> str:
        arguments = (self.axis_name, self.axis_size, self.replicate_unshardable)
        return f"SingleAxisSharder{arguments!r}"


class RuleSharder:
    """Gives each tensor the spec of the first pattern that matches one of its names.

    Args:
        rules: Globs of whole names, or compiled regexes to search for, with their specs.
        default: The spec of a tensor that no rule matches. It may also be another sharder, or
            None, with which the tensor keeps the spec that it has.

    After it has sharded a model, `unmatched` lists the rules that decided nothing; each also
    gives a warning.

    Example:
        sv.RuleSharder({"*.q_proj.weight": P("model", None)})
    """

    def __init__(
        self,
        rules: Mapping[Any, PartitionSpec],
        default: PartitionSpec | Sharder | None = _REPLICATED,
    ) -> None:
        self.rules = dict(rules)
        self.default = default
        self.unmatched: list[Any] = []
        plain_default = [] if default is None or callable(default) else [("default", default)]
        for pattern, spec in [
            *self.rules.items(),
            *plain_default,
        ]:
            if not isinstance(pattern, str | re.Pattern) or not isinstance(spec, PartitionSpec):
                raise TypeError(
                    f"A rule maps a name pattern to a PartitionSpec, not {pattern!r} to {spec!r}."
                )

    def _rule(self, names: Iterable[str]) -> Any:
        return next((rule for rule in self.rules if any(_fits(n, rule) for n in names)), None)

    def __call__(self, name: str, shapedtype: Any) -> PartitionSpec:
        spec: Any = self.rules.get(self._rule([name]), self.default)
        if callable(spec):
            return spec(name, shapedtype)
        return _REPLICATED if spec is None else spec

    def _for_target(self, target: Target) -> Callable[[TensorLayout], Choice]:
        chosen = {tensor.name: self._rule(tensor.names) for tensor in target.tensors}
        used = set(chosen.values())
        names = [name for tensor in target.tensors for name in tensor.names]
        # The two names of a tied tensor may each have a rule, of which only one can decide.
        aliased = {
            self._rule([n]) for tensor in target.tensors if tensor.aliases for n in tensor.names
        }
        self.unmatched = [rule for rule in self.rules if rule not in used | aliased]
        for rule in self.unmatched:
            warnings.warn(_unmatched_message(rule, names), stacklevel=_CALLER)

        otherwise = chooser(self.default, target) if callable(self.default) else None

        def choose(tensor: TensorLayout) -> Choice:
            if otherwise and chosen[tensor.name] is None:
                return otherwise(tensor)
            spec, mesh = self.rules.get(chosen[tensor.name], self.default), tensor.placement.mesh
            if spec is None and mesh and mesh.named:
                return Choice(partition_spec(tensor.placement.spec), tensor.note)
            return Choice(_REPLICATED if spec is None else spec)

        return choose

    def __repr__(self) -> str:
        return f"RuleSharder({self.rules!r}, default={self.default!r})"


def _fits(name: str, rule: Any) -> bool:
    if isinstance(rule, re.Pattern):
        return rule.search(name) is not None
    return name == rule or fnmatch.fnmatchcase(name, rule)


def _unmatched_message(rule: Any, names: list[str]) -> str:
    if any(_fits(name, rule) for name in names):
        return f"The rule {rule!r} matched nothing that an earlier rule had not; move it up."
    close = difflib.get_close_matches(str(getattr(rule, "pattern", rule)), names[:2000], 1, 0)
    return f"The rule {rule!r} matched nothing. A glob must fit a whole name, such as {close[0]!r}."


class Annotated:
    """Follows a Flax model's own partitioning annotations, and `fallback` where it has none."""

    def __init__(self, fallback: Sharder | None) -> None:
        self._fallback = fallback

    def _for_target(self, target: Target) -> Callable[[TensorLayout], Choice]:
        sizes, fallback = target.axis_sizes, self._fallback
        annotations = {t.annotation for t in target.tensors if t.annotation is not None}
        if fallback is None and not annotations:
            raise ValueError(
                f"The mesh {dict(sizes)} has several axes and no sharder. Pass one, such as "
                f"ParallelSharder(fsdp={next(iter(sizes))!r}) or a RuleSharder."
            )
        otherwise = chooser(fallback, target) if fallback else lambda _: Choice(_REPLICATED)

        def choose(tensor: TensorLayout) -> Choice:
            spec = tensor.annotation
            if spec is None or (fallback and not sizes.keys() >= {*sum(spec, ())}):
                return otherwise(tensor)
            return Choice(partition_spec(spec))

        return choose


def default_sharder(
    axis_sizes: Mapping[str, int], replicate_unshardable: bool = False
) -> Annotated:
    (name, size), *others = axis_sizes.items()
    return Annotated(None if others else SingleAxisSharder(name, size, replicate_unshardable))
