"""Findings at the top of a view, and their marks on its rows."""

from collections.abc import Sequence

from shardviz._core.finding import Finding
from shardviz._inspect.findings import LABELS, UNCHECKED, WITHOUT_TICK
from shardviz._views.page import Block, Line, Notice, Span, Stack, muted


def notices(findings: Sequence[Finding], if_healthy: str = "no problems found") -> Block:
    blocks: list[Block] = []
    if if_healthy and all(finding.severity == "note" for finding in findings):
        if any(finding.code in UNCHECKED for finding in findings):
            blocks.append(muted("No problems were found, but not every tensor could be checked."))
        elif not any(finding.code in WITHOUT_TICK for finding in findings):
            blocks.append(Line.of(Span(f"✓ {if_healthy}", "good")))
    blocks += [Notice(f.severity, f.code, f.headline, f.detail, f.fix) for f in findings]
    return Stack(tuple(blocks))


def marks(findings: Sequence[Finding]) -> dict[str, tuple[Span, ...]]:
    """The marks of each name."""
    found: dict[str, tuple[Span, ...]] = {}
    for finding in findings:
        mark = Span(LABELS[finding.code], "note" if finding.severity == "note" else "warning")
        for name in finding.names if mark.text else ():
            found[name] = (*found.get(name, ()), mark)
    return found
