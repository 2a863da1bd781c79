"""The call that opens the explorer."""

from dataclasses import replace
from typing import Any

import ipywidgets as widgets

from shardviz._api.layout import Layout
from shardviz._api.mesh import Mesh
from shardviz._api.plan import sizes_of
from shardviz._core.jobs import Job
from shardviz._core.types import dtype_name
from shardviz._planner.planner import Terms
from shardviz._views.explorer.session import Session
from shardviz._views.explorer.widget import ExplorerWidget

_USUAL_MESH = "data=2, model=4"


class Explorer(ExplorerWidget):
    _layout: Layout | None = None

    @property
    def layout_plan(self) -> Layout:
        """The plan on view. While an input is refused, the last one that was."""
        if self._layout is None or self._layout._snapshot is not self._outcome.plan:
            self._layout = Layout(self._outcome.plan)
        return self._layout


def explore(
    model: Any = None,
    mesh: Any = None,
    *,
    dtype: str | None = None,
    optimizer: str | None = None,
    chip: str | int | None = None,
    job: Job | None = None,
    sample: Any = None,
) -> widgets.Widget:
    """Controls for choosing a model's mesh, or with no model, a playground for one tensor.

    The arguments are those of `plan`, and set where the controls start. With a job and no mesh, it
    starts at the best mesh of the fewest devices that fit. The widget's `layout_plan`, `sharder`
    and `code` follow the controls.

    Example:
        sv.explore("llama-3.1-70b", chip="v5p", job=sv.Training(batch=512, sequence=8192))
    """
    if optimizer is not None and not isinstance(optimizer, str):
        raise TypeError("explore takes optimizer='adam' or 'sgd'; for optax, use sv.plan.")
    if model is None and job is not None:
        raise TypeError("A job needs a model, such as sv.explore('llama-3.1-8b', job=...).")
    sharder = mesh._sharder if isinstance(mesh, Mesh) else None
    chip = mesh._chip if isinstance(mesh, Mesh) and chip is None else chip
    Terms(dtype, optimizer, chip, job).checked()
    session = Session(model, sample, sharder)
    settings = {"dtype": dtype and dtype_name(dtype), "optimizer": optimizer, "chip": chip}
    state = session.first_state(
        sizes_of(_USUAL_MESH if mesh is None else mesh),
        **{k: v for k, v in settings.items() if v is not None},
    )
    if job is not None:
        state = state.doing(job)
        if mesh is None:
            state = session.fewest(replace(state, takes_best=True))
    return Explorer(session, state)
