"""Displays a widget after a picture of it, which is what a notebook shows when it has no kernel."""

from typing import Any

import ipywidgets as widgets
from IPython.display import display


def display_widget(widget: Any) -> None:
    """Past its own `_ipython_display_`. ipywidgets 8 has replaced that with a bundle."""
    if hasattr(widgets.Widget, "_ipython_display_"):
        widgets.Widget._ipython_display_(widget)
    else:
        display(widgets.Widget._repr_mimebundle_(widget), raw=True)
