"""Totals of collectives, and their times by the formulas of "How to Scale Your Model"."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from shardviz._records.chips import Chip
from shardviz._records.communication import Collective, Program

_HOP_SECONDS = 1e-6


def estimate(collective: Collective, chip: Chip) -> float | None:
    """Seconds for one run, taking each mesh axis of a TPU to be a ring used both ways."""
    n, nbytes, axes = collective.group_size, collective.nbytes, len(collective.axes)
    if not axes:
        return None
    is_tpu = chip.name.startswith("TPU")
    bandwidth = 2 * chip.link * axes if is_tpu else chip.link * n / (n - 1)
    volume = {
        "all-gather": nbytes,
        "reduce-scatter": n * nbytes,
        "all-reduce": 2 * nbytes,
        "all-to-all": n ** (1 / axes) * axes * nbytes / 4 if is_tpu else nbytes,
    }
    if collective.kind not in volume:
        return max(nbytes / chip.link, _HOP_SECONDS)
    hops = axes * n ** (1 / axes) / 2 if is_tpu else 1
    return max(volume[collective.kind] / bandwidth, hops * _HOP_SECONDS)


def with_estimates(program: Program, chip: Chip) -> Program:
    seconds = {id(collective): estimate(collective, chip) for collective in program.collectives}
    chains: dict[str, list[Collective]] = {}
    for gather in program.gathers:
        chains.setdefault(gather.chain, []).append(gather.collective)
    # Gathers over one axis after another can use all those axes' links at once.
    for chain in chains.values():
        axes = sum((step.axes for step in chain), ())
        if len(chain) > 1 and len(set(axes)) == len(axes) and all(step.axes for step in chain):
            devices = math.prod(step.group_size for step in chain)
            together = estimate(replace(chain[-1], axes=axes, group_size=devices), chip) or 0
            nbytes = max(1, sum(step.nbytes for step in chain))
            seconds |= {id(step): together * step.nbytes / nbytes for step in chain}
    timed = tuple(replace(c, seconds=seconds[id(c)]) for c in program.collectives)
    return replace(program, collectives=timed, chip=chip)


@dataclass
class Total:
    runs: int = 0
    nbytes: int = 0
    seconds: float = 0


def totals(collectives: Iterable[Collective]) -> dict[tuple[str, tuple[str, ...]], Total]:
    """By kind and axes, the most bytes first."""
    found: dict[tuple[str, tuple[str, ...]], Total] = {}
    for collective in collectives:
        total = found.setdefault((collective.kind, collective.axes), Total())
        runs = 1 if collective.count is None else collective.count
        total.runs += runs
        total.nbytes += collective.total_nbytes
        total.seconds += runs * (collective.seconds or 0)
    return dict(sorted(found.items(), key=lambda item: -item[1].nbytes))
