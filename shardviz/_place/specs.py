"""Asks a sharder for every tensor's spec, and checks them all before anything moves."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from shardviz._read.model_facts import ModelFacts
from shardviz._records import words
from shardviz._records.errors import ShardingError
from shardviz._records.placement import DeviceMesh, Placement, Spec, full_spec, spec_code
from shardviz._records.tensor import TensorLayout


@dataclass(frozen=True)
class Target:
    """What is being sharded, for a sharder that needs more than one name and shape."""

    facts: ModelFacts
    tensors: Sequence[TensorLayout]
    axis_sizes: Mapping[str, int]


class Choice(NamedTuple):
    spec: Any
    note: str = ""
    """Why the tensor didn't get the obvious spec."""


@runtime_checkable
class ModelSharder(Protocol):
    def _for_target(self, target: Target) -> Callable[[TensorLayout], Choice]: ...


Sharder = Callable[[str, Any], PartitionSpec] | ModelSharder


def assign(
    facts: ModelFacts,
    tensors: Sequence[TensorLayout],
    mesh: DeviceMesh,
    sharder: Sharder,
    abstract: bool = False,
) -> list[TensorLayout]:
    """The tensors as the sharder would place them, or one error that names all at fault."""
    choose = chooser(sharder, Target(facts, tensors, mesh.sizes))

    @cache
    def place(spec: PartitionSpec, shape: tuple[int, ...]) -> Placement:
        return shared(_checked(spec, shape, mesh.sizes))

    @cache
    def shared(spec: Spec) -> Placement:
        return Placement(mesh, spec)

    placed, problems = [], []
    for tensor in tensors:
        try:
            spec, note = choose(tensor)
            if not isinstance(spec, PartitionSpec):
                raise ShardingError(
                    f"the sharder returned {spec!r:.60}, not a PartitionSpec; P() replicates"
                )
            placement = place(spec, tensor.shape)
            placed.append(
                replace(tensor, placement=placement, note=note, cuts=(), abstract=abstract)
            )
        except AssertionError as error:
            cause = str(error).removeprefix(f"{_describe(tensor.name, tensor.shape)}: ")
            problems.append(f"{_describe(tensor.name, tensor.shape)}: {cause}")
    if problems:
        heading = f"Can't shard {words.count(len(problems), 'tensor')} on the mesh {mesh}."
        raise ShardingError.listing(f"{heading} Nothing was changed.", problems)
    return placed


def _describe(name: str, shape: Sequence[int]) -> str:
    return f"{words.printable(name)} ({words.shape(shape)})"


def unshardable(name: str, shape: Sequence[int], cause: str) -> ShardingError:
    return ShardingError(f"{_describe(name, shape)}: {cause}")


def chooser(sharder: Sharder, target: Target) -> Callable[[TensorLayout], Choice]:
    if isinstance(sharder, ModelSharder):
        return sharder._for_target(target)
    return lambda tensor: Choice(sharder(tensor.name, shapedtype(tensor.shape, tensor.dtype)))


@cache
def _dtype(name: str) -> Any:
    if name.startswith("key<"):
        return jax.eval_shape(jax.random.key, 0).dtype
    return jnp.dtype(name)


def shapedtype(shape: tuple[int, ...], dtype: str) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, _dtype(dtype))


def _checked(spec: PartitionSpec, shape: tuple[int, ...], sizes: Mapping[str, int]) -> Spec:
    full = full_spec(spec, len(shape))
    code, used = spec_code(full), [axis for axes in full for axis in axes]
    for axis in used:
        if axis not in sizes:
            known = ", ".join(map(repr, sizes))
            raise ShardingError(f"{code} names the axis {axis!r}, but the mesh has only {known}")
        if used.count(axis) > 1:
            raise ShardingError(f"{code} uses the axis {axis!r} twice; each can be used only once")
    if len(full) > len(shape):
        raise ShardingError(
            f"{code} has {len(full)} entries for {words.count(len(shape), 'dimension')}; "
            f"give at most {len(shape)}"
        )
    for dim, (size, axes) in enumerate(zip(shape, full, strict=True)):
        parts = math.prod(sizes[axis] for axis in axes)
        if size % parts:
            raise ShardingError(
                f"dimension {dim} of size {size} doesn't divide by {'·'.join(axes)}={parts}; "
                + _what_would_work(shape, full, dim, parts)
            )
    return full


def _what_would_work(shape: tuple[int, ...], spec: Spec, dim: int, parts: int) -> str:
    size = shape[dim]
    divisors = [str(n) for n in range(1, min(size, parts) + 1) if size % n == 0][-3:]
    options = [f"an axis of size {' or '.join(divisors)}", f"a size of {-(-size // parts) * parts}"]
    moved = [() if d == dim else axes for d, axes in enumerate(spec)]
    free = [d for d, other in enumerate(shape) if other % parts == 0 and not spec[d]]
    if free:
        moved[free[0]] = spec[dim]
    return f"{spec_code(tuple(moved))} would work, as would {', or '.join(options)}"


def partition_spec(spec: Spec) -> PartitionSpec:
    entries = [axes[0] if len(axes) == 1 else axes or None for axes in spec]
    return PartitionSpec(*entries) if any(spec) else PartitionSpec()
