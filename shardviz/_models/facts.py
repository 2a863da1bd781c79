"""What a model's modules say about it, beyond the names and shapes of its tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from shardviz._models.compat import transformers_facts
from shardviz._models.members import is_torch_module

_HEAD_SIZES = ("head_dim", "head_size", "attention_head_size", "key_value_proj_dim", "d_head")
_HEAD_COUNTS = ("num_heads", "num_attention_heads", "n_heads", "n_head", "nhead", "heads")


@dataclass
class ModelFacts:
    layers: dict[str, str] = field(default_factory=dict)
    """Each module's kind: "linear", "embedding", "convolution", or "transposed" if (in, out)."""
    head_sizes: dict[str, int] = field(default_factory=dict)
    head_counts: dict[str, int] = field(default_factory=dict)
    interleaved: set[str] = field(default_factory=set)
    """The experts whose gate's columns alternate with the others, so that any split pairs them."""
    tp_plan: dict[str, str] = field(default_factory=dict)
    ties: dict[str, str] = field(default_factory=dict)
    """The ties that a config declares, from each tied name to its source."""
    state_owners: dict[str, str] = field(default_factory=dict)
    """For each tensor of an optimizer's state, the name of its weight among the parameters."""


def model_facts(modules: Mapping[str, Any]) -> ModelFacts:
    facts = ModelFacts()
    for name, module in modules.items():
        attributes = vars(module)
        for keys, known in ((_HEAD_SIZES, facts.head_sizes), (_HEAD_COUNTS, facts.head_counts)):
            for key in keys:
                if type(attributes.get(key)) is int and attributes[key] > 0:
                    known.setdefault(name, attributes[key])
        if attributes.get("is_concatenated") is False:
            facts.interleaved.add(name)
        if is_torch_module(module):
            facts.layers[name] = _layer_kind(module)
        if "config" in attributes and transformers_facts.is_model(module):
            prefix = f"{name}." if name else ""
            plan = {prefix + k: v for k, v in transformers_facts.tp_plan(module).items()}
            facts.tp_plan = plan | facts.tp_plan  # the outer model's plan wins
            ties = transformers_facts.declared_ties(module)
            facts.ties |= {prefix + tied: prefix + source for tied, source in ties.items()}
    return facts


def _layer_kind(module: object) -> str:
    kinds = {cls.__name__ for cls in module.__class__.__mro__}
    if "Conv1D" in kinds or vars(module).get("is_transposed") is True:
        return "transposed"
    if "_ConvNd" in kinds:
        return "convolution"
    return "embedding" if "Embedding" in kinds else "linear" if "Linear" in kinds else ""
