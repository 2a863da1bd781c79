"""`load_pretrained` gives what transformers' `from_pretrained` gives, or refuses with the cause."""

import json

import numpy as np
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import shardviz as sv
from support import llama, llama_config, pairs

SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 64}


def edit_config(folder, **changes):
    path = folder / "config.json"
    values = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({k: v for k, v in values.items() if v is not None}))


def edit_weights(folder, changes):
    path = folder / "model.safetensors"
    save_file(load_file(path) | changes, path, {"format": "pt"})


def assert_same_model(model, reference):
    def tensors(module):
        options = {"remove_duplicate": False}
        return dict([*module.named_parameters(**options), *module.named_buffers(**options)])

    def ties(named):
        return {frozenset(n for n, t in named.items() if t is tensor) for tensor in named.values()}

    ours, theirs = tensors(model), tensors(reference)
    assert ties(ours) == ties(theirs)
    for name, expected in theirs.items():
        if expected.is_floating_point():
            assert ours[name].dtype == expected.dtype, name
        actual = np.asarray(ours[name].jax()).astype("float64")
        np.testing.assert_array_equal(actual, expected.detach().double(), name)
    if reference.can_generate():
        ours, theirs = (m.generation_config for m in (model, reference))
        for key in ("eos_token_id", "num_beams", "max_length", "decoder_start_token_id"):
            assert getattr(ours, key) == getattr(theirs, key), key


def assert_loads_as_transformers_does(mesh, source, **options):
    model = mesh.load_pretrained(source, progress=False, **options)
    assert_same_model(model, type(model).from_pretrained(source, **options))
    return model


def test_flan_t5_keeps_the_head_that_its_config_calls_tied(mesh):
    model = assert_loads_as_transformers_does(mesh, "google/flan-t5-small")
    assert model.lm_head.weight is not model.shared.weight
    assert "lost-tie" not in [finding.code for finding in sv.layout(model).findings]


def test_a_model_with_no_generation_config_on_the_hub(mesh):
    assert_loads_as_transformers_does(mesh, "sentence-transformers/all-MiniLM-L6-v2")


@pytest.mark.parametrize("offset", [0, 1])
def test_a_stored_head_is_tied_only_if_it_is_equal(mesh, folder, offset):
    head = llama().lm_head.weight.detach().clone()
    head[-1, -1] += offset
    edit_weights(folder, {"lm_head.weight": head})
    assert_loads_as_transformers_does(mesh, folder)


def deepseek():
    sizes = {"num_attention_heads": 4, "num_key_value_heads": 4, "first_k_dense_replace": 1}
    experts = {"n_routed_experts": 8, "moe_intermediate_size": 16, "n_group": 2, "topk_group": 1}
    ranks = {"q_lora_rank": 16, "kv_lora_rank": 16, "num_experts_per_tok": 2}
    model = hf.DeepseekV3ForCausalLM(hf.DeepseekV3Config(**SMALL | sizes | experts | ranks))
    model.model.layers[1].mlp.gate.e_score_correction_bias.normal_()
    return model


def t5():
    sizes = {"d_model": 32, "d_ff": 64, "d_kv": 8, "num_layers": 1, "num_heads": 4}
    return hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=64, **sizes))


def marian():
    sizes = {"d_model": 32, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64, "vocab_size": 64}
    tokens = {"pad_token_id": 1, "decoder_start_token_id": 1}
    return hf.MarianMTModel(hf.MarianConfig(encoder_layers=1, decoder_layers=1, **sizes, **tokens))


@pytest.mark.parametrize(
    ("dtype", "build"), pairs(["auto", torch.bfloat16, torch.float16], [deepseek, t5, marian])
)
def test_dtypes_and_computed_tables(mesh, tmp_path, build, dtype):
    build().save_pretrained(tmp_path)
    assert_loads_as_transformers_does(mesh, tmp_path, dtype=dtype)


@pytest.mark.parametrize("declared", ["float32", None])
def test_the_dtype_is_the_configs_or_else_the_files(mesh, tmp_path, declared):
    llama().bfloat16().save_pretrained(tmp_path)
    edit_config(tmp_path, dtype=declared)
    model = assert_loads_as_transformers_does(mesh, tmp_path)
    assert sv.plan(tmp_path, mesh).nbytes == sv.layout(model).nbytes


def quantise(folder, block):
    """Rewrites every projection as FP8, and returns the values that then stand for it."""
    changes, true = {}, {}
    for name, weight in load_file(folder / "model.safetensors").items():
        if name.endswith("proj.weight"):
            counts = [-(-size // step) for size, step in zip(weight.shape, block, strict=True)]
            scales = torch.rand(counts) / 1000 + 1e-3
            each = torch.kron(scales, torch.ones(block))[: len(weight), : weight.shape[1]]
            changes |= {name: (weight / each).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
            true[name] = changes[name].float() * each
    edit_weights(folder, changes)
    edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": block})
    return true


@pytest.mark.parametrize("block", [(16, 16), (24, 10), (128, 128)])
@pytest.mark.parametrize("build", [llama, deepseek])
def test_block_fp8_is_dequantised(mesh, tmp_path, build, block):
    reference, quantised = tmp_path / "reference", tmp_path / "quantised"
    model = build()
    for folder in (reference, quantised):
        model.save_pretrained(folder)
    edit_weights(reference, quantise(quantised, block))
    loaded = mesh.load_pretrained(quantised, progress=False)
    assert_same_model(loaded, type(model).from_pretrained(reference))
    assert not hasattr(loaded.config, "quantization_config")


@pytest.mark.parametrize("scheme", ["gptq", "awq", "mxfp4", "compressed-tensors"])
def test_other_schemes_are_refused_by_name(mesh, folder, scheme):
    edit_config(folder, quantization_config={"quant_method": scheme})
    with pytest.raises(ValueError, match=f"quantised with {scheme}"):
        mesh.load_pretrained(folder)


@pytest.mark.parametrize("key", ["weight_scale", "bias", "weight_scale_inv"])
def test_a_tensor_that_belongs_to_a_layer_is_not_dropped(mesh, folder, key):
    edit_weights(folder, {f"model.layers.0.mlp.up_proj.{key}": torch.ones(128)})
    with pytest.raises(ValueError, match=r"layers\.0\.mlp\.up_proj"):
        mesh.load_pretrained(folder)


def test_options_are_followed_and_typos_refused(mesh, tmp_path):
    llama().save_pretrained(tmp_path / "text")
    model = mesh.load_pretrained(tmp_path, subfolder="text", torch_dtype="bf16", use_cache=False)
    assert (model.lm_head.weight.dtype, model.config.use_cache) == (torch.bfloat16, False)
    with pytest.raises(TypeError, match=r"use_cach=.*Did you mean use_cache="):
        mesh.load_pretrained(tmp_path / "text", use_cach=False)


def test_a_generation_config_with_a_bom(mesh, folder):
    (folder / "generation_config.json").write_text('{"max_new_tokens": 7}', "utf-8-sig")
    assert mesh.load_pretrained(folder).generation_config.max_new_tokens == 7


def test_generation_settings_in_an_older_config(mesh, folder):
    (folder / "generation_config.json").unlink()
    edit_config(folder, num_beams=3)
    assert assert_loads_as_transformers_does(mesh, folder).generation_config.num_beams == 3


def test_parts_with_no_index(mesh, tmp_path):
    llama().save_pretrained(tmp_path, max_shard_size="100KB")
    reference = hf.LlamaForCausalLM.from_pretrained(tmp_path)
    (tmp_path / "model.safetensors.index.json").unlink()
    assert_same_model(mesh.load_pretrained(tmp_path), reference)
    min(tmp_path.glob("*.safetensors")).unlink()
    with pytest.raises(FileNotFoundError, match="Download the rest"):
        mesh.load_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("dtype", "bits"),
    [("F4", 4), ("F6_E2M3", 6), ("F6_E3M2", 6), ("F8_E4M3FNUZ", 8), ("F8_E5M2FNUZ", 8)],
)
def test_narrow_types_in_a_header(tmp_path, dtype, bits):
    nbytes = 64 * 64 * bits // 8
    header = json.dumps({"w": {"dtype": dtype, "shape": [64, 64], "data_offsets": [0, nbytes]}})
    path = tmp_path / "a.safetensors"
    path.write_bytes(len(header).to_bytes(8, "little") + header.encode() + bytes(nbytes))
    assert sv.plan(path, {"data": 8}).max_device_nbytes == nbytes // 8


def test_a_plan_takes_the_dtype_of_the_text_config():
    vision = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
    config = hf.LlavaConfig(text_config=llama_config(dtype="bfloat16"), vision_config=vision)
    plan = sv.plan(config, {"data": 2})
    assert {t.dtype for t in plan.values() if t.kind == "parameter"} == {"bfloat16"}
    assert config.dtype is None


@pytest.mark.parametrize("kernel", ["flash_attention_2", "kernels-community/flash-attn"])
def test_planning_and_loading_fetch_no_kernel(mesh, folder, kernel):
    nbytes = sv.plan(folder, mesh).nbytes
    edit_config(folder, attn_implementation=kernel)
    assert sv.plan(folder, mesh).nbytes == sv.layout(mesh.load_pretrained(folder)).nbytes == nbytes
    assert sv.plan(llama_config(attn_implementation=kernel), mesh).nbytes == nbytes


def test_gemma_3n_is_within_the_limits(tmp_path):
    hf.Gemma3nTextConfig().save_pretrained(tmp_path)
    assert "model.embed_tokens_per_layer.weight" in sv.plan(tmp_path, {"data": 8})


@pytest.mark.parametrize(
    "values",
    [
        {"model_type": "gemma3", "text_config": {"num_hidden_layers": 10**7}},
        {"model_type": "switch_transformers", "num_experts": 10**7},
        {"model_type": "bert", "num_labels": 10**7},
        {"model_type": "convnext", "depths": [3, 3, 10**7, 3]},
    ],
)
def test_absurd_counts_are_refused(tmp_path, values):
    (tmp_path / "config.json").write_text(json.dumps(values))
    with pytest.raises(ValueError, match="10,000,000, and the limit is"):
        sv.plan(tmp_path, {"data": 8})


def test_a_plan_counts_half_a_byte_for_four_bits():
    plans = [sv.plan("llama-3.1-8b", {"data": 8}, dtype=dtype) for dtype in ("int4", "int8")]
    assert 2 * plans[0].max_device_nbytes == plans[1].max_device_nbytes
