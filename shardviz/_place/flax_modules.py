"""Makes a Flax linen module's variables in shards, and wraps it as a torch module."""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import jax
import torch
import torchax
from flax.core import meta, unfreeze
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import Mesh

from shardviz._compat import torch_internals
from shardviz._place import models
from shardviz._place.specs import Sharder
from shardviz._place.torch_tensors import array_of, is_on_jax
from shardviz._read.leaves import is_tensor, is_torch
from shardviz._read.objects import inspect


def initialize(
    flax_module: Any,
    sample_args: Sequence[Any],
    sample_kwargs: Mapping[str, Any] | None,
    mesh: Mesh,
    sharder: Sharder,
    seed: int | None,
) -> "FlaxModule":
    if isinstance(flax_module, type) or not hasattr(flax_module, "init"):
        raise TypeError(
            f"initialize_flax_sharded takes a linen module such as nn.Dense(8), not "
            f"{flax_module!r:.60}. For an NNX module, use shard_model."
        )
    if seed is None:
        with torch_internals.plain_torch():
            seed = int(torch.randint(2**31, ()))
    args = tuple(sample_args) if isinstance(sample_args, list | tuple) else (sample_args,)
    samples, structure = jax.tree.flatten(_to_jax((args, dict(sample_kwargs or {}))))
    # Arrays become arguments, and flags such as train=False stay Python values.
    inputs = {i: jax.device_get(sample) for i, sample in enumerate(samples) if is_tensor(sample)}

    def init(key: jax.Array, inputs: dict[int, Any]) -> Any:
        args, kwargs = jax.tree.unflatten(structure, (dict(enumerate(samples)) | inputs).values())
        return unfreeze(flax_module.init(key, *args, **kwargs))

    key = jax.random.key(seed)
    shapes = jax.eval_shape(init, key, inputs)
    to = models.destinations(inspect(shapes), mesh, sharder)
    shardings = {id(t.value): s for t, s in zip(to.found, to.shardings, strict=True)}
    out_shardings = jax.tree.map(lambda shape: shardings[id(shape)], shapes)
    variables = jax.jit(init, out_shardings=out_shardings)(key, inputs)
    is_box = lambda value: isinstance(value, meta.Partitioned)  # noqa: E731
    unboxed = jax.tree.map(lambda v: v.value if is_box(v) else v, variables, is_leaf=is_box)
    return FlaxModule(flax_module, unboxed)


def _to_jax(tree: Any) -> Any:
    return jax.tree.map(lambda value: array_of(value) if is_torch(value) else value, tree)


def _to_torch(tree: Any) -> Any:
    env = torchax.default_env()
    with torch_internals.plain_torch():
        return jax.tree.map(
            lambda v: torchax.tensor.Tensor(v, env) if isinstance(v, jax.Array) else v, tree
        )


class FlaxModule(torch.nn.Module):
    """A linen module whose "params" are parameters, and whose other variables are buffers.

    In training mode it draws dropout keys and updates its buffers, unless the caller passes
    `rngs` or `mutable`.
    """

    def __init__(self, flax_module: Any, variables: Mapping[str, Any]) -> None:
        super().__init__()
        self.flax_module = flax_module
        self._paths = {}
        for path, tensor in _to_torch(flatten_dict(variables)).items():
            *parents, key = self._paths[path] = [str(part).replace(".", "_") for part in path]
            owner = reduce(_child, parents, self)
            parameters, buffers, _ = torch_internals.module_stores(owner)
            if path[0] == "params":
                with torch_internals.plain_torch():
                    parameters[key] = torch.nn.Parameter(tensor, tensor.is_floating_point())
            else:
                buffers[key] = tensor

    def _tensor(self, path: tuple[str, ...]) -> Any:
        *parents, key = self._paths[path]
        parameters, buffers, _ = torch_internals.module_stores(reduce(_child, parents, self))
        return parameters[key] if key in parameters else buffers[key]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        tensors = {path: self._tensor(path) for path in self._paths}
        variables, args, kwargs = _to_jax((unflatten_dict(tensors), args, kwargs))
        state = sorted(variables.keys() - {"params"})
        if self.training and "rngs" not in kwargs:
            kwargs["rngs"] = {"dropout": torchax.default_env().get_and_rotate_prng_key()}
        if not (self.training and state) or "mutable" in kwargs:
            return _to_torch(self.flax_module.apply(variables, *args, **kwargs))
        result, updated = self.flax_module.apply(variables, *args, mutable=state, **kwargs)
        for path, array in flatten_dict(updated).items():
            torch_internals.set_array(tensors[path], array)
        return _to_torch(result)

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """Moving to "jax" changes nothing, since the variables are there already."""
        targets = [str(target).partition(":")[0] for target in (*args, *kwargs.values())]
        if targets == ["jax"] and all(map(is_on_jax, self.parameters())):
            return self
        return super().to(*args, **kwargs)


def _child(module: Any, key: str) -> Any:
    children = torch_internals.module_stores(module)[2]
    if key not in children:
        children[key] = torch.nn.Module()
    return children[key]
