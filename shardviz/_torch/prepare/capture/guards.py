"""The Python values that a traced call has used. Its program is right while they stay the same."""

import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain, compress, count, repeat
from typing import Any

import numpy as np
import torch

from shardviz._compat.torch_modes import plain_torch
from shardviz._sharding.torch_conversion import array_of
from shardviz._torch.prepare.capture.purity import are_same

MISSING: Any = object()


class Attributes(Mapping[str, Any]):
    """Some attributes of an object that has no dict for them, such as a closure's cell."""

    def __init__(self, owner: object, names: Iterable[str]) -> None:
        self._owner, self._names = owner, tuple(names)

    def __getitem__(self, name: str) -> Any:
        if name not in self._names:
            raise KeyError(name)
        try:
            return object.__getattribute__(self._owner, name)
        except (AttributeError, ValueError):  # an empty slot, or an empty cell
            return MISSING

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


@dataclass(eq=False)
class Namespace:
    """The attributes of an object or a class, or the globals of a module."""

    values: Mapping[str, Any]
    owner: Any
    is_strict: bool
    """False if it is a library's own, which may hold what can't be guarded."""
    label: str = ""
    """What messages call its one value, if that has no name."""
    used: dict[str, str] = field(default_factory=dict)
    """For each name that the code may have used, the file and line."""
    is_searched: bool = True
    """Whether a name that it doesn't have yet could be found in it later."""
    is_whole: bool = False
    """Whether the code may have used any name, even one that it hasn't spelled."""

    def __post_init__(self) -> None:
        self.before = dict(self.values)

    def changed(self, named: set[str]) -> list[str]:
        """What another thread has written under other names is none of the call's business."""
        old, new = self.before.get, self.values.get
        names = self.used.keys() | (self.values.keys() & named if self.is_searched else ())
        if self.is_whole or issubclass(type(self.owner), torch.nn.Module):
            names = self.before.keys() | self.values.keys()
        return [n for n in names if not is_unchanged(old(n, MISSING), new(n, MISSING))]

    def undo(self, name: str) -> None:
        value = self.before.get(name, MISSING)
        if isinstance(self.values, dict):
            self.values.pop(name) if value is MISSING else self.values.update({name: value})
        elif value is MISSING:
            delattr(self.owner, name)
        else:
            (setattr if isinstance(self.owner, type) else object.__setattr__)(
                self.owner, name, value
            )


@dataclass(eq=False)
class Contents:
    """The items of a container, or the values of an array or a CPU tensor."""

    owner: Any
    is_strict: bool
    name: str
    place: str

    def __post_init__(self) -> None:
        self.is_array = isinstance(self.owner, np.ndarray | torch.Tensor)
        self.before = self.read()

    def read(self) -> list[Any]:
        return _values_of(self.owner) if self.is_array else _items_of(self.owner)

    def has_changed(self) -> bool:
        now = self.read()
        return len(now) != len(self.before) or not all(map(is_unchanged, self.before, now))

    def undo(self) -> None:
        owner, before = self.owner, self.before
        if self.is_array:
            array = _array(owner)
            array[...] = np.frombuffer(before[0], array.dtype).reshape(array.shape)
            return
        owner.clear()
        if isinstance(owner, dict):
            half = len(before) // 2
            for key, value in zip(before[:half], before[half:], strict=True):
                owner[key] = value
        else:
            (owner.extend if isinstance(owner, list | deque) else owner.update)(before)


def is_unchanged(old: object, new: object) -> bool:
    """A new list isn't the old one, even if they are equal: something else may hold that."""
    return old is new or (type(old) not in (list, dict) and are_same(old, new))


def _items_of(container: Any) -> list[Any]:
    if isinstance(container, dict):
        return [*dict.keys(container), *dict.values(container)]
    return list(container)


def _array(array: Any) -> Any:
    return array_of(array) if isinstance(array, torch.Tensor) else array


def _values_of(array: Any) -> list[Any]:
    """In full, since nothing counts a write through `.data` or NumPy."""
    with plain_torch():
        is_tensor = isinstance(array, torch.Tensor)
        # In a copy, because a tensor that NumPy has seen can't be resized.
        values = _array(array.detach().clone() if is_tensor else array)
        return [values.tobytes(), values.shape, values.dtype, is_tensor and array.requires_grad]


class Guards:
    """All that has to stay the same for a program to be right.

    Args:
        of_modules: On the modules' own attributes, which `Weights` compares on every call anyway.
        others: On the rest.
    """

    def __init__(self, of_modules: "Values", others: "Values") -> None:
        self._of_modules, self._others = of_modules, others
        self._version: int | None = None
        self.reached = of_modules.reached | others.reached

    def hold(self, version: int | None = None) -> bool:
        """`version` is that of the module's `Weights`, if they have just been read."""
        if (version is None or version != self._version) and not self._of_modules.hold():
            return False
        self._version = version
        return self._others.hold()

    def first_change(self) -> tuple[str, str] | None:
        """The name of a value that has changed, and the line that uses it."""
        return self._of_modules.first_change() or self._others.first_change()


class Values:
    """Takes the values as they are now. It runs on every call, so it reads them all in bulk.

    Args:
        namespaces: Those that the code has reached.
        contents: Likewise.
        empty: Attributes that have to stay empty, as most tables of hooks are, with their dicts.
        names: All attributes that the code has named.
        is_input: Whether a value is an argument of the program, and so may change.
    """

    def __init__(
        self,
        namespaces: list[Namespace],
        contents: list[Contents],
        empty: list[tuple[dict[str, Any], str]],
        names: set[str],
        is_input: Callable[[object], bool],
    ) -> None:
        slots = [(space, name) for space in namespaces for name in space.used]
        slots = [(space, name) for space, name in slots if not is_input(space.values.get(name))]
        self._spaces = [space.values for space, _ in slots]
        self._getters: list[Any] = [type(values).get for values in self._spaces]
        self._keys = [name for _, name in slots]
        self._objects = [s.owner for s in namespaces if s.is_strict and s.is_searched]
        self._arrays = [each.owner for each in contents if each.is_array]
        containers = [each.owner for each in contents if not each.is_array]
        self._containers = list(filter(len, containers))  # of an empty one, the size tells all
        self._empty = [values for values, _ in empty], [name for _, name in empty]
        self._dicts = [each for each in self._containers if isinstance(each, dict)]

        self._labels = [(space.label or name, space.used[name]) for space, name in slots]
        self._sized = containers + [space.values for space in namespaces if space.is_whole]
        searched = [space.values for space in namespaces if space.is_searched]
        self._searched = list(filter(len, searched))
        self._sized += [values for values in searched if not values]
        self._names = frozenset(names)
        self.reached = {id(s.owner) for s in namespaces} | {id(c.owner) for c in contents}
        self._all_keys, self._found = self._keys_now(), self._found_now()
        self._sizes = self._sizes_now()
        self._is_guarded = [not is_input(value) for value in self._values_now()]
        self._values = list(compress(self._values_now(), self._is_guarded))

    def hold(self) -> bool:
        if self._sizes_now() != self._sizes or any(map(dict.get, *self._empty)):
            return False
        if (keys := self._keys_now()) != self._all_keys:
            if self._found_now() != self._found:
                return False
            self._all_keys = keys
        now = compress(self._values_now(), self._is_guarded)
        differences = list(compress(count(), map(operator.is_not, self._values, now)))
        values = list(compress(self._values_now(), self._is_guarded)) if differences else []
        return all(are_same(self._values[i], values[i]) for i in differences)

    def first_change(self) -> tuple[str, str] | None:
        for label, old, new in zip(self._labels, self._values, self._values_now(), strict=False):
            if not are_same(old, new):
                return label
        return None

    def _values_now(self) -> Iterator[Any]:
        return chain(
            map(operator.call, self._getters, self._spaces, self._keys, repeat(MISSING)),
            map(type, self._objects),
            chain.from_iterable(self._containers),
            chain.from_iterable(map(dict.values, self._dicts)),
            chain.from_iterable(map(_values_of, self._arrays)),
        )

    def _sizes_now(self) -> list[int]:
        return list(map(len, self._sized))

    def _keys_now(self) -> list[str]:
        return list(chain.from_iterable(self._searched))

    def _found_now(self) -> list[frozenset[str]]:
        return list(map(self._names.intersection, self._searched))
