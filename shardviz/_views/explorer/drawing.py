"""The HTML of each part of the explorer, from one outcome."""

from collections.abc import Sequence
from dataclasses import replace

from shardviz._core.errors import ShardingError
from shardviz._core.snapshot import Snapshot
from shardviz._inspect.diffs import changes
from shardviz._inspect.findings import findings
from shardviz._planner.fitting import refit
from shardviz._views.explorer import charts
from shardviz._views.explorer.mesh_list import Offers
from shardviz._views.explorer.outcomes import Planned, Refusals
from shardviz._views.page import Block, Line, Notice, Span, muted
from shardviz._views.pages.diff_page import diff_page
from shardviz._views.pages.layout_page import layout_page
from shardviz._views.parts import verdicts
from shardviz._views.parts.notices import notices
from shardviz._views.render import html

_SHOWN_LINES = 3
_STEPS_AROUND = range(-2, 3)
_TERMS = {
    "mesh": "data shards the batch and the stored weights, model each layer's work, expert the "
    "experts, and replica only the batch.",
    "remat": "Activation checkpointing recomputes activations in the backward pass: none, all but "
    "the matmuls (dots), or all (full).",
    "microbatches": "Gradient accumulation: the batch goes through the model in this many parts.",
    "ZeRO": "What the data axis shards: the optimizer's state (1), gradients too (2), or weights "
    "too (3, which is FSDP).",
    "MFU": "The share of the chips' peak FLOP/s that does the model's own work.",
}


def refusals(refused: Refusals) -> str:
    def notice(error: Exception) -> Notice:
        lines = error.problems if isinstance(error, ShardingError) else ()
        headline = error.heading if isinstance(error, ShardingError) and lines else str(error)
        more = f" And {len(lines) - _SHOWN_LINES:,} more." if len(lines) > _SHOWN_LINES else ""
        detail = "".join(f"{line}. " for line in lines[:_SHOWN_LINES]) + more
        return Notice("error", "", headline, detail, "")

    last = muted("Nothing is planned until the marked input is corrected.")
    return html.rows([*map(notice, dict.fromkeys(refused.values())), last])


def verdict(outcome: Planned) -> str:
    if (estimate := outcome.plan.estimate) is None:
        return ""
    # The ranking below stands for the fix of a job that doesn't fit.
    found = [
        f for f in findings(outcome.plan) if f.code != "over-capacity" and f.severity != "note"
    ]
    blocks = [verdicts.verdict(estimate, outcome.reading.state.devices), notices(found, "")]
    return html.rows([*blocks, *verdicts.remarks(estimate)])


def tensors(outcome: Planned) -> str:
    plan = outcome.plan
    return html.fragment(layout_page(plan, findings(plan, refit=refit(plan)), None))


def both_charts(outcome: Planned) -> str:
    estimate, searcher = outcome.plan.estimate, outcome.reading.searcher()
    if estimate is None or outcome.plan.chip is None:
        return ""
    devices = outcome.reading.state.devices
    if estimate.moments:
        drawn = [charts.memory_through_a_step(estimate)]
    else:  # a step of serving holds the same memory throughout
        drawn = [f"<div>{html.rows([verdicts.by_part(estimate, outcome.plan.chip)])}</div>"]
    if searcher:
        around = {int(devices * 2**step) for step in _STEPS_AROUND}
        counts = [n for n in sorted({*searcher.counts, devices}) if n in around]
        best = {n: each.estimate for n in counts if (each := searcher.first(n))}
        drawn += [charts.speed_by_devices(best, devices, estimate)] if best else []
    return charts.side_by_side(*drawn)


def terms(kind: str) -> str:
    names = {"train": _TERMS, "serve": ["mesh"]}.get(kind, ["mesh", "ZeRO"])
    return html.rows([Line.of(Span(name, "strong"), Span(_TERMS[name], "muted")) for name in names])


def difference(pinned: Snapshot, outcome: Planned) -> str:
    found = changes(pinned, outcome.plan)
    page = diff_page(pinned, outcome.plan, found, [], found, is_judged=False)
    return html.fragment(replace(page, title="Since the pinned plan"))


def code(text: str) -> str:
    lines: Sequence[Block] = [Line.of(Span(line or " ", "code")) for line in text.splitlines()]
    return html.rows(lines)


def still(heading: str, parts: Sequence[str], offers: Offers, after: Sequence[str]) -> str:
    """What a saved notebook shows, where there is no kernel to draw the controls."""

    def row(label: Block, cells: str) -> str:
        return f'<div class="sv-still-row">{html.rows([label])}{cells}</div>'

    rows = [row(muted(offers.heading), offers.heads)] if offers.rows else []
    rows += [
        row(Line.of(Span(offer.label, "strong" if offer.is_taken else "")), offer.cells)
        for offer in offers.rows
    ]
    top = Line.of(Span(heading, "strong"), Span("Run this cell to get the controls.", "muted"))
    style = f"<style>{html.asset('view.css')}{html.asset('explorer.css')}</style>"
    return "".join([style, html.rows([top]), *parts, *rows, offers.legend, *after])
