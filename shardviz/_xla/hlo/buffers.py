"""Reads where XLA put each array of a program, and when, from its dump."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from shardviz._core.program import Buffer, Footprint
from shardviz._xla.hlo.origin import ModulesIn, origin_of, phase_of
from shardviz._xla.hlo.parser import CutShort, HloModule, arrays_in

_ALLOCATION = re.compile(r"allocation \d+: size (\d+), (?:page \d+, )?(.*)")
_VALUE = re.compile(r" value: <\d+ ([\w.\-]+)(\{[\d,]*\})?[^>]*> \(size=(\d+),offset=(\d+)\): (.*)")
_STEP = re.compile(r"^ {4}\d+:([\w.\-]+)$", re.MULTILINE)
_RANGE = re.compile(r"^ {4}([\w.\-]+\{[\d,]*\}):(\d+)-(\d+)$", re.MULTILINE)
_ELSEWHERE = re.compile(r"thread-local|color [1-9]")  # a colour is another kind of memory
_HOLDERS = ("parameter", "while", "tuple", "get-tuple-element", "conditional", "call")
_MOST_BUFFERS = 5000
_LARGE_CONSTANT = 2**20
_CONSTANT = -1
"""The number of an array that the function closes over, which is held as an argument is."""


class _Value(NamedTuple):
    instruction: str
    nbytes: int
    shape: str
    start: int
    end: int


@dataclass
class _Allocation:
    nbytes: int
    parameter: int | None
    is_result: bool
    slots: dict[int, list[_Value]]
    """By offset, the values that are stored there one after another, or that are one array."""


def read_footprint(
    program: HloModule,
    assignment: str,
    live_ranges: str,
    modules: ModulesIn,
    arguments: Sequence[str],
) -> Footprint:
    """`program` is the final one, and `arguments` names its parameters."""
    steps = _STEP.findall(live_ranges)
    allocations = list(_allocations(assignment, live_ranges, len(steps)))
    places = {
        name: (computation, instruction)
        for computation in program.computations.values()
        for name, instruction in computation.instructions.items()
    }
    timeline = _timeline(allocations, len(steps))
    peak = timeline.index(max(timeline))

    def described(allocation: _Allocation, slot: list[_Value], value: _Value) -> Buffer:
        dtype, shape, _ = next(iter(arrays_in(value.shape)), ("", (), 0))
        if allocation.parameter == _CONSTANT:
            return Buffer("argument", shape, dtype, value.nbytes, "a constant")
        if allocation.parameter is not None:
            # Tokens for side effects come before the arguments.
            number = allocation.parameter - max(0, parameters - len(arguments))
            name = arguments[number] if number >= 0 else None
            return Buffer("argument", shape, dtype, value.nbytes, name)
        is_result = allocation.is_result and value.end >= max(each.end for each in slot)
        kind: Literal["result", "temporary"] = "result" if is_result else "temporary"
        if places[value.instruction][1].opcode in _HOLDERS:  # what filled it says more than a loop
            same = (v for v in slot if v.shape == value.shape and v.start <= value.end)
            makers = [v for v in same if places[v.instruction][1].opcode not in _HOLDERS]
            value = max(makers, key=lambda each: each.start, default=value)
        origin = origin_of(program, [places[value.instruction]], modules)
        return Buffer(kind, shape, dtype, value.nbytes, *origin)

    parameters = sum(i.opcode == "parameter" for i in program.entry.instructions.values())
    live, temporaries = [], []
    for allocation in allocations:
        for slot in allocation.slots.values():
            if now := [value for value in slot if value.start <= peak <= value.end]:
                live.append((allocation, slot, max(now, key=lambda v: (v.nbytes, v.start))))
            if allocation.parameter is None and not allocation.is_result:
                temporaries.append((allocation, slot, max(slot, key=lambda v: v.nbytes)))
    live.sort(key=lambda each: -each[2].nbytes)
    largest = max(temporaries, key=lambda each: each[2].nbytes, default=None)
    of_arguments = sum(a.nbytes for a in allocations if a.parameter is not None)
    of_results = sum(a.nbytes for a in allocations if a.parameter is None and a.is_result)
    return Footprint(
        of_arguments,
        of_results,
        sum(allocation.nbytes for allocation in allocations) - of_arguments - of_results,
        tuple(itertools.starmap(described, live[:_MOST_BUFFERS])),
        largest and described(*largest),
        tuple(timeline),
        _turn([places[name][1].op_name if name in places else "" for name in steps]),
    )


def _allocations(assignment: str, live_ranges: str, steps: int) -> Iterator[_Allocation]:
    ranges = {name: (int(start), int(end)) for name, start, end in _RANGE.findall(live_ranges)}
    # Neither file marks its end, but both list the same values.
    if "(peak)" not in live_ranges or assignment.count("\n value: ") < len(ranges):
        raise CutShort
    for text in re.split(r"\n(?=allocation )", assignment.partition("\nTotal bytes")[0]):
        header = _ALLOCATION.match(text)
        if not header or _ELSEWHERE.search(header[2]):
            continue
        number = re.match(r"parameter (\d+)", header[2])
        parameter = int(number[1]) if number else _CONSTANT if "constant" in header[2] else None
        if parameter == _CONSTANT and int(header[1]) < _LARGE_CONSTANT:
            continue
        slots = defaultdict(list)
        for name, index, size, offset, shape in _VALUE.findall(text):
            span = ranges.get(name + (index or "{}"))
            if span and not shape.startswith(("(", "token")):
                span = span if parameter is None else (0, steps)  # the caller holds it throughout
                slots[int(offset)].append(_Value(name, int(size), shape, *span))
        yield _Allocation(int(header[1]), parameter, "live-out" in header[2], slots)


def _timeline(allocations: list[_Allocation], steps: int) -> list[int]:
    changes = [0] * (steps + 2)
    for allocation in allocations:
        for slot in allocation.slots.values():
            # Values that overlap in one place are one array, so the largest of them counts.
            edges = sorted({edge for value in slot for edge in (value.start, value.end + 1)})
            held = [0] * len(edges)
            position = {edge: i for i, edge in enumerate(edges)}
            for value in slot:
                for i in range(position[value.start], position[value.end + 1]):
                    held[i] = max(held[i], value.nbytes)
            for edge, now, before in zip(edges, held, [0, *held], strict=False):
                changes[min(edge, steps + 1)] += now - before
    return list(itertools.accumulate(changes))[: max(1, steps)]


def _turn(op_names: list[str]) -> int | None:
    """The step that best parts the forward pass from the backward, which XLA mixes a little."""
    votes = [0 if not name else -1 if phase_of(name) == "backward" else 1 for name in op_names]
    lead = list(itertools.accumulate(votes, initial=0))
    return lead.index(max(lead)) if -1 in votes else None
