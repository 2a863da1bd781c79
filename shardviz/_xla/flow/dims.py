"""Which dimension of an op's result each dimension of an operand becomes."""

import math

from shardviz._core.types import Shape
from shardviz._xla.flow.graph import HloNode

Dims = list[int | None]
"""For each dimension of an operand, the result's, or None if the op works along it."""

MATMULS = ("dot", "ragged-dot", "convolution")
PASSING = ("copy", "convert", "reshape", "transpose", "broadcast")
OPAQUE = ("custom-call", "fft", "cholesky", "triangular-solve", "topk", "rng-bit-generator")
"""The ops that the compiler may fail to partition even along a batch dimension."""
_SHARD_MAP_EDGES = ("SPMDFullToShardShape", "SPMDShardToFullShape")


def is_edge_of_shard_map(node: HloNode) -> bool:
    return node.opcode == "custom-call" and node.instruction.target in _SHARD_MAP_EDGES


def dims_of(node: HloNode, number: int) -> Dims:
    shape, result = node.operands[number].shape, node.results[0].shape
    rank = len(shape)

    def without(lost: list[int]) -> Dims:
        """The same dimensions, but for these and any that change their size."""
        is_kept = (size == other for size, other in zip(shape, result, strict=False))
        kept: Dims = [dim if ok and dim not in lost else None for dim, ok in enumerate(is_kept)]
        return kept + [None] * (rank - len(kept))

    def in_order(own: list[int], theirs: list[int]) -> Dims:
        pairs = dict(zip(own, theirs, strict=False))
        return [pairs.get(dim) for dim in range(rank)]

    match node.opcode:
        case "dot":
            batch, free = _dot_dims(node, number)
            start = len(batch) + (len(_dot_dims(node, 0)[1]) if number else 0)
            return in_order(batch + free, [*range(len(batch)), *range(start, len(result))])
        case "convolution":
            labels = node.instruction.find(r"dim_labels=([\w>\-]+)").replace("->", "_").split("_")
            own, theirs = ("o", "f") if number else ("b", "b")
            return in_order([labels[number].index(own)], [labels[2].index(theirs)])
        case "broadcast":
            return [*node.numbers("dimensions")]
        case "transpose":
            return in_order(node.numbers("dimensions"), [*range(rank)])
        case "reshape":
            return _reshaped(shape, result)
        case "reduce":
            kept = [dim for dim in range(rank) if dim not in node.numbers("dimensions")]
            return in_order(kept, [*range(len(result))])
        case "gather":
            return _gathered(node, number)
        case "scatter" if number:
            return _scattered(node, number)
        case "sort" | "reverse":
            return without(node.numbers("dimensions"))
        case "reduce-window":
            sizes = node.instruction.find(r"size=([\dx]+)").split("x")
            return without([dim for dim, size in enumerate(sizes) if size != "1"])
        case "fft":
            return without([*range(rank - len(node.numbers("fft_length")), rank)])
        case "cholesky" | "triangular-solve":
            return without([rank - 2, rank - 1])
        case "custom-call" if is_edge_of_shard_map(node):
            return [*range(rank)]
        case "all-gather" | "reduce-scatter":
            return [*range(rank)]
        case "custom-call" | "rng-bit-generator" | "ragged-dot":
            return [None] * rank
    return without([])


def _dot_dims(node: HloNode, number: int) -> tuple[list[int], list[int]]:
    """An operand's batch dimensions, and those that are its alone."""
    side = "rhs" if number else "lhs"
    batch, summed = (node.numbers(f"{side}_{kind}_dims") for kind in ("batch", "contracting"))
    rank = len(node.operands[number].shape)
    return batch, [dim for dim in range(rank) if dim not in batch + summed]


def _reshaped(shape: Shape, result: Shape) -> Dims:
    """A dimension lives on in one that starts at the same stride: only its outermost part does."""
    starts = {math.prod(result[:dim]): dim for dim, size in enumerate(result) if size > 1}
    return [starts.get(math.prod(shape[:d])) if size > 1 else None for d, size in enumerate(shape)]


def _gathered(node: HloNode, number: int) -> Dims:
    table, indices = (operand.shape for operand in node.operands)
    offsets = node.numbers("offset_dims")
    vector = int(node.instruction.find(r"index_vector_dim=(\d+)"))
    batch = (dim for dim in range(len(node.results[0].shape)) if dim not in offsets)
    of_indices = [None if dim == vector else next(batch) for dim in range(len(indices))]
    if number:
        return of_indices
    own, theirs = (node.numbers(f"{side}_batching_dims") for side in ("operand", "start_indices"))
    dims = {dim: of_indices[other] for dim, other in zip(own, theirs, strict=True)}
    dropped, sizes = own + node.numbers("collapsed_slice_dims"), node.numbers("slice_sizes")
    sliced = (dim for dim in range(len(table)) if dim not in dropped)
    dims |= {dim: to for dim, to in zip(sliced, offsets, strict=True) if sizes[dim] == table[dim]}
    return [dims.get(dim) for dim in range(len(table))]


def _scattered(node: HloNode, number: int) -> Dims:
    """For the indices or the updates. Only a window that spans its dimension follows it."""
    shape, result = node.operands[number].shape, node.results[0].shape
    own, theirs = (node.numbers(f"{side}_batching_dims") for side in ("input", "scatter_indices"))
    dims = dict(zip(theirs, own, strict=True))
    if number > len(node.results):
        windows = node.numbers("update_window_dims")
        others = [dim for dim in range(len(shape)) if dim not in windows]
        dims = {others[dim]: to for dim, to in dims.items()}
        dropped = own + node.numbers("inserted_window_dims")
        spanned = zip(windows, (d for d in range(len(result)) if d not in dropped), strict=True)
        dims |= {dim: to for dim, to in spanned if shape[dim] == result[to]}
    return [dims.get(dim) for dim in range(len(shape))]
