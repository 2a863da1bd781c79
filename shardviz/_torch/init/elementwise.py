"""Turns a formula into a function from an element's flat position to its value.

Keys, numbers and host tensors are arguments, so layers that differ only in those share a program.
"""

import functools
import itertools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from shardviz._core.types import Shape
from shardviz._sharding import arrays
from shardviz._sharding.arrays import Array
from shardviz._sharding.torch_conversion import jax_dtype
from shardviz._torch.compat import aten_ops, jax_precision
from shardviz._torch.init import draws, formulas, lowering
from shardviz._torch.init.formulas import Computed, Draw, Node, View, Write
from shardviz._torch.ops.distributions import Distribution
from shardviz._torch.ops.windows import Window, row_major, stacked

_OWN_POSITION = 0  # the first value of every program
_MAX_STEPS = 5000
_NOT_OPERANDS = {"out", "non_blocking", "pin_memory"}


class ElementwiseOp(NamedTuple):
    """`function(*settings, *values)`, where the values are those of earlier steps."""

    function: Callable[..., Any] | None  # None takes the next argument
    settings: tuple[Hashable, ...]
    operands: tuple[int, ...]


class ShardFunction:
    def __init__(self, root: Node, host_array: Callable[[Node], Array]) -> None:
        self._shape, self._host_array = root.shape, host_array
        self._steps: list[ElementwiseOp] = []
        self._arguments: list[
            tuple[Any, bool]
        ] = []  # each with whether it is sharded as the result
        self._numbered: dict[ElementwiseOp, int] = {}
        self._values: dict[tuple[Node, int], int] = {}
        self._came_from: dict[tuple[Window, int], int] = {}
        try:
            self._result = self._value(root, _OWN_POSITION)
        except RecursionError:
            raise formulas.Unreproducible("its formula is too many ops deep to compile") from None

    def run(self, sharding: NamedSharding) -> jax.Array:
        nodes = [node for node, _ in self._values]
        index = np.int64 if max(node.size for node in nodes) >= 2**31 else np.int32
        wide = index is np.int64 or any(node.dtype.itemsize >= 8 for node in nodes)
        specs = tuple(sharding.spec if split else PartitionSpec() for _, split in self._arguments)
        function = _compiled(tuple(self._steps), self._result, self._shape, index, sharding, specs)
        with jax_precision.computing_on(sharding.mesh, wide):
            return function(
                *(arrays.from_host(a, sharding) if split else a for a, split in self._arguments)
            )

    def _append(self, step: ElementwiseOp) -> int:
        if len(self._steps) == _MAX_STEPS:
            raise formulas.Unreproducible("it is written in too many separate pieces to compile")
        self._steps.append(step)
        return len(self._steps)

    def _step(self, function: Callable[..., Any], settings: tuple[Any, ...], *values: int) -> int:
        step = ElementwiseOp(function, settings, values)
        if step not in self._numbered:
            self._numbered[step] = self._append(step)
        return self._numbered[step]

    def _argument(self, array: Any, split: bool = False) -> int:
        self._arguments.append((array, split))
        return self._append(ElementwiseOp(None, (), ()))

    def _value(self, node: Node, at: int) -> int:
        if (node, at) not in self._values:
            self._values[node, at] = self._lower(node, at)
        return self._values[node, at]

    def _lower(self, node: Node, at: int) -> int:
        if node.on_host:
            array = self._host_array(node)
            if node.size == 1:
                return self._argument(array.reshape(()))
            if at == _OWN_POSITION:
                return self._argument(array.reshape(self._shape), split=True)
            return self._step(_look_up, (), self._argument(array.reshape(-1)), at)
        if isinstance(node, Draw):
            return self._draw(node, self._argument(node.key), at)
        if isinstance(node, View):
            if not node.window.is_all_of(node.source.size):
                # Reading back the window being written leads to the position already in hand.
                known = self._came_from.get((node.window, at))
                at = self._step(Window.to_storage, (node.window,), at) if known is None else known
            return self._value(node.source, at)
        if isinstance(node, Write):
            return self._writes(node, at)
        assert isinstance(node, Computed)
        return self._call(node, at)

    def _draw(self, draw: Draw, key: int, at: int) -> int:
        with np.errstate(over="ignore"):  # a bound beyond float32 is as good as none
            numbers = self._argument(np.array(draw.parameters, np.float32))
        return self._step(_sample, (draw.distribution, jax_dtype(draw.dtype)), key, numbers, at)

    def _writes(self, node: Node, at: int) -> int:
        writes = []
        while isinstance(node, Write) and not node.on_host and (node, at) not in self._values:
            writes.append(node)
            node = node.base
        value = self._value(node, at)
        for _, alike in itertools.groupby(reversed(writes), _kind_of_write):
            group = list(alike)
            drawn = [write.value for write in group if isinstance(write.value, Draw)]
            if len(drawn) > 1 and (window := stacked([write.window for write in group])):
                # A loop of like draws, such as one for each expert, compiles as one.
                inside, where = self._enter(window, at)
                keys = self._argument(np.stack([draw.key for draw in drawn], axis=1))
                key = self._step(_key_of_piece, (drawn[0].size,), keys, where)
                written = self._draw(drawn[0], key, self._step(_in_piece, (drawn[0].size,), where))
                value = self._step(jnp.where, (), inside, written, value)
                self._values[group[-1], at] = value
                continue
            for write in group:
                inside, where = self._enter(write.window, at)
                value = self._step(jnp.where, (), inside, self._value(write.value, where), value)
                self._values[write, at] = value
        return value

    def _enter(self, window: Window, at: int) -> tuple[int, int]:
        both = self._step(Window.from_storage, (window,), at)
        inside, where = self._step(_item, (0,), both), self._step(_item, (1,), both)
        self._came_from[window, where] = at
        return inside, where

    def _call(self, node: Computed, at: int) -> int:
        name, dtype = aten_ops.family(node.call.op), jax_dtype(node.dtype)
        given = {k: v for k, v in node.call.arguments.items() if k not in _NOT_OPERANDS}
        if name in lowering.POSITIONAL:
            numbers = tuple((k, v) for k, v in given.items() if isinstance(v, int | float))
            tensors = [self._value(given["self"], at)] if "self" in given else []
            return self._step(_positional, (name, node.shape, numbers, dtype), at, *tensors)
        operands = {k: v for k, v in given.items() if isinstance(v, Node | int | float | complex)}
        common = _common_dtype(name, node, list(operands.values()))
        values = [
            self._value(formulas.broadcast(operand, node.shape), at)
            if isinstance(operand, Node)
            else self._argument(np.array(operand).astype(common))
            for operand in operands.values()
        ]
        if name == "clamp":
            name = "clamp" if len(values) == 3 else f"clamp_{list(operands)[1]}"
        strings = tuple(v for v in given.values() if isinstance(v, str))
        return self._step(_elementwise, (name, strings, common, dtype), *values)


def _kind_of_write(write: Write) -> Hashable:
    value = write.value
    return (value.distribution, value.parameters) if isinstance(value, Draw) else None


def _common_dtype(name: str, node: Node, operands: list[Any]) -> Any:
    """The dtype that torch computes in."""
    if name in lowering.COMPARISONS:
        stand_ins = [
            torch.empty((1,) * len(x.shape), dtype=x.dtype) if isinstance(x, Node) else x
            for x in operands
        ]
        return jax_dtype(torch.result_type(*stand_ins))
    dtypes = [node.dtype, *(x.dtype for x in operands if isinstance(x, Node))]
    widened = (torch.float32 if d.is_floating_point and d.itemsize < 4 else d for d in dtypes)
    return jax_dtype(functools.reduce(torch.promote_types, widened))


def _item(index: int, pair: Any) -> Any:
    return pair[index]


def _look_up(table: jax.Array, position: jax.Array) -> jax.Array:
    return jnp.take(table, position, mode="clip")


def _key_of_piece(size: int, keys: Any, position: jax.Array) -> Any:
    return [_look_up(words, position // size) for words in keys]


def _in_piece(size: int, position: jax.Array) -> jax.Array:
    return position % size


def _sample(
    distribution: Distribution, dtype: DTypeLike, key: Any, numbers: jax.Array, position: jax.Array
) -> jax.Array:
    return distribution(draws.random_bits(key, position), dtype, *numbers)


def _positional(name: str, shape: Shape, numbers: Any, dtype: DTypeLike, *values: Any) -> jax.Array:
    exact = jnp.promote_types(dtype, np.float32) if jnp.issubdtype(dtype, jnp.floating) else dtype
    value = lowering.POSITIONAL[name](*values, shape=shape, dtype=exact, **dict(numbers))
    return value.astype(dtype)


def _elementwise(
    name: str, strings: Any, common: DTypeLike, dtype: DTypeLike, *values: Any
) -> jax.Array:
    operands = jnp.broadcast_arrays(*(value.astype(common) for value in values))
    return lowering.ELEMENTWISE[name](*operands, *strings).astype(dtype)


def _own_positions(shape: Shape, index: DTypeLike, sharding: NamedSharding) -> jax.Array:
    """The flat position in the whole tensor of each element of this device's shard."""
    local = sharding.shard_shape(shape)
    position = jnp.zeros(local, index)
    for dim, (stride, axes) in enumerate(itertools.zip_longest(row_major(shape), sharding.spec)):
        start = jax.lax.axis_index(axes).astype(index) * local[dim] if axes else 0
        position += (start + jax.lax.broadcasted_iota(index, local, dim)) * stride
    return position


@functools.lru_cache(maxsize=256)
def _compiled(
    steps: tuple[ElementwiseOp, ...],
    result: int,
    shape: Shape,
    index: DTypeLike,
    sharding: NamedSharding,
    specs: tuple[PartitionSpec, ...],
) -> Callable[..., jax.Array]:
    def make_shard(*arguments: Any) -> Any:
        values, remaining = [_own_positions(shape, index, sharding)], iter(arguments)
        for function, settings, operands in steps:
            given = (values[operand] for operand in operands)
            values.append(function(*settings, *given) if function else next(remaining))
        return jnp.broadcast_to(values[result], values[_OWN_POSITION].shape)

    on_each_device = jax.shard_map(
        make_shard, mesh=sharding.mesh, in_specs=specs, out_specs=sharding.spec, check_vma=False
    )
    return jax.jit(
        on_each_device, out_shardings=sharding, compiler_options=jax_precision.AS_WRITTEN
    )
