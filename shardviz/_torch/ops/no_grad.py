"""Makes `torch.no_grad()` stop JAX's gradients, which torchax lets through.

It acts only within the transform in which it was entered: a `no_grad` around `jax.grad` means that
torch needn't record anything, not that the gradient is zero.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import jax
import torch

from shardviz._compat import jax_internals, torch_modes


class _Thread(threading.local):
    entered_under: object = None
    transform: object = None
    """The innermost one that began with gradients on."""


_thread = _Thread()


def switch(enabled: bool) -> None:
    """Notes that torch is about to turn its gradients on or off."""
    if enabled:
        _thread.entered_under = None
    elif torch.is_grad_enabled():
        _thread.entered_under = jax_internals.current_trace()


def is_active() -> bool:
    if torch.is_grad_enabled():
        return False
    trace = jax_internals.current_trace()
    # No mode sees inference_mode being entered, or a no_grad inside one of torch's own functions.
    unseen = _thread.transform is trace and not torch_modes.is_in_custom_forward()
    return unseen or _thread.entered_under is trace


def stopped(value: Any) -> Any:
    """The value without its gradient, if `no_grad` is active and it is a traced array."""
    is_stopped = isinstance(value, jax.core.Tracer) and is_active()
    return jax.lax.stop_gradient(value) if is_stopped else value


@contextlib.contextmanager
def restored() -> Iterator[None]:
    before = _thread.entered_under
    try:
        yield
    finally:
        _thread.entered_under = before


@contextlib.contextmanager
def as_for_the_caller(is_enabled: bool) -> Iterator[None]:
    """Shows a compiled model that its caller has gradients off. None is taken, so none is stopped.

    Models do ask: transformers' checkpointed layers keep their cache only then.
    """
    before = _thread.entered_under, _thread.transform
    try:
        with torch.set_grad_enabled(is_enabled):
            if not is_enabled:
                _thread.entered_under = _thread.transform = None
            yield
    finally:
        _thread.entered_under, _thread.transform = before


@contextlib.contextmanager
def within_transform() -> Iterator[None]:
    """Marks the function of a transform, which must enter it with gradients on."""
    before, _thread.transform = _thread.transform, jax_internals.current_trace()
    try:
        yield
    finally:
        _thread.transform = before
