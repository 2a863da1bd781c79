import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import shardviz as sv
from shardviz import interop
from support import Drawn, jax_mesh, llama, only, pairs, put

MESH = jax_mesh(x=8)
SPLIT = NamedSharding(MESH, P("x"))
KEPT = ["x", "-,x", "x", "-,x", "x,-", "x", "x"]


def specs(table, label):
    return [row["spec"] for row in table.records() if row["function"] == label]


def lost(table):
    return [(row["function"], row["transform"]) for row in table.records() if row["lost"]]


@pytest.fixture
def x():
    return put((8,), "x", mesh=MESH)


@pytest.mark.parametrize("jit", [False, True])
def test_the_table_of_plain_constrained_and_mapped_functions(x, jit):
    functions = {
        "plain": lambda a: 2 * a,
        "constrained": lambda a: jax.lax.with_sharding_constraint(2 * a, SPLIT),
        "mapped": jax.shard_map(lambda a: 2 * a, mesh=MESH, in_specs=P("x"), out_specs=P("x")),
    }
    table = sv.autodiff(functions, x, jit=jit)
    assert specs(table, "plain") == ["x", "-,x", "-", "-,-", "-,-", "x", "x"]
    assert specs(table, "constrained") == specs(table, "mapped") == KEPT
    assert lost(table) == [("plain", "grad"), ("plain", "jacrev"), ("plain", "jacfwd")]
    assert table["mapped", "grad"].shard_shape == (1,)
    assert len(Drawn(table.to_html()).grids["small"]) == 1 + 21

    namespace = {"sv": sv, "f": lambda a: (2 * a).sum(), "x": x}
    exec(table.findings[0].fix, namespace)
    assert namespace["grads"].sharding == SPLIT


def test_a_scalar_result_is_not_a_loss(x):
    table = sv.autodiff(jnp.sum, x)
    assert [transform for _, transform in lost(table)] == ["grad", "jacrev", "jacfwd", "vjp"]


def test_explicit_axes_keep_gradients_split():
    table = sv.autodiff({"f": lambda a: 2 * a}, put((8,), "x", mesh=jax_mesh(explicit=True, x=8)))
    assert table["f", "grad"].shard_shape == (1,)


def test_pytrees_and_further_arguments(x):
    table = sv.autodiff(
        {"f": lambda p, c, n: p["a"] ** n + c * p["b"]}, {"a": x, "b": x + 1}, 3.0, 2
    )
    assert [t.copies for t in table["f", "grad"].values()] == [1, 8]


def test_torch_functions(x):
    table = sv.autodiff({"sin": torch.sin, "twice": lambda a: 2 * a}, interop.torch_view(x))
    assert (table["sin", "grad"].copies, table["twice", "grad"].copies) == (1, 8)


def test_custom_partitioning_under_custom_rules(x):
    double = custom_partitioning(lambda a: 2 * a)
    double.def_partition(
        partition=lambda mesh, args, result: (mesh, lambda a: 2 * a, SPLIT, (SPLIT,)),
        infer_sharding_from_operands=lambda *_: SPLIT,
        sharding_rule="i -> i",
    )
    reverse, forward = jax.custom_vjp(lambda a: double(a)), jax.custom_jvp(lambda a: double(a))
    reverse.defvjp(lambda a: (double(a), None), lambda _, g: (double(g),))
    forward.defjvp(lambda p, t: (double(*p), 2 * t[0]))
    table = sv.autodiff({"vjp": reverse, "jvp": forward}, x, jit=True)
    assert table["vjp", "vjp"].shard_shape == table["jvp", "jvp"].shard_shape == (1,)
    with pytest.raises(KeyError, match="forward-mode"):
        table["vjp", "jvp"]
    assert "forward-mode" in Drawn(table.to_html()).text


def test_a_huge_jacobian_is_never_built():
    table = sv.autodiff(jnp.sin, put((2**20,), "x", mesh=MESH))
    reasons = {row["transform"]: row["reason"] for row in table.records() if row["reason"]}
    assert reasons == dict.fromkeys(["jacrev", "jacfwd"], "not built: it would take 4.0 TiB")


@pytest.mark.parametrize(
    ("name", "mode"),
    pairs(
        ["grad", "value_and_grad", "jacrev", "jacfwd"],
        ["eager", "jit", "torch", "torch jit", "explicit"],
    ),
)
def test_cures_give_jaxs_values_split_as_the_inputs(name, mode):
    mesh = jax_mesh(explicit=mode == "explicit", data=2, model=4)
    args = (put((4, 2), "model", mesh=mesh), 3.0, {"b": put((2, 4), "data", "model", mesh=mesh)})

    def f(a, scale, tree):
        y = (scale * a).sum() + (2 * tree["b"]).sum()
        return y if "grad" in name else {"y": y, "z": 2 * y}, a.sum()

    expected = getattr(jax, name)(f, (0, 2), has_aux=True)(*jax.device_get(args))
    cure = getattr(sv, name)(f, (0, 2), has_aux=True)
    if "torch" in mode:
        result = interop.jax_view(
            (interop.jax_jit(cure) if "jit" in mode else cure)(*interop.torch_view(args))
        )
    elif mode == "explicit":
        with jax.set_mesh(mesh):
            result = cure(*args)
    else:
        result = (jax.jit(cure) if mode == "jit" else cure)(*args)
    jax.tree.map(np.testing.assert_allclose, result, expected)
    derivatives = jax.tree.leaves(result[name == "value_and_grad"])
    shards = [only(derivative).shard_shape for derivative in derivatives]
    assert shards == [(1, 2), (1, 1)] * (1 if "grad" in name else 2)


@pytest.mark.parametrize("spec", [(), ("data",), ("model", "data"), (None, "model")])
@pytest.mark.parametrize("inside", [(), ("model",), (None, "data")])
def test_a_gradient_follows_its_input_whatever_the_function_prefers(spec, inside):
    x = put((8, 8), *spec)
    preferred = x.sharding.update(spec=P(*inside))
    gradient = sv.grad(lambda a: (jax.lax.with_sharding_constraint(a, preferred) ** 2).sum())
    assert not sv.diff(x, jax.jit(gradient)(x))


def test_a_gradient_over_part_of_an_axis():
    x, gradient = put((8, 64), "data", "model"), sv.grad(lambda y: (y * y).sum())
    np.testing.assert_allclose(
        jax.jit(lambda a: gradient(a.reshape(8, 2, 32)).reshape(8, 64))(x), 2 * x
    )


@pytest.mark.parametrize("jacobian", [sv.jacrev, sv.jacfwd])
def test_jitted_jacobians_under_explicit_axes(jacobian):
    if jacobian is sv.jacrev and jax.__version_info__ < (0, 8):
        pytest.skip("jax.jacrev itself fails under Explicit axes")
    mesh = jax_mesh(explicit=True, x=8)
    with jax.set_mesh(mesh):
        assert only(jax.jit(jacobian(lambda a: 2 * a))(put((8,), "x", mesh=mesh))).shard_shape == (
            8,
            1,
        )


def test_cures_compose_with_other_transforms():
    x, gradient = put((8, 8), "data"), sv.grad(lambda a: (a**3).sum())
    np.testing.assert_allclose(jax.jit(jax.vmap(gradient))(x), 3 * x**2)
    np.testing.assert_allclose(jax.jit(jax.grad(lambda a: gradient(a).sum()))(x), 6 * x)


def test_upstream_still_needs_layouts_tied(x):
    bare = jax.jit(jax.grad(lambda a: (2 * a).sum()))(x)
    assert sv.diff(x, bare), "JAX keeps gradients split: remove _sharding/compat/traced_layouts.py"


@pytest.mark.parametrize("jacobian", [sv.jacrev, sv.jacfwd])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_a_jacobians_input_dimensions_are_split(x, jacobian, wrap):
    result = wrap(jacobian(lambda a: 2 * a))(x)
    np.testing.assert_array_equal(result, 2 * np.eye(8))
    assert only(result).shard_shape == (8, 1)


@pytest.mark.parametrize(
    "optimizer",
    [optax.adafactor(0.1, min_dim_size_to_factor=2), optax.MultiSteps(optax.adamw(0.1), 2)],
)
def test_shardings_like_fits_any_optax_state(optimizer):
    params = {"w": put((8, 8), "data"), "inner": {"w": put((8, 8), None, "model")}}
    shardings = sv.shardings_like(jax.eval_shape(optimizer.init, params), params)
    for name, tensor in sv.layout(jax.jit(optimizer.init, out_shardings=shardings)(params)).items():
        expected = (8, 2) if name.endswith("inner.w") else (4, 8)
        assert tensor.shard_shape == (expected if tensor.shape == (8, 8) else tensor.shape)
        assert tensor.placement.device_count == 8


def test_shardings_like_needs_sharded_parameters():
    with pytest.raises(ValueError, match="w has no sharding to follow: it is on the host"):
        sv.shardings_like({}, {"w": np.ones(2)})


def test_fsdp_llama_keeps_every_gradient_and_moment():
    model = sv.Mesh.fsdp_mesh().shard_model(llama())
    params = interop.jax_view(dict(model.named_parameters()))
    tokens = put((8, 32), "fsdp", mesh=jax_mesh(fsdp=8), dtype=np.int32)

    @interop.jax_view
    def loss(params, tokens):
        return torch.func.functional_call(model, params, (tokens,)).logits.square().mean()

    optimizer = optax.adam(0.1)
    like = sv.shardings_like(jax.eval_shape(optimizer.init, params), params)
    state = jax.jit(optimizer.init, out_shardings=like)(params)
    grads = jax.jit(sv.grad(loss))(params, tokens)
    _, state = jax.jit(optimizer.update, out_shardings=(None, like))(grads, state)
    assert not any(sv.diff(params, tree) for tree in (grads, state[0].mu, state[0].nu))
    bare = jax.jit(jax.grad(loss))(params, tokens)
    assert sum(tensor.copies == 8 for tensor in sv.layout(bare).values()) > len(params) / 2
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), grads, bare)


class WithDropout(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.linear, self.dropout = nnx.Linear(64, 64, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.dropout(self.linear(x))


@pytest.mark.parametrize("jit", [nnx.jit, lambda f: f])
def test_our_grad_takes_an_nnx_model_with_dropout(jit):
    def loss(model):
        return model(jnp.ones((8, 64))).sum()

    model = sv.Mesh.fsdp_mesh().shard_model(WithDropout())
    grads, expected = jit(sv.grad(loss))(model), nnx.grad(loss)(WithDropout())
    np.testing.assert_allclose(grads.linear.kernel[...], expected.linear.kernel[...], rtol=1e-5)
    assert (
        sv.layout(grads)["linear.kernel"].placement == sv.layout(model)["linear.kernel"].placement
    )
