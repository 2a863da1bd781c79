"""The one way into torchax. `keep_sharding` and interop both take it, so they share every fix."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

import shardviz._torch.ops.corrections  # noqa: F401  # it registers the stand-ins
from shardviz._torch.compat import torchax_hooks, torchax_state
from shardviz._torch.compat.torch_patches import Overrides
from shardviz._torch.compat.torchax_state import Key
from shardviz._torch.ops import autocast, experts, lowerings, no_grad
from shardviz._torch.ops.inplace import aliases, methods, resharding
from shardviz._torch.runtime import remat, routing
from shardviz._torch.runtime.custom_gradients import apply_function


def _apply_function(function: Any, args: Any) -> Any:
    return apply_function(function, args, running_torch)


_HOOKS = torchax_hooks.Hooks(
    dispatch=routing.dispatch,
    attributes=methods.ATTRIBUTES,
    swap=methods.swap,
    before_read=aliases.refresh,
    before_rebind=aliases.unlink,
    finish=aliases.unlink_all,
    experts=experts.forward,
    overrides=Overrides(
        function=_apply_function,
        checkpoint=remat.torch_checkpoint,
        averaging_batch_norm=lowerings.averaging_batch_norm,
    ),
)


@contextlib.contextmanager
def _patched_torchax() -> Iterator[None]:
    with (
        torchax_hooks.hooked(_HOOKS),
        torchax_state.environment(),
        no_grad.restored(),
        autocast.passed_on(),
    ):
        yield


@contextlib.contextmanager
def keep_sharding() -> Iterator[None]:
    """Makes in-place torch ops give torch's values and keep the destination's layout and dtype.

    It covers in-place and `out=` ops, assignment to an index or to `.data`, and writes through
    aliases taken inside the block. It enters the torchax environment if that isn't active.

    Example:
        with sv.keep_sharding():
            model.load_state_dict(checkpoint)
    """
    with _patched_torchax(), resharding.keeping_all():
        yield


@contextlib.contextmanager
def running_torch(key: Key | None = None) -> Iterator[None]:
    """Runs torch code for interop, and leaves torch and torchax as they were found.

    Args:
        key: Passed by a transform. Its function starts with gradients on, as under `torch.func`.
    """
    with (
        torchax_state.random_keys(key),
        _patched_torchax(),
        torch.set_grad_enabled(key is not None or torch.is_grad_enabled()),
        no_grad.within_transform() if key is not None else contextlib.nullcontext(),
    ):
        yield
