"""Groups the graph's nodes by the op that they come from, and names the arrays between the ops."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from shardviz._core.tensor import TensorLayout
from shardviz._core.types import is_float
from shardviz._xla.flow.dims import PASSING
from shardviz._xla.flow.graph import HloGraph, HloNode, HloValue
from shardviz._xla.flow.ops import UserOp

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


def op_call(graph: HloGraph, op: int, nodes: list[HloNode]) -> OpCall:
    inner, is_plumbing = set(nodes), graph.is_plumbing(op)

    def is_input(value: HloValue) -> bool:
        is_counter = is_plumbing and not value.shape
        return value.maker not in inner and not (value.is_literal or is_counter)

    made = [value for node in nodes for value in node.results]
    outputs = [v for v in made if v.is_returned or any(user not in inner for user in v.users)]
    inputs: list[HloValue] = []
    seen: set[HloNode] = set()

    def collect(node: HloNode) -> None:
        """From the left to the right, as the op's arguments are written."""
        seen.add(node)
        earlier = list(inputs)  # one instruction may take an array twice, as in x @ x
        for value in node.operands:
            if value.maker in inner and value.maker and value.maker not in seen:
                collect(value.maker)
            elif is_input(value) and value not in earlier:
                inputs.append(value)

    for node in reversed(nodes):
        if node not in seen:
            collect(node)
    makers = [value.maker.op or 0 for value in inputs if value.maker and is_plumbing]
    return OpCall(graph.ops[op], max([op, *makers]), nodes, inputs, outputs or made[-1:])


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
    if value not in call.outputs:
        return value.maker is not None and value.maker.opcode in PASSING
    users = [graph.ops[user.op] for user in value.users if user.op is not None]
    users = [user for user in users if user.phase == call.op.phase]
    if call.op.name in _VIEWS:
        is_inner = bool(users) and all(user.source == call.op.source for user in users)
        return is_inner or not call.op.result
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
