"""torch's type promotion, in place of JAX's, which torchax uses.

In JAX a tensor of no dimensions widens others, so that a learnt float32 scale would make all later
bfloat16 activations float32. With 64-bit types on, int64 also becomes float64 wherever it meets a
Python float or a function such as sqrt.
"""

from functools import cache, lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torchax.ops.mappings import JAX_DTYPE_TO_TORCH, TORCH_DTYPE_TO_JAX
from torchax.tensor import Tensor
from torchax.view import View

from shardviz._compat.torch_modes import plain_torch
from shardviz._compat.torchax_tensors import wrap
from shardviz._torch.compat.aten_ops import (
    CAST,
    Args,
    Kwargs,
    Op,
    is_aten,
    is_elementwise,
    is_plain,
    name,
)

DType = np.dtype[Any]
_UNTAGGED = frozenset({"floor_divide", "rsub", "special_zeta"})
_MASKS = ("condition", "mask")
_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


class _Operand(NamedTuple):
    """All that promotion asks of a tensor."""

    dtype: torch.dtype
    has_dimensions: bool


class _Plan(NamedTuple):
    casts: dict[int | str, DType]
    """The dtype for each argument that is to be cast, by its position or keyword."""
    result: DType | None


def promoted(func: Any, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs, DType | None]:
    """An elementwise op's arguments in the dtype that torch computes in, and its result's dtype."""
    if func is torch.Tensor.to:  # torchax takes the `int` in `x.to(int)` for a device
        return [*map(_torch_dtype, args)], {k: _torch_dtype(v) for k, v in kwargs.items()}, None
    if not (is_aten(func) and _promotes(func)):
        return args, kwargs, None
    signature = tuple((key, _kind(value)) for key, value in (*enumerate(args), *kwargs.items()))
    casts, result = _plan(func, signature, torch.get_default_dtype())
    if casts:
        args = [_cast(value, casts.get(position)) for position, value in enumerate(args)]
        kwargs = {key: _cast(value, casts.get(key)) for key, value in kwargs.items()}
    return args, kwargs, result


def typed(result: Any, dtype: DType | None) -> Any:
    """An op's result in that dtype, and never of a weak type, which JAX would promote wrongly."""
    if type(result) is not Tensor:
        return result
    array = result.jax()
    dtype = array.dtype if dtype is None else jax.dtypes.canonicalize_dtype(dtype)
    if array.dtype == dtype and not getattr(array, "weak_type", False):
        return result
    return wrap(jax.lax.convert_element_type(array, dtype), result.requires_grad)


def _torch_dtype(value: Any) -> Any:
    return _NUMBERS.get(value, value) if isinstance(value, type) else value


@cache
def _promotes(op: Op) -> bool:
    if [str(each.type) for each in op._schema.returns] != ["Tensor"]:  # `equal` gives a bool
        return False
    return op is not CAST and is_plain(op) and (is_elementwise(op) or name(op) in _UNTAGGED)


def _kind(value: Any) -> Any:
    if isinstance(value, Tensor | View):
        array = value.jax()
        return _Operand(JAX_DTYPE_TO_TORCH[array.dtype], bool(array.ndim))
    if isinstance(value, torch.Tensor):
        with plain_torch():
            return _Operand(value.dtype, bool(value.ndim))
    return type(value) if type(value) in _NUMBERS else value


def _cast(value: Any, dtype: DType | None) -> Any:
    if dtype is None or not isinstance(value, Tensor | View):
        return value
    return wrap(value.jax().astype(jax.dtypes.canonicalize_dtype(dtype)))


@lru_cache(maxsize=4096)
def _plan(op: Op, signature: tuple[tuple[int | str, Any], ...], _default: torch.dtype) -> _Plan:
    """Asks the CPU's kernel, with one element for each tensor."""
    with plain_torch():
        examples = {key: _example(kind) for key, kind in signature}
        args = [value for key, value in examples.items() if isinstance(key, int)]
        kwargs = {key: value for key, value in examples.items() if isinstance(key, str)}
        try:
            result = common = op(*args, **kwargs).dtype
        except (RuntimeError, TypeError):  # JAX has kernels that the CPU lacks, as for float8
            return _Plan({}, None)
        if result is torch.bool and "condition" not in (a.name for a in op._schema.arguments):
            # A comparison, or a test such as isnan, works in its operands' dtype.
            common = torch.result_type(args[0], args[min(1, len(args) - 1)])
    masks = [position for position, a in enumerate(op._schema.arguments) if a.name in _MASKS]
    operands = {
        k: v for k, v in signature if isinstance(v, _Operand) and k not in (*masks, *_MASKS)
    }
    # Kernels take a single number unrounded, which a loss scale of 2**16 needs in float16.
    has_number = any(kind in (int, float) for _, kind in signature)
    is_scaled = result is torch.float16 and has_number and name(op) in ("mul", "div")
    casts = {}
    for key, operand in operands.items():
        is_other = operand.dtype is not common and operand.dtype.is_complex == common.is_complex
        is_single = not operand.has_dimensions and result in (torch.bfloat16, torch.float16)
        if is_scaled or (is_other and is_single):
            casts[key] = jnp.dtype("float32")
        elif is_other:
            casts[key] = TORCH_DTYPE_TO_JAX[common]
    return _Plan(casts, TORCH_DTYPE_TO_JAX.get(result))


def _example(kind: Any) -> Any:
    if isinstance(kind, _Operand):
        return torch.ones((1,) if kind.has_dimensions else (), dtype=kind.dtype, device="cpu")
    return kind(1) if kind in _NUMBERS else kind
