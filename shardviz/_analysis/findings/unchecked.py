"""Findings about tensors that the other checks can't judge, so that no tick covers them."""

from collections.abc import Iterator

from shardviz._analysis.findings.wording import finding, subject, total
from shardviz._records import remedies, words
from shardviz._records.finding import Finding
from shardviz._records.snapshot import Snapshot


def unknown(snapshot: Snapshot) -> Iterator[Finding]:
    if tensors := snapshot.where(lambda placement: placement.memory in ("unknown", "local")):
        reasons = list(dict.fromkeys(tensor.note for tensor in tensors if tensor.note))
        yield finding(
            "unknown",
            "warning" if reasons else "note",
            tensors,
            total(tensors),
            f"The layout of {words.count(len(tensors), 'tensor')} is unknown.",
            f"It is {words.some(reasons)}."
            if reasons
            else "Inside a JAX transform, only sv.show under jit can tell where a value lies.",
            None,
        )


def unreached(snapshot: Snapshot) -> Iterator[Finding]:
    for kind, headline, detail, remedy in (
        (
            "old output",
            "kept only by the notebook's Out",
            "It holds the last value of every cell that has run.",
            remedies.ClearOutputs(),
        ),
        (
            "unreached",
            "reached by no variable",
            "The holder may be a closure, a compiled function, the last error's traceback, or a "
            "container too large or too deep to search.",
            None,
        ),
    ):
        tensors = [tensor for tensor in snapshot.tensors if tensor.kind == kind]
        if not all(tensor.is_tiny for tensor in tensors):
            held = sum(tensor.nbytes * tensor.copies for tensor in tensors)
            yield Finding.of(
                "unreached",
                "note",
                tuple(tensor.name for tensor in sorted(tensors, key=lambda t: -t.nbytes)),
                held,
                f"{subject(tensors, 'is', 'are', 'array')} {headline} ({words.size(held)}).",
                detail,
                remedy,
            )


def stored_once() -> Finding:
    headline = "A checkpoint stores each piece once, so its copies are unknown."
    detail = "A tile's rank is the one that wrote it."
    return finding("unknown", "note", [], 0, headline, detail, None)
