"""Small programs for the TPU's compiler, with what a count by hand says of each."""

import gzip
import json
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

import shardviz as sv
from shardviz._xla.compat.hlo_dump import Dump, Refusal

DUMPS = Path(__file__).parent / "dumps"
WIDTH, UNITS, LAYERS = 1024, 4096, 3


class Case(NamedTuple):
    """The gradient of a few two-matrix layers, under FSDP over data and Megatron over model."""

    chip: str
    data: int
    model: int
    tokens: int
    scanned: bool = True

    @property
    def sizes(self):
        return {"data": self.data, "model": self.model}

    @property
    def flops(self):
        """Six products a layer. Unrolled, the first layer's input needs no gradient."""
        products = 6 * LAYERS - (not self.scanned)
        return products * 2 * self.tokens * WIDTH * UNITS // (self.data * self.model)

    @property
    def matrix(self):
        """The bytes of a weight once FSDP has gathered it."""
        return 2 * WIDTH * UNITS // self.model

    @property
    def activation(self):
        return 2 * self.tokens * WIDTH // self.data

    @property
    def by_hand(self):
        return {
            ("all-gather", ("data",)): 4 * LAYERS * self.matrix,
            ("reduce-scatter", ("data",)): 2 * LAYERS * self.matrix // self.data,
            ("all-reduce", ("model",)): 2 * LAYERS * self.activation,
        }

    def trace(self, mesh=None):
        mesh = mesh or sv.Mesh.for_chip(self.chip, self.sizes)

        def hold(x, *spec):
            return jax.lax.with_sharding_constraint(x, jax.NamedSharding(mesh.jax_mesh, P(*spec)))

        def shape(dims, *spec):
            sharding = jax.NamedSharding(mesh.jax_mesh, P(*spec))
            return jax.ShapeDtypeStruct(dims, jnp.bfloat16, sharding=sharding)

        def layer(x, weights):
            hidden = hold(jnp.tanh(x @ weights["up"]), "data", "model")
            return hold(hidden @ weights["down"], "data"), None

        def loss(weights, x):
            if self.scanned:
                x, _ = jax.lax.scan(layer, x, weights)
            for each in () if self.scanned else weights:
                x, _ = layer(x, each)
            return jnp.square(x.astype("float32")).sum()

        stack, whole = (LAYERS,) * self.scanned, (None,) * self.scanned
        weights = {
            "up": shape((*stack, WIDTH, UNITS), *whole, "data", "model"),
            "down": shape((*stack, UNITS, WIDTH), *whole, "model", "data"),
        }
        weights = weights if self.scanned else [weights] * LAYERS
        return sv.trace(sv.grad(loss), weights, shape((self.tokens, WIDTH), "data"))


CASES = {
    "fused": Case("v5p", 2, 4, 2**16),
    "sparse-cores": Case("v7x", 4, 2, 2**12),
    "overlapped": Case("v5e", 8, 1, 2**16, scanned=False),
    "refused": Case("v5e", 2, 4, 2**21),
}


def by_kind(collectives):
    moved = Counter()
    for each in collectives:
        moved[each.kind, each.axes] += each.total_nbytes
    return dict(moved)


def saved_dump(name):
    saved = json.loads(gzip.decompress((DUMPS / f"{name}.json.gz").read_bytes()))
    refusal = saved.pop("outcome")
    return Dump(refusal and Refusal(*refusal), **saved)
