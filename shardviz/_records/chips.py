"""Accelerators to plan for. The figures are from "How to Scale Your Model" (Austin et al.)."""

import re
from dataclasses import dataclass

_GIB, _GB = 2**30, 10**9


@dataclass(frozen=True)
class Chip:
    name: str
    memory: int
    link: int = 0
    """Bytes a second, one way: over each link of a TPU, or out of a GPU. 0 if not known."""


CHIPS = {
    "v4": Chip("TPU v4", 32 * _GIB, 45 * _GB),
    "v5e": Chip("TPU v5e", 16 * _GIB, 45 * _GB),
    "v5p": Chip("TPU v5p", 96 * _GIB, 90 * _GB),
    "v6e": Chip("TPU v6e", 32 * _GIB, 90 * _GB),
    "a100": Chip("A100", 80 * _GB, 300 * _GB),
    "h100": Chip("H100", 80 * _GB, 450 * _GB),
}
_SIZE = re.compile(r"(\d{1,20}(?:\.\d+)?)(?:([kmgt])(i?)b?|b)")
_MAX_MEMORY = 2**50


def chip_of(chip: object) -> Chip:
    """A chip from its name ("TPU v5e", "h100") or its memory ("24 GiB", or a number of bytes)."""
    key = re.sub(r"tpu|nvidia|gpu|[\s_]|(?<=[a-z])-", "", str(chip).lower())
    if key in CHIPS:
        return CHIPS[key]
    memory = chip if isinstance(chip, int | float) and not isinstance(chip, bool) else 0
    if size := _SIZE.fullmatch(key):
        memory = float(size[1]) * (1024 if size[3] else 1000) ** " kmgt".index(size[2] or " ")
    if not 1 <= memory <= _MAX_MEMORY:
        raise ValueError(
            f"Unknown chip {chip!r:.40}. Give one of {', '.join(CHIPS)}, or a size like '24 GiB'."
        )
    return Chip("chip", int(memory))
