"""The chart of every data × model mesh for one number of devices."""

from collections import Counter
from collections.abc import Callable

import ipywidgets as widgets

from shardviz._explorer.settings import Settings, Subject
from shardviz._plan.meshes import factorisations
from shardviz._records import words
from shardviz._records.chips import chip_of
from shardviz._records.errors import ShardingError
from shardviz._views import html
from shardviz._views.budget import stacked_bar
from shardviz._views.page import Block, muted

_ROW_PIXELS = 22
_WIDEST_RATIO = 8


class Chart:
    """A button for each mesh, beside a bar of the memory that it takes on a device."""

    def __init__(self, pick: Callable[[Settings], None]) -> None:
        self._pick = pick
        self._options: list[Settings] = []
        self._pool: list[widgets.Button] = []  # reused, since making a widget is slow
        self._buttons = widgets.VBox(layout={"flex": "none"})
        self._bars = widgets.HTML(layout={"margin": "0 0 0 8px", "flex": "1"})
        self.widget = widgets.HBox([self._buttons, self._bars])

    def draw(self, subject: Subject, current: Settings) -> None:
        options = list(map(current.on, factorisations(current.sizes)))
        if options != self._options:
            self._options = options
            self._bars.value = html.rows(_bars(subject, options), _ROW_PIXELS)
        while len(self._pool) < len(options):
            size = {"width": "200px", "height": f"{_ROW_PIXELS - 2}px", "margin": "1px 2px"}
            button = widgets.Button(layout=size)
            button.add_class("shardviz-pick")
            button.on_click(lambda clicked: self._pick(self._options[self._pool.index(clicked)]))
            self._pool.append(button)
        for button, option in zip(self._pool, options, strict=False):
            button.description = " × ".join(f"{name}={size}" for name, size in option.axes)
            button.button_style = "primary" if option == current else ""
        self._buttons.children = self._pool[: len(options)]


def _bars(subject: Subject, options: list[Settings]) -> list[Block]:
    def measure(option: Settings) -> Counter[str] | None:
        try:
            return subject.device_bytes(option)
        except ShardingError:
            return None

    measured = list(map(measure, options))
    chip = None if options[0].chip is None else chip_of(options[0].chip)
    totals = [held.total() for held in measured if held] or [1]
    # One hopeless mesh mustn't shrink the others' bars to nothing.
    scale = max(min(max(totals), _WIDEST_RATIO * min(totals)), chip.memory if chip else 1)

    def bar(held: Counter[str] | None) -> Block:
        if held is None:
            return muted("a chosen split is impossible here")
        verdict = ", too much" if chip and held.total() > chip.memory else ""
        return stacked_bar(
            held, scale, chip.memory if chip else 0, words.size(held.total()) + verdict
        )

    return list(map(bar, measured))
