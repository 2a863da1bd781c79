"""Turns findings into a failing test."""

from collections.abc import Iterable

from shardviz._api.layout import layout
from shardviz._api.result import Result
from shardviz._core import words
from shardviz._core.errors import ShardingError
from shardviz._inspect.findings import LABELS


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
