"""Boxes of text and rectangles that can be set beside and below one another, in points."""

import io
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from matplotlib.collections import PatchCollection
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.patches import Polygon
from matplotlib.textpath import text_to_path

from shardviz._records.words import printable
from shardviz._views.legend import INK

_POINTS_PER_INCH = 72
_MARGIN = 10
_MAX_PIXELS = 16_000


class Font(NamedTuple):
    size: float = 9
    color: str = INK
    bold: bool = False
    mono: bool = False

    @property
    def properties(self) -> FontProperties:
        family = "DejaVu Sans Mono" if self.mono else "DejaVu Sans"
        weight = "bold" if self.bold else "normal"
        return FontProperties(family=[family], weight=weight, size=self.size)


class Text(NamedTuple):
    text: str
    font: Font


class Fill(NamedTuple):
    width: float
    height: float
    color: str
    outline: str = "none"
    slant: tuple[float, float] | None = None
    """If given, only the diagonal band where x + y lies between these is filled."""


@dataclass(frozen=True)
class Box:
    width: float = 0
    height: float = 0
    marks: tuple[tuple[float, float, Text | Fill], ...] = ()


@lru_cache(maxsize=4096)
def label(text: str, font: Font) -> Box:
    text, height = printable(text), 1.35 * font.size
    if not text:
        return Box()
    width, _, _ = text_to_path.get_text_width_height_descent(text, font.properties, ismath=False)
    # Hinting widens drawn text a little.
    return Box(1.035 * width, height, ((0, font.size, Text(text, font)),))


def fill(width: float, height: float, color: str, outline: str = "none") -> Box:
    return Box(width, height, ((0, 0, Fill(width, height, color, outline)),))


def stripes(width: float, height: float, colors: Sequence[str], step: float = 5) -> Box:
    """Diagonal, as in the HTML: upright ones would look like a split of the columns."""
    starts = itertools.takewhile(lambda start: start < width + height, itertools.count(0.0, step))
    bands = (
        Fill(width, height, color, slant=(start, min(start + step, width + height)))
        for start, color in zip(starts, itertools.cycle(colors))
    )
    return Box(width, height, tuple((0, 0, band) for band in bands))


def arrange(placed: Iterable[tuple[float, float, Box]]) -> Box:
    boxes = list(placed)
    return Box(
        max((x + box.width for x, _, box in boxes), default=0),
        max((y + box.height for _, y, box in boxes), default=0),
        tuple((x + dx, y + dy, mark) for x, y, box in boxes for dx, dy, mark in box.marks),
    )


def side_by_side(boxes: Iterable[Box], gap: float = 0, centered: bool = False) -> Box:
    shown = [box for box in boxes if box.width]
    height, x, placed = max((box.height for box in shown), default=0), 0.0, []
    for box in shown:
        placed.append((x, centered * (height - box.height) / 2, box))
        x += box.width + gap
    return arrange(placed)


def stacked(boxes: Iterable[Box], gap: float = 0, centered: bool = False) -> Box:
    shown = [box for box in boxes if box.height]
    width, y, placed = max((box.width for box in shown), default=0), 0.0, []
    for box in shown:
        placed.append((centered * (width - box.width) / 2, y, box))
        y += box.height + gap
    return arrange(placed)


def flow(boxes: Iterable[Box], width: float, gap: float, centered: bool = False) -> Box:
    """Boxes side by side, wrapping at `width`."""
    rows: list[list[Box]] = [[]]
    for box in boxes:
        if rows[-1] and sum(b.width + gap for b in rows[-1]) + box.width > width:
            rows.append([])
        rows[-1].append(box)
    return stacked((side_by_side(row, gap, centered) for row in rows), gap / 2)


def on_top(back: Box, front: Box) -> Box:
    offset = (back.width - front.width) / 2, (back.height - front.height) / 2
    return Box(back.width, back.height, arrange([(0, 0, back), (*offset, front)]).marks)


class _NotebookFigure(Figure):
    """Displays itself without pyplot, which would also keep it alive."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", metadata={"Software": None})
        return buffer.getvalue()


def _corners(mark: Fill) -> list[tuple[float, float]]:
    width, height = mark.width, mark.height
    low, high = mark.slant or (0, width + height)
    stops = sorted({low, high, *(edge for edge in (width, height) if low < edge < high)})
    upper = [(min(stop, width), max(0, stop - width)) for stop in stops]
    return upper + [(max(0, stop - height), min(stop, height)) for stop in reversed(stops)]


def to_figure(box: Box) -> Figure:
    width, height = box.width + 2 * _MARGIN, box.height + 2 * _MARGIN
    inches = width / _POINTS_PER_INCH, height / _POINTS_PER_INCH
    figure = _NotebookFigure(inches, dpi=min(110, _MAX_PIXELS / max(inches)), facecolor="white")
    axes = figure.add_axes((0, 0, 1, 1))
    axes.set(xlim=(-_MARGIN, width - _MARGIN), ylim=(height - _MARGIN, -_MARGIN))
    axes.set_axis_off()
    rectangles = []
    for x, y, mark in box.marks:
        if isinstance(mark, Fill):
            corners = [(x + dx, y + dy) for dx, dy in _corners(mark)]
            rectangles.append(Polygon(corners, fc=mark.color, ec=mark.outline, lw=0.5))
        else:
            font = mark.font
            axes.text(x, y, mark.text, font=font.properties, color=font.color, parse_math=False)
    axes.add_collection(PatchCollection(rectangles, match_original=True))
    return figure
