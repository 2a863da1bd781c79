"""Reads a checkpoint slice by slice into a model's shards."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import torch
from jax.sharding import Mesh
from tqdm.auto import tqdm

from shardviz._compat.torch_modes import without_modes
from shardviz._core.types import bits_of, dtype_name, is_float
from shardviz._inspect.inspection import inspect
from shardviz._models.checkpoints import Checkpoint, read_json
from shardviz._models.compat import transformers_facts
from shardviz._sharding import arrays, moving, stored_tensors
from shardviz._sharding.sharders.assignment import Sharder
from shardviz._sharding.torch_conversion import array_of

# These options of from_pretrained ask for what is done in any case, or for what the mesh decides.
_WITHOUT_EFFECT = ("device_map", "low_cpu_mem_usage", "trust_remote_code", "use_safetensors")


def load(
    checkpoint: Checkpoint,
    model_class: Any,
    overrides: Mapping[str, Any],
    mesh: Mesh,
    sharder: Sharder,
    dtype: object,
    progress: bool,
) -> Any:
    overrides = {key: value for key, value in overrides.items() if key not in _WITHOUT_EFFECT}
    dtype = next(filter(None, (dtype, overrides.pop("torch_dtype", None))), "auto")
    cast = None if dtype == "auto" else dtype_name(dtype)
    if cast and not (is_float(cast) and bits_of(cast) >= 8):
        raise ValueError(f"dtype={cast} would round the weights away; pass a floating-point type.")
    checkpoint.require_whole()
    is_transformers = model_class is None or hasattr(model_class, "from_pretrained")
    with without_modes():
        if is_transformers:
            model, block = _transformers_model(checkpoint, model_class, overrides, cast)
        else:
            model, block = _own_model(model_class, overrides), None
        stored = stored_tensors.stored_tensors(model, checkpoint, block)
        stored_tensors.untie_what_differs(model, stored)
        computes = transformers_facts.is_model(model)
        computed = stored_tensors.compute_the_unstored(model, stored) if computes else []
        to = moving.destinations(inspect(model), mesh, sharder)
        sources = stored_tensors.sources_for(model, to.found, stored, computed, checkpoint.name)

        def dtype_of(built: str, stored: str) -> str:
            if not is_transformers:
                return cast if cast and is_float(stored) else stored
            return cast if cast and bits_of(cast) == 8 and built == "bfloat16" else built

        loaded = []
        total = sum(tensor.layout.nbytes for tensor in to.found)
        bar_format = "Loading {l_bar}{bar}| {elapsed}<{remaining}"
        with tqdm(total=total, bar_format=bar_format, disable=not progress) as bar:
            for tensor, source, sharding in zip(to.found, sources, to.shardings, strict=True):
                if source is None:
                    loaded.append(arrays.from_host(array_of(tensor.value), sharding))
                else:
                    kept = jnp.dtype(dtype_of(tensor.layout.dtype, source.dtype))
                    loaded.append(arrays.from_slices(source.shape, kept, sharding, source.read))
                bar.update(tensor.layout.nbytes)
    return to.install(model, loaded).eval()


def _transformers_model(
    checkpoint: Checkpoint, model_class: Any, overrides: Mapping[str, Any], dtype: str | None
) -> tuple[Any, list[int] | None]:
    """The model with no weights, and the size of FP8's blocks."""
    from shardviz._models.configs import (
        declared_dtype,
        declared_quantisation,
        meta_model,
        read_config,
    )

    path = checkpoint.folder / "config.json"
    config = read_config(path, **overrides)
    scheme = declared_quantisation(config)
    for each in (config, config.get_text_config()):  # once loaded, it is no longer quantised
        vars(each).pop("quantization_config", None)
    if scheme and (method := scheme.get("quant_method", "a method that it doesn't name")) != "fp8":
        raise ValueError(
            f"{checkpoint.name} is quantised with {method}, "
            "and only fp8 can be dequantised into shards. Load an unquantised version of it."
        )
    dtype = dtype or declared_dtype(config) or checkpoint.dtype or "float32"
    model = meta_model(config, model_class, dtype)
    if model.can_generate():
        own, settings = checkpoint.folder / "generation_config.json", model.generation_config
        if own.is_file():
            model.generation_config = settings.from_dict(read_json(own))
        else:  # older checkpoints keep these settings in config.json
            model.generation_config = settings.from_model_config(read_json(path))
    return model, scheme.get("weight_block_size")


def _own_model(build: Any, overrides: Mapping[str, Any]) -> Any:
    if overrides:
        raise TypeError(
            f"{', '.join(overrides)}: only a transformers model has a config to override."
        )

    # Only parameters go to meta, so that the constructor still computes its buffers.
    def to_meta(module: Any, name: str, parameter: Any) -> Any:
        if parameter is not None and not parameter.is_meta:
            return torch.nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)

    with torch.nn.modules.module.register_module_parameter_registration_hook(to_meta):
        return build()
