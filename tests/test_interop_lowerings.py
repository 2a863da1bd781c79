"""The ops that the runtime lowers itself, and whether torchax still needs that."""

import re
from collections import Counter

import jax
import pytest
import torch
import torchax
import torchax.interop
from torch import nn
from torch.nn import functional

import shardviz as sv
from shardviz import interop
from shardviz._torch.compat import torchax_hooks as shortcut
from support import llama
from test_interop import X, assert_close, sharded, values

IDS = torch.arange(24).reshape(4, 6)
PADDING = (torch.arange(6) >= torch.arange(4)[:, None]).long()
COLLECTIVE = r" (all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
Q, K, V = torch.randn(3, 2, 4, 5, 8, generator=torch.Generator().manual_seed(0))


def compile_and_count(function, *args):
    compiled = jax.jit(function).lower(*args).compile()
    return compiled, Counter(re.findall(COLLECTIVE, compiled.as_text()))


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_a_megatron_layer_costs_two_all_reduces(attention, padded):
    mesh = sv.Mesh({"data": 2, "model": 4}, sv.ParallelSharder(tensor="model"))
    inputs = {"input_ids": IDS} | ({"attention_mask": PADDING} if padded else {})

    def run(layers):
        model = llama(num_hidden_layers=layers, attn_implementation=attention)
        expected = model(**inputs).logits
        model = interop.JittableModule(mesh.shard_model(model))

        def forward(params, buffers, inputs):
            return model.functional_call("forward", params, buffers, **inputs).logits

        batch = {name: sharded(tensor, "data") for name, tensor in inputs.items()}
        args = interop.jax_view((model.params, model.buffers, batch))
        compiled, counts = compile_and_count(interop.jax_view(forward), *args)
        assert_close(compiled(*args), expected)
        return counts

    assert run(2) - run(1) == {"all-reduce": 2}


@pytest.mark.parametrize(
    "function",
    [lambda q, k: q @ k.mT, lambda q, k: functional.scaled_dot_product_attention(q, k, k)],
)
def test_torchax_still_gathers_heads(function):
    """When plain torchax moves nothing, drop the lowering of matmul, or of attention."""
    # With one example a device, the merged view happens to have a layout.
    args = [sharded(torch.cat([x, x]), "data", "model").jax() for x in (Q, K)]
    assert not compile_and_count(interop.jax_view(function), *args)[1]
    assert compile_and_count(torchax.interop.jax_view(function), *args)[1]


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True, "scale": 0.3},
        {"attn_mask": torch.ones(2, 1, 5, 5).tril(-1).bool()},  # the first query sees no key
        {"attn_mask": Q[:, :, :, :5]},
        {"enable_gqa": True},
        {"dropout_p": 1.0},
    ],
)
def test_attention_and_its_gradient_match_torch(options):
    heads = 2 if "enable_gqa" in options else 4
    options, mask = dict(options), options.get("attn_mask")
    options.pop("attn_mask", None)

    def loss(q, k, v, mask):
        result = functional.scaled_dot_product_attention(q, k, v, mask, **options)
        return result.square().sum(), result

    q, rest = Q.clone().requires_grad_(), (K[:, :heads], V[:, :heads], mask)
    value, expected = loss(q, *rest)
    step = interop.jax_jit(interop.jax_value_and_grad(loss, {"has_aux": True}))
    (_, result), grad = step(sharded(Q, "data", "model"), *rest)
    assert_close(result, expected)
    assert_close(grad, torch.autograd.grad(value, q)[0])


def test_attention_dropout_keeps_the_mean():
    ones = torch.ones(4, 64, 1)
    attend = interop.jax_jit(lambda x: functional.scaled_dot_product_attention(x, x, x, None, 0.25))
    result = values(attend(ones))
    assert result.mean() == pytest.approx(1, abs=0.02)
    assert result.std() == pytest.approx((1 / 3 / 64) ** 0.5, rel=0.25)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.BatchNorm2d(4, momentum=0.3),
        lambda: nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
        lambda: nn.InstanceNorm2d(4),
    ],
)
def test_norms_track_statistics_as_torch_does(make):
    truth, model = make(), interop.JittableModule(make())
    assert_close(model(sharded(Q, "data")), truth(Q))
    assert_close(model.eval()(K), truth.eval()(K))


def test_torchax_still_drops_running_statistics(env):
    """When it keeps them, drop the lowerings of batch_norm and instance_norm."""
    norm = nn.BatchNorm1d(8).to("jax")
    norm(X.to("jax"))
    assert not values(norm.running_mean).any()


def test_torchax_still_ignores_no_grad():
    def constant(x):
        with torch.no_grad():
            return x.sum()

    assert values(torchax.interop.jax_value_and_grad(constant)(sharded(X))[1]).all()


def test_torchax_still_leaks_its_key_and_forgets_that_it_is_enabled(env):
    """When it doesn't, most of _torch/compat/torchax_state.py can go."""
    with env:
        pass
    assert not env.enabled
    with env.override_property():
        jax.eval_shape(torchax.interop.jax_view(torch.rand_like), jax.numpy.ones(2))
        assert isinstance(env.prng_key, jax.core.Tracer)


def test_transformers_outputs_are_still_not_pytrees():
    """When they are, drop _torch/compat/transformers_trees.py."""
    from transformers.cache_utils import QuantizedCache
    from transformers.modeling_outputs import XVectorOutput

    assert jax.tree_util.all_leaves([XVectorOutput(), object.__new__(QuantizedCache)])


def test_the_shortcut_past_torchaxs_dispatch_changes_no_program(monkeypatch):
    model = interop.JittableModule(llama(num_hidden_layers=1))
    arrays, taken, run = interop.jax_view((model.params, model.buffers, IDS)), [], shortcut.run

    def program():
        forward = interop.jax_view(lambda *args: model.functional_call("forward", *args).logits)
        return jax.make_jaxpr(forward)(*arrays).pretty_print(name_stack=True)

    monkeypatch.setattr(shortcut, "run", lambda *args: taken.append(args) or run(*args))
    with_shortcut = program()
    monkeypatch.setattr(shortcut, "plain_lowering", lambda *_: None)
    assert program() == with_shortcut
    assert len(taken) > 20
