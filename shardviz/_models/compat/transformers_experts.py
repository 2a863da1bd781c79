"""Stands in for the forward pass of transformers' stacked experts, whichever the config names."""

import sys
from collections.abc import Callable
from typing import Any

import torch


def interface() -> Any:
    """The table in which every experts module looks its forward pass up, if there is one yet."""
    return getattr(sys.modules.get("transformers.integrations.moe"), "ALL_EXPERTS_FUNCTIONS", None)


def lookup(ours: Callable[..., Any], applies: Callable[[Any], bool]) -> Callable[..., Any]:
    """A `get_interface` for that table, which gives `ours` for the modules that it applies to."""
    original = interface().get_interface

    def get_interface(name: str, default: Callable[..., Any]) -> Callable[..., Any]:
        def forward(module: Any, *args: Any, **kwargs: Any) -> Any:
            chosen = ours if applies(module) else original(name, default)
            return chosen(module, *args, **kwargs)

        return forward

    return get_interface


def weight_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj", "down_proj"


def has_gate_beside_up(module: Any) -> bool:
    """False if there is no gate, or if its columns alternate with the others."""
    return getattr(module, "has_gate", True) and getattr(module, "is_concatenated", True)


def activation(module: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    return module._apply_gate if getattr(module, "has_gate", True) else module.act_fn


def norm(module: Any) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor] | None:
    """What some models do with each expert's result and number, before they are mixed."""
    has_norm = getattr(module, "has_post_expert_norm", False)
    return module._apply_post_expert_norm if has_norm else None
