"""Parses the text of an HLO module as far as its readers need, with each way to write groups."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardviz._core.placement import DeviceMesh
from shardviz._core.types import ITEMSIZES, Shape

_HEADER = re.compile(r"(ENTRY )?%?([\w.\-]+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(ROOT )?%?([\w.\-]+) = (.*?) ([a-z][a-z0-9\-]*)\((.*)")
_NAME = re.compile(r"%([\w.\-]+(?:#\d+)?)")
_CALLS = ("call", "while", "conditional", "fusion", "async")
_CALLEES = re.compile(
    r"(?:to_apply|calls|body|condition|_computations?)=\{?((?:%[\w.\-]+(?:, )?)+)"
)
_DTYPES = {"pred": "bool", "bf": "bfloat", "f": "float", "s": "int", "u": "uint", "c": "complex"}
_TABLES = ("FileNames", "FunctionNames", "FileLocations", "StackFrames")


class Frame(NamedTuple):
    file: str
    line: int
    function: str


class Array(NamedTuple):
    dtype: str
    shape: Shape
    nbytes: int


@lru_cache(maxsize=4096)
def arrays_in(shapes: str) -> tuple[Array, ...]:
    """Those of a text such as "(f32[2,3]{1,0}, s32[])", under NumPy's names."""
    arrays = []
    for name, dims in re.findall(r"\b(?!token)([a-z]\w*)\[([\d,]*)\]", shapes):
        family, bits, variant = re.fullmatch(r"(\D*)(\d*)(.*)", name).groups()  # type: ignore[union-attr]
        dtype = _DTYPES.get(family, family) + bits + (f"_{variant}" if variant else "")
        shape = tuple(int(size) for size in dims.split(",") if size)
        itemsize = ITEMSIZES.get(dtype, max(1, int(bits or 8) // 8))
        arrays.append(Array(dtype, shape, itemsize * math.prod(shape)))
    return tuple(arrays)


def elements_of(shapes: str) -> list[str]:
    """The parts of a tuple's text, which may be tuples again."""
    parts, depth = [""], 0
    for letter in shapes[1:-1]:
        depth += (letter in "([{") - (letter in ")]}")
        if letter == "," and not depth:
            parts.append("")
        else:
            parts[-1] += letter
    return parts


class CutShort(ValueError):
    """The text ends before the program does."""

    def __init__(self, message: str = "XLA's dump is cut short") -> None:
        super().__init__(message)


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

    def numbers(self, attribute: str) -> list[int]:
        """Those of an attribute such as dimensions={0,2}."""
        return _numbers(self.find(rf"\b{attribute}=\{{([\d,]*)"))

    @cached_property
    def shape(self) -> Shape:
        """That of its first array."""
        return next((array.shape for array in arrays_in(self.result)), ())

    @cached_property
    def sharding(self) -> str:
        return self.find(r", sharding=(\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\})")

    @property
    def target(self) -> str:
        return self.find(r'custom_call_target="([^"]*)"')

    @cached_property
    def op_name(self) -> str:
        return self.find(r'op_name="((?:[^"\\]|\\.)*)"')


@dataclass
class Computation:
    name: str = ""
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
            result = self.instructions[whole].result
            for number in index.split("#"):
                result = elements_of(result)[int(number)]
            return Instruction(name, result, "get-tuple-element", f"%{whole}), index={index}")
        return self.instructions[name]

    def keeps(self, slot: int) -> bool:
        """For a loop's body, whether it passes this element of its state on unchanged."""
        root = self.origin(self.instructions[self.root])
        if root.opcode != "tuple":
            return False
        end = self.origin(self.operands(root)[slot])
        return _slot(end) == slot and self.operands(end)[0].opcode == "parameter"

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
                current = self.computations[match[2]] = Computation(match[2])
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

    def callees(
        self, caller: Computation, instruction: Instruction
    ) -> list[tuple[Computation, int | None]]:
        """What an instruction runs and how often, which is None if the data decide."""
        if instruction.opcode.removesuffix("-start") not in _CALLS:
            return []
        names = _NAME.findall(" ".join(_CALLEES.findall(instruction.rest)))
        if instruction.opcode != "while":
            return [(self.computations[name], 1) for name in names]
        runs, test = (
            self._trip_count(caller, instruction),
            instruction.find(r"condition=%([\w.\-]+)"),
        )
        return [(self.computations[n], None if runs is None else runs + (n == test)) for n in names]

    def _trip_count(self, caller: Computation, loop: Instruction) -> int | None:
        """How often a while loop runs, if it counts in equal steps between constants."""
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

        def constant(value: Instruction) -> int | None:
            """One that stands in the loop, or is carried round it unchanged."""
            carried = _slot(value)
            if carried is not None and body.keeps(carried):
                value = caller.origin(caller.operands(start)[carried])
            return _integer(value)

        stride, count = 0, body.origin(body.operands(step)[slot])
        while count.opcode == "add":
            count, term = map(body.origin, body.operands(count))
            if (added := constant(term)) is None:
                return None
            stride += added
        first, last = _integer(caller.origin(caller.operands(start)[slot])), constant(limit)
        if first is None or last is None or _slot(count) != slot or stride < 1:
            return None
        return len(range(first, last, stride))


def _slot(instruction: Instruction) -> int | None:
    is_element = instruction.opcode == "get-tuple-element"
    return int(instruction.find(r"index=(\d+)")) if is_element else None


def _integer(instruction: Instruction) -> int | None:
    value = instruction.find(r"^(-?\d+)\)") if instruction.opcode == "constant" else ""
    return int(value) if value else None


_LISTED = re.compile(r"(?:replica_groups|source_target_pairs)=\{((?:\{[\d,]*\},? ?)*)\}")
_IOTA = re.compile(r"replica_groups=\[([\d,]+)\]<=(\[[\d,]+\](?:T\([\d,]+\))?)")
MESH = r"mesh\[(.*?)\](?:, device_ids=\((.*?)\))?"
_MESH = re.compile(rf"replica_groups={MESH} \{{(.*?)\}}")
_AXIS = re.compile(r"'([^']*)'(?::\((\d+)\)(\d+))?")


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]


def device_order(text: str) -> NDArray[np.int64]:
    """A list of numbers, or "[4,2]T(1,0)": counting numbers in that shape, transposed."""
    if not text.startswith("["):
        return np.array(_numbers(text))
    shape, _, transposition = map(_numbers, text.partition("T"))
    return (
        np.arange(math.prod(shape))
        .reshape(shape)
        .transpose(transposition or range(len(shape)))
        .ravel()
    )


def device_groups(attributes: str, devices: int) -> list[list[int]]:
    """Positions in the program's device order. For a permute, each source with its target."""
    if match := _LISTED.search(attributes):
        groups = [_numbers(group) for group in re.findall(r"\{[\d,]*\}", match[1])]
        return groups or [list(range(devices))]
    if match := _IOTA.search(attributes):
        return device_order(match[2]).reshape(_numbers(match[1])).tolist()
    if match := _MESH.search(attributes):
        return groups_along(*match.groups())
    raise ValueError("no device groups found")


def groups_along(mesh: str, device_ids: str | None, along: str) -> list[list[int]]:
    """Groups along whole axes, or along 'x':(2)4, the 4 that follow a factor of 2 within x."""
    sizes = {name: int(size) for name, size in re.findall(r"'([^']*)'=(\d+)", mesh)}
    order = device_order(device_ids) if device_ids else np.arange(math.prod(sizes.values()))
    axes = _AXIS.findall(along)
    shape: list[int] = []
    position: dict[tuple[str, str], int] = {}
    for name, size in sizes.items():
        done = 1
        for before, length, key in sorted(
            (int(b or 1), int(n or size), b) for a, b, n in axes if a == name
        ):
            shape += [before // done, length]
            position[name, key], done = len(shape) - 1, before * length
        shape.append(size // done)
    inner = [position[name, before] for name, before, _ in axes]
    outer = [dim for dim in range(len(shape)) if dim not in inner]
    grouped = order.reshape(shape).transpose(outer + inner)
    return grouped.reshape(-1, math.prod(shape[dim] for dim in inner)).tolist()


def axes_of(groups: list[list[int]], mesh: DeviceMesh) -> tuple[str, ...]:
    """The mesh axes along which the devices of a group differ."""
    coordinates = np.unravel_index(np.array(groups), tuple(mesh.sizes.values()))
    return tuple(a for a, c in zip(mesh.sizes, coordinates, strict=True) if (c != c[:, :1]).any())
