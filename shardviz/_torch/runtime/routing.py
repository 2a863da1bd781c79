"""Sends each torch call to the fix that it needs, or else to torchax."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch

from shardviz._compat.torch_modes import SET_GRAD_ENABLED, plain_torch
from shardviz._compat.torchax_tensors import is_on_jax, store, wrap
from shardviz._models.compat import transformers_facts
from shardviz._sharding.torch_conversion import array_of
from shardviz._torch.compat import aten_ops, jax_precision, torch_autocast, torchax_hooks
from shardviz._torch.compat.aten_ops import Args, Kwargs
from shardviz._torch.compat.torchax_hooks import LeftToTorch
from shardviz._torch.ops import attention, autocast, lowerings, no_grad, recurrent
from shardviz._torch.ops.inplace import aliases, writes
from shardviz._torch.ops.inplace import aten as inplace_ops
from shardviz._torch.ops.inplace.resharding import is_traced
from shardviz._torch.runtime import custom_gradients, host_tensors

# torchax would look for a lowering of each, which takes longer than many an op.
_ONLY_METADATA = frozenset({torch.Tensor.size, torch.Tensor.numel, torch.Tensor.is_floating_point})
_DETACH_IN_PLACE = (torch.detach_, torch.Tensor.detach_)
_CASTS = (aten_ops.CAST, torch.Tensor.to)
LOWERINGS: dict[Callable[..., Any], Callable[..., Any]] = {
    **lowerings.LOWERINGS,
    torch.nn.functional.scaled_dot_product_attention: attention.scaled_dot_product_attention,
    **recurrent.LOWERINGS,
    **recurrent.PACKING,
}


def dispatch(func: Any, args: Args, kwargs: Kwargs) -> Any:
    if not jax_precision.is_x64() and any(map(_is_wide, args)):  # a prepared model's tensor
        with jax_precision.x64():
            return dispatch(func, args, kwargs)
    if (known := host_tensors.layer_drop(func, args, kwargs)) is not None:
        return known
    moved = host_tensors.admitted(func, args, kwargs)
    if func in recurrent.PACKING:  # the lengths must stay on the host, where they aren't traced
        moved = args, kwargs
    if narrow := autocast.dtype_for_op():
        return _under_autocast(func, *moved, narrow)
    try:
        return _dispatch(func, *moved)
    except LeftToTorch:  # which torchax would give the arguments as they came
        if aten_ops.is_aten(func) or moved[0] is args:
            raise
    return func(*moved[0], **moved[1])


def _is_wide(value: object) -> bool:
    if type(value) in (list, tuple):
        return any(map(_is_wide, value))  # type: ignore[call-overload]
    return getattr(type(value), "keeps_aliases", False) and jax_precision.is_wide(value.jax())  # type: ignore[attr-defined]


def _under_autocast(func: Any, args: Args, kwargs: Kwargs, narrow: torch.dtype) -> Any:
    if kwargs.get("out") is not None:  # torch casts nothing then
        with autocast.disabled():
            return dispatch(func, args, kwargs)
    try:
        if func in recurrent.LOWERINGS:  # they cast for each matmul themselves
            return _dispatch(func, args, kwargs)
        if func in LOWERINGS or aten_ops.is_aten(func) or torch_autocast.is_lowered_whole(func):
            return _dispatch(func, *autocast.cast(func, args, kwargs, narrow))
        return _dispatch(func, args, kwargs)
    except LeftToTorch:
        if aten_ops.is_aten(func):
            raise
    return autocast.run_in_torch(func, args, kwargs, narrow)


def _dispatch(func: Any, args: Args, kwargs: Kwargs) -> Any:
    if func in _CASTS and is_on_jax(args[0]):
        _require_no_trainer(args, kwargs)
    if func is torch.ops.aten.embedding.default and is_on_jax(args[0]):
        with jax.named_scope(func.name()):
            result = lowerings.embedding(*args, **kwargs)
    elif aten_ops.is_aten(func):
        result = inplace_ops.run(func, args, kwargs)
    else:
        result = _function(func, args, kwargs)
    if no_grad.is_active():
        for tensor in aten_ops.tensors_in(result, but=aten_ops.tensors_in((args, kwargs))):
            aliases.stop_gradient(tensor)
    return result


def _require_no_trainer(args: Args, kwargs: Kwargs) -> None:
    places = (value for value in (*args, *kwargs.values()) if isinstance(value, str | torch.device))
    leaves = isinstance(args[0], torch.nn.Parameter) and "cpu" in map(str, places)
    if leaves and transformers_facts.is_called_by_trainer():
        raise RuntimeError(
            "Trainer would move this sharded model to the CPU, and train it there. Give it "
            "mesh.prepare(model) instead, outside any `with` block of shardviz or torchax."
        )


def _function(func: Any, args: Args, kwargs: Kwargs) -> Any:
    if func is SET_GRAD_ENABLED:
        no_grad.switch(args[0])
        raise LeftToTorch
    if func in _ONLY_METADATA:
        raise LeftToTorch
    if func in (torch.detach, torch.Tensor.detach) and is_on_jax(args[0]):
        return args[0].detach()  # which stops JAX's gradient too
    if func in _DETACH_IN_PLACE and is_on_jax(args[0]) and is_traced(args[0].jax()):
        store(args[0], jax.lax.stop_gradient(args[0].jax()))
        return args[0]
    if func is torch.Tensor.__getitem__ and is_on_jax(args[0]):
        return writes.get(*args)
    if func is torch.Tensor.__getitem__ and any(map(is_on_jax, aten_ops.tensors_in(args[1]))):
        return writes.get(wrap(jnp.asarray(array_of(args[0]))), args[1])
    if func is torch.Tensor.register_hook and is_on_jax(args[0]) and is_traced(args[0].jax()):
        return custom_gradients.register_hook(*args, **kwargs)
    if "out" in kwargs:
        if any(map(is_on_jax, aten_ops.tensors_in(kwargs["out"]))):
            return inplace_ops.run_function_with_out(func, args, kwargs)
    elif func in LOWERINGS and any(map(is_on_jax, (*args, *kwargs.values()))):
        return LOWERINGS[func](*args, **kwargs)
    if func is torch.asarray and args and isinstance(args[0], torch.UntypedStorage):
        with plain_torch():  # how safetensors reads; under any dispatch mode it fails
            return func(*args, **kwargs)
    if func is torch.tensor_split or (func is torch.einsum and len(aten_ops.tensors_in(args)) == 1):
        raise LeftToTorch  # torchax would copy what torch gives as a view
    if func is torch.Tensor.resize_ or aten_ops.is_unresolved_write_or_view(func):
        raise LeftToTorch
    result = torchax_hooks.lower(func, args, kwargs)
    if func is torch.Tensor.to and kwargs.get("copy") and result is args[0]:
        return result.clone()
    return result
