import json
import os

import jax
import numpy as np
import pytest
import torch
import torchax
import transformers as hf
from safetensors.torch import load_file, save_file
from torch import nn

import shardviz as sv
from shardviz._models.configs import meta_model
from shardviz._sharding import stored_tensors
from support import SMOLLM, llama, llama_config


def assert_same_tensors(model, reference):
    def tensors(module):
        return dict([*module.named_parameters(), *module.named_buffers()])

    assert tensors(model).keys() == tensors(reference).keys()
    for name, tensor in tensors(model).items():
        np.testing.assert_array_equal(tensor.jax(), tensors(reference)[name].detach(), name)


@pytest.mark.parametrize("name", [SMOLLM, "distilbert/distilgpt2"])
def test_real_models_give_cpu_logits(mesh, name):
    tokens = torch.tensor([[464, 3139, 286, 4881, 318, 220], [40, 1101, 257, 3303, 2746, 11]])
    with torch.no_grad():
        reference = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        expected = reference(tokens).logits
    model = mesh.load_pretrained(name, dtype=torch.float32)
    assert sv.layout(model).max_device_nbytes < sv.layout(reference).nbytes / 4
    with torchax.default_env(), torch.no_grad():
        np.testing.assert_allclose(model(tokens.to("jax")).logits.jax(), expected, atol=2e-3)


def test_index_with_progress_inside_the_environment(mesh, tmp_path, capsys):
    reference = llama()
    reference.generation_config.max_new_tokens = 7
    reference.save_pretrained(tmp_path, max_shard_size="100KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    with torchax.default_env():
        model = mesh.load_pretrained(tmp_path, attn_implementation="eager")
    assert "Loading 100%" in capsys.readouterr().err
    assert model.generation_config.max_new_tokens == 7
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert (model.training, model.config._attn_implementation) == (False, "eager")
    assert_same_tensors(model, reference)


def test_dtype_casts_weights_but_not_computed_buffers(mesh, folder):
    layout = sv.layout(mesh.load_pretrained(folder / "model.safetensors", dtype="BF16"))
    assert {t.kind: t.dtype for t in layout.values()} == {
        "parameter": "bfloat16",
        "buffer": "float32",
    }


def test_no_matrix_is_read_whole(mesh, folder, monkeypatch):
    shares, read = [], stored_tensors.Stored.read

    def spy(source, index):
        part = read(source, index)
        if part.ndim > 1:
            shares.append(part.size / np.prod(source.shape))
        return part

    monkeypatch.setattr(stored_tensors.Stored, "read", spy)
    with jax.transfer_guard_device_to_device("disallow_explicit"):
        mesh.load_pretrained(folder)
    assert set(shares) == {1 / 8}


def test_the_model_is_built_without_weights(env):
    assert all(parameter.is_meta for parameter in meta_model(llama_config()).parameters())


SMALL = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 8,
}


@pytest.mark.parametrize(
    "build",
    [
        lambda: hf.MixtralForCausalLM(
            hf.MixtralConfig(**SMALL, num_local_experts=12, vocab_size=8)
        ),
        lambda: hf.ViTModel(hf.ViTConfig(**SMALL)),
        lambda: hf.BertForMaskedLM(hf.BertConfig(**SMALL, vocab_size=64)),
        lambda: hf.Gemma2ForCausalLM(hf.Gemma2Config(**SMALL, head_dim=4, vocab_size=64)),
    ],
)
def test_renamed_and_stacked_weights_and_computed_buffers(mesh, tmp_path, build):
    reference = build()
    reference.save_pretrained(tmp_path)
    assert_same_tensors(mesh.load_pretrained(tmp_path), reference)


def test_a_model_of_ones_own(mesh, tmp_path):
    def build():
        model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))
        model.register_buffer("table", torch.arange(8.0), persistent=False)
        return model

    reference = build()
    save_file(reference.state_dict(), tmp_path / "weights.safetensors")
    assert_same_tensors(mesh.load_pretrained(tmp_path, build), reference)


def test_missing_and_misshaped_weights_are_all_named(mesh, folder):
    weights = load_file(folder / "model.safetensors")
    del weights["model.norm.weight"]
    weights["model.embed_tokens.weight"] = torch.ones(3, 5)
    save_file(weights, folder / "other.safetensors")
    message = "tokens.weight: stored as 3 × 5, but the model needs 256 × 64\n.*norm.weight: missing"
    with pytest.raises(ValueError, match=message):
        mesh.load_pretrained(folder / "other.safetensors")


@pytest.mark.parametrize(("kept", "message"), [(-8, r"truncated.*model\.norm"), (20, "truncated")])
def test_truncated_file(mesh, folder, kept, message):
    file = folder / "model.safetensors"
    os.truncate(file, kept % file.stat().st_size)
    with pytest.raises(ValueError, match=message):
        mesh.load_pretrained(folder)


@pytest.mark.parametrize(("file", "message"), [("gone", "missing"), ("../x", "outside its folder")])
def test_bad_index(mesh, tmp_path, file, message):
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": file}}))
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        mesh.load_pretrained(tmp_path)


def test_no_checkpoint(mesh, tmp_path):
    with pytest.raises(FileNotFoundError, match="no safetensors file"):
        mesh.load_pretrained(tmp_path)
    with pytest.raises(FileNotFoundError, match="no file or folder"):
        mesh.load_pretrained(tmp_path / "typo")
