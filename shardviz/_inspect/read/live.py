"""Finds every array that is on a device now, and the variable or other holder that keeps it."""

import contextlib
import gc
import sys
import weakref
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import replace
from types import ModuleType
from typing import Any

import jax

from shardviz._compat import jax_internals
from shardviz._core.snapshot import Variable
from shardviz._core.tensor import Holder
from shardviz._inspect.read.leaves import Modules, is_readable, leaves
from shardviz._inspect.read.objects import Found, found_among
from shardviz._inspect.read.variables import (
    Reference,
    history,
    is_ipythons,
    is_namespace,
    notebook_namespace,
    notebook_shell,
    own_underscores,
    parts_of,
    user_frame,
    variables_of,
)
from shardviz._models.members import Member, is_module, is_tensor, is_torch

_MAX_OBJECTS = 100_000
"""The most objects that one search visits."""


def holders_of(arrays: set[int], variables: Mapping[str, Any]) -> dict[int, Holder]:
    """The holder of each array, by id. The caller must not hold them, or none would be garbage."""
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


UNREACHED = "(no variable)"
_MAX_DEPTH = 4
_MAX_STEPS = 50_000


def live_tensors(modules: Modules) -> tuple[list[Found], tuple[Variable, ...]]:
    """It reads no data, and allocates nothing on a device."""
    frame, notebook = user_frame(), notebook_namespace()
    variables = variables_of(frame)
    while frame and (frame := frame.f_back):  # a helper may be calling for a script or a notebook
        if frame.f_globals is notebook or frame.f_globals.get("__name__") == "__main__":
            variables = variables | {
                k: v for k, v in variables_of(frame).items() if k not in variables
            }
    variables |= own_underscores(user_frame())
    members, named, first_names = [], [], dict[int, str]()
    for reference, value in _readable(variables):
        if own := _on_devices(reference.code, value, modules):
            members += own
            code, same_as = reference.code, first_names.get(id(value), "")
            named.append(Variable(code, code, "", reference.is_assignable, same_as))
            first_names.setdefault(id(value), code)
    found = _distinct(found_among(members, gradients=True), seen := set[Hashable]())
    outputs = notebook.get("Out")
    for number, value in list(outputs.items()) if isinstance(outputs, dict) else ():
        old = [m._replace(kind="old output") for m in _on_devices(f"Out[{number}]", value, {})]
        found += _distinct(found_among(old), seen)
    return found + _unreached(seen, variables), tuple(named)


def _unreached(listed: set[Hashable], variables: Mapping[str, Any]) -> list[Found]:
    def read() -> list[Found]:
        # The widest first, so that the shards of an array are known for what they are.
        arrays = sorted(
            _live_arrays(), key=lambda a: (-len(a.sharding.device_set), -a.nbytes, a.shape)
        )
        seen = set(listed)
        rest = enumerate(array for array in arrays if _is_new(array, seen))
        return found_among([Member(f"{UNREACHED}.{i}", array, "unreached") for i, array in rest])

    found = read()
    if not (large := {id(tensor.value) for tensor in found if not tensor.layout.is_tiny}):
        return found
    del found  # while it holds the arrays, none of them is garbage
    holders = holders_of(large, variables)
    return [t._replace(layout=replace(t.layout, holder=holders.get(id(t.value)))) for t in read()]


def _readable(variables: Mapping[str, Any]) -> Iterator[tuple[Reference, Any]]:
    """The variables that `show` could read, and such values inside objects of the user's own."""
    queue = deque((Reference(name), value) for name, value in variables.items())
    seen: set[int] = set()
    for _ in range(_MAX_STEPS):
        if not queue:
            return
        reference, value = queue.popleft()
        is_new, readable = id(value) not in seen, is_readable(value)
        if is_namespace(value) or (reference.steps and not is_new):
            continue
        seen.add(id(value))
        if readable:
            yield reference, value
        if is_new and len(reference.steps) < _MAX_DEPTH and not is_module(value):
            # What a readable container holds is read with it, unless that is an object to open.
            parts = parts_of(reference, value)
            queue += (part for part in parts if not (readable and is_readable(part[1])))


def _on_devices(name: str, value: object, modules: Modules) -> list[Member]:
    def is_on_device(tensor: Any) -> bool:
        if is_torch(tensor) and not hasattr(tensor, "jax"):
            return tensor.device.type not in ("cpu", "meta") or type(tensor).__name__ == "DTensor"
        return is_torch(tensor) or isinstance(tensor, jax.Array)

    with contextlib.suppress(ValueError):  # a huge list of data is no model
        found = leaves({name: value}, modules, optimizers=True, cautious=True)
        tensors = [member for member in found if is_tensor(member.value)]
        placed = [member for member in tensors if is_on_device(member.value)]
        if is_module(value) and placed:  # what was left behind must not go unseen
            return [m for m in tensors if m.kind == "parameter" or is_on_device(m.value)]
        return placed
    return []


def _distinct(found: list[Found], seen: set[Hashable]) -> list[Found]:
    """Without what has no memory of its own: deleted arrays, views, and what is listed.

    Another object with the very same memory becomes an alias.
    """
    placed = (tensor for tensor in found if tensor.layout.placement.mesh and not tensor.is_view)
    widest_first = sorted(placed, key=lambda tensor: -tensor.layout.placement.device_count)
    firsts: dict[Hashable, Found] = {}
    aliases: dict[int, list[str]] = {}
    for tensor in widest_first:
        memory = frozenset(_buffers(tensor.array)), tensor.layout.shape
        if _is_new(tensor.array, seen):
            firsts[memory], aliases[id(tensor)] = tensor, list(tensor.layout.aliases)
        elif memory in firsts:
            aliases[id(firsts[memory])] += tensor.layout.names
    return [
        t._replace(layout=replace(t.layout, aliases=tuple(aliases.get(id(t), t.layout.aliases))))
        for t in found
        if id(t) in aliases or t.layout.placement.memory == "host"
    ]


def _buffers(array: Any) -> set[Hashable]:
    return jax_internals.buffers(array) if isinstance(array, jax.Array) else {id(array)}


def _is_new(array: Any, seen: set[Hashable]) -> bool:
    buffers = _buffers(array)
    is_new = not buffers <= seen
    seen |= buffers
    return is_new


def _live_arrays() -> list[jax.Array]:
    if not jax_internals.backend_started():
        return []
    platforms = dict.fromkeys([jax.default_backend(), *jax_internals.started_platforms()])
    return [
        array for name in platforms for array in jax.live_arrays(name) if not array.is_deleted()
    ]
