"""The pieces that findings are made of."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from shardviz._core import words
from shardviz._core.finding import Finding, Severity
from shardviz._core.remedies import Remedy
from shardviz._core.tensor import TensorLayout
from shardviz._inspect.folding import folded_names


def severity_of(tensors: Iterable[TensorLayout]) -> Severity:
    return "note" if all(tensor.is_tiny for tensor in tensors) else "warning"


def total(tensors: Iterable[TensorLayout]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def subject(tensors: Sequence[object], one: str, many: str, noun: str = "tensor") -> str:
    """The start of a headline, such as "1 tensor sits" or "60 tensors sit"."""
    return f"{words.count(len(tensors), noun)} {one if len(tensors) == 1 else many}"


def finding(
    code: str,
    severity: Severity,
    tensors: Sequence[TensorLayout],
    nbytes: int,
    headline: str,
    detail: str,
    remedy: Remedy | None,
) -> Finding:
    """A finding whose message ends with its tensors, folded, the largest group first."""
    groups = sorted(folded_names(tensors), key=lambda group: -total(group.items))
    listed = f" See {words.some([group.label for group in groups], 2)}." if groups else ""
    names = tuple(t.name for t in sorted(tensors, key=lambda tensor: -tensor.nbytes))
    return Finding.of(code, severity, names, nbytes, headline, detail + listed, remedy)


class _Site(NamedTuple):
    name: str


def about_sites(
    code: str,
    severity: Severity,
    costs: Sequence[tuple[str, int]],
    headline: str,
    detail: str,
    remedy: Remedy | None,
) -> Finding:
    """A finding about a program. `costs` are modules or source lines, each with its bytes."""
    names = tuple(dict.fromkeys(site for site, _ in sorted(costs, key=lambda cost: -cost[1])))
    sites = words.some([group.label for group in folded_names(list(map(_Site, names)))], 2)
    nbytes = sum(nbytes for _, nbytes in costs)
    return Finding.of(code, severity, names, nbytes, headline, f"{detail} See {sites}.", remedy)
