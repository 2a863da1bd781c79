"""The pieces that findings are made of."""

from collections.abc import Iterable, Sequence

from shardviz._analysis.folding import folded_names
from shardviz._records import remedies, words
from shardviz._records.finding import Finding, Severity
from shardviz._records.remedies import Remedy
from shardviz._records.tensor import TensorLayout

_TINY_VECTOR_BYTES = 2**16
_TINY_BYTES = 2**8


def is_tiny(tensor: TensorLayout) -> bool:
    """A norm, a bias or a counter, which costs nothing wherever it lies."""
    nbytes = tensor.nbytes
    if nbytes <= _TINY_BYTES or nbytes > _TINY_VECTOR_BYTES:
        return nbytes <= _TINY_BYTES
    return sum(size > 1 for size in tensor.shape) <= 1


def severity_of(tensors: Iterable[TensorLayout]) -> Severity:
    return "note" if all(map(is_tiny, tensors)) else "warning"


def total(tensors: Iterable[TensorLayout]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def subject(tensors: Sequence[object], one: str, many: str, noun: str = "tensor") -> str:
    """Such as "1 tensor sits" or "60 tensors sit"."""
    return f"{words.count(len(tensors), noun)} {one if len(tensors) == 1 else many}"


def finding(
    code: str,
    severity: Severity,
    tensors: Sequence[TensorLayout],
    nbytes: int,
    headline: str,
    detail: str,
    remedy: Remedy,
) -> Finding:
    """A finding whose message ends with its tensors, folded, the largest group first."""
    groups = sorted(folded_names(tensors), key=lambda group: -total(group.items))
    listed = f" See {words.some([group.label for group in groups], 2)}." if groups else ""
    names = tuple(t.name for t in sorted(tensors, key=lambda tensor: -tensor.nbytes))
    return Finding.of(code, severity, names, nbytes, headline, detail + listed, remedy)


def use_strategy(**uses: str | None) -> remedies.UseStrategy:
    return remedies.UseStrategy(tuple((use, axis) for use, axis in uses.items() if axis))
