"""A layer of fixed size for transformers' caches, and where `generate` makes a cache."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
from transformers import cache_utils

from shardviz._compat.torchax_tensors import wrap

_GROWING = ("DynamicLayer", "DynamicSlidingWindowLayer")
_OF_ONE_SIZE = ("LinearAttentionLayer", "DummyLayer")


class FixedLayer(cache_utils.CacheLayerMixin):
    """Has `room` positions, of which `length` are filled. A sliding window is left to the mask.

    `length` is a number between calls and a tensor within one, so that no program depends on it.
    """

    is_sliding, is_croppable = False, True
    hold: Callable[[jax.Array], jax.Array] = staticmethod(lambda array: array)

    def __init__(self, room: int) -> None:
        super().__init__()
        self.room = room
        self.length: Any = 0

    @property
    def is_compileable(self) -> bool:
        """Within a call, this makes models build their masks. Outside, `generate` would."""
        return torch.is_tensor(self.length)

    def lazy_initialization(self, keys: Any, values: Any) -> None:
        shapes = ((*x.shape[:2], self.room, x.shape[3]) for x in (keys, values))
        self.keys, self.values = (wrap(jnp.zeros(shape, keys.jax().dtype)) for shape in shapes)
        self.is_initialized = True

    def update(self, keys: Any, values: Any, *_: object, **__: object) -> tuple[Any, Any]:
        if not self.is_initialized:
            self.lazy_initialization(keys, values)

        def written(old: Any, new: Any) -> Any:
            new = new.jax().astype(old.jax().dtype)
            array = jax.lax.dynamic_update_slice_in_dim(old.jax(), new, self.length.jax(), 2)
            return wrap(self.hold(array))

        self.keys, self.values = written(self.keys, keys), written(self.values, values)
        return self.keys, self.values

    def get_mask_sizes(self, _: object) -> tuple[int, int]:
        return self.room, 0

    def get_seq_length(self) -> Any:
        return self.length

    def get_max_length(self) -> int:
        return -1  # it is given more room when it needs that

    get_max_cache_shape = get_max_length

    def reset(self) -> None:
        self.length = 0

    def crop(self, count: int) -> None:
        self.length = min(count, self.length) if count > 0 else self.length + count


def allows_fixed_cache(model: Any) -> bool:
    """Another may take its queries to be the last of the cache, as GPT-Neo does."""
    return getattr(model, "_can_compile_fullgraph", False)


def can_be_fixed(cache: Any) -> bool:
    """Whether it is empty, and nothing in it grows but plain keys and values."""
    is_plain = type(cache) is cache_utils.DynamicCache and not getattr(cache, "offloading", False)
    is_known = is_plain and all(grows(layer) or keeps_its_size(layer) for layer in cache.layers)
    return is_known and any(map(grows, cache.layers)) and not cache.get_seq_length()


def grows(layer: object) -> bool:
    return type(layer).__name__ in _GROWING


def keeps_its_size(layer: object) -> bool:
    """As a recurrent layer's state does."""
    return type(layer).__name__ in _OF_ONE_SIZE


def keywords_and_length(make: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, int]:
    """From the call that makes a cache, the model's keywords and the most positions it needs."""
    given = inspect.signature(make).bind(*args, **kwargs).arguments
    return given["model_kwargs"], given["max_cache_length"]
