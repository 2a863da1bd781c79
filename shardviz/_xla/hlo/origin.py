"""Finds the module and the source line that an instruction of a program comes from."""

import re
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import PurePath
from typing import NamedTuple

from shardviz._xla.compat.op_marks import MARK
from shardviz._xla.hlo.parser import Computation, Frame, HloModule, Instruction

SCOPE = "shardviz_module_"
"""Followed by a number, since some characters of a module's name would cut a scope short."""

_LIBRARY = re.compile(
    r"[/\\](jax|jaxlib|torch|torchax|shardviz|flax|ipykernel|IPython)[/\\]|contextlib"
)
_MARKS = re.compile(rf"{MARK}(\d+)")
_NOT_MODULES = re.compile(rf"jit\([^()]*\)|while/(body|cond)|{MARK}\d+\)*/\w+")
_SEARCH_LIMIT = 200


ModulesIn = Callable[[str], tuple[str, ...]]
"""Gives the modules of a scope's path, the outermost first."""


def marked_modules(names: Sequence[str]) -> ModulesIn:
    return lambda path: tuple(names[int(each)] for each in re.findall(rf"{SCOPE}(\d+)", path))


def linen_modules(arguments: Sequence[str]) -> ModulesIn:
    """Linen names a scope after each module, as it does the module's parameters.

    Unlike marks of ours, those scopes are also in a function that `jit` has traced before.
    """
    paths = {tuple(name.split(".")[:-1]) for name in arguments}
    known = {path[i:j] for path in paths for j in range(len(path) + 1) for i in range(j)}

    def modules_in(path: str) -> tuple[str, ...]:
        found: list[tuple[str, ...]] = [()]
        for scope in re.split(r"[/()]", _NOT_MODULES.sub("", path)):
            if (longer := (*found[-1], scope.partition(".")[0])) in known:
                found.append(longer)
        return tuple(map(".".join, found[1:]))

    return modules_in


class Origin(NamedTuple):
    module: str | None
    source: str
    phase: str


def origin_of(
    program: HloModule,
    places: Sequence[tuple[Computation, Instruction]],
    modules: ModulesIn,
    is_for_use: bool = False,
) -> Origin:
    """`places` are an instruction's callers, the outermost first, and then the instruction.

    One that has no origin on record gets that of its operands, or `is_for_use`, of its users.
    """
    causes = (_cause(*place, is_for_use) for place in reversed(places))
    cause = next(filter(None, causes), places[-1][1])
    scope = "/".join(each.op_name for each in (*(caller for _, caller in places[:-1]), cause))
    module = next(reversed(modules(scope)), None)
    return Origin(module, source_of(program.frames(cause)), phase_of(scope))


def op_of(instruction: Instruction) -> int | None:
    """The position of the traced op that it comes from, if it bears a mark."""
    marks = _MARKS.findall(instruction.op_name)
    return int(marks[-1]) if marks else None


def nearest_op(places: Sequence[tuple[Computation, Instruction]]) -> int | None:
    """Like `op_of`, but one without a mark gets that of its callers, or else of a neighbour."""
    own = (op_of(instruction) for _, instruction in reversed(places))
    found = next((op for op in own if op is not None), None)
    cause = _cause(*places[-1], is_for_use=True) if found is None else None
    return op_of(cause) if cause else found


def is_library(file: str) -> bool:
    return _LIBRARY.search(file) is not None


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


def source_of(frames: list[Frame]) -> str:
    for file, line, function in frames:
        if "ipykernel_" in file or file.startswith("<ipython"):
            name = function.rpartition(".")[2]
            return (
                f"line {line} of {f'the cell of {name}()' if name.isidentifier() else 'its cell'}"
            )
        if not is_library(file):
            return f"{PurePath(file).name}:{line}"
    return ""
