"""Finds the module and the source line that an instruction of a program comes from."""

import re
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import PurePath
from typing import NamedTuple

from shardviz._xla.hlo.parser import Computation, Frame, HloModule, Instruction

SCOPE = "shardviz_module_"
"""Followed by a number, since some characters of a module's name would cut a scope short."""

_LIBRARY = re.compile(
    r"[/\\](jax|jaxlib|torch|torchax|shardviz|flax|ipykernel|IPython)[/\\]|contextlib"
)
_SEARCH_LIMIT = 200


class Origin(NamedTuple):
    module: str | None
    source: str
    phase: str


def origin_of(
    program: HloModule,
    places: Sequence[tuple[Computation, Instruction]],
    modules: Sequence[str],
    is_for_use: bool = False,
) -> Origin:
    """`places` are an instruction's callers, the outermost first, and then the instruction.

    One that has no origin on record gets that of its operands, or `is_for_use`, of its users.
    """
    causes = (_cause(*place, is_for_use) for place in reversed(places))
    cause = next(filter(None, causes), places[-1][1])
    scope = "/".join(each.op_name for each in (*(caller for _, caller in places[:-1]), cause))
    numbers = re.findall(rf"{SCOPE}(\d+)", scope)
    module = modules[int(numbers[-1])] if numbers else None
    return Origin(module, _source(program.frames(cause)), phase_of(scope))


def phase_of(op_name: str) -> str:
    return "backward" if "transpose(" in op_name else "forward"


def _cause(computation: Computation, start: Instruction, is_for_use: bool) -> Instruction | None:
    """The instruction itself, or if it has no origin on record, its nearest neighbour with one."""

    def nearest(neighbours: Callable[[Instruction], list[Instruction]]) -> Instruction | None:
        queue = deque([start])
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

    ways = [computation.operands, lambda instruction: computation.users[instruction.name]]
    return next(filter(None, map(nearest, reversed(ways) if is_for_use else ways)), None)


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
