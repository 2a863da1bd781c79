"""All that a call's Python can reach from outside, given the attributes that it has named so far.

No line says which object it takes an attribute from, so each name counts for every object that has
been reached. That may guard more than was read, and never less.
"""

import argparse
import functools
import gc
import operator
import sys
import weakref
from abc import ABC
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from itertools import product
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, Generic

import numpy as np
import torch

from shardviz._compat import torch_internals
from shardviz._compat.torch_modes import plain_torch
from shardviz._compat.torchax_tensors import is_on_host
from shardviz._torch.prepare.capture import purity
from shardviz._torch.prepare.capture.guards import (
    MISSING,
    Attributes,
    Contents,
    Guards,
    Namespace,
    Values,
)
from shardviz._torch.prepare.capture.purity import Author, Impure

MOST_ITEMS, MOST_BYTES = 100_000, 2**24
"""Of all containers, and of all arrays, since each call compares them."""
_PLAIN_BASES = (object, SimpleNamespace, *purity.CONTAINERS)
_STATELESS = (*_PLAIN_BASES, torch.nn.Module, ABC, Generic, *argparse.Namespace.__mro__)
_SPECIAL_METHODS = (
    *(name for name, value in vars(operator).items() if name[:2] == "__" and callable(value)),
    *("__getattr__", "__iter__", "__len__", "__bool__", "__float__", "__int__", "__enter__"),
)
"""They count as named, so that one which is added to a class later is noticed."""
_METHODS = (FunctionType, staticmethod, classmethod)
_WRAPPERS: dict[Any, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    slice: ("start", "stop", "step"),
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
}


class Reach:
    """Raises Impure on reaching a value whose state can't be compared from call to call.

    A value is reached strictly if it is the model's or the user's. A library's own globals are
    guarded too, but may hold loggers and locks.
    """

    def __init__(self, is_input: Callable[[object], bool]) -> None:
        self.namespaces: dict[int, Namespace] = {}
        self.contents: dict[int, Contents] = {}
        self.names = {"forward", "training", *_SPECIAL_METHODS}
        self.place = ""
        """The line that is about to run."""
        self.functions: dict[int, list[tuple[FunctionType, bool]]] = defaultdict(list)
        """The functions by the id of their code, each with whether it was reached strictly."""
        self.seen: dict[int, tuple[Any, bool]] = {}
        self._hooked: dict[int, Namespace] = {}
        """The namespaces of the modules whose hooks count."""
        self._is_input, self._uses_all = is_input, False
        self._unused: dict[str, list[Namespace]] = defaultdict(list)
        self._called: set[int] = set()
        self._pending: list[tuple[Any, bool, str]] = []
        self._items = self._bytes = 0

    def add(self, value: object, is_strict: bool, name: str = "") -> None:
        self._pending.append((value, is_strict, name))
        self._settle()

    def add_hooks(self, module: torch.nn.Module) -> None:
        """Adds the module's tables of hooks, which a script may change or replace."""
        self._hooked[id(module)] = self._open(vars(module), module, True)
        for table in torch_internals.hook_tables(module):
            if id(table) not in self.contents:
                self._pending += [
                    (h, True, "a hook") for h in self._items_of(table, True, "a hook")
                ]
        self._settle()

    def name(self, names: Iterable[str]) -> None:
        for name in set(names) - self.names:
            self.names.add(name)
            for space in self._unused.pop(name, ()):
                self._use(space, name)
        self._settle()

    def name_all(self) -> None:
        """Counts every attribute as named, for code that computes their names."""
        self._uses_all = True
        for space in list(self.namespaces.values()):
            if space.is_strict and space.is_searched:
                self._use_all(space)
        self._settle()

    def name_all_of(self, value: object) -> None:
        """Counts every attribute of one object as named, for a library that computes names."""
        space = self.namespaces.get(id(value))
        if space and space.is_searched and len(space.used) < len(space.before):
            self._use_all(space, is_lenient=True)
            self._settle()

    def follow(self, scope: dict[str, Any], path: list[str], is_strict: bool) -> None:
        """A global, and the attributes that are taken from it for as long as it is a module."""
        for number, name in enumerate(path):
            if id(scope) not in self.namespaces:
                self.namespaces[id(scope)] = Namespace(scope, scope, is_strict, is_searched=False)
            space = self.namespaces[id(scope)]
            space.used.setdefault(name, self.place)
            value = space.before.get(name, MISSING)
            if value is MISSING and not number:
                value = vars(sys.modules["builtins"]).get(name)
            if not isinstance(value, ModuleType) or number + 1 == len(path):
                break
            self._require_pure(value, is_strict)
            scope = vars(value)
        self.add(value, is_strict, name)

    def call(self, code: CodeType) -> None:
        """A function's closure and defaults count from its first call."""
        self._called.add(id(code))
        for function, is_strict in self.functions.get(id(code), ()):
            self._open_closure(function, is_strict)
        self._settle()

    def changed_names(self) -> list[tuple[Namespace, str]]:
        spaces = self.namespaces.values()
        return [(space, name) for space in spaces for name in space.changed(self.names)]

    def changed_contents(self) -> list[Contents]:
        return [each for each in self.contents.values() if each.has_changed()]

    def undo(self) -> None:
        """Takes back what the call has written, and leaves it out of the guards."""
        for space, name in self.changed_names():
            space.undo(name)
            space.used.pop(name, None)
            self.names.discard(name)
        for contents in self.changed_contents():
            contents.undo()
            del self.contents[id(contents.owner)]

    def guards(self, is_input: Callable[[object], bool], watched: set[int]) -> Guards:
        """`watched` has the ids of the dicts and lists that `Weights` compares."""
        empty: list[tuple[Any, str]] = []
        for space, name in product(self._hooked.values(), torch_internals.HOOK_ATTRIBUTES):
            if space.values[name]:
                space.used.setdefault(name, "")
            else:  # as nearly all are, so they have a quicker guard
                empty.append((space.values, name))
                self.contents.pop(id(space.values[name]), None)

        def is_watched(space: Namespace) -> bool:
            return id(space.values) in watched and torch_internals.OWN_TABLES.isdisjoint(space.used)

        def values(of_modules: bool) -> Values:
            spaces = [s for s in self.namespaces.values() if is_watched(s) == of_modules]
            contents = [c for c in self.contents.values() if (id(c.owner) in watched) == of_modules]
            return Values(spaces, contents, [] if of_modules else empty, self.names, is_input)

        return Guards(values(of_modules=True), values(of_modules=False))

    def _settle(self) -> None:
        while self._pending:
            value, is_strict, name = self._pending.pop()
            was_seen = id(value) in self.seen and self.seen[id(value)][1] >= is_strict
            if not (was_seen or purity.is_constant(value) or self._is_input(value)):
                self.seen[id(value)] = value, is_strict
                self._pending += [(p, is_strict, name) for p in self._parts(value, is_strict, name)]

    def _parts(self, value: Any, is_strict: bool, name: str) -> Iterable[Any]:
        """What code can get from it without naming an attribute."""
        kind: type = type(value)
        base = purity.native_base(kind)
        if wrapped := _WRAPPERS.get(base) or _WRAPPERS.get(kind):
            return [getattr(value, each) for each in wrapped]
        if kind is weakref.ref:
            return [value()]
        if kind is BuiltinFunctionType and not isinstance(value.__self__, ModuleType | None):
            return [value.__self__]
        if issubclass(kind, np.ndarray | torch.Tensor):
            self._take_array(value, is_strict, name)
            return ()
        if issubclass(kind, FunctionType | BuiltinFunctionType | ModuleType | type):
            return self._parts_of_code(value, is_strict)
        if purity.home_of(kind).startswith("shardviz."):  # a prepared forward stands for the user's
            return [getattr(value, "__wrapped__", None)]
        if kind is MappingProxyType:
            return gc.get_referents(value)
        is_opaque = base not in _PLAIN_BASES or purity.is_random(value)
        if is_opaque:
            self._require_pure(value, is_strict)
        is_trusted = purity.author_of(purity.home_of(kind)) is Author.TRUSTED
        if is_opaque or (is_trusted and not purity.is_pure(value)):
            self._refuse(f"a {kind.__name__}", is_strict, name)
            return ()
        self._open_object(value, is_strict)
        return [kind, *self._items_of(value, is_strict, name)]

    def _parts_of_code(self, value: Any, is_strict: bool) -> Iterable[Any]:
        author = purity.author_of(purity.home_of(value))
        is_users = is_strict and author in (Author.USER, Author.INSTALLED)
        self._require_pure(value, is_strict)
        if isinstance(value, ModuleType):
            if is_strict:
                self._open(vars(value), value, True)
        elif isinstance(value, type):
            if author is not Author.TRUSTED:
                self._open_class(value, is_users)
            return [] if author is Author.TRUSTED else value.__bases__
        elif isinstance(value, FunctionType):
            self.functions[id(value.__code__)].append((value, is_users))
            if id(value.__code__) in self._called:
                self._open_closure(value, is_users)
            if is_users:
                self._open(vars(value), value, True)
            return [vars(value).get("__wrapped__")]
        elif author is not Author.TRUSTED:
            self._refuse("written in C", is_strict, purity.name_of(value))
        return ()

    def _require_pure(self, value: object, is_strict: bool) -> None:
        name = purity.name_of(value).removeprefix("builtins.")
        if purity.is_random(value):
            raise Impure(f"draws random numbers in Python, from {name}", self.place)
        if is_strict and purity.author_of(purity.home_of(value)) is Author.TRUSTED:
            if not purity.is_pure(value):
                raise Impure(f"uses {name}", self.place)
            if purity.reads_any_attribute(value) and not self._uses_all:
                self.name_all()

    def _refuse(self, what: str, is_strict: bool, name: str) -> None:
        if is_strict:
            raise Impure(f"uses {name or 'an argument'}, which is {what}", self.place)

    def _take_array(self, array: Any, is_strict: bool, name: str) -> None:
        with plain_torch():
            if isinstance(array, np.ndarray):
                is_plain = not array.dtype.hasobject
            else:
                is_plain = is_on_host(array)
            if not is_plain or self._bytes + array.nbytes > MOST_BYTES:
                what = "too large to compare on every call" if is_plain else "no tensor of its own"
                self._refuse(what, is_strict, name)
                return
            self._bytes += array.nbytes
        self.contents[id(array)] = Contents(array, is_strict, name, self.place)

    def _items_of(self, value: Any, is_strict: bool, name: str) -> list[Any]:
        if not isinstance(value, purity.CONTAINERS):
            return []
        if self._items + len(value) > MOST_ITEMS:
            self._refuse("too long to compare on every call", is_strict, name)
            return []
        self._items += len(value)
        if isinstance(value, tuple | frozenset):
            return list(value)
        contents = self.contents.setdefault(id(value), Contents(value, is_strict, name, self.place))
        contents.is_strict |= is_strict
        return [*contents.before, value.default_factory if type(value) is defaultdict else None]

    def _open_object(self, value: Any, is_strict: bool) -> None:
        kind: type = type(value)
        spaces = []
        if kind.__dictoffset__:
            spaces.append(self._open(object.__getattribute__(value, "__dict__"), value, is_strict))
        if slots := _slots_of(kind):
            spaces.append(self._open(Attributes(value, slots), value, is_strict, key=-id(value)))
        if _has_unobserved_methods(kind):
            for space in spaces:
                self._use_all(space)
        if issubclass(kind, torch.nn.Module):
            parameters, buffers, children = torch_internals.module_stores(value)
            for store in (parameters, buffers):
                self.seen[id(store)] = store, True
                self._use_all(self._open(store, store, is_strict))
            self._pending.append((children, is_strict, "a submodule"))

    def _open_class(self, cls: type, is_strict: bool) -> None:
        space = self._open(vars(cls), cls, is_strict)
        for name, value in space.before.items():
            if name.startswith("__") and type(value) in _METHODS:
                self._use(space, name, is_lenient=True)  # Python calls it without naming it

    def _open_closure(self, function: FunctionType, is_strict: bool) -> None:
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for name, cell in cells:
            if id(cell) not in self.namespaces:
                values = Attributes(cell, ["cell_contents"])
                self.namespaces[id(cell)] = Namespace(values, cell, is_strict, name, {}, False)
            self.namespaces[id(cell)].is_strict |= is_strict
            self._use(self.namespaces[id(cell)], "cell_contents")
        if is_strict:  # IPython's autoreload replaces these
            parts = Attributes(function, ("__code__", "__defaults__", "__kwdefaults__"))
            space = Namespace(parts, function, True, function.__name__, is_searched=False)
            self.namespaces.setdefault(-id(function), space).used |= dict.fromkeys(
                parts, self.place
            )
        for defaults in (function.__defaults__, function.__kwdefaults__):
            self._pending.append((defaults, is_strict, "a default argument"))

    def _open(
        self, values: Mapping[str, Any], owner: object, is_strict: bool, key: int = 0
    ) -> Namespace:
        space = self.namespaces.setdefault(key or id(owner), Namespace(values, owner, is_strict))
        space.is_strict |= is_strict
        for name in space.before:
            if name in self.names or name in space.used:
                self._use(space, name)
            else:
                self._unused[name].append(space)
        if self._uses_all and is_strict:
            self._use_all(space)
        return space

    def _use_all(self, space: Namespace, is_lenient: bool = False) -> None:
        is_module = isinstance(space.owner, ModuleType)
        if not is_module or purity.author_of(space.owner.__name__) is Author.USER:
            space.is_whole = True
            for name in space.before:
                if not (str(name).startswith("__") or name == "_abc_impl"):
                    self._use(space, name, is_lenient)

    def _use(self, space: Namespace, name: str, is_lenient: bool = False) -> None:
        space.used.setdefault(name, self.place)
        is_strict = space.is_strict and not is_lenient
        self._pending.append((space.before[name], is_strict, space.label or name))


@functools.cache
def _slots_of(kind: type) -> list[str]:
    classes = (cls for cls in kind.__mro__ if vars(cls).get("__slots__"))
    return [n for cls in classes for n, v in vars(cls).items() if type(v) is MemberDescriptorType]


@functools.cache
def _has_unobserved_methods(kind: type) -> bool:
    """Then no line tells which attributes they read."""
    classes = (cls for cls in kind.__mro__ if cls not in _STATELESS)
    return any(purity.author_of(cls.__module__) is Author.TRUSTED for cls in classes)
