"""The page for the difference between two traces."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from shardviz._core import words
from shardviz._core.finding import Finding
from shardviz._core.program import Collective, Program
from shardviz._core.snapshot import Match, matching
from shardviz._inspect.diffs import Change, TrafficChange, peak_change
from shardviz._inspect.folding import Fold, fold
from shardviz._inspect.traffic_totals import Total, totals
from shardviz._views.legend import Legend
from shardviz._views.page import Block, Column, Group, Line, Page, Row, Span, Stack, Table, muted
from shardviz._views.pages.diff_page import change_table
from shardviz._views.pages.trace_page import (
    OUTPUT,
    caveat,
    collective_line,
    kind_spans,
    matched_only,
)
from shardviz._views.parts.notices import notices
from shardviz._views.parts.rows import grouped_rows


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
