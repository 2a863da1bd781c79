"""Finds the argument that is the batch, and follows its examples through the program."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from shardviz._xla.flow.dims import MATMULS, dims_of
from shardviz._xla.flow.graph import HloGraph, HloValue


def find_batch(
    graph: HloGraph, is_weight: Sequence[bool]
) -> tuple[HloValue | None, dict[HloValue, int]]:
    """The batch, if it is sharded, and the dimension of each array that runs over it.

    Among plain arrays, it is the one whose first dimension passes through the most matmuls: a
    weight's is summed over after the first.
    """
    pairs = zip(reversed(graph.arguments), reversed(is_weight), strict=False)
    starts = [value for value, is_own in pairs if not is_own and value.shape][::-1]
    is_sharded = [start.layout.splits[0] > 1 for start in starts]
    if not any(is_sharded):
        return None, {}
    reached = _follow(graph, starts)
    passed: Counter[int] = Counter()
    for node in graph.nodes:
        is_forward = node.op is not None and graph.ops[node.op].phase == "forward"
        if node.opcode in (*MATMULS, "gather") and is_forward:
            for bits in reached.get(node.results[0], {}).values():
                passed.update(_set_bits(bits))
    best = max(passed, key=lambda number: (passed[number], is_sharded[number]), default=None)
    if best is None or not is_sharded[best] or passed[best] < (1 if any(is_weight) else 2):
        return None, {}
    batch = starts[best]

    def is_given_up(value: HloValue, dim: int) -> bool:
        """Where the user asks for another layout, as around experts, the batch isn't lost."""
        return value.asked_by is not None and value.layout.splits[dim] < batch.layout.splits[0]

    return batch, {value: min(dims) for value, dims in _follow(graph, [batch], is_given_up).items()}


def _follow(
    graph: HloGraph,
    starts: list[HloValue],
    ends: Callable[[HloValue, int], bool] = lambda *_: False,
) -> dict[HloValue, dict[int, int]]:
    """Where the first dimension of each start goes: for each dimension, a bit for each start."""
    found = {start: {0: 1 << number} for number, start in enumerate(starts)}
    has_loops = any(node.context.depth for node in graph.nodes)
    for node in graph.nodes * (2 if has_loops else 1):  # a carry may get it only on its way round
        bits: dict[int, int] = {}
        for number, operand in enumerate(node.operands):
            if operand in found and node.results:
                dims = dims_of(node, number)
                for dim, own in found[operand].items():
                    if (to := dims[dim]) is not None and not ends(node.results[0], to):
                        bits[to] = bits.get(to, 0) | own
        if bits:
            rank = len(node.results[0].shape)
            found |= {result: bits for result in node.results if len(result.shape) == rank}
    return found


def _set_bits(bits: int) -> Iterator[int]:
    while bits:
        yield (bits & -bits).bit_length() - 1
        bits &= bits - 1
