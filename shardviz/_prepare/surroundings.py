"""The Python values that a model's own code may read: globals, closures and what lies in them."""

import dis
import itertools
from collections.abc import Hashable, Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from shardviz._compat import torch_internals
from shardviz._runtime.modules.settings import summary

_LIBRARIES = ("torch", "transformers", "peft", "shardviz", "functools", "jax", "numpy")
_DEPTH, _MOST_ITEMS = 3, 256
_serials: Any = WeakIdKeyDictionary()
_counter = itertools.count()


def is_users(function: object) -> bool:
    return (getattr(function, "__module__", "") or "").partition(".")[0] not in _LIBRARIES


class Surroundings:
    """Only what that code names counts, or a step's counter beside it would compile every step."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._named: list[tuple[dict[str, Any], str]] = []
        self._cells: list[Any] = []
        self._containers: list[Any] = []
        self._seen: set[int] = set()
        modules = list(model.modules())
        functions = _functions_of(modules)
        self._names = {name for f in functions for c in _codes(f.__code__) for name in c.co_names}
        for function in functions:
            self._named += ((function.__globals__, name) for name in _global_names(function))
            self._cells += function.__closure__ or ()
        own = (vars(m)[name] for m in modules for name in self._names & vars(m).keys())
        self._follow([*self.values(), *own], _DEPTH)

    def values(self) -> list[Any]:
        """As they are now."""
        found = [holder.get(name) for holder, name in self._named]
        found += map(_contents, self._cells)
        for each in self._containers:
            found += each.values() if isinstance(each, dict) else each
        return found

    def state(self) -> Hashable:
        return tuple(map(_identity, self.values()))

    def _follow(self, values: Iterable[Any], depth: int) -> None:
        for value in values if depth else ():
            if id(value) in self._seen or isinstance(value, torch.Tensor | torch.nn.Module):
                continue
            self._seen.add(id(value))
            if isinstance(value, dict | list) and len(value) <= _MOST_ITEMS:
                self._containers.append(value)
                self._follow(list(value.values() if isinstance(value, dict) else value), depth - 1)
            elif attributes := _attributes(value):
                names = sorted(self._names & attributes.keys())
                self._named += ((attributes, name) for name in names)
                self._follow([attributes[name] for name in names], depth - 1)


def _attributes(value: object) -> Any:
    """Those of an object, a class or a Python module."""
    is_library = isinstance(value, ModuleType) and value.__name__.partition(".")[0] in _LIBRARIES
    return {} if is_library else getattr(value, "__dict__", {})


def _functions_of(modules: list[torch.nn.Module]) -> list[FunctionType]:
    """The user's hooks and `forward`s, and the functions and methods that those name."""
    classes = dict.fromkeys(cls for m in modules for cls in type(m).__mro__ if is_users(cls))
    owners: list[Any] = [*map(vars, classes), *map(vars, modules)] if classes else []
    tables = (table for m in modules for table in torch_internals.forward_hook_tables(m))
    pending = [hook for table in tables for hook in table.values()]
    pending += (owner.get("forward") for owner in owners)
    found: dict[FunctionType, None] = {}
    while pending:
        function = pending.pop()
        if isinstance(function, FunctionType) and function not in found:
            pending.append(getattr(function, "__wrapped__", None))
            if function.__globals__.get("__name__", "").partition(".")[0] not in _LIBRARIES:
                found[function] = None
                names = sorted(
                    {name for code in _codes(function.__code__) for name in code.co_names}
                )
                pending += (o[n] for o in (*owners, function.__globals__) for n in names if n in o)
                pending += map(_contents, function.__closure__ or ())
    return list(found)


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in (constant for constant in code.co_consts if isinstance(constant, CodeType)):
        yield from _codes(inner)


def _global_names(function: FunctionType) -> list[str]:
    steps = (each for code in _codes(function.__code__) for each in dis.get_instructions(code))
    return sorted({each.argval for each in steps if each.opname == "LOAD_GLOBAL"})


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # its variable has no value yet
        return None


def _identity(value: object) -> object:
    """A tensor gets a serial number, since its id may be used again."""
    if isinstance(value, torch.Tensor | torch.nn.Module):
        return _serials.setdefault(value, next(_counter))
    return summary(value, depth=int(isinstance(value, tuple)))
