"""The CPU tensors that a model makes while it is compiled, and any that it takes from outside.

They become constants of the program. That is right only until one changes, and gives it no
gradient, so they are remembered.
"""

import contextlib
import operator
import weakref
import zlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from torch.utils.weak import WeakIdRef

from shardviz._compat import aten_ops, torch_internals, torchax_device
from shardviz._compat.aten_ops import Args, Kwargs
from shardviz._compat.torch_modes import plain_torch
from shardviz._compat.torchax_tensors import is_on_jax, wrap
from shardviz._place.torch_tensors import array_of
from shardviz._records import words
from shardviz._records.errors import warn

_TAKE_ANY = (torch.Tensor.__getitem__, torch.Tensor.to)
_DRAWS = (torch.rand, torch.randn, torch.randint)
_WITHOUT_GRADIENT = ("__get__", "detach", "size", "dim", "numel", "item", "__len__")
_MOST_BYTES_CHECKED = 2**24


class HostTensors:
    def __init__(self) -> None:
        self._versions: dict[int, tuple[weakref.ref[torch.Tensor], object]] = {}
        self._differentiated: set[int] = set()

    def note(self, tensor: torch.Tensor, is_differentiated: bool) -> None:
        key = id(tensor)

        def forget(_: object) -> None:
            self._versions.pop(key, None)
            self._differentiated.discard(key)

        if key not in self._versions:
            self._versions[key] = weakref.ref(tensor, forget), _version(tensor)
        if is_differentiated:
            self._differentiated.add(key)

    def _alive(self) -> Iterator[tuple[torch.Tensor, object]]:
        pairs = [(reference(), version) for reference, version in list(self._versions.values())]
        return ((tensor, version) for tensor, version in pairs if tensor is not None)

    def have_changed(self) -> bool:
        # A WeakIdRef defines only ==.
        return any(not operator.eq(_version(t), version) for t, version in self._alive())

    def require_no_gradient(self) -> None:
        for tensor, _ in self._alive() if torch.is_grad_enabled() else ():
            if tensor.requires_grad and id(tensor) in self._differentiated:
                raise RuntimeError(
                    f"The model uses a tensor of shape {words.shape(tensor.shape)} that needs a "
                    "gradient, and that is neither its own nor an argument, so it would get none. "
                    "Make it a parameter of the model, or pass it to the call."
                )

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


_current: ContextVar[HostTensors | None] = ContextVar("host tensors", default=None)


def admitted(func: Any, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """The arguments of a torch call, with those on the CPU moved to JAX if others are there."""
    if (seen := _current.get()) is None:
        return args, kwargs
    if kwargs.get("generator") is not None:
        warn(
            "The model draws from a torch.Generator. That happens once, while it is compiled, and "
            "every call then has the same numbers. For new ones, leave out generator=."
        )
    if func in _DRAWS and _is_drawn_on_host(func, args, kwargs):
        return args, {**kwargs, "device": torchax_device.DEVICE}
    values = [
        v for a in (*args, *kwargs.values()) for v in (a if type(a) in (list, tuple) else [a])
    ]
    if not (constants := [v for v in values if _is_on_host(v) or _outlasts_the_call(v)]):
        return args, kwargs
    name = getattr(func, "__name__", "").partition(".")[0]
    passes_gradient = name not in _WITHOUT_GRADIENT and not name.endswith("_like")
    for tensor in constants:
        seen.note(tensor, passes_gradient and torch.is_grad_enabled())
    is_mixed = any(map(_is_on_host, constants)) and any(map(is_on_jax, aten_ops.tensors_in(values)))
    if func in _TAKE_ANY or not is_mixed:
        return args, kwargs
    if not aten_ops.writes_to_first(func):
        return aten_ops.map_items(torch.Tensor, _lifted, (args, kwargs))
    if args and _is_on_host(args[0]):
        raise RuntimeError(
            f"The model writes to a CPU tensor of shape {words.shape(args[0].shape)}, which a "
            "compiled program can't do. Make that tensor with device=x.device, where x is an input."
        )
    return args, kwargs


def _is_drawn_on_host(func: Any, args: Args, kwargs: Kwargs) -> bool:
    """And can be drawn in the program. A single number is more often for Python to branch on."""
    if str(kwargs.get("device") or "cpu") != "cpu" or kwargs.keys() & {"generator", "out"}:
        return False
    with plain_torch():
        return func(*args, **{**kwargs, "device": "meta"}).numel() > 1


def _outlasts_the_call(value: object) -> bool:
    """As a tensor of another prepared model does."""
    return getattr(type(value), "keeps_aliases", False)


def _version(tensor: torch.Tensor) -> object:
    """With a checksum, since torch counts no write through `.data` or NumPy."""
    if is_on_jax(tensor):
        return WeakIdRef(tensor.jax())
    with plain_torch():
        is_dense = tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)
        is_checked = is_dense and tensor.nbytes <= _MOST_BYTES_CHECKED
        # In a copy, because a tensor that NumPy has seen can't be resized.
        contents = checksum(np.asarray(array_of(tensor.detach().clone()))) if is_checked else None
    return torch_internals.version(tensor), contents


def checksum(array: np.ndarray) -> int | None:
    """None for an array that is too large to read on every call."""
    return zlib.crc32(array.tobytes()) if array.nbytes <= _MOST_BYTES_CHECKED else None


def _is_on_host(value: object) -> bool:
    if type(value) not in (torch.Tensor, torch.nn.Parameter):
        return False
    with plain_torch():
        return value.is_cpu  # type: ignore[attr-defined]


def _lifted(tensor: torch.Tensor) -> torch.Tensor:
    """A scalar stays on the host, where it takes no part in type promotion."""
    return wrap(jnp.array(array_of(tensor))) if _is_on_host(tensor) and tensor.ndim else tensor
