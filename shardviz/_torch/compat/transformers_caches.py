"""Layers of fixed size for transformers' caches."""

import copy
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import torch
from transformers import cache_utils

from shardviz._compat.torchax_tensors import wrap

_OF_ONE_SIZE = ("LinearAttentionLayer", "DummyLayer")


class FixedLayer(cache_utils.DynamicLayer):
    """Has `room` positions, of which `length` are filled. A sliding window is left to the mask.

    `length` is a number between calls and a tensor within one, so that no program depends on it.
    """

    is_sliding, is_croppable = False, True
    hold: Callable[[jax.Array], jax.Array] = staticmethod(lambda array: array)

    room: int
    length: Any
    is_initialized: bool

    @classmethod
    def instead_of(cls, empty: object, room: int) -> Self:
        layer = object.__new__(cls)
        layer.__dict__ = copy.deepcopy(vars(empty)) | {"room": room, "length": 0}
        return layer

    @property
    def is_compileable(self) -> bool:
        """Within a call, this makes models build their masks. Outside, `generate` would."""
        return torch.is_tensor(self.length)

    def update(self, keys: Any, values: Any, *_: object, **__: object) -> tuple[Any, Any]:
        if not self.is_initialized:
            shapes = ((*x.shape[:2], self.room, x.shape[3]) for x in (keys, values))
            self.keys, self.values = (wrap(jnp.zeros(shape, keys.jax().dtype)) for shape in shapes)
            self.is_initialized = True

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


class FixedHybridLayer(FixedLayer, cache_utils.LinearAttentionLayer):
    """Keys and values beside a recurrent state."""

    _recurrent: Any = cache_utils.LinearAttentionLayer
    lazy_initialization = _recurrent.lazy_initialization

    def reorder_cache(self, beams: Any) -> None:
        super().reorder_cache(beams)
        self._recurrent.reorder_cache(self, beams)

    def reset(self) -> None:
        super().reset()
        self._recurrent.reset(self)

    def crop(self, count: int) -> None:
        self._recurrent.crop(self, count)
        super().crop(count)


_FIXED: dict[str, type[FixedLayer]] = {
    "DynamicLayer": FixedLayer,
    "DynamicSlidingWindowLayer": FixedLayer,
    "LinearAttentionAndFullAttentionLayer": FixedHybridLayer,
    "LinearAttentionAndSlidingWindowAttentionLayer": FixedHybridLayer,
}

if hasattr(cache_utils, "DynamicCompressedLayer"):

    class FixedCompressedLayer(cache_utils.DynamicCompressedLayer, FixedLayer):
        """Keys and values beside a sparse attention's index, which is as long as the mask."""

        def update_compressed_states(
            self, states: Any, mask: Any, count: int, group: int, name: str, *rest: Any
        ) -> Any:
            self.compressed_states.setdefault(name, states[:, :0])  # else it takes the prompt's
            return super().update_compressed_states(states, mask, count, group, name, *rest)

    _FIXED["DynamicCompressedLayer"] = FixedCompressedLayer
    _FIXED["DynamicSlidingWindowCompressedLayer"] = FixedCompressedLayer


def fixed_class(layer: object) -> Any:
    return _FIXED.get(type(layer).__name__)


def is_recurrent(layer: object) -> bool:
    return isinstance(layer, cache_utils.LinearAttentionLayer)


def can_be_fixed(cache: Any) -> bool:
    """Whether it is empty, and whatever grows in it has a fixed form."""
    is_plain = type(cache) is cache_utils.DynamicCache and not getattr(cache, "offloading", False)
    growing = [each for each in cache.layers if type(each).__name__ not in _OF_ONE_SIZE]
    is_known = is_plain and bool(growing) and all(map(fixed_class, growing))
    return is_known and not cache.get_seq_length()
