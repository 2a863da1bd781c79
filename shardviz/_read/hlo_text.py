"""Parses the text of an HLO module, as far as finding its collectives needs."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

_HEADER = re.compile(r"(ENTRY )?%?([\w.\-]+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(ROOT )?%?([\w.\-]+) = (.*?) ([a-z][a-z0-9\-]*)\((.*)")
_NAME = re.compile(r"%([\w.\-]+(?:#\d+)?)")
_TABLES = ("FileNames", "FunctionNames", "FileLocations", "StackFrames")


class Frame(NamedTuple):
    file: str
    line: int
    function: str


class CutShort(ValueError):
    """The text ends before the program does."""


@dataclass
class Instruction:
    name: str
    result: str
    opcode: str
    rest: str
    """Everything after the opening parenthesis."""

    @cached_property
    def operands(self) -> list[str]:
        return _NAME.findall(self.rest.partition(")")[0])

    def find(self, pattern: str) -> str:
        """What the pattern's group captures, or ""."""
        match = re.search(pattern, self.rest)
        return match[1] if match else ""

    @cached_property
    def op_name(self) -> str:
        return self.find(r'op_name="((?:[^"\\]|\\.)*)"')


@dataclass
class Computation:
    instructions: dict[str, Instruction] = field(default_factory=dict)
    root: str = ""

    @cached_property
    def users(self) -> dict[str, list[Instruction]]:
        users = defaultdict(list)
        for instruction in self.instructions.values():
            for operand in instruction.operands:
                users[operand.partition("#")[0]].append(instruction)
        return users

    def operands(self, instruction: Instruction) -> list[Instruction]:
        known = (
            name for name in instruction.operands if name.partition("#")[0] in self.instructions
        )
        return list(map(self._named, known))

    def _named(self, name: str) -> Instruction:
        whole, _, index = name.partition("#")  # newer XLA writes a tuple's element as %tuple#1
        if index:
            return Instruction(name, "", "get-tuple-element", f"%{whole}), index={index}")
        return self.instructions[name]

    def origin(self, instruction: Instruction) -> Instruction:
        """The instruction that a chain of copies starts from."""
        while instruction.opcode == "copy":
            (instruction,) = self.operands(instruction)
        return instruction


class HloModule:
    def __init__(self, text: str) -> None:
        self.computations: dict[str, Computation] = {}
        self.entry = Computation()
        self._tables: dict[str, dict[int, str]] = {name: {} for name in _TABLES}
        table, current = None, Computation()
        for line in text.splitlines():
            if match := _INSTRUCTION.match(line):
                current.instructions[match[2]] = Instruction(*match.groups()[1:])
                current.root = match[2] if match[1] else current.root
            elif match := _HEADER.match(line):
                current = self.computations[match[2]] = Computation()
                self.entry = current if match[1] else self.entry
            elif line in self._tables:
                table = self._tables[line]
            elif table is not None and (match := re.match(r"(\d+) (.*)", line)):
                table[int(match[1])] = match[2]
        # The entry comes last, and only a computation's end is a line that is just a brace.
        if not self.entry.root or "\n}" not in text[text.rfind("ENTRY ") :]:
            raise CutShort

    def frames(self, instruction: Instruction) -> list[Frame]:
        """The files and lines that made an instruction, the innermost first."""
        if file := instruction.find(r'source_file="([^"]*)"'):
            return [Frame(file, int(instruction.find(r"source_line=(\d+)") or 0), "")]
        frames = []
        frame = int(instruction.find(r"stack_frame_id=(\d+)") or 0)
        while frame in self._tables["StackFrames"]:
            location, parent = map(int, re.findall(r"=(\d+)", self._tables["StackFrames"][frame]))
            place = dict(re.findall(r"(\w+)=(\d+)", self._tables["FileLocations"][location]))
            file = self._tables["FileNames"][int(place["file_name_id"])].strip('"')
            function = self._tables["FunctionNames"][int(place["function_name_id"])].strip('"')
            frames.append(Frame(file, int(place["line"]), function))
            frame = min(parent, frame) - 1  # parents are printed one too high
        return frames

    def trip_count(self, caller: Computation, loop: Instruction) -> int | None:
        """How often a while loop runs, if it counts by one between constants."""
        if known := loop.find(r'"known_trip_count":\{"n":"(\d+)"'):
            return int(known)
        condition, body = (
            self.computations[loop.find(rf"{part}=%?([\w.\-]+)")] for part in ("condition", "body")
        )
        test = condition.origin(condition.instructions[condition.root])
        start, step = caller.origin(caller.operands(loop)[0]), body.instructions[body.root]
        if test.find(r"direction=(\w+)") != "LT" or {start.opcode, step.opcode} != {"tuple"}:
            return None
        counter, limit = map(condition.origin, condition.operands(test))
        if (slot := _slot(counter)) is None:
            return None
        increment = body.origin(body.operands(step)[slot])
        terms = [body.origin(term) for term in body.operands(increment)]
        if increment.opcode != "add" or _slot(terms[0]) != slot or _integer(terms[1]) != 1:
            return None
        carried = _slot(limit)
        if carried is not None and _slot(body.origin(body.operands(step)[carried])) == carried:
            limit = caller.origin(caller.operands(start)[carried])
        first, last = _integer(caller.origin(caller.operands(start)[slot])), _integer(limit)
        return None if first is None or last is None else max(0, last - first)


def _slot(instruction: Instruction) -> int | None:
    is_element = instruction.opcode == "get-tuple-element"
    return int(instruction.find(r"index=(\d+)")) if is_element else None


def _integer(instruction: Instruction) -> int | None:
    value = instruction.find(r"^(-?\d+)\)") if instruction.opcode == "constant" else ""
    return int(value) if value else None
