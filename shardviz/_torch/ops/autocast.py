"""Makes `torch.autocast` act on JAX's tensors, which torch takes for another device's.

A script names the CPU, and a model that opts out names its tensors' device. So the CPU's setting is
passed on to that device, and while it has been, either can turn it off.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch

from shardviz._compat.torchax_tensors import is_on_jax
from shardviz._sharding.torch_conversion import jax_dtype
from shardviz._torch.compat import torch_autocast, torchax_state
from shardviz._torch.compat.aten_ops import Args, Kwargs, Op, map_items, tensors_in
from shardviz._torch.compat.torch_autocast import CastPolicy
from shardviz._torch.ops.lowerings import on_arrays

_DEVICE = "privateuseone"


class _Thread(threading.local):
    is_passed_on = is_disabled = False


_thread = _Thread()


def dtype() -> torch.dtype | None:
    """What matmuls are computed in, if autocast is on."""
    return _torch_dtype() or torchax_state.autocast_dtype()


def dtype_for_op() -> torch.dtype | None:
    """The same for the call that is being dispatched, and quicker."""
    return None if _thread.is_disabled else _torch_dtype() or torch_autocast.torchax_dtype()


def _torch_dtype() -> torch.dtype | None:
    on_cpu, on_jax = torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled(_DEVICE)
    if (on_cpu and on_jax) if _thread.is_passed_on else (on_cpu or on_jax):
        return torch.get_autocast_dtype(_DEVICE if on_jax else "cpu")
    return None


@contextlib.contextmanager
def passed_on() -> Iterator[None]:
    if _thread.is_passed_on or not torch.is_autocast_enabled("cpu"):
        yield
        return
    was_on, old = torch.is_autocast_enabled(_DEVICE), torch.get_autocast_dtype(_DEVICE)
    try:
        _thread.is_passed_on = True
        torch.set_autocast_enabled(_DEVICE, True)
        torch.set_autocast_dtype(_DEVICE, torch.get_autocast_dtype("cpu"))
        yield
    finally:
        _thread.is_passed_on = False
        torch.set_autocast_enabled(_DEVICE, was_on)
        torch.set_autocast_dtype(_DEVICE, old)


@contextlib.contextmanager
def disabled() -> Iterator[None]:
    before, _thread.is_disabled = _thread.is_disabled, True
    try:
        yield
    finally:
        _thread.is_disabled = before


def cast(func: Any, args: Args, kwargs: Kwargs, narrow: torch.dtype) -> tuple[Args, Kwargs]:
    """The arguments for a function that is lowered whole, as torch would cast them inside it."""
    if not any(map(_is_eligible, tensors_in((args, kwargs)))):
        return args, kwargs
    policy = torch_autocast.first_policy(func, args, kwargs)
    return (args, kwargs) if policy is None else _cast_by(policy, args, kwargs, narrow)


def run_in_torch(func: Any, args: Args, kwargs: Kwargs, narrow: torch.dtype) -> Any:
    """Has torch take a function apart, and casts for its ops wherever the CPU would."""

    def run_op(op: Op, args: Args, kwargs: Kwargs) -> Any:
        args, kwargs = _cast_by(torch_autocast.policy_of(op, args, kwargs), args, kwargs, narrow)
        with disabled():
            return op(*args, **kwargs)

    with torch_autocast.intercepted(run_op):
        return func(*args, **kwargs)


def _to(dtype: torch.dtype, tensor: torch.Tensor) -> torch.Tensor:
    return on_arrays(lambda array: array.astype(jax_dtype(dtype)), tensor)


def _is_eligible(tensor: torch.Tensor) -> bool:
    return is_on_jax(tensor) and tensor.dtype.is_floating_point and tensor.dtype != torch.float64


def _cast_by(
    policy: CastPolicy, args: Args, kwargs: Kwargs, narrow: torch.dtype
) -> tuple[Args, Kwargs]:
    if policy is CastPolicy.PROMOTE:
        dtypes = {tensor.dtype for tensor in tensors_in((args, kwargs)) if _is_eligible(tensor)}
        wanted = narrow if dtypes == {narrow} else torch.float32
    else:
        wanted = narrow if policy is CastPolicy.LOWER_PRECISION else torch.float32

    def one(tensor: torch.Tensor) -> torch.Tensor:
        return _to(wanted, tensor) if _is_eligible(tensor) and tensor.dtype != wanted else tensor

    return map_items(torch.Tensor, one, (args, kwargs))
