"""The controls. They report what the user does, and show whatever state they are given."""

import itertools
from collections.abc import Callable, Collection, Iterable
from typing import Any

import ipywidgets as widgets

from shardviz._core.hardware import CHIPS
from shardviz._core.jobs import REMAT
from shardviz._core.placement import Spec
from shardviz._views.explorer.outcomes import ReadInputs
from shardviz._views.explorer.session import Session
from shardviz._views.explorer.state import KINDS, Inputs

REFUSED = "shardviz-refused"
_DEVICE_COUNTS = [2**power for power in range(14)]
_MAX_AXES_TOGETHER = 3
_KINDS_OF = {
    **dict.fromkeys(("batch", "length", "takes_best", "fewest"), ("train", "serve")),
    **dict.fromkeys(("remat", "microbatches"), ("train",)),
    "cache_dtype": ("serve",),
    "optimizer": ("", "train"),
}
"""The kinds of job for which a control is shown, if not for all."""


_ALSO_BLAMED = {"group": "dims", "mesh": "dims"}


def _field(kind: Any, label: str, width: int, **traits: Any) -> Any:
    control = kind(description=label, layout={"width": f"{width}px"}, **traits)
    return control.add_class("shardviz-field")


def _text(label: str, width: int, placeholder: str = "", kind: Any = widgets.Text) -> Any:
    return _field(kind, label, width, placeholder=placeholder, continuous_update=False)


def _choice(label: str, width: int, values: Iterable[Any], unset: str = "") -> widgets.Dropdown:
    # "" stands for no choice, since None would mean that the dropdown shows nothing.
    options = ([(unset, "")] if unset else []) + [(str(value), value) for value in values]
    return _field(widgets.Dropdown, label, width, options=options)


def _button(label: str, kind: Any = widgets.Button) -> Any:
    return kind(description=label, layout={"width": "auto"})


def row(*children: widgets.Widget) -> widgets.HBox:
    return widgets.HBox(children, layout={"flex_flow": "row wrap", "align_items": "flex-end"})


def show(widget: widgets.Widget, is_shown: bool) -> None:
    widget.layout.display = None if is_shown else "none"


class Controls:
    def __init__(
        self,
        session: Session,
        on_change: Callable[[str, Any], None],
        on_spec: Callable[[Spec | None], None],
    ) -> None:
        self._session, self._on_spec, self._is_drawing = session, on_spec, False
        model = _text("model", 150, "a name or a path", widgets.Combobox)
        model.options = session.models
        kinds = widgets.ToggleButtons(options=list(KINDS.items()), style={"button_width": "auto"})
        self.by_name: dict[str, Any] = {
            "model": _text("shape", 150) if session.is_one_tensor else model,
            "dtype": _choice(
                "dtype", 78, ("float32", "bfloat16", "float8_e4m3fn", "int8"), "as is"
            ),
            "kind": kinds.add_class("shardviz-kinds"),
            "batch": _text("sequences", 64),
            "length": _text("length", 56),
            "optimizer": _choice("optimizer", 74, ("sgd", "adam"), "none"),
            "cache_dtype": _choice("cache", 80, ("float8_e4m3fn", "int8"), "as is"),
            "chip": _choice("chip", 66, CHIPS, "none"),
            "devices": _choice("devices", 68, _DEVICE_COUNTS),
            "takes_best": widgets.Checkbox(
                description="best mesh", indent=False, layout={"width": "auto"}
            ),
            "mesh": _text("mesh", 230),
            "strategy": _choice("strategy", 200, session.strategies),
            "remat": _choice("remat", 80, REMAT, "best"),
            "microbatches": _text("microbatches", 86, "best"),
            "group": _choice("tensor", 340, ()),
            "pinned": _button("pin to compare", widgets.ToggleButton),
        }
        for name, control in self.by_name.items():
            self._observe(control, lambda value, name=name: on_change(name, value))
        self.fewest, self._automatic = _button("fewest that fit"), _button("automatic")
        self.reset = _button("all automatic")
        self._automatic.on_click(lambda _: on_spec(None))
        self._dims: list[widgets.Dropdown] = []
        self._spec: Spec = ()
        self.editor = row()

    def _observe(self, control: widgets.Widget, report: Callable[..., None]) -> None:
        control.observe(lambda change: None if self._is_drawing else report(change.new), "value")

    def some(self, *names: str) -> list[widgets.Widget]:
        return [self.by_name[name] for name in names]

    def draw(self, reading: ReadInputs, refused: Collection[str]) -> None:
        state, self._is_drawing = reading.state, True
        try:
            groups = tuple(reading.subject.groups if reading.subject else (state.group,))
            _offer(self.by_name["group"], tuple(zip(groups, groups, strict=True)))
            for name, control in self.by_name.items():
                _set(control, getattr(state, name))
            for name, control in (*self.by_name.items(), ("fewest", self.fewest)):
                show(control, state.kind in _KINDS_OF.get(name, KINDS.values()))
                _mark(control, name in refused or _ALSO_BLAMED.get(name) in refused)
            self._draw_dims(reading, state, "dims" in refused)
        finally:
            self._is_drawing = False

    def _draw_dims(self, reading: ReadInputs, state: Inputs, is_refused: bool) -> None:
        self._spec = spec = self._session.spec_on_show(reading)
        shape = reading.subject.groups[state.group][0].shape if reading.subject else ()
        splits = [
            axes
            for length in range(_MAX_AXES_TOGETHER + 1)
            for axes in itertools.permutations(reading.sizes or (), length)
        ]
        is_overruled = state.group in dict(state.overrides)
        for dim, size in enumerate(shape):
            if dim == len(self._dims):
                self._dims.append(_choice("", 120, ()))
                self._observe(self._dims[dim], lambda axes, dim=dim: self._change_dim(dim, axes))
            control, offered = self._dims[dim], dict.fromkeys([*splits, spec[dim]])
            control.description = f"dim {dim} ({size})"
            _offer(control, tuple((" · ".join(axes) or "replicated", axes) for axes in offered))
            control.value = spec[dim]
            _mark(control, is_refused and is_overruled)
        self._automatic.disabled = not is_overruled
        picker = self.some("group") if not self._session.is_one_tensor else []
        reset = [self.reset] if any(group != state.group for group, _ in state.overrides) else []
        self.editor.children = [*picker, *self._dims[: len(shape)], self._automatic, *reset]

    def _change_dim(self, dim: int, axes: tuple[str, ...]) -> None:
        if dim < len(self._spec):  # a change may arrive after its control is gone
            self._on_spec((*self._spec[:dim], axes, *self._spec[dim + 1 :]))


def _offer(control: widgets.Dropdown, options: tuple[tuple[str, Any], ...]) -> None:
    if tuple(control.options) != options:
        control.options = options


def _set(control: Any, value: Any) -> None:
    """A dropdown gains the value if it lacks it, as for 24 devices or a chip's size."""
    if isinstance(control, widgets.Dropdown) and value not in [each for _, each in control.options]:
        options = [*control.options, (str(value), value)]
        is_counts = all(type(each) is int for _, each in options)
        control.options = sorted(options, key=lambda option: option[1] if is_counts else 0)
    control.value = value


def _mark(control: widgets.Widget, is_refused: bool) -> None:
    (control.add_class if is_refused else control.remove_class)(REFUSED)
