"""Finds the collectives in a partitioned program, and what caused each."""

import math
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import PurePath

from shardviz._read.hlo_flow import WholeWork, is_only_sliced, source_chain, spec_before, work_of
from shardviz._read.hlo_groups import axes_of, device_groups
from shardviz._read.hlo_text import Computation, Frame, HloModule, Instruction
from shardviz._records.communication import Collective, Gather
from shardviz._records.dtypes import ITEMSIZES
from shardviz._records.placement import DeviceMesh

SCOPE = "shardviz_module_"
"""Followed by a number, since some characters of a module's name would cut a scope short."""

_COLLECTIVE = re.compile(r"(ragged-)?all-.*|collective-.*|reduce-scatter.*|send|recv")
_CALLS = ("call", "while", "conditional", "fusion", "async-start")
_CALLEES = re.compile(
    r"(?:to_apply|calls|body|condition|_computations?)=\{?((?:%[\w.\-]+(?:, )?)+)"
)
_LIBRARY = re.compile(
    r"[/\\](jax|jaxlib|torch|torchax|shardviz|flax|ipykernel|IPython)[/\\]|contextlib"
)
_DTYPES = {"pred": "bool", "bf": "bfloat", "f": "float", "s": "int", "u": "uint", "c": "complex"}
_SEARCH_LIMIT = 200


@dataclass(frozen=True)
class _Context:
    """Where a computation is called from."""

    scope: str = ""
    count: int | None = 1
    note: str = ""


def read_collectives(
    text: str, mesh: DeviceMesh, modules: Sequence[str]
) -> tuple[list[Collective], list[Gather]]:
    program = HloModule(text)
    collectives, gathers = [], []
    flows: dict[int, WholeWork] = {}
    for computation, instruction, context in _walk(program, program.entry, _Context()):
        collective = _collective(program, computation, instruction, context, mesh, modules)
        if collective.group_size == 1:  # along an axis of one device, nothing moves
            continue
        collectives.append(collective)
        if collective.kind == "all-gather":
            flow = flows.setdefault(id(computation), WholeWork(computation))
            before = source_chain(computation, instruction)
            of_input = before[-1].opcode in ("parameter", "get-tuple-element")
            spec = work = None
            if not collective.note and is_only_sliced(computation, instruction):
                spec = spec_before(before, len(collective.shape), mesh)
            elif not collective.note and (op := flow.after(instruction)):
                split = spec_before(before, len(collective.shape), mesh)
                work = work_of(computation, op, before, collective.shape, split)
            first = list(takewhile(lambda step: step.opcode == "all-gather", before))[-1]
            chain = f"{context.scope}/{first.name}"
            gathers.append(Gather(collective, of_input, spec, chain, work))
    return collectives, gathers


def _walk(
    program: HloModule, computation: Computation, context: _Context
) -> Iterator[tuple[Computation, Instruction, _Context]]:
    for instruction in computation.instructions.values():
        opcode = instruction.opcode
        if _COLLECTIVE.fullmatch(opcode) and not opcode.endswith("-done"):
            yield computation, instruction, context
        elif opcode in _CALLS:
            runs = program.trip_count(computation, instruction) if opcode == "while" else 1
            note = "only if its branch is taken" if opcode == "conditional" else context.note
            callees = re.findall(r"%([\w.\-]+)", " ".join(_CALLEES.findall(instruction.rest)))
            for callee in callees:
                is_test = callee == instruction.find(r"condition=%([\w.\-]+)")
                count = (
                    None
                    if runs is None or context.count is None
                    else context.count * (runs + is_test)
                )
                inner = _Context(f"{context.scope}/{instruction.op_name}", count, note)
                yield from _walk(program, program.computations[callee], inner)


def _collective(
    program: HloModule,
    computation: Computation,
    instruction: Instruction,
    context: _Context,
    mesh: DeviceMesh,
    modules: Sequence[str],
) -> Collective:
    notes = [context.note]
    results = [
        (*_dtype(dtype), tuple(int(size) for size in dims.split(",") if size))
        for dtype, dims in re.findall(r"(\w+)\[([\d,]*)\]", instruction.result)
    ]
    notes.append("" if results else f"its shape, {instruction.result:.60}, can't be read")
    try:
        groups = device_groups(instruction.rest, len(mesh))
        axes, group_size = axes_of(groups, mesh), len(groups[0])
    except (ValueError, KeyError):
        axes, group_size = (), 0
        notes.append("its device groups can't be read")
    cause = _cause(computation, instruction)
    scope = f"{context.scope}/{cause.op_name}"
    numbers = re.findall(rf"{SCOPE}(\d+)", scope)
    dtype, _, shape = results[0] if results else ("", 0, ())
    return Collective(
        instruction.opcode.removesuffix("-start"),
        axes,
        shape,
        dtype,
        sum(itemsize * math.prod(dims) for _, itemsize, dims in results),
        module=modules[int(numbers[-1])] if numbers else None,
        source=_source(program.frames(cause)),
        phase="backward" if "transpose(" in scope else "forward",
        count=context.count,
        group_size=group_size,
        note="; ".join(filter(None, notes)),
    )


def _dtype(name: str) -> tuple[str, int]:
    """NumPy's name and the item size of an HLO type such as s32 or f8e4m3fn."""
    family, bits, variant = re.fullmatch(r"([^\d]*)(\d*)(.*)", name).groups()  # type: ignore[union-attr]
    dtype = _DTYPES.get(family, family) + bits + (f"_{variant}" if variant else "")
    return dtype, ITEMSIZES.get(dtype, max(1, int(bits or 8) // 8))


def _cause(computation: Computation, collective: Instruction) -> Instruction:
    """The collective itself, or if it has no origin on record, its nearest neighbour with one."""

    def nearest(neighbours: Callable[[Instruction], list[Instruction]]) -> Instruction | None:
        queue = deque([collective])
        for _ in range(_SEARCH_LIMIT):
            if not queue:
                break
            instruction = queue.popleft()
            if (
                "stack_frame_id=" in instruction.rest
                or "source_file=" in instruction.rest
                or SCOPE in instruction.op_name
            ):
                return instruction
            queue.extend(neighbours(instruction))
        return None

    return (
        nearest(lambda i: computation.users[i.name]) or nearest(computation.operands) or collective
    )


def _source(frames: list[Frame]) -> str:
    for file, line, function in frames:
        if "ipykernel_" in file or file.startswith("<ipython"):
            name = function.rpartition(".")[2]
            return (
                f"line {line} of {f'the cell of {name}()' if name.isidentifier() else 'its cell'}"
            )
        if not _LIBRARY.search(file):
            return f"{PurePath(file).name}:{line}"
    return ""
