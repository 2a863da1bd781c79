"""Draws a compiled program's peak memory, and what makes it up."""

from itertools import pairwise

from shardviz._core import words
from shardviz._core.program import Program
from shardviz._core.snapshot import Match, name_pattern
from shardviz._inspect.buffer_groups import LikeBuffers, like_buffers
from shardviz._views.page import (
    Bar,
    Beside,
    Block,
    Column,
    Group,
    Line,
    Row,
    Span,
    Stack,
    Table,
    Timeline,
    muted,
    swatch,
)

_COLORS = {"arguments": "#5b8fd0", "results": "#e8a040", "temporaries": "#b088cf"}
_KINDS = dict(zip(("argument", "result", "temporary"), _COLORS.values(), strict=True))
_PHASE_COLORS = {"forward": "#8fa1ba", "backward": "#76d3cb"}
_MOST_OPEN, _MOST_ROWS = 6, 150
_MOST_COLUMNS = 80
_FEWEST_STEPS = 40


def peak(program: Program) -> Block:
    memory = program.footprint
    scale = max(1, memory.peak, memory.limit or 0)
    parts = {name: nbytes for name, nbytes in memory.parts.items() if nbytes}
    shares = tuple((nbytes / scale, _COLORS[name]) for name, nbytes in parts.items())
    figure = Span(("about " if program.scaled else "") + words.size(memory.peak), "strong")
    if memory.limit is None:
        compiler = f"a {program.backend.upper()}'s compiler"
        caution = Span(f"by {compiler}, which doesn't tell whether it fits an accelerator", "muted")
        verdict = Line.of("Peak memory", figure, "a device,", caution)
    else:
        spare, chip = memory.limit - memory.peak, program.compiled_for
        room = f"{words.size(abs(spare))} {'over' if memory.is_over else 'to spare'}"
        of = f"of the {words.size(memory.limit)} usable on a {chip.name if chip else 'device'}:"
        verdict = Line.of("Peak memory", figure, of, Span(room, "strong"))
    bar = Bar(shares, "", width=280, limit=(memory.limit or 0) / scale)
    key = (swatch(f"{name} {words.size(nbytes)}", _COLORS[name]) for name, nbytes in parts.items())
    return Stack((verdict, Beside((bar, *key))))


def scaling(program: Program) -> list[Block]:
    if not program.scaled:
        return []
    stacks = (f"{s.compiled} of the {s.count} layers in {s.name or 'it'}" for s in program.scaled)
    return [muted(f"Only {' and '.join(stacks)} were compiled. The figures are scaled to all.")]


def largest_buffers(program: Program, match: Match | None) -> list[Block]:
    pattern = name_pattern(match or "")
    groups = like_buffers([b for b in program.footprint.buffers if pattern.search(b.name)])
    if not groups:
        return []
    most = max(1, groups[0].nbytes)

    def row(group: LikeBuffers) -> Row:
        first, count = group.items[0], len(group.items)
        phase = first.phase if program.has_backward else ""
        remark = phase if first.kind == "temporary" else first.kind
        cells = (
            Bar(((group.nbytes / most, _KINDS[first.kind]),), words.size(group.nbytes)),
            Line.of(
                words.array(first.dtype, first.shape),
                Span(f"×{count:,}" if count > 1 else "", "muted"),
            ),
            Line.of(Span(group.label if first.module else "", "code"), Span(remark, "muted")),
            Line.of(first.source),
        )
        return Row(cells)

    columns = tuple(map(Column, ("live at the peak", "on a device", "module or name", "source")))
    rows = tuple(map(row, groups[:_MOST_ROWS]))
    if len(groups) > _MOST_ROWS:
        rows += (Row((muted(_sum_of(groups[_MOST_ROWS:], "smaller buffer")), *[Line.of()] * 3)),)
    sections = [Group(None, rows[:_MOST_OPEN])]
    if len(groups) > _MOST_OPEN:
        heading = Line.of(_sum_of(groups[_MOST_OPEN:], "other buffer"))
        sections.append(Group(heading, rows[_MOST_OPEN:], collapsed=True))
    return [Table(columns, tuple(sections))]


def _sum_of(groups: list[LikeBuffers], noun: str) -> str:
    count, nbytes = sum(len(group.items) for group in groups), sum(g.nbytes for g in groups)
    return f"{words.size(nbytes)} in {words.count(count, noun)}"


def along_the_program(program: Program) -> list[Block]:
    memory = program.footprint
    steps, top = len(memory.timeline), max(memory.timeline, default=0)
    if steps < _FEWEST_STEPS or not top:
        return []
    count, turn = min(steps, _MOST_COLUMNS), memory.backward_from
    columns = tuple(
        (
            max(memory.timeline[start:stop]) / top,
            _PHASE_COLORS["forward" if turn is None or start < turn else "backward"],
        )
        for start, stop in pairwise(i * steps // count for i in range(count + 1))
    )
    limit = memory.limit if memory.limit and memory.limit < top and not program.scaled else 0
    caption = "live bytes, from the program's first op to its last"
    if program.scaled:
        caption += ", with the compiled layers only"
    if limit:
        caption += "; the line is the limit"
    key = () if turn is None else tuple(_PHASE_COLORS.items())
    return [Stack((muted(caption), Timeline(columns, words.size(top), key, limit / top)))]
