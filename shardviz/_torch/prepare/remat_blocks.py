"""While a model is traced, keeps its activations sharded by batch, and recomputes its blocks."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from types import MethodType
from typing import Any

import jax
import torch
from jax.sharding import NamedSharding, PartitionSpec

from shardviz._compat.torchax_tensors import is_on_jax, wrap
from shardviz._torch.compat.transformers_trees import is_cache
from shardviz._torch.ops import activation_axes
from shardviz._torch.ops.activation_axes import ActivationAxes
from shardviz._torch.runtime import remat
from shardviz._torch.runtime.modules.batch_split import BatchSplit


@contextlib.contextmanager
def arranged(
    module: torch.nn.Module,
    forward: Callable[..., Any],
    axes: ActivationAxes,
    blocks: list[torch.nn.Module],
    policy: str,
    is_part: bool,
) -> Iterator[Callable[..., Any]]:
    """Gives the function to trace for `forward`. A part is a submodule that is compiled alone."""
    inner, split = list(module.modules())[1:], BatchSplit(axes.mesh, axes.batch)
    with contextlib.ExitStack() as undo:
        undo.enter_context(activation_axes.assumed(axes))
        for each in inner if axes.batch else ():
            undo.enter_context(each.register_forward_hook(split))
        for block in set(blocks).intersection(inner):
            undo.callback(_put_back, block, vars(block).get("forward"))
            vars(block)["forward"] = partial(_recomputed, block.forward, axes, policy)
        if any(module in block.modules() for block in blocks):
            forward = partial(_recomputed, forward, axes, policy)
        yield partial(_split_after, forward, split) if is_part and axes.batch else forward


def _split_after(
    forward: Callable[..., Any], split: BatchSplit, /, *args: Any, **kwargs: Any
) -> Any:
    output = forward(*args, **kwargs)
    # An argument that is passed through has to stay the same object.
    return output if any(output is each for each in args) else split.constrained(output)


def _put_back(block: torch.nn.Module, own: object) -> None:
    vars(block).pop("forward", None)
    vars(block).update({"forward": own} if own else {})


def _recomputed(
    forward: Callable[..., Any], axes: ActivationAxes, policy: str, /, *args: Any, **kwargs: Any
) -> Any:
    if any(map(is_cache, (*args, *kwargs.values()))):  # which it would fill a second time
        return forward(*args, **kwargs)
    first = args[0].jax() if args and is_on_jax(args[0]) else None
    if (
        first is None
        or first.ndim != 3
        or not (over := axes.dividing(axes.tensor, first.shape[-1]))
    ):
        return remat.checkpoint(forward, args, kwargs, remat.POLICIES[policy])

    def held(array: jax.Array, features: Any) -> torch.Tensor:
        spec = PartitionSpec(axes.dividing(axes.batch, len(array)), None, features)
        return wrap(jax.lax.with_sharding_constraint(array, NamedSharding(axes.mesh, spec)))

    def block(_: torch.nn.Module, x: Any, /, *args: Any, **kwargs: Any) -> Any:
        return forward(held(x.jax(), None), *args, **kwargs)

    # The input is all that is kept, so each device of the tensor axis keeps a part of it.
    bound = MethodType(block, getattr(forward, "__self__", torch.nn.Identity()))
    return remat.checkpoint(bound, (held(first, over), *args[1:]), kwargs, remat.POLICIES[policy])
