import copy
import dataclasses
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torchax
from flax import nnx
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from torch import nn
from torchax import mesh_util
from torchax.interop import JittableModule
from transformers import AutoModelForCausalLM

import shardviz as sv
from support import SMOLLM, bytes_by_jax, jax_mesh, llama, put


@pytest.mark.parametrize(
    "path",
    [
        *("Mesh.__init__", "Mesh.fsdp_mesh", "Mesh.shard_model"),
        *("SingleAxisSharder.__init__", "SingleAxisSharder.__call__"),
    ],
)
def test_signatures_are_torchaxs(path):
    def parameters(module):
        owner, name = path.split(".")
        return list(inspect.signature(getattr(getattr(module, owner), name)).parameters)

    assert parameters(sv)[: len(parameters(mesh_util))] == parameters(mesh_util)


@pytest.mark.parametrize("shape", [(), (8,), (3, 16), (3, 5), (16, 8)])
def test_single_axis_sharder_agrees_with_torchaxs(shape):
    tensor = torch.empty(shape)
    expected = mesh_util.SingleAxisSharder("x", 8, True)("w", tensor)
    assert sv.SingleAxisSharder("x", 8, True)("w", tensor) == expected


def test_unshardable_is_an_assertion_error_that_helps():
    with pytest.raises(AssertionError, match=r"w \(2\): no dimension .*replicate_unshardable"):
        sv.SingleAxisSharder("x", 8)("w", torch.empty(2))


def test_axes_are_auto_unless_a_mesh_is_given():
    assert sv.Mesh({"data": 2, "model": 4}).jax_mesh.axis_types == (AxisType.Auto,) * 2
    explicit = jax_mesh(explicit=True, x=8)
    assert sv.Mesh(explicit).shard_model(jnp.ones(8)).sharding.mesh == explicit


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (({"x": 16},), r"ensure_devices\(16\)"),
        (({"x": 0},), "'x' has size 0"),
        (({"x": 2.0},), "whole number"),
        (({1: 2},), "string"),
        (({},), "axis sizes"),
        ((8,), "axis sizes"),
        (({"x": 2}, "x"), "callable"),
        (({"x": 2, "y": 2},), "no sharder"),
    ],
)
def test_bad_meshes(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sv.Mesh(*arguments).shard_model(jnp.ones(8))


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(16, 8, dtype=torch.bfloat16)
        self.head = nn.Linear(8, 16, bias=False)
        self.head.weight = self.embed.weight
        self.frozen = nn.Parameter(torch.randn(8, 16).T, requires_grad=False)
        self.frozen.marker = "kept"
        self.register_buffer("mask", torch.rand(8) > 0.5, persistent=False)
        self.register_buffer("scale", torch.tensor(2.0, dtype=torch.float16))
        self.plain = torch.randn(8).to(torch.float8_e4m3fn)
        self.nested = {"pair": (torch.arange(8, dtype=torch.int16), [torch.ones(8)])}


@pytest.mark.parametrize("inside_env", [False, True])
def test_shard_model_keeps_everything(request, inside_env):
    model = Awkward()
    original = copy.deepcopy(model)
    if inside_env:
        request.getfixturevalue("env")
    assert sv.Mesh.fsdp_mesh().shard_model(model) is model
    assert model.head.weight is model.embed.weight
    assert [p.requires_grad for p in model.parameters()] == [False, True]
    assert list(model.state_dict()) == list(original.state_dict())
    assert model.frozen.marker == "kept"
    for pick in (
        *(lambda m: m.head.weight, lambda m: m.frozen, lambda m: m.mask, lambda m: m.scale),
        *(lambda m: m.plain, lambda m: m.nested["pair"][0], lambda m: m.nested["pair"][1][0]),
    ):
        after, before = pick(model), pick(original)
        assert (after.dtype, len(after.jax().devices())) == (before.dtype, 8)
        assert isinstance(after, nn.Parameter) == isinstance(before, nn.Parameter)
        assert np.asarray(after.jax(), np.float32).tolist() == before.float().tolist()


def test_shards_come_straight_from_the_host_and_are_copies():
    model = nn.Linear(64, 64)
    original = model.weight
    with jax.transfer_guard_device_to_device("disallow_explicit"):
        sv.Mesh.fsdp_mesh().shard_model(model)
    original.data.zero_()
    assert np.asarray(model.weight.jax()).all()


def test_second_call_reshards_the_same_parameters():
    model = sv.Mesh.fsdp_mesh().shard_model(nn.Linear(8, 8, bias=False))
    weight = model.weight
    sv.Mesh({"a": 2, "b": 2}).shard_model(model, lambda name, shape: P("b", "a"))
    assert model.weight is weight
    assert sv.layout(model).device_nbytes == dict.fromkeys(range(4), 64)


def test_torchax_jittable_module_runs_on_the_new_shards():
    wrapped = sv.Mesh.fsdp_mesh().shard_model(JittableModule(nn.Linear(8, 8)))
    assert wrapped.params["weight"] is wrapped._model.weight
    assert wrapped.params["weight"].jax().sharding.spec == P("fsdp", None)


def test_one_error_names_every_bad_spec_and_nothing_moves():
    specs = {"a": P("x"), "b": P("z"), "c": P("x", "x"), "d": P(None, None, "x"), "e": None}
    model = nn.ParameterDict({name: torch.ones(2, 8) for name in ["fine", *specs]})
    before = dict(model)
    with pytest.raises(sv.ShardingError) as raised:
        sv.Mesh({"x": 8}, lambda name, _: specs.get(name, P())).shard_model(model)
    assert str(raised.value).splitlines() == [
        "Can't shard 5 tensors on the mesh x=8. Nothing was changed.",
        "  a (2 × 8): dimension 0 of size 2 doesn't divide by x=8; "
        'P(None, "x") would work, as would an axis of size 1 or 2, or a size of 8',
        "  b (2 × 8): P(\"z\", None) names the axis 'z', but the mesh has only 'x'",
        '  c (2 × 8): P("x", "x") uses the axis \'x\' twice; each can be used only once',
        '  d (2 × 8): P(None, None, "x") has 3 entries for 2 dimensions; give at most 2',
        "  e (2 × 8): the sharder returned None, not a PartitionSpec; P() replicates",
    ]
    assert all(model[name] is before[name] for name in before)


@pytest.mark.parametrize(
    ("tensor", "cause"),
    [
        (torch.empty(8, device="meta"), "no data"),
        (torch.tensor([2**40]), "don't fit int32"),
        (torch.eye(8).to_sparse(), "sparse"),
    ],
)
def test_unmovable_tensors_leave_the_model_untouched(tensor, cause):
    model = nn.Linear(8, 8)
    model.bad = tensor
    with pytest.raises(sv.ShardingError, match=f"bad: .*{cause}"):
        sv.Mesh.fsdp_mesh().shard_model(model)
    assert type(model.weight) is nn.Parameter


def test_float64_is_not_narrowed_in_silence():
    with pytest.warns(UserWarning, match="weight is stored as float32.*jax_enable_x64"):
        sv.Mesh.fsdp_mesh().shard_model(nn.Linear(8, 8, bias=False, dtype=torch.float64))


def test_pytree_comes_back_new_with_its_ties():
    shared = put((8, 8), None, "model")
    tree = {"a": shared, "b": [shared, np.ones(8, np.int8), torch.ones(8), "text", None]}
    new = sv.Mesh.fsdp_mesh().shard_model(tree)
    assert tree["a"] is shared
    assert new["a"] is new["b"][0]
    assert new["b"][3:] == ["text", None]
    assert [t.shard_shape for t in sv.layout(new).values()] == [(1, 8), (1,), (1,)]


def test_a_container_that_cannot_be_rebuilt_is_refused():
    box = dataclasses.make_dataclass("Box", ["w"])(jnp.ones(8))
    with pytest.raises(sv.ShardingError, match="w: its container is not a pytree"):
        sv.Mesh.fsdp_mesh().shard_model(box)


def test_nnx_module():
    model = nnx.Sequential(nnx.Linear(8, 16, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(1)))
    model.eval()
    expected = model(jnp.ones(8))
    assert sv.Mesh.fsdp_mesh().shard_model(model) is model
    assert sv.layout(model)["layers.0.kernel"].shard_shape == (1, 16)
    np.testing.assert_allclose(model(jnp.ones(8)), expected, atol=1e-5)


def test_sharded_llama_gives_cpu_logits():
    model, tokens = llama(), torch.arange(12).reshape(2, 6)
    expected = model(tokens).logits.detach()
    sv.Mesh.fsdp_mesh().shard_model(model)
    with torchax.default_env(), torch.no_grad():
        np.testing.assert_allclose(model(tokens.to("jax")).logits.jax(), expected, atol=1e-5)


def test_pretrained_smollm():
    model = sv.Mesh.fsdp_mesh().shard_model(AutoModelForCausalLM.from_pretrained(SMOLLM))
    layout = sv.layout(model)
    tensors = [*model.parameters(), *model.buffers()]
    assert layout.device_nbytes == bytes_by_jax(tensor.jax() for tensor in tensors)
    assert layout["lm_head.weight"].shard_shape == (6144, 576)
    assert "model.layers.0–29 30 identical layers" in str(layout)


def test_move_changes_nothing_after_a_wrong_name_or_spec(mesh):
    model = mesh.shard_model(llama())
    before = sv.layout(model)
    with pytest.raises(ValueError, match=r"No tensor is called 'lm_heed\.weight'"):
        sv.move(model, {"*.q_proj.weight": (), "lm_heed.weight": ()})
    with pytest.raises(sv.ShardingError, match=r"(?s)model\.norm\.weight.*nope"):
        sv.move(model, {"*.q_proj.weight": (), "model.norm.weight": ("nope",)})
    assert not sv.diff(before, model)
