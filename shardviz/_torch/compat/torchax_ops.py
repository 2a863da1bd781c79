"""The table of stand-ins, each a JAX function with its op's arguments."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import torch
from torchax.ops import jaten, jtorch, mappings, ops_registry  # noqa: F401  # they fill the registry
from torchax.tensor import Environment, OperatorNotFound

from shardviz._torch.compat.aten_ops import is_aten, is_unresolved

Function = TypeVar("Function", bound=Callable[..., Any])
aten = torch.ops.aten
STAND_INS: dict[Any, Any] = {}
_original_lookup = Environment._get_op_or_decomp


def stands_for(*ops: Any) -> Callable[[Function], Function]:
    """Registers a stand-in for these ops: aten ops with their overloads, or torch's functions."""

    def register(function: Function) -> Function:
        for op in ops:
            STAND_INS[op] = ops_registry.Operator(op, function, True, False, False, False)
        return function

    return register


def stand_in(env: Environment, func: Any) -> Any:
    """Ours, if there is one, and the user has given torchax none."""
    if (ours := STAND_INS.get(func)) is None:
        return None
    own = env._ops.get(func) or env._ops.get(getattr(func, "overloadpacket", None))
    return None if own is not None and own.is_user_defined else ours


def lookup(env: Environment, func: Any) -> Any:
    """What torchax is to run for a call."""
    op = stand_in(env, func) or _original_lookup(env, func)
    if is_unresolved(func) and not op.is_user_defined:  # stand-ins and checks go by the overload
        raise OperatorNotFound
    return op


def original(op: Any) -> Callable[..., Any]:
    """torchax's own JAX function."""
    table = ops_registry.all_aten_ops if is_aten(op) else ops_registry.all_torch_functions
    return (table.get(op) or table[op.overloadpacket]).func


def left_to_torch(*_: object, **__: object) -> Any:
    """For a function, this has torch take it apart into aten ops."""
    raise OperatorNotFound


def dtype_for(dtype: torch.dtype | None, default: Any) -> Any:
    return jax.dtypes.canonicalize_dtype(default if dtype is None else mappings.t2j_dtype(dtype))


def default_float() -> Any:
    return dtype_for(torch.get_default_dtype(), None)


def is_whole(*values: Any) -> bool:
    """Whether all are integers or flags."""
    return not jnp.issubdtype(jnp.result_type(*values), jnp.inexact)


def floating(x: Any) -> jax.Array:
    return jnp.asarray(x, default_float() if is_whole(x) else None)


def in_float32(function: Callable[..., Any]) -> Callable[..., Any]:
    """As torch's kernels do, it rounds a narrow first argument's results only at the end."""

    @functools.wraps(function)
    def widened(x: Any, *args: Any, **kwargs: Any) -> Any:
        x = floating(x)
        result = function(x.astype(jnp.promote_types(x.dtype, jnp.float32)), *args, **kwargs)
        return jax.tree.map(lambda y: y.astype(x.dtype), result) if x.itemsize < 4 else result

    return widened


@jax.custom_jvp
def with_slope_of(value: jax.Array, other: jax.Array) -> jax.Array:
    """`value`, differentiated as if it were `other`, which has its shape and dtype."""
    return value


with_slope_of.defjvp(lambda values, slopes: (with_slope_of(*values), slopes[1]))


def axes_of(x: jax.Array, dim: Any) -> tuple[int, ...] | None:
    """To torch, an empty list means all, and a single number has a dimension 0."""
    if not x.ndim:
        return None
    return (dim,) if isinstance(dim, int) else tuple(dim or ()) or None
