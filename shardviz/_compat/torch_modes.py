"""torch's private ways to enter and suspend modes, and to make subclasses of Tensor."""

import contextlib
from collections.abc import Callable, Iterator
from functools import cache
from types import FunctionType
from typing import Any, TypeVar

import torch
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from shardviz._compat import patches
from shardviz._compat.patches import ScopedPatch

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


NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
_DATA = vars(torch._C.TensorBase)["data"]

Subclass = TypeVar("Subclass", bound=torch.Tensor)


def dataless(cls: type[Subclass], geometry: torch.Tensor, device: str) -> Subclass:
    """An instance with the sizes, strides, offset and dtype of `geometry`."""
    return torch.Tensor._make_wrapper_subclass(
        cls,
        geometry.shape,
        geometry.stride(),
        geometry.storage_offset(),
        dtype=geometry.dtype,
        device=torch.device(device),
    )


def is_refused_subclass(error: RuntimeError) -> bool:
    """Whether Tensor._make_subclass refused a dataless tensor, as later versions of torch do."""
    return str(error).startswith("Creating a new Tensor subclass")


def share_storage(view: torch.Tensor, source: torch.Tensor) -> None:
    torch._functionalize_unsafe_set(view, source)


def is_data_setter(function: Callable[..., Any]) -> bool:
    return getattr(function, "__self__", None) is _DATA and function.__name__ == "__set__"


def set_data(tensor: torch.Tensor, data: torch.Tensor) -> None:
    with torch._C._DisableTorchDispatch():
        _DATA.__set__(tensor, data)


@contextlib.contextmanager
def trunc_normal_as(kind: type, replacement: Callable[..., None]) -> Iterator[None]:
    """Replaces trunc_normal_ for one kind of tensor. Torch's loops until the data is in range."""
    original = torch.nn.init._no_grad_trunc_normal_

    def choose(
        tensor: torch.Tensor,
        mean: float,
        std: float,
        a: float,
        b: float,
        generator: torch.Generator | None = None,
    ) -> torch.Tensor:
        if not isinstance(tensor, kind):
            return original(tensor, mean, std, a, b, generator)
        replacement(tensor, mean, std, a, b, generator)
        return tensor

    with patches.applied(ScopedPatch.TRUNC_NORMAL, torch.nn.init, "_no_grad_trunc_normal_", choose):
        yield


def past_subclasses() -> contextlib.AbstractContextManager[object]:
    """Within it, no subclass's `__torch_function__` is called. Modes still are."""
    return torch._C.DisableTorchFunctionSubclass()


@cache
def not_overridden(function: Any) -> Callable[..., Any]:
    """A Python function of torch's that won't hand its arguments to their `__torch_function__`.

    Under `past_subclasses`, all that it calls wouldn't either, such as a backward pass's hooks.
    """
    names = dict.fromkeys(("has_torch_function", "has_torch_function_unary"), lambda _: False)
    own = FunctionType(function.__code__, function.__globals__ | names, None, function.__defaults__)
    own.__kwdefaults__ = function.__kwdefaults__
    return own


def keeps_graph() -> bool:
    """Whether the running backward pass was told to retain its graph."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


flatten, unflatten = _pytree.tree_flatten, _pytree.tree_unflatten
