import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torchax.flax
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import shardviz as sv
from shardviz import interop

SIZES = {"data": 2, "model": 4}


def test_large_embedding_runs_trains_and_survives_to_jax(env):
    tokens = torch.tensor([[0, 99_999]])
    model = sv.Mesh.fsdp_mesh().initialize_flax_sharded(nn.Embed(100_000, 128), (tokens,))
    before = sv.layout(model)
    assert before["params.embedding"].shard_shape == (12_500, 128)
    assert sv.layout(torch.nn.Sequential(model).to("jax")[0]) == before
    table = np.asarray(model.params.embedding.jax())
    np.testing.assert_array_equal(model(tokens.to("jax")).jax(), table[tokens.numpy()])

    def loss(params):
        return torch.func.functional_call(model, params, tokens).sum()

    _, grads = interop.jax_value_and_grad(loss)(dict(model.named_parameters()))
    assert np.flatnonzero(grads["params.embedding"].jax()[:, 0]).tolist() == [0, 99_999]


def test_values_are_flaxs_own_on_any_mesh():
    x = jnp.ones((1, 8))
    expected = nn.Dense(16).init(jax.random.key(3), x)["params"]["kernel"]
    for mesh in (sv.Mesh.fsdp_mesh(), sv.Mesh(SIZES, sv.ParallelSharder("data", "model"))):
        model = mesh.initialize_flax_sharded(nn.Dense(16), (x,), seed=3).to("jax")
        np.testing.assert_allclose(model.params.kernel.jax(), expected, rtol=1e-6)
        assert sv.layout(model)["params.kernel"].copies == 1


def test_annotations_come_before_the_default_sharder_and_after_an_override():
    dense = nn.Dense(8, kernel_init=nn.with_partitioning(nn.initializers.ones, (None, "model")))

    def shards(mesh, **options):
        model = mesh.initialize_flax_sharded(dense, (jnp.ones((1, 8)),), **options)
        return [tensor.shard_shape for tensor in sv.layout(model).values()]

    by_data = sv.SingleAxisSharder("data", 2)
    assert shards(sv.Mesh(SIZES)) == [(8,), (8, 2)]
    assert shards(sv.Mesh(SIZES, by_data)) == [(4,), (8, 2)]
    assert shards(sv.Mesh(SIZES), override_sharder=by_data) == [(4,), (4, 8)]


def test_batch_statistics_and_dropout():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            return nn.Dropout(0.5, deterministic=not train)(nn.BatchNorm(not train)(x) + 1)

    x = torch.full((8, 8), 3.0)
    model = sv.Mesh.fsdp_mesh().initialize_flax_sharded(Net(), (x,), {"train": False})
    jitted = interop.JittableModule(model)
    assert not np.array_equal(model(x, train=True).jax(), jitted(x, train=True).jax())
    mean = dict(model.named_buffers())["batch_stats.BatchNorm_0.mean"]
    np.testing.assert_allclose(mean.jax(), 3 * (1 - 0.99**2), rtol=1e-4)


def test_torchaxs_flax_module_with_a_sharded_init(env):
    sharding = NamedSharding(sv.Mesh(SIZES).jax_mesh, P("model"))

    class Sharded(nn.Embed):
        def init(self, *args):
            return jax.jit(super().init, out_shardings=sharding)(*args)

    model = torchax.flax.FlaxNNModule(env, Sharded(64, 8), (torch.tensor([0]).to("jax"),))
    assert sv.layout(model.to("jax"))["_params.params.embedding"].shard_shape == (16, 8)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("key", ["sharding", "out_sharding"])
def test_nnx_annotations_are_read_from_an_abstract_model(key):
    class Layer(nnx.Module):
        def __init__(self):
            self.w = nnx.Param(jnp.ones((8, 8)), eager_sharding=False, **{key: (None, "model")})

    with jax.set_mesh(sv.Mesh(SIZES).jax_mesh):
        abstract = nnx.eval_shape(Layer)
    assert sv.layout(abstract)["w"].annotation == ((), ("model",))
    assert sv.layout(sv.Mesh(SIZES).shard_model(Layer()))["w"].shard_shape == (8, 2)


def test_not_a_linen_module():
    with pytest.raises(TypeError, match="linen module"):
        sv.Mesh.fsdp_mesh().initialize_flax_sharded(nn.Dense, ())
