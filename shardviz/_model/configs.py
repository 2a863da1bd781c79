"""Builds a transformers model from its config, with no weights and no remote code."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from shardviz._compat.torch_modes import without_modes
from shardviz._model.checkpoints import read_json

_MAX_LAYERS = 2_000


def read_config(path: Path, **overrides: Any) -> transformers.PreTrainedConfig:
    if not path.is_file():
        raise FileNotFoundError(f"There is no {path}, so pass model_class to build the model.")
    values = read_json(path)
    model_type = values.get("model_type")
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"{path} has model_type {model_type!r}, which this transformers doesn't know, and "
            "shardviz runs no remote code. Build the model yourself and pass that."
        )
    for key, value in values.items():  # some configs make a list with an entry for each layer
        if "layer" in key and type(value) is int and value > _MAX_LAYERS:
            raise ValueError(f"{path} has {key}={value:,}, and the limit is {_MAX_LAYERS:,}.")
    try:
        return transformers.CONFIG_MAPPING[model_type].from_dict(values, **overrides)
    except Exception as error:  # each model validates its config in a way of its own
        raise ValueError(f"{path} is not a valid {model_type} config: {error}") from error


def meta_model(config: transformers.PreTrainedConfig, model_class: Any = None) -> Any:
    layers = getattr(config.get_text_config(), "num_hidden_layers", None)
    if isinstance(layers, int) and layers > _MAX_LAYERS:
        raise ValueError(f"The config has {layers:,} layers, and the limit is {_MAX_LAYERS:,}.")
    if model_class is None:
        named = (getattr(transformers, name, None) for name in config.architectures or ())
        is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        automatic = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel
        model_class = next(filter(None, named), automatic)
    is_concrete = isinstance(model_class, type) and issubclass(model_class, torch.nn.Module)
    build = (
        model_class if is_concrete else partial(model_class.from_config, trust_remote_code=False)
    )
    try:
        with without_modes(), torch.device("meta"):
            return build(config)
    except (RuntimeError, ArithmeticError, LookupError, AttributeError, AssertionError) as error:
        raise ValueError(f"Can't build a {config.model_type} from this config: {error}") from error
