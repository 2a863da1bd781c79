"""Finds the collectives in a partitioned program, and what caused each."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile

from shardviz._core.placement import DeviceMesh
from shardviz._core.program import Collective, Gather
from shardviz._xla.hlo.dataflow import WholeWork, is_only_sliced, source_chain, spec_before, work_of
from shardviz._xla.hlo.origin import origin_of
from shardviz._xla.hlo.parser import (
    Computation,
    HloModule,
    Instruction,
    arrays_in,
    axes_of,
    device_groups,
    elements_of,
)

_COLLECTIVE = re.compile(r"(ragged-)?all-.*|collective-.*|reduce-scatter.*|send")


@dataclass(frozen=True)
class _Context:
    """Where a computation is called from."""

    callers: tuple[tuple[Computation, Instruction], ...] = ()
    count: int | None = 1
    note: str = ""


def read_collectives(
    text: str | HloModule, mesh: DeviceMesh, modules: Sequence[str], follows_gathers: bool = True
) -> tuple[list[Collective], list[Gather]]:
    program = HloModule(text) if isinstance(text, str) else text
    begun: set[tuple[str, str]] = set()
    collectives, gathers = [], []
    flows: dict[int, WholeWork] = {}
    for computation, instruction, context in _walk(program, program.entry, _Context()):
        # A TPU spreads one collective over a chain of fusions, each of which repeats it.
        if link := instruction.find(r'chain_id="(\d+)"'):
            key = link, instruction.find(r"channel_id=(\d+)")
            if key in begun:
                continue
            begun.add(key)
        collective = _collective(program, computation, instruction, context, mesh, modules)
        if collective.group_size == 1:  # along an axis of one device, nothing moves
            continue
        collectives.append(collective)
        if follows_gathers and instruction.opcode == "all-gather":
            flow = flows.setdefault(id(computation), WholeWork(computation, len(mesh)))
            before = source_chain(computation, instruction)
            of_input = before[-1].opcode in ("parameter", "get-tuple-element")
            spec = work = None
            if not collective.note and is_only_sliced(computation, instruction):
                spec = spec_before(before, len(collective.shape), mesh)
            elif not collective.note and (op := flow.after(instruction)):
                split = spec_before(before, len(collective.shape), mesh)
                work = work_of(computation, op, before, collective.shape, split)
                if work.is_asked_for and flow.feeds_split_product(instruction):
                    work = None  # as in Megatron's layout, when a layer's input is kept split
            first = list(takewhile(lambda step: step.opcode == "all-gather", before))[-1]
            chain = "/".join((*(caller.name for _, caller in context.callers), first.name))
            gathers.append(Gather(collective, of_input, spec, chain, work))
    return collectives, gathers


def _walk(
    program: HloModule, computation: Computation, context: _Context
) -> Iterator[tuple[Computation, Instruction, _Context]]:
    for instruction in computation.instructions.values():
        if _is_collective(instruction):
            yield computation, instruction, context
            continue
        is_branch = instruction.opcode == "conditional"
        note = "only if its branch is taken" if is_branch else context.note
        for callee, runs in program.callees(computation, instruction):
            count = None if runs is None or context.count is None else context.count * runs
            inner = _Context((*context.callers, (computation, instruction)), count, note)
            yield from _walk(program, callee, inner)


def _is_collective(instruction: Instruction) -> bool:
    return (
        _COLLECTIVE.fullmatch(instruction.opcode) is not None
        and not instruction.opcode.endswith(("-done", "-update"))
        and "is_host_transfer=true" not in instruction.rest
    )


def _kind_and_result(computation: Computation, instruction: Instruction) -> tuple[str, str]:
    kind, result = instruction.opcode.removesuffix("-start"), instruction.result
    if kind == "all-reduce" and computation.name.startswith("all-reduce-scatter"):
        return "reduce-scatter", computation.instructions[computation.root].result
    if kind == "send":
        return kind, elements_of(result)[0]
    if kind not in (instruction.opcode, "all-reduce"):  # it also lists its operands and its flags
        return kind, elements_of(result)[:2][-1]
    return kind, result


def _collective(
    program: HloModule,
    computation: Computation,
    instruction: Instruction,
    context: _Context,
    mesh: DeviceMesh,
    modules: Sequence[str],
) -> Collective:
    notes = [context.note]
    kind, result = _kind_and_result(computation, instruction)
    results = arrays_in(result)
    notes.append("" if results else f"its shape, {instruction.result:.60}, can't be read")
    try:
        groups = device_groups(instruction.rest, len(mesh))
        axes, group_size = axes_of(groups, mesh), len(groups[0])
    except (ValueError, KeyError):
        axes, group_size = (), 0
        notes.append("its device groups can't be read")
    places = (*context.callers, (computation, instruction))
    dtype, shape, _ = results[0] if results else ("", (), 0)
    return Collective(
        kind,
        axes,
        shape,
        dtype,
        sum(array.nbytes for array in results),
        *origin_of(program, places, modules, is_for_use=kind != "reduce-scatter"),
        count=context.count,
        group_size=group_size,
        note="; ".join(filter(None, notes)),
    )
