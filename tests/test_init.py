import copy
import math

import jax
import numpy as np
import pytest
import torch
import transformers
from jax.extend.random import threefry_2x32
from jax.sharding import PartitionSpec as P
from torch import nn
from torch.nn import init

import shardviz as sv
from shardviz._compat import torch_modes
from shardviz._inspect.read.leaves import leaves
from shardviz._sharding.torch_conversion import array_of
from shardviz._torch.init import draws, elementwise, lowering
from shardviz._torch.init import formulas as graph
from support import compilations, jax_mesh, llama_config


def on_last_dimension(name, tensor):
    return P(*[None] * (tensor.ndim - 1), "x") if tensor.ndim and tensor.shape[-1] % 8 == 0 else P()


def make(build, seed=0, mesh=None, sharder=on_last_dimension):
    return sv.Mesh(mesh or jax_mesh(x=8), sharder).initialize_model_sharded(build, seed=seed)


def values(model):
    return {leaf.name: np.asarray(array_of(leaf.value)) for leaf in leaves(model)}


def holder(**tensors):
    module = nn.Module()
    for name, tensor in tensors.items():
        module.register_buffer(name, tensor)
    return module


def parameter(initialise, shape=(64, 128)):
    def build():
        module = nn.Module()
        module.w = nn.Parameter(torch.zeros(shape))
        with torch.no_grad():
            initialise(module.w)
        return module

    return build


def assert_like_cpu_torch(build, model):
    """Equal where torch gives the same under two seeds, and alike in distribution elsewhere."""
    truths = []
    for seed in (1, 2, 3):
        torch.manual_seed(seed)
        truths.append(build())
    ours, theirs = sv.layout(model), sv.layout(truths[0])
    assert [(t.name, t.aliases, t.shape) for t in ours.values()] == [
        (t.name, t.aliases, t.shape) for t in theirs.values()
    ]
    assert [(n, p.requires_grad, p.dtype) for n, p in model.named_parameters()] == [
        (n, p.requires_grad, p.dtype) for n, p in truths[0].named_parameters()
    ]
    samples = [values(truth) for truth in truths]
    for name, got in values(model).items():
        got, (a, b, c) = got.astype(float), (sample[name].astype(float) for sample in samples)
        fixed = (a == b) & (b == c)
        if len(np.unique(a)) < 20 and not fixed.all() and fixed.mean() < 0.4:
            fixed = np.zeros_like(fixed)  # a discrete draw repeats by chance
        np.testing.assert_array_equal(got[fixed], a[fixed], name)
        if not fixed.all():
            got, a = np.sort(got[~fixed]), np.sort(a[~fixed])
            both = np.concatenate([got, a])
            gap = np.abs(np.searchsorted(got, both) - np.searchsorted(a, both)).max() / a.size
            assert gap < 2.7 * math.sqrt(2 / a.size), name  # Kolmogorov-Smirnov, p = 1e-6


@pytest.fixture
def all_on_devices(monkeypatch):
    """Treats tiny tensors as large ones are treated."""
    monkeypatch.setattr(graph, "SMALL", 1)
    monkeypatch.setattr(graph, "HOST_LIMIT", 128)


INITIALISERS = {
    "Linear": lambda: nn.Linear(128, 64),
    "Embedding": lambda: nn.Embedding(64, 128),
    "padding": lambda: nn.Embedding(64, 128, padding_idx=2),
    "LayerNorm": lambda: nn.LayerNorm(128),
    "Conv2d": lambda: nn.Conv2d(8, 64, 3),
    "encoder layer": lambda: nn.TransformerEncoderLayer(64, 4, 128),
    "trunc std": parameter(lambda w: init.trunc_normal_(w, std=0.02)),
    "trunc bounds": parameter(lambda w: init.trunc_normal_(w, a=-1, b=1)),
    "trunc tail": parameter(lambda w: init.trunc_normal_(w, a=1.9, b=3)),
    "xavier_uniform": parameter(init.xavier_uniform_),
    "xavier_normal": parameter(init.xavier_normal_),
    "kaiming_normal": parameter(init.kaiming_normal_),
    "normal": parameter(lambda w: init.normal_(w, 1, 0.02)),
    "data.normal": parameter(lambda w: w.data.normal_(mean=1, std=0.02)),
    "data.uniform": parameter(lambda w: w.data.uniform_(2, 3)),
    "constant": parameter(lambda w: init.constant_(w, 0.3)),
    "orthogonal": parameter(init.orthogonal_),
    "eye": parameter(init.eye_),
    "detach": parameter(lambda w: w.detach().fill_(1)),
    "row": parameter(lambda w: w.data.fill_(1)[2].zero_()),
    "flat": parameter(lambda w: w.view(-1).normal_()),
    "halves": parameter(lambda w: [half.normal_() for half in w.chunk(2)]),
    "dirac": parameter(init.dirac_, (8, 8, 8)),
    "data =": parameter(lambda w: setattr(w, "data", torch.rand(128, 64).T * 3)),
    "bernoulli": parameter(lambda w: w.bernoulli_(0.4)),
    "exponential": parameter(lambda w: w.exponential_(3)),
    "log_normal": parameter(lambda w: w.log_normal_(1, 0.5)),
    "cauchy": parameter(lambda w: w.cauchy_()),
    "randint": lambda: holder(w=torch.randint(-5, 900, (64, 128))),
    "legacy": lambda: holder(w=torch.Tensor(64, 128).normal_(), b=torch.FloatTensor([1, 2])),
    "legacy vector": lambda: holder(w=torch.Tensor(64).fill_(2)),
    "spectral_norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(128, 64)),
    "LSTM": lambda: nn.LSTM(64, 16),
    "BatchNorm": lambda: nn.BatchNorm1d(8),
    "weight_norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(128, 64)),
    "skip_init": lambda: nn.utils.skip_init(nn.LayerNorm, 8).apply(nn.LayerNorm.reset_parameters),
    "frozen": lambda: nn.Linear(128, 64).requires_grad_(False),
}


@pytest.mark.parametrize("name", INITIALISERS)
def test_initialiser_matches_cpu_torch(name):
    model = make(INITIALISERS[name])
    assert_like_cpu_torch(INITIALISERS[name], model)
    for leaf in leaves(model):
        array = leaf.value.jax()
        assert array.sharding.spec == on_last_dimension("", array)


def test_bounds_and_structure():
    def drawn(name):
        return values(make(INITIALISERS[name]))["w"]

    assert 0.99 < np.abs(drawn("trunc bounds")).max() <= 1
    assert 2 <= drawn("data.uniform").min() < drawn("data.uniform").max() < 3
    w = drawn("orthogonal")
    np.testing.assert_allclose(w @ w.T, np.eye(64), atol=1e-5)
    assert abs(np.corrcoef(drawn("halves").reshape(2, -1))[0, 1]) < 0.06
    sparse = values(make(parameter(lambda w: init.sparse_(w, 0.25), (64, 8))))["w"]
    assert ((sparse == 0).sum(0) == 16).all()


SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4}
DECODER = SIZES | {"vocab_size": 64, "num_key_value_heads": 4, "head_dim": 8, "pad_token_id": 3}
DECODER |= {"bos_token_id": 1, "eos_token_id": 2}
MODELS = {
    "LlamaForCausalLM": DECODER | {"tie_word_embeddings": True},
    "Qwen3ForCausalLM": DECODER,
    "Gemma2ForCausalLM": DECODER,
    "MixtralForCausalLM": DECODER | {"num_local_experts": 2},
    "GPT2LMHeadModel": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 64}
    | {"vocab_size": 64, "bos_token_id": 1, "eos_token_id": 2},
    "BertForMaskedLM": SIZES | {"vocab_size": 64, "max_position_embeddings": 64},
    "T5ForConditionalGeneration": {"d_model": 32, "d_ff": 64, "d_kv": 8, "num_heads": 4}
    | {"num_layers": 1, "vocab_size": 64},
    "ViTModel": SIZES | {"image_size": 8, "patch_size": 4},
}


@pytest.mark.parametrize("name", MODELS)
def test_transformers_model_matches_cpu_torch(name):
    model_class = getattr(transformers, name)

    def build():
        return model_class(model_class.config_class(**MODELS[name]))

    assert_like_cpu_torch(build, make(build))


def test_model_made_inside_the_environment_runs(env):
    model = make(lambda: transformers.LlamaForCausalLM(llama_config()).eval())
    assert env.enabled
    assert model.lm_head.weight is model.model.embed_tokens.weight
    ids = torch.arange(8).reshape(1, 8)
    logits = model(ids.to("jax"), use_cache=False).logits.numpy()
    with torch_modes.without_modes(), torch.no_grad():
        truth = transformers.LlamaForCausalLM(llama_config()).eval()
        truth.load_state_dict({k: torch.tensor(v.numpy()) for k, v in model.state_dict().items()})
        np.testing.assert_allclose(logits, truth(ids).logits.numpy(), atol=1e-5)


def test_bfloat16_by_config_and_by_conversion():
    def by_config():
        return transformers.AutoModel.from_config(llama_config(), dtype=torch.bfloat16)

    assert {str(p.jax().dtype) for p in make(by_config).parameters()} == {"bfloat16"}
    full = values(make(lambda: nn.Linear(128, 64)))["weight"]
    half = values(make(lambda: nn.Linear(128, 64).to(torch.bfloat16)))["weight"]
    np.testing.assert_array_equal(half, full.astype(jax.numpy.bfloat16))


def changed(tensor, change):
    tensor = tensor.clone()
    change(tensor)
    return tensor


def formulas(x, y):
    """Everything that devices can do, on two 16×16 tensors of values between 0 and 1."""
    whole, mask = (x * 20 - 10).int(), x > y
    unary = "abs acos asin atan ceil cos cosh erf erfinv exp exp2 expm1 floor log log10 log1p log2"
    unary += " neg reciprocal relu round rsqrt sigmoid sign sin sinh sqrt tan tanh tril triu trunc"
    binary = "add atan2 div eq floor_divide fmod ge gt le lt maximum minimum mul ne pow remainder"
    made = [getattr(torch, name)(x * 0.9) for name in unary.split()]
    made += [getattr(torch, name)(x, y) for name in [*binary.split(), "sub"]]
    made += [mask & ~mask.T, mask | mask.T, mask ^ mask.T, mask.logical_not()]
    made += [mask.logical_and(mask.T), mask.logical_or(mask.T), torch.where(mask, x, 2.0)]
    made += [x.addcmul(x, y, value=2), x.addcdiv(x, y + 1), x.lerp(y, 0.3), 1 - x, 2**x]
    made += [x.clamp(0.2, 0.7), x.clamp(max=0.4), x.clamp(min=0.4), x.clamp_min(y), x.clamp_max(y)]
    made += [whole / 4, whole // 3, whole % 3, whole.div(3, rounding_mode="trunc"), whole > 0.5]
    made += [whole.clone().ge_(0.5)]
    made += [x.add(y[0], alpha=3), x.masked_fill(mask, -1), x.bfloat16() * 3, (x - 1) ** 2]
    made += [torch.polar(x, y).abs(), x.round(decimals=1), x.tril(2), x.triu(-1), torch.eye(16)]
    made += [torch.arange(3, 515, 2).view(16, 16), torch.linspace(-1, 2, 256).view(16, 16)]
    made += [x[:4, :8].repeat(4, 2), torch.cat([x[:, :3], whole[:, 3:]], 1), x.T.reshape(16, 16)]
    made += [
        changed(x, change)
        for change in (
            lambda t: t[:, 1::3].copy_(y[:, :5]),
            lambda t: t[1::2].copy_(whole[0]),
            lambda t: t.T.mul_(y),
            lambda t: t.view(4, 4, 16)[:, 1].add_(1),
            lambda t: t.diagonal().zero_(),
            lambda t: t.t_(),
            lambda t: t.__setitem__(mask, 5.0),
            lambda t: torch.add(y, y, out=t),
            lambda t: [t[:, j].mul_(j) for j in range(16)],
            lambda t: t[3].fill_(y[0, 0]),
        )
    ]
    return {f"f{i}": tensor.float() for i, tensor in enumerate(made)}


def test_every_device_op_gives_cpu_torchs_values(all_on_devices, monkeypatch):
    used = set()
    for table in (lowering.ELEMENTWISE, lowering.POSITIONAL):
        for name, function in table.items():
            spy = lambda *a, _n=name, _f=function, **k: used.add(_n) or _f(*a, **k)  # noqa: E731
            monkeypatch.setitem(table, name, spy)

    def build():
        x, y = (torch.arange(256.0).view(16, 16) * step % 257 / 258 + 1e-3 for step in (37, 101))
        return holder(**formulas(x, y))

    truth = values(build())
    for name, got in values(make(build)).items():
        np.testing.assert_allclose(got, truth[name], rtol=2e-5, atol=2e-6, err_msg=name)
    assert used == {*lowering.ELEMENTWISE, *lowering.POSITIONAL}


def test_reductions_of_a_large_tensor(all_on_devices):
    def reductions(w):
        v = torch.ones(32)
        found = [w.sum(0), w.mean(), w.std(1), w.var(unbiased=False), w.norm(dim=0), w.norm(1)]
        found += [w.max(), w.min(), w.amax(1), w.amin(0), (w > 2).any(0), (w > -2).all(), w @ v]
        found += [w @ v[:, None], torch.norm_except_dim(w, 2, 0), (w > 0).sum()]
        return torch.cat([r.flatten().float() for r in found])

    got = values(make(lambda: holder(w=(w := torch.randn(8, 32)), r=reductions(w))))
    np.testing.assert_allclose(got["r"], reductions(torch.tensor(got["w"])), atol=1e-5, rtol=1e-5)


def test_small_steps_that_need_data():
    def build():
        model = nn.Sequential(*(nn.Dropout(p.item()) for p in torch.linspace(0, 0.3, 3)))
        table = np.zeros(8, np.float32)
        model.register_buffer("table", torch.from_numpy(table))
        model.register_buffer("before", model.table + 1)
        table[3] = 7
        model.rates = torch.linspace(0, 1, 5).tolist()
        model.picked = torch.arange(8)[torch.arange(8) > 4]
        model.listed = torch.tensor([torch.ones(()) * 2, torch.ones(3).sum()])
        model.precise = torch.arange(8, dtype=torch.float64).mul(1e5 + 0.1).sin().float()
        model.turns = torch.view_as_real(torch.polar(torch.ones(8), torch.arange(8.0)))
        model.norm = nn.BatchNorm1d(2)
        model.width = model.norm(torch.arange(8.0).view(4, 2)).shape[1]
        return model

    model, truth = make(build), build()
    assert_like_cpu_torch(build, model)
    assert ([d.p for d in model[:3]], model.rates) == ([d.p for d in truth[:3]], truth.rates)


def test_a_draw_read_by_the_constructor_is_the_draw_that_is_kept():
    def build():
        layer = nn.Linear(128, 64)
        layer.largest = layer.weight.max().item()
        return layer

    model = make(build)
    assert model.largest == values(model)["weight"].max()


def test_copies_are_equal_but_untied_and_shared_data_is_tied():
    def build():
        first = nn.Linear(128, 64)
        model = nn.Sequential(first, copy.deepcopy(first), nn.Linear(128, 64), nn.Linear(128, 64))
        model[2].weight.data = first.weight.data
        init.zeros_(model[1].bias)
        return model

    model = make(build)
    got = values(model)
    assert model[2].weight is model[0].weight is not model[1].weight
    np.testing.assert_array_equal(got["0.weight"], got["1.weight"])
    assert got["0.bias"].all()
    assert not got["1.bias"].any()
    assert abs(np.corrcoef(got["0.weight"].ravel(), got["3.weight"].ravel())[0, 1]) < 0.05


def test_the_mesh_overrules_the_constructors_device():
    expected = values(make(lambda: nn.Linear(128, 64)))
    np.testing.assert_equal(values(make(lambda: nn.Linear(128, 64).to("jax"))), expected)
    np.testing.assert_equal(values(make(lambda: nn.Linear(128, 64, device="cuda"))), expected)


def test_nn_transformer():
    def build():
        return nn.Transformer(32, 4, 2, 2, 64, batch_first=True)

    assert_like_cpu_torch(build, make(build))


def test_tensors_passed_in_and_tensors_left_outside():
    table, kept = torch.randn(8, 8), []

    def build():
        kept.append(lambda scale=torch.arange(3.0): scale)  # noqa: B008
        return nn.Sequential(nn.Embedding.from_pretrained(table), holder(twice=table * 2))

    got = values(make(build))
    np.testing.assert_array_equal(got["0.weight"], table)
    np.testing.assert_array_equal(got["1.twice"], table * 2)
    assert torch.equal(kept[0]() + 1, torch.tensor([1.0, 2, 3]))
    with pytest.raises(RuntimeError, match="Register it as a buffer"):
        kept[0]().add_(1)


def mixed():
    w = torch.empty(64, 128)
    init.trunc_normal_(w[:16], std=0.5)
    w[16:].T.uniform_(-1, 3).mul_(0.3).add_(0.1)
    return holder(w=w, b=torch.randn(64, 128) * 0.02 + 1, order=torch.randperm(8))


def test_a_seed_gives_the_same_weights_on_any_mesh():
    expected = values(make(mixed, 5))
    for mesh, spec in [
        (jax_mesh(x=1), P()),
        (jax_mesh([3, 1, 2, 0, 7, 6, 5, 4], a=2, b=4), P(("b", "a"))),
        (jax_mesh(explicit=True, a=2, b=4), P("b", "a")),
    ]:
        with jax.set_mesh(mesh):
            model = make(mixed, 5, mesh, lambda _, t, spec=spec: spec if t.ndim == 2 else P())
        assert model.w.jax().sharding.is_equivalent_to(jax.NamedSharding(mesh, spec), 2)
        assert model.w.jax().sharding.mesh == mesh
        np.testing.assert_equal(values(model), expected)
    assert not (values(make(mixed, 6))["b"] == expected["b"]).all()


def test_torchs_generators_are_followed():
    def drawn(seed=None):
        return values(make(lambda: nn.Linear(128, 64), seed))["weight"]

    torch.manual_seed(3)
    first, second = drawn(), drawn()
    state = torch.get_rng_state()
    assert (first == drawn(seed=3)).all()
    assert torch.equal(state, torch.get_rng_state())
    assert (first != second).mean() > 0.99

    def build():
        generator = torch.Generator().manual_seed(1)
        a, b = (torch.randn(64, 128, generator=generator) for _ in range(2))
        return holder(a=a, b=b, again=torch.randn(64, 128, generator=generator.manual_seed(1)))

    got = values(make(build, 0))
    assert (got["a"] != got["b"]).mean() > 0.99
    assert (got["a"] == got["again"]).all()
    assert (got["a"] == values(make(build, 1))["a"]).all()


def test_the_generator_is_threefry():
    key, positions = np.array([0x13198A2E, 0x03707344], np.uint32), np.arange(5, dtype=np.uint32)
    x, y = threefry_2x32(key, np.concatenate([0 * positions, positions])).reshape(2, -1)
    np.testing.assert_array_equal(draws.random_bits(key, jax.numpy.arange(5)), x ^ y)


def test_more_layers_compile_nothing_more():
    def build(layers):
        model = transformers.LlamaForCausalLM(llama_config(num_hidden_layers=layers))
        for depth, layer in enumerate(model.model.layers, 1):
            init.normal_(layer.mlp.down_proj.weight, std=1 / depth)
        return model

    make(lambda: build(1))
    with compilations() as seen:
        make(lambda: build(4))
    assert not seen


LARGE = (2048, 1024)


def experts(w):
    for expert in w.view(32, 64, -1):
        init.kaiming_uniform_(expert)


@pytest.mark.parametrize(
    "initialise",
    [
        lambda w: w.normal_()[2].zero_(),
        init.trunc_normal_,
        init.eye_,
        experts,
        lambda w: w.copy_(torch.cat([torch.randn(1024, 1024), torch.rand(1024, 1024)], 1).T),
        lambda w: w.div_(w.normal_().norm(dim=1, keepdim=True)),
    ],
)
def test_no_device_or_host_holds_more_than_a_shard(initialise, monkeypatch):
    compiled, held = elementwise._compiled, []

    def measured(*key):
        def run(*arguments):
            function = compiled(*key).lower(*arguments).compile()
            used = function.memory_analysis()
            held.append(
                used.argument_size_in_bytes + used.temp_size_in_bytes + used.output_size_in_bytes
            )
            return function(*arguments)

        return run

    monkeypatch.setattr(elementwise, "_compiled", measured)
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        model = make(parameter(initialise, LARGE))
    shard = model.w.jax().nbytes // 8
    assert shard <= max(held) < 1.1 * shard
    assert max(event.cpu_memory_usage for event in profile.events()) < shard / 10
    assert values(model)["w"].std() > 0


def test_pieces_of_a_large_tensor_are_independent():
    w = values(make(parameter(experts, LARGE)))["w"].reshape(32, -1)
    np.testing.assert_allclose(np.corrcoef(w), np.eye(32), atol=0.02)
    np.testing.assert_allclose(w.std(1), math.sqrt(2 / 1024), rtol=0.01)


def test_a_large_piece_from_the_host_goes_to_no_device_whole(monkeypatch):
    monkeypatch.delattr(elementwise, "_look_up")
    table = torch.arange(2000 * 1024.0).view(2000, 1024)
    model = make(parameter(lambda w: w[:2000].copy_(table), LARGE))
    np.testing.assert_array_equal(values(model)["w"], torch.cat([table, torch.zeros(48, 1024)]))


def test_64_bit_values_are_narrowed_only_if_they_fit(all_on_devices):
    assert values(make(lambda: holder(n=torch.arange(256) * 2**33 // 2**33)))["n"][-1] == 255
    with pytest.raises(sv.ShardingError, match="n: its values don't fit int32"):
        make(lambda: holder(n=torch.arange(256) * 2**33))
    with pytest.warns(UserWarning, match="weight is stored as float32"):
        make(lambda: nn.Linear(8, 8, bias=False, dtype=torch.float64))


def modes():
    patched = init._no_grad_trunc_normal_
    return torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack(), patched


@pytest.mark.parametrize(
    ("initialise", "error", "message"),
    [
        (
            lambda w: w.copy_(w.normal_().cumsum(0)),
            sv.ShardingError,
            r"w: aten.cumsum.*2048 × 1024",
        ),
        (lambda w: w.cauchy_(), sv.ShardingError, r"w: aten.cauchy_.*shard_model"),
        (lambda w: w.tolist(), sv.ShardingError, "tolist needs a whole"),
        (lambda w: w.nonzero(), sv.ShardingError, "aten.nonzero"),
        (lambda w: w.view(torch.int32).add_(1), sv.ShardingError, "aten.add_.*aten.view.dtype"),
        (lambda w: w[0].expand(2, -1).normal_(), sv.ShardingError, "aten.normal_.*share memory"),
        (lambda w: init.trunc_normal_(w, a=50, b=60), sv.ShardingError, "trunc_normal_"),
        (lambda w: w[0].numpy().fill(1), ValueError, "read-only"),
        (lambda w: w.normal_(0, -1), RuntimeError, "std >= 0"),
        (lambda w: w[0].copy_(torch.ones(3)), RuntimeError, "size"),
        (lambda w: 1 / 0, ZeroDivisionError, "division"),
    ],
)
def test_errors_name_the_cause_and_leak_nothing(initialise, error, message, env):
    before = modes()
    with jax.checking_leaks(), pytest.raises(error, match=message):
        make(parameter(initialise, LARGE))
    assert modes() == before
    assert type(torch.ones(1)) is torch.Tensor
    assert torch.rand(2, device="jax").numpy().shape == (2,)


def test_bad_arguments():
    with pytest.raises(sv.ShardingError, match=r"weight \(3 × 3\).*doesn't divide"):
        make(lambda: nn.Linear(3, 3), sharder=lambda *_: P("x"))
    with pytest.raises(TypeError, match=r"torch\.nn\.Module, not dict"):
        make(dict)
    with pytest.raises(TypeError, match="seed must be an integer"):
        make(nn.ReLU, seed=1.5)
    with pytest.raises(sv.ShardingError, match=r"weight: .*meta device"):
        make(lambda: nn.Linear(8, 8, device="meta"))
    with pytest.raises(sv.ShardingError, match="lazy"):
        make(lambda: nn.LazyLinear(8))
    assert isinstance(make(nn.ReLU), nn.ReLU)


def test_torch_still_hides_that_batch_norm_writes():
    assert not torch.ops.aten.native_batch_norm.default._schema.is_mutable


def test_torch_still_has_no_op_for_trunc_normal():
    assert not hasattr(torch.ops.aten, "trunc_normal_")
