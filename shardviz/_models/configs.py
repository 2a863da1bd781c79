"""Builds a transformers model from its config, with no weights and no remote code."""

import contextlib
import difflib
import re
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from shardviz._compat.torch_modes import without_modes
from shardviz._core.types import bits_of, dtype_name
from shardviz._models.checkpoints import read_json
from shardviz._models.compat import transformers_loading

# A config or a model makes an entry for each of these.
_LIMITS = {
    re.compile(r"(^|_)(?<!per_)(n?layers?|blocks|depths?)$"): 2_000,
    re.compile(r"(^|_)experts$"): 65_536,
    re.compile(r"^num_labels$"): 200_000,
}
_IMPLEMENTATIONS = ("attn_implementation", "experts_implementation")
_OTHER_QUANTISATION_KEYS = ("quantization", "quant_config", "quantize_config", "compression_config")
_WITHOUT_KERNELS = (None, "eager", "sdpa", "batched_mm", "grouped_mm")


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
    _require_bounded(str(path), values | overrides)
    try:
        config, unused = transformers.CONFIG_MAPPING[model_type].from_dict(
            _without_kernels(values), return_unused_kwargs=True, **overrides
        )
    except Exception as error:  # each model validates its config in a way of its own
        raise ValueError(f"{path} is not a valid {model_type} config: {error}") from error
    for key in unused.keys() - set(_IMPLEMENTATIONS):
        close = difflib.get_close_matches(key, [*config.to_dict(), *_IMPLEMENTATIONS], 1)
        raise TypeError(
            f"{key}= is no option of load_pretrained, and no setting of a {model_type} config."
            + (f" Did you mean {close[0]}=?" if close else "")
        )
    return config


def config_of(values: Mapping[str, Any]) -> transformers.PreTrainedConfig:
    return transformers.CONFIG_MAPPING[values["model_type"]].from_dict(dict(values))


def _require_bounded(where: str, values: Mapping[Any, Any]) -> None:
    for key, value in values.items():
        if isinstance(value, dict):
            _require_bounded(where, value)
        limit = next((n for pattern, n in _LIMITS.items() if pattern.search(str(key))), None)
        for count in (value if isinstance(value, list) else [value]) if limit else ():
            if key == "num_hidden_layers" and type(count) is int and count < 0:
                raise ValueError(f"{where} has {key}={count:,}, which is no count.")
            if type(count) is int and limit and count > limit:
                raise ValueError(f"{where} has {key}={count:,}, and the limit is {limit:,}.")


def _without_kernels(values: dict[str, Any]) -> dict[str, Any]:
    """A GPU's kernel changes no shape and can't run on JAX, and transformers would fetch it."""
    return {
        key: _without_kernels(value) if isinstance(value, dict) else value
        for key, value in values.items()
        if str(key).lstrip("_") not in _IMPLEMENTATIONS or value in _WITHOUT_KERNELS
    }


def declared_dtype(config: transformers.PreTrainedConfig) -> str | None:
    dtype = config.dtype or config.get_text_config().dtype
    return dtype_name(dtype) if dtype else None


def declared_quantisation(config: transformers.PreTrainedConfig) -> dict[str, Any]:
    parts = (config, config.get_text_config())
    scheme: Any = next(filter(None, (vars(part).get("quantization_config") for part in parts)), {})
    if hasattr(scheme, "to_dict"):  # which may leave out the options for loading
        scheme = scheme.to_dict() | {"dequantize": getattr(scheme, "dequantize", False)}
    if not isinstance(scheme, dict):
        raise ValueError(f"The config's quantization_config is {scheme!r:.40}, not an object.")
    settings = (item for part in parts for item in vars(part).items())
    return {key: value for key, value in settings if _is_of_quantisation(key, value)} | scheme


def _is_of_quantisation(key: str, value: object) -> bool:
    """Some tools put such settings beside quantization_config, and not in it."""
    if key.endswith("_dtype") and "cache" not in key:
        return bool(re.search(r"(?<!\d)[2-8](?!\d)", str(value)))  # "fp4", but not "float32"
    return bool(value) and key in _OTHER_QUANTISATION_KEYS


def meta_model(
    config: transformers.PreTrainedConfig, model_class: Any = None, dtype: str = "float32"
) -> Any:
    """A model on the meta device, with the dtypes that `from_pretrained(dtype=dtype)` gives."""
    _require_bounded("The config", config.to_dict())
    config = transformers_loading.copy_without_kernels(config, _WITHOUT_KERNELS)
    if model_class is None:
        named = (getattr(transformers, name, None) for name in config.architectures or ())
        is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        automatic = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel
        # The text part of a config names the classes of the whole.
        own = (cls for cls in named if isinstance(config, getattr(cls, "config_class", None) or ()))
        model_class = next(own, automatic)
    is_concrete = isinstance(model_class, type) and issubclass(model_class, torch.nn.Module)
    build = (
        model_class if is_concrete else partial(model_class.from_config, trust_remote_code=False)
    )
    # torch can't build in a narrower type than 16 bits.
    built_in = getattr(torch, dtype if bits_of(dtype) > 8 else "bfloat16")
    for each in (config, *filter(None, (getattr(config, key) for key in config.sub_configs))):
        each.dtype = built_in
    try:
        with without_modes(), torch.device("meta"), _default_dtype(built_in):
            model = build(config)
    except (
        RuntimeError,
        ArithmeticError,
        LookupError,
        AttributeError,
        AssertionError,
        TypeError,
    ) as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"Can't build a {config.model_type} from this config: {cause}") from error
    with without_modes():
        for tensor in transformers_loading.kept_in_float32(model, built_in):
            tensor.data = tensor.data.float()
    return model


@contextlib.contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
