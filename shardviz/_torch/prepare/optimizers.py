"""Keeps a torch optimizer's state on the mesh, and compiles the step of SGD, Adam and AdamW."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.sharding import NamedSharding, PartitionSpec
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardviz._compat import torch_internals
from shardviz._compat.torch_modes import past_subclasses
from shardviz._compat.torchax_tensors import is_on_jax
from shardviz._inspect.read.torch_objects import MASTER_COPY
from shardviz._sharding import arrays
from shardviz._sharding.torch_conversion import array_of
from shardviz._torch.compat import jax_precision, torch_dynamo
from shardviz._torch.ops.inplace import aliases
from shardviz._torch.prepare.placer import Followers, Placer
from shardviz._torch.prepare.tensors.identities import is_any_shared
from shardviz._torch.prepare.tensors.mesh_tensor import MeshTensor, gradient_of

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


_steps: Any = weakref.WeakKeyDictionary()
_models: Any = weakref.WeakKeyDictionary()
_is_serving: list[object] = []


def serve_optimizers_of(model: torch.nn.Module, placement: Placer) -> None:
    """One that was never passed to `prepare`, as a Trainer's, is prepared at its first step."""
    if not _is_serving:
        _is_serving.append(register_optimizer_step_pre_hook(_prepare_if_ours))
    _models[model] = placement


@torch_dynamo.skipped
def _prepare_if_ours(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if optimizer in _steps:
        return
    own = {id(p) for g in optimizer.param_groups for p in g["params"] if isinstance(p, MeshTensor)}
    for model, placement in list(_models.items()) if own else ():
        if not own.isdisjoint(map(id, model.parameters())):
            prepare_optimizer(optimizer, model, placement)
            return


def prepare_optimizer(
    optimizer: torch.optim.Optimizer,
    model: torch.nn.Module,
    placement: Placer,
    master_copy: bool = False,
) -> None:
    if optimizer not in _steps:
        step = _steps[optimizer] = _Step()
        torch_internals.replace_step(optimizer, step)
        optimizer.register_load_state_dict_pre_hook(step.note_loaded_state)
        optimizer.register_load_state_dict_post_hook(step.take_loaded_state)
    torch_internals.unfuse(optimizer)  # torch's kernels are for its own devices
    _steps[optimizer].has_master_copy |= master_copy
    _steps[optimizer].follow(model, placement)
    _steps[optimizer].place_state(optimizer)


class _Step:
    has_master_copy = False

    def follow(self, model: torch.nn.Module, placement: Placer) -> None:
        self._placement = placement
        self._followers = Followers(model, placement, "optimizer state")

    def _state_sharding(self, parameter: Any) -> NamedSharding:
        return self._followers.of(parameter, parameter.jax())

    def place_state(self, optimizer: torch.optim.Optimizer, copies: bool = False) -> None:
        for parameter, state in optimizer.state.items():
            for key, value in state.items() if is_on_jax(parameter) else ():
                if not isinstance(value, torch.Tensor) or key == "step":
                    continue
                sharding = self._state_sharding(parameter)
                if value.shape != parameter.shape:
                    sharding = NamedSharding(self._placement.mesh, PartitionSpec())
                is_placed = isinstance(value, MeshTensor) and value.jax().sharding == sharding
                if (copies or not is_placed) and (value.ndim or not parameter.ndim):
                    with jax_precision.x64():
                        array = jnp.copy(value.jax()) if is_on_jax(value) else array_of(value)
                        state[key] = MeshTensor.held(arrays.move(array, sharding))

    def note_loaded_state(self, _: torch.optim.Optimizer, loaded: dict[str, Any]) -> None:
        """torch casts state to its parameter's dtype, which would round a master copy."""
        numbers = (number for group in loaded["param_groups"] for number in group["params"])
        self._loaded = [loaded["state"].get(number, {}) for number in numbers]
        loaded["state"] = {n: s for n, s in loaded["state"].items() if MASTER_COPY not in s}

    def take_loaded_state(self, optimizer: torch.optim.Optimizer) -> None:
        """In copies, since a step donates them, and another optimizer may still have them."""
        parameters = (p for group in optimizer.param_groups for p in group["params"])
        for parameter, state in zip(parameters, vars(self).pop("_loaded"), strict=True):
            if MASTER_COPY in state:
                self.has_master_copy = True
                optimizer.state[parameter].update(state)
        torch_internals.unfuse(optimizer)
        self.place_state(optimizer, copies=True)
        for state in optimizer.state.values():
            state.update(
                {"step": state["step"].cpu().clone()} if torch.is_tensor(state.get("step")) else {}
            )

    @torch_dynamo.skipped
    def __call__(self, optimizer: torch.optim.Optimizer, closure: Callable[[], Any] | None) -> Any:
        rule, groups = RULES.get(type(optimizer)), optimizer.param_groups
        if rule is None or not all(map(_is_compilable, groups)) or _share_memory(groups):
            loss = torch_internals.own_step(optimizer, closure)
            self.place_state(optimizer)
            return loss
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad(), past_subclasses():
            for group in groups:
                stepped = [p for p in group["params"] if gradient_of(p) is not None]
                for is_copied in (False, True):
                    own = with_master_copy(rule(group)) if is_copied else rule(group)
                    parameters = [p for p in stepped if self._is_copied(p) == is_copied]
                    states: list[Any] = [
                        optimizer.state[p] if own.slots else {} for p in parameters
                    ]
                    if parameters:
                        with jax_precision.keeping(p.jax() for p in parameters):
                            self._update(own, parameters, states)
        return loss

    def _is_copied(self, parameter: Any) -> bool:
        return self.has_master_copy and parameter.jax().dtype.itemsize < 4

    def _new_state(self, rule: Rule, parameter: Any, slot: str) -> MeshTensor:
        array, sharding = parameter.jax(), self._state_sharding(parameter)
        dtype = jnp.float32 if MASTER_COPY in rule.slots else array.dtype
        if slot == MASTER_COPY:
            return MeshTensor.held(arrays.move(array.astype(dtype), sharding))
        return MeshTensor.held(jnp.zeros(array.shape, dtype, device=sharding))

    def _update(self, rule: Rule, parameters: list[Any], states: list[dict[str, Any]]) -> None:
        for state in states if rule.counts_steps else ():
            if "step" not in state:
                state["step"] = torch.tensor(0.0)
        missing = [[slot for slot in rule.slots if state.get(slot) is None] for state in states]
        is_new = [any(slot != MASTER_COPY for slot in slots) for slots in missing]
        for parameter, state, slots in zip(parameters, states, missing, strict=True):
            state.update({slot: self._new_state(rule, parameter, slot) for slot in slots})
        steps = np.where(is_new, 1, 2).astype(np.float32)
        if rule.counts_steps:
            steps = np.array([state["step"].add_(1).item() for state in states], np.float32)

        written = [
            [p, *(s[slot] for slot in rule.slots)] for p, s in zip(parameters, states, strict=True)
        ]
        grads = [parameter.grad.jax() for parameter in parameters]
        seen = set(map(id, grads))

        def to_donate(tensor: Any) -> jax.Array:
            array = tensor.jax()
            array = jnp.copy(array) if id(array) in seen else array
            seen.add(id(array))
            return array

        old = [list(map(to_donate, row)) for row in written]
        shardings = tuple(tuple(array.sharding for array in row) for row in old)
        new_rows = _program(rule.update, shardings)(old, grads, steps, rule.numbers)
        for row, new_row in zip(written, new_rows, strict=True):
            for tensor, array in zip(row, new_row, strict=True):
                aliases.rebind(tensor, array)


def _is_compilable(group: dict[str, Any]) -> bool:
    with past_subclasses():
        is_ours = all(isinstance(p, MeshTensor) and not p.is_complex() for p in group["params"])
    return is_ours and not group.get("differentiable")


def _share_memory(groups: list[dict[str, Any]]) -> bool:
    """Then each update has to see the one before."""
    linked = [p for group in groups for p in group["params"] if aliases.known(p)]
    return is_any_shared(linked, linked)


@lru_cache(maxsize=64)
def _program(update: Callable[..., Any], shardings: tuple[Any, ...]) -> Callable[..., Any]:
    def step(rows: Any, grads: Any, steps: jax.Array, numbers: dict[str, float]) -> Any:
        new = []
        for number, (row, grad) in enumerate(zip(rows, grads, strict=True)):
            wide = [x.astype(jnp.promote_types(x.dtype, jnp.float32)) for x in (grad, *row)]
            cast = {name: jnp.asarray(value, wide[0].dtype) for name, value in numbers.items()}
            results = update(steps[number].astype(wide[0].dtype), *wide, **cast)
            new.append(tuple(x.astype(old.dtype) for x, old in zip(results, row, strict=True)))
        return tuple(new)

    return jax.jit(step, donate_argnums=0, out_shardings=shardings)
