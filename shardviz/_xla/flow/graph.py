"""The program before it is partitioned, as a graph of arrays with no tuples and no calls."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardviz._core.placement import DeviceMesh, Placement
from shardviz._core.tensor import TensorLayout
from shardviz._core.types import ITEMSIZES, Shape
from shardviz._xla.flow.ops import UserOp
from shardviz._xla.flow.tilings import read_placement
from shardviz._xla.hlo.origin import op_of
from shardviz._xla.hlo.parser import Computation, HloModule, Instruction, arrays_in, elements_of

HOLDERS = ("jit", "scan", "while", "cond", "shard_map", "checkpoint", "remat2")
"""The ops that only hold others. What bears their mark passes arrays in and out."""
_PROBES = ("inspect_sharding", "shardviz_inspect_sharding")


@dataclass(eq=False)
class HloValue:
    dtype: str
    shape: Shape
    """Inside a shard_map, that of a device's own part."""
    placement: Placement
    maker: HloNode | None = None
    name: str = ""
    users: list[HloNode] = field(default_factory=list)
    is_returned: bool = False
    depth: int = 0
    """The depth of the innermost loop whose passes it changes with."""
    asked_by: int | None = None
    """The constraint, jit or shard_map that says how it is to be sharded."""
    asked_for: HloValue | None = None
    """The later array of which that is asked, if it isn't this one."""
    whole_shape: Shape | None = None
    """Inside a shard_map, that of the array of which it is a part."""
    varies: frozenset[str] = frozenset()
    """Inside a shard_map, the axes along which the devices' values may differ."""

    @property
    def is_literal(self) -> bool:
        """Whether it is one number of the program's text, perhaps spread over a shape."""
        maker = self.maker
        if maker and maker.opcode == "broadcast" and op_of(maker.instruction) is None:
            return maker.operands[0].is_literal
        return maker is not None and maker.opcode == "constant" and not self.shape

    @property
    def layout(self) -> TensorLayout:
        shape = self.shape if self.whole_shape is None else self.whole_shape
        itemsize = ITEMSIZES.get(self.dtype, 1)
        return TensorLayout(self.name, shape, self.dtype, itemsize, self.placement)


class Context(NamedTuple):
    """Where a computation is called from."""

    holder: int | None = None
    runs: int | None = 1
    depth: int = 0


@dataclass(eq=False)
class HloNode:
    opcode: str
    """XLA's own, or "merge" for an array that is one of several: a carry, or a cond's result."""
    instruction: Instruction
    op: int | None
    context: Context
    operands: list[HloValue]
    results: list[HloValue] = field(default_factory=list)

    def numbers(self, attribute: str) -> list[int]:
        return self.instruction.numbers(attribute)


Values = Any
"""A HloValue, or a list of Values for a tuple."""


def flattened(values: Values) -> Iterator[HloValue]:
    if isinstance(values, HloValue):
        yield values
    else:
        for each in values:
            yield from flattened(each)


class HloGraph:
    def __init__(
        self,
        program: HloModule,
        mesh: DeviceMesh,
        ops: Sequence[UserOp],
        names: Sequence[str],
        makers: Sequence[int | None],
    ) -> None:
        self.mesh, self.ops = mesh, ops
        self.nodes: list[HloNode] = []
        """Each comes after its operands' makers, but for what a loop carries round."""
        self._program = program
        parameters = (i for i in program.entry.instructions.values() if i.opcode == "parameter")
        given = [self._new(i.result, i.sharding) for i in sorted(parameters, key=_number)]
        self.arguments = list(flattened(given))
        for value, name in zip(reversed(self.arguments), reversed(names), strict=False):
            value.name = name
        results = list(flattened(self._walk(program.entry, given, Context())))
        for result, op in zip(reversed(results), reversed(makers), strict=False):
            result.is_returned = True
            # An op that is folded into a constant, such as the gradient of 2 * x, loses its mark.
            if result.maker and result.maker.op is None and result.is_literal:
                result.maker.op = op

    def is_plumbing(self, op: int | None) -> bool:
        return op is None or self.ops[op].name in HOLDERS

    def _new(self, shapes: str, sharding: str) -> Values:
        if shapes.startswith("("):
            return [self._new(*pair) for pair in _elements(shapes, sharding)]
        for dtype, shape, _ in arrays_in(shapes):
            return HloValue(dtype, shape, read_placement(sharding, len(shape), self.mesh))
        return []  # a token

    def _walk(self, computation: Computation, given: list[Values], context: Context) -> Values:
        known: dict[str, Values] = {}

        def named(name: str) -> Values:
            whole, *indices = name.split("#")
            values = known[whole]
            for index in indices:
                values = values[int(index)]
            return values

        for instruction in computation.instructions.values():
            if instruction.opcode == "parameter":
                known[instruction.name] = given[_number(instruction)]
            else:
                operands = list(map(named, instruction.operands))
                known[instruction.name] = self._run(computation, instruction, operands, context)
        return known[computation.root]

    def _run(
        self, caller: Computation, instruction: Instruction, operands: list[Values], at: Context
    ) -> Values:
        op = op_of(instruction)
        op = at.holder if op is None else op
        callees = self._program.callees(caller, instruction)
        match instruction.opcode:
            case "tuple":
                return self._placed(operands, instruction, op, at)
            case "get-tuple-element":
                element = operands[0][int(instruction.find(r"index=(\d+)"))]
                return self._placed(element, instruction, op, at)
            case "opt-barrier":
                return operands[0]
            case "copy" if self.is_plumbing(op):
                placed = self._placed(operands[0], instruction, op, at)
                if op_of(instruction) is not None and isinstance(placed, HloValue):
                    placed.asked_by = op
                return placed
            case "call":
                return self._walk(callees[0][0], operands, at._replace(holder=op))
            case "while":
                return self._loop(instruction, callees, operands[0], at._replace(holder=op))
            case "conditional":
                pairs = zip(callees, operands[1:], strict=True)
                inner = at._replace(holder=op)
                ends = [self._walk(branch, [given], inner) for (branch, _), given in pairs]
                results = self._new(instruction.result, instruction.sharding)
                for result, *each in zip(*map(flattened, (results, *ends)), strict=True):
                    self._add(HloNode("merge", instruction, op, at, each), result)
                return results
        results = self._new(instruction.result, instruction.sharding)
        if op is None or self.ops[op].name not in _PROBES:
            node = HloNode(instruction.opcode, instruction, op, at, list(flattened(operands)))
            self._add(node, results)
        return results

    def _add(self, node: HloNode, results: Values) -> None:
        self.nodes.append(node)
        node.results = list(flattened(results))
        for operand in node.operands:
            operand.users.append(node)
        for result in node.results:
            result.maker = node
            result.depth = max((operand.depth for operand in node.operands), default=0)

    def _placed(
        self, values: Values, instruction: Instruction, op: int | None, at: Context
    ) -> Values:
        """The same values, or copies of those that the instruction shards in another way."""

        def placed(values: Values, shapes: str, sharding: str) -> Values:
            if isinstance(values, list):
                pairs = zip(values, _elements(shapes, sharding), strict=False)
                return [placed(each, *pair) for each, pair in pairs]
            wanted = read_placement(sharding, len(values.shape), self.mesh)
            if wanted == values.placement:
                return values
            copy = HloValue(values.dtype, values.shape, wanted)
            self._add(HloNode("copy", instruction, op, at, [values]), copy)
            return copy

        return placed(values, instruction.result, instruction.sharding)

    def _loop(
        self,
        loop: Instruction,
        callees: list[tuple[Computation, int | None]],
        given: Values,
        at: Context,
    ) -> Values:
        name = loop.find(r"body=%([\w.\-]+)")
        (body, passes), (condition, _) = sorted(callees, key=lambda pair: pair[0].name != name)
        runs = None if passes is None or at.runs is None else passes * at.runs
        inner = Context(at.holder, runs, at.depth + 1)
        is_tuple = isinstance(given, list)
        placed = self._placed(given, loop, at.holder, at)
        state = placed if is_tuple else [placed]
        carries: dict[int, HloNode] = {}
        for slot, start in enumerate(state):
            if isinstance(start, HloValue) and not body.keeps(slot):
                state[slot] = HloValue(start.dtype, start.shape, start.placement)
                carries[slot] = HloNode("merge", loop, at.holder, inner, [start])
                self._add(carries[slot], state[slot])
                state[slot].depth = inner.depth
        arguments = [state] if is_tuple else state
        self._walk(condition, arguments, inner)
        ends = self._walk(body, arguments, inner)
        results = list(state)
        depth = max((value.depth for value in flattened(given)), default=0)
        for slot, carry in carries.items():
            end = ends[slot] if is_tuple else ends
            carry.operands.append(end)
            end.users.append(carry)
            results[slot] = HloValue(end.dtype, end.shape, state[slot].placement)
            self._add(HloNode("merge", loop, at.holder, at, [end]), results[slot])
            results[slot].depth = depth
        return results if is_tuple else results[0]


def _number(parameter: Instruction) -> int:
    return int(parameter.find(r"^(\d+)"))


def _elements(shapes: str, sharding: str) -> Iterator[tuple[str, str]]:
    """A tuple's sharding is one for all its arrays, or a flat list with one for each."""
    shapes, sharding = (re.sub(r"/\*.*?\*/", "", text) for text in (shapes, sharding))
    shardings = [each.strip() for each in elements_of(sharding)] if sharding[:2] == "{{" else []
    for element in filter(None, map(str.strip, elements_of(shapes))):
        count = max(1, element.count("["))
        own, shardings = shardings[:count], shardings[count:]
        if element.startswith("(") and own:
            yield element, f"{{{','.join(own)}}}"
        else:
            yield element, own[0] if own else sharding
