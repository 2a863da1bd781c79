"""The chips to plan for, and the slices in which TPUs are rented. docs/chips.md cites each."""

import itertools
import math
import re
from dataclasses import dataclass
from functools import cache

from shardviz._core.types import Shape

_GIB, _GB = 2**30, 10**9


@dataclass(frozen=True)
class Chip:
    """One device, as JAX sees it. Of a chip that was given as a size, only `memory` is known."""

    name: str
    memory: int
    """The HBM that a program can use."""
    link: int = 0
    """Bytes a second, one way: over each ICI link of a TPU, or out of a GPU over NVLink."""
    flops: float = 0
    """The peak FLOP/s in bfloat16."""
    memory_bandwidth: float = 0
    torus: int = 0
    """The dimensions of a TPU's slice, or 0 where a switch joins the chips."""
    domain: int = 0
    """The most chips that ICI or NVLink can join: a TPU's pod, or a GPU's node."""
    network: float = 0
    """Bytes a second out of a device: over DCN to another slice, or InfiniBand to another node."""
    devices: int = 1
    """How many devices a chip is."""


CHIPS = {
    "v4": Chip("TPU v4", int(30.75 * _GIB), 45 * _GB, 275e12, 1.2e12, 3, 4096, 6.25e9),
    "v5e": Chip("TPU v5e", int(15.75 * _GIB), 45 * _GB, 197e12, 0.81e12, 2, 256, 3.125e9),
    "v5p": Chip("TPU v5p", int(95.74 * _GIB), 90 * _GB, 459e12, 2.8e12, 3, 8960, 6.25e9),
    "v6e": Chip("TPU v6e", int(31.25 * _GIB), 90 * _GB, 920e12, 1.6e12, 2, 256, 12.5e9),
    "v7x": Chip("TPU v7x", int(94.75 * _GIB), 90 * _GB, 1153.5e12, 3.7e12, 3, 9216, 6.25e9, 2),
    "a100": Chip("A100", 80 * _GB, 300 * _GB, 310e12, 2.0e12, 0, 8, 25e9),
    "h100": Chip("H100", 80 * _GB, 450 * _GB, 990e12, 3.35e12, 0, 8, 50e9),
    "h200": Chip("H200", 141 * _GB, 450 * _GB, 990e12, 4.8e12, 0, 8, 50e9),
    "b200": Chip("B200", 180 * _GB, 900 * _GB, 2250e12, 8.0e12, 0, 8, 50e9),
}
_OTHER_NAMES = {
    "v4": "v4p",
    "v5e": "v5lite(pod)?",
    "v5p": "v5",
    "v6e": "v6lite|trillium",
    "v7x": "7x|ironwood",
    "a100": "a100-?(sxm4-?)?80gb",
    "h100": "h100-?80gbhbm3",
}
_SIZE = re.compile(r"(\d{1,20}(?:\.\d+)?)(?:([kmgt])(i?)b?|b)")
_MAX_MEMORY = 2**50


def _letters(name: object) -> str:
    return re.sub(r"tpu|nvidia|gpu|[\s_]|(?<=[a-z])-", "", str(name).lower())


def chip_key(name: object) -> str | None:
    """The key in CHIPS of a name such as "TPU v5e", or JAX's "TPU v5 lite"."""
    letters = _letters(name)
    others = (key for key, other in _OTHER_NAMES.items() if re.fullmatch(other, letters))
    return letters if letters in CHIPS else next(others, None)


def chip_of(chip: object) -> Chip:
    """A chip from its name ("TPU v5e", "h100") or its memory ("24 GiB", or a number of bytes)."""
    if key := chip_key(chip):
        return CHIPS[key]
    memory = chip if isinstance(chip, int | float) and not isinstance(chip, bool) else 0
    if size := _SIZE.fullmatch(_letters(chip)):
        memory = float(size[1]) * (1024 if size[3] else 1000) ** " kmgt".index(size[2] or " ")
    if not 1 <= memory <= _MAX_MEMORY:
        raise ValueError(
            f"Unknown chip {chip!r:.40}. Give one of {', '.join(CHIPS)}, or a size like '24 GiB'."
        )
    return Chip("chip", int(memory))


CUBE = 4
_SMALL = {
    2: ((1, 1), (2, 2), (2, 4), (4, 4), (4, 8), (8, 8), (8, 16), (16, 16)),
    3: ((2, 2, 1), (2, 2, 2), (2, 2, 4), (2, 4, 4)),
}


@cache
def slice_shapes(chip: Chip) -> dict[int, Shape]:
    """For each number of chips that a slice can have, in rising order, its most compact shape."""
    shapes: list[Shape] = list(_SMALL[chip.torus])
    if chip.torus == 3:
        most = chip.domain // CUBE**3
        shapes += (
            (CUBE * x, CUBE * y, CUBE * z)
            for x, y in itertools.combinations_with_replacement(range(1, math.isqrt(most) + 1), 2)
            for z in range(y, most // (x * y) + 1)
        )
    by_size = {math.prod(shape): shape for shape in sorted(shapes, key=sum, reverse=True)}
    return dict(sorted(by_size.items()))


def is_slice(chip: Chip, shape: Shape) -> bool:
    if sorted(shape) in map(sorted, _SMALL[chip.torus]):
        return True
    is_cubes = chip.torus == len(shape) == 3 and all(n and n % CUBE == 0 for n in shape)
    return is_cubes and math.prod(shape) <= chip.domain


def slice_for(chip: Chip, devices: int) -> Shape:
    """The smallest slice that has so many devices, or else the largest there is."""
    shapes = slice_shapes(chip)
    return shapes[next((n for n in shapes if n * chip.devices >= devices), chip.domain)]


def wraps_round(chip: Chip, shape: Shape, dim: int) -> bool:
    """Whether the two ends of a dimension are linked."""
    if chip.torus == 2:
        return shape[dim] ** 2 == chip.domain
    return all(length % CUBE == 0 for length in shape)


def is_rented(chip: Chip, devices: int) -> bool:
    """Whether so many devices make up a slice, a part of a node, or several whole ones."""
    if not chip.domain:
        return True
    chips, rest = divmod(devices, chip.devices)
    small = slice_shapes(chip) if chip.torus else (1, 2, 4)
    return not rest and (chips in small or chips % chip.domain == 0)
