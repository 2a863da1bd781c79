"""Ties each op of a backward pass to the forward op of which it is the gradient.

JAX gives both the same source frames. Where a line runs many times, the arrays that the two share
tell which run it is.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from shardviz._core.tensor import TensorLayout
from shardviz._xla.flow.calls import OpCall
from shardviz._xla.flow.graph import HloValue
from shardviz._xla.flow.ops import OUR_GRAD

_TRANSPOSES = {
    "psum_scatter": "all_gather",
    "all_gather": "psum_scatter",
    "broadcast": "sum",
    "sum": "broadcast",
    "scatter-add": "gather",
    "pad": "slice",
    "concatenate": "split",
    "split": "concatenate",
    "dynamic_update_slice": "dynamic_slice",
}


class Ties(NamedTuple):
    forward: dict[OpCall, OpCall]
    unsharded: dict[OpCall, TensorLayout]
    """Where a gradient first has more copies than the array that it belongs to, that array."""


def tie(steps: Sequence[OpCall]) -> Ties:
    """Also names each gradient after the array that it belongs to."""
    at_site: dict[object, list[OpCall]] = defaultdict(list)
    for step in steps:
        if step.op.phase == "forward":
            at_site[step.op.site, step.op.modules].append(step)
    ties: Ties = Ties({}, {})
    gradients: set[HloValue] = set()
    unsharded: set[HloValue] = set()
    reached = max((step.position for step in steps), default=0)
    for step in steps:
        if step.op.phase == "forward" or step.op.is_recomputed or step.op.name == OUR_GRAD:
            continue
        candidates = at_site[step.op.site, step.op.modules]
        forward = max(candidates, key=lambda each: _likeness(step, each, reached), default=None)
        primal = None
        if forward:
            ties.forward[step] = forward
            reached = forward.position if _shares_array(step, forward) else reached
            primal = _primal(step, forward)
            if step.op.name == "matmul" == forward.op.name and _shares_array(step, forward):
                # A loss's gradient may be a forward op, once its multiplication by 1 is dropped.
                for value in {*step.inputs} - {*forward.inputs} - gradients:
                    if value.maker and value.maker.op is not None and forward.outputs[0].name:
                        value.name = _gradient_name(forward.outputs[0].name)
        for value in step.outputs:
            inherited = next((each.name for each in step.inputs if each in gradients), "")
            is_new = primal and primal.name and (step.op.name != "add" or not inherited)
            value.name = _gradient_name(primal.name) if primal and is_new else inherited
            gradients.add(value)
            copies = value.placement.copies
            if primal and value.shape == primal.shape and copies > primal.placement.copies > 0:
                if unsharded.isdisjoint(step.inputs) and not value.layout.is_tiny:
                    ties.unsharded[step] = primal.layout
                unsharded.add(value)
            elif not primal and not unsharded.isdisjoint(step.inputs):
                unsharded.add(value)
    return ties


def _gradient_name(name: str) -> str:
    return f"∂({name})" if " " in name else f"∂{name}"


def _shares_array(backward: OpCall, forward: OpCall) -> bool:
    return not {*backward.inputs}.isdisjoint((*forward.inputs, *forward.outputs))


def _likeness(backward: OpCall, forward: OpCall, reached: int) -> tuple[int, ...]:
    """`reached` is how far back the pass has come."""
    name = backward.op.name
    is_counterpart = forward.op.name == _TRANSPOSES.get(name, name)
    is_shared = _shares_array(backward, forward)
    has_primal = _primal(backward, forward) is not None
    is_ahead = forward.position <= reached
    return is_counterpart, is_shared, has_primal, is_ahead, forward.position


def _primal(backward: OpCall, forward: OpCall) -> HloValue | None:
    """The forward op's operand whose gradient this is. A matmul's may be yet to be transposed."""
    if not backward.outputs:
        return None
    shape = backward.outputs[0].shape
    fitting = [value for value in forward.inputs if sorted(value.shape) == sorted(shape)]
    return min(fitting, key=lambda v: (v in backward.inputs, v.shape != shape), default=None)
