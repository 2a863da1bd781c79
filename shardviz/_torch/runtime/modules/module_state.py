"""A module's tensors as flat dicts, and running the module on others."""

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

import jax
import torch

from shardviz._compat.torch_internals import gradient_hooks
from shardviz._compat.torch_modes import plain_torch
from shardviz._compat.torchax_tensors import is_torchax_tensor
from shardviz._inspect.read.leaves import leaves
from shardviz._inspect.read.torch_tensors import identity
from shardviz._models.members import Member
from shardviz._sharding.moving import put
from shardviz._sharding.torch_conversion import replacement
from shardviz._torch.ops import known_shardings
from shardviz._torch.runtime.crossing import jax_view_elem, torch_view_elem
from shardviz._torch.runtime.custom_gradients import with_hooks
from shardviz._torch.runtime.jit import write, written

Tensors = dict[str, torch.Tensor]
LENDING = threading.RLock()
"""Held while a module has traced weights, which another thread must not take for its own."""


def extract_all_buffers(m: torch.nn.Module) -> tuple[Tensors, Tensors]:
    """A module's trainable parameters, and all its other tensors, under every name they have."""
    return State(m, merge_ties=False).split()


def set_all_buffers(
    m: torch.nn.Module, params: Mapping[str, Any], buffers: Mapping[str, Any]
) -> None:
    """Replaces the named tensors. Parameters stay parameters, and tied tensors stay tied."""
    State(m).assign({**params, **buffers})


class State:
    """The places where a module holds tensors, grouped by tensor under the first name."""

    def __init__(self, module: torch.nn.Module, merge_ties: bool = True) -> None:
        self._module = module
        self._groups: dict[str, list[Member]] = {}
        self._first_name: dict[str, str] = {}
        first_names: dict[Hashable, str] = {}
        with LENDING, plain_torch():
            # Parameters first, so that an attribute which refers to one doesn't give it its name.
            for place in sorted(_places(module), key=lambda place: place.kind != "parameter"):
                tie = identity(place.value, in_module=True) if merge_ties else place.name
                first = self._first_name[place.name] = first_names.setdefault(tie, place.name)
                self._groups.setdefault(first, []).append(place)

    def split(self) -> tuple[Tensors, Tensors]:
        params: Tensors = {}
        buffers: Tensors = {}
        with plain_torch():
            for name, (first, *_) in self._groups.items():
                is_trainable = first.kind == "parameter" and first.value.requires_grad
                (params if is_trainable else buffers)[name] = first.value
        return params, buffers

    def places(self) -> list[list[Member]]:
        """For each tensor, all the places that hold it."""
        return list(self._groups.values())

    def assign(self, tensors: Mapping[str, Any]) -> None:
        new = {}
        for name, tensor in self._checked(tensors).items():
            old = self._groups[name][0].value
            if tensor is not old:
                new[name] = replacement(old, jax_view_elem(tensor))
        for name, tensor in new.items():
            self._put(name, tensor)

    @contextlib.contextmanager
    def substituted(self, tensors: Mapping[str, Any]) -> Iterator[None]:
        """Lends `tensors` to the module. What it writes goes to them, unless the block raises.

        Their gradients pass through the hooks of the module's own.
        """
        own = {name: group[0].value for name, group in self._groups.items()}
        lent = own | self._checked(tensors)
        arrays = {name: jax_view_elem(tensor) for name, tensor in lent.items()}
        for name, tensor in own.items():
            if (hooks := gradient_hooks(tensor)) and isinstance(arrays[name], jax.core.Tracer):
                arrays[name] = with_hooks(arrays[name], hooks)
        restore = restorer(self._module)
        places = (place for group in self._groups.values() for place in group)
        try:
            for name, array in arrays.items():
                self._put(name, torch_view_elem(array))
            with known_shardings.assuming_weights(
                (place, known_shardings.sharding_of_stack(place.value)) for place in places
            ):
                yield
        finally:
            try:
                after = _places(self._module)
                strays = {p.name for p in after if not self._fits(p)}
                for group in self._groups.values():
                    for place in group:
                        put(place.slots, place.value)
                # A recurrent layer lists its weights anew, and the new list has the lent ones.
                if strays or not _holders(after) <= _holders(chain(*self._groups.values())):
                    restore()
            except KeyboardInterrupt:
                restore()
                raise
        if strays:
            raise RuntimeError(
                f"The call made or resized {', '.join(sorted(strays))}, which can't be kept. "
                "Return such a tensor, or use mesh.prepare, which keeps it. If it needs no "
                "gradient, give the module a buffer of its final shape beforehand."
            )
        # An attribute that began as a parameter's alias, as spectral_norm's does, may be rebound.
        places = (p for p in after if p.name not in strays)
        firsts = ((p, self._groups[self._first_name[p.name]][0]) for p in places)
        kept = [(first.name, p.value) for p, first in firsts if p.kind == first.kind]
        news = ((name, written(arrays[name], tensor)) for name, tensor in kept)
        self.commit(lent, {name: new for name, new in news if new is not None})

    def commit(self, tensors: Mapping[str, Any], writes: Mapping[str, Any]) -> None:
        """Writes arrays to the tensors of the same names, but never a tracer into the module."""
        escaping = [
            name
            for name, new in writes.items()
            if tensors[name] is self._groups[name][0].value
            and isinstance(new, jax.core.Tracer)
            and not _is_traced(tensors[name])
        ]
        if escaping:
            raise ValueError(
                f"The module updates {', '.join(escaping)} inside a JAX transform that was not "
                "given them. Make `module.buffers` an argument of the transformed function and "
                "pass it to functional_call, or call `module.eval()`."
            )
        for name, new in writes.items():
            write(tensors[name], new)

    def _fits(self, place: Member) -> bool:
        first = self._first_name.get(place.name)
        return first is not None and place.value.shape == self._groups[first][0].value.shape

    def _put(self, name: str, tensor: torch.Tensor) -> None:
        for place in self._groups[name]:
            put(place.slots, tensor)

    def _checked(self, tensors: Mapping[str, Any]) -> Tensors:
        """The same tensors under first names. Of two for one tie, one that is new wins."""
        checked: dict[str, Any] = {}
        for name, tensor in tensors.items():
            if name not in self._first_name:
                raise ValueError(
                    f"The module has no tensor {name!r}. extract_all_buffers lists its names."
                )
            first = self._first_name[name]
            old = self._groups[first][0].value
            if not isinstance(tensor, torch.Tensor | jax.Array):
                raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}.")
            if tuple(tensor.shape) != tuple(old.shape):
                raise ValueError(
                    f"{name} must have the shape {tuple(old.shape)}, not {tuple(tensor.shape)}."
                )
            if checked.get(first, old) is old:
                checked[first] = tensor
        return checked


def _places(module: torch.nn.Module) -> list[Member]:
    return [leaf for leaf in leaves(module) if leaf.slots and isinstance(leaf.value, torch.Tensor)]


def _holders(places: Iterable[Member]) -> set[int]:
    slots = (slot for place in places for slot in place.slots)
    return {id(slot.holder) for slot in slots if isinstance(slot.holder, list | dict)}


def _is_traced(tensor: object) -> bool:
    return is_torchax_tensor(tensor) and isinstance(tensor.jax(), jax.core.Tracer)


def restorer(module: torch.nn.Module) -> Callable[[], None]:
    """A function that gives a module back its present tensors, children, hooks and attributes."""
    contents = [(box, box.copy()) for box in containers(module)]

    def restore() -> None:
        try:
            for box, before in contents:
                box.clear()
                (box.extend if isinstance(box, list) else box.update)(before)
        except KeyboardInterrupt:
            restore()
            raise

    return restore


def containers(module: torch.nn.Module) -> list[Any]:
    """Every list and dict in which running the module could leave a tensor."""
    found: dict[int, Any] = {}
    pending: list[Any] = [module]
    while pending:
        value = pending.pop()
        box = vars(value) if isinstance(value, torch.nn.Module) else value
        if isinstance(box, list | dict) and id(box) not in found:
            found[id(box)] = box
            pending.extend(box.values() if isinstance(box, dict) else box)
    return list(found.values())
