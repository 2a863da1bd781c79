"""Indices, 64-bit values, seeds and shared memory around a prepared model are as on the CPU."""

import contextlib
import io
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import shardviz as sv
from small_scripts import Around, X, assert_alike, op_by_op, trained
from support import llama

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
GOOD, BAD = torch.arange(8), torch.tensor([0, 1, 2, 3, 4, 5, 6, 8])
INDEXING = {
    "gather": lambda y, i: y.gather(1, i[:, None]),
    "table": lambda y, i: y[i],
    "one_hot": lambda y, i: functional.one_hot(i + y.argmax() * 0, 8) * y,
    "scatter": lambda y, i: y.scatter(1, i[:, None], 0.0),
    "embedding": lambda y, i: functional.embedding(i, y),
    "label": lambda y, i: functional.cross_entropy(y, i),
    "computed": lambda y, i: y[i + y.argmax() * 0],
}


class Indexing(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.layers = nn.ModuleList([Around(), Around()])
        self.layers[1].forward = lambda x, i: function(self.layers[1].layer(x), i)
        self.calls = nn.Buffer(torch.tensor(0))

    def forward(self, x, index):
        self.calls += 1
        return self.layers[1](self.layers[0](x), index)


@pytest.mark.parametrize("name", INDEXING)
def test_an_index_out_of_range_raises_at_once(prepare, name):
    function = INDEXING[name]
    model = prepare(Indexing(function), remat="full" if name in ("table", "computed") else "none")
    for call in (lambda: model(X, BAD), lambda: function(model.layers[0](X), BAD)):
        with pytest.raises(IndexError):
            call()
    assert model.calls == 0
    torch.testing.assert_close(model(X, GOOD).cpu(), Indexing(function)(X, GOOD))


@pytest.mark.parametrize("token", [-1, "the vocabulary's size"])
def test_a_bad_token_changes_no_weight(prepare, token):
    model, ids = prepare(llama(num_hidden_layers=1)), torch.arange(32).view(8, 4)
    ids[1, 1] = model.config.vocab_size if token != -1 else token
    with pytest.raises(IndexError, match="index out of range in self"):
        model(ids, labels=ids)
    assert all(parameter.grad is None for parameter in model.parameters())


def counting():
    def forward(model, x):
        model.seen += x.numel()
        return (x[:-1] * 50257 + x[1:]) % 1009

    model = Around(forward)
    model.seen = nn.Buffer(torch.tensor(2**31 - 2))
    return model


@pytest.mark.parametrize("is_sharded", [False, True])
def test_integers_keep_64_bits(prepare, is_sharded):
    def script(prepare):
        model = counting()
        if is_sharded and prepare(Around()).layer.weight.__class__ is not nn.Parameter:
            sv.Mesh.fsdp_mesh().shard_model(model)
        hashed = prepare(model)(torch.tensor([50000, 45000, 40000, 50000]))
        yield from (hashed, hashed * 2**40, hashed.int(), model.seen.clone())
        model.load_state_dict({"seen": torch.tensor(5_000_000_000)}, strict=False)
        torch.save(model.state_dict(), file := io.BytesIO())
        yield torch.load(io.BytesIO(file.getvalue()))["seen"]

    for found, expected in zip(script(prepare), script(lambda model: model), strict=True):
        assert (found.dtype, found.tolist()) == (expected.dtype, expected.tolist())


def test_64_bits_are_kept_or_refused_at_interop(prepare):
    model = prepare(counting())
    with sv.keep_sharding():
        model.load_state_dict({"seen": torch.tensor(5_000_000_000)}, strict=False)
    assert (model.seen.dtype, model.seen.item()) == (torch.int64, 5_000_000_000)
    add_one = sv.interop.jax_jit(lambda x: x + 1)
    with pytest.raises(ValueError, match="don't fit int32"):
        add_one(model.seen)
    assert int(add_one(model.seen % 7).jax()) == 5_000_000_000 % 7 + 1


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.RMSprop])
def test_float64_trains_and_is_saved_in_full(prepare, kind):
    def script(prepare):
        model = prepare(Around().double())
        optimizer = kind(model.parameters(), 0.01)
        for _ in range(3):
            for x in (X, -X):
                (model(x.double()).square().sum() / 3).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.7)
            optimizer.step()
        torch.save([model.state_dict(), optimizer.state_dict()["state"]], file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()))

    found, expected = script(prepare), script(lambda model: model)
    torch.testing.assert_close(found, expected, rtol=1e-11, atol=1e-13)


DRAWS = {
    "multinomial": lambda p: torch.multinomial(p, 2),
    "rand_like": torch.rand_like,
    "dropout": functional.dropout,
    "bernoulli": torch.bernoulli,
    "in place": lambda p: p.detach().clone().normal_(),
}


@pytest.mark.parametrize("name", DRAWS)
def test_torchs_seed_governs_draws_on_a_result(prepare, name):
    probabilities, found = prepare(Around())(X).softmax(-1), []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        found.append([DRAWS[name](probabilities).tolist() for _ in range(2)])
    assert found[0] == found[1] != found[2]
    assert found[0][0] != found[0][1]


def test_a_write_through_numpy_reaches_the_tensor(prepare):
    def script(prepare):
        model = prepare(Around())
        model.layer.weight.detach().numpy()[:4] = 0
        np.asarray(model.layer.weight.data.T[1]).fill(2)
        bias = model.layer.bias.detach().numpy()[::2]
        for _ in range(2):
            bias += 1
            yield model(X).detach()
        (y := model(X).detach()).numpy()[0] = 7
        yield from (y, *trained(model))

    assert_alike(script, prepare)
    model = prepare(Around())
    before = model.layer.bias.detach().numpy()
    trained(model)
    with pytest.raises(ValueError, match="read-only"):
        before[:] = 0


def test_detaching_stops_the_gradient_however_it_is_spelled(prepare):
    def parts(y):
        return y * torch.detach(y) * torch.Tensor.detach(y) * (y + 1).detach_()

    def script(prepare):
        model = prepare(Around(lambda m, x: parts(m.layer(x))))
        return torch.autograd.grad(parts(model(X)).sum(), model.layer.bias)

    assert_alike(script, prepare)


VIEWS = [
    lambda y: y,
    lambda y: y[1],
    lambda y: y.T,
    lambda y: y.T[2:4],
    lambda y: y[:, ::2],
    lambda y: y.view(-1)[5:30],
    lambda y: y.contiguous().flatten(),
    lambda y: y.diagonal(),
]
WRITES = [
    lambda view, source: view.add_(source.mean(), alpha=2),
    lambda view, source: view.__setitem__(0, source.max()),
    lambda view, _: view.detach().mul_(1),
    lambda view, _: view.zero_(),
]


@pytest.mark.parametrize("seed", range(6))
def test_writes_through_views_have_the_cpus_values_and_gradients(prepare, seed):
    def script(prepare):
        rng = random.Random(seed)
        model = prepare(Around(lambda m, x: ((y := m.layer(x) + 0), y[:, 1], y.T)))
        y, *returned = model(X)
        base = y if seed % 2 else torch.zeros_like(y)
        views = [view(base) for view in rng.sample(VIEWS, 3)] + returned
        for _ in range(3):
            rng.choice(WRITES)(rng.choice(views), model.layer.bias)
            for view in views:
                view.grad_fn  # noqa: B018  Until it is asked for, torch takes the view for a leaf.
        views[0].add_(model.layer.bias.sum())
        loss = sum(view.sin().sum() for view in (base, *views))
        return base, *views, *torch.autograd.grad(loss, [*model.parameters()], allow_unused=True)

    assert_alike(script, prepare)


def test_a_view_of_a_parameter_follows_it_and_cannot_be_written_with_a_gradient(prepare):
    def script(prepare):
        model = prepare(Around())
        row = model.layer.weight[0]
        with pytest.raises(RuntimeError, match="a view of a leaf Variable"):
            row.mul_(2)
        trained(model)
        return [row.detach()]

    assert_alike(script, prepare)


PREDICATES = ("isnan", "isinf", "isposinf", "isneginf", "isfinite", "signbit", "logical_not")


def test_nan_and_infinity_are_seen(prepare):
    odd = torch.tensor([torch.nan, torch.inf, -torch.inf, -0.0, 0.0, -0.5, 0.5, 2]).expand(8, 8)

    def judged(y):
        calls = [getattr(torch, name) for name in PREDICATES]
        calls += [getattr(torch.Tensor, name) for name in PREDICATES]
        finite = y[:, [0, 5, 7]]
        return *(call(y) for call in calls), finite.nansum(1), finite.nanmean(1), y.nan_to_num()

    def script(prepare):
        inside = prepare(Around(lambda m, x: judged(x * m.layer.bias.abs())))
        outside = prepare(Around(lambda m, x: x * m.layer.bias.abs()))
        return *inside(odd), *judged(outside(odd))

    assert_alike(script, prepare)


def two_layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))


SHARING = {
    "transposed": lambda m: setattr(m[1], "weight", nn.Parameter(m[0].weight.t())),
    "data": lambda m: setattr(m[1].weight, "data", m[0].weight.data),
}


@pytest.mark.parametrize("name", SHARING)
def test_parameters_with_one_memory_are_refused_before_and_followed_afterwards(prepare, name):
    SHARING[name](model := two_layers())
    with pytest.raises(ValueError, match=r"0\.weight and 1\.weight .* same memory"):
        prepare(model)
    assert {type(parameter) for parameter in model.parameters()} == {nn.Parameter}

    def script(prepare):
        SHARING[name](model := prepare(two_layers()))
        return trained(model, X / 4)

    assert_alike(script, prepare)


def test_a_parameters_data_follows_it_and_takes_no_gradient(prepare):
    def script(prepare):
        model = Around(lambda m, x: m.layer(x) + x @ m.fixed)
        model.fixed = model.layer.weight.data
        return *trained(prepare(model), X / 4), model.fixed

    assert_alike(script, prepare)


def test_a_view_of_a_buffer_is_refused_but_chunks_are_not(prepare):
    model = two_layers()
    model[0].weight.data, model[1].weight.data = torch.ones(8, 16).chunk(2, dim=1)
    prepare(model)
    model = two_layers()
    model.cache = nn.Buffer(torch.zeros(2, 8))
    model.keys = model.cache[0]
    with pytest.raises(ValueError, match="same memory"):
        prepare(model)


@pytest.mark.parametrize("has_view", [False, True])
def test_the_script_keeps_its_hold_on_a_buffer_and_an_attribute(prepare, has_view):
    def forward(model, x):
        model.total += x.sum()
        return model.layer(x) / model.temperature

    def script(prepare):
        model = Around(forward)
        model.temperature = temperature = torch.tensor(1.0)
        model.total = total = nn.Buffer(torch.zeros(2))
        views = [temperature[None], total[0]] if has_view else []
        prepare(model)(X)
        temperature *= 0.5
        del views
        return model(X), total

    assert_alike(script, prepare)


def test_a_write_to_one_argument_reaches_another_that_overlaps_it(prepare):
    def forward(model, pair):
        pair[0].mul_(2)
        return model.layer(pair[1])

    def script(prepare):
        model, apart, x = prepare(Around(forward)), (X.clone(), X.clone()), X.repeat(1, 2)
        return model(apart), model((x[:, :8], x[:, 1:9])), x

    with op_by_op("memory"):
        assert_alike(script, prepare)


class Picking(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, order):
        ctx.save_for_backward(order)
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad[ctx.saved_tensors[0]], None


def test_an_index_in_a_custom_backward_pass_is_checked(prepare):
    def script(prepare, order=(7, 6, 5, 4, 3, 2, 1, 0)):
        model = Around(lambda m, x: Picking.apply(m.layer(x), m.order))
        model.order = nn.Buffer(torch.tensor(order))
        return trained(prepare(model))

    with op_by_op("backward pass"):
        assert_alike(script, prepare)
    with op_by_op("backward pass"), pytest.raises(IndexError):
        script(prepare, range(1, 9))


def with_fallback(model, index):
    try:
        return model.layer.weight[index]
    except IndexError:
        return model.layer.weight[:2] * 0


def suppressing(model, index):
    with contextlib.suppress(IndexError):
        return model.layer.weight[index]
    return model.layer.weight[:2] * 0


@pytest.mark.parametrize("forward", [with_fallback, suppressing])
def test_a_model_may_catch_an_index_that_is_out_of_range(prepare, forward):
    def script(prepare):
        model = prepare(Around(forward))
        return [model(torch.tensor(index)) for index in ([1, 2], [1, 8], [3, 4])]

    with op_by_op("catches an error"):
        assert_alike(script, prepare)


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("is_closure", [False, True])
def test_statistics_under_torchs_checkpoint_are_updated_twice(prepare, use_reentrant, is_closure):
    def forward(model, x):
        block = (lambda x: model.block(x)) if is_closure else model.block
        return checkpoint(block, model.layer(x), use_reentrant=use_reentrant)

    def script(prepare):
        model = Around(forward)
        model.block = nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 8), nn.Tanh())
        return *trained(prepare(model)), *model.buffers()

    with op_by_op():
        assert_alike(script, prepare)
