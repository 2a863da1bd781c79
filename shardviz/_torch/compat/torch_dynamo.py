"""Keeps `torch.compile` out of code that works on JAX's arrays, which it can't trace."""

from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar

import torch

Marked = TypeVar("Marked", bound=Callable[..., Any])
_frames: Any = torch._C._dynamo.eval_frame


def skipped(function: Marked) -> Marked:
    """Does what `torch.compiler.disable` does, without its wrapper or its slow import."""
    skip = _frames._FrameAction.SKIP
    _frames.set_code_exec_strategy(function.__code__, _frames._FrameExecStrategy(skip, skip))
    vars(function).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=None)
    return function


def skip_methods(cls: type) -> None:
    """Those of its own, and those that it has from classes that aren't torch's."""
    for owner in cls.__mro__[: cls.__mro__.index(torch.Tensor)]:
        for member in vars(owner).values():
            parts = (getattr(member, name, None) for name in ("__func__", "fget", "fset"))
            for function in (member, *parts):
                if isinstance(function, FunctionType):
                    skipped(function)
