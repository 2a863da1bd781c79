"""The page for a search: the winner's verdict, and each mesh's memory and time."""

from collections.abc import Sequence
from typing import NamedTuple

from shardviz._core import words
from shardviz._core.estimate import OVER, Estimate, Option
from shardviz._core.finding import Finding
from shardviz._core.hardware import Chip
from shardviz._core.jobs import Job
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
    swatch,
)
from shardviz._views.parts import verdicts
from shardviz._views.parts.memory_bars import PART_COLORS, stacked_bar
from shardviz._views.parts.notices import notices

NOT_SEARCHED = "Pipeline and context parallelism are not searched."
_MOST_FITTING, _MOST_ROWS = 6, 8
_BAR_WIDTH = 170
_AS_FAST = 0.01


class Standing(NamedTuple):
    option: Option
    settings: str
    memory: Block
    time: Block
    rate: str


def ranking_page(
    title: str,
    job: Job,
    chip: Chip,
    options: Sequence[Option],
    matching: Sequence[Option],
    findings: Sequence[Finding],
    is_fewest: bool,
) -> Page:
    best, shown = options[0], shortlist(matching)
    hardware = f"{best.devices:,} × {chip.name}" + (
        ", the fewest that hold it" if is_fewest else ""
    )
    fitting = sum(option.estimate.fits for option in options)
    summary = (
        verdicts.described(job),
        hardware,
        f"{fitting:,} of {len(options):,} choices fit",
    )
    rows = tuple(
        Row(
            (
                Stack((Line.of(Span(each.option.mesh, "strong")), muted(each.settings))),
                *(each.memory, each.time, Line.of(each.rate)),
            )
        )
        for each in entries(shown, best.estimate)
    )
    first = "mesh, the fastest first" if fitting else "mesh, the closest first"
    columns = *map(Column, (first, "peak memory", "time of a step")), Column("tokens/s", True)
    left_out = f"{len(shown)} of the {len(options):,} choices are shown, and the ranking has all. "
    blocks = (
        verdicts.verdict(best.estimate, best.devices),
        notices(findings, ""),
        Table(columns, (Group(None, rows),)),
        legend(shown),
        Stack(
            (
                muted((left_out if len(shown) < len(options) else "") + NOT_SEARCHED),
                *map(muted, best.estimate.assumptions),
            )
        ),
    )
    return Page(title, summary, blocks)


def shortlist(options: Sequence[Option]) -> list[Option]:
    """The best of each way to shard the work, then of other meshes, and some that don't fit."""

    def split(option: Option) -> tuple[object, ...]:
        return tuple((axis, n) for axis, n in option.axes if axis in ("model", "expert"))

    def firsts(among: Sequence[Option], most: int) -> list[Option]:
        by_split = {split(option): option for option in reversed(among)}
        by_mesh = {option.axes: option for option in reversed(among)}
        order = {id(option): number for number, option in enumerate(among)}
        groups = (sorted(map(order.__getitem__, map(id, g.values()))) for g in (by_split, by_mesh))
        numbers = list(dict.fromkeys(number for group in groups for number in group))
        return [among[number] for number in sorted(numbers[:most])]

    fitting = firsts([option for option in options if option.estimate.fits], _MOST_FITTING)
    others = [option for option in options if not option.estimate.fits]
    return fitting + firsts(others, 2 if fitting else _MOST_ROWS)


def entries(options: Sequence[Option], best: Estimate) -> list[Standing]:
    fitting = [option.estimate for option in options if option.estimate.fits]
    colors = verdicts.time_colors(part for each in fitting for part in each.time)
    # One hopeless mesh mustn't shrink the others' bars to nothing.
    longest = min(max((e.seconds or 0 for e in fitting), default=0), 3 * (best.seconds or 0))
    largest = min(max(option.estimate.peak_nbytes for option in options), 1.5 * best.peak_nbytes)
    scale = round(max(largest, 1.15 * best.capacity))

    def entry(option: Option) -> Standing:
        found, zero = option.estimate, f"ZeRO-{option.zero}" if option.zero != 3 else ""
        size, seconds = words.size(found.peak_nbytes), found.seconds or 0
        memory = stacked_bar(found.memory, scale, found.capacity, size, _BAR_WIDTH)
        settings = ", ".join(filter(None, (zero, verdicts.settings(found.job))))
        if not found.fits:
            part = max(found.memory, key=found.memory.__getitem__)
            reason = muted(f"{part} {words.size(found.memory[part])}")
            return Standing(option, settings, memory, Stack((_DOES_NOT_FIT, reason)), "–")
        time = verdicts.time_bar(found.time, longest, colors, words.duration(seconds), _BAR_WIDTH)
        rate = words.rate(found.tokens_per_second or 0)
        return Standing(
            option, settings, memory, Stack((time, muted(_why_slower(found, best)))), rate
        )

    return list(map(entry, options))


_DOES_NOT_FIT = Line.of(Span("doesn't fit", "warning"))


def _why_slower(loser: Estimate, best: Estimate) -> str:
    if loser == best or not (loser.seconds and best.seconds):
        return "the fastest" if loser == best else ""
    if (lag := loser.seconds / best.seconds - 1) < _AS_FAST:
        return "about as fast"
    part = max(loser.time, key=lambda part: loser.time[part] - best.time.get(part, 0))
    causes = {"compute": "repeats work", "recomputation": "recomputes more"}
    cause = f"waits for {part.removeprefix(OVER)}" if part.startswith(OVER) else f"more {part}"
    longer = f"{lag:.0%} longer" if lag < 1 else f"{lag + 1:.1f}× as long"
    return f"{longer}: {causes.get(part, cause)}"


def legend(options: Sequence[Option]) -> Block:
    held = {part for option in options for part in option.estimate.memory}
    held = {"temporaries" if part == "logits" else part for part in held}
    fitting = (option.estimate for option in options if option.estimate.fits)
    colors = verdicts.time_colors(part for each in fitting for part in each.time)
    memory = [
        swatch(words.part(part), color) for part, color in PART_COLORS.items() if part in held
    ]
    time = [swatch(part.replace(OVER, "waiting for "), color) for part, color in colors.items()]
    lines: list[tuple[Block, ...]] = [
        (muted("memory"), *memory, muted("│ the limit")),
        (muted("time"), *time),
    ]
    return Stack(tuple(Beside(line, is_legend=True) for line in lines if len(line) > 1))
