"""Reads each fact about a program from the stage of its compilation that tells it best."""

from dataclasses import replace
from typing import NamedTuple

from shardviz._core.placement import DeviceMesh
from shardviz._core.program import Collective, Footprint, Gather
from shardviz._inspect.gc_pause import collector_paused
from shardviz._xla.compat.hlo_dump import Dump, Refusal
from shardviz._xla.flow.steps import Followed, Traced, follow
from shardviz._xla.hlo.buffers import read_footprint
from shardviz._xla.hlo.collectives import find_collectives, follow_gathers
from shardviz._xla.hlo.flops import count_flops
from shardviz._xla.hlo.origin import ModulesIn
from shardviz._xla.hlo.parser import CutShort, HloModule


class Reading(NamedTuple):
    collectives: list[Collective]
    gathers: list[Gather]
    footprint: Footprint
    flops: int
    flow: Followed


@collector_paused()
def read_dump(
    dump: Dump, mesh: DeviceMesh, trusts_final: bool, modules: ModulesIn, traced: Traced
) -> Reading:
    """With `trusts_final`, the collectives are those of the final program."""
    text = dump.partitioned if len(mesh) > 1 else dump.given
    if not text:
        raise CutShort("XLA wrote no dump")
    early, final = HloModule(text), HloModule(dump.final) if dump.final else None
    found = find_collectives(early, mesh, modules)
    finished = find_collectives(final, mesh, modules) if trusts_final and final else None
    collectives = [each.collective for each in (found if finished is None else finished)]
    gathers, flow = follow_gathers(found), Followed([], {}, [], None)
    if traced.ops:
        whole = HloModule(dump.propagated) if len(mesh) > 1 else early
        flow = follow(whole, early, found, finished, mesh, traced)
        collectives = [collective for step in flow.steps for collective in step.collectives]
        gathers = [
            replace(each, collective=flow.explained.get(id(each.collective), each.collective))
            for each in gathers
        ]
    footprint = Footprint(0, 0, 0)
    if final and dump.assignment:
        footprint = read_footprint(
            final, dump.assignment, dump.live_ranges, modules, traced.arguments
        )
    elif not isinstance(dump.outcome, Refusal):
        raise CutShort
    return Reading(collectives, gathers, _as_reported(footprint, dump), count_flops(early), flow)


def _as_reported(placed: Footprint, dump: Dump) -> Footprint:
    """With the compiler's verdict, which rests on the sum of what it placed.

    `memory_analysis()` gives a TPU more temporaries than that, too many for some that do fit.
    """
    if isinstance(dump.outcome, Refusal):
        rest = placed.temporaries if placed.peak else dump.outcome.needed
        return replace(placed, temporaries=rest, limit=dump.outcome.available, refused=True)
    return placed
