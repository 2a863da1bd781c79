import json
import os

import jax
import jax.numpy as jnp
import optax
import pytest
import torch
import transformers as hf
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import shardviz as sv
from shardviz._inspect.read.objects import find
from support import SMOLLM, Drawn, bytes_by_jax, llama, llama_config, run_python, tiles_by_jax
from test_sharders import FAMILIES

BOTH = {"fsdp": "data", "tensor": "model"}


@settings(max_examples=40)
@given(
    st.sampled_from(sorted(FAMILIES)),
    st.sampled_from([(2, 4), (4, 2), (1, 8), (8, 1), (2, 3), (1, 1)]),
    st.sampled_from([BOTH, {"fsdp": "data"}, {"tensor": "model", "expert": "data"}]),
)
def test_a_plan_equals_the_model_really_sharded(family, shape, uses):
    sizes, model = dict(zip(("data", "model"), shape, strict=True)), FAMILIES[family][0]()
    planned = sv.plan(model, sizes, sv.ParallelSharder(**uses))
    model = sv.Mesh(sizes, sv.ParallelSharder(**uses)).shard_model(model)
    found = find(model)
    arrays = {t.layout.name: t.value.jax() if torch.is_tensor(t.value) else t.value for t in found}
    assert {n: t.tiles() for n, t in planned.items()} == {
        n: tiles_by_jax(a) for n, a in arrays.items()
    }
    assert planned.device_nbytes == bytes_by_jax(arrays.values())
    assert (planned.planned, sv.layout(model).planned, sv.diff(planned, model).changes) == (
        True,
        False,
        [],
    )


@pytest.mark.parametrize(
    ("name", "parameters"), [("llama-3.1-8b", 8_030_261_248), ("Llama 3.1 70B", 70_553_706_496)]
)
def test_built_in_llamas_have_the_published_sizes(name, parameters):
    assert sv.plan(name, {"data": 1}).nbytes == 2 * parameters


def test_built_in_405b_is_transformers_llama():
    sizes = {"hidden_size": 16384, "intermediate_size": 53248, "num_hidden_layers": 126}
    config = hf.LlamaConfig(
        **sizes, num_attention_heads=128, num_key_value_heads=8, vocab_size=128256
    )
    built, builtin = (sv.plan(m, "data=1024,model=8", dtype="bf16") for m in (config, "llama-405b"))
    assert {c.name for c in sv.diff(built, builtin).changes} == {
        n for n in built if "inv_freq" in n
    }
    assert len(builtin.to_html().encode()) < 300_000


@pytest.mark.parametrize(("zero", "gigabytes"), [(None, 120), (1, 31.4), (2, 16.6), (3, 1.88)])
def test_zeros_figures(zero, gigabytes):
    model = {f"layers.{i}.w": jax.ShapeDtypeStruct((64_000, 1875), jnp.float16) for i in range(62)}
    model["head"] = jax.ShapeDtypeStruct((32_000, 1875), jnp.float16)
    sharder = sv.ParallelSharder("data", zero=zero) if zero else sv.ParallelSharder()
    plan = sv.plan(model, {"data": 64}, sharder, optimizer="adam")
    assert float(f"{plan.max_device_nbytes / 1e9:.3g}") == gigabytes
    sv.check(plan)


def test_optimizers_skip_frozen_weights_and_optax_matches_the_real_state():
    model = torch.nn.Linear(64, 32)
    model.bias.requires_grad = False
    assert list(sv.plan(model, "data=8", optimizer="SGD")) == ["weight", "bias", "grads.weight"]
    assert "master.weight" not in sv.plan(model, "data=8", optimizer="adam")
    optimizer = optax.adamw(0.1, mu_dtype=jnp.bfloat16)
    real = sv.layout({"opt_state": optimizer.init({"weight": jnp.ones((32, 64))})})
    plan = sv.plan(model, "data=8", optimizer=optimizer)
    assert {n: plan[n].nbytes for n in real} == {n: t.nbytes for n, t in real.items()}
    assert plan["opt_state.0.mu.weight"].shard_shape == (4, 64)


@pytest.mark.parametrize(
    ("chip", "usable_gib"),
    [
        *((name, 15.75) for name in ("v5e", " TPU V5e", "tpu-v5e")),
        *((size, 16) for size in ("16 GiB", "16gi", 2**34)),  # a plain size is all usable
    ],
)
def test_a_plan_that_does_not_fit_and_its_fix(chip, usable_gib, tmp_path):
    options = {"optimizer": "adam", "chip": chip}
    plan = sv.plan("llama-3.1-8b", {"data": 1, "model": 4}, **options)
    finding = plan.findings[0]
    assert (finding.code, finding.nbytes) == (
        "over-capacity",
        plan.max_device_nbytes - usable_gib * 2**30,
    )
    plan.save(tmp_path / "plan.json")
    assert sv.load(tmp_path / "plan.json").to_html() == plan.to_html()
    namespace = {"sv": sv}
    exec(finding.fix, namespace)
    fitted = sv.plan("llama-3.1-8b", namespace["mesh"], namespace["sharder"], **options)
    sv.check(fitted)
    text = Drawn(fitted.to_html()).text
    assert all(s in text for s in ("to spare", "Activations are not counted", "master copy"))


@pytest.mark.parametrize("file", ["", "config.json", "model.safetensors.index.json"])
def test_folders_configs_and_headers_agree(tmp_path, file):
    model = llama(tie_word_embeddings=False, num_key_value_heads=2)
    model.save_pretrained(tmp_path, max_shard_size="200KB")
    for shard in tmp_path.glob("*.safetensors"):  # nothing but the header may be needed
        os.truncate(shard, 8 + int.from_bytes(shard.read_bytes()[:8], "little"))
    config = tmp_path / "config.json"
    config.write_bytes(config.read_text().replace("\n", "\r\n").encode("utf-16"))
    changes = sv.diff(
        sv.plan(model, "data=2,model=4"), sv.plan(tmp_path / file, "data=2,model=4")
    ).changes
    assert [change.name for change in changes if "inv_freq" not in change.name] == []


def test_hub_name_downloads_no_weights_and_starts_no_backend(tmp_path):
    code = f"""
        import shardviz as sv
        from shardviz._compat.jax_internals import backend_started
        plan = sv.plan({SMOLLM!r}, "data=64,model=3")
        print(plan["lm_head.weight"].shard_shape, backend_started())
    """
    assert run_python(code, HF_HUB_CACHE=str(tmp_path)) == "(16384, 9) False\n"
    assert [path.name for path in tmp_path.glob("*/snapshots/*/*")] == ["config.json"]


def test_remote_code_is_never_run(tmp_path):
    config = {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "mine.py").write_text("raise SystemExit")
    with pytest.raises(ValueError, match="no remote code"):
        sv.plan(tmp_path, "data=8")


def test_abstract_flax_model_follows_its_annotations():
    def build():
        init = nnx.with_partitioning(nnx.initializers.ones, (None, "model"))
        return nnx.Linear(4096, 4096, kernel_init=init, rngs=nnx.Rngs(0))

    with jax.set_mesh(sv.Mesh({"model": 8}).jax_mesh):
        model = nnx.eval_shape(build)
    assert sv.plan(model, {"data": 4, "model": 64})["kernel"].shard_shape == (4096, 64)


@pytest.mark.parametrize(
    "mesh",
    [
        "data=2,model=4",
        " data = 2 ; model = 4 ",
        "data=2 × model=4",
        "data:2 x model:4",
        '{"data": 2, "model": 4}',
    ],
)
def test_meshes_as_people_type_them(mesh):
    assert sv.plan("llama-8b", mesh) == sv.plan("llama-8b", {"data": 2, "model": 4})


@pytest.mark.parametrize(
    "dtype", ["BF16", " bfloat16 ", "torch.bfloat16", jnp.bfloat16, torch.bfloat16]
)
def test_dtypes_as_people_type_them(dtype):
    assert sv.plan(torch.nn.Linear(8, 8), "x=2", dtype=dtype)["weight"].dtype == "bfloat16"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mesh": "data=1.5"}, "Can't read the mesh"),
        ({"mesh": "a=2,a=2"}, "twice"),
        ({"mesh": {"data": 10**12}}, "limit is 131,072"),
        ({"dtype": "bf17"}, "Unknown dtype"),
        ({"chip": "v9"}, "Unknown chip"),
        ({"chip": "-16GiB"}, "Unknown chip"),
        ({"optimizer": "lion"}, "Unknown optimizer"),
        ({"model": "no/such/folder"}, "Built in: llama-3.1-8b"),
        ({"model": llama_config(num_hidden_layers=10**5)}, "limit is 2,000"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        sv.plan(**{"model": "llama-8b", "mesh": "data=8"} | options)


def test_optax_masks_refer_to_the_models_own_tree():
    tree = {"a": {"w": jnp.ones((8, 8))}, "b": [jnp.ones((8, 8))]}
    optimizer = optax.masked(optax.trace(0.9), {"a": {"w": True}, "b": [False]})
    state = [name for name in sv.plan(tree, "data=8", optimizer=optimizer) if "opt_state" in name]
    assert state == ["opt_state.inner_state.trace.a.w"]


def test_batch_statistics_are_not_trained():
    linen_like = {"params": {"scale": jnp.ones(8)}, "batch_stats": {"mean": jnp.ones(8)}}
    for model in (nnx.BatchNorm(8, use_bias=False, rngs=nnx.Rngs(0)), linen_like):
        trained = [name for name in sv.plan(model, "data=8", optimizer="sgd") if "grads" in name]
        assert [name.rpartition(".")[2] for name in trained] == ["scale"]
