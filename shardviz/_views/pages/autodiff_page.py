"""The page for an autodiff table: functions down, transforms across, a grid in each cell."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shardviz._core import words
from shardviz._core.autodiff_outcome import TRANSFORMS, Outcome
from shardviz._core.finding import Finding
from shardviz._core.snapshot import Snapshot
from shardviz._core.tensor import TensorLayout
from shardviz._inspect.folding import Fold, fold
from shardviz._views.legend import Legend
from shardviz._views.page import (
    Beside,
    Block,
    Column,
    Group,
    Line,
    Page,
    Row,
    Span,
    Stack,
    Table,
    muted,
)
from shardviz._views.parts.grids import MAX_ROWS, GridMaker, shape_line, split_over
from shardviz._views.parts.notices import notices

_REASON_WIDTH, _REASON_LINES = 16, 6


class _Leaf(NamedTuple):
    """One array of a result that is a tree, under each transform that has it."""

    name: str
    results: tuple[tuple[TensorLayout | None, bool], ...]
    """With whether it lost its sharding."""


def autodiff_page(
    source: Snapshot,
    outcomes: Mapping[str, Mapping[str, Outcome]],
    findings: Sequence[Finding],
    jit: bool,
    shown: Sequence[str],
) -> Page:
    """Only the functions that are `shown` get rows, and the verdict is for all."""
    cells = [outcome for row in outcomes.values() for outcome in row.values()]
    snapshots = [source, *(outcome.result for outcome in cells if outcome.result)]
    grids = GridMaker(Legend(list(dict.fromkeys(m for s in snapshots for m in s.meshes))))
    first = source.tensors[0]
    more = f"{first.name}, and {len(source.tensors) - 1} more" if len(source.tensors) > 1 else ""
    header = Stack((muted(f"input {more}"), grids.small(first), shape_line(first)))
    rows = [row for label in shown for row in _rows(label, outcomes[label], grids)]
    columns = tuple(map(Column, ("function", *TRANSFORMS)))
    lost = sum(bool(outcome.lost) for outcome in cells)
    summary = (
        "jitted" if jit else "eager",
        f"sharding lost in {lost} of {words.count(len(cells), 'cell')}",
    )
    top = Beside((header, notices(findings, "no result lost its sharding")))
    table = Table(columns, (Group(None, tuple(rows)),), compact=True)
    return Page("Sharding through autodiff", summary, (top, table))


def _rows(label: str, outcomes: Mapping[str, Outcome], grids: GridMaker) -> list[Row]:
    """The function's own row, and below it one for each array of the results that are trees."""

    def drawn(tensor: TensorLayout | None, is_lost: bool) -> Block:
        if tensor is None:
            return Line.of()
        spec = Span(_loss(tensor), "warning") if is_lost else Span(short_spec(tensor), "code")
        return Stack((grids.small(tensor), Line.of(spec)))

    def overall(outcome: Outcome) -> Block:
        if outcome.result is None:
            lines = textwrap.wrap(
                outcome.reason,
                _REASON_WIDTH,
                max_lines=_REASON_LINES,
                placeholder="…",
                break_long_words=False,
            )
            return Stack(tuple(map(muted, lines)))
        if len(tensors := outcome.result.tensors) == 1:
            return drawn(tensors[0], bool(outcome.lost))
        count = f"{len(outcome.lost):,} of {len(tensors):,} lost"
        return Line.of(Span(count, "warning" if outcome.lost else "muted"))

    def row(each: Fold[_Leaf]) -> Row:
        count = Span(f"×{len(each.items):,}" if len(each.items) > 1 else "", "muted")
        name = Line.of(Span(".".join(each.parts()), "code"), count)
        return Row((name, *(drawn(*result) for result in each.items[0].results)))

    def likeness(leaf: _Leaf) -> object:
        return tuple((t and (t.shape, t.placement), is_lost) for t, is_lost in leaf.results)

    folds = [each for section in fold(_leaves(outcomes), likeness) for each in section.folds]
    if len(folds) > MAX_ROWS:
        folds.sort(key=lambda each: not any(is_lost for _, is_lost in each.items[0].results))
    reasons = [muted(f"{name}: {o.explanation}") for name, o in outcomes.items() if o.failure]
    cells = (Line.of(Span(label, "strong")), *map(overall, outcomes.values()))
    return [
        Row(cells, detail=Stack(tuple(reasons)) if reasons else None),
        *map(row, folds[:MAX_ROWS]),
    ]


def _leaves(outcomes: Mapping[str, Outcome]) -> list[_Leaf]:
    trees = [
        (o.result.by_name, set(o.lost)) if o.result and len(o.result.tensors) > 1 else ({}, set())
        for o in outcomes.values()
    ]
    names = dict.fromkeys(tensor.name for by_name, _ in trees for tensor in by_name.values())
    return [
        _Leaf(name, tuple((by_name.get(name), name in lost) for by_name, lost in trees))
        for name in names
    ]


def short_spec(tensor: TensorLayout) -> str:
    """Each dimension's axes, or a dash, as in "-,x"."""
    return ",".join(split_over(tensor, dim) or "-" for dim in range(len(tensor.shape))) or "scalar"


def _loss(tensor: TensorLayout) -> str:
    if tensor.placement.device_count == 1:
        return "one device"
    return short_spec(tensor) if max(tensor.splits, default=1) > 1 else "replicated"
