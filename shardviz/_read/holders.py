"""Finds what keeps an array alive when no variable names it."""

import gc
import sys
import weakref
from collections.abc import Iterable, Iterator, Mapping
from types import ModuleType
from typing import Any

from shardviz._read.members import is_torch
from shardviz._read.variables import history, is_ipythons, is_namespace, notebook_shell
from shardviz._records.tensor import Holder

_MAX_OBJECTS = 100_000
"""For each place from which a search starts."""


def holders_of(arrays: set[int], variables: Mapping[str, Any]) -> dict[int, Holder]:
    """By their ids. The caller must not hold the arrays, or none of them would be garbage."""
    found = dict.fromkeys(arrays & _garbage(), Holder("garbage"))
    direct: dict[int, Holder] = {}
    graphs: dict[int, list[str]] = {}
    for name, value in variables.items():
        reached = list(_reached([value]))
        for number in arrays.intersection(map(id, reached)):
            direct.setdefault(number, Holder("variable", (name,)))
        for number in arrays.intersection(map(id, _reached(_in_graphs(reached)))):
            graphs.setdefault(number, []).append(name)
    for holder, roots in (_last_error(), (Holder("history"), history())):
        reached = list(_reached(roots))
        reached += _reached(_in_graphs(reached))
        found |= dict.fromkeys(arrays.intersection(map(id, reached)), holder)
    return found | direct | {n: Holder("graph", tuple(names)) for n, names in graphs.items()}


def _garbage() -> set[int]:
    """The ids of what `gc.collect()` would free. With this flag, it frees nothing."""
    flags, count = gc.get_debug(), len(gc.garbage)
    gc.set_debug(flags | gc.DEBUG_SAVEALL)
    try:
        gc.collect()
        return set(map(id, gc.garbage[count:]))
    finally:
        gc.set_debug(flags)
        del gc.garbage[count:]


def _last_error() -> tuple[Holder, list[Any]]:
    roots = [getattr(sys, name, None) for name in ("last_value", "last_traceback")]
    places = ["sys.last_value", "sys.last_traceback", "sys.last_exc"]
    if shell := notebook_shell():
        roots.append(getattr(shell.InteractiveTB, "tb", None))
        places.append("get_ipython().InteractiveTB.tb")
    return Holder("traceback", tuple(places)), roots


def _reached(roots: Iterable[Any]) -> Iterator[Any]:
    """What they refer to, short of modules, classes and globals, through which all is reached."""
    level, seen = list(roots), set[int]()
    while level and len(seen) < _MAX_OBJECTS:
        new = {id(x): x for x in filter(gc.is_tracked, level) if id(x) not in seen}
        seen.update(new)
        level = [value for value in new.values() if not _is_shared(value)]
        yield from level
        level = gc.get_referents(*level)[: 10 * _MAX_OBJECTS]


def _is_shared(value: object) -> bool:
    cls = type(value)
    return issubclass(cls, type | ModuleType) or is_namespace(value) or is_ipythons(cls)


def _in_graphs(values: Iterable[Any]) -> Iterator[Any]:
    """What the autograd graphs of the tensors among them hold. Python's collector can't see it."""
    pending = [value.grad_fn for value in values if is_torch(value)]
    nodes = set()
    while pending:
        if (node := pending.pop()) is not None and node not in nodes:
            nodes.add(node)
            pending += (earlier for earlier, _ in node.next_functions)
            yield getattr(node, "variable", None)  # the parameter at the graph's end
            for value in getattr(node, "__dict__", {}).values():
                yield value() if type(value) is weakref.ref else value
