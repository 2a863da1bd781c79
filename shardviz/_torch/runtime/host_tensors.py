"""The CPU tensors that a model uses while it is traced. They become constants of its program."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import torch

from shardviz._compat.torch_modes import plain_torch
from shardviz._compat.torchax_tensors import is_on_host, is_on_jax, wrap
from shardviz._core import words
from shardviz._sharding.torch_conversion import array_of, jax_dtype
from shardviz._torch.compat import aten_ops, torchax_device, torchax_state
from shardviz._torch.compat.aten_ops import Args, Kwargs

_TAKE_ANY = (torch.Tensor.__getitem__, torch.Tensor.to)
_DRAWS = (torch.rand, torch.randn, torch.randint)
_LESS_THAN = (torch.Tensor.lt, torch.Tensor.__lt__)
_WITHOUT_GRADIENT = ("__get__", "detach", "size", "dim", "numel", "item", "__len__")


class Uncompilable(RuntimeError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"The model {reason}, which a compiled program can't do.")
        self.reason = reason


@dataclass
class _Tracing:
    is_reused: bool
    uniform: list[jax.Array] = field(default_factory=list)
    """The numbers that `torch.rand(())` has given."""


_current: ContextVar[_Tracing | None] = ContextVar("host tensors", default=None)


@contextlib.contextmanager
def admitting(is_reused: bool = False) -> Iterator[None]:
    """With `is_reused`, what would differ in the next call raises Uncompilable."""
    token = _current.set(_Tracing(is_reused))
    try:
        yield
    finally:
        _current.reset(token)


def is_reused() -> bool:
    return (tracing := _current.get()) is not None and tracing.is_reused


def layer_drop(func: Any, args: Args, kwargs: Kwargs) -> torch.Tensor | None:
    """The result of a step of `torch.rand([]) < 0`, which transformers asks for every layer.

    It is known without the number, so a model whose layer drop is 0 can be compiled.
    """
    if (tracing := _current.get()) is None or not tracing.is_reused:
        return None
    if func is torch.rand and args in (([],), ((),)) and not kwargs:
        dtype = jax_dtype(torch.get_default_dtype())
        tracing.uniform.append(jax.random.uniform(torchax_state.next_key(), (), dtype))
        return wrap(tracing.uniform[-1])
    if tracing.uniform and func in _LESS_THAN and is_on_jax(args[0]) and len(args) == 2:
        is_uniform = any(args[0].jax() is number for number in tracing.uniform)
        if is_uniform and type(args[1]) in (int, float) and args[1] <= 0:
            with plain_torch():
                return torch.tensor(False)
    return None


def admitted(func: Any, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """The arguments of a torch call, with those on the CPU moved to JAX if others are there."""
    if (tracing := _current.get()) is None:
        return args, kwargs
    if func in _DRAWS and _can_be_drawn_in_the_program(func, args, kwargs):
        return args, {**kwargs, "device": torchax_device.DEVICE}
    values = [
        v for a in (*args, *kwargs.values()) for v in (a if type(a) in (list, tuple) else [a])
    ]
    if tracing.is_reused:
        _require_constant(func, values, kwargs)
    if not any(map(is_on_host, values)):
        return args, kwargs
    if func in _TAKE_ANY or not any(map(is_on_jax, aten_ops.tensors_in(values))):
        return args, kwargs
    if not aten_ops.writes_to_first(func):
        return aten_ops.map_items(torch.Tensor, _lifted, (args, kwargs))
    if args and is_on_host(args[0]):
        raise Uncompilable(f"writes to a CPU tensor of shape {words.shape(args[0].shape)}")
    return args, kwargs


def _require_constant(func: Any, values: list[Any], kwargs: Kwargs) -> None:
    if kwargs.get("generator") is not None:
        raise Uncompilable("draws from a torch.Generator")
    for value in values:
        if getattr(type(value), "keeps_aliases", False):
            raise Uncompilable("uses a tensor on the mesh that is neither its own nor an argument")
        if is_on_host(value) and _gets_gradient(func, value):
            raise Uncompilable(
                f"uses a tensor of shape {words.shape(value.shape)} that needs a gradient, and is "
                "neither its own nor an argument"
            )


def _gets_gradient(func: Any, tensor: torch.Tensor) -> bool:
    name = getattr(func, "__name__", "").partition(".")[0]
    is_taken = name not in _WITHOUT_GRADIENT and not name.endswith("_like")
    with plain_torch():
        return is_taken and torch.is_grad_enabled() and tensor.requires_grad


def _can_be_drawn_in_the_program(func: Any, args: Args, kwargs: Kwargs) -> bool:
    """A single number is more often for Python to branch on."""
    if str(kwargs.get("device") or "cpu") != "cpu" or kwargs.keys() & {"generator", "out"}:
        return False
    with plain_torch():
        return func(*args, **{**kwargs, "device": "meta"}).numel() > 1


def _lifted(tensor: torch.Tensor) -> torch.Tensor:
    """A scalar stays on the host, where it takes no part in type promotion."""
    return wrap(jnp.array(array_of(tensor))) if is_on_host(tensor) and tensor.ndim else tensor
