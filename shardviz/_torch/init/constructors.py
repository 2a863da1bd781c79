"""Runs a torch model's constructor, and makes each of its tensors in shards."""

import contextlib
from collections.abc import Callable, Iterator
from numbers import Integral
from typing import Any

import jax
import numpy as np
import torch
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding

from shardviz._compat import torch_modes
from shardviz._core import words
from shardviz._core.errors import ShardingError
from shardviz._core.placement import META
from shardviz._inspect.inspection import inspect
from shardviz._inspect.read.leaves import leaves
from shardviz._inspect.read.objects import Found
from shardviz._sharding import arrays, moving
from shardviz._sharding.sharders.assignment import Sharder
from shardviz._torch.init.deferred import Deferred
from shardviz._torch.init.evaluation import Evaluator
from shardviz._torch.init.formulas import Unreproducible
from shardviz._torch.init.recording import recording

_USUAL_FIX = "Initialise it another way, or build the model on the CPU and use shard_model."


def initialize(build: Callable[[], Any], mesh: Mesh, sharder: Sharder, seed: int | None) -> Any:
    evaluator = Evaluator(mesh)
    with torch_modes.without_modes():
        try:
            with _seeded(seed, mesh), recording(evaluator):
                model = build()
        except Unreproducible as error:
            raise _refusal(f"the constructor: {error}") from error
        except RuntimeError as error:
            if not torch_modes.is_refused_subclass(error):
                raise
            raise _refusal("the constructor makes a lazy or other subclass of Tensor") from error
        if not isinstance(model, torch.nn.Module):
            raise TypeError(
                f"Expected the constructor to give a torch.nn.Module, not {type(model).__name__}, "
                "since it uses torch. A JAX constructor must do without."
            )
        if not leaves(model):
            return model
        to = moving.destinations(inspect(model), mesh, sharder)
        made = [_make(model, *pair, evaluator) for pair in zip(to.found, to.shardings, strict=True)]
        return to.install(model, made)


def _make(model: Any, tensor: Found, sharding: NamedSharding, evaluator: Evaluator) -> jax.Array:
    name = words.printable(tensor.layout.name)
    if tensor.layout.placement == META:
        raise _refusal(
            f"{name}: it is lazy or on the meta device, so it has no values",
            "Give lazy modules their sizes, and don't pass device='meta'.",
        )
    if not isinstance(tensor.value, Deferred):  # it was passed to the constructor
        return arrays.move(moving.source_arrays(model, [tensor])[0], sharding)
    try:
        return evaluator.in_shards(name, tensor.value.read(), sharding)
    except Unreproducible as error:
        raise _refusal(f"{name}: {error}") from None


def _refusal(problem: str, fix: str = _USUAL_FIX) -> ShardingError:
    return ShardingError.listing("Can't make this model in shards.", [f"{problem}. {fix}"])


@contextlib.contextmanager
def _seeded(seed: int | None, mesh: Mesh) -> Iterator[None]:
    if seed is None and mesh.is_multi_process:
        # Each process has its own generator, and copies of a shard must agree.
        seed = int(multihost_utils.broadcast_one_to_all(np.int32(torch.randint(2**31, ()).item())))
    if seed is None:
        yield
        return
    if not isinstance(seed, Integral):
        raise TypeError(f"seed must be an integer or None, not {seed!r}.")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(seed))
        yield
