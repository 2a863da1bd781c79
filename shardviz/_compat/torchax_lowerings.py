"""Better lowerings than torchax's for a few ops, in force only while interop runs torch code."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from shardviz._compat.torch_internals import is_torchax_tensor, is_torchax_view


def _matmul(input: Any, other: Any) -> Any:
    # Left to itself torch merges batch and heads in a view, which no layout can describe when
    # both are split: the compiler then gathers them.
    return torch.ops.aten.matmul.default(input, other)


_LOWERINGS: dict[Any, Callable[..., Any]] = {
    torch.matmul: _matmul,
    torch.Tensor.matmul: _matmul,
    torch.Tensor.__matmul__: _matmul,
}


class _Lowerings(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _LOWERINGS and "out" not in kwargs:
            operands = (*args, *kwargs.values())
            if any(is_torchax_tensor(x) or is_torchax_view(x) for x in operands):
                func = _LOWERINGS[func]
        return func(*args, **kwargs)


def lowerings() -> contextlib.AbstractContextManager[Any]:
    modes = torch.overrides._get_current_function_mode_stack()
    return contextlib.nullcontext() if modes and type(modes[-1]) is _Lowerings else _Lowerings()
