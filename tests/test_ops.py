"""Each op that stands in for torchax's gives the CPU's values and gradients, and is still needed.

`make ops` compares all of torch's ops, on many more samples.
"""

import operator

import jax
import pytest
import torch
from torch import linalg, special
from torch.nn import functional as f

import shardviz as sv
from op_comparison import differentiated, fault, fault_of, on_cpu
from shardviz._compat.torchax_tensors import default_env
from shardviz._sharding.torch_conversion import array_of, to_host
from shardviz._torch.compat.jax_precision import x64
from shardviz._torch.compat.torchax_ops import STAND_INS
from support import sampled

pytestmark = pytest.mark.filterwarnings("ignore:.*is deprecated in favor of")


def normal(*shape):
    return torch.randn(shape, generator=torch.manual_seed(sum(shape))).requires_grad_()


KINKS = torch.tensor([-100.0, -3, -1, 0, 0.5, 1, 3, 6, 100]).requires_grad_()
TIES = torch.tensor([[0.0, 0, 0], [1, 2, 2], [1, 1, 2]]).requires_grad_()
LARGE, FEW = torch.tensor([3, 7, 2**24 + 1, -(2**24) - 3]), torch.tensor([0, 2, 2, 1])
BYTES = torch.tensor([200, 0, 100], dtype=torch.uint8)
NARROW, SQUARE, IMAGES = normal(4, 300).detach().bfloat16(), normal(3, 3), normal(1, 4, 6, 8)
POSITIVE = (SQUARE @ SQUARE.T + torch.eye(3)).detach().requires_grad_()
CASES = {
    "abs": (torch.abs, KINKS),
    "copysign": (lambda x: x.copysign(-1), KINKS),
    "clamp": (lambda x: (x.clamp(0, 1), x.clamp_min(0), x.clamp_max(1), x.clamp(x * 0)), KINKS),
    "hardtanh": (f.relu6, KINKS),
    "hardsigmoid": (f.hardsigmoid, KINKS),
    "hardswish": (f.hardswish, KINKS),
    "leaky_relu": (f.leaky_relu, KINKS),
    "elu": (f.selu, KINKS),
    "celu": (lambda x: f.celu(x, 0.5), KINKS),
    "softplus": (f.softplus, KINKS),
    "mish": (f.mish, KINKS),
    "logsigmoid": (f.logsigmoid, KINKS),
    "i0": (torch.i0, TIES),
    "polygamma": (lambda x: ((x - 8.4).digamma(), (x - 8.4).polygamma(2)), TIES),
    "grid_sample": (
        lambda x, grid: f.grid_sample(x, grid * 4, padding_mode="reflection", align_corners=True),
        IMAGES,
        normal(1, 5, 5, 2),
    ),
    "grid_sample on the edge": (
        lambda x, grid: f.grid_sample(x, grid, padding_mode="border", align_corners=True),
        normal(1, 2, 3, 3, 3),
        (TIES - 1).detach()[None, None, None].requires_grad_(),
    ),
    "polygamma at halves": (lambda x: (x - 8.5).polygamma(4), TIES.detach()),
    "polygamma at poles": (lambda x: (x - 2).polygamma(2), TIES.detach()),
    "zeta": (lambda x: special.zeta(x[:, None], x), KINKS.detach()[1:-1].round()),
    "erfcx": (lambda x: special.erfcx(x.abs() + 1), KINKS),
    "polar": (lambda x: torch.view_as_real(torch.polar(x, x + 1)), TIES),
    "multi_margin": (lambda x, i: f.multi_margin_loss(x, i[:3]), TIES, FEW),
    "multilabel_margin": (
        f.multilabel_margin_loss,
        TIES,
        torch.tensor([[0, -1, 2], [1, 1, -1], [2, 0, -1]]),
    ),
    "clamp between equal bounds": (lambda x: (3 * x - 2).clamp(x, x.detach()), TIES),
    "sinc": (torch.sinc, KINKS),
    "log_ndtr": (special.log_ndtr, KINKS),
    "bce": (lambda x: f.binary_cross_entropy(x.sigmoid(), (x > 0).float()), KINKS),
    "xlogy": (lambda x: (x.xlogy(x.detach()), special.xlog1py(x, x.detach() - 1)), TIES),
    "atan2": (lambda x: x.atan2(x), TIES),
    "angle": (lambda x: torch.complex(x, x).angle(), TIES),
    "power of 0": (lambda x: x**0, TIES),
    "power of integers": (lambda x: x[:2] ** 9, LARGE),
    "norm": (lambda x: (f.normalize(x, eps=0.1), x.norm(3, 1), x.norm(torch.inf, 1)), TIES),
    "narrow norm": (lambda x: (x.half() * 100).norm(dim=1).float(), NARROW),
    "dist": (lambda x: x.dist(x), TIES),
    "cdist": (lambda x: torch.cdist(x, x), SQUARE),
    "cdist by product": (lambda x: torch.cdist(x, x, 2, "use_mm_for_euclid_dist"), TIES),
    "largest distance": (lambda x: (torch.cdist(x, x, torch.inf), torch.pdist(x, torch.inf)), TIES),
    "pdist": (torch.pdist, SQUARE),
    "var": (lambda x: x.var(dim=[]), SQUARE),
    "std": (lambda x: (x.std(1), *torch.std_mean(x, 1)), TIES),
    "max": (lambda x: (*x.max(1), *x.min(1)), TIES),
    "cummax": (lambda x: (*x.cummax(-1), *x.cummin(0)), TIES),
    "fmax": (lambda x: (x.fmax(x.detach()), x.fmin(x.detach())), TIES),
    "tensor": (lambda x: x[1, :2] * torch.tensor([1, 2.5], device=x.device), TIES),
    "as_tensor": (lambda x: x[1, :2] * torch.as_tensor([1, 2.5], device=x.device), TIES),
    "new_tensor": (lambda x: x[1, :2] * x.new_tensor([1, 2.5]), TIES),
    "full": (lambda x: torch.full((300,), 1.001, device=x.device) * x, NARROW),
    "arange": (lambda x: x[:3] + torch.arange(0.5, 3, device=x.device), KINKS),
    "linspace": (
        lambda i: i + torch.linspace(0, 2**24 + 3, 4, dtype=i.dtype, device=i.device),
        FEW,
    ),
    "empty": (lambda x: torch.ops.aten.empty([2], device=x.device).zero_(), KINKS.detach()),
    "complex": (torch.complex, SQUARE.detach().double(), SQUARE.detach().double()),
    "window": (lambda x: x * torch.hann_window(9, device=x.device), KINKS),
    "sum": (lambda x: (x.sum(dtype=torch.float32), x.mean(1, dtype=torch.float32)), NARROW),
    "sum of bytes": (lambda x: (x.sum() - 400, x.cumsum(0), x.prod(), x.cumprod(0)), BYTES),
    "division": (lambda x: (x.div(1, rounding_mode="trunc"), x.fmod(2)), LARGE),
    "ldexp": (torch.ldexp, SQUARE, SQUARE),
    "sign": (lambda x: x.log().sign(), KINKS.detach()),
    "addmm": (lambda x: torch.addmm(x.detach() * torch.nan, x, x, beta=0), SQUARE),
    "layer_norm": (lambda x: f.layer_norm(x, [300]), NARROW + 30),
    "group_norm": (lambda x: f.group_norm(x[None], 4), NARROW + 100),
    "lgamma": (
        lambda x: (x.lgamma(), x.digamma(), x.logit(), x.polygamma(1)),
        NARROW[0] * 0 + 0.25,
    ),
    "sort": (lambda x: (*x.sort(descending=True), x.argsort(descending=True)), TIES),
    "topk": (lambda x: x.topk(2, largest=False), BYTES),
    "median": (lambda x: (x.median(), x.nanmedian(), *x.median(0, True)), TIES),
    "median with NaN": (lambda x: (*x.log().median(0), *x.log().nanmedian(0)), KINKS.detach()),
    "median of integers": (lambda x: (x.abs() + 2**24).median(), LARGE),
    "kthvalue": (lambda x: x.kthvalue(2), torch.tensor([2**24 + 1, 2**24, 2**24 + 3])),
    "mode": (lambda x: x.mode(1), TIES),
    "tied scatter_reduce": (
        lambda x, i: x.scatter_reduce(1, i[None, 1:], x * 1, "amax", include_self=False),
        TIES,
        FEW,
    ),
    "tied embedding_bag": (lambda w, i: f.embedding_bag(i[None], w, mode="max"), TIES, FEW),
    "tril_indices": (lambda x: torch.tril_indices(3, 2, dtype=torch.int32, device=x.device), FEW),
    "unravel_index": (lambda i: torch.unravel_index(i.int() + 3, (2, 2)), FEW),
    "bilinear": (lambda i: f.bilinear(i, i, i.expand(2, 4, 4)), FEW.int()),
    "slice_scatter": (lambda x: x.slice_scatter(2 * x[:, :1], -1, 0, 1), SQUARE),
    "put": (lambda x, i: x.put(i, x[:4], accumulate=True), KINKS, FEW),
    "scatter_reduce": (lambda i: i.scatter_reduce(0, i, -i - 3, "amin", include_self=False), FEW),
    "linear": (lambda x: f.linear(input=x, weight=x), SQUARE),
    "einsum": (lambda x: torch.einsum("ij,jk,kl", [x, x, x]), SQUARE),
    "irfft2": (lambda x: torch.fft.irfft2(torch.fft.rfft2(x), (3, 3)), SQUARE),
    "embedding_bag": (lambda w, i: f.embedding_bag(i, w, i[:2], padding_idx=0), SQUARE, FEW),
    "conv_transpose": (lambda x, w: f.conv_transpose2d(x, w, groups=2), IMAGES, normal(4, 3, 2, 2)),
    "avg_pool": (lambda x: f.avg_pool2d(x, 3, 2, 1, ceil_mode=True), IMAGES),
    "adaptive_max_pool": (lambda x: f.adaptive_max_pool2d(x, (4, 3), True), IMAGES),
    "dilated max_pool": (lambda x: f.max_pool2d(x, 2, 2, 1, 2, True), IMAGES),
    "tied max_pool": (
        lambda x: f.max_pool2d(x, (3, 2), padding=1, return_indices=True),
        normal(8, 2, 6, 6).detach().round().requires_grad_(),
    ),
    "max_unpool": (lambda x: f.max_unpool2d(*f.max_pool2d(x, 2, return_indices=True), 2), IMAGES),
    "overlapping max_unpool": (lambda x, i: f.max_unpool1d(x[:1], i[None] * 0, 2), TIES, FEW[:3]),
    "antialias": (lambda x: f.interpolate(x, (3, 11), mode="bicubic", antialias=True), IMAGES),
    "bicubic": (lambda x: f.interpolate(x[None, None], (3, 511), mode="bicubic"), NARROW),
    "solve": (lambda a, b: (linalg.solve(a, b), linalg.solve_ex(a, b).result), POSITIVE, SQUARE),
    "logdet": (lambda a: torch.logdet(-a), POSITIVE.detach()),
    "qr": (lambda a: linalg.qr(a[:, :2], "complete").Q.abs(), SQUARE.detach()),
    "householder": (lambda a: linalg.householder_product(a[:, :2], a[0, :2]), SQUARE),
    "ldl": (lambda a: linalg.ldl_factor_ex(a + a.T), SQUARE.detach()),
    "lstsq": (lambda a, b: linalg.lstsq(a, b).solution, torch.eye(3).requires_grad_(), SQUARE),
    "cholesky": (lambda a: linalg.cholesky(a, upper=True), POSITIVE),
    "cholesky_inverse": (lambda a: a.cholesky_inverse(upper=True), POSITIVE.detach().triu()),
    "cholesky_solve": (lambda a: a.cholesky_solve(a.triu().expand(2, 3, 3), True), POSITIVE),
    "eigvalsh": (linalg.eigvalsh, SQUARE),
    "hermitian pinv": (lambda a: linalg.pinv(a, hermitian=True), SQUARE),
    "pinv": (lambda a: linalg.pinv(a, atol=a.new_ones(())), SQUARE.detach()),
}
SHARES = torch.tensor([0.1, 0.2, 0.3, 0.4]).expand(4000, 4).clone()
DRAWS = {
    "normal": lambda x: torch.normal(x * 10, x),
    "normal around a number": lambda x: torch.normal(3.0, x),
    "randn_like": lambda x: torch.randn_like(x.bfloat16()),
    "rand_like": lambda x: torch.rand_like(x.bfloat16()).floor() * 1000,
    "bernoulli": lambda x: torch.bernoulli(x, 0.3),
    "multinomial": lambda x: x.multinomial(2).float(),
    "multinomial with replacement": lambda x: x.multinomial(3, True).float(),
    "poisson": torch.poisson,
    "gamma": lambda x: torch.distributions.Gamma(x + 1, 2.0).sample(),
}


def fault_in(name):
    if name in CASES:
        return fault_of(*CASES[name])
    torch.manual_seed(0)
    expected, found = DRAWS[name](SHARES), to_host(sv.interop.jax_jit(DRAWS[name])(SHARES).jax())
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return "another shape or dtype"
    moments = [torch.stack(torch.std_mean(each.float(), 0)) for each in (found, expected)]
    return "" if torch.allclose(*moments, atol=0.1) else f"other moments: {moments}"


@pytest.mark.parametrize("name", [*CASES, *DRAWS])
@pytest.mark.parametrize("has_64_bits", [True, False])
def test_it_is_as_on_the_cpu(name, has_64_bits):
    with x64(has_64_bits):
        assert not fault_in(name)


@pytest.fixture
def torchax_alone(monkeypatch):
    for op in list(STAND_INS):
        monkeypatch.delitem(STAND_INS, op)


def test_torchax_still_draws_alike_for_every_row(torchax_alone):
    """On few rows, since it compiles each by itself."""
    choices = sv.interop.jax_jit(lambda x: x.multinomial(3, True))(SHARES[:8]).jax()
    assert (choices == choices[0]).all()


@pytest.mark.parametrize("name", [name for name in (*CASES, *DRAWS) if "multinomial" not in name])
def test_torchax_still_needs_it(name, torchax_alone):
    if name in ("atan2", "ldexp", "antialias", "tied max_pool") and torch.__version__ < "2.13":
        pytest.skip("This fault came with a later torch or JAX.")
    if name == "i0" and jax.__version_info__ >= (0, 12):
        pytest.skip("JAX has mended this, and the stand-in can go once no older one is supported.")
    try:
        with x64():
            found = fault_in(name)
        found = found or fault_in(name)
    except Exception as error:
        found = repr(error)
    assert found


MIXED = [
    *(torch.add, torch.sub, torch.mul, torch.div, torch.maximum, torch.pow, torch.remainder),
    *(torch.clamp_min, torch.gt, torch.floor_divide, torch.rsub, operator.mul, operator.sub),
    lambda a, b: torch.where(a > 1, a, b),
    lambda a, b: torch.addcmul(a, a, b),
]


@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.int8])
@pytest.mark.parametrize("wide", [torch.float32, torch.int32])
def test_a_tensor_of_no_dimensions_widens_no_other_of_its_kind(narrow, wide):
    def mixed(many, one):
        return [each for op in MIXED for each in (op(many, one), op(one, many))]

    assert not fault_of(mixed, torch.tensor([1, 2, 3], dtype=narrow), torch.tensor(2, dtype=wide))


def test_a_wide_scale_of_narrow_values_gets_its_gradient():
    assert not fault_of(torch.mul, NARROW[0, :4], torch.tensor(2.5, requires_grad=True))


def test_torchax_still_widens_by_a_tensor_of_no_dimensions():
    """When it doesn't, drop _torch/compat/torchax_promotion.py."""
    with default_env():
        many, one = torch.ones(2, dtype=torch.bfloat16, device="jax"), torch.ones((), device="jax")
        assert (many * one).dtype is torch.float32


def test_a_determinants_methods_do_not_end_the_process():
    assert not fault_of(lambda a: (a.logdet(), *a.slogdet()), POSITIVE)


def test_long_integers_give_no_warning():
    assert not fault_of(lambda x: (x.long(), torch.where(x > 5, 1, 0)), KINKS)


def test_a_generator_gives_new_numbers_for_each_draw():
    def draws():
        generator = torch.Generator().manual_seed(3)
        with sv.keep_sharding():
            return [torch.randn(4, generator=generator, device="jax").tolist() for _ in range(2)]

    first, second = draws()
    assert first != second
    assert draws() == [first, second]


def test_a_lowering_of_the_users_own_comes_first(monkeypatch):
    env = default_env()
    monkeypatch.setattr(env, "_ops", dict(env._ops))
    env.override_op_definition(torch.ops.aten.abs, lambda x: x * 2)
    assert sv.interop.jax_jit(torch.abs)(-torch.ones(1)).jax() == -2


@pytest.mark.parametrize("name", sampled(CASES, every=5))
@pytest.mark.parametrize("is_inside", [True, False])
def test_it_is_as_on_the_cpu_for_a_prepared_models_weights(name, is_inside):
    """Split over two devices, in the model's program or op by op outside it."""
    function, *tensors = CASES[name]

    class Holder(torch.nn.ParameterList):
        __call__ = torch.nn.Module.__call__

        def forward(self):
            return function(*self)

    model = Holder(
        [torch.nn.Parameter(each.detach().clone(), each.requires_grad) for each in tensors]
    )
    sv.Mesh({"data": 2}, lambda _, x: jax.P("data") if x.shape[0] % 2 == 0 else jax.P()).prepare(
        model
    )
    found = differentiated((lambda *_: model()) if is_inside else function, model)
    results, grads = jax.tree.map(array_of, (found[0], list(found[2])))
    with x64():
        assert not fault((results, grads), on_cpu(function, tensors))
