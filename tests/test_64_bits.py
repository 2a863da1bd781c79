"""With JAX's 64-bit types on, as for a prepared model, ops give exactly the CPU's dtypes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from torch.nn import functional as f

import scripts
import shardviz as sv
from op_comparison import fault_of, float64_ops
from shardviz._compat.torchax_tensors import default_env
from shardviz._sharding.torch_conversion import array_of
from shardviz._torch.compat.jax_precision import x64
from test_keep_sharding import lines

OPERANDS = {
    "x": torch.tensor([[0.3, -1.7, 2.1, 0.9]]),
    "b": torch.tensor([[0.3, -1.7, 2.1, 0.9]]).bfloat16(),
    "i": torch.tensor([[3, 1, 2, 0]]),
    "n": torch.tensor([[2**40 + 1, -(2**62) - 3, 7, 2**31]]),
    "d": torch.tensor([[0.3, 0.1, 0.7, 0.9]], dtype=torch.float64),
}
NARROW = lines("""
    i / 3 | i / (i + 1) | i * 0.5 | 0.5 - i | i**0.5 | 2.0**i | i.sqrt() | i.exp() | (i > 1) * 0.5
    (i > 1) + (i > 2) | (i > 1).sin() | i.reciprocal() | i * x | i * b | i[0, 0] * b | i > 0.5
    x * np.float64(0.1) | b * np.float32(0.1) | i.int() * i[0, 0] | i.int() + np.int64(1)
    torch.where(x > 0, 1.0, 0.0) | torch.where(x > 0, i, 0.5) | i.clamp(max=1.5) | i.logsumexp(1)
    i.masked_fill(x > 0, x[0, 2]) | torch.cat([i, b]) | x.topk(2) | x.sort() | x.argmax() | x.max(1)
    torch.searchsorted(i.sort()[0], i) | torch.bucketize(x, x[0, :1]) | f.one_hot(i, 4)
    f.max_pool1d(x[None], 2, return_indices=True) | f.max_pool2d(n[None], (1, 2))
    f.adaptive_avg_pool2d(x[None], (1, 3)) | f.interpolate(x[None], 7, mode="linear")
    f.interpolate(x[None], scale_factor=1.5) | f.cross_entropy(b, i[:, 0]) | f.nll_loss(x, i[:, 0])
    n * 31 + 7 | n // 3 | n % 1000003 | n ^ (n >> 7) | n.sum() | n.cumsum(1) | n.abs() | i**35
    n.div(3, rounding_mode="trunc") | n.clamp(min=2**35) | n == 2**40 | n.topk(2, largest=False)
    torch.zeros(2, device=at) | torch.ones(2, device=at) | torch.eye(2, device=at)
    torch.arange(3, device=at) | torch.arange(0, 1, 0.3, device=at) | torch.arange(3.0, device=at)
    torch.linspace(0, 1, 3, device=at) | torch.full((2,), np.float64(2), device=at) * b[:, :1]
    torch.full((2,), 2**40, device=at) | torch.tensor([2**40, 1], device=at) | x.new_ones(2)
    x.median() | i.median(1) | x.kthvalue(2) | torch.special.entr(x) | i.isclose(i + 1)
    x.to(int) | x.to(dtype=bool) | torch.corrcoef(i) | torch.triu_indices(2, 3, device=at)
    torch.tensor([1.5, 1], device=at) | torch.tensor([], device=at) | torch.tensor(1j, device=at)
""")
WIDE = lines("""
    d * x | d[0, 0] * x[0, 0] | n.double() / 3 | d.lgamma() | d.digamma() | d.polygamma(2)
    d.logit(0.2) | x[0, 0] * torch.tensor(0.1, dtype=torch.float64) | d.softmax(1)
    f.interpolate(d[None, None], (1, 3), mode="bilinear", antialias=True) | f.layer_norm(d, [4])
    torch.tensor(np.array([0.1]), device=at) | torch.arange(0, 1, 0.1, dtype=d.dtype, device=at)
""")
DRAWS = lines("""
    torch.rand(2, device=at) | torch.randn(2, device=at) | torch.randn_like(b) | f.dropout(b)
    torch.normal(x, 1.0) | torch.bernoulli(x, 0.3) | x.exp().multinomial(2) | x.clone().uniform_()
    x.exp().multinomial(2, True) | torch.randint(9, (2,), device=at) | torch.randperm(3, device=at)
    f.gumbel_softmax(x) | torch.distributions.Gamma(x.exp(), x.exp()).sample()
""")


@pytest.fixture(autouse=True)
def _with_64_bits():
    with x64():
        yield


def function_of(code):
    def function(*tensors):
        names = dict(zip(OPERANDS, tensors, strict=True))
        return eval(code, {"torch": torch, "f": f, "np": np, "at": tensors[0].device, **names})

    return function


def traced(code):
    def leaves(*tensors):
        result = function_of(code)(*tensors)
        return list(result) if isinstance(result, tuple) else [result]

    return jax.make_jaxpr(sv.interop.jax_view(leaves))(*map(array_of, OPERANDS.values()))


@pytest.mark.parametrize("code", NARROW + WIDE)
def test_an_op_gives_the_cpus_dtype_and_value(code):
    assert not fault_of(function_of(code), *OPERANDS.values())


@pytest.mark.parametrize("code", NARROW + DRAWS)
def test_an_op_makes_no_float64_and_no_weak_type(code):
    program = traced(code)
    assert not float64_ops(program.jaxpr)
    assert not any(result.weak_type for result in program.out_avals)


@pytest.mark.parametrize("code", DRAWS)
def test_a_draw_has_the_cpus_dtype(code):
    expected = array_of(function_of(code)(*OPERANDS.values()))
    assert traced(code).out_avals[0].dtype == expected.dtype


@pytest.mark.parametrize(
    "code",
    lines("""
    torch.randint(2**62, (99,), device=at) | n.repeat(25, 1).random_()
    n.repeat(25, 1).random_(-(2**62), 2**62) | torch.randint_like(n.repeat(25, 1), 2**62)
    """),
)
def test_integers_are_drawn_over_their_whole_range(code):
    drawn = sv.interop.jax_jit(function_of(code))(*OPERANDS.values()).jax()
    assert drawn.max() > 2**61
    assert (drawn % 2).any()


def test_an_elementwise_op_may_return_no_tensor():
    with sv.keep_sharding():
        x, d = OPERANDS["x"].to("jax"), OPERANDS["d"].to("jax")
        assert (torch.equal(x, x), x.equal(d)) == (True, False)


def test_a_loss_scale_is_not_rounded_to_float16():
    def scaled(x, scale):
        return x * scale, x * 2.0**16, x * 2**16 / 2**16

    assert not fault_of(scaled, torch.tensor([0.25]).half(), torch.tensor(2.0**16))


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_torchax_still_takes_a_python_type_for_a_device():
    with default_env(), pytest.raises(TypeError, match="device=type"):
        torch.ones(2, device="jax").to(int)


def test_torchax_still_makes_float64_of_integers():
    """When it doesn't, part of _torch/compat/torchax_promotion.py can go."""
    with default_env():
        assert (torch.arange(2, device="jax") // 0.5).dtype is torch.float64


def gpt2():
    config = transformers.GPT2Config(vocab_size=64, n_embd=32, n_layer=1, n_head=4)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")


@pytest.mark.parametrize("name", [*scripts.MODELS, "gpt2"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_narrow_models_step_has_no_float64(name, dtype):
    """A TPU emulates float64, or refuses it."""
    make, batches = scripts.MODELS.get(name, (gpt2, scripts.text))
    model = make().to(dtype).train()
    batch = {k: v.to(dtype) if v.is_floating_point() else v for k, v in batches(0).items()}

    def loss(weights, buffers, batch):
        return torch.func.functional_call(model, (weights, buffers), (), batch).loss

    arguments = dict(model.named_parameters()), dict(model.named_buffers()), batch
    arrays = jax.tree.map(lambda tensor: jnp.asarray(array_of(tensor)), arguments)
    step = jax.make_jaxpr(jax.value_and_grad(sv.interop.jax_view(loss)))(*arrays)
    assert not float64_ops(step.jaxpr)
