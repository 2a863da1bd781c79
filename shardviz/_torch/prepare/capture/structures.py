"""Takes the arguments or the results of a call apart into tensors and the rest, and back.

Unlike a pytree, it keeps the order of keys, opens any plain object, and knows one that it has seen.
"""

import operator
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import torch

from shardviz._torch.compat import torchax_device
from shardviz._torch.prepare.capture import purity
from shardviz._torch.prepare.capture.purity import Author

_DEVICE_TYPES = ("cpu", "jax", torchax_device.DEVICE.type)
"""What a tensor on the mesh reports, outside a trace and inside."""
Shape = Any
"""One of the five classes below. Equal ones stand for values that differ only in their tensors."""


class _Tensor(NamedTuple):
    number: int


class _Seen(NamedTuple):
    number: int
    is_seen: bool = True


class _Value(NamedTuple):
    kind: type
    """The value's type, since 1, 1.0 and True are equal, but trace differently."""
    value: object
    is_value: bool = True


@dataclass(eq=False)
class _Itself:
    value: object

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Itself) and purity.are_same(self.value, other.value)


class _Node(NamedTuple):
    kind: type
    items: tuple[Shape, ...]
    """For a dict, its keys and then its values."""
    names: tuple[str, ...]
    attributes: tuple[Shape, ...]


class Parts:
    """The parts of the values that have been added.

    Args:
        known: Tensors and objects that whoever builds the values again will have too.
        is_foreign: Whether an object is to be passed on as it is, without being opened.
    """

    def __init__(
        self, known: Iterable[Any] = (), is_foreign: Callable[[Any], bool] = lambda _: False
    ) -> None:
        self.objects = list(known)
        """Those, and then each new tensor or mutable object in the order in which it was met."""
        self.tensors: list[Any] = []
        self.foreign: list[Any] = []
        self._numbers = {id(each): number for number, each in enumerate(self.objects)}
        self._is_foreign = is_foreign

    def add(self, value: Any) -> Shape:
        kind: type = type(value)
        if purity.is_immutable(value):
            return _Value(kind, value)
        if id(value) in self._numbers:
            return _Seen(self._numbers[id(value)])
        is_tensor = isinstance(value, torch.Tensor | jax.Array)
        if self._is_foreign(value) or not (is_tensor or _base_of(kind)):
            self.foreign.append(value)
            return _Itself(value)
        if not isinstance(value, tuple):
            self._numbers[id(value)] = len(self.objects)
            self.objects.append(value)
        if not is_tensor:
            return self.add_contents(value)
        self.tensors.append(value)
        return _Tensor(len(self.tensors) - 1)

    def add_contents(self, node: Any) -> Shape:
        items, attributes = _items_of(node), getattr(node, "__dict__", {})
        shapes = tuple(map(self.add, items)), tuple(map(self.add, attributes.values()))
        return _Node(type(node), shapes[0], tuple(attributes), shapes[1])


class Builder:
    """Makes values again, in the order in which they were added, and around other tensors."""

    def __init__(self, known: Iterable[Any], tensors: list[Any], device: torch.device) -> None:
        """`device` is what those tensors report, and replaces what the first ones did."""
        self.objects, self._tensors, self._device = list(known), tensors, device

    def build(self, shape: Shape) -> Any:
        kind = type(shape)
        if kind is _Value and shape.kind is torch.device and shape.value.type in _DEVICE_TYPES:
            return self._device
        if kind in (_Value, _Itself):
            return shape.value
        if kind is _Seen:
            return self.objects[shape.number]
        if kind is _Tensor:
            self.objects.append(self._tensors[shape.number])
            return self.objects[-1]
        base = _base_of(shape.kind)
        if issubclass(base, tuple):
            return base.__new__(shape.kind, map(self.build, shape.items))
        self.objects.append(node := base.__new__(shape.kind))
        self.fill(node, shape)
        return node

    def fill(self, node: Any, shape: Shape) -> None:
        """Past the class's own methods, which may check or convert what they are given."""
        base, items = _base_of(shape.kind), list(map(self.build, shape.items))
        if base is list:
            list.__setitem__(node, slice(None), items)
        elif issubclass(base, dict):
            base.clear(node)
            for key, value in zip(items, items[len(items) // 2 :], strict=False):
                base.__setitem__(node, key, value)
        if hasattr(node, "__dict__"):
            vars(node).clear()
            vars(node).update(zip(shape.names, map(self.build, shape.attributes), strict=True))


class ArgumentContents:
    """What some objects hold now, to tell later which have been written to."""

    def __init__(self, objects: list[Any]) -> None:
        nodes = ((n, each) for n, each in enumerate(objects) if not isinstance(each, torch.Tensor))
        self._before = [(number, node, _all_in(node)) for number, node in nodes]

    def changed(self) -> Iterator[int]:
        for number, node, before in self._before:
            now = _all_in(node)
            if len(now) != len(before) or not all(map(operator.is_, now, before)):
                yield number


def _items_of(node: Any) -> list[Any]:
    kind: type = type(node)
    base = _base_of(kind)
    if issubclass(base, dict):
        return [*base.keys(node), *base.values(node)]
    return list(base.__iter__(node)) if issubclass(base, list | tuple) else []


def _all_in(node: Any) -> list[Any]:
    attributes = getattr(node, "__dict__", {})
    return [*_items_of(node), *attributes, *attributes.values()]


@cache
def _base_of(kind: type) -> Any:
    """The built-in class that can make a copy of an instance, or None if there is none."""
    base = purity.native_base(kind)
    if kind.__module__ == "torch.return_types":
        return kind
    if base in (tuple, list, dict, OrderedDict, SimpleNamespace):
        return base
    has_slots = any(vars(cls).get("__slots__") for cls in kind.__mro__)
    is_code = any("__call__" in vars(cls) for cls in kind.__mro__)
    is_trusted = purity.author_of(kind.__module__) is Author.TRUSTED
    is_resource = is_trusted and (not purity.is_pure(kind) or kind.__module__.startswith("jax"))
    is_plain = base is object and kind.__dictoffset__
    return object if is_plain and not (has_slots or is_code or is_resource) else None
