"""The call that opens the explorer."""

from typing import Any

import ipywidgets as widgets

from shardviz._api.layout import Layout
from shardviz._api.plan import sizes_of
from shardviz._explorer.settings import first_settings
from shardviz._explorer.widget import Explorer
from shardviz._records.dtypes import dtype_name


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
    dtype = None if dtype is None else dtype_name(dtype)
    settings = first_settings(sizes_of(mesh), dtype, optimizer, chip, one_tensor=model is None)
    return Explorer(model, settings, Layout)
