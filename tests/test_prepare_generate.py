"""A prepared model generates what it would on the CPU."""

import copy

import pytest
import torch
import transformers as hf

import shardviz as sv
from architectures import generation, tiny_model
from scripts import PROMPTS, made
from support import compilations, llama, sweep

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
RECURRENT = ["lfm2_moe", "qwen3_next", "nemotron_h", "mamba2"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name",
    [
        "llama",
        *map(sweep, ["t5", "gpt2", "gemma2", "mixtral", "opt", "bloom", "phi3", "deepseek_v3"]),
        RECURRENT[0],
        *map(sweep, RECURRENT[1:]),
    ],
)
def test_generate(mesh, name):
    expected = (made(name) if name == "t5" else tiny_model(name)[0]).eval()
    expected.generation_config.eos_token_id = None
    model = mesh.prepare(copy.deepcopy(expected))
    longer = PROMPTS | {key: PROMPTS[key].repeat(1, 2)[:, :7].flip(0) for key in list(PROMPTS)[:2]}

    def assert_same(prompts, **options):
        results = []
        for each in (model, expected):
            torch.manual_seed(0)
            results.append(each.generate(**prompts, **options))
        assert type(results[0]) is torch.Tensor
        assert results[0].tolist() == results[1].tolist()

    pads_prompts = name not in ("t5", *RECURRENT)
    assert_same(PROMPTS, max_new_tokens=4)
    with compilations() as compiled:
        assert_same(longer if pads_prompts else PROMPTS, max_new_tokens=20)
        assert_same(PROMPTS, max_new_tokens=6, do_sample=True, top_k=5)
    assert compiled == []
    assert_same(PROMPTS, max_new_tokens=4, num_beams=2)


@pytest.mark.sweep
def test_generate_streams_and_its_cache_is_split(mesh):
    class Streamer(list):
        put, end = list.append, lambda self: self.append(None)

    model, streamer = mesh.prepare(llama(num_key_value_heads=4).eval()), Streamer()
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "return_dict_in_generate": True}
    result = model.generate(**PROMPTS, **options, streamer=streamer)
    assert torch.stack(streamer[1:-1], 1).tolist() == result.sequences[:, 5:].tolist()
    (cache,) = (value for value in result.values() if isinstance(value, hf.Cache))
    assert {tensor.shard_shape[:3] for tensor in sv.layout(cache).values()} == {(1, 1, 256)}


def test_decoding_keeps_to_a_sliding_window(mesh):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 32}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "sliding_window": 3}
    config = hf.MistralConfig(**sizes, **heads, eos_token_id=None, initializer_range=0.5)
    model = hf.MistralForCausalLM(config).eval()
    expected = model.generate(**PROMPTS, max_new_tokens=6)
    assert mesh.prepare(model).generate(**PROMPTS, max_new_tokens=6).tolist() == expected.tolist()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["gpt_neo", "xglm"])
def test_a_model_that_needs_its_caches_length_gets_one_that_grows(name):
    """GPT-Neo takes its queries to be the last of the keys, and XGLM reads the length in Python."""
    assert generation(name) == "compiles each token"
