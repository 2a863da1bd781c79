"""The pages for a trace, and for the difference between two."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from shardviz._analysis.changes import Change
from shardviz._analysis.costs import Total, totals
from shardviz._analysis.findings.traffic import site_of
from shardviz._analysis.folding import Fold, fold
from shardviz._records import words
from shardviz._records.communication import Collective, Program
from shardviz._records.finding import Finding
from shardviz._records.tensor import TensorLayout
from shardviz._views.diff_page import change_table
from shardviz._views.grids import GridMaker
from shardviz._views.layout_page import BAR_COLOR, tensor_facts
from shardviz._views.legend import Legend
from shardviz._views.notices import marks, notices
from shardviz._views.page import (
    Bar,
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
from shardviz._views.rows import MAX_ROWS, grouped_rows, shape_line

_OUTPUT = ".output"  # gives a layer a row among those of its parts


class _Step(NamedTuple):
    """A module's run: what it moves, and where its output lies."""

    name: str
    output: TensorLayout | None
    collectives: tuple[Collective, ...]


def trace_page(program: Program, findings: Sequence[Finding]) -> Page:
    moved = sum(collective.total_nbytes for collective in program.collectives)
    summary = [words.count(len(program.collectives), "collective"), f"{words.size(moved)} a device"]
    summary += [f"mesh {program.mesh}"] if program.mesh else ["one device"]
    summary += ["forward and backward" if program.gradients else "forward"]
    if program.chip:
        seconds = sum(total.seconds for total in totals(program.collectives).values())
        summary.append(f"an estimated {words.duration(seconds)} on a {program.chip.name}")
    blocks = (
        notices(findings),
        _totals(program),
        _caveat(program),
        *_by_source(program),
        *_steps(program, findings),
    )
    return Page(program.title, tuple(summary), blocks)


def _caveat(program: Program) -> Line:
    text = f"Compiled for {program.backend.upper()}, and not run."
    text += " A TPU's compiler can choose otherwise." if program.backend != "tpu" else ""
    text += " Bytes are each collective's result on one device."
    text += " Times are estimates from bandwidth, with no overlap." if program.chip else ""
    return muted(text)


def _kind(kind: str, axes: tuple[str, ...]) -> list[Span]:
    return [Span(kind, "strong"), Span("·".join(axes) or "axes not known", "axis")]


def _totals(program: Program) -> Block:
    summed = totals(program.collectives)
    if not summed:
        return Line.of("Nothing moves between devices.")
    most = max(1, *(total.nbytes for total in summed.values()))
    columns = [Column("collective"), Column("runs", True), Column("bytes")]
    columns += [Column("estimated time", True)] if program.chip else []
    rows = (
        (
            Line.of(*_kind(*key)),
            Line.of(f"{total.runs:,}"),
            Bar(((total.nbytes / most, BAR_COLOR),), words.size(total.nbytes), width=160),
            Line.of(words.duration(total.seconds)),
        )[: len(columns)]
        for key, total in summed.items()
    )
    return Table(tuple(columns), (Group(None, tuple(map(Row, rows))),))


def _described(collective: Collective, repeats: int = 1) -> Line:
    count = collective.count
    runs = (
        "each time round a loop"
        if count is None
        else f"×{count * repeats:,}" * (count * repeats != 1)
    )
    size = f"{words.dtype(collective.dtype)}[{','.join(map(str, collective.shape))}]"
    return Line.of(
        *_kind(collective.kind, collective.axes),
        words.size(collective.nbytes),
        runs,
        Span(size, "muted"),
        Span(collective.note, "note"),
    )


def _listed(collectives: Iterable[Collective], phase: str) -> Stack:
    alike = Counter(collective for collective in collectives if collective.phase == phase)
    return Stack(tuple(_described(*pair) for pair in alike.items()))


def _phases(program: Program) -> tuple[str, ...]:
    has_backward = program.gradients or any(c.phase == "backward" for c in program.collectives)
    return ("forward", "backward") if has_backward else ("forward",)


def _by_source(program: Program) -> list[Block]:
    """The collectives that no module caused, by source line."""
    sites: dict[str, list[Collective]] = defaultdict(list)
    for collective in program.collectives:
        if not collective.module:
            sites[site_of(collective)].append(collective)
    if not sites:
        return []
    phases = _phases(program)
    rows = tuple(
        Row((Line.of(Span(site, "code")), *(_listed(own, phase) for phase in phases)))
        for site, own in list(sites.items())[:MAX_ROWS]
    )
    table = Table((Column("source"), *map(Column, phases)), (Group(None, rows),))
    more = [muted(f"{len(sites) - MAX_ROWS:,} more lines are left out.")] * (len(sites) > MAX_ROWS)
    return [table, *more]


def _steps(program: Program, findings: Sequence[Finding]) -> list[Block]:
    caused: dict[str, list[Collective]] = defaultdict(list)
    for collective in program.collectives:
        if collective.module:
            caused[collective.module].append(replace(collective, module=None, source=""))
    outputs = {tensor.name: tensor for tensor in program.activations.tensors}
    steps = [
        _Step(name + _OUTPUT, outputs.get(name), tuple(caused.get(name, ())))
        for name in {**outputs, **caused}
    ]
    if not steps:
        return []
    marked, phases = marks(findings), _phases(program)
    largest = max((tensor.shard_nbytes for tensor in outputs.values()), default=0)
    grids = GridMaker(Legend(program.activations.meshes), largest)

    def flags(step: _Step) -> tuple[Span, ...]:
        return marked.get(step.name.removesuffix(_OUTPUT), ())

    def likeness(step: _Step) -> object:
        output = step.output and (step.output.shape, step.output.dtype, step.output.placement)
        return output, frozenset(Counter(step.collectives).items()), flags(step)

    def moved(each: Fold[_Step]) -> int:
        return len(each.items) * sum(c.total_nbytes for c in each.items[0].collectives)

    def row(each: Fold[_Step], name: str) -> Row:
        step, output = each.items[0], each.items[0].output
        repeats = Span(f"×{len(each.items):,}" * (len(each.items) > 1), "muted")
        cells = (
            Line.of(Span(name.removesuffix(_OUTPUT), "code"), repeats, *flags(step)),
            *(_listed(step.collectives, phase) for phase in phases),
            grids.small(output) if output else muted("no tensor"),
            shape_line(output) if output else Line.of(),
        )
        detail = Beside((grids.large(output), tensor_facts(output))) if output else None
        return Row(cells, weight=moved(each), flagged=bool(flags(step)), detail=detail)

    groups, notes = grouped_rows(
        fold(steps, likeness, in_order=True), row, lambda each: (moved(each),)
    )
    columns = ("in running order", *(f"moves, {phase}" for phase in phases), "output", "shape")
    return [Table(tuple(map(Column, columns)), groups, controls=len(steps) > 1), *notes]


def trace_diff_page(
    before: Program, after: Program, changes: Sequence[Change], findings: Sequence[Finding]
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
                Line.of(*_kind(*key)),
                side(old.get(key)),
                side(new.get(key)),
                Line.of(words.change(new.get(key, Total()).nbytes - old.get(key, Total()).nbytes)),
            )
        )
        for key in old | new
    )
    columns = (Column("collective"), Column("before"), Column("after"), Column("change", True))
    blocks: list[Block] = [notices(findings), Table(columns, (Group(None, rows),)), _caveat(after)]
    if changes:
        meshes = dict.fromkeys([*after.activations.meshes, *before.activations.meshes])
        blocks += change_table(changes, findings, Legend(list(meshes)))
    was, now = (words.size(sum(t.nbytes for t in side.values())) for side in (old, new))
    summary = (f"{was} → {now} a device", f"{words.count(len(changes), 'activation')} changed")
    return Page(after.title, summary if changes or old != new else ("no change",), tuple(blocks))
