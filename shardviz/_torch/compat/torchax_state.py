"""torchax's environment and random state, entered and left without a trace."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator
from functools import cache, partial

import jax
import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torchax.tensor import RuntimeProperty

from shardviz._compat.jax_internals import current_trace, outside_all_contexts
from shardviz._compat.torch_modes import plain_torch
from shardviz._compat.torchax_tensors import default_env

Key = Callable[[], jax.Array]
"""Gives the key from which random ops derive theirs. It is called only if one of them runs."""

_rotate_key = RuntimeProperty.get_and_rotate_prng_key


@contextlib.contextmanager
def environment() -> Iterator[None]:
    """Like `with env`, which on leaving clears `env.enabled` even if it was set before."""
    env, _ = default_env(), _state()
    was_enabled, was_entered = env.enabled, _thread.is_entered
    # Entering twice would hide the modes that the user has put on top.
    has_functions = env._function_mode in torch.overrides._get_current_function_mode_stack()
    has_ops = env._dispatch_mode in _get_current_dispatch_mode_stack()
    try:
        with (
            contextlib.nullcontext() if has_ops else env._dispatch_mode,
            contextlib.nullcontext() if has_functions else env._function_mode,
        ):
            env.enabled = _thread.is_entered = True
            yield
    finally:
        _thread.is_entered = was_entered
        env.enabled = was_enabled


def is_entered() -> bool:
    """Whether this thread is inside `environment`."""
    return _thread.is_entered


def draw_key(state: RuntimeProperty) -> jax.Array:
    """torchax stores each split of its key, which could leave a tracer or a mesh's array there."""
    if isinstance(state.prng, jax.core.Tracer):
        return _rotate_key(state)
    with outside_all_contexts():
        return _rotate_key(state)


class _CountedKeys(RuntimeProperty):
    """Numbers its keys and stores none, so that they can be drawn under any inner transform."""

    def __init__(self, outer: RuntimeProperty, root: Key) -> None:
        self.mesh, self.autocast_dtype = outer.mesh, outer.autocast_dtype
        self._root, self._draws = root, itertools.count()

    @property
    def prng(self) -> jax.Array:
        return self.get_and_rotate_prng_key()

    def get_and_rotate_prng_key(self) -> jax.Array:
        return jax.random.fold_in(self._root(), next(self._draws))


class _Thread(threading.local):
    has_begun = is_entered = False
    left_at = b""
    """The state of torch's generator, if `latest_seeded_key` last drew from torchax's."""


_thread, _threads = _Thread(), itertools.count()


def _state() -> RuntimeProperty:
    outer = current_trace()
    with outside_all_contexts():  # the first use in a thread makes a key
        state = default_env().param
        if outer is current_trace() and isinstance(vars(state).get("prng"), jax.core.Tracer):
            # One of torchax's own transforms has left it there.
            state.prng = jax.random.fold_in(_key_of_torchs_seed(), next(_threads))
        if not _thread.has_begun:
            _thread.has_begun, number = True, next(_threads)
            if number and _is_as_seeded(state):  # torchax starts every thread from the same key
                state.prng = jax.random.fold_in(state.prng, number)
        return state


def _key_of_torchs_seed() -> jax.Array:
    return jax.random.key(torch.initial_seed() % 2**63)


def latest_seeded_key() -> jax.Array:
    """A key from torch's generator, or from torchax's if `env.manual_seed` was called since."""
    key, follows_torchax = vars(_state()).get("prng"), False
    with plain_torch():
        if key is not None and key.shape == (2,) and not isinstance(key, jax.core.Tracer):
            is_fresh = int(key[0]) == 0  # as PRNGKey makes it, and no split leaves it
            follows_torchax = is_fresh or torch.get_rng_state().numpy().tobytes() == _thread.left_at
        seed = int(torch.randint(2**31, ()))
        _thread.left_at = torch.get_rng_state().numpy().tobytes() if follows_torchax else b""
    return next_key() if follows_torchax else jax.random.key(seed)


def _is_as_seeded(state: RuntimeProperty) -> bool:
    key = vars(state).get("prng")
    is_new_style = key is not None and jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)
    return is_new_style and bool(key == _key_of_torchs_seed())


def next_key() -> jax.Array:
    state = _state()
    return state.get_and_rotate_prng_key() if isinstance(state, _CountedKeys) else draw_key(state)


def key_for(generator: torch.Generator | None) -> jax.Array:
    """torchax makes a generator's key from its seed, and so draws the same numbers every time."""
    return next_key() if generator is None else key_from(generator)


def key_from(generator: torch.Generator | None) -> jax.Array:
    """Drawn from this generator of torch's, or from the default one."""
    with plain_torch():
        high, low = torch.randint(2**31, (2,), generator=generator, device="cpu").tolist()
    return jax.random.fold_in(jax.random.key(high), low)


def key_is_traced() -> bool:
    return isinstance(_state().prng, jax.core.Tracer)


def autocast_dtype() -> torch.dtype | None:
    return _state().autocast_dtype


@contextlib.contextmanager
def random_keys(key: Key | None) -> Iterator[None]:
    """Random ops derive their keys from `key()`, or else from one draw of the present state."""
    outer, holder = _state(), default_env()._property
    if key is not None or not isinstance(outer, _CountedKeys):
        holder.content = _CountedKeys(outer, key or cache(partial(draw_key, outer)))
    try:
        yield
    finally:
        holder.content = outer
