"""Lets transformers' `generate` run a model on a cache of fixed size, with few programs.

Its loop stays on the host, so that every option of it works as on the CPU.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.sharding import NamedSharding, PartitionSpec
from torch.nn import functional
from torch.utils.weak import WeakIdKeyDictionary

from shardviz._compat.aten_ops import Args, Kwargs
from shardviz._compat.transformers_trees import decoder_part, is_cache
from shardviz._prepare import programs
from shardviz._prepare.tensors import Resident
from shardviz._runtime import activation_axes

_LEAST_ROOM, _SHORTEST_PROMPT, _LARGEST_STEP = 256, 16, 1024
_BY_POSITION = ("input_ids", "inputs_embeds", "position_ids", "token_type_ids")
_growing_layers: Any = WeakIdKeyDictionary()
"""What each cache had before it was fixed, until the first call has shown that the model copes."""


def _rounded(length: int, least: int) -> int:
    """So that nearby lengths share a program."""
    if length > _LARGEST_STEP:
        return -(-length // _LARGEST_STEP) * _LARGEST_STEP
    return max(least, 1 << (length - 1).bit_length())


@cache
def _layer_class() -> Any:
    from shardviz._compat.transformers_caches import FixedLayer

    class SplitLayer(FixedLayer):
        @staticmethod
        def hold(array: jax.Array) -> jax.Array:
            axes = activation_axes.current()
            assert axes is not None
            spec = axes.dividing(axes.batch, len(array)), axes.dividing(axes.tensor, array.shape[1])
            return jax.lax.with_sharding_constraint(
                array, NamedSharding(axes.mesh, PartitionSpec(*spec))
            )

    return SplitLayer


def make_cache(theirs: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for the method in which `generate` makes its cache."""
    from shardviz._compat import transformers_caches as caches

    result = theirs(*args, **kwargs)
    keywords, length = caches.keywords_and_length(theirs, args, kwargs)
    for part in (decoder_part(value) for value in keywords.values() if is_cache(value)):
        is_allowed = caches.allows_fixed_cache(theirs.__self__)  # type: ignore[attr-defined]
        if is_allowed and caches.can_be_fixed(part) and not keywords.get("output_attentions"):
            _growing_layers[part], room = part.layers, _rounded(length, _LEAST_ROOM)
            part.layers = [
                _layer_class()(room) if caches.grows(own) else own for own in part.layers
            ]
    return result


def call(run: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    """`run(args, kwargs, donated)`, padded to fixed sizes if it has such a cache."""
    whole = next(filter(is_cache, kwargs.values()), None)
    part = decoder_part(whole)
    if whole is None or not _fixed_layers(whole):
        return run(args, kwargs)
    growing = _growing_layers.pop(part, None)
    try:
        return _padded_call(run, args, kwargs, whole)
    except programs.NEEDS_VALUES:
        if growing is None:
            raise
    part.layers = growing  # the model may need the cache's length as a number
    return run(args, kwargs)


def _padded_call(run: Callable[..., Any], args: Args, kwargs: Kwargs, whole: Any) -> Any:
    part, layers = decoder_part(whole), _fixed_layers(whole)
    prefix, is_recurrent = "" if part is whole else "decoder_", len(layers) < len(part.layers)
    kwargs = {**kwargs, "input_ids": args[0]} if args else kwargs
    tokens = kwargs.get(f"{prefix}input_ids")
    examples, count = (kwargs[f"{prefix}inputs_embeds"] if tokens is None else tokens).shape[:2]
    length, room = layers[0].length, layers[0].room
    if length + count > room:
        room = _grow(layers, length + count)
    padded = min(_rounded(count, _SHORTEST_PROMPT), room - length)
    if count == 1 or prefix or is_recurrent or kwargs.get("output_hidden_states"):
        padded = count

    fixed = dict(kwargs)
    mask = kwargs.get(f"{prefix}attention_mask")
    mask = torch.ones(examples, length + count, dtype=torch.long) if mask is None else mask
    # A recurrent layer takes the mask's last columns for its tokens', and no padding may reach it.
    missing = 0 if is_recurrent and count > 1 else room - mask.shape[-1]
    fixed[f"{prefix}attention_mask"] = functional.pad(mask, (0, missing), value=int(is_recurrent))
    keeps = kwargs.get("logits_to_keep")
    if padded > count:  # at the end, where no real token sees it
        for name in (name for name in _BY_POSITION if kwargs.get(name) is not None):
            features = (0, 0) * (name == "inputs_embeds")
            fixed[name] = functional.pad(kwargs[name], (*features, 0, padded - count))
        if type(keeps) is int and keeps:
            fixed["logits_to_keep"] = torch.arange(count)[-keeps:]
    donated = [x for layer in layers for x in (layer.keys, layer.values) if x is not None]
    try:
        _set_lengths(whole, Resident.of(jnp.asarray(np.int32(length))))
        outputs = run(args[1:], fixed, donated)
        length += count
    finally:
        _set_lengths(whole, length)
    if not torch.is_grad_enabled() and hasattr(outputs, "logits"):
        outputs.logits = outputs.logits.cpu()[:, :count]
    return outputs


def _fixed_layers(whole: Any) -> list[Any]:
    return [layer for layer in decoder_part(whole).layers if isinstance(layer, _layer_class())]


def _set_lengths(whole: Any, length: Any) -> None:
    for layer in _fixed_layers(whole):
        layer.length = length


def _grow(layers: list[Any], needed: int) -> int:
    room = _rounded(needed, _LEAST_ROOM)
    for layer in layers:
        padding = ((0, 0), (0, 0), (0, room - layer.room), (0, 0))
        if layer.is_initialized:
            pair = (jnp.pad(tensor.jax(), padding) for tensor in (layer.keys, layer.values))
            layer.keys, layer.values = map(Resident.of, pair)
        layer.room = room
    return room
