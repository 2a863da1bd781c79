"""The ops of a traced program, as their author knows them: by name, source line and module."""

import linecache
import re
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import PurePath
from types import CodeType
from typing import NamedTuple

from shardviz._core.program import Scope
from shardviz._xla.compat.op_marks import MarkedOp, Place, place_of
from shardviz._xla.hlo.origin import ModulesIn, is_library, phase_of, source_of
from shardviz._xla.hlo.parser import Frame

_NAMES = {
    "dot_general": "matmul",
    "ragged_dot_general": "ragged matmul",
    "conv_general_dilated": "convolution",
    "add_any": "add",
    "mul": "multiply",
    "div": "divide",
    "sub": "subtract",
    "neg": "negate",
    "integer_pow": "pow",
    "select_n": "where",
    "convert_element_type": "cast",
    "broadcast_in_dim": "broadcast",
    "reduce_sum": "sum",
    "max": "maximum",
    "min": "minimum",
    "reduce_max": "max",
    "reduce_min": "min",
    "reduce_prod": "prod",
    "reduce_and": "all",
    "reduce_or": "any",
    "sharding_constraint": "constraint",
    "reduce_scatter": "psum_scatter",
    "pjit": "jit",
}
OUR_GRAD = "sv.grad"
"""The name of the ops with which it shards a gradient as its array is."""
_SCOPES = ("scan", "while", "cond", "shard_map")
_TARGET = re.compile(r"\s*([\w.]+)\s*(?::[^=]+)?[-+*/@]?=\s*")
_LONGEST_NAME = 24

Site = tuple[tuple[CodeType, int], ...]
"""The frames of the user's own code, the innermost first."""


class UserOp(NamedTuple):
    name: str
    site: Site
    source: str
    code: str
    """The text of its source line."""
    result: str
    """What that line calls the value of the expression that the op is a part of."""
    modules: tuple[str, ...]
    """The outermost first."""
    phase: str
    is_recomputed: bool
    scopes: tuple[Scope, ...]
    holders: tuple[int, ...]
    """The positions of the ops, such as a jit or a scan, in whose functions it stands."""
    axes: tuple[str, ...]
    """The mesh axes that it names, as `axis_index` does."""
    is_unrolled: bool = False
    """True in a scan whose body stands in the program several times."""
    places_operands: bool = False
    """True for a jit with in_shardings."""

    @property
    def module(self) -> str | None:
        return self.modules[-1] if self.modules else None


def read_ops(equations: Sequence[MarkedOp], modules: ModulesIn) -> list[UserOp]:
    ops: list[UserOp] = []
    paths: list[str] = []
    ours: set[int] = set()
    is_own, describe = cache(_is_own), cache(_describe)
    for equation in equations:
        site = _own_frames(equation, is_own)
        path = equation.scope
        scopes: tuple[Scope, ...] = ()
        holders: tuple[int, ...] = ()
        is_unrolled = False
        is_ours = any(code.co_name == "laid_out_like" for code, _ in equation.frames)
        if (number := equation.holder) is not None:
            holder, outer = equations[number], ops[number]
            path, holders = f"{paths[number]}/{path}", (*outer.holders, number)
            scopes, is_ours = outer.scopes, is_ours or number in ours
            is_unrolled = outer.is_unrolled or holder.params.get("unroll", 1) != 1
            if holder.primitive in _SCOPES:
                branch = equation.branch if holder.primitive == "cond" else None
                scopes += (Scope(holder.primitive, outer.source, branch, number),)
            # A library's jit is traced once, and its ops keep the frames of that first call.
            if not site or is_library(holder.defined_in):
                site = outer.site
        paths.append(path)
        if is_ours:
            ours.add(len(ops))
        source, code, result = describe(*site[0]) if site else ("", "", "")
        axes = equation.params.get("axis_name", ())
        name = re.sub(r"_(invariant|reduced)$|^unreduced_|(?<=psum)2", "", equation.primitive)
        op = UserOp(
            OUR_GRAD if is_ours and name != "jit" else _NAMES.get(name, name),
            site,
            source,
            code,
            result,
            modules(path),
            "backward" if is_ours else phase_of(path),
            "rematted_computation" in path,
            scopes,
            holders,
            tuple(map(str, axes if isinstance(axes, tuple) else (axes,))),
            is_unrolled,
            any(hasattr(each, "spec") for each in equation.params.get("in_shardings", ())),
        )
        ops.append(op)
    return ops


def runs_linen(equations: Sequence[MarkedOp]) -> bool:
    files = {code.co_filename for equation in equations for code, _ in equation.frames}
    return any(PurePath(file).match("flax/linen/module.py") for file in files)


def _is_own(file: str) -> bool:
    return not is_library(file)


def _own_frames(equation: MarkedOp, is_own: Callable[[str], bool]) -> Site:
    """Without the frames of whoever asked for the trace."""
    own = []
    for frame in equation.frames:
        if frame[0].co_name == "trace_afresh":
            break
        if is_own(frame[0].co_filename):
            own.append(frame)
    return tuple(own)


def _describe(code: CodeType, offset: int) -> tuple[str, str, str]:
    place = place_of(code, offset)
    line = linecache.getline(place.file, place.line)
    source = source_of([Frame(place.file, place.line, place.function)])
    return source, line.strip(), _result_name(place, line)


def _result_name(place: Place, line: str) -> str:
    """The variable that the expression is assigned to, or else its own text, if that is short."""

    def text(line: str, start: int | None, stop: int | None) -> str:
        return line.encode()[start:stop].decode(errors="replace")  # columns count bytes

    last = linecache.getline(place.file, place.end_line)
    rest = text(last, place.end_column, None).partition("#")[0].strip()
    if not rest and (target := _TARGET.fullmatch(text(line, None, place.column))):
        return target[1]
    is_one_line = place.line == place.end_line
    expression = text(line, place.column, place.end_column if is_one_line else None).strip()
    expression = expression.removeprefix("self.")
    if is_one_line and len(expression) <= _LONGEST_NAME:
        return expression
    call = re.fullmatch(r"([\w.]+)\([^()]*\)?", expression)
    return f"{call[1]}(…)" if call else ""
