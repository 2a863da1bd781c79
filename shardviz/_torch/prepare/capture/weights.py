"""A module's tensors, read anew only when something in it has changed."""

import contextlib
import gc
import operator
from collections.abc import Iterator, Sequence
from itertools import chain, compress, repeat
from typing import Any, NamedTuple

import jax
import torch

from shardviz._compat import torch_internals
from shardviz._compat.torchax_tensors import arrays_of, is_on_jax
from shardviz._models.members import Member
from shardviz._sharding.moving import put
from shardviz._torch.ops import known_shardings
from shardviz._torch.prepare.capture.purity import is_immutable
from shardviz._torch.prepare.placer import Placer
from shardviz._torch.runtime.modules.module_state import LENDING, State, containers

_layout = operator.attrgetter("sharding", "aval")


class Held(NamedTuple):
    places: list[list[Member]]
    """For each tensor, where the module has it."""
    tensors: list[Any]
    """First those on the mesh. A CPU tensor that a script sets as an attribute stays its own."""
    on_mesh: int
    signature: object
    """Equal for equal names, ties, shapes and layouts."""
    modules: list[torch.nn.Module]
    watched: set[int]
    """The ids of the dicts and lists of which a change gives `Weights` another version."""

    @contextlib.contextmanager
    def replaced_by(self, stand_ins: Sequence[torch.Tensor]) -> Iterator[None]:
        places = list(chain.from_iterable(self.places))
        layouts = [(place, known_shardings.sharding_of_stack(place.value)) for place in places]
        by_id = dict(zip(map(id, self.tensors), stand_ins, strict=True))
        try:
            for group, stand_in in zip(self.places, stand_ins, strict=True):
                for place in group:
                    put(place.slots, stand_in)
            with (
                known_shardings.assuming_weights(layouts),
                torch_internals.weak_references_moved(self.modules, by_id),
            ):
                yield
        finally:
            _put_back(places)


def _put_back(places: list[Member]) -> None:
    try:
        for place in places:
            put(place.slots, place.value)
    except KeyboardInterrupt:
        _put_back(places)
        raise


class Weights:
    def __init__(self, module: torch.nn.Module, root: torch.nn.Module, placement: Placer) -> None:
        self._module, self._root, self._placement = module, root, placement
        self._dicts: list[dict[Any, Any]] = []
        self._lists: list[list[Any]] = []
        self._spaces: list[dict[str, Any]] = []
        self._names: list[str] = []
        """With `_spaces`, the attributes of the modules, but for torch's own tables."""
        self._sized: list[Any] = []
        self._sizes: list[int] = []
        self._seen: list[Any] = [None]
        self._layouts: list[Any] = []
        self._held = Held([], [], 0, None, [], set())
        self.version = 0

    def current(self) -> tuple[Held, list[jax.Array]]:
        """With the arrays of those on the mesh. It runs on every call, so it compares in bulk."""
        with LENDING:
            if self._may_have_other_tensors():
                self._read()
            arrays = self._arrays()
            if (layouts := list(map(_layout, arrays))) == self._layouts:
                self._layouts = layouts  # the same objects compare at once
            else:
                self._read()
                arrays = self._arrays()
            return self._held, arrays

    def _arrays(self) -> list[jax.Array]:
        return arrays_of(self._held.tensors[: self._held.on_mesh])

    def _values(self) -> list[Any]:
        attributes = map(dict.get, self._spaces, self._names, repeat(self))  # self, if deleted
        items = gc.get_referents(*self._dicts, *self._lists)  # thrice as fast as iterating
        keys = chain.from_iterable(self._dicts)
        return [*attributes, *items, *keys, *map(type, self._held.modules)]

    def _may_have_other_tensors(self) -> bool:
        before, now = self._seen, self._values()
        if len(now) != len(before) or list(map(len, self._sized)) != self._sizes:
            return True
        if all(map(operator.is_, now, before)):
            return False
        differs = list(map(operator.is_not, now, before))
        changed = chain(compress(now, differs), compress(before, differs))
        # A string may be a key, and so a part of a tensor's name.
        if not all(is_immutable(value) and type(value) is not str for value in changed):
            return True
        self._seen, self.version = now, self.version + 1
        return False

    def _read(self) -> None:
        places = State(self._module).places()
        if any(self._placement.is_astray(first) for first, *_ in places):
            self._placement.settle(self._root, attributes=False)
            places = State(self._module).places()
        places.sort(key=lambda group: not is_on_jax(group[0].value))
        tensors = [group[0].value for group in places]
        self._layouts = [_layout(tensor.jax()) for tensor in tensors if is_on_jax(tensor)]
        signature: object = [[place.name for place in group] for group in places], self._layouts
        if signature == self._held.signature:
            signature = self._held.signature  # the same object compares at once
        modules = list(self._module.modules())
        self._held = Held(
            places, tensors, len(self._layouts), signature, modules, self._watch(modules)
        )
        self._seen, self.version = self._values(), self.version + 1

    def _watch(self, modules: list[torch.nn.Module]) -> set[int]:
        own = {id(table) for module in modules for table in torch_internals.own_tables(module)}
        self._sized = [box for box in containers(self._module) if id(box) not in own]
        self._sizes = list(map(len, self._sized))
        self._spaces, self._names = [], []
        for module in modules:
            own.add(id(vars(module)))
            names = [*torch_internals.STORES, "training", *torch_internals.plain_attributes(module)]
            self._spaces += [vars(module)] * len(names)
            self._names += names
        boxes = [box for box in self._sized if box and id(box) not in own]
        self._dicts = [box for box in boxes if isinstance(box, dict)]
        self._lists = [box for box in boxes if isinstance(box, list)]
        return set(map(id, self._sized))
