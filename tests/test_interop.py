"""Views, calls and transforms, on sharded tensors and against CPU torch."""

import contextlib
import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torchax
import torchax.interop
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from torch.nn import functional

from shardviz import interop
from support import compilations, jax_mesh, pairs, run_python

MESH = jax_mesh(data=2, model=4)
X = torch.randn(4, 8, generator=torch.Generator().manual_seed(0))
W = torch.randn(8, 8, generator=torch.Generator().manual_seed(1))


def on(*spec):
    return NamedSharding(MESH, P(*spec))


def sharded(tensor, *spec):
    return interop.torch_view(jax.device_put(interop.jax_view(tensor), on(*spec)))


def values(tensor):
    return np.asarray(interop.jax_view(tensor))


def assert_close(actual, expected):
    np.testing.assert_allclose(values(actual), values(expected), rtol=1e-4, atol=1e-5, strict=True)


def loss(w, x):
    return torch.tanh(x @ w).square().sum()


def by_torch(function, w, *args):
    w = w.clone().requires_grad_()
    value = function(w, *args)
    return value, torch.autograd.grad(value, w)[0]


def modes():
    stack = torch.overrides._get_current_function_mode_stack()
    return stack, torch._C._len_torch_dispatch_stack(), torchax.default_env().enabled


def test_every_torchax_name_is_offered_with_its_arguments():
    theirs = {
        name: value
        for name, value in vars(torchax.interop).items()
        if getattr(value, "__module__", "") == "torchax.interop" and not name.startswith("_")
    }
    assert len(theirs) > 10
    for name, function in theirs.items():
        ours = inspect.signature(getattr(interop, name))
        assert list(ours.parameters) == list(inspect.signature(function).parameters), name


def test_transformers_is_not_imported():
    code = """
        import sys, torch
        from shardviz import interop
        interop.JittableModule(torch.nn.Linear(2, 2))(torch.ones(2))
        print("transformers" in sys.modules)
    """
    assert run_python(code) == "False\n"


def test_views_share_arrays_and_round_trip():
    array = jax.device_put(X.numpy(), on("data", "model"))
    tree = {"a": [array], "key": jax.random.key(0), "f": jnp.sin, "mesh": MESH, "class": dict}
    seen = interop.torch_view(tree)
    assert isinstance(seen["a"][0], torch.Tensor)
    back = interop.jax_view(seen)
    assert list(map(id, jax.tree.leaves(back))) == list(map(id, jax.tree.leaves(tree)))


@pytest.mark.parametrize("dtype", [jnp.float32, np.float32, jnp.dtype("float32")])
def test_every_spelling_of_a_dtype_converts(dtype):
    assert interop.torch_view(dtype) is torch.float32
    assert interop.jax_view(torch.bfloat16) == jnp.bfloat16


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool, torch.int64])
def test_cpu_tensors_are_copied(dtype):
    tensor = torch.ones(2, 3, dtype=dtype).T
    array = interop.jax_view(tensor)
    tensor.zero_()
    assert array.tolist() == [[1, 1]] * 3


def test_tensors_that_cannot_be_converted_say_why():
    with pytest.raises(ValueError, match="meta device"):
        interop.jax_view(torch.ones(2, device="meta"))
    with pytest.raises(ValueError, match="don't fit int32"):
        interop.jax_view(torch.tensor([2**40]))


CALLS = {
    "call_jax": lambda f, w, x: interop.call_jax(interop.jax_view(f), w, x=x),
    "call_torch": lambda f, w, x: interop.call_torch(f, *interop.jax_view((w, x))),
    "jit": lambda f, w, x: interop.jax_jit(f)(w, x=x),
    "wrap": lambda f, w, x: interop.wrap_jax_jit(f)(w, x),
    "grad": lambda f, w, x: interop.jax_value_and_grad(f)(w, x)[0],
    "checkpoint": lambda f, w, x: interop.gradient_checkpoint(f)(w, x),
    "loop": lambda f, w, x: interop.fori_loop(0, 2, lambda i, c: (c[0], f(w, c[0])), (x, 0.0))[1],
    "shard_map": lambda f, w, x: interop.jax_shard_map(
        f, {"mesh": MESH, "in_specs": P(), "out_specs": P()}
    )(w, x),
}


@pytest.mark.parametrize(("inside", "name"), pairs([False, True], CALLS))
def test_calls_match_torch_and_leave_the_environment_as_found(name, inside):
    expected, w = loss(W, X), sharded(W, None, "model")
    with torchax.default_env() if inside else contextlib.nullcontext():
        before = modes()
        assert_close(CALLS[name](loss, w, X), expected)
        with pytest.raises(ZeroDivisionError):
            CALLS[name](lambda w, x: (torch.rand_like(w), 1 / 0), w, X)
        assert modes() == before
    assert not isinstance(torchax.default_env().prng_key, jax.core.Tracer)


def noise(x):
    return x + torch.rand_like(x)


RANDOM = {
    "jit": interop.jax_jit(noise),
    "grad": lambda x: interop.jax_value_and_grad(lambda x: (x * noise(x)).sum())(x)[1],
    "checkpoint": interop.gradient_checkpoint(noise),
    "shard_map": interop.jax_shard_map(
        noise, {"mesh": MESH, "in_specs": P("data"), "out_specs": P("data")}
    ),
    "loop": lambda x: interop.fori_loop(0, 1, lambda i, x: noise(x), x),
}


@pytest.mark.parametrize("jitted", [False, True])
@pytest.mark.parametrize("name", RANDOM)
def test_random_ops_are_fresh_and_follow_the_seed(name, jitted):
    function = interop.jax_jit(RANDOM[name]) if jitted else RANDOM[name]
    x, env = sharded(torch.ones(2, 16), "data"), torchax.default_env()
    env.manual_seed(0)
    first, second = values(function(x)), values(function(x))
    assert len({*first.flat, *second.flat}) == 64
    assert not isinstance(env.prng_key, jax.core.Tracer)
    env.manual_seed(0)
    np.testing.assert_array_equal(values(function(x)), first)


def test_jaxs_own_transforms_leak_no_key():
    jax.jit(interop.jax_view(noise))(jnp.ones(4))
    assert not isinstance(torchax.default_env().prng_key, jax.core.Tracer)

    def scan_then_draw(x):
        return noise(interop.call_jax(jax.lax.map, noise, x))

    assert interop.jax_jit(scan_then_draw)(X).shape == X.shape


def test_loop_iterations_draw_apart():
    def shift(i, pair):
        return pair[1], torch.rand_like(pair[0])

    first, second = interop.fori_loop(0, 2, shift, (X, X))
    assert (values(first) != values(second)).all()


def test_checkpoint_recomputes_with_the_same_mask():
    def summed(x):
        dropped = interop.gradient_checkpoint(lambda x: functional.dropout(x) * x)(x)
        return dropped.sum(), dropped

    step = interop.jax_value_and_grad(summed, {"has_aux": True})
    (_, dropped), grad = step(sharded(torch.ones(4, 8), "data"))
    assert_close(grad, 2 * values(dropped))
    equations = jax.make_jaxpr(interop.jax_view(step))(jnp.ones(4)).eqns
    assert any(re.match("remat|checkpoint", equation.primitive.name) for equation in equations)


@pytest.mark.parametrize(
    "static", [{"static_argnums": 1}, {"static_argnums": (-2,)}, {"static_argnames": "act"}]
)
@pytest.mark.parametrize("in_shardings", [on("data"), (on("data"), on("data"))])
def test_jit_options_refer_to_the_users_arguments(static, in_shardings):
    options = {"in_shardings": in_shardings, "out_shardings": on(None, "model")} | static
    function = interop.jax_jit(lambda x, act, w: act(x @ w), options)
    result = function(X, torch.tanh, W)
    assert_close(result, torch.tanh(X @ W))
    assert result.jax().sharding == on(None, "model")
    with compilations() as compiled:
        function(X, torch.tanh, W)
    assert not compiled


@pytest.mark.parametrize("options", [{"donate_argnums": 1}, {"donate_argnames": ["b"]}])
def test_the_named_argument_is_donated(options):
    a, b = sharded(X, "data"), sharded(X, "data")
    interop.jax_jit(lambda a, b: a + b, options)(a, b)
    assert (a.jax().is_deleted(), b.jax().is_deleted()) == (False, True)


def test_gradient_options_refer_to_the_users_arguments():
    function = interop.jax_value_and_grad(
        lambda x, w: (loss(w, x), {"x": x}), {"argnums": 1, "has_aux": True}
    )
    (value, aux), grad = function(sharded(X, "data"), sharded(W, None, "model"))
    for actual, expected in zip((value, grad, aux["x"]), (*by_torch(loss, W, X), X), strict=True):
        assert_close(actual, expected)
    with pytest.raises(TypeError, match="must return a pair"):
        interop.jax_value_and_grad(loss, {"has_aux": True})(W, X)


def test_no_grad_stops_gradients_only_from_inside():
    def with_target(w, x):
        with torch.no_grad():
            target = (x @ w).sin()
        return (x @ w * target).sum()

    expected = by_torch(with_target, W, X)[1]
    with torch.no_grad():
        _, grad = interop.jax_value_and_grad(with_target)(sharded(W, "model"), X)
    assert_close(grad, expected)


def test_shard_map_sees_parts_and_can_reduce():
    def partial_product(x, w):
        assert (x.shape, w.shape) == ((2, 2), (2, 8))
        return interop.call_jax(jax.lax.psum, x @ w, "model")

    options = {"mesh": MESH, "in_specs": (P("data", "model"), P("model")), "out_specs": P("data")}
    assert_close(interop.jax_shard_map(partial_product, options)(X, W), X @ W)


def test_any_transform_can_be_wrapped():
    mapped = interop.wrap_jax_jit(loss, jax.vmap, {"in_axes": (None, 0)})
    assert_close(mapped(W, sharded(X, "data")), torch.stack([loss(W, row) for row in X]))


@pytest.mark.parametrize("name", ["jit", "grad", "checkpoint", "shard_map"])
def test_writes_to_arguments_reach_the_caller(name):
    def doubling(w, x):
        x.mul_(2)
        w.type_as(x.to(torch.bfloat16))  # which in torchax changes w
        return x.sum()

    w, x, host = sharded(W), sharded(X, "data"), X.clone()
    for target in (x, host):
        CALLS[name](doubling, w, target)
        assert_close(target, 2 * X)
    assert x.jax().sharding == on("data")
    assert_close(w, W)


@pytest.mark.parametrize("on_host", [False, True])
def test_autograd_follows_nested_results(on_host):
    @interop.j2t_autograd
    def parts(w, x, *, power):
        y = x @ w
        return {"list": [jnp.sin(y), y**power], "unused": y, "index": y.argmax()}

    w = (W.clone() if on_host else sharded(W, None, "model")).requires_grad_()
    result = parts(w, X, power=2)
    with torchax.default_env():
        (result["list"][0].sum() + result["list"][1].sum()).backward()
    assert_close(w.grad, by_torch(lambda w: ((X @ w).sin() + (X @ w) ** 2).sum(), W)[1])
    assert_close(result["index"], (X @ W).argmax())
