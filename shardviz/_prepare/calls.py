"""Runs a prepared module's programs, and joins their results to torch's autograd."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import torch

from shardviz._compat.torch_subclasses import keeps_graph
from shardviz._prepare import graph, programs
from shardviz._prepare.programs import Programs
from shardviz._prepare.tensors import IS_INNER, IS_ONE, Resident
from shardviz._records.types import Tree
from shardviz._runtime.host_tensors import HostTensors

NO_SEED = np.uint32(0)


@dataclass
class CompiledCall:
    """What is known of the calls that have the same settings and arguments."""

    programs: Programs
    constants: HostTensors
    is_random: bool | None = None


def outcome_of(
    call: CompiledCall, arrays: list[jax.Array], is_differentiated: bool
) -> tuple[Tree, Any]:
    """A model that draws nothing leaves torch's generator alone, as it would on the CPU."""
    state = torch.get_rng_state() if call.is_random is None else None
    seed = NO_SEED if call.is_random is False else np.uint32(torch.randint(2**32, ()).item())
    if is_differentiated:
        outcome, pullback = _differentiated(call.programs, arrays, seed)
    else:
        outcome, pullback = call.programs.plain(arrays, seed), None
    if state is not None and not call.is_random:
        call.is_random = False
        torch.set_rng_state(state)
    return outcome, pullback


def as_residents(
    result: Tree, pullback: Any, sources: list[torch.Tensor], inner: list[bool]
) -> Tree:
    outputs, structure = jax.tree.flatten(result)
    residents: list[Any] = list(map(Resident.of, outputs))
    if sources and (floats := [i for i, x in enumerate(outputs) if programs.is_float(x)]):
        recorded = graph.record(Resident.of, [residents[i] for i in floats], pullback, sources)
        for number, tensor in zip(floats, recorded, strict=True):
            residents[number] = tensor
            if inner[number]:
                setattr(tensor, IS_INNER, True)
    return jax.tree.unflatten(structure, residents)


def _differentiated(compiled: Programs, arrays: list[jax.Array], seed: Any) -> tuple[Tree, Any]:
    """The outcome, and its pullback."""

    def intact() -> list[jax.Array]:
        graph.require_unchanged(arrays)
        return arrays

    if not compiled.has_loss(arrays, seed):
        outcome, saved = compiled.forward(arrays, seed)
        return outcome, lambda grads: compiled.backward(saved, intact(), graph.cotangents(grads))
    outcome, found = compiled.with_gradients(arrays, seed)

    def pullback(grads: Any) -> Any:
        first, *others = graph.cotangents(grads)
        if first is None or any(other is not None for other in others):
            compiled.expects_loss = False  # the script differentiates more than the loss
            found.clear()
            return compiled.backward(compiled.forward(intact(), seed)[1], arrays, [first, *others])
        if not found:
            found.extend(compiled.with_gradients(intact(), seed)[1])
        own = found.copy()
        if not keeps_graph():
            found.clear()
        if vars(grads[0]).get(IS_ONE) is first and not found:
            return own
        return (programs.scaled if found else programs.scaled_in_place)(own, first)

    return outcome, pullback
