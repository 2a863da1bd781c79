"""A sharder's answers depend on the model and mesh in hand, however it is wrapped."""

import copy
import functools
import pickle
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P

import shardviz as sv
from support import llama

SIZES = {"data": 2, "model": 4}
NORM = {"model.norm.weight": P()}


class Holder:
    def __init__(self, sharder):
        self.sharder = sharder

    def __call__(self, name, shapedtype):
        return self.sharder(name, shapedtype)


def remade(shapedtype):
    return jax.ShapeDtypeStruct(shapedtype.shape, shapedtype.dtype)


WRAPPERS = {
    "lambda": lambda s: lambda name, shape: s(name, shape),
    "partial": functools.partial,
    "object": Holder,
    "rules": lambda s: sv.RuleSharder({}, default=s),
    "new shape object": lambda s: lambda name, shape: s(name, remade(shape)),
    "new spec object": lambda s: lambda name, shape: P(*s(name, shape)),
}


@settings(max_examples=40)
@given(
    st.lists(st.sampled_from(sorted(WRAPPERS)), min_size=1, max_size=3),
    st.sampled_from([1, 2, 3]),
    st.sampled_from([None, "model"]),
)
def test_wrapping_changes_no_spec_note_or_reason(wrappers, zero, tensor):
    def plan(sharder):
        return sv.plan(model, SIZES, sharder, optimizer="adam", dtype="bf16")

    with torch.device("meta"):
        model = llama(num_key_value_heads=2, num_hidden_layers=1)
    bare, inner = (sv.ParallelSharder("data", tensor, zero=zero) for _ in range(2))
    wrapped = functools.reduce(lambda sharder, name: WRAPPERS[name](sharder), wrappers, inner)
    sv.plan(llama(num_attention_heads=4), {"data": 3, "model": 2}, wrapped)
    assert plan(wrapped) == plan(bare)
    assert inner.reasons == bare.reasons
    assert bool(bare.reasons) == bool(tensor)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda s: s,
        lambda s: sv.RuleSharder({}, sv.RuleSharder(NORM, s)),
        lambda s: lambda name, shape: s(name, shape),
        lambda s: lambda name, shape: s(name.removeprefix("model."), shape),
        lambda s: lambda name, shape: sv.ParallelSharder("data", zero=1)(name, shape),
        lambda s: sv.RuleSharder({"*.q_proj.weight": P()}, s),
        lambda s: sv.RuleSharder({"*": P()}, lambda name, shape: s(name, shape)),
    ],
)
def test_llama_8b_under_zero_1_needs_31_gib(wrap):
    sharder = wrap(sv.ParallelSharder("data", zero=1))
    plan = sv.plan("llama-3.1-8b", {"data": 64}, sharder, optimizer="adam")
    assert round(plan.max_device_nbytes / 2**30, 1) == 31.3


@pytest.mark.parametrize(("zero", "gradient"), [(1, (16, 64)), (2, (16, 32)), (3, (16, 32))])
@pytest.mark.parametrize("outer", sorted(WRAPPERS))
def test_state_is_split_within_the_spec_that_a_rule_gives_its_weight(zero, gradient, outer):
    rules = sv.RuleSharder({"w": P("model")}, sv.ParallelSharder("data", zero=zero))
    shapes = {"w": jax.ShapeDtypeStruct((64, 64), "bfloat16")}
    plan = sv.plan(shapes, SIZES, WRAPPERS[outer](rules), optimizer="adam")
    assert {name: tensor.shard_shape for name, tensor in plan.items()} == {
        **{"w": (16, 64), "grads.w": gradient},
        **dict.fromkeys(["adam.mu.w", "adam.nu.w", "master.w"], (16, 32)),
    }
    sv.check(plan)


@pytest.mark.parametrize(
    ("rule", "weight", "moment"),
    [("*.w", (2, 8), (2, 4)), ("*.mu.*", (8, 8), (2, 8))],  # for a weight, and for state by name
)
@pytest.mark.parametrize("together", [False, True])
def test_live_state_under_a_rule(rule, weight, moment, together):
    params = {"layer": {"w": jnp.ones((8, 8))}}
    state = optax.adam(0.1).init(params)
    mesh = sv.Mesh(SIZES, sv.RuleSharder({rule: P("model")}, sv.ParallelSharder("data", zero=1)))
    placed = mesh.shard_model({"params": params, "state": state} if together else state)
    layout = sv.layout(placed if together else {"state": placed})
    assert layout["state.0.mu.layer.w"].shard_shape == moment
    assert not together or layout["params.layer.w"].shard_shape == weight


def test_a_default_that_knows_nothing_of_a_ruled_weight_is_no_obstacle():
    shapes = {"odd": jnp.ones((3, 3)), "w": jnp.ones((8, 8))}
    for default in (sv.SingleAxisSharder("data", 2), lambda name, _: {"w": P("data")}[name]):
        plan = sv.plan(shapes, SIZES, sv.RuleSharder({"odd": P()}, default), optimizer="adam")
        assert (plan["adam.mu.odd"].copies, plan["adam.mu.w"].copies) == (8, 4)


def test_a_wrapped_sharder_on_the_wrong_mesh_gives_one_error():
    sharder = WRAPPERS["lambda"](sv.ParallelSharder(tensor="tp"))
    with pytest.raises(sv.ShardingError, match=r"^ParallelSharder has tensor='tp'.*'model'\.$"):
        sv.plan(llama(), SIZES, sharder)


def test_a_wrapper_may_ask_about_one_layer_of_a_stack():
    inner = sv.ParallelSharder("data", "model")

    def stacked(name, shape):
        return P(None, *inner(name, jax.ShapeDtypeStruct(shape.shape[1:], shape.dtype)))

    plan = sv.plan({"mlp.down_proj.weight": jnp.ones((6, 8, 16))}, SIZES, stacked)
    assert plan["mlp.down_proj.weight"].shard_shape == (6, 4, 4)


def test_a_direct_call_answers_for_the_last_model_and_the_sharder_can_be_copied():
    sharder, name = sv.ParallelSharder(tensor="model"), "model.layers.0.self_attn.k_proj.weight"
    sv.plan(llama(num_key_value_heads=2), SIZES, sharder)
    for each in (sharder, copy.deepcopy(sharder), pickle.loads(pickle.dumps(sharder))):
        assert each(name, torch.empty(16, 64)) == P()
        assert each(name.replace("k_proj", "q_proj"), torch.empty(64, 64)) == P("model", None)


def test_one_sharder_serves_two_threads():
    sharder = WRAPPERS["lambda"](sv.ParallelSharder("data", "model", zero=1))
    meshes = ["data=2,model=16", "data=64,model=2"] * 2

    def plan(mesh):
        return sv.plan("llama-3.1-8b", mesh, sharder, optimizer="adam")

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(plan, meshes)) == list(map(plan, meshes))


@pytest.mark.parametrize("wrapper", ["cache", "thread"])
def test_the_kind_passes_a_cache_and_a_thread(wrapper):
    def needed(sharder):
        return sv.plan("llama-3.1-8b", {"data": 64}, sharder, optimizer="adam").max_device_nbytes

    zero = sv.ParallelSharder(fsdp="data", zero=1)
    with ThreadPoolExecutor(1) as pool:
        wrapped = {
            "cache": functools.cache(lambda name, shape: zero(name, shape)),
            "thread": lambda name, shape: pool.submit(zero, name, shape).result(),
        }[wrapper]
        assert needed(wrapped) == needed(sv.RuleSharder({}, default=wrapped)) == needed(zero)


def test_a_rule_for_the_state_decides_the_state():
    params = {"w": np.ones((8, 8), "float32")}
    tree = {"params": params, "opt_state": optax.adam(1.0).init(params)}
    rules = sv.RuleSharder({"opt_state.*": P()}, default=sv.ParallelSharder(fsdp="data", zero=1))
    assert sv.plan(tree, {"data": 4}, rules)["opt_state.0.mu.w"].copies == 4
