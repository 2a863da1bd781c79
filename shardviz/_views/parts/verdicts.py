"""Draws an estimate: the verdict, and then memory and time by part."""

from collections.abc import Iterable, Mapping

from shardviz._core import words
from shardviz._core.estimate import OVER, Estimate
from shardviz._core.hardware import Chip
from shardviz._core.jobs import Job, Serving, Training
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
    Verdict,
    muted,
    swatch,
)
from shardviz._views.parts.memory_bars import PART_COLORS, stacked_bar

_WORK_COLORS = {"compute": "#3f9aa5", "recomputation": "#a5d0d6", "memory traffic": "#9d8fd6"}
_AXIS_COLORS = {"data": "#e3b23c", "model": "#dc6f3a", "expert": "#c9578f", "replica": "#a38456"}


def time_colors(parts: Iterable[str]) -> dict[str, str]:
    """The usual axes have colours of their own, and any others share those that are left."""
    named = {part: _AXIS_COLORS.get(part.removeprefix(OVER)) for part in parts}
    spare = [color for color in _AXIS_COLORS.values() if color not in named.values()]
    spare += ["#8fa1ba", "#b5b84f", "#6f7f5a"]
    colors = {part: color for part, color in _WORK_COLORS.items() if part in named}
    for part, color in named.items():
        colors.setdefault(part, color or (spare.pop(0) if len(spare) > 1 else spare[0]))
    return colors


def time_bar(
    time: Mapping[str, float], scale: float, colors: Mapping[str, str], text: str, width: int = 280
) -> Bar:
    whole = max(scale, sum(time.values()))
    parts = ((time[part] / whole, color) for part, color in colors.items() if part in time)
    return Bar(tuple(parts), text, width)


def described(job: Job) -> str:
    is_training = isinstance(job, Training)
    size = (
        f"{job.batch:,} × {job.length:,} tokens"
        if job.length
        else words.count(job.batch, "example")
    )
    return f"training on {size} a step" if is_training else f"serving {size}"


def settings(job: Job) -> str:
    if isinstance(job, Serving):
        return f"{words.dtype(job.cache_dtype)} KV cache" if job.cache_dtype else ""
    count = job.microbatches or 1
    return f"remat {job.remat}" + (f", {count} microbatches" if count > 1 else "")


def verdict(estimate: Estimate, devices: int) -> Verdict:
    peak, capacity = words.size(estimate.peak_nbytes), words.size(estimate.capacity)
    figures = [("Fits" if estimate.fits else "Doesn't fit", f"{peak} of {capacity}")]
    if estimate.fits and estimate.seconds and estimate.tokens_per_second:
        generates, rate = "cache" in estimate.memory, estimate.tokens_per_second
        unit = (
            "examples/s" if estimate.tokens == estimate.job.batch and not generates else "tokens/s"
        )
        figures.append((words.duration(estimate.seconds), "a token" if generates else "a step"))
        if estimate.first_token_seconds:
            figures.append((words.duration(estimate.first_token_seconds), "to the first token"))
        if devices > 1:
            unit += f", {words.rate(rate / devices)} a device"
        figures.append((words.rate(rate), unit))
        if isinstance(estimate.job, Training):
            figures.append((f"{estimate.mfu:.0%}", "MFU"))
    if estimate.largest_batch:
        figures.append((f"{estimate.largest_batch:,}", "is the largest batch"))
    return Verdict(estimate.fits, tuple(figures), f"{estimate.limit} Estimated, not measured.")


def by_part(estimate: Estimate, chip: Chip) -> Block:
    scale = max(estimate.peak_nbytes, estimate.capacity)
    memory: list[Block] = [
        muted(f"peak memory on {words.one(chip.name)}; the line is its limit"),
        stacked_bar(estimate.memory, scale, estimate.capacity),
        *(
            swatch(f"{words.part(part)} {words.size(estimate.memory[part])}", color)
            for part, color in PART_COLORS.items()
            if part in estimate.memory
        ),
    ]
    if not estimate.seconds:
        return Stack(tuple(memory))
    colors = time_colors(estimate.time)

    def entry(part: str) -> Bar:
        hidden = estimate.hidden.get(part)
        more = f", and {words.duration(hidden)} hidden" if hidden else ""
        return swatch(f"{part} {words.duration(estimate.time[part])}{more}", colors[part])

    heading = muted("time of a step" + (", if it fitted" if not estimate.fits else ""))
    time: tuple[Block, ...] = (heading, time_bar(estimate.time, 0, colors, ""), *map(entry, colors))
    return Beside((Stack(tuple(memory)), Stack(time)))


def remarks(estimate: Estimate) -> list[Block]:
    chosen = [
        f"{name}={getattr(estimate.job, name)!r}".replace("'", '"') for name in estimate.chosen
    ]
    why = "the fastest that fits" if estimate.fits else "which needs the least memory"
    lines = [f"shardviz chose {' and '.join(chosen)}, {why}."] if chosen else []
    return [muted(line) for line in (*lines, *estimate.assumptions)]


def comparison(before: Estimate | None, after: Estimate | None) -> list[Block]:
    """Two estimates side by side, unless they are equal."""
    if before == after:
        return []
    sides = [_figures(each) if each else {} for each in (before, after)]
    rows = []
    for name in sorted(sides[0] | sides[1], key=lambda name: name[0]):
        (old, was), (new, now) = (side.get(name, (0, "–")) for side in sides)
        change = f"{new / old - 1:+.0%}".replace("-", "−") if old and new and was != now else ""
        label = Span(name[1], "strong" if name[0] % 2 == 0 else "")
        rows.append(
            Row((Line.of(label), *map(muted if name[0] < 0 else Line.of, (was, now, change))))
        )
    columns = Column("estimate"), *(Column(title, True) for title in ("before", "after", "change"))
    return [Table(columns, (Group(None, tuple(rows)),))]


def _figures(estimate: Estimate) -> dict[tuple[int, str], tuple[float, str]]:
    """By section and name, each figure and its text. An odd section details the one before."""
    job, seconds = estimate.job, estimate.seconds
    figures: dict[tuple[int, str], tuple[float, str]] = {
        (-2, "job"): (0, described(job)),
        (-1, "settings"): (0, settings(job) or "–"),
        (0, "fits"): (0, f"{'yes' if estimate.fits else 'no'}, of {words.size(estimate.capacity)}"),
        (2, "peak memory"): (estimate.peak_nbytes, words.size(estimate.peak_nbytes)),
    }
    figures |= {(3, part): (n, words.size(n)) for part, n in estimate.memory.items()}
    if seconds and (rate := estimate.tokens_per_second):
        figures[4, "time of a step"] = seconds, words.duration(seconds)
        figures |= {(5, part): (s, words.duration(s)) for part, s in estimate.time.items()}
        figures[6, "tokens a second"] = rate, words.rate(rate)
    return figures
