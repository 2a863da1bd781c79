"""Reads each fact about a program from the stage of its compilation that tells it best."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from shardviz._core.placement import DeviceMesh
from shardviz._core.program import Collective, Footprint, Gather
from shardviz._xla.compat.hlo_dump import Dump, Refusal
from shardviz._xla.hlo.buffers import read_footprint
from shardviz._xla.hlo.collectives import read_collectives
from shardviz._xla.hlo.flops import count_flops
from shardviz._xla.hlo.parser import CutShort, HloModule


class Reading(NamedTuple):
    collectives: list[Collective]
    gathers: list[Gather]
    footprint: Footprint
    flops: int


def read_dump(
    dump: Dump,
    mesh: DeviceMesh | None,
    trusts_final: bool,
    modules: Sequence[str],
    arguments: Sequence[str],
) -> Reading:
    """With `trusts_final`, the collectives are those of the final program."""
    is_split = mesh is not None and len(mesh) > 1
    text = dump.partitioned if is_split else dump.given
    if not text:
        raise CutShort("XLA wrote no dump")
    early, final = HloModule(text), HloModule(dump.final) if dump.final else None
    collectives, gathers = read_collectives(early, mesh, modules) if mesh else ([], [])
    if trusts_final and final and mesh:
        collectives, _ = read_collectives(final, mesh, modules, follows_gathers=False)
    footprint = Footprint(0, 0, 0)
    if final and dump.assignment:
        footprint = read_footprint(final, dump.assignment, dump.live_ranges, modules, arguments)
    elif not isinstance(dump.outcome, Refusal):
        raise CutShort
    return Reading(collectives, gathers, _as_reported(footprint, dump), count_flops(early))


def _as_reported(placed: Footprint, dump: Dump) -> Footprint:
    """With the compiler's verdict, which rests on the sum of what it placed.

    `memory_analysis()` gives a TPU more temporaries than that, too many for some that do fit.
    """
    if isinstance(dump.outcome, Refusal):
        rest = placed.temporaries if placed.peak else dump.outcome.needed
        return replace(placed, temporaries=rest, limit=dump.outcome.available, refused=True)
    return placed
