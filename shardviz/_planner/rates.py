"""How near a chip comes to its peak figures. docs/estimates.md says what these were fitted to."""

from typing import NamedTuple

from shardviz._core.hardware import Chip, chip_key


class Shares(NamedTuple):
    matmuls: float
    """Of the peak FLOP/s, in matmuls with weights."""
    attention: float
    """The same in attention, for the pairs that its mask lets through."""
    overlap: float
    """Of the time spent exchanging activations, what passes behind the matmuls."""
    bandwidth: float = 0.85
    """Of the memory's bandwidth."""


_TPU, _GPU = Shares(0.82, 0.4, 0.6), Shares(0.5, 0.3, 0)
SHARES = {
    "v4": _TPU,
    "v5e": _TPU._replace(matmuls=0.9),
    "v5p": _TPU,
    "v6e": _TPU._replace(matmuls=0.67),
    "v7x": _TPU._replace(matmuls=0.67),
    "a100": _GPU._replace(matmuls=0.7, attention=0.5),
    "h100": _GPU,
    "h200": _GPU,
    "b200": _GPU,
}


class Rates(NamedTuple):
    """FLOPs or bytes a second."""

    matmuls: float
    attention: float
    memory: float
    overlap: float


def rates_of(chip: Chip, itemsize: int) -> Rates | None:
    """None for a chip that is known only by its size."""
    if (shares := SHARES.get(chip_key(chip.name) or "")) is None:
        return None
    # JAX multiplies float32 as bfloat16 on a TPU, and as TF32 on a GPU.
    flops = chip.flops / (2 if itemsize > 2 and not chip.torus else 1)
    bandwidth = shares.bandwidth * chip.memory_bandwidth
    return Rates(shares.matmuls * flops, shares.attention * flops, bandwidth, shares.overlap)
