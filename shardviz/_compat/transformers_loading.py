"""How transformers maps a checkpoint to a model, which it offers only within from_pretrained."""

from collections.abc import Iterable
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


def compute_buffers(model: Any, names: Iterable[str]) -> None:
    """Fills buffers that no checkpoint holds, such as rotary tables, in a model on meta."""
    for name in names:
        owner, _, key = name.rpartition(".")
        module = model.get_submodule(owner)
        setattr(module, key, torch.zeros_like(getattr(module, key), device="cpu"))
    for part in (*model.modules(), *model.parameters(), *model.buffers()):
        vars(part).pop("_is_hf_initialized", None)
    with torch.random.fork_rng(devices=[]):
        model.initialize_weights()
