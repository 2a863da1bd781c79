"""The meshes that there are to choose from, each with a button that takes it."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import ipywidgets as widgets

from shardviz._core import words
from shardviz._core.errors import ShardingError
from shardviz._core.estimate import Option
from shardviz._planner.mesh_choices import factorisations
from shardviz._views.explorer.controls import show
from shardviz._views.explorer.outcomes import Planned
from shardviz._views.explorer.state import BY_ZERO
from shardviz._views.page import Beside, Block, Line, Stack, muted, swatch
from shardviz._views.pages import ranking_page
from shardviz._views.parts.memory_bars import PART_COLORS, stacked_bar
from shardviz._views.render import html

Axes = tuple[tuple[str, int], ...]
_WIDEST_RATIO = 8
_HEADS = ("settings", "peak memory", "time of a step", "tokens/s")


class Offer(NamedTuple):
    axes: Axes
    zero: int | None
    """None keeps the strategy."""
    cells: str
    is_taken: bool = False

    @property
    def label(self) -> str:
        return words.printable(" × ".join(f"{axis}={size}" for axis, size in self.axes))


class Offers(NamedTuple):
    heading: str = ""
    heads: str = ""
    rows: Sequence[Offer] = ()
    legend: str = ""


def offers_for(outcome: Planned) -> Offers:
    if outcome.terms.job is None:
        return _by_weights(outcome)
    searcher, state = outcome.reading.searcher(), outcome.reading.state
    ranked = searcher.ranked(state.devices) if searcher else []
    if not ranked:
        return Offers()
    # A click takes a mesh at its best settings, so only those are offered.
    best: dict[Axes, Option] = {}
    for option in (candidate.option for candidate in ranked):
        best.setdefault(option.axes, option)
    own = _without_ones(outcome.sizes.items())

    def is_taken(option: Option) -> bool:
        stages = [option.zero] if "data" in dict(own) else BY_ZERO
        is_same = state.strategy in map(BY_ZERO.get, stages)
        return is_same and _without_ones(option.axes) == own

    everything = [candidate.option for candidate in ranked]
    shown = [*ranking_page.shortlist(list(best.values())), *[*filter(is_taken, everything)][:1]]
    options = [option for option in everything if any(option.estimate is s.estimate for s in shown)]
    rows = []
    for each in ranking_page.entries(options, options[0].estimate):
        cells = html.columns(
            [
                Stack(tuple(map(muted, each.settings.rsplit(", ", 1)))),
                each.memory,
                each.time,
                Line.of(each.rate),
            ]
        )
        rows.append(Offer(each.option.axes, each.option.zero, cells, is_taken(each.option)))
    remark = ranking_page.NOT_SEARCHED
    if state.overrides:
        remark += " These rows leave out the tensors that you have set by hand."
    heading = f"mesh, the {'fastest' if options[0].estimate.fits else 'closest'} first"
    legend = html.rows([ranking_page.legend(options), muted(remark)])
    return Offers(heading, html.columns(list(map(muted, _HEADS))), rows, legend)


def _without_ones(axes: Iterable[tuple[str, int]]) -> Axes:
    return tuple((axis, size) for axis, size in axes if size > 1)


def _by_weights(outcome: Planned) -> Offers:
    subject, meshes = outcome.subject, factorisations(outcome.sizes)
    samples, capacity = (
        subject.samples(outcome.plan),
        outcome.plan.chip.memory if outcome.plan.chip else 0,
    )

    def measure(sizes: dict[str, int]) -> Counter[str] | None:
        whole = dict(outcome.reading.state.choosing(sizes).anchor)
        try:
            return subject.device_bytes(
                samples, whole, outcome.reading.sharder(whole), outcome.terms
            )
        except ShardingError:
            return None

    measured = list(map(measure, meshes))
    totals = [held.total() for held in measured if held] or [1]
    # One hopeless mesh mustn't shrink the others' bars to nothing.
    scale = max(min(max(totals), _WIDEST_RATIO * min(totals)), capacity, 1)

    def bar(held: Counter[str] | None) -> Block:
        if held is None:
            return muted("a chosen sharding is impossible here")
        verdict = ", too much" if 0 < capacity < held.total() else ""
        return stacked_bar(held, scale, capacity, words.size(held.total()) + verdict, 240)

    rows = [
        Offer(tuple(sizes.items()), None, html.rows([bar(held)]), sizes == outcome.sizes)
        for sizes, held in zip(meshes, measured, strict=True)
    ]
    parts = {part for held in measured for part in held or ()}
    key: list[Block] = [
        swatch(words.part(part), color) for part, color in PART_COLORS.items() if part in parts
    ]
    legend = Beside((*key, *([muted("│ the chip's limit")] if capacity else [])), is_legend=True)
    heads = html.rows([muted("memory on a device, without activations")])
    return Offers("mesh", heads, rows, html.rows([legend]))


class MeshList:
    def __init__(self, take: Callable[[dict[str, int], int | None], None]) -> None:
        self._take = take
        self._layouts = [
            widgets.Layout(flex_flow="row wrap", align_items="center"),
            widgets.Layout(flex="0 0 auto", width="auto", min_width="220px", height="24px"),
            widgets.Layout(flex="1 1 440px", min_width="0"),
        ]
        # A button never changes its meaning, so a click that comes late takes what it was made on.
        self._row = lru_cache(maxsize=256)(self._new_row)
        self._heading, self._legend = self._line(widgets.HTML()), widgets.HTML()
        self.widget = widgets.VBox()

    def _line(self, first: widgets.Widget) -> widgets.HBox:
        first.layout = self._layouts[1]
        cells = widgets.HTML(layout=self._layouts[2])
        return widgets.HBox([first, cells], layout=self._layouts[0]).add_class("shardviz-row")

    def _new_row(self, label: str, axes: Axes, zero: int | None) -> widgets.HBox:
        button = widgets.Button(description=label, layout=self._layouts[1])
        button.on_click(lambda _: self._take(dict(axes), zero))
        return self._line(button)

    def draw(self, offers: Offers) -> None:
        show(self.widget, bool(offers.rows))
        heading, heads = self._heading.children
        heading.value, heads.value = html.rows([muted(offers.heading)]), offers.heads
        rows = [self._row(offer.label, offer.axes, offer.zero) for offer in offers.rows]
        for row, offer in zip(rows, offers.rows, strict=True):
            button, cells = row.children
            button.button_style, cells.value = "primary" if offer.is_taken else "", offer.cells
        self._legend.value = offers.legend
        self.widget.children = [self._heading, *rows, self._legend]
