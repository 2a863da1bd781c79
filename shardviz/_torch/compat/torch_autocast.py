"""Reads the CPU's autocast policy from torch, and applies it to tensors that aren't the CPU's.

torch casts in kernels that its dispatcher runs for certain aten ops, also deep inside a composite
such as `multi_head_attention_forward`. Those kernels pass over JAX's tensors. So each such op gets
a kernel of ours under the key of torchax's device, which runs only inside `intercepted`.
"""

import contextlib
import enum
import threading
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet

from shardviz._compat.torch_modes import DispatchMode, plain_torch, without_modes
from shardviz._compat.torchax_tensors import default_env
from shardviz._torch.compat import torchax_ops
from shardviz._torch.compat.aten_ops import CAST, Args, Kwargs, Op, map_items
from shardviz._torch.compat.torchax_hooks import LeftToTorch

Handler = Callable[[Op, Args, Kwargs], Any]
_KEY = DispatchKey.AutocastPrivateUse1  # type: ignore[attr-defined]


class CastPolicy(enum.Enum):
    LOWER_PRECISION = enum.auto()
    FLOAT32 = enum.auto()
    PROMOTE = enum.auto()


class _Thread(threading.local):
    handler: Handler | None = None


_thread, _lock = _Thread(), threading.Lock()
_policies: dict[Op, CastPolicy] = {}


@cache
def _libraries() -> tuple[torch.library.Library, ...]:
    """The kernels last as long as these do."""
    every_op, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    if not torch._C._dispatch_has_backend_fallback(_KEY):
        every_op.fallback(torch.library.fallthrough_kernel, _KEY.name)
    for full_name in torch._C._dispatch_get_registrations_for_dispatch_key("AutocastCPU"):
        namespace, _, name = full_name.partition("::")
        if namespace == "aten":
            packet, _, overload = name.partition(".")
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            aten.impl(op, partial(_kernel, op), _KEY.name)
    return every_op, aten


def _kernel(op: Op, /, *args: Any, **kwargs: Any) -> Any:
    # As in torch's kernels, the ops that this one consists of are not cast again.
    with torch._C._ExcludeDispatchKeyGuard(DispatchKeySet(_KEY)):
        if _thread.handler is None:
            return op(*args, **kwargs)
        return _thread.handler(op, args, kwargs)


@contextlib.contextmanager
def intercepted(handler: Handler) -> Iterator[None]:
    """In this thread, `handler` runs each op that has a policy, wherever the CPU would cast."""
    with _lock:
        _libraries()
    included = torch._C._dispatch_tls_local_include_set().add(_KEY)
    excluded = torch._C._dispatch_tls_local_exclude_set().remove(_KEY)
    before, _thread.handler = _thread.handler, handler
    try:
        with torch._C._ForceDispatchKeyGuard(included, excluded):
            yield
    finally:
        _thread.handler = before


class _Found(Exception):
    """Ends a trial call as soon as it has shown its policy."""

    def __init__(self, policy: CastPolicy) -> None:
        self.policy = policy


class _FirstCast(DispatchMode):
    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        dtype = kwargs.get("dtype") if op is CAST else None
        by_dtype = {torch.bfloat16: CastPolicy.LOWER_PRECISION, torch.float32: CastPolicy.FLOAT32}
        raise _Found(by_dtype.get(dtype, CastPolicy.PROMOTE))  # type: ignore[arg-type]


def policy_of(op: Op, args: Args, kwargs: Kwargs) -> CastPolicy:
    """Gives the CPU's kernel float16 tensors under bfloat16 autocast, to see what it casts to."""
    if op not in _policies:
        with without_modes(), torch._C.DisableTorchFunction():
            args, kwargs = map_items(
                torch.Tensor,
                lambda _: torch.empty(0, dtype=torch.float16, device="cpu"),
                (args, kwargs),
            )
            try:
                with torch.autocast("cpu", torch.bfloat16), _FirstCast():
                    op._op_dk(DispatchKey.AutocastCPU, *args, **kwargs)
            except _Found as found:
                _policies[op] = found.policy
            except RuntimeError:  # only promotion refuses the other 16-bit dtype
                _policies[op] = CastPolicy.PROMOTE
    return _policies[op]


def first_policy(func: Any, args: Args, kwargs: Kwargs) -> CastPolicy | None:
    """The policy of the first op that has one, among those that torch would run for this call."""

    def stop(op: Op, args: Args, kwargs: Kwargs) -> None:
        raise _Found(policy_of(op, args, kwargs))

    def on_meta(tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    with plain_torch():
        args, kwargs = map_items(torch.Tensor, on_meta, (args, kwargs))
        try:
            with intercepted(stop):
                func(*args, **kwargs)
        except _Found as found:
            return found.policy
        except Exception:  # it needs values, or the real call will raise too
            return None
    return None


def is_lowered_whole(func: Any) -> bool:
    """Whether torchax runs this function itself, so that torch's dispatcher never sees it."""
    try:
        torchax_ops.lookup(default_env(), func)
    except LeftToTorch:
        return False
    return True


def torchax_dtype() -> torch.dtype | None:
    """torchax's own setting. Quick enough for every op, but only inside the environment."""
    return default_env().param.autocast_dtype
