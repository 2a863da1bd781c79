"""Checks an autograd.Function's `backward`, which runs after the call, when nothing observes it."""

from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch

from shardviz._torch.prepare.capture import purity
from shardviz._torch.prepare.capture.bytecode import lines_of, nested_in
from shardviz._torch.prepare.capture.purity import Author, Impure
from shardviz._torch.runtime.custom_gradients import AppliedFunction


def require_compilable(applied: AppliedFunction) -> None:
    """Raises Impure unless its `backward` can be a part of the program.

    It may use only its context, libraries, and functions that do likewise. And it may take no index
    from a tensor, since a backward program can't report one that is out of range.
    """
    code = getattr(applied.backward, "__code__", None)
    place = f"{code.co_filename}:{code.co_firstlineno}" if code else ""
    values = [applied.backward, *(v for v in applied.context if not isinstance(v, torch.Tensor))]
    seen: set[int] = set()
    if not all(purity.is_constant(value) or _is_self_contained(value, seen) for value in values):
        raise Impure("has a backward pass that uses values from outside", place)
    if applied.backward_checks():
        raise Impure("has a backward pass that checks a tensor's values, such as an index", place)


def _is_self_contained(function: Any, seen: set[int]) -> bool:
    if id(function) in seen:
        return True
    seen.add(id(function))
    if not callable(function) or isinstance(function, partial | MethodType | torch.nn.Module):
        return False
    author = purity.author_of(purity.home_of(function))
    if author in (Author.TRUSTED, Author.LIBRARY):
        wrapped = getattr(function, "__wrapped__", None)
        return purity.is_pure(function) and (not wrapped or _is_self_contained(wrapped, seen))
    if not isinstance(function, FunctionType) or function.__closure__:
        return False
    codes = [function.__code__]
    for code in codes:
        codes += nested_in(code)
    lines = [line for code in codes for line in lines_of(code).values()]
    paths = [path for line in lines for path in line.paths]
    is_fixed = all(_leads_to_code(function, path, seen) for path in paths)
    return is_fixed and not any(line.imports for line in lines)


def _leads_to_code(function: Any, path: list[str], seen: set[int]) -> bool:
    """Or to a constant of a library's, such as `math.pi`."""
    value, owner = function.__globals__.get(path[0], function.__builtins__.get(path[0])), None
    for name in path[1:]:
        if not isinstance(value, ModuleType):
            break
        value, owner = getattr(value, name, None), value
    is_librarys = owner and purity.author_of(owner.__name__) is Author.TRUSTED
    if is_librarys and purity.is_pure(owner) and purity.is_constant(value):
        return True
    return _is_self_contained(value, seen)
