"""Reads a model's shapes from wherever they are written, without its weights."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from shardviz._core.placement import META
from shardviz._core.snapshot import MAX_TENSORS, Snapshot
from shardviz._core.tensor import TensorLayout
from shardviz._core.types import ITEMSIZES, Tree, dtype_name, is_float
from shardviz._inspect.inspection import inspect
from shardviz._inspect.read.leaves import is_finite
from shardviz._inspect.read.objects import Found
from shardviz._models import builtin_models, checkpoints, distributed_checkpoints
from shardviz._models.builtin_shapes import tensors_of
from shardviz._models.compat import transformers_facts
from shardviz._models.facts import ModelFacts
from shardviz._models.hub import Hub, is_hub_name
from shardviz._models.members import is_torch, is_torch_module
from shardviz._models.quantisation import quantised
from shardviz._models.structure import Structure


@dataclass(frozen=True)
class Blueprint:
    """A model as shapes, ready to be planned on any mesh."""

    snapshot: Snapshot
    structure: Structure
    frozen: frozenset[str] = frozenset()
    names: Tree = None
    """For a plain pytree, the same tree with each tensor's name in its place."""
    quantised: Callable[[], Mapping[str, TensorLayout]] = dict
    """Gives the weights as the config's quantisation has them, by name. Raises if it can't."""

    def as_held(self, is_training: bool) -> Snapshot:
        """With the config's quantisation, which in training only frozen weights can keep."""
        quantised = self.quantised() if self.frozen or not is_training else {}
        kept = quantised.keys() & self.frozen if is_training else quantised.keys()
        if not kept:
            return self.snapshot
        tensors = (
            replace(quantised[t.name], heads=t.heads) if t.name in kept else t
            for t in self.snapshot.tensors
        )
        return replace(self.snapshot, tensors=tuple(tensors))

    def cast(self, dtype: object) -> "Blueprint":
        """With floating-point weights in another dtype, and none quantised. Buffers keep theirs."""
        if dtype is None:
            return self
        name = dtype_name(dtype)
        tensors = tuple(
            replace(t, dtype=name, itemsize=ITEMSIZES[name]) if is_weight(t) else t
            for t in self.snapshot.tensors
        )
        return replace(self, snapshot=replace(self.snapshot, tensors=tensors), quantised=dict)


def is_weight(tensor: TensorLayout) -> bool:
    return tensor.kind in ("parameter", "") and is_float(tensor.dtype)


def blueprint(model: object) -> Blueprint:
    if is_description(model):
        return _from_description(model)
    found, structure, snapshot = inspect(model)
    frozen = (
        tensor.layout.name
        for tensor in found
        if tensor.layout.kind == "parameter" and is_torch(tensor.value)
        if not tensor.value.requires_grad
    )
    stored = tuple(map(_as_stored, snapshot.tensors))
    names = _tree_of_names(model, found)
    shapes = Blueprint(
        replace(snapshot, tensors=stored, of_object=False), structure, frozenset(frozen), names
    )
    # A model with data is what it is. One on the meta device is still to be loaded by its config.
    if is_torch_module(model) and META in snapshot.by_placement:
        for name, module in model.named_modules():
            if transformers_facts.is_model(module):
                from shardviz._models.configs import declared_quantisation

                prefix = f"{name}." if name else ""
                return _with_quantisation(shapes, declared_quantisation(module.config), prefix)
    return shapes


def _tree_of_names(model: Tree, found: list[Found]) -> Tree:
    if any(leaf.slots for tensor in found for leaf in tensor.leaves) or not is_finite(model):
        return None
    names = {id(leaf.value): tensor.layout.name for tensor in found for leaf in tensor.leaves}
    return jax.tree.map(lambda leaf: names.get(id(leaf), ""), model)


def _as_stored(tensor: TensorLayout) -> TensorLayout:
    """JAX narrows 64-bit types on the way to a device, unless told otherwise."""
    if tensor.itemsize < 8 or tensor.dtype not in ITEMSIZES or tensor.placement.mesh:
        return tensor
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(tensor.dtype))
    return replace(tensor, dtype=dtype.name, itemsize=dtype.itemsize)


def is_description(model: object) -> bool:
    """Whether it is a name, a path or a transformers config, and not a model itself."""
    is_config = any(cls.__name__.lower() == "pretrainedconfig" for cls in type(model).__mro__)
    return is_config or isinstance(model, str | os.PathLike)


class _Config(NamedTuple):
    config: Any
    stored_dtype: Callable[[], str | None] = lambda: None

    @property
    def dtype(self) -> str:
        from shardviz._models.configs import declared_dtype

        return declared_dtype(self.config) or self.stored_dtype() or "float32"


def _look_up(source: Any) -> builtin_models.BuiltIn | _Config | Path:
    """What a description stands for. A path is that of weights with no config."""
    if not isinstance(source, str | os.PathLike):
        return _Config(source)
    path = Path(source).expanduser()
    if not path.exists() and (builtin := builtin_models.builtin_model(str(source))):
        return builtin
    if is_hub_name(source):
        try:
            config = Hub().file(str(source), "config.json")
        except (FileNotFoundError, PermissionError) as error:
            names = ", ".join(builtin_models.NAMES)
            raise type(error)(f"{error} Built in: {names}.") from error.__cause__
        return _config_file(config, str(source))
    if not path.exists():
        raise FileNotFoundError(
            f"There is no file or folder {source}. Built in: {', '.join(builtin_models.NAMES)}."
        )
    if (path / "config.json").is_file():
        return _config_file(path / "config.json")
    if path.suffix.lower() == ".json" and "weight_map" not in checkpoints.read_json(path):
        return _config_file(path)
    return path


def _config_file(path: Path, hub_name: str = "") -> _Config:
    from shardviz._models.configs import read_config

    return _Config(read_config(path), lambda: checkpoints.stored_dtype(path.parent, hub_name))


def is_bare_weights(source: object) -> bool:
    return isinstance(_look_up(source), Path)


def described_model(source: object) -> tuple[str, Any]:
    """A built-in model's title, and the torch module that a description stands for, on meta."""
    from shardviz._models.configs import config_of, meta_model

    found, title = _look_up(source), ""
    if isinstance(found, Path):
        raise ValueError(f"{found} has weights but no config.json, so it has no forward pass.")
    if isinstance(found, builtin_models.BuiltIn):
        title, found = found.title, _Config(config_of(found.config))
    dtype = found.dtype
    return title, meta_model(found.config, dtype=dtype if is_float(dtype) else "float32")


def _from_description(source: object) -> Blueprint:
    found = _look_up(source)
    if isinstance(found, Path):
        return _from_headers(found)
    if isinstance(found, builtin_models.BuiltIn):
        model = _from_shapes(found.title, *tensors_of(found.config))
        return _with_quantisation(model, found.config.get("quantization_config"))
    from shardviz._models.configs import declared_quantisation, meta_model

    dtype = found.dtype
    model = blueprint(meta_model(found.config, dtype=dtype if is_float(dtype) else "float32"))
    model = model if is_float(dtype) and ITEMSIZES[dtype] > 1 else model.cast(dtype)
    return _with_quantisation(model, declared_quantisation(found.config))


def _with_quantisation(
    model: Blueprint, config: Mapping[str, Any] | None, prefix: str = ""
) -> Blueprint:
    if not config:
        return model
    return replace(model, quantised=cache(partial(quantised, model.structure, config, prefix)))


def _from_headers(path: Path) -> Blueprint:
    if metadata := distributed_checkpoints.metadata_at(path):
        return _from_shapes(
            metadata.parent.name, distributed_checkpoints.weights(metadata), ModelFacts()
        )
    checkpoint = checkpoints.open_checkpoint(path)
    if not 0 < len(checkpoint.entries) <= MAX_TENSORS:
        raise ValueError(
            f"{path} has {len(checkpoint.entries):,} tensors, not 1 to {MAX_TENSORS:,}."
        )
    tensors = [
        TensorLayout(name, entry.shape, entry.dtype, ITEMSIZES[entry.dtype], META)
        for name, entry in checkpoint.entries.items()
    ]
    config = checkpoint.folder / "config.json"
    facts = _attention_facts(checkpoints.read_json(config) if config.is_file() else {})
    return _from_shapes(path.name, tensors, facts)


def _attention_facts(config: Mapping[str, Any]) -> ModelFacts:

    def first(*keys: str) -> int:
        return next((config[key] for key in keys if type(config.get(key)) is int), 0)

    width, heads = first("hidden_size", "n_embd"), first("num_attention_heads", "n_head")
    size = first("head_dim", "d_kv") or (heads and width // heads)
    return ModelFacts(
        head_sizes={"": size} if size > 0 else {}, head_counts={"": heads} if heads > 0 else {}
    )


def _from_shapes(title: str, tensors: list[TensorLayout], facts: ModelFacts) -> Blueprint:
    structure = Structure(list(map(_as_stored, tensors)), facts)
    return Blueprint(Snapshot(title, tuple(structure.described_tensors())), structure)
