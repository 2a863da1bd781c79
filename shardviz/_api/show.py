"""Displays anything in a notebook or a terminal, or turns its findings into a failing test."""

import sys
from collections.abc import Iterable
from dataclasses import replace

from shardviz._api.layout import ON_THE_DEVICES, Layout, layout, look_at
from shardviz._api.result import Result
from shardviz._core import words
from shardviz._core.errors import ShardingError
from shardviz._core.snapshot import Match
from shardviz._inspect.findings import LABELS
from shardviz._views.page import Page
from shardviz._views.render import html
from shardviz._views.render.text import text


def show(
    obj: object = ON_THE_DEVICES, *, match: Match | None = None, title: str | None = None
) -> None:
    """Draws where every tensor of `obj` is placed. Inside `jit`, it draws what the compiler chose.

    Args:
        obj: A torch or Flax model, an optimizer, a cache, an array, any pytree of them, or a result
            of shardviz. By default, every array on the devices, under the caller's variables.
        match: Draws rows for only the tensors whose name contains this, or fits it as a glob or
            compiled regex. The figures and findings are still those of the whole.
        title: Replaces the heading.
    """

    def display_result(result: Result) -> None:
        page = result._page(match)
        display(page if title is None else replace(page, title=str(title)))

    if isinstance(obj, Result):
        display_result(obj)
        return

    from shardviz._xla.traced_values import when_compiled

    found, _, snapshot = look_at(obj)
    snapshot.matching(match)  # raises now, and not in the midst of compiling
    when_compiled(found, lambda tensors: display_result(Layout(replace(snapshot, tensors=tensors))))


def display(page: Page) -> None:
    ipython = sys.modules.get("IPython")
    if ipython and hasattr(ipython.get_ipython(), "kernel"):
        from IPython.display import display as publish

        publish({"text/html": html.fragment(page), "text/plain": text(page)}, raw=True)
    else:
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        print(text(page).encode(encoding, "replace").decode(encoding))


def check(obj: object, *, ignore: str | Iterable[str] = ()) -> None:
    """Raises ShardingError if a model, layout or trace has a warning or an error.

    Args:
        obj: Anything that `show` takes.
        ignore: Codes of findings to let pass, such as "replicated".
    """
    __tracebackhide__ = True
    ignored = {ignore} if isinstance(ignore, str) else set(ignore)
    if unknown := ignored - LABELS.keys():
        raise ValueError(f"Can't ignore {sorted(unknown)}: the codes are {', '.join(LABELS)}.")
    findings = (obj if isinstance(obj, Result) else layout(obj)).findings
    if failed := [f for f in findings if f.severity != "note" and f.code not in ignored]:
        heading = f"The layout has {words.count(len(failed), 'problem')}."
        raise ShardingError.listing(heading, [str(finding) for finding in failed])
