"""Keeps torchax from taking the place of torch's GPU.

torchax names torch's spare backend "jax". That makes it torch's one accelerator for the rest of the
process, and autograd then finds no stream for a CUDA tensor: every `backward()` on a GPU fails an
internal assertion (https://github.com/pytorch/pytorch/issues/161129). So beside a GPU the backend
keeps torch's own name, and "jax" is understood only inside torchax's environment.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch

from shardviz._compat import patches
from shardviz._compat.patches import LastingPatch, ScopedPatch

_UNNAMED = "privateuseone"
DEVICE = torch.device(_UNNAMED, 0)
"""That of a tensor on JAX, whether or not the backend is named."""

_TAKE_A_DEVICE = (torch.Tensor.to, torch.device, torch._C._nn._parse_to)


def would_displace_a_gpu() -> bool:
    is_named = torch._C._get_privateuse1_backend_name() != _UNNAMED
    return not is_named and torch.accelerator.is_available()


@contextlib.contextmanager
def left_unnamed() -> Iterator[None]:
    """Within it, torchax can be imported without naming the backend."""
    patch, original = ScopedPatch.BACKEND_NAME, torch._register_device_module

    def register(_name: str, module: Any) -> None:
        original(_UNNAMED, module)

    with (
        patches.applied(patch, torch.utils, "rename_privateuse1_backend", lambda _: None),
        patches.applied(patch, torch, "_register_device_module", register),
    ):
        yield
    _patch_torchax()


def _patch_torchax() -> None:
    tensor, view = sys.modules["torchax.tensor"], sys.modules["torchax.view"]
    handle, is_same = tensor.XLAFunctionMode.__torch_function__, tensor.Environment._is_same_device

    def translate(mode: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _TAKE_A_DEVICE:
            args = tuple(map(_translated, args))
        if kwargs and "device" in kwargs:
            kwargs = kwargs | {"device": _translated(kwargs["device"])}
        return handle(mode, func, types, args, kwargs)

    def is_same_device(env: Any, source: torch.Tensor, device: Any) -> bool:
        # torch's C++ takes a tensor on JAX to be on meta.
        return (device == "meta" and source.device == DEVICE) or is_same(env, source, device)

    patch = LastingPatch.DEVICE_NAME
    patches.apply(patch, tensor.XLAFunctionMode, "__torch_function__", translate)
    patches.apply(patch, tensor.Environment, "_is_same_device", is_same_device)
    for owner in (tensor.Tensor, view.View):
        patches.apply(patch, owner, "device", property(lambda _: DEVICE))


def _translated(value: Any) -> Any:
    is_jax = isinstance(value, str) and value.partition(":")[0] == "jax"
    return value.replace("jax", _UNNAMED) if is_jax else value
