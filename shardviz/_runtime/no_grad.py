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

from shardviz._compat import jax_internals


class _Thread(threading.local):
    entered_under: object = None


_thread = _Thread()


def switch(enabled: bool) -> None:
    """To be called before torch turns its gradients on or off."""
    if enabled:
        _thread.entered_under = None
    elif torch.is_grad_enabled():
        _thread.entered_under = jax_internals.current_trace()


def is_active() -> bool:
    # Not is_grad_enabled() alone, which is also false in an autograd.Function's forward.
    return _thread.entered_under is jax_internals.current_trace() and not torch.is_grad_enabled()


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
