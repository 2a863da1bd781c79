"""How transformers maps a checkpoint to a model, which it offers only within from_pretrained."""

import copy
import re
from collections.abc import Container, Iterable
from typing import Any, NamedTuple

import torch


class Destination(NamedTuple):
    name: str
    part: int = 0
    """Which of the stacks that are joined it belongs to, as with an expert's gate and up."""
    stacked: bool = False
    join_dim: int = 0


def destinations(model: Any, keys: Iterable[str]) -> dict[str, Destination]:
    """The model's tensor that each key of a checkpoint goes into."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, rename_source_key

    transforms = get_model_conversion_mapping(model)
    converters = [t for t in transforms if isinstance(t, WeightConverter)]
    renamings: list[Any] = [t for t in transforms if not isinstance(t, WeightConverter)]
    state, found = model.state_dict(), {}
    for key in keys:
        name, pattern = rename_source_key(
            key, renamings, converters, model.base_model_prefix, state
        )
        if pattern is None or key in state:
            found[key] = Destination(key if key in state else name)
            continue
        converter = next(c for c in converters if pattern in c.source_patterns)
        dims = {type(op).__name__: getattr(op, "dim", 0) for op in converter.operations}
        if dims.keys() - {"MergeModulelist", "Concatenate"} or dims.get("MergeModulelist"):
            raise ValueError(
                f"{key} needs transformers' conversion {' and '.join(dims)}, which can't be done "
                "slice by slice. Load the model with from_pretrained, then call shard_model."
            )
        part = converter.source_patterns.index(pattern)
        found[key] = Destination(name, part, "MergeModulelist" in dims, dims.get("Concatenate", 0))
    return found


def kept_in_float32(model: Any, dtype: torch.dtype) -> list[torch.Tensor]:
    """The stored tensors that are too delicate for `dtype`, such as a router's bias."""
    from transformers.core_model_loading import build_glob_alternation

    globs = list(model._get_dtype_plan(dtype))
    pattern = build_glob_alternation(list(globs))[0] if globs else None
    state = model.state_dict(keep_vars=True) if pattern else {}
    return [
        t for name, t in state.items() if pattern and pattern.search(name) and t.is_floating_point()
    ]


def copy_without_kernels(config: Any, allowed: Container[str | None]) -> Any:
    def clear(part: Any) -> None:
        for setting in ("_attn_implementation_internal", "_experts_implementation_internal"):
            if getattr(part, setting, None) not in allowed:
                setattr(part, setting, None)
        for inner in filter(None, (getattr(part, key, None) for key in part.sub_configs)):
            clear(inner)

    config = copy.deepcopy(config)
    clear(config)
    return config


def may_be_missing(model: Any, name: str) -> bool:
    """Whether the model expects a checkpoint to lack this tensor."""
    patterns = (
        *(model._keys_to_ignore_on_load_missing or ()),
        *(model._keys_to_ignore_on_save or ()),
    )
    return any(re.search(pattern, name) for pattern in patterns)


def is_ignored(model: Any, name: str) -> bool:
    """Whether the model expects a checkpoint to hold this tensor, and has no use for it."""
    return any(
        re.search(pattern, name) for pattern in model._keys_to_ignore_on_load_unexpected or ()
    )


def compute(model: Any, names: Iterable[str], seed: int) -> None:
    """Fills tensors that no checkpoint holds, such as rotary tables, in a model on meta."""
    for name in names:
        owner, _, key = name.rpartition(".")
        module = model.get_submodule(owner)
        old = getattr(module, key)
        new = torch.zeros_like(old, device="cpu")
        is_parameter = isinstance(old, torch.nn.Parameter)
        setattr(module, key, torch.nn.Parameter(new, old.requires_grad) if is_parameter else new)
    for part in (*model.modules(), *model.parameters(), *model.buffers()):
        vars(part).pop("_is_hf_initialized", None)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model.initialize_weights()
