"""CPU tensors that shared memory with a tensor which is now on the mesh, and still act so.

A `state_dict()` from before `prepare` is one. A write on the mesh is copied to its memory, and a
write to it is sent to the mesh.
"""

import contextlib
import gc
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import jax
import numpy as np
import torch

from shardviz._compat import torch_internals
from shardviz._compat.torch_modes import plain_torch
from shardviz._compat.torchax_tensors import is_on_host, is_on_jax
from shardviz._inspect.read.leaves import leaves
from shardviz._sharding.torch_conversion import StandIn, is_on_other_processes, to_host
from shardviz._torch.compat import aten_ops
from shardviz._torch.ops.inplace import aliases
from shardviz._torch.ops.windows import Window

_PARTS = "_shardviz_moved_parts"


class _MovedPart:
    """A window of a CPU storage, whose values now live on the mesh. The storage owns it."""

    def __init__(self, storage: Any, window: Window, dtype: torch.dtype, tensor: Any) -> None:
        self._storage, self._window, self._dtype = weakref.ref(storage), window, dtype
        self.on_mesh = tensor.detach()  # it stays with this memory, whatever `tensor.data` becomes
        memory = aliases.link_of(self.on_mesh).memory
        self._version = memory.version
        if isinstance(memory, aliases.Memory):
            memory.watchers.append(weakref.WeakMethod(self._after_write))

    def _on_host(self) -> torch.Tensor:
        shape, strides, offset = self._window
        storage: Any = self._storage()
        with plain_torch():
            return torch.empty(0, dtype=self._dtype).set_(storage, offset, shape, strides)

    def _after_write(self) -> None:
        """NumPy and `torch.tensor` read the memory unasked. But a gather needs every process."""
        array = self.on_mesh.jax()
        if not isinstance(array, jax.core.Tracer) and not is_on_other_processes(array):
            self.fetch()

    def fetch(self) -> None:
        if self._version != (version := aliases.link_of(self.on_mesh).memory.version):
            with plain_torch():
                self._on_host().copy_(to_host(self.on_mesh.jax()))
            self._version = version

    def send(self) -> None:
        self.on_mesh.copy_(self._on_host())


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
        for part in _moved_parts(_storage(self)):
            part.fetch()
        return self

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        views = [t for t in aten_ops.tensors_in((args, kwargs)) if isinstance(t, HostView)]
        with _as_plain([view.current() for view in views]):
            result = func(*args, **kwargs)
        written = aten_ops.tensors_in(aten_ops.written_by(func, args, kwargs))
        for view in (tensor for tensor in written if isinstance(tensor, HostView)):
            for part in _moved_parts(_storage(view)):
                part.send()
        if isinstance(result, np.ndarray) and not result.flags.owndata:
            result.flags.writeable = False  # nothing would tell of a write
        for tensor in aten_ops.tensors_in(result):
            if is_on_host(tensor) and _moved_parts(_storage(tensor)):
                _make_view(tensor)
        return result


class _HostViewParameter(HostView, torch.nn.Parameter):
    pass


@contextlib.contextmanager
def following(tensors: Callable[[], dict[Any, Any]]) -> Iterator[None]:
    """Other tensors that share memory with these follow the ones that the block moves."""
    before = {key: _Origin.of(tensor) for key, tensor in tensors().items() if _is_cpus(tensor)}
    yield
    kept = []
    for key, tensor in tensors().items() if before else ():
        if (origin := before.get(key)) and is_on_jax(tensor):
            if origin.moved:  # another prepared model has had this memory too
                tensor.data = origin.moved.on_mesh
            if (storage := origin.storage()) is not None:
                _note_move(storage, origin.window, origin.dtype, tensor)
                kept.append(storage)
    if kept:  # as a rule all the memory has been freed
        _make_views_on(kept)


def tensors_of(model: torch.nn.Module) -> dict[Any, Any]:
    gradients = {(name, "grad"): parameter.grad for name, parameter in model.named_parameters()}
    return {leaf.name: leaf.value for leaf in leaves(model)} | gradients


def state_of(optimizer: torch.optim.Optimizer | None) -> dict[Any, Any]:
    groups = optimizer.param_groups if optimizer else []
    states = [optimizer.state.get(p, {}) for group in groups for p in group["params"]]  # type: ignore[union-attr]
    return {(n, key): value for n, state in enumerate(states) for key, value in state.items()}


def follow(source: torch.Tensor, tensor: Any) -> None:
    """Links a CPU tensor to a mesh tensor, after one has been made the other's `data`."""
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
        parts = vars(storage).setdefault(_PARTS, {})
        parts[window, dtype] = _MovedPart(storage, window, dtype, tensor)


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


def _moved_parts(storage: Any) -> list[_MovedPart]:
    return list(vars(storage).get(_PARTS, {}).values())


def _storage(tensor: torch.Tensor) -> Any:
    with plain_torch():
        return tensor.untyped_storage()
