"""The work that is read from a pass on shapes is what the model really does."""

import copy

import jax
import jax.numpy as jnp
import pytest
import torch
import transformers as hf
from flax import nnx
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import shardviz as sv
from architectures import tiny_model
from scripts import made
from shardviz._core.hardware import CHIPS
from shardviz._planner.planner import Planner, Terms
from support import llama, llama_config, run_python, sweep

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def estimate(model, job, mesh="data=1", **options):
    return sv.plan(model, mesh, chip="v5e", job=job, **options).estimate


def flops_of(found):
    return found.ideal_seconds * CHIPS["v5e"].flops


def counted_by_torch(model, *args, **kwargs):
    with FlopCounterMode(display=False) as counter:
        result = model.train()(*args, **kwargs)
        (result if torch.is_tensor(result) else result[0]).sum().backward()
    return counter.get_total_flops()


@pytest.mark.parametrize(
    "name",
    ["llama", "t5", *map(sweep, ["gpt2", "bert", "gemma2", "phi3", "opt", "bart", "falcon"])],
)
def test_training_flops_are_torchs(name):
    model, ids = (
        (made(name) if name == "t5" else tiny_model(name)[0]),
        torch.ones(4, 16, dtype=torch.long),
    )
    model = type(model)._from_config(model.config, attn_implementation="eager")
    more = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    found = estimate(model, sv.Training(4, 16))
    assert flops_of(found) == pytest.approx(counted_by_torch(model, ids, **more), rel=0.01)
    assert "No forward pass" not in str(found.assumptions)


@pytest.mark.parametrize(
    "model",
    [
        lambda: hf.ResNetForImageClassification(hf.ResNetConfig(hidden_sizes=[16], depths=[3])),
        lambda: hf.ViTModel(
            hf.ViTConfig(hidden_size=48, num_hidden_layers=3, attn_implementation="eager")
        ),
    ],
)
def test_images_need_no_length(model):
    found = estimate(model(), sv.Training(2))
    assert flops_of(found) == pytest.approx(
        counted_by_torch(model(), torch.ones(2, 3, 224, 224)), rel=0.01
    )
    assert found.tokens == 2


def test_attention_costs_the_pairs_that_it_sees():
    def work(window):
        sizes = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
        config = hf.MistralConfig(**sizes, num_hidden_layers=3, sliding_window=window)
        return flops_of(estimate(config, sv.Training(1, 100)))

    queries, keys = torch.arange(100)[:, None], torch.arange(100)
    outside = int((keys <= queries - 10).sum())
    assert work(None) - work(10) == pytest.approx(3 * 3 * outside * 4 * 64)


@pytest.mark.parametrize(
    ("name", "billions"),
    [("mixtral-8x7b", 12.9), ("deepseek-v3", 37), ("qwen3-235b-a22b", 22)],
)
def test_only_the_active_experts_compute(name, billions):
    assert flops_of(estimate(name, sv.Training(1, 1))) / 6e9 == pytest.approx(billions, rel=0.025)


@pytest.mark.parametrize("name", ["deepseek_v3", "gemma2", "llama", "gpt2", "mamba"])
def test_the_cache_is_the_models_own(name):
    model = tiny_model(name)[0].eval()
    result = model(torch.ones(3, 24, dtype=torch.long), use_cache=True)
    (cache,) = (value for value in result.values() if isinstance(value, hf.Cache))
    held = sum(tensor.nbytes for tensor in sv.layout(cache).values() if len(tensor.shape) > 1)
    assert estimate(model, sv.Serving(3, 24)).memory["cache"] == held


def test_a_window_bounds_its_layers_cache():
    cache = estimate("gemma-3-27b", sv.Serving(1, 32768)).memory["cache"]
    assert cache == pytest.approx((10 * 32768 + 52 * 1024) * 2 * 16 * 128 * 2, rel=0.001)


def test_each_kind_of_layer_runs_once_and_the_model_is_left_alone():
    model, calls = llama(num_hidden_layers=12).eval(), []
    for layer in model.model.layers:
        layer.mlp.register_forward_hook(lambda *_: calls.append(1))
    before, seed = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    estimate(model, sv.Training(2, 8))
    assert len(calls) == 1
    assert not model.training
    assert model.config._attn_implementation == "sdpa"
    assert torch.equal(seed, torch.get_rng_state())
    torch.testing.assert_close(model.state_dict(), before)


def test_frozen_weights_and_lora():
    import peft

    def base():
        return llama(attn_implementation="eager", num_hidden_layers=4)

    config = peft.LoraConfig(r=4, target_modules=["q_proj"], layers_to_transform=[2, 3])
    model, job = peft.get_peft_model(base(), config), sv.Training(4, 16, "none")
    full, lora = estimate(base(), job), estimate(model, job)
    ids = torch.ones(4, 16, dtype=torch.long)
    assert flops_of(lora) == pytest.approx(counted_by_torch(model, ids), rel=0.05)
    assert lora.memory["gradients"] == 2 * 2 * 4 * 64 * 4
    assert lora.memory["activations"] < 0.5 * full.memory["activations"]


def own_torch_module():
    layers = (nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 32)) for _ in range(4))
    return nn.Sequential(*layers)


class Mlp(nnx.Module):
    def __init__(self, rngs):
        self.up, self.down = nnx.Linear(32, 128, rngs=rngs), nnx.Linear(128, 32, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, x):
        return self.dropout(self.down(nnx.gelu(self.up(x))))


class Scanned(nnx.Module):
    def __init__(self):
        self.layers = nnx.vmap(lambda key: Mlp(nnx.Rngs(key)))(
            jax.random.split(jax.random.key(0), 4)
        )

    def __call__(self, x):
        return nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry)(x, self.layers)


def listed():
    return nnx.Sequential(*(Mlp(nnx.Rngs(0)) for _ in range(4)))


@pytest.mark.parametrize("make", [own_torch_module, listed, Scanned])
def test_a_module_of_ones_own(make):
    model = make() if make is own_torch_module else nnx.eval_shape(make)
    sample, tokens = jax.ShapeDtypeStruct((1, 5, 32), "float32"), 8 * 10
    full, dots = (estimate(model, sv.Training(8, 10, r), sample=sample) for r in ("full", "dots"))
    # The first layer's input needs no gradient, which a scan can't tell from the others'.
    assert flops_of(full) == pytest.approx(6 * tokens * 8 * 32 * 128, rel=0.05)
    assert full.memory["activations"] == pytest.approx(4 * tokens * 32 * 4, rel=0.26)
    assert dots.memory["activations"] - full.memory["activations"] == 4 * tokens * 128 * 4
    assert (full.tokens, full.assumptions) == (tokens, ())
    assert estimate(model, sv.Training(8), sample=(sample,)).tokens == 8 * 5


class Embedding(nnx.Module):
    def __init__(self, param_dtype, **options):
        options |= {"param_dtype": param_dtype, "rngs": nnx.Rngs(0)}
        self.embed, self.norm = nnx.Embed(64, 32, **options), nnx.LayerNorm(32, **options)
        self.attention = nnx.MultiHeadAttention(4, 32, decode=False, **options)

    def __call__(self, ids):
        return self.embed.attend(self.attention(self.norm(self.embed(ids))))


@pytest.mark.parametrize("is_declared", [False, True])
def test_a_dtype_reaches_an_nnx_models_activations(is_declared):
    def memory(made_in, **options):
        model = nnx.eval_shape(lambda: Embedding(made_in, dtype=made_in if is_declared else None))
        sample = jax.ShapeDtypeStruct((1, 8), "int32")
        return estimate(model, sv.Training(8, 64, "none"), sample=sample, **options).memory

    assert (
        memory(jax.numpy.float32, dtype="bf16")
        == memory(jax.numpy.bfloat16)
        != memory(jax.numpy.float32)
    )


def test_torchs_own_transformer_has_fused_attention():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), 3)
    short, long = (
        estimate(model, sv.Training(2, n, "none"), sample=torch.ones(1, 4, 32)) for n in (64, 4096)
    )
    assert long.memory["activations"] == pytest.approx(64 * short.memory["activations"])
    assert flops_of(long) == pytest.approx(6 * 8192 * 3 * 32 * (256 + 2 * 4096), rel=0.01)


def test_weights_alone_are_guessed_at_and_say_so(folder):
    (folder / "config.json").rename(folder / "other.json")
    shapes = {name: jnp.zeros(t.shape) for name, t in sv.plan(llama_config(), "x=1").items()}
    followed = estimate(llama_config(), sv.Training(4, 32, "full"))
    for model, reason in ((shapes, "a tree of weights"), (folder, "without a config")):
        guessed = estimate(model, sv.Training(4, 32, "full"))
        assert flops_of(guessed) == pytest.approx(flops_of(followed), rel=0.01)
        assert reason in guessed.assumptions[0]
    served = (estimate(model, sv.Serving(4, 32)) for model in (shapes, llama_config()))
    assert len({found.memory["cache"] for found in served}) == 1
    assert "no sample=" in estimate(own_torch_module(), sv.Training(4)).assumptions[0]


def test_a_sample_that_cannot_work_says_why():
    for model, sample, error, message in [
        (own_torch_module(), torch.ones(2, 7), ValueError, "Can't follow Sequential"),
        (own_torch_module(), "text", TypeError, "a tensor, a tuple"),
        ({"w": jnp.ones((4, 4))}, jnp.ones((2, 4)), TypeError, "needs a torch or NNX module"),
        (llama_config(), None, ValueError, "give it sequence="),
    ]:
        with pytest.raises(error, match=message):
            estimate(model, sv.Training(4), sample=sample)


def test_a_prepared_model_is_followed_as_it_will_run(mesh):
    model, job = mesh.prepare(llama()), sv.Training(4, 16, "none")
    before = sv.layout(model)
    prepared, plain = (Planner(m).work(Terms(job=job)) for m in (model, llama()))
    assert (prepared.is_prepared, plain.is_prepared) == (True, False)
    assert prepared.flops == plain.flops
    assert not sv.diff(before, model)


def test_an_estimate_starts_no_backend():
    run_python("""
        import sys, shardviz as sv
        sv.search("llama-3.2-1b", sv.Training(8, 128), chip="v5e")[0].findings
        assert "torchax" not in sys.modules
        assert len(sv.ensure_devices(4, emulate=True)) == 4
    """)


class Distilled(nn.Module):
    def __init__(self):
        super().__init__()
        self.teacher, self.head = own_torch_module(), nn.Linear(32, 8)

    def forward(self, x):
        with torch.no_grad():
            x = self.teacher(x)
        return self.head(x)


def test_no_grad_saves_the_backward_pass():
    found = estimate(Distilled(), sv.Training(64, remat="none"), sample=torch.ones(1, 32))
    assert flops_of(found) == pytest.approx(counted_by_torch(Distilled(), torch.ones(64, 32)))
    assert found.memory["activations"] == 64 * 32 * 4
    with pytest.raises(ValueError, match="has no positions"):
        estimate(Distilled(), sv.Training(64, 512), sample=torch.ones(1, 32))


def test_a_recurrent_layer_keeps_its_gates():
    class Tagger(nn.LSTM):
        def forward(self, x):
            return super().forward(x)[0] @ self.weight_hh_l0[:4].T

    found = estimate(Tagger(64, 64), sv.Training(4, 16, "none"), sample=torch.ones(1, 2, 64))
    assert found.memory["activations"] >= 5 * 4 * 16 * 64 * 4
    assert "batch_first=False" in found.assumptions[0]


def test_what_a_config_leaves_out_is_said():
    tower = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    clip = hf.CLIPConfig(text_config=tower, vision_config=tower, architectures=["CLIPModel"])
    audio = hf.Wav2Vec2Config(**tower, architectures=["Wav2Vec2ForCTC"])
    assert estimate(clip, sv.Training(2, 77)).assumptions == ()
    assert "No forward pass" not in str(estimate(audio, sv.Training(2, 16_000)).assumptions)
    assert "without an output head" in estimate(hf.T5Config(), sv.Training(2, 8)).assumptions[0]
    with pytest.raises(ValueError, match="has 1,024 positions"):
        estimate(hf.GPT2Config(), sv.Training(2, 4096))


def test_a_mode_still_misses_the_attention_inside_multihead_attention():
    """When this fails, torch_fakes.with_attention can go."""
    seen = []

    class Watcher(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, _, args=(), kwargs=None):
            seen.append(function.__name__)
            return function(*args, **kwargs or {})

    with Watcher():
        nn.MultiheadAttention(8, 2)(*[torch.ones(2, 2, 8)] * 3, need_weights=False)
    assert "multi_head_attention_forward" in seen
    assert "scaled_dot_product_attention" not in seen
