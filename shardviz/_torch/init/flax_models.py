"""Makes a Flax linen module's variables in their shards."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
from flax.core import meta, unfreeze
from jax.sharding import Mesh

from shardviz._core.types import Tree
from shardviz._inspect.inspection import inspect
from shardviz._models.members import is_tensor
from shardviz._sharding import moving
from shardviz._sharding.jax_init import warn_of_whole_draws
from shardviz._sharding.sharders.assignment import Sharder
from shardviz._sharding.static_values import partition
from shardviz._torch.compat.torchax_state import latest_seeded_key
from shardviz._torch.runtime.modules.flax import FlaxModule, to_arrays


def initialize(
    flax_module: Any,
    sample_args: Sequence[Any],
    sample_kwargs: Mapping[str, Any] | None,
    mesh: Mesh,
    sharder: Sharder,
    seed: int | None,
) -> FlaxModule:
    if isinstance(flax_module, type) or not hasattr(flax_module, "init"):
        raise TypeError(
            f"initialize_flax_sharded takes a linen module such as nn.Dense(8), not "
            f"{flax_module!r:.60}. Give an NNX class to initialize_model_sharded."
        )
    args = tuple(sample_args) if isinstance(sample_args, list | tuple) else (sample_args,)
    samples, with_samples = partition(to_arrays((args, dict(sample_kwargs or {}))), is_tensor)
    inputs = jax.device_get(samples)

    def init(key: jax.Array, inputs: list[jax.Array]) -> Tree:
        args, kwargs = with_samples(inputs)
        return unfreeze(flax_module.init(key, *args, **kwargs))

    warn_of_whole_draws()
    key = latest_seeded_key() if seed is None else jax.random.key(seed)
    shapes = jax.eval_shape(init, key, inputs)
    to = moving.destinations(inspect(shapes), mesh, sharder)
    shardings = {id(t.value): s for t, s in zip(to.found, to.shardings, strict=True)}
    out_shardings = jax.tree.map(lambda shape: shardings[id(shape)], shapes)
    variables = jax.jit(init, out_shardings=out_shardings)(key, inputs)
    is_box = lambda value: isinstance(value, meta.Partitioned)  # noqa: E731
    unboxed = jax.tree.map(lambda v: v.value if is_box(v) else v, variables, is_leaf=is_box)
    return FlaxModule(flax_module, unboxed)
