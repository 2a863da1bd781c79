import contextlib
import runpy

import numpy as np
import pytest
import torch
import torchax
from peft import LoraConfig, PeftModel, get_peft_model
from peft.utils.hotswap import hotswap_adapter

import shardviz as sv
from support import llama

IDS = torch.arange(12).reshape(2, 6)


def base():
    return llama(num_hidden_layers=1)


def adapt(model, seed=1, **options):
    torch.manual_seed(seed)
    defaults = {"r": 8, "target_modules": ["q_proj", "down_proj"], "init_lora_weights": False}
    return get_peft_model(model, LoraConfig(**defaults | options)).eval()


def saved(folder, **options):
    """Another adapter, on CPU and on disk."""
    model = adapt(base(), seed=2, **options)
    model.save_pretrained(folder, save_embedding_layers=False)
    return model


def shardings(model):
    return {name: tensor.jax().sharding for name, tensor in model.state_dict().items()}


def assert_same_logits(model, on_cpu):
    with torch.no_grad():
        expected = on_cpu(IDS).logits
        with torchax.default_env():
            logits = model(IDS.to("jax")).logits.jax()
    np.testing.assert_allclose(logits, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("context", "options"),
    [
        (sv.keep_sharding, {}),
        (sv.keep_sharding, {"modules_to_save": ["norm"]}),
        (torchax.default_env, {}),
    ],
)
def test_adding_an_adapter_and_resharding(mesh, context, options):
    model = mesh.shard_model(base())
    with context():
        model = adapt(model, **options)
    mesh.shard_model(model)
    on_cpu = adapt(base(), **options)
    assert_same_logits(model, on_cpu)
    trained = [name for name, weight in model.named_parameters() if weight.requires_grad]
    assert trained == [name for name, weight in on_cpu.named_parameters() if weight.requires_grad]
    assert shardings(model) == shardings(mesh.shard_model(on_cpu))


@pytest.mark.parametrize("rank", [8, 4, 16])
def test_hot_swapping_from_disk(mesh, tmp_path, rank):
    model, on_cpu = mesh.shard_model(adapt(base())), saved(tmp_path, r=rank, lora_alpha=rank)
    before = shardings(model)
    with sv.keep_sharding():
        hotswap_adapter(model, tmp_path, "default")
    assert shardings(model) == before
    assert_same_logits(model, on_cpu)


def test_torchax_still_poses_as_an_accelerator():
    """Then peft would read onto a device that safetensors lacks, and pinning would fail."""
    original = runpy.run_path(torchax.device_module.__file__)
    assert original["is_available"]()


def test_loading_adapters_from_disk(mesh, tmp_path):
    model, on_cpu = mesh.shard_model(adapt(base())), saved(tmp_path)
    before = shardings(model)
    with sv.keep_sharding():
        model.load_adapter(tmp_path, "other")
        model.set_adapter("other")
        fresh = PeftModel.from_pretrained(mesh.shard_model(base()), tmp_path)
    assert before.items() <= shardings(model).items()
    assert_same_logits(mesh.shard_model(model), on_cpu)
    assert_same_logits(mesh.shard_model(fresh), on_cpu)


@pytest.mark.parametrize(
    ("safe_merge", "options"), [(False, {}), (True, {}), (False, {"use_dora": True})]
)
def test_merging(mesh, safe_merge, options):
    model, on_cpu = mesh.shard_model(adapt(base(), **options)), adapt(base(), **options)
    before = shardings(model)
    with sv.keep_sharding():
        model.merge_adapter(safe_merge=safe_merge)
    assert shardings(model) == before
    assert_same_logits(model, on_cpu)
    with sv.keep_sharding():
        model.unmerge_adapter()
    assert shardings(model) == before
    assert_same_logits(model, on_cpu)
    with sv.keep_sharding():
        merged = model.merge_and_unload(safe_merge=safe_merge)
    assert shardings(merged) == shardings(mesh.shard_model(base()))
    assert_same_logits(merged, on_cpu)


def other_weights():
    model = adapt(base(), seed=2)
    with torch.no_grad():
        for weight in model.parameters():
            weight.mul_(1.5)
    return model


@pytest.mark.parametrize("devices", [0, 1, 8])
def test_load_state_dict(mesh, devices):
    model, source = mesh.shard_model(adapt(base())), other_weights()
    if devices:
        sv.Mesh({"x": devices}, sv.SingleAxisSharder("x", devices, True)).shard_model(source)
    before, state = shardings(model), source.state_dict()
    with sv.keep_sharding():
        model.load_state_dict(state)
    assert shardings(model) == before
    assert model.lm_head.weight is model.get_input_embeddings().weight
    assert_same_logits(model, other_weights())


def test_assign_takes_the_sources_tensors_until_the_model_is_sharded_again(mesh):
    model = mesh.shard_model(adapt(base()))
    before = shardings(model)
    with sv.keep_sharding():
        model.load_state_dict(other_weights().state_dict(), assign=True)
    assert all(weight.device.type == "cpu" for weight in model.parameters())
    assert shardings(mesh.shard_model(model)) == before
    assert_same_logits(model, other_weights())


def test_writing_through_a_state_dict(mesh):
    model, on_cpu = mesh.shard_model(base()), base()
    before = shardings(model)
    for each, context in [(model, sv.keep_sharding), (on_cpu, contextlib.nullcontext)]:
        with context():
            each.state_dict()["model.layers.0.mlp.up_proj.weight"].zero_()
    assert shardings(model) == before
    assert_same_logits(model, on_cpu)
