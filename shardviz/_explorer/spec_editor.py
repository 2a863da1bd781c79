"""The controls that choose which mesh axes split each dimension of one group of tensors."""

import itertools
from collections.abc import Callable

import ipywidgets as widgets

from shardviz._explorer.settings import Settings, Subject
from shardviz._records.placement import Spec
from shardviz._records.snapshot import Snapshot

_MAX_AXES_TOGETHER = 3


def dropdown(
    description: str, options: object = (), width: str = "auto", **traits: object
) -> widgets.Dropdown:
    return widgets.Dropdown(
        description=description,
        options=options,
        style={"description_width": "initial"},
        layout={"width": width, "margin": "2px 12px 2px 2px"},
        **traits,
    )


def wrapping(*children: widgets.Widget) -> widgets.HBox:
    return widgets.HBox(children, layout={"flex_flow": "row wrap"})


class SpecEditor:
    def __init__(self, edit: Callable[[str, Spec | None], None]) -> None:
        self._edit = edit
        self._drawing = False
        self._shown: tuple[Subject, Settings, Snapshot] | None = None
        self.group = dropdown("tensor", width="380px")
        self.dims: list[widgets.Dropdown] = []
        self._reset = widgets.Button(description="automatic", layout={"width": "auto"})
        self.widget = wrapping()
        self.group.observe(lambda _: None if self._drawing else self._draw_dims(), "value")
        self._reset.on_click(lambda _: edit(self.group.value, None))

    def draw(self, subject: Subject, settings: Settings, plan: Snapshot) -> None:
        self._shown, self._drawing = (subject, settings, plan), True
        if list(self.group.options) != list(subject.groups):
            self.group.options = list(subject.groups)
            self.group.index = 0
        self._draw_dims()

    def _draw_dims(self) -> None:
        assert self._shown is not None
        subject, settings, plan = self._shown
        tensor = plan.by_name[subject.groups[self.group.value][0].name]
        splits = (
            axes
            for length in range(_MAX_AXES_TOGETHER + 1)
            for axes in itertools.permutations(settings.sizes, length)
        )
        options = tuple((" · ".join(axes) or "whole", axes) for axes in splits)
        self._drawing = True
        while len(self.dims) < len(tensor.shape):
            self.dims.append(dropdown(""))
            self.dims[-1].observe(self._on_change, "value")
        for dim, (control, size) in enumerate(zip(self.dims, tensor.shape, strict=False)):
            control.description = f"dim {dim} ({size})"
            if control.options != options:
                control.options = options
            control.value = tensor.placement.spec[dim]
        self._drawing = False
        self._reset.disabled = self.group.value not in dict(settings.overrides)
        picker = [self.group] if len(subject.groups) > 1 else []
        self.widget.children = [*picker, *self.dims[: len(tensor.shape)], self._reset]

    def _on_change(self, _: object) -> None:
        if not self._drawing:
            self._reset.disabled = False
            shown = (control for control in self.dims if control in self.widget.children)
            self._edit(self.group.value, tuple(control.value for control in shown))
