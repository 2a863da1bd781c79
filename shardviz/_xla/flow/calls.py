"""Groups the graph's nodes by the op that they come from, and names the arrays between the ops."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from shardviz._core.tensor import TensorLayout
from shardviz._core.types import is_float
from shardviz._xla.flow.dims import PASSING
from shardviz._xla.flow.graph import HloGraph, HloNode, HloValue
from shardviz._xla.flow.ops import OUR_GRAD, UserOp

_VIEWS = {
    *("cast", "transpose", "reshape", "broadcast", "squeeze", "copy", "constraint", "reshard"),
    *("all_gather", "psum", "psum_scatter", "all_to_all", "ppermute"),
}


@dataclass(eq=False)
class OpCall:
    op: UserOp
    position: int
    nodes: list[HloNode]
    inputs: list[HloValue]
    outputs: list[HloValue]
    runs: int | None = 1
    copies: int = 1
    """How often an unrolled scan has it in the program."""
    operands: dict[HloValue, int] = field(default_factory=dict)
    """Which input each value is, also in the other copies of an unrolled op."""


def op_call(graph: HloGraph, op: int, nodes: list[HloNode]) -> OpCall:
    is_plumbing = graph.is_plumbing(op)
    copies = _copies(nodes) if graph.ops[op].is_unrolled else [nodes]
    inputs = [_inputs(each, is_plumbing) for each in copies]
    first, runs = copies[0], [each[-1].context.runs for each in copies]
    made = [value for node in first for value in node.results]
    outputs = [v for v in made if v.is_returned or not {*v.users} <= {*first}]
    makers = [value.maker.op or 0 for value in inputs[0] if value.maker and is_plumbing]
    return OpCall(
        graph.ops[op],
        max([op, *makers]),
        first,
        inputs[0],
        outputs or made[-1:],
        None if None in runs else sum(filter(None, runs)),
        len(copies),
        {v: number for own in inputs for number, v in enumerate(own[: len(inputs[0])])},
    )


def _copies(nodes: list[HloNode]) -> list[list[HloNode]]:
    """The nodes of each copy of an op in an unrolled scan. All copies end in the same way."""

    def kind(node: HloNode) -> object:
        return node.opcode, [value.shape for value in node.results]

    ends = [node for node in nodes if kind(node) == kind(nodes[-1])]
    others = set(nodes) - set(ends)

    def leading_to(node: HloNode) -> list[HloNode]:
        makers = (value.maker for value in node.operands if value.maker and value.maker in others)
        return [*(each for maker in makers for each in leading_to(maker)), node]

    return [list(dict.fromkeys(leading_to(end))) for end in ends]


def _inputs(nodes: list[HloNode], is_plumbing: bool) -> list[HloValue]:
    """From the left to the right, as the op's arguments are written."""
    inputs: list[HloValue] = []
    inner, seen = set(nodes), set()

    def collect(node: HloNode) -> None:
        seen.add(node)
        earlier = list(inputs)  # one instruction may take an array twice, as in x @ x
        for value in node.operands:
            is_counter = is_plumbing and not value.shape
            if value.maker and value.maker in inner:
                if value.maker not in seen:
                    collect(value.maker)
            elif not (value.is_literal or is_counter or value in earlier):
                inputs.append(value)

    for node in reversed(nodes):
        if node not in seen:
            collect(node)
    return inputs


def name_values(graph: HloGraph, calls: dict[int, OpCall]) -> None:
    """An array is named after its expression, but a view within one keeps its operand's name."""
    for node in graph.nodes:
        call = calls.get(node.op) if node.op is not None else None
        source = next((each.name for each in node.operands if each.shape), "")
        for value in node.results:
            if call is None:
                value.name = "constant" if node.opcode == "constant" else source
            elif _keeps_name(value, call, graph):
                value.name = source
            else:
                value.name = call.op.result or (call.op.module or "").rpartition(".")[2]


def _keeps_name(value: HloValue, call: OpCall, graph: HloGraph) -> bool:
    if call.op.name == OUR_GRAD:
        return True
    if value not in call.outputs:
        return (
            value.maker in call.nodes and value.maker is not None and value.maker.opcode in PASSING
        )
    users = [graph.ops[user.op] for user in value.users if user.op is not None]
    users = [user for user in users if user.phase == call.op.phase]
    if call.op.name in _VIEWS:
        is_told = call.op.result and not call.op.result.endswith("(…)")
        inner = (u.site == call.op.site if is_told else u.source == call.op.source for u in users)
        return not call.op.result or (bool(users) and all(inner))
    # Indices are prepared by ops that their author didn't write.
    return not is_float(value.dtype) and bool(users) and all(u.site == call.op.site for u in users)


def pass_on_names(graph: HloGraph) -> None:
    """Into and out of loops and functions."""
    for node in graph.nodes:
        if graph.is_plumbing(node.op) and node.operands:
            names = (operand.name for operand in node.operands if operand.shape)
            name = next(filter(None, names), "")
            for value in node.results:
                value.name = name


def module_outputs(graph: HloGraph, calls: Sequence[OpCall]) -> Iterator[TensorLayout]:
    """The last array that a module makes in the forward pass, and that is used outside it."""
    outputs: dict[str, HloValue] = {}

    def leaves(value: HloValue, module: str) -> bool:
        users = (graph.ops[user.op] for user in value.users if user.op is not None)
        outside = (op.phase == "forward" and module not in op.modules for op in users)
        return value.is_returned or any(outside)

    for call in calls:
        for module in reversed(call.op.modules) if call.op.phase == "forward" else ():
            for value in call.outputs:
                if module and value.shape and leaves(value, module):
                    outputs.pop(module, None)
                    outputs[module] = value
    return (replace(value.layout, name=name, kind="activation") for name, value in outputs.items())
