"""The pages for the difference between two layouts, and between two traces."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from shardviz._core import words
from shardviz._core.finding import Finding
from shardviz._core.program import Collective, Program
from shardviz._core.snapshot import Match, Snapshot, matching
from shardviz._core.tensor import TensorLayout
from shardviz._inspect.diffs import Change, TrafficChange, peak_change
from shardviz._inspect.folding import Fold, fold
from shardviz._inspect.memory import memory_of, part_of
from shardviz._inspect.program_totals import Total, totals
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
from shardviz._views.pages.layout_page import tensor_facts
from shardviz._views.pages.trace_page import (
    OUTPUT,
    caveat,
    collective_line,
    kind_spans,
    matched_only,
)
from shardviz._views.parts.grids import GridMaker, grouped_rows, left_out_by_match, shape_line
from shardviz._views.parts.memory_bars import memory_map
from shardviz._views.parts.notices import marks, notices
from shardviz._views.parts.verdicts import comparison

_COLUMNS = (
    Column("tensor"),
    Column("before"),
    Column("after"),
    Column("count", numeric=True),
    Column("per device", numeric=True),
)


def diff_page(
    before: Snapshot,
    after: Snapshot,
    changes: Sequence[Change],
    findings: Sequence[Finding],
    shown: Sequence[Change],
    caveat: str = "",
    is_judged: bool = True,
) -> Page:
    """Only the changes that are `shown` get rows, and the verdict is for all."""
    title = after.title if after.title == before.title else f"{before.title} → {after.title}"
    caveats = [Line.of(Span("can't follow", "warning"), Span(caveat, "muted"))] if caveat else []
    compared = comparison(before.estimate, after.estimate)
    if compared and not changes:
        return Page(
            title, ("the estimate changed", "no tensor moved"), (*compared, notices(findings, ""))
        )
    if not changes:
        same = f"No change: {words.count(len(after.tensors), 'tensor')} compared, and none moved."
        verdict = caveats or [Line.of(Span(same, "good"))]
        summary = "the object itself is as it was" if caveat else "no change"
        return Page(title, (summary,), (*verdict, notices(findings, "")))
    meshes = sorted(dict.fromkeys([*after.meshes, *before.meshes]), key=lambda mesh: -len(mesh))
    legend = Legend(meshes)
    was, now = memory_of(before), memory_of(after)
    counts = [f"{count:,} {kind}" for kind, count in Counter(c.kind for c in changes).items()]
    counts.append(f"fullest device {words.size(was.fullest)} → {words.size(now.fullest)}")
    tick = "no problems found" if is_judged and after.chip is None else ""  # a job may be unchecked
    top: Block = Beside((memory_map(meshes, now, legend, was), notices(findings, tick)))
    if compared:
        top, counts = Stack((*compared, notices(findings, ""))), counts[:-1]
    left_out = left_out_by_match(len(shown), len(changes), "change")
    return Page(
        title, tuple(counts), (*caveats, top, *left_out, *change_table(shown, findings, legend))
    )


def change_table(
    changes: Sequence[Change], findings: Sequence[Finding], legend: Legend
) -> list[Block]:
    if not changes:
        return []
    marked = marks(findings)

    def likeness(change: Change) -> tuple[object, ...]:
        sides = (t and (t.shape, t.dtype, t.placement) for t in (change.before, change.after))
        return change.kind, marked.get(change.name), *sides

    largest = max(t.shard_nbytes for c in changes for t in (c.before, c.after) if t)
    grids = GridMaker(legend, largest)

    def side(tensor: TensorLayout | None) -> Block:
        if tensor is None:
            return muted("absent")
        pending = [muted(f"to be {text}")] if (text := tensor.placement.pending_text) else []
        return Stack((grids.small(tensor), shape_line(tensor), *pending))

    def detail(when: str, tensor: TensorLayout) -> Block:
        return Stack((muted(when), grids.large(tensor), tensor_facts(tensor)))

    def row(each: Fold[Change], name: str) -> Row:
        change = each.items[0]
        own = marked.get(change.name, ())
        sides = {"before": change.before, "after": change.after}
        cells = (
            Line.of(Span(name, "code"), Span(change.kind, "note"), *own),
            *map(side, sides.values()),
            Line.of(f"×{len(each.items):,}" if len(each.items) > 1 else ""),
            Line.of(words.change(_growth(each))),
        )
        return Row(
            cells,
            weight=abs(_growth(each)),
            flagged=bool(own),
            detail=Beside(tuple(detail(when, tensor) for when, tensor in sides.items() if tensor)),
            open=len(changes) == 1,
        )

    def importance(each: Fold[Change]) -> tuple[int]:
        return (abs(_growth(each)),)

    def summed_up(part: str, own: list[Change]) -> Group:
        """A plan's gradients and state move with its weights, so each kind gets one row."""
        growth = sum(_growth(each) for section in fold(own, likeness) for each in section.folds)
        cells = Line.of(Span(part, "strong")), *map(Line.of, ("", "", f"×{len(own):,}"))
        return Group(None, (Row((*cells, Line.of(words.change(growth))), weight=abs(growth)),))

    by_part: dict[str, list[Change]] = {"weights": []}
    for change in changes:
        tensor = change.after or change.before
        by_part.setdefault(part_of(tensor) if tensor and tensor.abstract else "weights", []).append(
            change
        )
    weights = by_part.pop("weights")
    if not weights:
        weights, by_part = list(changes), {}
    groups, notes = grouped_rows(fold(weights, likeness), row, importance)
    groups += tuple(summed_up(*each) for each in by_part.items())
    return [Table(_COLUMNS, groups, controls=len(changes) > 1, meshes=legend.meshes), *notes]


def _growth(each: Fold[Change]) -> int:
    """The change in bytes on a device that holds a shard."""
    change = each.items[0]
    old = 0 if change.kind == "untied" or not change.before else change.before.device_share
    new = 0 if change.kind == "tied" or not change.after else change.after.device_share
    return (new - old) * len(each.items)


def trace_diff_page(
    before: Program,
    after: Program,
    changes: Sequence[Change],
    traffic: Sequence[TrafficChange],
    findings: Sequence[Finding],
    match: Match | None,
) -> Page:
    old, new = totals(before.collectives), totals(after.collectives)

    def side(total: Total | None) -> Line:
        return (
            Line.of(words.size(total.nbytes), Span(f"in {total.runs:,}", "muted"))
            if total
            else muted("none")
        )

    rows = tuple(
        Row(
            (
                Line.of(*kind_spans(*key)),
                side(old.get(key)),
                side(new.get(key)),
                Line.of(words.change(new.get(key, Total()).nbytes - old.get(key, Total()).nbytes)),
            )
        )
        for key in old | new
    )
    columns = (
        Column("collective"),
        Column("moved before"),
        Column("moved after"),
        Column("change", True),
    )
    blocks: list[Block] = [notices(findings), Table(columns, (Group(None, rows),)), caveat(after)]
    blocks += [*matched_only(match), *_by_module(matching(traffic, match))]
    if shown := matching(changes, match):
        meshes = dict.fromkeys([*after.activations.meshes, *before.activations.meshes])
        blocks += change_table(shown, findings, Legend(list(meshes)))
    was, now = (words.size(sum(t.nbytes for t in side.values())) for side in (old, new))
    summary: tuple[str, ...] = (
        f"traffic {was} → {now} a device",
        f"collectives changed in {words.count(len(traffic), 'place')}",
        f"{words.count(len(changes), 'activation')} changed",
    )
    summary = summary if changes or traffic else ()
    if peaks := peak_change(before, after):
        summary += (f"peak memory {' → '.join(map(words.size, peaks))}",)
    return Page(after.title, summary or ("no change",), tuple(blocks))


def _by_module(traffic: Sequence[TrafficChange]) -> list[Block]:
    if not traffic:
        return []

    def likeness(change: TrafficChange) -> object:
        return tuple(frozenset(Counter(side).items()) for side in (change.before, change.after))

    def growth(each: Fold[TrafficChange]) -> int:
        was, now = each.items[0].nbytes
        return len(each.items) * (now - was)

    def listed(collectives: Sequence[Collective]) -> Block:
        lines = (
            Line.of(
                *collective_line(each, repeats).spans,
                Span("backward" if each.phase == "backward" else "", "muted"),
            )
            for each, repeats in Counter(collectives).items()
        )
        return Stack(tuple(lines)) if collectives else muted("none")

    def row(each: Fold[TrafficChange], name: str) -> Row:
        change, repeats = each.items[0], f"×{len(each.items):,}" if len(each.items) > 1 else ""
        module = Line.of(Span(name.removesuffix(OUTPUT), "code"), Span(repeats, "muted"))
        return Row(
            (
                module,
                listed(change.before),
                listed(change.after),
                Line.of(words.change(growth(each))),
            )
        )

    steps = [replace(change, name=change.name + OUTPUT) for change in traffic]
    groups, notes = grouped_rows(fold(steps, likeness), row, lambda each: (abs(growth(each)),))
    columns = (Column("caused by"), Column("before"), Column("after"), Column("change", True))
    return [Table(columns, groups), *notes]
