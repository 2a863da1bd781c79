"""Calls a simple lowering of torchax's directly, which pays for the time that our fixes take."""

from collections.abc import Callable
from typing import Any

import jax
import torch
import torchax
from torchax.tensor import Environment, Tensor

from shardviz._torch.compat.aten_ops import CAST, Args, Kwargs, Op, is_aten
from shardviz._torch.compat.torchax_ops import stand_in

_SCALARS = (int, float, bool, str, type(None), torch.dtype)


def plain_lowering(env: Environment, func: Any, args: Args, kwargs: Kwargs) -> Any:
    """The JAX function for an aten op, if all that torchax would do is unwrap and call it.

    torchax walks the arguments five times to learn that, which takes longer than tracing the op.
    """
    if not (is_aten(func) and args and type(args[0]) is Tensor) or func is CAST:
        return None
    op = stand_in(env, func) or env._ops.get(func) or env._ops.get(func.overloadpacket)
    if (
        op is None
        or op.needs_env
        or not op.is_jax_function
        or func is torch.ops.aten.lift_fresh.default
    ):
        return None
    if env.param.autocast_dtype is not None or env.config.debug_accuracy_for_each_op:
        return None
    values = (v for arg in (*args, *kwargs.values()) for v in (arg if type(arg) is list else [arg]))
    is_flat = all(type(value) in _SCALARS for value in values if type(value) is not Tensor)
    return op.func if is_flat else None


def run(lowering: Callable[..., Any], op: Op, args: Args, kwargs: Kwargs) -> Any:
    def unwrapped(value: Any) -> Any:
        if type(value) is list:
            return list(map(unwrapped, value))
        return value.jax() if type(value) is Tensor else value

    env = torchax.default_env()
    with jax.named_scope(op.name()):
        result = lowering(*map(unwrapped, args), **{k: unwrapped(v) for k, v in kwargs.items()})
        return Tensor(result, env) if isinstance(result, jax.Array) else env.j2t_iso(result)
