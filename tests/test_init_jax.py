"""JAX constructors make their arrays in shards, with the values that they would have had."""

import equinox as eqx
import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx

import shardviz as sv
from support import compilations, jax_mesh, run_python


class Tied(nnx.Module):
    def __init__(self, width, *, rngs):
        self.embed = nnx.Embed(128, width, rngs=rngs)
        self.up, self.down = nnx.Linear(width, 256, rngs=rngs), nnx.Linear(256, width, rngs=rngs)
        self.dropout, self.head = nnx.Dropout(0.1, rngs=rngs), self.embed


def from_key(key, width=64):
    table = jax.random.normal(key, (128, width))
    return {"embed": table, "head": table, "steps": jnp.zeros((), int), "name": "tiny"}


CONSTRUCTORS = {
    "nnx": lambda: (Tied, (64,), {"rngs": nnx.Rngs(0)}),
    "closure": lambda: (lambda: Tied(64, rngs=nnx.Rngs(0)), (), {}),
    "equinox": lambda: (eqx.nn.MLP, (64, 64, 256, 1), {"key": jax.random.key(1)}),
    "function": lambda: (from_key, (jax.random.PRNGKey(2),), {"width": 32}),
    "linen": lambda: (flax.linen.Dense(64).init, (jax.random.key(3), jnp.ones((1, 32))), {}),
}


def assert_same_values(made, expected):
    for ours, theirs in zip(*map(jax.tree.leaves, (made, expected)), strict=True):
        if not isinstance(theirs, jax.Array):
            assert ours == theirs
        elif jnp.issubdtype(theirs.dtype, jnp.floating):  # a compiler may merge two roundings
            np.testing.assert_allclose(ours, theirs, rtol=3e-7)
        else:
            assert ours.dtype == theirs.dtype
            assert (ours == theirs).all()


@pytest.mark.parametrize("kind", CONSTRUCTORS)
def test_values_ties_and_layouts_are_those_of_building_and_then_sharding(mesh, kind):
    build, args, kwargs = CONSTRUCTORS[kind]()
    made = mesh.initialize_model_sharded(build, args, kwargs)
    build, args, kwargs = CONSTRUCTORS[kind]()
    whole = build(*args, **kwargs)
    assert type(made) is type(whole)
    assert_same_values(made, whole)
    assert not sv.diff(mesh.shard_model(whole), made)
    assert sv.layout(made).max_device_nbytes < sv.layout(made).nbytes / 2


def test_a_generator_advances_and_can_be_used_afterwards(mesh):
    rngs, expected = nnx.Rngs(0), nnx.Rngs(0)
    for _ in range(2):
        made = mesh.initialize_model_sharded(Tied, (64,), {"rngs": rngs})
        assert_same_values(made, Tied(64, rngs=expected))
    assert len(nnx.Linear(2, 2, rngs=rngs).kernel[...].devices()) == 1
    made.dropout(jnp.ones(8))  # its count can be written to


@pytest.mark.parametrize("explicit", [False, True])
def test_annotations_come_before_the_meshs_sharder(explicit):
    def build():
        init = nnx.with_partitioning(nnx.initializers.normal(), (None, "x"))
        return nnx.Linear(64, 64, kernel_init=init, rngs=nnx.Rngs(0))

    mesh = sv.Mesh(jax_mesh(x=8, explicit=explicit), sv.SingleAxisSharder("x", 8))
    model = mesh.initialize_model_sharded(build)
    assert model.kernel[...].sharding == jax.NamedSharding(mesh.jax_mesh, jax.P(None, "x"))
    assert sv.layout(model)["bias"].shard_shape == (8,)


def test_torch_is_not_needed():
    printed = run_python("""
        import sys, jax, shardviz as sv
        sv.ensure_devices(8)
        made = sv.Mesh({"x": 8}).initialize_model_sharded(
            lambda key: {"w": jax.random.normal(key, (64, 4))}, [jax.random.key(0)]
        )
        print(made["w"].addressable_shards[0].data.shape, "torch" in sys.modules)
    """)
    assert printed.endswith("(8, 4) False\n")


def test_a_function_that_makes_a_torch_model_is_still_torchs(mesh):
    made = mesh.initialize_model_sharded(lambda: torch.nn.Linear(8, 8), seed=1)
    expected = mesh.initialize_model_sharded(torch.nn.Linear, (8, 8), seed=1)
    np.testing.assert_array_equal(made.weight.jax(), expected.weight.jax())


class Opaque:
    def __init__(self):
        self.w = jax.random.normal(jax.random.key(0), (8,))


OUTER = nnx.Rngs(0)


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (lambda: Tied(64, rngs=OUTER), {}, "Pass that in init_args"),
        (lambda: {"w": np.asarray(Opaque().w)}, {}, "reads an array's values"),
        (Opaque, {}, "not Opaque. Register"),
        (lambda: flax.linen.Dense(8), {}, "Pass its `init`"),
        (lambda: {"w": jnp.ones(8)}, {"seed": 0}, "seed= is for torch"),
        (lambda: {"w": jnp.ones(3)}, {"override_sharder": lambda *_: jax.P("data")}, r"w \(3\)"),
    ],
)
def test_what_cant_be_made_says_why_before_anything_is_computed(mesh, build, options, message):
    with compilations() as compiled, pytest.raises((TypeError, ValueError), match=message):
        mesh.initialize_model_sharded(build, **options)
    assert not compiled


def test_draws_that_arent_made_in_shards_give_a_warning(mesh):
    with jax.threefry_partitionable(False):
        with pytest.warns(UserWarning, match="jax_threefry_partitionable is off"):
            made = mesh.initialize_model_sharded(from_key, [jax.random.key(0)])
        assert_same_values(made, from_key(jax.random.key(0)))


def test_a_model_that_is_an_argument_keeps_its_layout():
    import optax

    mesh = sv.Mesh.fsdp_mesh()
    model = mesh.initialize_model_sharded(nnx.Linear, (64, 128), {"rngs": nnx.Rngs(0)})
    before = sv.layout(model)
    state = mesh.initialize_model_sharded(nnx.Optimizer, (model, optax.adam(1)), {"wrt": nnx.Param})
    assert not sv.diff(before, model)
    sv.check({"model": model, "optimizer": state})


def test_equinox_attention_keeps_its_heads_whole(mesh):
    import equinox

    attention = equinox.nn.MultiheadAttention(2, 512, key=jax.random.key(0))
    assert "model" not in str(
        sv.layout(mesh.shard_model(attention))["query_proj.weight"].placement.spec
    )
    cut = mesh.shard_model(attention, sv.RuleSharder({"query_proj.*": jax.P("model")}))
    assert "split-heads" in [finding.code for finding in sv.layout(cut).findings]
