"""Finds what an example costs a model: from its forward pass if it has one, or else by a guess."""

import math
import re
import sys
from dataclasses import replace
from typing import Any

import jax

from shardviz._compat import flax_internals
from shardviz._core import words
from shardviz._core.jobs import Job, Serving
from shardviz._core.types import ITEMSIZES, is_float
from shardviz._inspect.read.leaves import Modules, leaves
from shardviz._models.members import is_torch_module
from shardviz._planner.blueprints import (
    Blueprint,
    described_model,
    is_bare_weights,
    is_description,
    is_weight,
)
from shardviz._planner.passes.assumed import guess
from shardviz._planner.passes.samples import EXAMPLES, Pass, SampleCall, Stand, call_like
from shardviz._planner.passes.summary import summarised
from shardviz._planner.workload import Workload

_COMPUTED_IN = ("bfloat16", "float16", "float32")


_POSITIONS = re.compile("pos|wpe|token_type|relative")


def work_of(module: Any, reason: str, shapes: Blueprint, job: Job, sample: Any) -> Workload:
    """The first two arguments are what `followed_module` gives."""
    is_serving, tensors = isinstance(job, Serving), shapes.snapshot.tensors
    largest = max(filter(is_weight, tensors), key=lambda tensor: tensor.nbytes, default=None)
    dtype = _computed_in(largest.dtype if largest else "")
    stands = {
        name: Stand(
            tensor.shape,
            _computed_in(tensor.dtype)
            if _is_multiplied(tensor.kind, tensor.dtype)
            else tensor.dtype,
            not is_serving and is_weight(tensor) and tensor.name not in shapes.frozen,
        )
        for tensor in tensors
        for name in tensor.names
    }
    call = None if sample is None else call_like(sample, job.length, dtype, is_serving)
    if module is None and call is not None:
        raise TypeError(f"sample= needs a torch or NNX module to run, and {reason}.")
    call = call or _usual_call(module, job, dtype)
    followed = None
    if module is not None and call is None:
        reason = "it was given no sample= to call the model with"
    elif call is not None:
        try:
            followed = _follow(module, stands, call)
        except Exception as error:  # a model's own code may raise anything
            cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]:.160}"
            if sample is not None:
                raise ValueError(
                    f"Can't follow {shapes.snapshot.title} on the shapes of sample= ({cause}). "
                    "Check the sample. If its length shows in more than its second dimension, as "
                    "in a square mask, make it as long as the job's, and give the job no length."
                ) from error
            reason = f"it fails on its usual input ({cause}), and sample= gave no other"
    tokens = call.tokens if call else job.length or 1
    if followed is None:
        followed = guess(shapes.structure, stands, tokens, ITEMSIZES[dtype], is_serving)
        said = f"No forward pass was followed, since {reason}. {followed.assumptions[0]}"
        followed = followed._replace(assumptions=(said,))
    first_names = {name: tensor.name for tensor in tensors for name in tensor.names}
    work = summarised(followed.graph, followed.results, EXAMPLES, first_names)
    notes = (*followed.assumptions, *_left_out(work, shapes, is_serving))
    return replace(
        work,
        tokens=tokens,
        itemsize=ITEMSIZES[dtype],
        is_prepared=followed.is_prepared,
        makes_last_logits=followed.makes_last_logits,
        assumptions=notes,
    )


def _computed_in(dtype: str) -> str:
    return dtype if dtype in _COMPUTED_IN else "float32" if dtype == "float64" else "bfloat16"


def _is_multiplied(kind: str, dtype: str) -> bool:
    return is_float(dtype) or (kind in ("parameter", "") and dtype[-4:] in ("int8", "int4"))


def followed_module(model: Any) -> tuple[Any, str]:
    """The module whose pass can be followed, or why there is none."""
    if is_description(model):
        if is_bare_weights(model):
            return None, "these weights come without a config"
        return described_model(model)[1], ""
    modules: Modules = {}
    leaves(model, modules)
    module = modules.get("")
    if is_torch_module(module) or (flax_internals.is_nnx_module(module) and callable(module)):
        return module, ""
    return None, "this is a tree of weights"


def _usual_call(module: Any, job: Job, dtype: str) -> SampleCall | None:
    if not (is_torch_module(module) and "transformers" in sys.modules):
        return None
    from shardviz._planner.compat import transformers_passes

    if (inner := transformers_passes.inner_model(module)) is None:
        return None
    inputs = transformers_passes.usual_inputs(inner, EXAMPLES, job.length)
    if inputs is None:
        name = "context" if isinstance(job, Serving) else "sequence"
        raise ValueError(f"The job needs the length of a sequence: give it {name}=.")
    if (job.length or 0) > (most := transformers_passes.most_positions(inner) or math.inf):
        raise ValueError(
            f"This model has {most:,} positions, so it can't take {job.length:,} tokens."
        )
    kwargs = {
        name: jax.ShapeDtypeStruct(shape, "int32" if is_integer else dtype)
        for name, (shape, is_integer) in inputs.items()
    }
    return SampleCall((), kwargs, job.length or 1, isinstance(job, Serving))


def _follow(module: Any, stands: dict[str, Stand], call: SampleCall) -> Pass:
    if is_torch_module(module):
        from shardviz._planner.passes.torch_pass import follow
    else:
        from shardviz._planner.passes.jax_pass import follow
    return follow(module, stands, call)


def _left_out(work: Workload, shapes: Blueprint, is_serving: bool) -> list[str]:
    used = {name for instances in work.layers.values() for names in instances for name in names}
    used |= set(work.rest_weights)
    matrices = [t for t in shapes.snapshot.tensors if is_weight(t) and len(t.shape) > 1]
    idle = [t for t in matrices if t.name not in used and not _POSITIONS.search(t.name)]
    notes = []
    if sum(t.nbytes for t in idle) > 0.02 * sum(t.nbytes for t in matrices):
        largest = max(idle, key=lambda tensor: tensor.nbytes).name
        count = words.count(len(idle), "weight")
        notes.append(f"No work is counted for {count} that the pass leaves out, such as {largest}.")
    if is_serving and not any(block.cache for block in work.layers):
        notes.append(
            "The model keeps no KV cache, so the times are for one pass, not for generating."
        )
    return notes
