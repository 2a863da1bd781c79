"""Works out a formula: on the devices where it can, and with CPU torch where it is small."""

import functools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import torch
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from shardviz._core import words
from shardviz._sharding import arrays
from shardviz._sharding.arrays import Array
from shardviz._sharding.torch_conversion import array_of, jax_dtype, to_host
from shardviz._torch.compat import aten_ops, jax_precision
from shardviz._torch.init import formulas
from shardviz._torch.init.elementwise import ShardFunction
from shardviz._torch.init.formulas import (
    Call,
    Computed,
    Constant,
    Draw,
    Node,
    Unreproducible,
    View,
    Write,
)
from shardviz._torch.init.lowering import REDUCTIONS

_DEEP = 24  # a small tensor with a longer formula isn't worth compiling
# orthogonal_ needs its whole matrix, and the host has more room for it than a device.
_ALLOWED_WHOLE = "linalg_qr"


class Evaluator:
    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._reduce_once = functools.cache(self._reduce)

    def in_shards(self, name: str, node: Node, sharding: NamedSharding) -> jax.Array:
        if not node.size:
            return arrays.from_host(np.zeros(node.shape, jax_dtype(node.dtype)), sharding)
        if node.on_host or (node.size <= formulas.HOST_LIMIT and node.depth > _DEEP):
            array = self._host_array(node)
            _check_narrowing(name, array)
            return arrays.from_host(array, sharding)
        made = self._on_devices(node, sharding)
        stored = jax.dtypes.canonicalize_dtype(made.dtype)
        if stored == made.dtype:
            return made
        with jax_precision.computing_on(sharding.mesh, wide=True):
            extremes, made = np.array([made.min(), made.max()]), made.astype(stored)
        _check_narrowing(name, extremes)
        return jax.device_put(made, sharding)

    def on_host(self, node: Node, op: object) -> torch.Tensor:
        """A copy of the values, which `op` needs."""
        if _is_too_large(node):
            raise _too_large(op, node)
        return self._compute(node).clone()

    def _on_devices(self, node: Node, sharding: NamedSharding) -> jax.Array:
        # Waiting keeps the arguments of one tensor at a time in memory.
        return ShardFunction(node, self._host_array).run(sharding).block_until_ready()

    def _host_array(self, node: Node) -> Array:
        return array_of(self._compute(node))

    def _compute(self, root: Node) -> torch.Tensor:
        order = _in_order(root)
        uses = Counter(source for node in order for source in _host_inputs(node))
        values: dict[Node, torch.Tensor] = {}
        results: dict[int, list[torch.Tensor]] = {}
        for node in order:
            values[node] = self._step(node, values, results)
            for source in _host_inputs(node):
                uses[source] -= 1
                if not uses[source]:
                    del values[source]
        return values[root]

    def _step(
        self, node: Node, values: dict[Node, torch.Tensor], results: dict[int, list[torch.Tensor]]
    ) -> torch.Tensor:
        if _needs_devices(node):
            return self._fetch(node)
        if isinstance(node, Constant):
            return node.tensor
        if isinstance(node, View):
            return _flat(values[node.source]).as_strided(*node.window)
        if isinstance(node, Write):
            changed = _flat(values[node.base])
            changed.as_strided(*node.window).copy_(values[node.value])
            return changed.view(node.shape)
        assert isinstance(node, Computed)
        made = results.get(id(node.call)) or run(node.call, values)
        if len(made) > 1:
            results[id(node.call)] = made
        return made[node.index]

    def _fetch(self, node: Node) -> torch.Tensor:
        if not node.size:
            return torch.empty(node.shape, dtype=node.dtype)
        if isinstance(node, Computed) and not node.is_elementwise:
            array = self._reduce_once(node)
        else:
            devices = self._mesh.local_devices[: None if node.size > formulas.HOST_LIMIT else 1]
            array = self._on_devices(node, _spread(node, devices))
        return to_host(array).view(node.shape)

    def _reduce(self, node: Computed) -> jax.Array:
        given, devices = node.call.arguments, list(self._mesh.devices.flat)
        options = {
            key: tuple(value) if isinstance(value, list) else value
            for key, value in given.items()
            if not isinstance(value, Node)
        }
        dtype = jax_dtype(node.dtype)

        def reduce(*operands: Any) -> Any:
            if node.dtype != torch.bool:
                precise = torch.float32 if node.dtype.is_floating_point else node.dtype
                operands = tuple(
                    x.astype(jax.numpy.promote_types(x.dtype, jax_dtype(precise))) for x in operands
                )
            return REDUCTIONS[aten_ops.family(node.call.op)](*operands, **options).astype(dtype)

        largest = _spread(max(node.inputs, key=lambda source: source.size), devices)
        everywhere = NamedSharding(largest.mesh, PartitionSpec())
        operands = [
            self._on_devices(source, _spread(source, devices))
            if _is_too_large(source)
            else self._host_array(source)
            for source in node.inputs
        ]
        with jax_precision.computing_on(largest.mesh, wide=True):
            return jax.jit(reduce, out_shardings=everywhere)(*operands).addressable_data(0)


def run(call: Call, values: Any) -> list[Any]:
    """Does a call with CPU torch, given the values of its inputs."""
    arguments = aten_ops.map_items(Node, values.__getitem__, call.arguments)
    for name in call.changed:
        arguments[name] = arguments[name].clone(memory_format=torch.contiguous_format)
    with torch.random.fork_rng(devices=[], enabled=call.seed is not None), torch.no_grad():
        if call.seed is not None:
            torch.default_generator.manual_seed(call.seed)
        returned = aten_ops.invoke(call.op, arguments)
    changed = [arguments[name] for name in call.changed]
    return changed + aten_ops.tensors_in(returned, but=changed)


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format).view(-1)


def _is_too_large(node: Node) -> bool:
    return node.size > formulas.HOST_LIMIT and not node.on_host


def _too_large(op: object, node: Node) -> Unreproducible:
    return Unreproducible(
        f"{op} needs a whole {words.shape(node.shape)} tensor in one place, and the limit for "
        f"that is {formulas.HOST_LIMIT:,} elements",
        op,
    )


def _needs_devices(node: Node) -> bool:
    large = [source for source in node.inputs if _is_too_large(source)]
    if not isinstance(node, Computed) or node.is_elementwise:
        return isinstance(node, Draw) or _is_too_large(node) or (bool(large) and not node.on_host)
    op = node.call.op
    if aten_ops.family(op) == _ALLOWED_WHOLE:
        return False
    if not large and node.size <= max(
        [formulas.HOST_LIMIT, *(source.size for source in node.inputs)]
    ):
        return False
    if aten_ops.family(op) in REDUCTIONS and aten_ops.is_plain(op):
        others = [node, *(source for source in node.inputs if [source] != large)]
        if len(large) == 1 and all(other.size <= formulas.HOST_LIMIT for other in others):
            return True
    raise _too_large(op, (large or [node])[0])


def _host_inputs(node: Node) -> Sequence[Node]:
    return () if _needs_devices(node) else node.inputs


def _in_order(root: Node) -> list[Node]:
    """Each node after its inputs. The stack is explicit, so that depth is no limit."""
    order: dict[Node, None] = {}
    stack = [root]
    while stack:
        waiting = [source for source in _host_inputs(stack[-1]) if source not in order]
        if waiting:
            stack += waiting
        else:
            order[stack.pop()] = None
    return list(order)


def _spread(node: Node, devices: Sequence[Any]) -> NamedSharding:
    """Shards the dimension that can be shared among most of the devices."""
    shares = [math.gcd(size, len(devices)) for size in node.shape]
    parts = max(shares, default=1)
    mesh = Mesh(np.array(devices).reshape(parts, -1), ("parts", "copies"))
    spec = [None] * shares.index(parts) + ["parts"] if shares else []
    return NamedSharding(mesh, PartitionSpec(*spec))


def _check_narrowing(name: str, array: Array) -> None:
    if problem := arrays.narrowing_problem(name, array):
        raise Unreproducible(problem)
