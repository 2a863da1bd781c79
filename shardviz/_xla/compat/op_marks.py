"""Gives each op of a traced program a scope of its own, which XLA keeps through all its passes.

Without one, nothing tells which op of the user's an instruction comes from: XLA renames and
reorders them, and both halves of a matmul's gradient have the same metadata.
"""

import contextlib
import threading
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

from jax._src import core, source_info_util
from jax._src.interpreters.partial_eval import JaxprStackFrame
from jax.extend.core import ClosedJaxpr

from shardviz._compat import patches
from shardviz._compat.patches import ScopedPatch

MARK = "shardviz_op_"
"""Followed by the op's position in program order."""

_JITS = ("jit", "pjit")
_HOLDERS = {
    *_JITS,
    *("closed_call", "core_call", "checkpoint", "remat2", "shard_map"),
    *("custom_jvp_call", "custom_vjp_call", "scan", "while", "cond"),
}
"""The primitives whose jaxprs are parts of the program. A kernel's is not."""


class Place(NamedTuple):
    """The expression that a frame was evaluating."""

    file: str
    function: str
    line: int
    column: int
    end_line: int
    end_column: int


class MarkedOp(NamedTuple):
    primitive: str
    params: dict[str, Any]
    scope: str
    frames: list[tuple[CodeType, int]]
    """The innermost first, for `place_of`."""
    holder: int | None
    """The position of the equation whose jaxpr it stands in."""
    branch: int
    """Which of that one's jaxprs it stands in."""
    defined_in: str
    """For a `jit`, the file of its function."""


def place_of(code: CodeType, offset: int) -> Place:
    frame = source_info_util.raw_frame_to_frame(code, offset)
    span = frame.start_line, frame.start_column, frame.end_line, frame.end_column
    return Place(frame.file_name, frame.function_name, *span)


def each_op(jaxpr: Any) -> Iterator[Any]:
    """The equations that `mark` would number."""
    for equation in jaxpr.eqns:
        yield equation
        if equation.primitive.name in _HOLDERS:
            for inner in core.jaxprs_in_params(equation.params):
                yield from each_op(inner)


class TooManyOps(Exception):
    pass


@contextlib.contextmanager
def at_most(ops: int | None) -> Iterator[None]:
    """Stops this thread's tracing once a jaxpr is longer, since a long loop can take minutes."""
    add, thread = JaxprStackFrame.add_eqn, threading.get_ident()

    def counted(frame: Any, equation: Any) -> None:
        if ops and len(frame.tracing_eqns) >= ops and threading.get_ident() == thread:
            raise TooManyOps
        add(frame, equation)

    patch = patches.applied(ScopedPatch.OP_LIMIT, JaxprStackFrame, "add_eqn", counted)
    with patch if ops else contextlib.nullcontext():
        yield


def mark(traced: Any) -> list[MarkedOp]:
    """Changes `traced`, which no cache may share. The jaxprs within it are copied."""
    found: list[MarkedOp] = []

    def marked(equation: Any, holder: int | None, branch: int) -> Any:
        number, info, params = len(found), equation.source_info, equation.params
        name = equation.primitive.name
        frames = list(zip(*info.traceback.raw_frames(), strict=True)) if info.traceback else []
        file = params["jaxpr"].jaxpr.debug_info.func_filename or "" if name in _JITS else ""
        found.append(MarkedOp(name, params, str(info.name_stack), frames, holder, branch, file))
        if name in _HOLDERS:
            params = {key: copied(value, number, 0) for key, value in params.items()}
        own = info.replace(name_stack=info.name_stack.extend(f"{MARK}{number}"))
        return equation.replace(params=params, source_info=own)

    def copied(value: Any, holder: int, branch: int) -> Any:
        if isinstance(value, core.Jaxpr):
            return value.replace(eqns=[marked(each, holder, branch) for each in value.eqns])
        if isinstance(value, ClosedJaxpr):
            return value.replace(jaxpr=copied(value.jaxpr, holder, branch))
        if type(value) is tuple:
            return tuple(copied(each, holder, number) for number, each in enumerate(value))
        return value

    equations = traced.jaxpr.jaxpr.eqns
    equations[:] = [marked(equation, None, 0) for equation in equations]
    return found


def makers(jaxpr: Any) -> list[int | None]:
    """For each result of a jaxpr that has been marked, the position of the op that makes it."""
    found: dict[int, int | None] = {}
    for equation in jaxpr.eqns:
        own = [int(equation.source_info.name_stack.stack[-1].name.removeprefix(MARK))]
        is_jit = equation.primitive.name in _JITS
        ops = makers(equation.params["jaxpr"].jaxpr) if is_jit else own * len(equation.outvars)
        found.update(zip(map(id, equation.outvars), ops, strict=True))
    return [found.get(id(variable)) for variable in jaxpr.outvars]
