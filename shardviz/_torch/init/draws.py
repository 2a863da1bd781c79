"""Random numbers as a function of a key and a position, so the same on any mesh."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from numpy.typing import NDArray

from shardviz._torch.ops import distributions
from shardviz._torch.ops.distributions import Distribution

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_MAX_RANGE = 2**24  # beyond it, the remainder of 32 bits is noticeably uneven


def next_key(generator: torch.Generator | None) -> NDArray[np.uint32]:
    """Taken from torch's own generators, so that they are seeded and advance as usual."""
    return torch.randint(2**32, (2,), generator=generator).numpy().astype(np.uint32)


def random_bits(key: Sequence[jax.Array], position: jax.Array) -> jax.Array:
    """Threefry-2x32. jax.random has it only for whole arrays, and on the CPU with temporaries."""
    keys = (key[0], key[1], key[0] ^ key[1] ^ np.uint32(0x1BD11BDA))
    high = position >> 32 if position.dtype.itemsize == 8 else jnp.zeros_like(position)
    x, y = high.astype(np.uint32) + keys[0], position.astype(np.uint32) + keys[1]
    for group in range(1, 6):
        for by in _ROTATIONS[(group - 1) % 2]:
            x += y
            y = (y << by | y >> 32 - by) ^ x
        x, y = x + keys[group % 3], y + (keys[(group + 1) % 3] + np.uint32(group))
    return x ^ y


def recognise(name: str, given: Mapping[str, Any]) -> tuple[Distribution, tuple[Any, ...]] | None:
    """The distribution that a random op draws from, if its parameters are plain numbers."""
    found: tuple[Distribution, tuple[Any, ...]]
    low, high = given.get("from", given.get("low", 0)), given.get("to", given.get("high"))
    match name.removesuffix("_like"):
        case "uniform" | "rand":
            found = distributions.uniform, (low, given.get("to", 1))
        case "normal" | "randn":
            found = distributions.normal, (given.get("mean", 0), given.get("std", 1))
        case "log_normal":
            found = distributions.log_normal, (given["mean"], given["std"])
        case "bernoulli":
            found = distributions.bernoulli, (given.get("p"),)
        case "exponential":
            found = distributions.exponential, (given["lambd"],)
        case "randint" | "random" if isinstance(high, int):
            if max(high - low, abs(low)) > _MAX_RANGE:
                return None
            found = distributions.integers, (low, high - low)
        case _:
            return None
    return found if all(isinstance(number, int | float) for number in found[1]) else None


def truncated_normal(
    mean: float, std: float, low: float, high: float
) -> tuple[Distribution, tuple[float, ...]] | None:
    """None if float32 can't tell the quantiles of the bounds apart."""
    # Mirrored into the lower tail, where small probabilities keep their precision.
    scale = -std if low > mean else std
    first, last = sorted(math.erfc((mean - x) / scale / math.sqrt(2)) / 2 for x in (low, high))
    if last < 1e-30:
        return None
    if last - first < 1e-3 * last:  # so narrow that the density is flat
        return distributions.uniform, (low, high)
    return distributions.truncated_normal, (mean, scale, low, high, first, last)
