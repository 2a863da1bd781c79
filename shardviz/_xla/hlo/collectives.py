"""Finds the collectives in a partitioned program, and what caused each."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

from shardviz._core.placement import DeviceMesh
from shardviz._core.program import Collective, Gather
from shardviz._xla.hlo.dataflow import WholeWork, is_only_sliced, source_chain, spec_before, work_of
from shardviz._xla.hlo.origin import ModulesIn, nearest_op, origin_of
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


@dataclass(frozen=True)
class Located:
    """A collective, and where it stands in its program."""

    collective: Collective
    program: HloModule
    mesh: DeviceMesh
    places: tuple[tuple[Computation, Instruction], ...]
    """Its callers, the outermost first, and then its own instruction."""

    @property
    def computation(self) -> Computation:
        return self.places[-1][0]

    @property
    def instruction(self) -> Instruction:
        return self.places[-1][1]

    @cached_property
    def op(self) -> int | None:
        return nearest_op(self.places)

    @property
    def groups(self) -> tuple[tuple[int, ...], ...]:
        """By the devices' ids."""
        if not self.collective.group_size:
            return ()
        positions = device_groups(self.instruction.rest, len(self.mesh))
        return tuple(map(tuple, self.mesh.id_array.ravel()[positions].tolist()))

    @property
    def reduction(self) -> str:
        """The opcode with which it combines two values."""
        combiner = self.program.computations[self.instruction.find(r"to_apply=%([\w.\-]+)")]
        return combiner.instructions[combiner.root].opcode


def find_collectives(program: HloModule, mesh: DeviceMesh, modules: ModulesIn) -> list[Located]:
    begun: set[tuple[str, str]] = set()
    found = []
    for computation, instruction, context in _walk(program, program.entry, _Context()):
        # A TPU spreads one collective over a chain of fusions, each of which repeats it.
        if link := instruction.find(r'chain_id="(\d+)"'):
            key = link, instruction.find(r"channel_id=(\d+)")
            if key in begun:
                continue
            begun.add(key)
        collective = _collective(program, computation, instruction, context, mesh, modules)
        if collective.group_size != 1:  # along an axis of one device, nothing moves
            places = (*context.callers, (computation, instruction))
            found.append(Located(collective, program, mesh, places))
    return found


def follow_gathers(found: Sequence[Located]) -> list[Gather]:
    gathers = []
    flows: dict[int, WholeWork] = {}
    for each in found:
        collective, mesh, (computation, instruction) = each.collective, each.mesh, each.places[-1]
        if instruction.opcode == "all-gather":
            flow = flows.setdefault(id(computation), WholeWork(computation, len(mesh)))
            before = source_chain(computation, instruction)
            of_input = before[-1].opcode in ("parameter", "get-tuple-element")
            spec = work = None
            if not collective.note and is_only_sliced(computation, instruction):
                spec = spec_before(before, len(collective.shape), mesh)
            elif not collective.note and (op := flow.after(instruction)):
                split = spec_before(before, len(collective.shape), mesh)
                work = work_of(computation, op, before, collective.shape, split)
                if work.is_asked_for and flow.feeds_sharded_matmul(instruction):
                    work = None  # as in Megatron's layout, when a layer's input is kept split
            first = list(takewhile(lambda step: step.opcode == "all-gather", before))[-1]
            chain = "/".join((*(caller.name for _, caller in each.places[:-1]), first.name))
            gathers.append(Gather(collective, of_input, spec, chain, work))
    return gathers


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
    modules: ModulesIn,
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
