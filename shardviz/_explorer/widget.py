"""The explorer: controls above the same HTML that `show` draws."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import ipywidgets as widgets

from shardviz._analysis.changes import changes
from shardviz._explorer.chart import Chart
from shardviz._explorer.settings import FIRST_SHAPE, STRATEGIES, Settings, Subject
from shardviz._explorer.spec_editor import SpecEditor, dropdown, wrapping
from shardviz._plan.meshes import resized
from shardviz._records import words
from shardviz._records.bulk import collector_paused
from shardviz._records.chips import CHIPS
from shardviz._records.errors import ShardingError
from shardviz._records.mesh_sizes import axis_sizes
from shardviz._records.placement import Spec
from shardviz._records.snapshot import Snapshot
from shardviz._sharders.asking import Sharder
from shardviz._views import html
from shardviz._views.diff_page import diff_page
from shardviz._views.page import Line, Notice, Span

if TYPE_CHECKING:
    from shardviz._api.layout import Layout

_DEVICE_COUNTS = [2**power for power in range(14)]
_SHOWN_LINES = 3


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
    def __init__(
        self, model: object, settings: Settings, as_layout: Callable[[Snapshot], "Layout"]
    ) -> None:
        super().__init__()
        self._as_layout = as_layout
        self._syncing = False
        self._pinned: Snapshot | None = None
        self._shape = _text("shape", words.shape(FIRST_SHAPE), "220px") if model is None else None
        self._subject = Subject.of_shape(self._shape.value) if self._shape else Subject(model)
        self._settings = settings
        self._devices = dropdown("devices", _DEVICE_COUNTS)
        self._mesh = _text("mesh", "", "260px")
        self._controls = {
            "strategy": dropdown("strategy", list(STRATEGIES)),
            "dtype": _optional(
                "dtype", "as is", ("float32", "bfloat16", "float8_e4m3fn"), settings.dtype
            ),
            "optimizer": _optional("optimizer", "none", ("sgd", "adam"), settings.optimizer),
            "chip": _optional("chip", "none", CHIPS, settings.chip),
        }
        self._pin = widgets.ToggleButton(description="pin to compare", layout={"width": "auto"})
        self._editor = SpecEditor(self._override)
        self._chart = Chart(
            lambda picked: self._attempt(lambda: self._apply(self._read(picked.sizes)))
        )
        self._problem, self._diff, self._view, self._code = (widgets.HTML() for _ in range(4))
        self._view.add_class("shardviz-live")
        self.children = self._arrange()
        self._apply(settings)

        for control in (self._mesh, *self._controls.values()):
            self._when_changed(control, lambda: self._apply(self._read()))
        self._when_changed(
            self._devices,
            lambda: self._apply(self._read(resized(self._settings.sizes, self._devices.value))),
        )
        self._when_changed(self._pin, self._toggle_pin)
        if self._shape:
            self._when_changed(self._shape, self._reshape)

    @property
    def layout_plan(self) -> "Layout":
        """The plan on view."""
        return self._plan

    @property
    def sharder(self) -> Sharder:
        """A sharder that gives this plan, ready for `sv.Mesh`."""
        return self._settings.sharder()

    @property
    def code(self) -> str:
        """Python that sets `sharder` and `plan`. A model given as an object is called `model`."""
        return self._settings.code(self._subject)

    def _arrange(self) -> list[widgets.Widget]:
        # An HTML widget runs no script, so an Output widget runs the one that all views share.
        script = {
            "output_type": "display_data",
            "data": {"text/html": html.script()},
            "metadata": {},
        }
        strategy, *others = self._controls.values()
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
            lines = error.problems if isinstance(error, ShardingError) else ()
            headline = error.heading if isinstance(error, ShardingError) and lines else str(error)
            more = f" And {len(lines) - _SHOWN_LINES:,} more." if len(lines) > _SHOWN_LINES else ""
            detail = "".join(f"{line}. " for line in lines[:_SHOWN_LINES]) + more
            notice = Notice(
                "error", "", headline, f"{detail} The last good plan is still shown.", ""
            )
            self._problem.value = html.rows([notice])

    def _read(self, sizes: dict[str, int] | None = None) -> Settings:
        sizes = sizes or axis_sizes(self._mesh.value)
        kept = tuple(o for o in self._settings.overrides if sizes.keys() >= {*sum(o[1], ())})
        chosen: dict[str, Any] = {name: c.value or None for name, c in self._controls.items()}
        return Settings(tuple(sizes.items()), overrides=kept, **chosen)

    def _override(self, pattern: str, spec: Spec | None) -> None:
        settings = self._settings
        others = tuple(override for override in settings.overrides if override[0] != pattern)
        overrides = others if spec is None else (*others, (pattern, spec))
        self._attempt(lambda: self._apply(replace(settings, overrides=overrides)))

    def _reshape(self) -> None:
        assert self._shape is not None
        subject, settings = Subject.of_shape(self._shape.value), self._read()
        rank = len(subject.groups["tensor"][0].shape)
        kept = tuple(override for override in settings.overrides if len(override[1]) == rank)
        self._apply(replace(settings, overrides=kept), subject)

    def _toggle_pin(self) -> None:
        self._pinned = self._snapshot if self._pin.value else None
        self._pin.description = "unpin" if self._pin.value else "pin to compare"
        self._draw_diff()

    def _draw_diff(self) -> None:
        if self._pinned is None:
            self._diff.value = ""
        else:
            before, after = self._pinned, self._snapshot
            found = changes(before, after)
            page = diff_page(before, after, found, self._plan.findings, found)
            self._diff.value = html.fragment(replace(page, title="Since the pinned plan"))

    @collector_paused()
    def _apply(self, settings: Settings, subject: Subject | None = None) -> None:
        subject = subject or self._subject
        snapshot = subject.plan(settings)  # if this raises, nothing has changed
        self._subject, self._settings, self._snapshot = subject, settings, snapshot
        self._plan = self._as_layout(snapshot)
        self._view.value = self._plan.to_html()
        self._syncing = True
        if settings.devices not in self._devices.options:
            self._devices.options = sorted({*_DEVICE_COUNTS, settings.devices})
        self._devices.value = settings.devices
        self._mesh.value = ", ".join(f"{name}={size}" for name, size in settings.axes)
        self._syncing = False
        self._editor.draw(subject, settings, snapshot)
        self._chart.draw(subject, settings)
        self._draw_diff()
        self._code.value = html.rows(
            [Line.of(Span(line or " ", "code")) for line in self.code.splitlines()]
        )

    def __repr__(self) -> str:
        return f"<shardviz explorer of {self._snapshot.title}: it needs a running kernel>"
