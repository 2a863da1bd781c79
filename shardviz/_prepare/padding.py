"""Pads the tokens of a call at their end, where none sees it, so that lengths share programs."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

from shardviz._compat.aten_ops import Kwargs

_FEWEST_TOKENS, _LARGEST_STEP = 16, 1024
_BY_POSITION = ("input_ids", "inputs_embeds", "position_ids", "token_type_ids", "mm_token_type_ids")


def rounded(length: int, least: int = _FEWEST_TOKENS) -> int:
    if length > _LARGEST_STEP:
        return -(-length // _LARGEST_STEP) * _LARGEST_STEP
    return max(least, 1 << (length - 1).bit_length())


@dataclass
class Tokens:
    """The arguments of a transformers model, which has seen `before` tokens in earlier calls."""

    kwargs: Kwargs
    before: int = 0

    def __post_init__(self) -> None:
        has_encoder = any(self.kwargs.get(f"decoder_{name}") is not None for name in _BY_POSITION)
        self.prefix = "decoder_" * has_encoder
        ids = self._get("input_ids")
        self.examples, self.count = (self._get("inputs_embeds") if ids is None else ids).shape[:2]

    def _get(self, name: str) -> Any:
        return self.kwargs.get(self.prefix + name)

    def rounded_count(self, *limits: int | None) -> int:
        """Padding passes no limit on positions that the tokens themselves keep."""
        left = (limit - self.before for limit in limits if limit)
        return min([rounded(self.count), *(each for each in left if each >= self.count)])

    def padded(self, count: int, mask_width: int, mask_value: int = 0) -> Kwargs:
        padded, missing = dict(self.kwargs), count - self.count
        if (mask := self._get("attention_mask")) is None:
            mask = torch.ones(self.examples, self.before + self.count, dtype=torch.long)
        mask = functional.pad(mask, (0, mask_width - mask.shape[-1]), value=mask_value)
        padded[f"{self.prefix}attention_mask"] = mask
        for name in (name for name in _BY_POSITION if missing and self._get(name) is not None):
            features = (0, 0) * (name == "inputs_embeds")
            padded[self.prefix + name] = functional.pad(self._get(name), (*features, 0, missing))
        if count > 1 and type(keeps := padded.get("logits_to_keep")) is int and keeps:
            padded["logits_to_keep"] = torch.arange(self.count)[-keeps:]
        return padded

    def unpadded(self, outputs: Any) -> Any:
        if not torch.is_grad_enabled() and hasattr(outputs, "logits"):
            outputs.logits = outputs.logits.cpu()[:, : self.count]
        return outputs
