"""The names that each line of a function uses, read from its bytecode."""

import dis
import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise, takewhile
from types import CodeType

_GLOBAL_OPS = ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME")
_LOAD_OPS = ("LOAD_ATTR", "LOAD_METHOD")
_ATTRIBUTE_OPS = (*_LOAD_OPS, "LOAD_SUPER_ATTR", "STORE_ATTR", "DELETE_ATTR", "IMPORT_FROM")
_FILLERS = ("EXTENDED_ARG", "PUSH_NULL", "PRECALL", "KW_NAMES")
_BY_NAME = ("getattr", "hasattr", "setattr", "delattr")
_ANY_ATTRIBUTE = ("vars", "dir", "__dict__", "__getattr__", "__getattribute__", "__setattr__")
_LITERAL_NAME = re.compile(
    r"LOAD_(FAST\w*|DEREF|GLOBAL) (LOAD_ATTR )*(?P<name>LOAD_CONST )"
    r"(LOAD_(CONST|SMALL_INT) |LOAD_(FAST\w*|DEREF|GLOBAL) (LOAD_ATTR )*)?CALL "
)
"""The instructions of the arguments in `getattr(a.b, "name", c.d)`."""


@dataclass
class SourceLine:
    paths: list[list[str]] = field(default_factory=list)
    """Each global, with the attributes that are taken from it, as in `torch.nn.functional`."""
    attributes: set[str] = field(default_factory=set)
    imports: list[str] = field(default_factory=list)
    computes_names: bool = False
    """Whether it may use attributes that it doesn't name."""


@lru_cache(maxsize=4096)
def lines_of(code: CodeType) -> dict[int | None, SourceLine]:
    steps = [step for step in dis.get_instructions(code) if step.opname not in _FILLERS]
    lines: dict[int | None, SourceLine] = defaultdict(SourceLine)
    for number, step in enumerate(steps):
        line = lines[step.positions.lineno if step.positions else None]
        if step.opname in _GLOBAL_OPS:
            later = steps[number + 1 :]
            taken = takewhile(lambda each: each.opname in _LOAD_OPS, later)
            line.paths.append([step.argval, *(each.argval for each in taken)])
            if step.argval in _BY_NAME and (name := _literal_name(later)):
                line.attributes.add(name)
            elif step.argval in (*_BY_NAME, *_ANY_ATTRIBUTE):
                line.computes_names = True
        elif step.opname in _ATTRIBUTE_OPS:
            line.attributes.add(step.argval)
            line.computes_names |= step.argval in _ANY_ATTRIBUTE
        elif step.opname == "IMPORT_NAME":
            line.imports.append(step.argval)
        elif step.opname == "MATCH_CLASS":
            line.computes_names = True
    return lines


def _literal_name(arguments: list[dis.Instruction]) -> str | None:
    text = "".join(f"{step.opname} " for step in arguments[:16])
    match = _LITERAL_NAME.match(text)
    return match and arguments[text.count(" ", 0, match.start("name"))].argval


def has_handler(code: CodeType) -> bool:
    """Whether it has an `except` or `finally` clause, or uses `contextlib.suppress`."""
    steps = pairwise(step.opname for step in dis.get_instructions(code))
    has_clause = any(a == "PUSH_EXC_INFO" and b != "WITH_EXCEPT_START" for a, b in steps)
    return has_clause or "suppress" in code.co_names


def nested_in(code: CodeType) -> list[CodeType]:
    """The code of the functions, classes and comprehensions that it makes."""
    return [constant for constant in code.co_consts if isinstance(constant, CodeType)]
