"""torchax's environment and random state, entered and left without a trace."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import jax
import torch
import torchax
from torchax.tensor import RuntimeProperty


@contextlib.contextmanager
def environment() -> Iterator[None]:
    """Like `with env`, which on leaving clears `env.enabled` even if it was set before."""
    env = torchax.default_env()
    was_enabled = env.enabled
    # Entering twice would hide the modes that the user has put on top, such as keep_sharding.
    is_active = env._function_mode in torch.overrides._get_current_function_mode_stack()
    try:
        with contextlib.nullcontext() if is_active else env:
            env.enabled = True
            yield
    finally:
        env.enabled = was_enabled


class _CountedKeys(RuntimeProperty):
    """Numbers its keys. torchax stores each split, which under a transform leaks a tracer."""

    def __init__(self, outer: Any, root: Callable[[], jax.Array]) -> None:
        self.mesh, self.autocast_dtype = outer.mesh, outer.autocast_dtype
        self._root, self._draws = root, itertools.count()

    @property
    def prng(self) -> jax.Array:
        return self.get_and_rotate_prng_key()

    def get_and_rotate_prng_key(self) -> jax.Array:
        return jax.random.fold_in(self._root(), next(self._draws))


def _draw(state: Any) -> jax.Array:
    if isinstance(state, _CountedKeys) or isinstance(state.prng, jax.core.Tracer):
        return state.get_and_rotate_prng_key()
    with jax.core.eval_context():
        return state.get_and_rotate_prng_key()


def _state() -> Any:
    with jax.core.eval_context():  # the first use in a thread makes a key
        return torchax.default_env().param


def next_key() -> jax.Array:
    return _draw(_state())


def autocast_dtype() -> torch.dtype | None:
    return _state().autocast_dtype


@contextlib.contextmanager
def random_keys(key: Callable[[], jax.Array] | None) -> Iterator[None]:
    """Random ops derive their keys from `key()`, or else from one draw of the present state."""
    outer, holder = _state(), torchax.default_env()._property
    if key is not None or not isinstance(outer, _CountedKeys):
        holder.content = _CountedKeys(outer, key or cache(partial(_draw, outer)))
    try:
        yield
    finally:
        holder.content = outer
