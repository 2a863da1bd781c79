"""Findings about tensors that the other checks can't judge, so that no tick covers them."""

from collections.abc import Iterator

from shardviz._core import remedies, words
from shardviz._core.finding import Finding
from shardviz._core.snapshot import Snapshot
from shardviz._core.tensor import Holder, TensorLayout
from shardviz._inspect.findings.wording import finding, subject, total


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
            else "Inside a JAX transform, only sv.show under jit can tell where a value is placed.",
            None,
        )


def unreached(snapshot: Snapshot) -> Iterator[Finding]:
    by_holder: dict[Holder | None, list[TensorLayout]] = {}
    for tensor in snapshot.tensors:
        if tensor.kind in ("old output", "unreached"):
            holder = Holder("history") if tensor.kind == "old output" else tensor.holder
            by_holder.setdefault(holder, []).append(tensor)
    for holder, tensors in by_holder.items():
        if not all(tensor.is_tiny for tensor in tensors):
            held = sum(tensor.nbytes * tensor.copies for tensor in tensors)
            how, detail = _how_held(holder)
            yield Finding.of(
                "unreached",
                "note",
                tuple(tensor.name for tensor in sorted(tensors, key=lambda t: -t.nbytes)),
                held,
                f"{subject(tensors, 'is', 'are', 'array')} {how} ({words.size(held)}).",
                detail,
                remedies.Release(holder) if holder else None,
            )


def _how_held(holder: Holder | None) -> tuple[str, str]:
    if holder is None:
        return (
            "reached by no variable",
            "The holder may be a library, a compiled function, or a container too large to search.",
        )
    names = words.some(holder.variables)
    return {
        "variable": (
            f"reached by no variable, but held inside {names}",
            "That may be through a closure, a compiled function or a private attribute.",
        ),
        "graph": (
            f"kept by the autograd graph of {names}",
            "A result keeps its model's weights, and until backward() all that this would need.",
        ),
        "history": (
            "kept only by the notebook's Out",
            "It holds the last value of every cell that has run.",
        ),
        "traceback": (
            "kept by the last error's traceback",
            "It holds the local variables of every function that the error passed through.",
        ),
        "garbage": (
            "no longer used, and not yet freed",
            "What has a reference cycle, as a prepared model has, waits for the garbage collector.",
        ),
    }[holder.kind]


def stored_once() -> Finding:
    headline = "A checkpoint stores each piece once, so its copies are unknown."
    detail = "A tile's rank is the one that wrote it."
    return finding("unknown", "note", [], 0, headline, detail, None)
