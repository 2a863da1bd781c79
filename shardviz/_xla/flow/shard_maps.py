"""Gives the arrays inside a shard_map the layouts that its specs and its ops imply.

The compiler knows only each device's own part there.
"""

from dataclasses import replace
from typing import NamedTuple

from shardviz._core.placement import LOCAL, DeviceMesh, Spec
from shardviz._xla.flow.dims import dims_of, is_edge_of_shard_map
from shardviz._xla.flow.graph import HloGraph, HloNode, HloValue
from shardviz._xla.hlo.parser import axes_of, device_groups

Axes = frozenset[str]

_KEEP_SUMS = {
    *("copy", "convert", "reshape", "transpose", "broadcast", "negate", "slice", "pad"),
    *("add", "subtract", "merge", "reverse", "dynamic-slice", "collective-permute"),
}
_MOST_ROUNDS = 4


class _Part(NamedTuple):
    """How the devices' values belong together."""

    spec: Spec
    summed: Axes = frozenset()
    """Along these axes they are the terms of a sum."""
    unrelated: Axes = frozenset()
    """Along these they differ, but are neither shards nor terms of one array."""

    @property
    def axes(self) -> Axes:
        return self.summed | self.unrelated | {*sum(self.spec, ())}


def place_parts(graph: HloGraph) -> None:
    inside = [n for n in graph.nodes if n.results and _is_inside(n, graph)]
    parts: dict[HloValue, _Part] = {}
    for _ in range(_MOST_ROUNDS):  # until what a loop carries round has settled
        before = dict(parts)
        for node in inside:
            part = _result(node, parts, graph)
            for result in node.results:
                is_alike = len(result.shape) == len(part.spec)
                unrelated = _Part(((),) * len(result.shape), unrelated=part.axes)
                parts[result] = part if is_alike else unrelated
        if parts == before:
            break
    for value, part in parts.items():
        _place(value, part, graph.mesh)


def _is_inside(node: HloNode, graph: HloGraph) -> bool:
    if is_edge_of_shard_map(node):
        is_entry = node.instruction.target == "SPMDFullToShardShape"
        return is_entry or "manual" in node.instruction.sharding
    in_scope = node.op is not None and any(s.kind == "shard_map" for s in graph.ops[node.op].scopes)
    return in_scope or "manual" in node.instruction.sharding


def _place(value: HloValue, part: _Part, mesh: DeviceMesh) -> None:
    value.varies = part.axes
    if part.unrelated or value.placement.mesh != mesh:
        value.placement = LOCAL
        return
    value.whole_shape = tuple(
        size * mesh.parts(axes) for size, axes in zip(value.shape, part.spec, strict=True)
    )
    spec = tuple(own + auto for own, auto in zip(part.spec, value.placement.spec, strict=True))
    summed = tuple(axis for axis in mesh.sizes if axis in part.summed)
    value.placement = replace(value.placement, spec=spec, unreduced=summed)


def _result(node: HloNode, parts: dict[HloValue, _Part], graph: HloGraph) -> _Part:
    mesh, empty = graph.mesh, ((),) * len(node.results[0].shape)
    operands = [parts.get(each, _Part(((),) * len(each.shape))) for each in node.operands]
    if node.opcode == "partition-id":
        named = graph.ops[node.op].axes if node.op is not None else ()
        return _Part(empty, unrelated=frozenset(named or mesh.sizes))
    if is_edge_of_shard_map(node):
        inner = _from_another_shard_map(node)
        return parts[inner] if inner and inner in parts else _at_the_edge(node, operands[0], mesh)
    if node.op is not None and graph.ops[node.op].name == "all_to_all":
        return _after_all_to_all(node, parts, graph.ops[node.op].axes)
    if "channel_id=" in node.instruction.rest and node.opcode != "collective-permute":
        axes = axes_of(device_groups(node.instruction.rest, len(mesh)), mesh)
        return _after_collective(node, operands[0], axes)
    return _after_op(node, operands)


def _from_another_shard_map(entry: HloNode) -> HloValue | None:
    """JAX hands a forward pass's parts to the backward pass as if every axis sharded them."""
    exit_node = entry.operands[0].maker
    if exit_node and is_edge_of_shard_map(exit_node) and len(exit_node.operands) == 1:
        inner = exit_node.operands[0]
        return inner if inner.shape == entry.results[0].shape else None
    return None


def _at_the_edge(node: HloNode, outer: _Part, mesh: DeviceMesh) -> _Part:
    """The axes that shard the operand, and that the compiler doesn't keep for itself."""
    whole, own = node.operands[0].placement, node.results[0].placement
    if node.instruction.target != "SPMDFullToShardShape" or not whole.mesh == own.mesh == mesh:
        return _Part(((),) * len(outer.spec), unrelated=frozenset(mesh.sizes))
    taken = (tuple(a for a in axes if a not in sum(own.spec, ())) for axes in whole.spec)
    spec = tuple(first + then for first, then in zip(outer.spec, taken, strict=True))
    return outer._replace(spec=spec, summed=outer.summed | {*whole.unreduced})


def _without(part: _Part, axes: tuple[str, ...]) -> _Part:
    spec = tuple(tuple(axis for axis in own if axis not in axes) for own in part.spec)
    return _Part(spec, part.summed - {*axes}, part.unrelated - {*axes})


def _sharded(part: _Part, dim: int, axes: tuple[str, ...]) -> _Part:
    return part._replace(spec=(*part.spec[:dim], part.spec[dim] + axes, *part.spec[dim + 1 :]))


def _after_collective(node: HloNode, part: _Part, axes: tuple[str, ...]) -> _Part:
    if node.opcode in ("all-reduce", "all-gather"):
        return _without(part, axes)
    if node.opcode == "reduce-scatter":
        return _sharded(_without(part, axes), node.numbers("dimensions")[0], axes)
    return _Part(((),) * len(node.results[0].shape), unrelated=part.axes | {*axes})


def _after_all_to_all(node: HloNode, parts: dict[HloValue, _Part], axes: tuple[str, ...]) -> _Part:
    """XLA writes one between reshapes, so each of those is taken from the op's own operand."""
    value, dims = node.results[0], []
    while value.maker and value.maker.op == node.op and value.maker.operands:
        dims += value.maker.numbers("dimensions") if value.maker.opcode == "all-to-all" else []
        value = value.maker.operands[0]
    part = parts.get(value, _Part(((),) * len(value.shape)))
    return _sharded(_without(part, axes), dims[0], axes) if dims else part


def _after_op(node: HloNode, operands: list[_Part]) -> _Part:
    spec: list[tuple[str, ...]] = [()] * len(node.results[0].shape)
    lost: set[str] = set()
    unrelated = {axis for part in operands for axis in part.unrelated}
    for number, part in enumerate(operands):
        dims = dims_of(node, number) if any(part.spec) else []
        for axes, dim in zip(part.spec, dims, strict=False):
            if dim is None:
                lost.update(axes)
            elif axes and spec[dim] not in ((), axes):
                unrelated.update(axes + spec[dim])
            else:
                spec[dim] = axes or spec[dim]
    used = sum(spec, ())
    unrelated.update(axis for axis in used if used.count(axis) > 1 or axis in lost)
    is_sum = node.opcode == "dot" or node.instruction.op_name.endswith("/reduce_sum")
    terms = [part.summed for part in operands if part.summed]
    scales = node.opcode in ("multiply", "dot") or (node.opcode == "divide" and operands[0].summed)
    is_linear = node.opcode in _KEEP_SUMS or ((is_sum or scales) and len(terms) == 1)
    summed = {axis for axes in terms for axis in axes}
    if not is_linear:
        unrelated, summed = unrelated | summed, set()
    (summed if is_sum else unrelated).update(lost)
    unrelated.update(summed.intersection(used))
    return _without(_Part(tuple(spec), frozenset(summed)), tuple(unrelated))._replace(
        unrelated=frozenset(unrelated)
    )
