"""Makes pytrees of transformers' outputs and caches, and torch's results, each when first met.

transformers is never imported here: none of its objects can exist before the user imports it.
"""

import contextlib
import sys
from collections import OrderedDict
from functools import cache, partial
from typing import Any

import jax
import torch
from jax.tree_util import GetAttrKey

_SETTINGS = (bool, int, float, str, type, torch.device, torch.dtype, torch.Size)


def _derives_from(cls: type, module: str, *names: str) -> bool:
    loaded = sys.modules.get(f"transformers.{module}")
    return any(issubclass(cls, getattr(loaded, name, ())) for name in names)


def is_cache(value: Any) -> bool:
    return _derives_from(type(value), "cache_utils", "Cache")


def decoder_part(cache: Any) -> Any:
    return getattr(cache, "self_attention_cache", cache)


@cache
def register(cls: type) -> None:
    """Does nothing for other classes, or for one that the user has registered."""
    layers = ("CacheLayerMixin", "LinearAttentionCacheLayerMixin", "DummyLayer")
    with contextlib.suppress(ValueError):
        if _derives_from(cls, "utils.generic", "ModelOutput"):
            jax.tree_util.register_pytree_with_keys(cls, _split_output, partial(_join_output, cls))
        elif _derives_from(cls, "cache_utils", "Cache", *layers):
            jax.tree_util.register_pytree_with_keys(cls, _split_cache, partial(_join_cache, cls))
        elif cls.__module__ == "torch.return_types":
            jax.tree_util.register_pytree_node(cls, lambda x: (tuple(x), None), lambda _, x: cls(x))
        elif issubclass(cls, torch.distributions.Distribution):
            jax.tree_util.register_pytree_with_keys(cls, _split_cache, partial(_join_cache, cls))


def _split_output(output: Any) -> tuple[Any, Any]:
    return [(GetAttrKey(name), value) for name, value in output.items()], tuple(output)


def _join_output(cls: Any, names: Any, values: Any) -> Any:
    # Not through the constructor, which takes a lone first field for a list of pairs.
    output = OrderedDict.__new__(cls)
    for name, value in zip(names, values, strict=True):
        output[name] = value
    return output


def _split_cache(holder: Any) -> tuple[Any, Any]:
    """Lengths and flags steer Python code, so they belong to the structure."""
    children, settings = {}, []
    for name, value in sorted(vars(holder).items()):
        parts, structure = jax.tree.flatten(value)
        if all(isinstance(part, _SETTINGS) for part in parts):
            settings.append((name, structure, tuple(parts)))
        else:
            children[name] = value
    keyed = [(GetAttrKey(name), value) for name, value in children.items()]
    return keyed, (tuple(children), tuple(settings))


def _join_cache(cls: Any, static: Any, values: Any) -> Any:
    names, settings = static
    holder = object.__new__(cls)
    vars(holder).update(zip(names, values, strict=True))
    vars(holder).update((name, structure.unflatten(parts)) for name, structure, parts in settings)
    if "device" in vars(holder):  # a layer makes its positions there, and sends its indices
        devices = (leaf.device for leaf in jax.tree.leaves(values) if hasattr(leaf, "jax"))
        if (device := next(devices, None)) is not None:
            holder.device = torch.device(device)
    return holder
