"""While a model is traced, holds its activations to the batch's split and recomputes its blocks."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from types import MethodType
from typing import Any

import jax
import torch
from jax.sharding import NamedSharding, PartitionSpec

from shardviz._compat import torch_internals
from shardviz._compat.torchax_tensors import is_on_jax, wrap
from shardviz._compat.transformers_trees import is_cache
from shardviz._model.blocks import blocks_of
from shardviz._prepare.surroundings import is_users
from shardviz._records.errors import warn
from shardviz._runtime import activation_axes, remat
from shardviz._runtime.activation_axes import ActivationAxes
from shardviz._runtime.modules.batch_split import BatchSplit


@contextlib.contextmanager
def arranged(
    model: torch.nn.Module, axes: ActivationAxes, examples: int, policy: str
) -> Iterator[None]:
    axes = axes._replace(batch=axes.dividing(axes.batch, examples) or ())
    with contextlib.ExitStack() as undo:
        undo.enter_context(activation_axes.assumed(axes))
        for name, module in list(model.named_modules())[1:]:
            if torch_internals.has_backward_hooks(module):
                raise RuntimeError(
                    f"{name} has a backward hook, which can't run inside a compiled program. Use "
                    "register_hook on a parameter or on an activation instead."
                )
            undo.enter_context(_noticing_observers(name, module))
            if axes.batch:
                undo.enter_context(module.register_forward_hook(BatchSplit(axes.mesh, axes.batch)))
        for block in blocks_of(model) if policy != "none" else ():
            own = vars(block).get("forward")
            undo.callback(_put_back, block, own)
            vars(block)["forward"] = partial(_recomputed, block.forward, axes, policy)
        yield


@contextlib.contextmanager
def _noticing_observers(name: str, module: torch.nn.Module) -> Iterator[None]:
    """A user's hook that returns nothing is there to count or keep something, and can't."""

    def run(hook: Callable[..., Any], *args: Any) -> Any:
        if (result := hook(*args)) is None:
            warn(
                f"A forward hook of {name} runs only while the model is compiled, on tensors that "
                "have no values yet. To see an activation, return it from the model's forward."
            )
        return result

    hooks = [
        (table, key, hook)
        for table in torch_internals.forward_hook_tables(module)
        for key, hook in table.items()
        if is_users(hook)
    ]
    try:
        for table, key, hook in hooks:
            table[key] = partial(run, hook)
        yield
    finally:
        for table, key, hook in hooks:
            table.update({key: hook} if key in table else {})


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
