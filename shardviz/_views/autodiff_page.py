"""The page for an autodiff table: functions down, transforms across, a grid in each cell."""

import textwrap
from collections.abc import Mapping, Sequence

from shardviz._records import words
from shardviz._records.finding import Finding
from shardviz._records.outcome import TRANSFORMS, Outcome
from shardviz._records.snapshot import Snapshot
from shardviz._records.tensor import TensorLayout
from shardviz._views.grids import GridMaker, split_over
from shardviz._views.legend import Legend
from shardviz._views.notices import notices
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
from shardviz._views.rows import shape_line

_MAX_LEAVES = 2
_REASON_WIDTH, _REASON_LINES = 16, 6


def autodiff_page(
    source: Snapshot,
    outcomes: Mapping[str, Mapping[str, Outcome]],
    findings: Sequence[Finding],
    jit: bool,
) -> Page:
    cells = [outcome for row in outcomes.values() for outcome in row.values()]
    snapshots = [source, *(outcome.result for outcome in cells if outcome.result)]
    grids = GridMaker(Legend(list(dict.fromkeys(m for s in snapshots for m in s.meshes))))

    def cell(outcome: Outcome) -> Block:
        if outcome.result is None:
            lines = textwrap.wrap(
                outcome.reason,
                _REASON_WIDTH,
                max_lines=_REASON_LINES,
                placeholder="…",
                break_long_words=False,
            )
            return Stack(tuple(map(muted, lines)))
        tensors = sorted(outcome.result.tensors, key=lambda t: t.name not in outcome.lost)
        blocks: list[Block] = []
        for tensor in tensors[:_MAX_LEAVES]:
            blocks += [muted(tensor.name[-_REASON_WIDTH:])] if len(tensors) > 1 else []
            lost = Span(_loss(tensor), "warning") if tensor.name in outcome.lost else None
            blocks += [grids.small(tensor), Line.of(lost or Span(short_spec(tensor), "code"))]
        if len(tensors) > _MAX_LEAVES:
            blocks.append(muted(f"{len(outcome.lost)} of {len(tensors)} lost"))
        return Stack(tuple(blocks))

    def row(label: str, own: Mapping[str, Outcome]) -> Row:
        reasons = [muted(f"{name}: {o.explanation}") for name, o in own.items() if o.failure]
        name = Line.of(Span(label, "strong"))
        return Row(
            (name, *map(cell, own.values())), detail=Stack(tuple(reasons)) if reasons else None
        )

    first = source.tensors[0]
    more = f"and {len(source.tensors) - 1} more" if len(source.tensors) > 1 else ""
    header = Stack((muted(f"input {more}"), grids.small(first), shape_line(first)))
    columns = tuple(map(Column, ("function", *TRANSFORMS)))
    rows = tuple(row(label, own) for label, own in outcomes.items())
    lost = sum(bool(outcome.lost) for outcome in cells)
    summary = (
        "jitted" if jit else "eager",
        f"sharding lost in {lost} of {words.count(len(cells), 'cell')}",
    )
    top = Beside((header, notices(findings, "no result lost its sharding")))
    return Page(
        "Sharding through autodiff",
        summary,
        (top, Table(columns, (Group(None, rows),), compact=True)),
    )


def short_spec(tensor: TensorLayout) -> str:
    """Such as "-,x": each dimension's axes, or a dash."""
    return ",".join(split_over(tensor, dim) or "-" for dim in range(len(tensor.shape))) or "scalar"


def _loss(tensor: TensorLayout) -> str:
    if tensor.placement.device_count == 1:
        return "one device"
    return short_spec(tensor) if max(tensor.splits, default=1) > 1 else "replicated"
