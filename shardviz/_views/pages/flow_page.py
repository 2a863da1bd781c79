"""The page for a flow: a row for each op that matters, and one for each collective."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from shardviz._core import words
from shardviz._core.finding import Finding
from shardviz._core.placement import SUM, UNKNOWN
from shardviz._core.program import Collective, Program, Scope, Step
from shardviz._core.snapshot import Match, name_pattern
from shardviz._core.tensor import TensorLayout
from shardviz._inspect.flow_folding import Passage, StepRun, fold_steps, keeps_layout
from shardviz._inspect.program_totals import compute_seconds, traffic_seconds
from shardviz._views.legend import Legend
from shardviz._views.page import (
    Bar,
    Block,
    Column,
    Equation,
    Group,
    Line,
    Operand,
    Page,
    Row,
    Span,
    Stack,
    Table,
    muted,
)
from shardviz._views.pages.trace_page import caveat, tick
from shardviz._views.parts.exchanges import exchange
from shardviz._views.parts.grids import GridMaker, literal_names, shape_line
from shardviz._views.parts.notices import notices

_COMPUTE, _TRAFFIC = "#3a9e9a", "#e2733a"
_SYMBOLS = {"matmul": "@", "add": "+", "subtract": "−", "multiply": "×", "divide": "÷"}
_ONLY_MOVE = ("constraint", "reshard", "device_put", "jit", "scan", "while", "cond", "shard_map")
_MOST_ENTRIES = 250
_MOST_LISTED = 30
_MOST_OPERANDS = 4
_LONGEST_LINE = 60


def _searched(step: Step) -> list[str]:
    kinds = (collective.kind for collective in step.collectives)
    names = (t.name for t in (*step.inputs, *step.outputs) if step.flops or step.collectives)
    return list(filter(None, (step.module, step.source, step.code, step.op, *kinds, *names)))


def matching_steps(steps: Sequence[Step], match: Match | None) -> list[Step]:
    pattern = name_pattern(match or "")
    return [step for step in steps if any(map(pattern.search, _searched(step)))]


def flow_page(program: Program, findings: Sequence[Finding], match: Match | None) -> Page:
    moved = sum(collective.total_nbytes for collective in program.collectives)
    summary = (
        f"mesh {program.mesh}" if program.mesh else "one device",
        words.count(len(program.steps), "op"),
        words.count(len(program.collectives), "collective"),
        f"moving {words.size(moved)} a device",
    )
    steps = matching_steps(program.steps, match)
    rows = FlowRows(program, opens=len(program.collectives) == 1)
    groups, left_out = _groups(program, fold_steps(steps), rows)
    blocks = [notices(findings, tick(program)), *_balance(program)]
    blocks += [muted("Below are only the steps that match.")] if match is not None else []
    blocks.append(rows.table(groups, controls=len(steps) > 1) if steps else Line.of("No op runs."))
    if left_out:
        blocks.append(muted(f"{left_out:,} later ops are left out; narrow the view with match=."))
    return Page(program.title, summary, (*blocks, caveat(program)), has_flow=True)


def _balance(program: Program) -> list[Block]:
    """Which of the two limits the call, if each could hide behind the other."""
    if not program.chip:
        return []
    compute, traffic = compute_seconds(program), traffic_seconds(program)
    longer = max(compute, traffic) or 1
    limit = "Communication" if traffic > compute else "Compute"
    bars = (
        Bar(((seconds / longer, color),), f"{words.duration(seconds)} of {what}", width=160)
        for seconds, color, what in (
            (compute, _COMPUTE, "matmuls"),
            (traffic, _TRAFFIC, "collectives"),
        )
    )
    verdict = f"{limit} limits it on {words.one(program.chip.name)}."
    return [Stack((Line.of(Span(verdict, "strong")), *bars))] if compute or traffic else []


def _groups(program: Program, passages: list[Passage], rows: "FlowRows") -> tuple[list[Group], int]:
    groups, drawn, left_out = [], 0, 0
    has_backward, is_past = any(step.phase == "backward" for step in program.steps), False
    for passage in passages:
        for number, ((phase, scopes), run) in enumerate(groupby(passage.entries, _place)):
            entries = list(run)
            shown = entries[: max(0, _MOST_ENTRIES - drawn)]
            drawn += len(shown)
            left_out += passage.repeats * sum(len(entry.steps) for entry in entries[len(shown) :])
            is_past = is_past or phase == "backward"
            title = "after the backward pass" if is_past and phase == "forward" else phase
            count = entries[0].steps[0].count
            told = passage._replace(repeats=1) if number and passage.label else passage
            heading = _heading(title if has_backward else "", told, scopes, count)
            if shown:
                groups.append(Group(heading, tuple(row for e in shown for row in rows.of(e))))
    return groups, left_out


def _place(entry: StepRun) -> tuple[str, tuple[Scope, ...]]:
    return entry.steps[0].phase, entry.steps[0].scopes


def _heading(
    phase: str, passage: Passage, scopes: Sequence[Scope], count: int | None
) -> Line | None:
    spans = [Span(" · ".join(filter(None, (phase, passage.label))), "strong")]
    if passage.repeats > 1:
        what = "identical layers" if passage.label else "times in a row"
        spans.append(Span(f"{passage.repeats:,} {what}, drawn once", "muted"))
    for scope in scopes:
        branch = "" if scope.branch is None else f"branch {scope.branch} of the "
        at = f" at {scope.source}" if scope.source else ""
        spans.append(Span(f"in {branch or 'the '}{scope.kind}{at}"))
    if any(scope.kind in ("scan", "while") for scope in scopes):
        passes = "as many passes as the data ask for" if count is None else f"{count:,} passes"
        spans.append(Span(f"{passes}, drawn once", "muted"))
    line = Line.of(*spans)
    return line if line.spans else None


class FlowRows:
    """Makes the rows of one view, which share a legend and a scale of time."""

    def __init__(self, program: Program, opens: bool = False) -> None:
        self._program, self._opens = program, opens
        placed = (t.placement.mesh for step in program.steps for t in step.outputs)
        mesh = program.mesh or next(filter(None, placed), None)
        self._legend = Legend([mesh] if mesh else [])
        self._grids = GridMaker(self._legend, most=8 if self._legend.size <= 8 else 4, room=12)
        times = [*(s.seconds for s in program.steps), *(c.seconds for c in program.collectives)]
        self._longest = max(filter(None, times), default=1)

    def table(self, groups: Sequence[Group], controls: bool = False) -> Table:
        columns = (Column("source"), Column("what happens"), Column("on a device"))
        return Table(columns, tuple(groups), controls, is_flow=True)

    def of(self, entry: StepRun) -> list[Row]:
        step = entry.steps[0]
        rows = [self._quiet(entry.steps)] if entry.is_quiet else list(self._rows(step))
        source = _quiet_source(entry.steps) if entry.is_quiet else _source(step)
        names = literal_names(
            [" ".join(dict.fromkeys(w for s in entry.steps for w in _searched(s)))]
        )
        return [
            replace(
                row,
                cells=(Line.of() if number else source, *row.cells),
                names=names,
                flagged=bool(step.collectives),
                phase=step.phase,
                continues=number > 0,
            )
            for number, row in enumerate(rows)
        ]

    def _rows(self, step: Step) -> Iterator[Row]:
        own = _first_copy(step)
        first = [c for c in own if c.movement.operand is not None]
        then = [c for c in own if c.movement.operand is None]
        yield from (self._collective(step, each) for each in first)
        is_only_move = step.op in _ONLY_MOVE and _keeps_shape(step)
        is_only_move |= any(each.movement.is_written for each in step.collectives)
        if not (step.collectives and (is_only_move or not step.outputs)):
            yield self._op(step, first, then)
        yield from (self._collective(step, each) for each in then)

    def _op(self, step: Step, first: list[Collective], then: list[Collective]) -> Row:
        """With its operands as they are once they have moved, and its result before it does."""
        inputs, outputs = list(step.inputs), list(step.outputs)
        remarks = {number: Span("as moved earlier", "muted") for number, _ in step.reused}
        # A permute that brings only a neighbour's edge leaves the operand where it is.
        whole = (c.movement for c in first if c.movement.after or c.kind != "collective-permute")
        moved = [(movement.operand, movement.after) for movement in whole]
        for number, after in (*step.reused, *moved):
            for each, tensor in enumerate(step.inputs if number is not None else ()):
                if each == number or (not step.flops and tensor == step.inputs[number or 0]):
                    inputs[each] = _placed_as(tensor, after)
        if then and outputs and (then[0].movement.before or then[0].kind != "collective-permute"):
            outputs[0] = _placed_as(outputs[0], then[0].movement.before)
        terms: list[Block] = [
            self._operand(tensor, remarks.get(number))
            for number, tensor in enumerate(inputs[:_MOST_OPERANDS])
        ]
        symbol = _SYMBOLS.get(step.op) if len(inputs) == 2 else None
        if symbol:
            terms.insert(1, Line.of(Span(symbol, "strong")))
        if len(inputs) > _MOST_OPERANDS:
            terms.append(muted(f"and {len(inputs) - _MOST_OPERANDS:,} more"))
        terms.append(Line.of(Span("→" if symbol else f"{step.op} →", "strong")))
        terms += map(self._operand, outputs[:_MOST_OPERANDS])
        cost = self._cost(step.seconds, _COMPUTE, words.flops(step.flops) if step.flops else "")
        return Row((Stack((Equation(tuple(terms)), *_remarks(step))), cost))

    def _collective(self, step: Step, collective: Collective) -> Row:
        movement, mesh = collective.movement, self._program.mesh
        kind = "all-reduce and slice" if movement.is_scattered else collective.kind
        over = f" over {'·'.join(collective.axes)}" if collective.axes else ""
        arrow = Line.of(Span(f"{kind}{over}{' →' if movement.after else ''}", "move"))
        sides = [
            self._operand(each) if each else None for each in (movement.before, movement.after)
        ]
        buffer = muted(f"{words.array(collective.dtype, collective.shape)} on each device")
        terms = (sides[0], arrow, sides[1] or buffer)
        why = Line.of(
            collective.reason, _as_gradient(step, collective), Span(collective.note, "note")
        )
        cost = self._cost(collective.seconds, _TRAFFIC, words.size(collective.nbytes))
        return Row(
            (Stack((Equation(tuple(filter(None, terms))), why)), cost),
            detail=exchange(collective, mesh, self._legend) if mesh else None,
            open=self._opens,
            is_tinted=True,
        )

    def _operand(self, tensor: TensorLayout, remark: Span | None = None) -> Operand:
        terms = [
            span
            for op, axes in tensor.placement.pending.items()
            for span in (
                Span(f"partial {'sums' if op == SUM else op} over", "muted"),
                Span("·".join(axes), "axis"),
            )
        ]
        lines = (
            Line.of(Span(words.tail(tensor.name), "code"), remark),
            Line.of(*shape_line(tensor).spans[:-1]),
            Line.of(*terms),
        )
        return Operand(
            replace(self._grids.small(_as_matrix(tensor)), footnote=""),
            tuple(line for line in lines if line.spans),
        )

    def _cost(self, seconds: float | None, color: str, amount: str) -> Block:
        if seconds is None:
            return muted(amount)
        bar = Bar(((seconds / self._longest, color),), words.duration(seconds), width=40)
        return Stack((bar, muted(amount)))

    def _quiet(self, steps: Sequence[Step]) -> Row:
        last = next((step.outputs[0] for step in reversed(steps) if step.outputs), None)
        layouts = {t.placement for step in steps for t in step.outputs if t.shape}
        is_elementwise = all(map(keeps_layout, steps)) and len(layouts) == 1
        noun = words.count(len(steps), "elementwise op" if is_elementwise else "op")
        verb = "keep the layout" if is_elementwise else "move no data"
        text = f"{noun} {verb if len(steps) > 1 else verb.replace(' ', 's ', 1)}"
        ending = (Span("→", "muted"), *shape_line(last).spans) if last and last.shape else ()
        lines = [_listed(step) for step in steps[:_MOST_LISTED]]
        if len(steps) > _MOST_LISTED:
            rest = Counter(step.op for step in steps[_MOST_LISTED:])
            lines.append(muted(f"and {rest.total():,} more: {words.some(list(rest), 8)}"))
        return Row((Line.of(Span(text, "muted"), *ending), Line.of()), detail=Stack(tuple(lines)))


def _first_copy(step: Step) -> Sequence[Collective]:
    """An unrolled scan has an op's collectives once for each copy of its body."""
    own = step.collectives
    if not step.count or all(each.count == step.count for each in own):
        return own
    return own[: max(1, sum(each.count or 1 for each in own) // step.count)]


def _placed_as(tensor: TensorLayout, other: TensorLayout | None) -> TensorLayout:
    """The other may lack dimensions of size 1. If it is another array, the layout is unknown."""
    if other and other.shape == tensor.shape:
        return replace(tensor, placement=other.placement)
    if other and other.shape == tuple(size for size in tensor.shape if size != 1):
        axes = iter(other.placement.spec)
        spec = tuple(() if size == 1 else next(axes, ()) for size in tensor.shape)
        return replace(tensor, placement=replace(other.placement, spec=spec))
    return replace(tensor, placement=UNKNOWN)


def _as_matrix(tensor: TensorLayout) -> TensorLayout:
    """A thumbnail has no room for panels, so the last sharded dimension runs across."""
    spec = tensor.placement.spec
    if len(spec) <= 2:
        return tensor
    sharded = [axes for axes in spec if axes]
    across = sharded.pop() if spec[-1] or len(sharded) > 1 else ()
    placement = replace(tensor.placement, spec=(sum(sharded, ()), across))
    return replace(tensor, shape=placement.splits, placement=placement)


def _keeps_shape(step: Step) -> bool:
    return len({tensor.shape for tensor in (*step.inputs, *step.outputs)}) == 1


def _listed(step: Step) -> Line:
    results = (f"{words.array(t.dtype, t.shape)} {_spec_text(t)}" for t in step.outputs[:2])
    return Line.of(Span(step.op, "strong"), ", ".join(results), Span(step.source, "muted"))


def _spec_text(tensor: TensorLayout) -> str:
    mesh = tensor.placement.mesh
    return tensor.placement.code if mesh and mesh.named else str(tensor.placement)


def _source(step: Step) -> Block:
    role = f"gradient of the {step.forward.op}" if step.forward else ""
    role = "recomputed" if step.is_recomputed else role
    lines = (
        Line.of(Span(words.tail(step.module or ""), "strong")),
        Line.of(Span("" if step.module else _shortened(step.code), "code")),
        Line.of(Span(step.source, "muted")),
        Line.of(Span(role, "muted")),
    )
    return Stack(tuple(line for line in lines if line.spans))


def _quiet_source(steps: Sequence[Step]) -> Block:
    first = steps[0]
    if first.code and not first.module and len({step.source for step in steps}) == 1:
        return Line.of(Span(_shortened(first.code), "code"))
    modules = dict.fromkeys(words.tail(step.module, 0) for step in steps if step.module)
    sources = dict.fromkeys(step.source for step in steps if step.source)
    return muted(words.some(list(modules or sources), 1))


def _shortened(code: str) -> str:
    return code if len(code) <= _LONGEST_LINE else f"{code[:_LONGEST_LINE]}…"


def _remarks(step: Step) -> Iterator[Line]:
    if step.primal:
        name, spec = step.primal.name or "its array", _spec_text(step.primal)
        yield Line.of(
            Span("gradient loses its sharding", "warning"),
            f"{name} is sharded as {spec}, but nothing here asks that of its gradient.",
        )
    if step.is_repeated:
        yield muted("Every device does all of it.")


def _as_gradient(step: Step, collective: Collective) -> str:
    if not (collective.movement.is_scattered or collective.kind == "reduce-scatter"):
        return ""
    forward = step.forward.collectives if step.forward else ()
    undoes = any(c.kind == "all-gather" and {*c.axes} & {*collective.axes} for c in forward)
    if collective.movement.is_scattered:
        gradient = ", the gradient of the forward all-gather" if undoes else ""
        return f"Each keeps a slice: a reduce-scatter{gradient}."
    is_told = collective.movement.is_written
    return "It is the gradient of the forward all-gather." if undoes and not is_told else ""


def difference(before: Program, after: Program, steps: tuple[Step | None, Step | None]) -> Block:
    """The first step at which two flows differ, as it is in each."""
    blocks: list[Block] = [Line.of(Span("The first step that differs", "strong"))]
    for title, program, step in zip(("before", "after"), (before, after), steps, strict=True):
        rows = FlowRows(program)
        if step is None:
            blocks.append(muted(f"The program {title} has ended by then."))
        else:
            heading = Line.of(Span(title, "strong"), f"step {program.steps.index(step):,}")
            blocks.append(rows.table([Group(heading, tuple(rows.of(StepRun((step,), False))))]))
    return Stack(tuple(blocks))
