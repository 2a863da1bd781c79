"""The explorer: controls above the same HTML that `show` draws."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import ipywidgets as widgets

from shardviz._api.diff import diff
from shardviz._api.explorer.chart import Chart
from shardviz._api.explorer.choices import STRATEGIES, Choice, Subject
from shardviz._api.explorer.spec_editor import SpecEditor, dropdown, wrapping
from shardviz._api.layout import Layout
from shardviz._api.plan import sizes_of
from shardviz._records import words
from shardviz._records.bulk import collector_paused
from shardviz._records.chips import CHIPS
from shardviz._records.dtypes import dtype_name
from shardviz._records.mesh_sizes import axis_uses
from shardviz._records.placement import Spec
from shardviz._views import html
from shardviz._views.page import Line, Notice, Span

_DEVICE_COUNTS = [2**power for power in range(14)]
_SHOWN_LINES = 3
_FIRST_SHAPE = (1024, 4096)


def explore(
    model: Any = None,
    mesh: Any = "data=2, model=4",
    *,
    dtype: str | None = None,
    optimizer: str | None = None,
    chip: str | int | None = None,
) -> widgets.Widget:
    """Controls for planning a model, or with no model, a playground for one tensor.

    The arguments are those of `plan`, and set where the controls start. The widget's `layout_plan`,
    `sharder` and `code` follow the controls.
    """
    if optimizer is not None and not isinstance(optimizer, str):
        raise TypeError("explore takes optimizer='adam' or 'sgd'; for optax, use sv.plan.")
    axes = tuple(sizes_of(mesh).items())
    dtype = None if dtype is None else dtype_name(dtype)
    choice = Choice(axes, next(iter(STRATEGIES)), dtype, optimizer, chip)
    if model is None:  # start with an axis on each dimension, where they divide
        fitting = [(name,) for name, size in axes if _FIRST_SHAPE[0] % size == 0]
        choice = replace(choice, overrides=(("tensor", (*fitting, (), ())[:2]),))
    return Explorer(model, choice)


def _text(description: str, value: str, width: str) -> widgets.Text:
    look = {
        "style": {"description_width": "initial"},
        "layout": {"width": width, "margin": "2px 12px 2px 2px"},
    }
    return widgets.Text(value, description=description, continuous_update=False, **look)


def _optional(description: str, unset: str, values: Iterable[Any], value: Any) -> widgets.Dropdown:
    known = dict.fromkeys([*values, *filter(None, [value])])
    # "" stands for None, which a dropdown takes to mean that nothing is selected.
    return dropdown(description, [(unset, ""), *((str(v), v) for v in known)], value=value or "")


class Explorer(widgets.VBox):
    def __init__(self, model: Any, choice: Choice) -> None:
        super().__init__()
        self._syncing = False
        self._pinned: Layout | None = None
        self._shape = _text("shape", words.shape(_FIRST_SHAPE), "220px") if model is None else None
        self._subject = Subject.of_shape(self._shape.value) if self._shape else Subject(model)
        self._choice = choice
        self._devices = dropdown("devices", _DEVICE_COUNTS)
        self._mesh = _text("mesh", "", "260px")
        self._settings = {
            "strategy": dropdown("strategy", list(STRATEGIES)),
            "dtype": _optional(
                "dtype", "as is", ("float32", "bfloat16", "float8_e4m3fn"), choice.dtype
            ),
            "optimizer": _optional("optimizer", "none", ("sgd", "adam"), choice.optimizer),
            "chip": _optional("chip", "none", CHIPS, choice.chip),
        }
        self._pin = widgets.ToggleButton(description="pin to compare", layout={"width": "auto"})
        self._editor = SpecEditor(self._override)
        self._chart = Chart(
            lambda picked: self._attempt(lambda: self._apply(self._read(picked.sizes)))
        )
        self._problem, self._diff, self._view, self._code = (widgets.HTML() for _ in range(4))
        self._view.add_class("shardviz-live")
        self.children = self._arrange()
        self._apply(choice)

        for control in (self._mesh, *self._settings.values()):
            self._when_changed(control, lambda: self._apply(self._read()))
        self._when_changed(self._devices, lambda: self._apply(self._read(self._resized())))
        self._when_changed(self._pin, self._toggle_pin)
        if self._shape:
            self._when_changed(self._shape, self._reshape)

    @property
    def layout_plan(self) -> Layout:
        """The plan on view."""
        return self._plan

    @property
    def sharder(self) -> Any:
        """A sharder that gives this plan, ready for `sv.Mesh`."""
        return self._choice.sharder()

    @property
    def code(self) -> str:
        """Python that sets `sharder` and `plan`. A model given as an object is called `model`."""
        return self._choice.code(self._subject.code)

    def _arrange(self) -> list[widgets.Widget]:
        # An HTML widget runs no script, so an Output widget runs the one that all views share.
        script = {
            "output_type": "display_data",
            "data": {"text/html": html.script()},
            "metadata": {},
        }
        strategy, *others = self._settings.values()
        heading = Line.of(Span("memory on a device, for each data × model mesh", "muted"))
        return [
            wrapping(*filter(None, [self._shape]), self._devices, self._mesh, strategy),
            wrapping(*others, self._pin),
            self._editor.widget,
            self._problem,
            widgets.HTML(html.rows([heading])),
            self._chart.widget,
            self._diff,
            self._view,
            self._code,
            widgets.Output(outputs=(script,), layout={"height": "0", "overflow": "hidden"}),
        ]

    def _when_changed(self, control: widgets.Widget, action: Callable[[], None]) -> None:
        control.observe(lambda _: None if self._syncing else self._attempt(action), "value")

    def _attempt(self, action: Callable[[], None]) -> None:
        """Runs an action. If it is impossible, says why, and the last good view stays."""
        try:
            action()
            self._problem.value = ""
        except (ValueError, TypeError) as error:
            headline, *lines = str(error).replace(" Nothing was changed.", "").splitlines()
            more = f" And {len(lines) - _SHOWN_LINES:,} more." if len(lines) > _SHOWN_LINES else ""
            detail = "".join(f"{line.strip()}. " for line in lines[:_SHOWN_LINES]) + more
            notice = Notice(
                "error", "", headline, f"{detail} The last good plan is still shown.", ""
            )
            self._problem.value = html.rows([notice])

    def _read(self, sizes: dict[str, int] | None = None) -> Choice:
        sizes = sizes or sizes_of(self._mesh.value)
        kept = tuple(o for o in self._choice.overrides if sizes.keys() >= {*sum(o[1], ())})
        settings: dict[str, Any] = {name: c.value or None for name, c in self._settings.items()}
        return Choice(tuple(sizes.items()), overrides=kept, **settings)

    def _resized(self) -> dict[str, int]:
        """The mesh on the chosen number of devices. The fsdp axis takes up the difference."""
        sizes, remaining = self._choice.sizes, self._devices.value
        elastic = axis_uses(sizes).get("fsdp", next(iter(sizes)))
        for axis in [axis for axis in sizes if axis != elastic]:
            sizes[axis] = math.gcd(sizes[axis], remaining)
            remaining //= sizes[axis]
        return sizes | {elastic: remaining}

    def _override(self, pattern: str, spec: Spec | None) -> None:
        choice = self._choice
        others = tuple(override for override in choice.overrides if override[0] != pattern)
        overrides = others if spec is None else (*others, (pattern, spec))
        self._attempt(lambda: self._apply(replace(choice, overrides=overrides)))

    def _reshape(self) -> None:
        assert self._shape is not None
        subject, choice = Subject.of_shape(self._shape.value), self._read()
        rank = len(subject.groups["tensor"][0].shape)
        kept = tuple(override for override in choice.overrides if len(override[1]) == rank)
        self._apply(replace(choice, overrides=kept), subject)

    def _toggle_pin(self) -> None:
        self._pinned = self._plan if self._pin.value else None
        self._pin.description = "unpin" if self._pin.value else "pin to compare"
        self._draw_diff()

    def _draw_diff(self) -> None:
        if self._pinned is None:
            self._diff.value = ""
        else:
            page = diff(self._pinned, self._plan)._page()
            self._diff.value = html.fragment(replace(page, title="Since the pinned plan"))

    @collector_paused()
    def _apply(self, choice: Choice, subject: Subject | None = None) -> None:
        subject = subject or self._subject
        snapshot = subject.plan(choice)  # if this raises, nothing has changed
        self._subject, self._choice, self._plan = subject, choice, Layout(snapshot)
        self._view.value = self._plan.to_html()
        self._syncing = True
        if choice.devices not in self._devices.options:
            self._devices.options = sorted({*_DEVICE_COUNTS, choice.devices})
        self._devices.value = choice.devices
        self._mesh.value = ", ".join(f"{name}={size}" for name, size in choice.axes)
        self._syncing = False
        self._editor.draw(subject, choice, snapshot)
        self._chart.draw(subject, choice)
        self._draw_diff()
        self._code.value = html.rows(
            [Line.of(Span(line or " ", "code")) for line in self.code.splitlines()]
        )

    def __repr__(self) -> str:
        return f"<shardviz explorer of {self._plan._snapshot.title}: it needs a running kernel>"
