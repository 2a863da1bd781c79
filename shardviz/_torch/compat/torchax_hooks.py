"""Hooks into torchax, which has no public way to change how it lowers, writes or aliases.

The hooks replace attributes of torchax and torch while any thread is inside `hooked`. Other threads
pass through them to the originals, except that an alias shows its latest values in every thread,
and that all get the stand-ins of `ops/corrections`.
torchax's own lowerings pass through too, because they rely on in-place ops that torch would refuse.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

import jax
import torch
import torchax
from torchax.ops import mappings
from torchax.tensor import Environment, OperatorNotFound, RuntimeProperty, Tensor
from torchax.view import View

from shardviz._compat import patches
from shardviz._compat.patches import Replacement, ScopedPatch
from shardviz._compat.torchax_tensors import JaxTensor, is_on_jax, is_torchax_tensor, store, stored
from shardviz._models.compat import transformers_experts
from shardviz._torch.compat import torch_patches, torchax_ops, torchax_promotion, xla_scatter
from shardviz._torch.compat.aten_ops import CAST, Args, Kwargs, Op, is_aten
from shardviz._torch.compat.torchax_ops import stand_in
from shardviz._torch.compat.torchax_state import draw_key, key_from

_SCALARS = (int, float, bool, str, type(None), torch.dtype)


def plain_lowering(env: Environment, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """The JAX function for an aten op, if all that torchax would do is unwrap and call it.

    torchax walks the arguments five times to learn that, which takes longer than tracing the op.
    """
    if not (is_aten(func) and args and type(args[0]) is Tensor) or func is CAST:
        return None
    op = stand_in(env, func) or env._ops.get(func) or env._ops.get(func.overloadpacket)
    if (
        op is None
        or op.needs_env
        or not op.is_jax_function
        or func is torch.ops.aten.lift_fresh.default
    ):
        return None
    if env.param.autocast_dtype is not None or env.config.debug_accuracy_for_each_op:
        return None
    values = (v for arg in (*args, *kwargs.values()) for v in (arg if type(arg) is list else [arg]))
    is_flat = all(type(value) in _SCALARS for value in values if type(value) is not Tensor)
    return op.func if is_flat else None


def run(lowering: Callable[..., Any], op: Op, args: Args, kwargs: Kwargs) -> Any:
    def unwrapped(value: Any) -> Any:
        if type(value) is list:
            return list(map(unwrapped, value))
        return value.jax() if type(value) is Tensor else value

    env = torchax.default_env()
    with jax.named_scope(op.name()):
        result = lowering(*map(unwrapped, args), **{k: unwrapped(v) for k, v in kwargs.items()})
        return Tensor(result, env) if isinstance(result, jax.Array) else env.j2t_iso(result)


LeftToTorch = OperatorNotFound
"""Raised for a torch function, it has torch run the function, which then calls aten ops."""

_dispatch, _next_key = Environment.dispatch, Environment.get_and_rotate_prng_key
_lock = threading.Lock()
_installed = contextlib.ExitStack()
_users = 0


class _Thread(threading.local):
    hooked = is_lowering = False


_thread = _Thread()


@dataclass(frozen=True)
class Hooks:
    dispatch: Callable[[Any, Args, Kwargs], Any]
    """Gets every torch function, and then every aten op that it leads to."""
    attributes: Mapping[str, Any]
    """Methods and properties to stand in for those of torchax's tensors."""
    swap: Callable[[JaxTensor, JaxTensor], None]
    before_read: Callable[[JaxTensor], None]
    before_rebind: Callable[[JaxTensor], None]
    finish: Callable[[], None]
    experts: Callable[..., Any]
    """The forward pass of transformers' stacked experts."""
    overrides: torch_patches.Overrides


@contextlib.contextmanager
def hooked(hooks: Hooks) -> Iterator[None]:
    global _users
    with contextlib.ExitStack() as stack:
        with _lock:
            stack.callback(_release)
            _users += 1
            if _users == 1:
                _install(hooks)
        stack.enter_context(_hooks_act(True))
        yield


def is_hooked() -> bool:
    return _thread.hooked


def _release() -> None:
    global _users
    with _lock:
        _users -= 1
        if not _users:
            _installed.close()


@contextlib.contextmanager
def _hooks_act(acting: bool) -> Iterator[None]:
    before, _thread.hooked = _thread.hooked, acting
    try:
        yield
    finally:
        _thread.hooked = before


def _install(hooks: Hooks) -> None:
    def dispatch(env: Environment, func: Any, types: Any, args: Args, kwargs: Kwargs) -> Any:
        if _thread.hooked and env is torchax.default_env():
            return hooks.dispatch(func, args, kwargs or {})
        if _thread.is_lowering and env is torchax.default_env():  # a part of a decomposition
            return lower(func, args, kwargs or {})
        return _dispatch(env, func, types, args, kwargs)

    def read(tensor: JaxTensor) -> jax.Array:
        hooks.before_read(tensor)
        return stored(tensor)

    def rebind(tensor: JaxTensor, array: jax.Array) -> None:
        hooks.before_rebind(tensor)
        store(tensor, array)

    def swap(a: Any, b: Any, original: Any = torch.utils.swap_tensors) -> None:
        ours = _thread.hooked and is_torchax_tensor(a) and is_torchax_tensor(b)
        (hooks.swap if ours else original)(a, b)

    def next_key(env: Environment, generator: torch.Generator | None = None) -> jax.Array:
        return _next_key(env) if generator is None else key_from(generator)

    def jax_dtype(dtype: torch.dtype, original: Any = mappings.t2j_dtype) -> Any:
        """JAX would narrow int64 too, but with a warning for every `.long()`."""
        return jax.dtypes.canonicalize_dtype(int) if dtype is torch.int64 else original(dtype)

    replacements: list[Replacement] = [
        (ScopedPatch.TORCHAX_DISPATCH, mappings, "t2j_dtype", jax_dtype),
        (ScopedPatch.TORCHAX_DISPATCH, Environment, "dispatch", dispatch),
        (ScopedPatch.TORCHAX_DISPATCH, Environment, "_get_op_or_decomp", torchax_ops.lookup),
        (ScopedPatch.TORCHAX_DISPATCH, Environment, "get_and_rotate_prng_key", next_key),
        (ScopedPatch.TORCHAX_DISPATCH, RuntimeProperty, "get_and_rotate_prng_key", draw_key),
        (ScopedPatch.TORCHAX_TENSORS, Tensor, "_elem", property(read, rebind)),
        (ScopedPatch.SWAP_TENSORS, torch.utils, "swap_tensors", swap),
        *torch_patches.replacements(hooks.overrides, is_hooked),
        *xla_scatter.replacements(),
    ]
    if (table := transformers_experts.interface()) is not None:
        lookup = transformers_experts.lookup(hooks.experts, _is_ours)
        replacements.append((ScopedPatch.EXPERTS, table, "get_interface", lookup))
    for replacement in replacements:
        _installed.enter_context(patches.applied(*replacement))
    for owner, (name, ours) in product((Tensor, View), hooks.attributes.items()):
        switch = _WhileHooked(ours, getattr(owner, name))
        _installed.enter_context(patches.applied(ScopedPatch.TORCHAX_TENSORS, owner, name, switch))
    _installed.callback(hooks.finish)


def _is_ours(experts: Any) -> bool:
    return _thread.hooked and is_on_jax(experts.down_proj)


@dataclass(frozen=True)
class _WhileHooked:
    ours: Any
    original: Any

    def __get__(self, tensor: JaxTensor | None, owner: type | None = None) -> Any:
        return (self.ours if _thread.hooked else self.original).__get__(tensor, owner)

    def __set__(self, tensor: JaxTensor, value: object) -> None:
        (self.ours if _thread.hooked else self.original).__set__(tensor, value)


def lower(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """What torchax does with a call. It raises LeftToTorch if it has no lowering."""
    before = _thread.hooked, _thread.is_lowering  # no context manager: this runs for every op
    _thread.hooked, _thread.is_lowering = False, True
    try:
        env = torchax.default_env()
        args, kwargs, dtype = torchax_promotion.promoted(func, args, kwargs)
        if lowering := plain_lowering(env, func, args, kwargs):
            result = run(lowering, func, args, kwargs)
        else:
            result = _dispatch(env, func, (), args, dict(kwargs))
        return torchax_promotion.typed(result, dtype)
    finally:
        _thread.hooked, _thread.is_lowering = before


@contextlib.contextmanager
def aten_ops_dispatched() -> Iterator[None]:
    """torch suspends a mode while that handles an op; this resumes it."""
    with torchax.default_env()._dispatch_mode:
        yield
