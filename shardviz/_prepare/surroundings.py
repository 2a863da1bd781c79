"""The Python values that a model's own code may read: globals, closures and what lies in them."""

import dis
import inspect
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
    """It also looks into the model's attributes, deeper than `settings` does."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._globals: list[tuple[dict[str, Any], str]] = []
        self._cells: list[Any] = []
        self._containers: list[Any] = []
        self._seen: set[int] = set()
        for module in model.modules():
            hooks = (table.values() for table in torch_internals.forward_hook_tables(module))
            attributes = map(vars(module).get, torch_internals.plain_attributes(module))
            self._follow([type(module).forward, *attributes, *itertools.chain(*hooks)], _DEPTH)
        for cls in {cls for m in model.modules() for cls in type(m).__mro__ if is_users(cls)}:
            methods = (value for name, value in vars(cls).items() if not name.startswith("__"))
            self._follow(filter(inspect.isfunction, methods), _DEPTH)

    def values(self) -> list[Any]:
        """As they are now."""
        found = [holder.get(name) for holder, name in self._globals]
        found += map(_contents, self._cells)
        for each in self._containers:
            found += each.values() if isinstance(each, dict) else each
        return found

    def state(self) -> Hashable:
        return tuple(map(_identity, self.values()))

    def _follow(self, values: Iterable[Any], depth: int) -> None:
        for value in values:
            if isinstance(value, torch.Tensor | torch.nn.Module | type | ModuleType):
                continue
            if id(value) in self._seen or not depth:
                continue
            self._seen.add(id(value))
            if isinstance(value, FunctionType):
                self._follow(self._read_by(value) if is_users(value) else (), _DEPTH)
            elif not callable(value):
                box = value if isinstance(value, dict | list) else getattr(value, "__dict__", None)
                if isinstance(box, dict | list) and len(box) <= _MOST_ITEMS:
                    self._containers.append(box)
                    self._follow(list(box.values() if isinstance(box, dict) else box), depth - 1)

    def _read_by(self, function: FunctionType) -> list[Any]:
        names, cells = dict.fromkeys(_global_names(function.__code__)), function.__closure__ or ()
        self._globals += ((function.__globals__, name) for name in names)
        self._cells += cells
        return [*map(function.__globals__.get, names), *map(_contents, cells)]


def _global_names(code: CodeType) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    for inner in (constant for constant in code.co_consts if isinstance(constant, CodeType)):
        yield from _global_names(inner)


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
