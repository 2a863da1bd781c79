"""Works out the layouts on both sides of a collective.

The partitioned program has only each device's shapes. So the layout of an op's operand is carried
forwards through the collectives that follow it, and that of its result backwards.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shardviz._core.placement import UNKNOWN, DeviceMesh
from shardviz._core.tensor import TensorLayout
from shardviz._core.types import Shape
from shardviz._xla.flow.dims import dims_of
from shardviz._xla.flow.graph import HloNode, HloValue
from shardviz._xla.flow.tilings import Tiling
from shardviz._xla.hlo.dataflow import picks_by_device
from shardviz._xla.hlo.origin import op_of
from shardviz._xla.hlo.parser import Computation, Instruction, arrays_in, device_groups

_COLLECTIVES = ("all-gather", "all-reduce", "all-to-all", "collective-permute", "reduce-scatter")
_MOVES = (*_COLLECTIVES, "copy", "reshape", "transpose", "slice", "dynamic-slice", "pad")


class Hop(NamedTuple):
    """An instruction that only moves an array, with a device's shapes before and after."""

    instruction: Instruction
    before: Shape
    after: Shape

    @property
    def grown(self) -> list[int]:
        return [d for d, (a, b) in enumerate(zip(self.before, self.after, strict=True)) if a < b]

    @property
    def shrunk(self) -> list[int]:
        return [d for d, (a, b) in enumerate(zip(self.before, self.after, strict=True)) if a > b]


class Route(NamedTuple):
    """The way of an array through a collective, from where it is made to where it is used."""

    hops: list[Hop]
    own: int
    """Which of them is the collective."""
    maker: Instruction | None
    """The op's own instruction that makes it, if one does."""
    user: Instruction | None
    """The op's own instruction that takes it, if one does."""
    position: int
    """Which operand of that one it is."""


def route_of(computation: Computation, collective: Instruction) -> Route:
    op = op_of(collective)

    def only_moves(instruction: Instruction) -> bool:
        # These two may be the op's own work.
        if instruction.opcode == "dynamic-slice" and not picks_by_device(computation, instruction):
            return False
        if instruction.opcode == "transpose":
            return computation.operands(instruction)[0].opcode == "all-to-all"
        return instruction.opcode in _MOVES and op_of(instruction) in (op, None)

    chain = [collective]
    while only_moves(source := computation.operands(chain[0])[0]):
        chain.insert(0, source)
    while True:
        users = computation.users[chain[-1].name]
        moving = [u for u in users if only_moves(u) and u.operands[0] == chain[-1].name]
        if not moving:
            break
        chain.append(moving[0])
    computing = (u for u in users if op_of(u) == op and u.opcode != "tuple")
    user = next(computing, None)
    position = (
        user.operands.index(chain[-1].name) if user and chain[-1].name in user.operands else 0
    )
    shapes = [source.shape, *(each.shape for each in chain)]
    hops = _unwrapped(list(map(Hop, chain, shapes, shapes[1:])))
    own = next(number for number, hop in enumerate(hops) if hop.instruction is collective)
    is_made_here = op_of(source) == op and source.opcode not in ("parameter", "get-tuple-element")
    return Route(hops, own, source if is_made_here else None, user, position)


def rename_for_user(
    computation: Computation, collective: Instruction, nodes: Sequence[HloNode]
) -> None:
    """Newer XLA names a gather after its operand. This names it after the op that needs it.

    `nodes` are those of the op whose name it bears.
    """
    name = collective.op_name

    def is_link(each: Instruction) -> bool:
        return each.opcode in ("all-gather", "collective-permute") and each.op_name == name

    if not is_link(collective) or computation.operands(collective)[0].op_name != name:
        return
    links = [collective]
    while (users := computation.users[links[-1].name]) and is_link(users[0]):
        links.append(users[0])
    results = (v for node in nodes if node.instruction.op_name == name for v in node.results)
    is_result = any(value.layout.shard_shape == links[-1].shape for value in results)
    if users and not is_result and op_of(users[0]) not in (None, op_of(collective)):
        for link in links:
            link.op_name = users[0].op_name


def _unwrapped(hops: list[Hop]) -> list[Hop]:
    """XLA writes an all-to-all between a reshape, and a transpose and a reshape."""
    result: list[Hop] = []
    while hops:
        opcodes = [hop.instruction.opcode for hop in hops[:4]]
        if opcodes == ["reshape", "all-to-all", "transpose", "reshape"]:
            result.append(Hop(hops[1].instruction, hops[0].before, hops[3].after))
            hops = hops[4:]
        else:
            result.append(hops[0])
            hops = hops[1:]
    return result


def _through(tiling: Tiling, hop: Hop, backwards: bool) -> Tiling | None:
    opcode = hop.instruction.opcode
    if len(hop.before) != len(hop.after):
        return None
    if opcode in ("copy", "all-reduce") or (opcode == "reshape" and hop.before == hop.after):
        return tiling
    if opcode == "dynamic-slice" and backwards:
        whole: Tiling | None = tiling
        for dim in hop.shrunk:
            factor, rest = divmod(hop.before[dim], hop.after[dim])
            whole = whole.coarser(dim, factor) if whole and not rest else None
        return whole
    if opcode not in _COLLECTIVES:
        return None
    groups = np.array(device_groups(hop.instruction.rest, len(tiling.tiles)))
    if opcode == "collective-permute":
        return tiling.permuted(groups[:, ::-1] if backwards else groups)
    joined, cut = (hop.shrunk, hop.grown) if backwards else (hop.grown, hop.shrunk)
    if len(joined) > 1 or len(cut) > 1 or not (joined or cut):
        return None
    moved = tiling.joined(joined[0], groups) if joined else tiling
    return moved.cut(cut[0], groups) if moved and cut else moved


def _carried(tiling: Tiling | None, hops: Sequence[Hop], backwards: bool) -> Tiling | None:
    for hop in reversed(hops) if backwards else hops:
        tiling = tiling and _through(tiling, hop, backwards)
    return tiling


def _layout(value: HloValue, tiling: Tiling | None, mesh: DeviceMesh) -> TensorLayout | None:
    placement = tiling.placement(mesh) if tiling else UNKNOWN
    return replace(value.layout, placement=placement) if placement.mesh else None


def find_operand(route: Route, nodes: Sequence[HloNode]) -> tuple[Route, HloNode, int] | None:
    """The operand that the route starts from, with the part of the route that is its own."""
    if route.maker and (used := _made_then_moved(route, nodes)):
        return route, *used
    if route.maker:
        # An op may prepare an operand first, as when it broadcasts one or clamps indices.
        main = {node.opcode for node in nodes} - {"broadcast", "convert"}
        if not route.user or route.maker.opcode in main:
            return None
        hops = route.hops[: route.own]
        start = max((n + 1 for n, h in enumerate(hops) if len(h.before) != len(h.after)), default=0)
        route = route._replace(hops=route.hops[start:], own=route.own - start)
    inner, (moved,) = set(nodes), arrays_in(route.hops[route.own].instruction.result)[:1]
    fitting = [
        (node, number)
        for node in nodes
        for number, value in enumerate(node.operands)
        if value.layout.shard_shape == route.hops[0].before and value.dtype == moved.dtype
    ]

    def doubt(candidate: tuple[HloNode, int]) -> tuple[bool, ...]:
        node, number = candidate
        is_user = route.user is not None and route.user.opcode == node.opcode
        return (
            route.user is not None and not (is_user and number == route.position),
            node.instruction.op_name != route.hops[route.own].instruction.op_name,
            node.results[0].layout.shard_shape != route.hops[-1].after and not is_user,
            node.operands[number].maker in inner,
        )

    return (route, *min(fitting, key=doubt)) if fitting else None


def _made_then_moved(route: Route, nodes: Sequence[HloNode]) -> tuple[HloNode, int] | None:
    """Where one instruction of an op has made its result in full, and the next needs it moved."""
    hops = route.hops
    if hops[route.own].instruction.opcode == "all-reduce" or not route.maker:
        return None
    for node in nodes:
        for number, value in enumerate(node.operands):
            is_made = (
                value.maker in nodes and value.maker and value.maker.opcode == route.maker.opcode
            )
            is_start = value.layout.shard_shape == hops[0].before != hops[route.own].after
            if is_made and is_start and node.results[0].layout.shard_shape == hops[-1].after:
                return node, number
    return None


def sides(
    route: Route,
    start: HloValue | None,
    end: HloValue | None,
    wanted: Tiling | None,
    mesh: DeviceMesh,
) -> tuple[TensorLayout | None, TensorLayout | None]:
    """The layouts before and after. `wanted` is the layout of `start` at the route's end."""
    hops, own = route.hops, route.own
    last = (end, Tiling.of(end.placement, mesh)) if end else (start, wanted)

    def at(position: int) -> TensorLayout | None:
        if start:
            tiling = _carried(Tiling.of(start.placement, mesh), hops[:position], backwards=False)
            if found := _layout(start, tiling, mesh):
                return found
        value, tiling = last
        tiling = _carried(tiling, hops[position:], backwards=True)
        return _layout(value, tiling, mesh) if value else None

    before, after = at(own), at(own + 1)
    # What a device does by itself, such as a reshape, may count as a part of the collective.
    others = [n for n, hop in enumerate(hops) if hop.instruction.opcode in _COLLECTIVES]
    if before is None and start and own == others[0]:
        before = start.layout
    if after is None and end and own == others[-1]:
        after = end.layout
    return before, after


def is_scattered(route: Route) -> bool:
    """Whether the devices of an all-reduce's group each go on with another slice of it."""
    hop, *rest = route.hops[route.own :]
    opcodes = [each.instruction.opcode for each in (hop, *rest[:1])]
    return opcodes == ["all-reduce", "dynamic-slice"]


def wanted_by(node: HloNode, number: int, route: Route, mesh: DeviceMesh) -> Tiling | None:
    """How an op needs an operand sharded, where its result or the other operand tells."""
    shape, result = node.operands[number].layout.shape, node.results[0]
    own = route.hops[-1].after
    if len(own) != len(shape) or not (made := Tiling.of(result.placement, mesh)):
        return None
    partners: dict[int, tuple[Tiling | None, int]] = {
        dim: (made, to) for dim, to in enumerate(dims_of(node, number)) if to is not None
    }
    if node.opcode == "dot":
        other = Tiling.of(node.operands[1 - number].placement, mesh)
        summed = [node.numbers(f"{side}_contracting_dims") for side in ("lhs", "rhs")]
        partners |= {
            d: (other, to) for d, to in zip(summed[number], summed[1 - number], strict=True)
        }
    splits = tuple(-(-size // max(1, part)) for size, part in zip(shape, own, strict=True))
    tiles = np.zeros((len(mesh), len(shape)), np.int64)
    for dim in (dim for dim, parts in enumerate(splits) if parts > 1):
        partner, to = partners.get(dim, (None, 0))
        if partner is None or partner.splits[to] != splits[dim]:
            return None
        tiles[:, dim] = partner.tiles[:, to]
    return Tiling(splits, tiles)
