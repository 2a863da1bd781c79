"""Indices and other values that the CPU refuses are refused on JAX, and no others."""

import jax
import jax.numpy as jnp
import pytest
import torch
from torch.nn import functional as f

import shardviz as sv
from op_comparison import fault_of
from shardviz._torch.compat.jax_precision import x64
from shardviz._torch.ops import checks
from test_keep_sharding import lines


@pytest.fixture(autouse=True)
def distributions_validate(monkeypatch):
    """A call of torch.compile in another test turns this off for the whole process."""
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)


INDEXING = lines("""
    f.embedding(i, x.T) | f.embedding_bag(i, x.T, i[:1] * 0) | x.gather(1, i[None]) | x[0].take(i)
    x.index_select(1, i) | x[:, i] | x[..., i] | x[None, 0, i] | x[i * 0, i] | x[:, i[1]]
    x[0].take_along_dim(i) | x.take_along_dim(i[None], 1) | torch.ops.aten.gather(x, 1, i[None])
    x[:, i] = 1 | x[0, i[1]] = 1 | x[0].index_put((i,), x[1, :2]) | x[0].index_put_((i,), x[1, :2])
    x.scatter(1, i[None], 1.0) | x.scatter_(1, i[None], x + 1) | x.scatter_add(1, i[None], x)
    x.scatter_reduce(1, i[None], x, "amax") | x[0].put(i, x[1, :2]) | x.index_fill(1, i, 2)
    x.index_add(1, i, x[:, :2]) | x.index_add_(1, i, x[:, :2] + 1) | x.index_copy(1, i, x[:, :2])
    x.index_fill_(1, i, 2) | torch.gather(x, 1, i[None], out=x.new_empty(1, 2)) | f.one_hot(i, 4)
    f.nll_loss(x, i) | f.nll_loss(x[..., None, None], i[:, None, None]) | f.cross_entropy(x, i)
    f.cross_entropy(x, i, x[0]) | f.cross_entropy(x, i, label_smoothing=0.1)
    f.cross_entropy(x[0], i[1]) | f.cross_entropy(x, i, ignore_index=-1) | f.multi_margin_loss(x, i)
    f.multilabel_margin_loss(x, i[:, None].expand(2, 4))
    f.max_unpool1d(x[:1, :2], i[None], 2) | torch.searchsorted(x[0], x[1], sorter=i.repeat(2))
""")
OTHERS = lines("""
    i // i[1] | i % i[1] | i.fmod(i[1]) | 3 % i[1] | i.div(i[1], rounding_mode="trunc")
    i //= i[1] + 0 | torch._check_tensor_all(x * i[1] > 0)
    (x * i[1]).multinomial(1) | (x / i[1]).multinomial(1) | (x + i[1] - 1).multinomial(1)
    f.binary_cross_entropy(x + 1 - i[1], x) | f.binary_cross_entropy(x, x + i[1] - 1)
    torch.bernoulli(x + i[1] - 1) | x.bernoulli_(x + i[1] - 1) | torch.poisson(x + i[1] - 1)
    torch.normal(x, x + i[1] - 1) | x.masked_scatter(x > i[1], x[0])
    torch.linalg.cholesky(x[:1, :1] + i[1] - 1) | torch.distributions.Normal(x, x * i[1])
    torch._assert_async(i[1]) | torch._assert_async(i[1], "no")
""")
VALUES = torch.arange(1.0, 9).view(2, 4) / 10


def run(code, x, i):
    exec(code, {"torch": torch, "f": f, "x": x.clone(), "i": i.clone()})


def error_of(call):
    try:
        call()
    except (IndexError, RuntimeError, ValueError) as error:
        return error
    return None


def on_cpu(code, i):
    return error_of(lambda: run(code, VALUES, torch.tensor(i)))


def eagerly(code, i):
    with sv.keep_sharding():
        return error_of(lambda: run(code, VALUES.to("jax"), torch.tensor(i).to("jax")))


def compiled(code):
    """A function from the indices to the error of the first check that fails."""
    found = []

    @jax.jit
    def program(x, i):
        with checks.collected() as made:
            sv.interop.call_torch(lambda *tensors: run(code, *tensors), x, i)
        found[:] = [check.error(check.message) for check in made]
        return [check.passed for check in made]

    def first_error(i):
        with x64():
            passed = program(VALUES.numpy(), jnp.array(i))
        return next((error for error, ok in zip(found, passed, strict=True) if not ok), None)

    return first_error


def assert_alike(found, expected):
    assert isinstance(found, type(expected)), (found, expected)


@pytest.mark.parametrize("code", INDEXING)
def test_an_index_is_checked_in_a_program(code):
    first_error = compiled(code)
    for index in (-5, -4, -1, 3, 4, 2**32):
        assert_alike(error := first_error([0, index]), on_cpu(code, [0, index]))
        words = "index out of range in self" if "f.embedding(" in code else "size 4"
        assert error is None or (isinstance(error, IndexError) and words in str(error))


@pytest.mark.parametrize("code", INDEXING)
def test_an_index_is_checked_eagerly(code):
    assert isinstance(eagerly(code, [0, 4]), IndexError)


def test_an_embedding_has_torchs_own_message():
    code = "f.embedding(i, x.T)"
    errors = compiled(code)([0, 4]), eagerly(code, [0, 4]), on_cpu(code, [0, 4])
    assert {(type(each), str(each)) for each in errors} == {
        (IndexError, "index out of range in self")
    }


@pytest.mark.parametrize("code", OTHERS)
def test_other_values_are_checked(code):
    first_error, expected = compiled(code), on_cpu(code, [0, 0])
    assert expected is not None
    assert_alike(first_error([0, 0]), expected)
    assert_alike(eagerly(code, [0, 0]), expected)
    assert first_error([0, 1]) is on_cpu(code, [0, 1]) is None


@pytest.mark.parametrize("code", lines("x // i[1] | i / i[1] | i % 0.0 | x[i + 9, i[:0, None]]"))
def test_what_the_cpu_allows_passes(code):
    assert compiled(code)([0, 0]) is on_cpu(code, [0, 0]) is None


@pytest.mark.parametrize("dim", [None, 1])
def test_take_along_dim_takes_32_bit_indices(dim):
    values, index = VALUES.clone().requires_grad_(), torch.tensor([[3, 0]])
    assert not fault_of(lambda x, i: x.take_along_dim(i, dim), values, index)


def test_a_librarys_check_names_its_line():
    error = compiled("torch.distributions.Normal(x, x * i[1])")([0, 0])
    assert "distribution.py:" in str(error)


def test_a_constant_index_is_checked_where_no_checks_are_collected():
    with pytest.raises(IndexError, match="size 4"):
        sv.interop.jax_jit(lambda x: x[:, [0, 4]])(VALUES)


def test_an_index_of_bytes_is_a_mask():
    with sv.keep_sharding():
        assert VALUES.to("jax")[torch.tensor([0, 1], dtype=torch.uint8)].shape == (1, 4)


@pytest.mark.parametrize(
    "code",
    lines("""
    x[i * 0, i] | x.gather(1, i[None]) | x.gather(1, x.argmax(1, True) + 4) | f.nll_loss(x, i)
    f.binary_cross_entropy(x + 9, x.detach().sigmoid())
    """),
)
def test_a_prepared_models_result_is_checked(code):
    result = sv.Mesh.fsdp_mesh().prepare(torch.nn.Linear(8, 8))(torch.ones(2, 8))[:, :4]
    with pytest.raises(type(on_cpu(code, [0, 4]))):
        run(code, result, torch.tensor([0, 4]))
