"""Hooks into torchax, which has no public way to change how it writes or aliases.

The hooks exist only while some thread is inside `hooked`, and act only in such threads. torchax's
own lowerings bypass them, because they rely on unchecked in-place ops: its attention adds a mask to
a smaller tensor.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import torch
import torchax
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torchax.tensor import Environment, Tensor
from torchax.view import View

from shardviz._compat.torch_internals import is_torchax_tensor, plain_torch

_dispatch = Environment.dispatch
_lock = threading.Lock()
_installed = contextlib.ExitStack()
_users = 0


class _Thread(threading.local):
    hooked = False


_thread = _Thread()


@dataclass(frozen=True)
class Hooks:
    dispatch: Callable[[Any, Any, Any], Any]
    """Gets every torch function, and then every aten op that it leads to."""
    attributes: Mapping[str, Any]
    """Methods and properties to stand in for those of torchax's tensors."""
    swap: Callable[[Any, Any], None]
    before_read: Callable[[Any], None]
    before_rebind: Callable[[Any], None]
    finish: Callable[[], None]


@contextlib.contextmanager
def hooked(hooks: Hooks) -> Iterator[None]:
    global _users
    with contextlib.ExitStack() as stack:
        with _lock:
            stack.callback(_release)
            _users += 1
            if _users == 1:
                _install(hooks)
        stack.enter_context(environment())
        stack.enter_context(_hooks_act(True))
        yield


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
    def dispatch(env: Any, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if _thread.hooked and env is torchax.default_env():
            return hooks.dispatch(func, args, kwargs or {})
        return _dispatch(env, func, types, args, kwargs)

    def read(tensor: Any) -> Any:
        hooks.before_read(tensor)
        return stored(tensor)

    def rebind(tensor: Any, array: Any) -> None:
        hooks.before_rebind(tensor)
        store(tensor, array)

    def swap(a: Any, b: Any, original: Any = torch.utils.swap_tensors) -> None:
        ours = _thread.hooked and is_torchax_tensor(a) and is_torchax_tensor(b)
        (hooks.swap if ours else original)(a, b)

    def has_accelerator(original: Any = torch.accelerator.is_available) -> bool:
        # PEFT reads files onto torch's accelerator. torchax poses as one, which no reader knows.
        posing = _thread.hooked and str(torch.accelerator.current_accelerator()) == "jax"
        return not posing and original()

    _replace(torch.accelerator, "is_available", has_accelerator)
    _replace(Environment, "dispatch", dispatch)
    _replace(Tensor, "_elem", property(read, rebind))
    _replace(torch.utils, "swap_tensors", swap)
    for owner in (Tensor, View):
        for name, ours in hooks.attributes.items():
            _replace(owner, name, _WhileHooked(ours, getattr(owner, name)))
    _installed.callback(hooks.finish)


def _replace(owner: Any, name: str, value: Any) -> None:
    if name in vars(owner):
        _installed.callback(setattr, owner, name, vars(owner)[name])
    else:
        _installed.callback(delattr, owner, name)
    setattr(owner, name, value)


@dataclass(frozen=True)
class _WhileHooked:
    ours: Any
    theirs: Any

    def __get__(self, tensor: Any, owner: Any = None) -> Any:
        return (self.ours if _thread.hooked else self.theirs).__get__(tensor, owner)

    def __set__(self, tensor: Any, value: Any) -> None:
        (self.ours if _thread.hooked else self.theirs).__set__(tensor, value)


@contextlib.contextmanager
def environment() -> Iterator[None]:
    """Enters the torchax environment unless it is active, and leaves `enabled` as it was."""
    env = torchax.default_env()
    enabled = env.enabled
    active = env._dispatch_mode in _get_current_dispatch_mode_stack()
    try:
        with contextlib.nullcontext() if active else env:
            yield
    finally:
        env.enabled = enabled


def lower(func: Any, args: Any, kwargs: Any) -> Any:
    """What torchax alone does with a call. OperatorNotFound hands a function back to torch."""
    with _hooks_act(False):
        return _dispatch(torchax.default_env(), func, (), args, dict(kwargs))


@contextlib.contextmanager
def aten_ops_dispatched() -> Iterator[None]:
    """torch suspends a mode while that handles an op; this resumes it."""
    with torchax.default_env()._dispatch_mode:
        yield


def traced_key() -> Any:
    """A fresh key if a jitted function was given one to draw from, else None."""
    env = torchax.default_env()
    return env.get_and_rotate_prng_key() if isinstance(env.prng_key, jax.core.Tracer) else None


def stored(tensor: Any) -> Any:
    return vars(tensor)["_elem"]


def store(tensor: Any, array: Any) -> None:
    vars(tensor)["_elem"] = array


def added_attributes(tensor: Any) -> dict[str, Any]:
    """What others have set on a tensor, such as torch's mark of a parameter."""
    own = ("_elem", "_env", "parent", "view_info")
    return {name: value for name, value in vars(tensor).items() if name not in own}


def wrap(array: Any) -> Any:
    return Tensor(array, torchax.default_env())


def wrap_view(base: Any, array: Any, geometry: torch.Tensor) -> Any:
    """A torchax tensor with true strides, from which torch knows when `reshape` has to copy."""
    with plain_torch(), torch.inference_mode(base.is_inference()):
        tensor = torch.Tensor._make_wrapper_subclass(
            Tensor,
            geometry.shape,
            geometry.stride(),
            geometry.storage_offset(),
            dtype=geometry.dtype,
            device=torch.device("meta"),
        )
    Tensor.__init__(tensor, array, torchax.default_env())
    return tensor


def restate(tensor: Any, array: Any, geometry: torch.Tensor) -> None:
    """Stores an array of another shape or dtype, which torchax alone hides from `size()`."""
    restated = wrap_view(tensor, array, geometry)
    with plain_torch(), torch._C._DisableTorchDispatch():
        torch.Tensor.data.__set__(tensor, restated)  # type: ignore[attr-defined]
    store(tensor, array)


def sliced_from(view: Any) -> tuple[Any, Any]:
    """The tensor and the index that made a torchax View."""
    return view.parent, view.view_info.slices


def viewed_from(tensor: Any) -> tuple[Any, Callable[[torch.Tensor], torch.Tensor]]:
    """The base that autograd recorded for a view, or None, and a function to view it again."""
    with plain_torch():
        return tensor._base, tensor._view_func_unsafe
