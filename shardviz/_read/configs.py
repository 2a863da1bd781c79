"""Builds a transformers model from its config, with no weights and no remote code."""

from pathlib import Path
from typing import Any

import torch
import transformers

from shardviz._compat.torch_internals import plain_torch
from shardviz._read.checkpoints import read_json


def read_config(path: Path, **overrides: Any) -> Any:
    if not path.is_file():
        raise FileNotFoundError(f"There is no {path}, so pass model_class to build the model.")
    values = read_json(path)
    model_type = values.get("model_type")
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"{path} has model_type {model_type!r}, which this transformers doesn't know, and "
            "shardviz runs no remote code. Build the model yourself and pass that."
        )
    try:
        return transformers.CONFIG_MAPPING[model_type].from_dict(values, **overrides)
    except Exception as error:  # each model validates its config in a way of its own
        raise ValueError(f"{path} is not a valid {model_type} config: {error}") from error


def meta_model(config: Any, model_class: Any = None) -> Any:
    if model_class is None:
        named = (getattr(transformers, name, None) for name in config.architectures or ())
        is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        automatic = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel
        model_class = next(filter(None, named), automatic)
    with plain_torch(), torch.device("meta"):
        if isinstance(model_class, type) and issubclass(model_class, transformers.PreTrainedModel):
            return model_class(config)
        return model_class.from_config(config, trust_remote_code=False)
