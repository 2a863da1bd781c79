"""Entering and suspending torch's modes, which are private."""

import contextlib
from collections.abc import Iterator

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

SET_GRAD_ENABLED = torch._C._set_grad_enabled
"""What a function mode sees when `no_grad` or `enable_grad` is entered or left."""


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import the compiler, which takes seconds


@contextlib.contextmanager
def plain_torch() -> Iterator[None]:
    """Switches off torchax, and any other mode, for work on CPU tensors."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    """Like `plain_torch`, but a mode that is entered inside the block works."""
    depth = torch._C._len_torch_function_stack()
    suspended = [torch._C._pop_torch_function_stack() for _ in range(depth)]
    try:
        with _disable_current_modes():
            yield
    finally:
        for mode in reversed(suspended):
            torch._C._push_on_torch_function_stack(mode)


def is_in_custom_forward() -> bool:
    """Whether an autograd.Function's `forward` is running, which has gradients off too."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
