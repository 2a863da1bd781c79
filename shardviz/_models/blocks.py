"""The layers of a torch model, which remat takes one at a time."""

import re
from collections.abc import Hashable

import torch

_POSITION = re.compile("idx|index|(^|_)id$|layer_num|depth")


def blocks_of(model: torch.nn.Module) -> list[torch.nn.Module]:
    """The layers in its outermost lists of like ones, or else its children."""

    def within(module: torch.nn.Module) -> list[torch.nn.Module]:
        children = [child for child in module.children() if any(True for _ in child.parameters())]
        is_list = isinstance(module, torch.nn.ModuleList | torch.nn.Sequential)
        is_alike = len(set(map(type, children))) < len(children)
        if is_list and (is_alike or isinstance(module, torch.nn.ModuleList)):
            nested = (c for c in children if isinstance(c, torch.nn.ModuleList))
            return [c for c in children if not isinstance(c, torch.nn.ModuleList)] + [
                block for child in nested for block in within(child)
            ]
        return [block for child in children for block in within(child)]

    return within(model) or list(model.children())


def settings_of(layer: torch.nn.Module) -> Hashable:
    """What may make a layer work unlike another with the same weights, as a sliding window does."""
    settings = [
        (type(module), key, value)
        for module in layer.modules()
        for key, value in vars(module).items()
        if isinstance(value, int | str | None) and not _POSITION.search(key)
    ]
    return *settings, *(parameter.requires_grad for parameter in layer.parameters())
