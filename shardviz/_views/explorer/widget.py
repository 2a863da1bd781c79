"""The explorer. Every action makes a new state, and everything is drawn from that state."""

import uuid
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import ipywidgets as widgets
from IPython.display import DisplayHandle

from shardviz._core.snapshot import Snapshot
from shardviz._inspect.gc_pause import collector_paused
from shardviz._sharding.sharders.assignment import Sharder
from shardviz._views.explorer import drawing
from shardviz._views.explorer.compat import display_widget
from shardviz._views.explorer.controls import Controls, row
from shardviz._views.explorer.mesh_list import MeshList, Offers, offers_for
from shardviz._views.explorer.outcomes import Planned, ReadInputs, Refusals, outcome_of
from shardviz._views.explorer.session import Session
from shardviz._views.explorer.state import Inputs
from shardviz._views.parts import verdicts
from shardviz._views.render import html

_BUSY = "shardviz-busy"


def _part(title: str, *children: widgets.Widget) -> widgets.Widget:
    return row(widgets.Label(title), *children).add_class("shardviz-part")


def _fold(title: str, *children: widgets.Widget) -> widgets.Accordion:
    fold = widgets.Accordion([widgets.VBox(children)], selected_index=None)
    fold.set_title(0, title)
    return fold


class ExplorerWidget(widgets.VBox):
    def __init__(self, session: Session, state: Inputs) -> None:
        super().__init__()
        self._session, self._state = session, session.settled(state)
        self._pinned: Snapshot | None = None
        self._still, self._still_html, self._is_displayed = DisplayHandle(), "", False
        self._token = f"shardviz-{uuid.uuid4().hex}"
        self._controls = Controls(
            session,
            lambda name, value: self._act(lambda state: session.changed(state, name, value)),
            lambda spec: self._act(lambda state: state.overruling(spec)),
        )
        self._controls.fewest.on_click(lambda _: self._act(session.fewest))
        self._controls.reset.on_click(lambda _: self._act(partial(replace, overrides=())))
        self._meshes = MeshList(
            lambda *mesh: self._act(lambda state: replace(state.choosing(*mesh), takes_best=False))
        )
        names = ("problem", "verdict", "charts", "terms", "diff", "view", "code")
        self._html = {name: widgets.HTML() for name in names}
        self._folds: dict[str, widgets.Accordion] = {}
        self.children = [*self._assets(), *self._arrange()]
        self.add_class("shardviz-explorer").add_class(self._token)

        first = session.read(self._state)
        if not isinstance(outcome := outcome_of(first), Planned):
            raise next(iter(outcome.values()))
        self._open_tensors(self._state)
        self._draw(first, outcome)
        for fold in self._folds.values():
            fold.observe(lambda _: self._draw_folds(), "selected_index")

    @property
    def sharder(self) -> Sharder:
        """A sharder that gives `layout_plan`, ready for `sv.Mesh`."""
        return self._outcome.reading.sharder(self._outcome.sizes)

    @property
    def code(self) -> str:
        """Python that sets `sharder` and `plan`. A model given as an object is called `model`."""
        caution = "# An input is refused. This is the last plan that worked.\n"
        return caution + self._outcome.code if self._is_refused else self._outcome.code

    def _assets(self) -> list[widgets.Widget]:
        live = f":has(.{self._token}) .{self._token}-still {{ display: none; }}"
        style = f"<style>{html.asset('view.css')}{html.asset('explorer.css')}{live}</style>"
        # An HTML widget runs no script, so an Output widget runs the one that all views share.
        script = {
            "output_type": "display_data",
            "data": {"text/html": html.script()},
            "metadata": {},
        }
        return [
            widgets.HTML(style, layout={"display": "none"}),
            widgets.Output(outputs=(script,), layout={"display": "none"}),
            widgets.Label("Working…").add_class("shardviz-working"),
        ]

    def _arrange(self) -> list[widgets.Widget]:
        some, editor, parts = self._controls.some, self._controls.editor, self._html
        for name in ("view", "diff"):
            parts[name].add_class("shardviz-live")
        if self._session.is_one_tensor:
            top = row(*some("model", "devices", "mesh", "strategy", "dtype", "optimizer", "chip"))
            shown = parts["view"], parts["diff"], self._meshes.widget, parts["code"]
            results = widgets.VBox(shown).add_class("shardviz-results")
            return [top, row(editor, *some("pinned")), parts["problem"], results]
        top = row(
            _part("Model", *some("model", "dtype")),
            _part("Job", *some("kind", "batch", "length", "optimizer", "cache_dtype")),
            _part("Hardware", *some("chip", "devices"), self._controls.fewest, *some("takes_best")),
        )
        by_hand = row(*some("mesh", "strategy", "remat", "microbatches"))
        self._folds = {
            "hand": _fold("Set the mesh, the strategy or one tensor by hand", by_hand, editor),
            "diff": _fold("Compare with a pinned plan", *some("pinned"), parts["diff"]),
            "view": _fold("Where every tensor is placed", parts["view"]),
            "code": _fold("Code for this plan", parts["code"]),
        }
        shown = parts["verdict"], self._meshes.widget, parts["charts"], parts["terms"]
        results = widgets.VBox(shown).add_class("shardviz-results")
        return [top, parts["problem"], results, *self._folds.values()]

    def _act(self, change: Callable[[Inputs], Inputs]) -> None:
        self.add_class(_BUSY)
        try:
            with collector_paused():
                self._take(self._session.settled(change(self._state)))
        except BaseException:  # such as an interrupt: the controls go back to what is drawn
            self._take(self._state)
            raise
        finally:
            self.remove_class(_BUSY)

    def _take(self, state: Inputs) -> None:
        reading = self._session.read(state)
        self._draw(reading, outcome_of(reading))

    def _draw(self, reading: ReadInputs, outcome: Planned | Refusals) -> None:
        state, refused = reading.state, {} if isinstance(outcome, Planned) else outcome
        parts, offers = dict.fromkeys(("problem", "verdict", "terms"), ""), Offers()
        self._controls.draw(reading, refused)
        if isinstance(outcome, Planned):
            self._outcome, offers = outcome, offers_for(outcome)
            parts |= {"verdict": drawing.verdict(outcome), "terms": drawing.terms(state.kind)}
            self._pinned = (self._pinned or outcome.plan) if state.pinned else None
        else:
            parts["problem"] = drawing.refusals(refused)
            self._pinned = self._pinned if state.pinned else None
        is_new_kind = state.kind != self._state.kind
        self._state, self._is_refused = state, bool(refused)
        for name, value in parts.items():
            self._html[name].value = value
        self._meshes.draw(offers)
        if is_new_kind:
            self._open_tensors(state)
        if self._folds and refused.keys() & {"mesh", "strategy", "microbatches", "dims"}:
            self._folds["hand"].selected_index = 0
        self._draw_folds()
        # Last, since it takes a search for each number of devices.
        self._html["charts"].value = "" if refused else drawing.both_charts(self._outcome)
        self._draw_still(offers)

    def _open_tensors(self, state: Inputs) -> None:
        """Without a job, the tensors are what there is to see."""
        if self._folds:
            self._folds["view"].selected_index = None if state.kind else 0

    def _draw_folds(self) -> None:
        """What is folded away is drawn when it is opened."""
        pinned = self._pinned
        makers: dict[str, Callable[[], str]] = {
            "view": lambda: drawing.tensors(self._outcome),
            "diff": lambda: drawing.difference(pinned, self._outcome) if pinned else "",
            "code": lambda: drawing.code(self._outcome.code),
        }
        for name, make in makers.items():
            is_open = name not in self._folds or self._folds[name].selected_index == 0
            self._html[name].value = make() if is_open and not self._is_refused else ""

    def _draw_still(self, offers: Offers) -> None:
        state, estimate = self._state, self._outcome.plan.estimate
        heading = [state.model, f"mesh {state.mesh}"]
        heading += [verdicts.described(estimate.job)] if estimate and not self._is_refused else []
        if state.chip:
            heading.append(f"on {state.chip}")
        before, after = (
            [self._html[name].value for name in names]
            for names in (("problem", "verdict"), ("charts", "terms", "view"))
        )
        body = drawing.still(" · ".join(heading), before, offers, after)
        self._still_html = f'<div class="shardviz-still {self._token}-still">{body}</div>'
        if self._is_displayed:
            self._still.update(self._still_bundle(), raw=True)

    def _still_bundle(self) -> dict[str, str]:
        return {"text/html": self._still_html, "text/plain": repr(self)}

    def _ipython_display_(self, **_: Any) -> None:
        self._still.display(self._still_bundle(), raw=True)
        self._is_displayed = True
        display_widget(self)

    def __repr__(self) -> str:
        return f"<shardviz explorer of {self._outcome.plan.title}>"
