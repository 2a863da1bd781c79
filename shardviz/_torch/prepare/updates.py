"""The updates of torch's SGD, Adam and AdamW, for one parameter, in JAX."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch

from shardviz._inspect.read.torch_optimizers import MASTER_COPY

_ROUNDING, _SMALLEST = 2**-8, 2**-24
"""The most that bfloat16 rounds by, and the step between float16's smallest numbers."""


class Rule(NamedTuple):
    update: Callable[..., tuple[jax.Array, ...]]
    """From the step's number, the gradient, the parameter and its state, to the last two."""
    slots: tuple[str, ...]
    numbers: dict[str, float]
    """Arguments of the program, so that a scheduler's changes compile nothing."""
    counts_steps: bool = False
    """If not, every step after the first is numbered 2."""


@dataclass(frozen=True)
class _Adam:
    maximize: bool
    is_decoupled: bool

    def __call__(
        self, step: Any, grad: Any, p: Any, mean: Any, square: Any, *most: Any, **n: Any
    ) -> Any:
        grad = -grad if self.maximize else grad
        if self.is_decoupled:
            p = p - p * (n["lr"] * n["decay"])
        else:
            grad = grad + n["decay"] * p
        # Each beta comes as its distance from 1, which float32 holds far more exactly.
        mean = mean + n["rest1"] * (grad - mean)
        square = square + n["rest2"] * (grad * grad - square)
        most = tuple(jnp.maximum(each, square) for each in most)
        first, second = (-jnp.expm1(step * jnp.log1p(-n[rest])) for rest in ("rest1", "rest2"))
        spread = jnp.sqrt((*most, square)[0] / second) + n["eps"]
        return p - n["lr"] / first * mean / spread, mean, square, *most


@dataclass(frozen=True)
class _Sgd:
    maximize: bool
    nesterov: bool

    def __call__(self, step: Any, grad: Any, p: Any, *velocity: Any, **n: Any) -> Any:
        grad = (-grad if self.maximize else grad) + n["decay"] * p
        if not velocity:
            return (p - n["lr"] * grad,)
        new = jnp.where(step == 1, grad, n["momentum"] * velocity[0] + (1 - n["dampening"]) * grad)
        return p - n["lr"] * (grad + n["momentum"] * new if self.nesterov else new), new


@dataclass(frozen=True)
class _OnMasterCopy:
    update: Callable[..., tuple[jax.Array, ...]]

    def __call__(self, step: Any, grad: Any, p: Any, master: Any, *state: Any, **n: Any) -> Any:
        # A weight that no longer rounds from its copy was loaded or written to, and counts.
        is_current = jnp.abs(p - master) <= jnp.abs(master) * _ROUNDING + _SMALLEST
        new, *state = self.update(step, grad, jnp.where(is_current, master, p), *state, **n)  # type: ignore[assignment]
        return new, new, *state


def with_master_copy(rule: Rule) -> Rule:
    return rule._replace(update=_OnMasterCopy(rule.update), slots=(MASTER_COPY, *rule.slots))


def _numbers(group: dict[str, Any], *keys: str) -> dict[str, float]:
    return {"decay": float(group["weight_decay"])} | {key: float(group[key]) for key in keys}


def _adam(group: dict[str, Any]) -> Rule:
    slots = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 2 + group["amsgrad"]]
    rests = {f"rest{i}": 1 - float(beta) for i, beta in enumerate(group["betas"], 1)}
    update = _Adam(group["maximize"], group["decoupled_weight_decay"])
    return Rule(update, slots, _numbers(group, "lr", "eps") | rests, counts_steps=True)


def _sgd(group: dict[str, Any]) -> Rule:
    slots = ("momentum_buffer",) if group["momentum"] else ()
    numbers = _numbers(group, "lr", "momentum", "dampening")
    return Rule(_Sgd(group["maximize"], group["nesterov"]), slots, numbers)


RULES: dict[type, Callable[[dict[str, Any]], Rule]] = {
    torch.optim.Adam: _adam,
    torch.optim.AdamW: _adam,
    torch.optim.SGD: _sgd,
}
