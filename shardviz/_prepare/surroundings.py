"""The Python values that a model's own code may read: globals, closures and what lies in them."""

import dis
import itertools
import sys
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from functools import lru_cache, partial
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from shardviz._compat import torch_internals
from shardviz._runtime.host_tensors import checksum
from shardviz._runtime.modules.settings import summary

_LIBRARIES = {"torch", "torchax", "transformers", "peft", "shardviz", "jax", "numpy"}
_LIBRARIES |= sys.stdlib_module_names - {"__main__"}
_CALLED_UNNAMED = ("forward", "backward", "__call__", "__getitem__", "__getattr__", "__wrapped__")
_MOST_ITEMS = 20_000
_serials: Any = WeakIdKeyDictionary()
_counter = itertools.count()


def is_users(function: object) -> bool:
    return _is_users_module(getattr(function, "__module__", None))


def _is_users_module(name: object) -> bool:
    return str(name).partition(".")[0] not in _LIBRARIES


class Surroundings:
    """Only what that code names counts, or a step's counter beside it would compile every step."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._variables: list[tuple[str, Callable[[], Any]]] = []
        self._containers: list[Any] = []
        self._arrays: list[np.ndarray] = []
        self._names, self._room = set(_CALLED_UNNAMED), _MOST_ITEMS
        self._namespaces: dict[int, Mapping[str, Any]] = {}
        self._slotted: list[Any] = []
        self._taken: set[tuple[int, str]] = set()
        self._own = {id(module): module for module in model.modules()}

        seen: dict[int, Any] = {}
        pending: list[Any] = list(self._own.values())
        while pending:
            new = {id(value): value for value in pending if id(value) not in seen}
            seen |= new
            pending = [part for value in new.values() for part in self._parts(value)]
            pending += self._newly_named()
        self._others = [each for owner, each in self._namespaces.items() if owner not in self._own]

    def values(self) -> list[Any]:
        """As they are now. While nothing changes, they are the same objects."""
        return [*self._read(), sys.intern(str(sum(map(len, self._others))))]  # for a new attribute

    def _read(self) -> list[Any]:
        found = [read() for _, read in self._variables]
        for each in self._containers:
            found += [*each, *each.values()] if isinstance(each, dict) else each
        return found + [sys.intern(str(checksum(array))) for array in self._arrays]

    def state(self) -> Hashable:
        return tuple(map(_identity, self._read()))

    def numbers(self) -> list[tuple[str, object]]:
        """Each variable's name, and its value if that is a number."""
        pairs = ((name, read()) for name, read in self._variables)
        return [(name, value if type(value) in (int, float) else None) for name, value in pairs]

    def _parts(self, value: Any) -> Iterable[Any]:
        """What code can reach through it, but for attributes, which wait to be named."""
        kind = type(value)  # isinstance would ask a proxy, and so run its code
        if issubclass(kind, torch.Tensor):
            return ()
        if kind is FunctionType:
            return self._parts_of_function(value)
        if kind in (MethodType, staticmethod, classmethod):
            return value.__func__, getattr(value, "__self__", None)
        if issubclass(kind, partial):
            return value.func, value.args, value.keywords
        if issubclass(kind, property):
            return (value.fget,)
        if issubclass(kind, np.ndarray):
            self._arrays.append(value)
            return ()
        self._open(value)
        if issubclass(kind, torch.nn.Module):
            tables = torch_internals.forward_hook_tables(value)
            if id(value) in self._own:
                return [hook for table in tables for hook in table.values()]
            self._watch("training", partial(getattr, value, "training"))
            return [*tables, *torch_internals.module_stores(value)]
        if issubclass(kind, dict | list | tuple | set | deque) and len(value) <= self._room:
            self._room -= len(value)
            self._containers += [] if issubclass(kind, tuple) else [value]
            return list(value.values() if issubclass(kind, dict) else value)
        return ()

    def _parts_of_function(self, function: FunctionType) -> Iterator[Any]:
        yield vars(function).get("__wrapped__")
        if not _is_users_module(function.__globals__.get("__name__")):
            return
        code, scope = function.__code__, function.__globals__
        attributes, global_names = _names_in(code)
        self._names |= attributes
        self._namespaces[id(function)] = vars(function)
        for name in (name for name in global_names if self._is_new(id(scope), name)):
            yield self._watch(name, partial(scope.get, name))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            yield self._watch(name, partial(_contents, cell))
        yield from (function.__defaults__, function.__kwdefaults__)

    def _open(self, value: Any) -> None:
        """Adds the places where an object, a class or a Python module has its attributes."""
        kind = type(value)
        if kind is ModuleType and not _is_users_module(value.__name__):
            return
        classes = value.__mro__ if issubclass(kind, type) else kind.__mro__
        users = list(filter(is_users, classes))
        self._namespaces |= {id(cls): vars(cls) for cls in users}
        if kind.__module__.startswith("shardviz."):  # a prepared forward stands for the user's
            self._namespaces[id(value)] = {"forward": getattr(value, "__wrapped__", None)}
        elif not issubclass(kind, type):
            self._namespaces |= {id(value): vars(value)} if kind.__dictoffset__ else {}
            self._slotted += [value] * any("__slots__" in vars(cls) for cls in users)

    def _newly_named(self) -> Iterator[Any]:
        for owner, namespace in self._namespaces.items():
            for name in sorted(self._names & namespace.keys()):
                # The model's own tensors are arguments of the program.
                is_argument = owner in self._own and isinstance(namespace[name], torch.Tensor)
                if self._is_new(owner, name) and not is_argument:
                    yield self._watch(name, partial(namespace.get, name))
        for value in self._slotted:
            for name in sorted(self._names.intersection(dir(type(value)))):
                is_slot = type(getattr(type(value), name)) is MemberDescriptorType
                if is_slot and self._is_new(id(value), name):
                    yield self._watch(name, partial(getattr, value, name, None))

    def _is_new(self, owner: int, name: str) -> bool:
        count = len(self._taken)
        self._taken.add((owner, name))
        return len(self._taken) > count

    def _watch(self, name: str, read: Callable[[], Any]) -> Any:
        self._variables.append((name, read))
        return read()


@lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> tuple[frozenset[str], list[str]]:
    """The attributes and the globals that it may read."""
    steps = [step for each in _codes(code) for step in dis.get_instructions(each)]
    global_names = sorted({step.argval for step in steps if step.opname == "LOAD_GLOBAL"})
    attributes = {step.argval for step in steps if step.opname.endswith(("_ATTR", "_METHOD"))}
    if not {"getattr", "hasattr", "vars"}.isdisjoint(global_names):
        attributes |= {step.argval for step in steps if step.opname == "LOAD_CONST"}
    return frozenset(name for name in attributes if isinstance(name, str)), global_names


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in (constant for constant in code.co_consts if isinstance(constant, CodeType)):
        yield from _codes(inner)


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
