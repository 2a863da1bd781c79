"""Diff, and the calls that make one."""

import contextlib
import os
from functools import cached_property
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

from shardviz._analysis.changes import Change, changes
from shardviz._analysis.costs import Total, totals
from shardviz._analysis.findings import findings
from shardviz._api.layout import Layout, layout, load
from shardviz._api.result import Result
from shardviz._api.show import show
from shardviz._records import words
from shardviz._records.finding import Finding
from shardviz._records.snapshot import Match, Snapshot, name_pattern
from shardviz._records.tensor import TensorLayout
from shardviz._views.diff_page import diff_page
from shardviz._views.page import Page
from shardviz._views.trace_page import trace_diff_page

if TYPE_CHECKING:
    from shardviz._api.trace import Trace


class Diff(Result):
    """What changed between two layouts. It is false if nothing did.

    Attributes:
        changes: Each with `name`, `kind`, `before` and `after`.
        before: The first Layout.
        after: The second.
    """

    __module__ = "shardviz"

    def __init__(self, before: Layout, after: Layout, found: list[Change]) -> None:
        self.before, self.after, self.changes = before, after, found

    @cached_property
    def findings(self) -> list[Finding]:
        """What is wrong afterwards."""
        return findings(self.after._snapshot, self.before._snapshot) if self.after._judged else []

    def __bool__(self) -> bool:
        return bool(self.changes)

    def records(self) -> list[dict[str, Any]]:
        return [
            {"name": change.name, "change": change.kind}
            | {"before": _describe(change.before), "after": _describe(change.after)}
            for change in self.changes
        ]

    def _page(self) -> Page:
        return diff_page(self.before._snapshot, self.after._snapshot, self.changes, self.findings)

    def _matching(self, match: Match) -> "Diff":
        kept = [change for change in self.changes if name_pattern(match).search(change.name)]
        if self.changes and not kept:
            raise ValueError(f"None of the {len(self.changes)} changed tensors matches {match!r}.")
        return Diff(self.before, self.after, kept)


class _TraceDiff(Diff):
    """The changes are those of the activations. It is also true if the collectives differ."""

    def __init__(self, before: "Trace", after: "Trace") -> None:
        old, new = before.activations, after.activations
        super().__init__(old, new, changes(old._snapshot, new._snapshot))
        self._traces = before, after

    @property
    def findings(self) -> list[Finding]:
        return self._traces[1].findings

    def __bool__(self) -> bool:
        old, new = (totals(trace.collectives) for trace in self._traces)
        return bool(self.changes) or old != new

    def records(self) -> list[dict[str, Any]]:
        old, new = (totals(trace.collectives) for trace in self._traces)
        sizes = {key: [side.get(key, Total()).nbytes for side in (old, new)] for key in old | new}
        return super().records() + [
            {
                "name": f"{kind} over {'·'.join(axes)}",
                "change": "bytes",
                "before": was,
                "after": now,
            }
            for (kind, axes), (was, now) in sizes.items()
            if was != now
        ]

    def _page(self) -> Page:
        before, after = (trace._program for trace in self._traces)
        return trace_diff_page(before, after, self.changes, self.findings)


def _describe(tensor: TensorLayout | None) -> str:
    return f"{words.shape(tensor.shape)} {tensor.dtype}, {tensor.placement}" if tensor else ""


def _side(obj: object) -> Layout:
    if isinstance(obj, str | os.PathLike):
        return load(obj)
    return (
        Layout(Snapshot("Tensors", ())) if isinstance(obj, dict | list) and not obj else layout(obj)
    )


def diff(before: Any, after: Any) -> Diff:
    """Compares two models, layouts or traces by where data lies, not by how specs are spelled.

    Either may be the path of a saved layout.
    """
    traces = [
        side
        for side in (before, after)
        if isinstance(side, Result) and hasattr(side, "collectives")
    ]
    if len(traces) == 2:
        return _TraceDiff(before, after)
    if traces:
        raise TypeError("A trace can be compared only with another trace.")
    old, new = _side(before), _side(after)
    return Diff(old, new, changes(old._snapshot, new._snapshot))


class watch:
    """Draws what a block of code did to a model's layout. Afterwards, `diff` holds the result.

    Example:
        with sv.watch(model) as w:
            model.load_state_dict(weights)
    """

    __module__ = "shardviz"
    diff: Diff

    def __init__(self, obj: object) -> None:
        self._obj = obj

    def __enter__(self) -> Self:
        self._before = _side(self._obj)
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        obj, self._obj = self._obj, None
        # The block's own error matters more than a model that it left unreadable.
        with contextlib.suppress(ValueError) if error else contextlib.nullcontext():
            self.diff = diff(self._before, obj)
            show(self.diff)
