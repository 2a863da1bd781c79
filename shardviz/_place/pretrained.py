"""Reads a checkpoint slice by slice into a model's shards."""

import re
from collections import defaultdict
from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax.sharding import Mesh
from safetensors import safe_open
from tqdm.auto import tqdm

from shardviz._compat import transformers_facts, transformers_loading
from shardviz._compat.torch_modes import without_modes
from shardviz._compat.transformers_loading import Destination
from shardviz._model.checkpoints import Checkpoint, Entry
from shardviz._model.inspection import inspect
from shardviz._place import arrays, models
from shardviz._place.arrays import Array
from shardviz._place.torch_tensors import array_of
from shardviz._read.objects import Found
from shardviz._records import words
from shardviz._records.dtypes import dtype_name, is_float
from shardviz._records.placement import META
from shardviz._records.types import Shape
from shardviz._sharders.asking import Sharder


@dataclass(frozen=True)
class _Stored:
    """A tensor in a file. With `stacked`, it is one row of a stack of experts."""

    key: str
    entry: Entry
    stacked: bool = False

    @property
    def dtype(self) -> str:
        return self.entry.dtype

    @property
    def shape(self) -> Shape:
        return (1,) * self.stacked + self.entry.shape

    def read(self, index: tuple[slice, ...]) -> Array:
        # Opened for each slice, so that mapped pages don't pile up in this process.
        with safe_open(self.entry.file, "pt") as file:
            if not self.entry.shape:
                return array_of(file.get_tensor(self.key))
            part = array_of(file.get_slice(self.key)[index[self.stacked :]])
        return part[None] if self.stacked else part


@dataclass(frozen=True)
class _Joined:
    """Stored tensors laid end to end along one dimension."""

    parts: list["_Stored | _Joined"]
    dim: int

    @property
    def dtype(self) -> str:
        return self.parts[0].dtype

    @property
    def shape(self) -> Shape:
        shapes = [part.shape for part in self.parts]
        if len({shape[: self.dim] + shape[self.dim + 1 :] for shape in shapes}) > 1:
            return ()
        return tuple(
            sum(s) if d == self.dim else s[0] for d, s in enumerate(zip(*shapes, strict=True))
        )

    def read(self, index: tuple[slice, ...]) -> Array:
        start, stop, _ = index[self.dim].indices(self.shape[self.dim])
        pieces = []
        for part in self.parts:
            size = part.shape[self.dim]
            if start < size and stop > 0:
                own = slice(max(start, 0), min(stop, size))
                pieces.append(part.read((*index[: self.dim], own, *index[self.dim + 1 :])))
            start, stop = start - size, stop - size
        return np.concatenate(pieces, self.dim)


def load(
    checkpoint: Checkpoint,
    model_class: Any,
    config: Mapping[str, Any],
    mesh: Mesh,
    sharder: Sharder,
    dtype: object,
    progress: bool,
) -> Any:
    cast = None if dtype is None else dtype_name(dtype)
    if cast and not is_float(cast):
        raise ValueError(f"dtype={cast} would round the weights away; pass a floating-point type.")
    checkpoint.require_whole()
    with without_modes():
        model = _empty_model(checkpoint, model_class, config)
        stored = _stored_tensors(model, checkpoint)
        to = models.destinations(inspect(model), mesh, sharder)
        sources = _sources(to.found, stored, model.state_dict().keys(), checkpoint.name)
        loaded = []
        total = sum(tensor.layout.nbytes for tensor in to.found)
        bar_format = "Loading {l_bar}{bar}| {elapsed}<{remaining}"
        with tqdm(total=total, bar_format=bar_format, disable=not progress) as bar:
            for tensor, source, sharding in zip(to.found, sources, to.shardings, strict=True):
                if source is None:
                    loaded.append(arrays.from_host(array_of(tensor.value), sharding))
                else:
                    kept = jnp.dtype(cast if cast and is_float(source.dtype) else source.dtype)
                    loaded.append(arrays.from_slices(source.shape, kept, sharding, source.read))
                bar.update(tensor.layout.nbytes)
    return to.install(model, loaded).eval()


def _empty_model(checkpoint: Checkpoint, model_class: Any, config: Mapping[str, Any]) -> Any:
    if model_class is None or hasattr(model_class, "from_pretrained"):
        from shardviz._model.configs import meta_model, read_config

        model = meta_model(read_config(checkpoint.folder / "config.json", **config), model_class)
        if model.can_generate() and (checkpoint.folder / "generation_config.json").is_file():
            model.generation_config = model.generation_config.from_pretrained(checkpoint.folder)
        return model
    if config:
        raise TypeError(f"{', '.join(config)}: only a transformers model has a config to override.")

    # Only parameters go to meta, so that the constructor still computes its buffers.
    def to_meta(module: Any, name: str, parameter: Any) -> Any:
        if parameter is not None and not parameter.is_meta:
            return torch.nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)

    with torch.nn.modules.module.register_module_parameter_registration_hook(to_meta):
        return model_class()


def _stored_tensors(model: Any, checkpoint: Checkpoint) -> dict[str, _Stored | _Joined]:
    """What the checkpoint holds, under the model's names. It also fills computed buffers."""
    keys = sorted(checkpoint.entries, key=lambda k: [int(n) for n in re.findall(r"\d+", k)])
    destinations = {key: Destination(key) for key in keys}
    if transformers_facts.is_model(model):
        destinations = transformers_loading.destinations(model, keys)
        saved = model.state_dict()
        unsaved = [name for name, _ in model.named_buffers() if name not in saved]
        transformers_loading.compute_buffers(model, unsaved)
    parts: dict[str, dict[int, list[_Stored | _Joined]]] = defaultdict(lambda: defaultdict(list))
    for key, to in destinations.items():
        parts[to.name][to.part].append(_Stored(key, checkpoint.entries[key], to.stacked))
    join_dims = {to.name: to.join_dim for to in destinations.values()}

    def joined(pieces: list[_Stored | _Joined], dim: int) -> _Stored | _Joined:
        return pieces[0] if len(pieces) == 1 else _Joined(pieces, dim)

    return {
        name: joined([joined(stacks[part], 0) for part in sorted(stacks)], join_dims[name])
        for name, stacks in parts.items()
    }


def _sources(
    found: list[Found], stored: Mapping[str, _Stored | _Joined], saved: Container[str], where: str
) -> list[_Stored | _Joined | None]:
    """Each tensor's place in the checkpoint, or None if the model computed it itself."""
    sources, problems = [], []
    for tensor in found:
        layout = tensor.layout
        source = next((stored[name] for name in layout.names if name in stored), None)
        if source is None and (layout.placement == META or layout.name in saved):
            problems.append(f"{layout.name}: missing")
        elif source is not None and source.shape != layout.shape:
            problems.append(
                f"{layout.name}: stored as {words.shape(source.shape)}, "
                f"but the model needs {words.shape(layout.shape)}"
            )
        sources.append(source)
    if problems:
        heading = f"{where} doesn't fit the model. Check its config.json, or pass model_class."
        raise ValueError("\n  ".join([heading, *problems]))
    return sources
