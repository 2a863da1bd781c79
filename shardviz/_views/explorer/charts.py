"""The explorer's two charts, as SVG that takes the page's text colour."""

import math
from collections.abc import Mapping, Sequence

from shardviz._core import words
from shardviz._core.estimate import OVER, Estimate
from shardviz._views.page import Beside, Block, Line, Span, muted, swatch
from shardviz._views.parts.memory_bars import PART_COLORS
from shardviz._views.render import html

_WIDTH, _HEIGHT = 460, 170
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 448, 18, 148
_BLUE, _RED = "#3b8ae0", "#d9453a"
_MOVING = ("activations", "gathered weights", "logits", "temporaries")
Point = tuple[float, float]


def _place(x: float, y: float) -> Point:
    """From shares of the plot's width and height."""
    return round(_LEFT + x * (_RIGHT - _LEFT), 1), round(_BOTTOM - y * (_BOTTOM - _TOP), 1)


def _text(point: Point, text: str, anchor: str = "middle", dx: int = 0, dy: int = 0) -> str:
    x, y = _place(*point)
    return f'<text x="{x + dx}" y="{y + dy}" text-anchor="{anchor}">{html.escape(text)}</text>'


def _shape(kind: str, points: Sequence[Point], look: str) -> str:
    listed = " ".join("{},{}".format(*_place(*point)) for point in points)
    return f'<{kind} points="{listed}" {look}/>'


def _level(y: float, label: str, look: str = 'opacity="0.25"') -> str:
    line = _shape("polyline", [(0, y), (1, y)], f'stroke="currentColor" {look}')
    return line + _text((0, y), label, "end", -5, 4)


def _chart(title: str, marks: Sequence[str], legend: Sequence[Block]) -> str:
    size = f'viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{title}"'
    heading = html.rows([Line.of(Span(title, "strong"))])
    key = html.rows([Beside(tuple(legend), is_legend=True)])
    return f"<div>{heading}<svg {size}>{''.join(marks)}</svg>{key}</div>"


def side_by_side(*charts: str) -> str:
    return f'<div class="shardviz"><div class="sv-charts">{"".join(charts)}</div></div>'


def memory_through_a_step(estimate: Estimate) -> str:
    steady = {part: n for part, n in estimate.memory.items() if part not in _MOVING}
    top, moments = max(estimate.peak_nbytes, estimate.capacity), estimate.moments
    layers = {part: [nbytes] * len(moments) for part, nbytes in steady.items()}
    layers["activations"] = [moment.activations for moment in moments]
    layers["temporaries"] = [moment.temporaries for moment in moments]
    layers = {part: layers[part] for part in PART_COLORS if any(layers.get(part, ()))}
    marks, below = [], [(moment.position, 0.0) for moment in moments]
    for part, sizes in layers.items():
        above = [(x, y + nbytes / top) for (x, y), nbytes in zip(below, sizes, strict=True)]
        marks.append(_shape("polygon", [*above, *reversed(below)], f'fill="{PART_COLORS[part]}"'))
        below = above
    limit = estimate.capacity / top
    marks += [
        _level(0, "0"),
        _level(limit, words.size(estimate.capacity), 'stroke-dasharray="4 3"'),
    ]
    x, y = max(below, key=lambda point: point[1])
    offset = -5 if y > limit or limit - y > 0.14 else round((y - limit) * (_BOTTOM - _TOP)) - 5
    marks.append(_text((max(x, 0.12), y), f"peak {words.size(estimate.peak_nbytes)}", dy=offset))
    named = [moment for moment in moments if moment.name]
    for moment, end in zip(named, [*(each.position for each in named[1:]), 1], strict=True):
        anchor = "end" if moment.position > 0.9 else "middle"
        middle = end if anchor == "end" else (moment.position + end) / 2
        marks.append(_text((middle, 0), moment.name, anchor, dy=16))
    key = [swatch(words.part(part), PART_COLORS[part]) for part in layers]
    return _chart("Memory through one step", marks, [*key, muted("┄ the limit")])


def speed_by_devices(best: Mapping[int, Estimate], devices: int, own: Estimate) -> str:
    """`best` has the best estimate for each number of devices, and `own` is that of the plan."""
    low, high = math.log2(min(devices, *best)) - 0.5, math.log2(max(devices, *best)) + 0.5

    def rate(count: int, estimate: Estimate) -> float:
        return (estimate.tokens_per_second or 0) / count if estimate.fits else 0

    top = max(rate(devices, own), *(rate(*pair) for pair in best.items()))

    def point(count: int, estimate: Estimate) -> Point:
        return (math.log2(count) - low) / (high - low), rate(count, estimate) / (top or 1)

    marks, half = [_level(0, "0")], 0.5 / (high - low)
    if top:
        marks.append(_level(1, words.rate(top)))
    line = [point(count, estimate) for count, estimate in best.items() if estimate.fits]
    for count, estimate in best.items():
        x, y = point(count, estimate)
        marks.append(_text((x, 0), f"{count:,}", dy=16))
        if not estimate.fits:
            corners = [(x - half, 0), (x + half, 0), (x + half, 1), (x - half, 1)]
            marks.append(_shape("polygon", corners, f'fill="{_RED}" opacity="0.16"'))
            marks.append(_text((x, 0.5), "won't fit"))
            continue
        left, down = _place(x, y)
        marks.append(f'<circle cx="{left}" cy="{down}" r="3" fill="{_BLUE}"/>')
        waited = sum(seconds for part, seconds in estimate.time.items() if part.startswith(OVER))
        if waited > (estimate.seconds or 0) / 4:
            marks.append(_text((x, y), "waits", dy=18 if y > 0.2 else -8))
    marks.append(_shape("polyline", line, f'fill="none" stroke="{_BLUE}" stroke-width="2"'))
    if own.fits:
        left, down = _place(*point(devices, own))
        marks.append(f'<circle cx="{left}" cy="{down}" r="6" fill="none" stroke="currentColor"/>')
    key = (
        swatch("at the best mesh", _BLUE),
        muted("○ this plan"),
        muted("waits: over 25% of a step, for the network"),
    )
    return _chart("Tokens a second on each device, by the number of devices", marks, key)
