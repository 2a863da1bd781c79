"""CPU tensors that shared memory with a tensor which is now on the mesh, and still act so.

A `state_dict()` from before `prepare` is one. Each use of such a tensor first fetches what has
changed on the mesh, and a write to it is sent there.
"""

import contextlib
import gc
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch

from shardviz._compat import torch_internals
from shardviz._compat.torch_modes import plain_torch
from shardviz._compat.torchax_tensors import is_on_host, is_on_jax
from shardviz._inspect.read.leaves import leaves
from shardviz._sharding.torch_conversion import StandIn, to_host
from shardviz._torch.compat import aten_ops
from shardviz._torch.ops.inplace import aliases
from shardviz._torch.ops.windows import Window

_PARTS = "_shardviz_moved_parts"


@dataclass
class _MovedPart:
    """A window of a CPU storage, whose values now live on the mesh."""

    window: Window
    dtype: torch.dtype
    on_mesh: Any
    version: int

    def on_host(self, storage: Any) -> torch.Tensor:
        shape, strides, offset = self.window
        with plain_torch():
            return torch.empty(0, dtype=self.dtype).set_(storage, offset, shape, strides)

    def fetch(self, storage: Any) -> None:
        if self.version != (version := _version(self.on_mesh)):
            with plain_torch():
                self.on_host(storage).copy_(to_host(self.on_mesh.jax()))
            self.version = version

    def send(self, storage: Any) -> None:
        self.on_mesh.copy_(self.on_host(storage))
        self.version = _version(self.on_mesh)


class _Origin(NamedTuple):
    """Where a tensor's values lay on the CPU."""

    storage: Callable[[], Any]
    """A weak reference."""
    window: Window
    dtype: torch.dtype
    moved: _MovedPart | None

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Self:
        storage, key = _storage(tensor), (Window.of(tensor), tensor.dtype)
        return cls(weakref.ref(storage), *key, vars(storage).get(_PARTS, {}).get(key))


class HostView(StandIn):
    def current(self) -> torch.Tensor:
        for storage, part in _parts_of([self]):
            part.fetch(storage)
        return self

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        views = [t for t in aten_ops.tensors_in((args, kwargs)) if isinstance(t, HostView)]
        with _as_plain([view.current() for view in views]):
            result = func(*args, **kwargs)
        written = aten_ops.tensors_in(aten_ops.written_by(func, args, kwargs))
        for storage, part in _parts_of([t for t in written if isinstance(t, HostView)]):
            part.send(storage)
        for tensor in aten_ops.tensors_in(result):
            if is_on_host(tensor) and _moved_parts(_storage(tensor)):
                _make_view(tensor)
        return result


class _HostViewParameter(HostView, torch.nn.Parameter):
    pass


@contextlib.contextmanager
def following(model: torch.nn.Module) -> Iterator[None]:
    """Other tensors that share memory with the model's follow those that the block moves."""
    before = {leaf.name: _Origin.of(leaf.value) for leaf in leaves(model) if _is_cpus(leaf.value)}
    yield
    kept = []
    for leaf in leaves(model):
        if (origin := before.get(leaf.name)) and is_on_jax(leaf.value):
            if origin.moved:  # another prepared model has had this memory too
                leaf.value.data = origin.moved.on_mesh
            if (storage := origin.storage()) is not None:
                _note_move(storage, origin.window, origin.dtype, leaf.value)
                kept.append(storage)
    if kept:  # as a rule all the memory has been freed
        _make_views_on(kept)


def follow(source: torch.Tensor, tensor: Any) -> None:
    """Links a CPU tensor to the mesh tensor after `tensor.data = source`."""
    if not _is_cpus(source):
        return
    storage = _storage(source)
    _note_move(storage, Window.of(source), source.dtype, tensor)
    if is_on_host(source) and torch_internals.tensor_count(storage) > 1:
        _make_views_on([storage])
    _make_view(source)


def _is_cpus(value: object) -> bool:
    return is_on_host(value) or isinstance(value, HostView)


def _make_views_on(storages: list[Any]) -> None:
    """A storage doesn't know its tensors, so this searches the heap."""
    ids, plain = set(map(id, storages)), {torch.Tensor, torch.nn.Parameter}
    for tensor in [each for each in gc.get_objects() if type(each) in plain]:
        if is_on_host(tensor) and id(_storage(tensor)) in ids:
            _make_view(tensor)


def _note_move(storage: Any, window: Window, dtype: torch.dtype, tensor: Any) -> None:
    if not window.repeats_elements:
        alias = tensor.detach()  # it stays with this memory, whatever `tensor.data` is set to
        parts = vars(storage).setdefault(_PARTS, {})
        parts[window, dtype] = _MovedPart(window, dtype, alias, _version(alias))


def _make_view(tensor: torch.Tensor) -> None:
    tensor.__class__ = _HostViewParameter if isinstance(tensor, torch.nn.Parameter) else HostView


@contextlib.contextmanager
def _as_plain(views: list[Any]) -> Iterator[None]:
    """Within it the views are ordinary tensors, so that a mesh tensor can mix with them."""
    for view in views:
        is_parameter = isinstance(view, torch.nn.Parameter)
        view.__class__ = torch.nn.Parameter if is_parameter else torch.Tensor
    try:
        yield
    finally:
        for view in views:
            _make_view(view)


def _parts_of(views: list[Any]) -> list[tuple[Any, _MovedPart]]:
    storages = map(_storage, views)
    return [(storage, part) for storage in storages for part in _moved_parts(storage)]


def _moved_parts(storage: Any) -> list[_MovedPart]:
    return list(vars(storage).get(_PARTS, {}).values())


def _storage(tensor: torch.Tensor) -> Any:
    with plain_torch():
        return tensor.untyped_storage()


def _version(tensor: Any) -> int:
    return aliases.link_of(tensor).memory.version
