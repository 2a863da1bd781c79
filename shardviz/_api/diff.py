"""Diff, and the calls that make one: from two objects, or around a block of code."""

import contextlib
import os
from collections.abc import Sequence
from functools import cached_property
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

from shardviz._api.layout import ON_THE_DEVICES, Layout, layout, load
from shardviz._api.result import Result
from shardviz._api.show import show
from shardviz._core import words
from shardviz._core.estimate import Estimate
from shardviz._core.finding import Finding
from shardviz._core.snapshot import Match, Snapshot, matching
from shardviz._core.tensor import TensorLayout
from shardviz._inspect.diffs import Change, changes, peak_change, traffic_changes
from shardviz._inspect.flow_folding import first_difference
from shardviz._inspect.program_totals import Total, totals
from shardviz._inspect.read.leaves import leaves
from shardviz._inspect.read.variables import Rebinding
from shardviz._models.members import is_module
from shardviz._views.page import Page
from shardviz._views.pages.diff_page import diff_page, trace_diff_page
from shardviz._views.pages.flow_page import difference

if TYPE_CHECKING:
    from shardviz._api.flow import Flow
    from shardviz._api.trace import Trace


class Diff(Result):
    """What changed between two layouts. It is false if nothing did.

    Attributes:
        changes: Each with `name`, `kind`, `before` and `after`.
        before: The first Layout.
        after: The second.
    """

    __module__ = "shardviz"

    _COLUMNS = ("name", "change", "before", "after")
    _caveat = ""
    """Why "no change" may not be the whole truth."""

    def __init__(self, before: Layout, after: Layout, found: list[Change]) -> None:
        self.before, self.after, self.changes = before, after, found

    @cached_property
    def findings(self) -> list[Finding]:
        """What is wrong afterwards."""
        return self.after._findings_since(self.before._snapshot)

    def __bool__(self) -> bool:
        return bool(self.changes) or self.before._snapshot.estimate != self.after._snapshot.estimate

    def records(self) -> list[dict[str, Any]]:
        old, new = (_estimated(side._snapshot.estimate) for side in (self.before, self.after))
        figures = ((name, "estimate", old.get(name), new.get(name)) for name in old | new)
        return [
            dict(zip(self._COLUMNS, row, strict=True)) for row in figures if row[2] != row[3]
        ] + [
            {"name": change.name, "change": change.kind}
            | {"before": _describe(change.before), "after": _describe(change.after)}
            for change in self.changes
        ]

    def _page(self, match: Match | None = None) -> Page:
        before, after = self.before._snapshot, self.after._snapshot
        shown = matching(self.changes, match)
        if match is not None and not shown and not matching(before.tensors, match):
            after.matching(match)  # raises, unless some unchanged tensor matches
        return diff_page(before, after, self.changes, self.findings, shown, self._caveat)


class _TraceDiff(Diff):
    """The changes are those of the activations. It is true too if traffic or the peak differ."""

    def __init__(self, before: "Trace", after: "Trace") -> None:
        old, new = before.activations, after.activations
        super().__init__(old, new, changes(old._snapshot, new._snapshot))
        self._traces = before, after
        self._traffic = traffic_changes(before._program, after._program)
        self._peaks = peak_change(before._program, after._program)

    @cached_property
    def findings(self) -> list[Finding]:
        return self._traces[1].findings

    def __bool__(self) -> bool:
        return bool(self.changes or self._traffic or self._peaks)

    def records(self) -> list[dict[str, Any]]:
        old, new = (totals(trace.collectives) for trace in self._traces)
        sizes = {key: [each.get(key, Total()).nbytes for each in (old, new)] for key in old | new}
        rows: list[tuple[object, ...]] = [
            (f"{kind} over {'·'.join(axes)}", "bytes", was, now)
            for (kind, axes), (was, now) in sizes.items()
            if was != now
        ]
        rows += [(change.name, "collectives", *change.nbytes) for change in self._traffic]
        rows += [("peak memory", "bytes", *self._peaks)] if self._peaks else []
        return super().records() + [dict(zip(self._COLUMNS, row, strict=True)) for row in rows]

    def _page(self, match: Match | None = None) -> Page:
        before, after = (trace._program for trace in self._traces)
        if match is not None and not (before.has_name(match) or after.has_name(match)):
            raise ValueError(f"No module or source line of these traces matches {match!r}.")
        return trace_diff_page(before, after, self.changes, self._traffic, self.findings, match)


class _FlowDiff(_TraceDiff):
    """Like the diff of their traces, and true too if any step differs.

    Attributes:
        steps: The first step that differs, as it is before and after, or None.
    """

    def __init__(self, before: "Flow", after: "Flow") -> None:
        super().__init__(before.trace, after.trace)
        self.steps = first_difference(before, after)

    def __bool__(self) -> bool:
        return bool(self.steps) or super().__bool__()

    def records(self) -> list[dict[str, Any]]:
        sides = [repr(step) if step else "" for step in self.steps or ()]
        first = dict(zip(self._COLUMNS, ("first step that differs", "step", *sides), strict=False))
        return ([first] if self.steps else []) + super().records()

    def _page(self, match: Match | None = None) -> Page:
        page = super()._page(match)
        if not self.steps:
            return page
        before, after = (trace._program for trace in self._traces)
        site = next(step.site for step in reversed(self.steps) if step)
        rest = page.summary if super().__bool__() else ()
        blocks = (difference(before, after, self.steps), *page.blocks)
        return Page(page.title, (f"first differs at {site}", *rest), blocks, has_flow=True)


def _estimated(estimate: Estimate | None) -> dict[str, object]:
    names = ("fits", "peak_nbytes", "seconds", "tokens_per_second")
    figures = {name: getattr(estimate, name) for name in names} if estimate else {}
    return figures and {"job": repr(estimate and estimate.job), **figures}


def _describe(tensor: TensorLayout | None) -> str:
    return f"{words.shape(tensor.shape)} {tensor.dtype}, {tensor.placement}" if tensor else ""


def side(obj: object) -> Layout:
    """One side of a diff, which may be a file, and may have no tensors."""
    if isinstance(obj, str | os.PathLike):
        return load(obj)
    return (
        Layout(Snapshot("Tensors", ())) if isinstance(obj, dict | list) and not obj else layout(obj)
    )


def diff(before: Any, after: Any) -> Diff:
    """Compares two models, layouts, traces or flows by where data is placed, however it is spelled.

    Plans with jobs are also compared by their estimates. Either may be the path of a saved layout.
    """
    traces = [x for x in (before, after) if isinstance(x, Result) and hasattr(x, "collectives")]
    if len(traces) == 2 and type(before) is type(after):
        return (_FlowDiff if isinstance(before, Sequence) else _TraceDiff)(before, after)
    if traces:
        kind = type(traces[0]).__name__.lower()
        raise TypeError(f"A {kind} can be compared only with another {kind}.")
    old, new = side(before), side(after)
    return Diff(old, new, changes(old._snapshot, new._snapshot))


_CANT_FOLLOW = (
    "No variable was found that holds this object, so one that replaces it is not seen. Compare "
    "with sv.diff(before, after)."
)


class watch:
    """Draws what a block of code did to a model's layout. Afterwards, `diff` holds the result.

    If the block gives the model's variable a new value, that is what is compared. If it deletes the
    variable, the tensors count as removed. With no model, it watches all that is on the devices.

    Example:
        with sv.watch(params) as w:
            params = step(params)
    """

    __module__ = "shardviz"
    diff: Diff

    def __init__(self, obj: Any = ON_THE_DEVICES) -> None:
        self._obj = obj

    def __enter__(self) -> Self:
        if hasattr(self, "_before"):
            raise RuntimeError("A watch is for one block. Call sv.watch again for the next.")
        self._before = side(self._obj)
        self._rebinding = None if self._obj is ON_THE_DEVICES else Rebinding(self._obj)
        self._is_followed = not self._rebinding or self._rebinding.is_found or is_module(self._obj)
        self._obj = None  # it keeps no array alive
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        rebinding, self._rebinding = self._rebinding, None
        obj = rebinding.latest() if rebinding else ON_THE_DEVICES
        # The block's own error matters more than a model that it left unreadable.
        with contextlib.suppress(ValueError) if error else contextlib.nullcontext():
            is_gone = rebinding and not leaves(obj, optimizers=True)
            self.diff = diff(self._before, {} if is_gone else obj)
            self.diff._caveat = "" if self._is_followed else _CANT_FOLLOW
            show(self.diff)
