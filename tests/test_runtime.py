"""Every fix holds however torch code is run: under keep_sharding, and in interop's calls."""

import contextlib
import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
import torch
import torchax
from torch import nn
from torch.nn import functional

import shardviz as sv
from shardviz import interop
from support import jax_mesh, pairs, run_python, sampled
from test_interop import W, X, assert_close, by_torch, on, sharded, values
from test_keep_sharding import ALIASED, INDEXED, WHOLE, cpu_names, jax_names, lines, run


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def inside_keep_sharding(function):
    return sv.keep_sharding()(function)


def under_bare_jit(function):
    def on_arrays(*arrays):
        return interop.jax_view(function(*interop.torch_view(arrays)))

    return inside_keep_sharding(interop.torch_view(jax.jit(on_arrays)))


WAYS = {
    "keep_sharding": inside_keep_sharding,
    "keep_sharding and jax.jit": under_bare_jit,
    "call_torch": lambda f: (
        lambda *args: interop.call_jax(interop.jax_view(lambda *a: f(*a)), *args)
    ),
    "jax_jit": interop.jax_jit,
    "jax_jit in keep_sharding": lambda f: inside_keep_sharding(interop.jax_jit(f)),
    "keep_sharding in jax_jit": lambda f: interop.jax_jit(inside_keep_sharding(f)),
    "JittableModule": lambda f: interop.JittableModule(Calls(f)),
    "gradient_checkpoint": interop.gradient_checkpoint,
}
each_way = pytest.mark.parametrize("way", WAYS)

THROUGH_VIEWS = lines("""
    y[:, 0].zero_() | y.view(-1)[0] = 5 | y.T[0].mul_(3) | y.chunk(2)[0].add_(1)
    y[1:3].masked_fill_(x[:2] > 0, 0.5) | v = y[0]; y.mul_(2); y[1].add_(v) | y[:, ::2] += w[:4, :4]
    v = y[x[0].argmax() % 4]; y.mul_(2); v[1:].mul_(w[0, 1:]) | y[:, x[0].argmax()] += x[:, 0]
""")
UNSEEN_BY_GRAD = [
    "y.data[0].mul_(w[1].detach())",
    "y.detach()[:, 1:3].clamp_(max=0)",
    "with torch.no_grad(): y[0].mul_(w[1])",
    "with torch.no_grad(): y.copy_(w[:4])",
    "with torch.no_grad(): v = w[:4]\ny = y * v.clone()",
    "with torch.no_grad(): v = interop.jax_jit(torch.sin)(y) if on_jax else y.sin()\ny = y * v",
    "z = torch.zeros_like(y)\nwith torch.no_grad(): z[1] = y[0]\ny = y * z",
]


def loss_with(code):
    def loss(w, x):
        names = {"w": w, "x": x, "y": x @ w, "interop": interop, "on_jax": hasattr(w, "jax")}
        run(code, names)
        return names["y"].sin().sum()

    return loss


def assert_value_and_gradient_are_torchs(code, way):
    # torch's autograd refuses a write to a chunk, and allows it to the same rows by another name.
    expected = by_torch(loss_with(code.replace("chunk(2)[0]", "narrow(0, 0, 2)")), W, X)
    loss, args = WAYS[way](loss_with(code)), (sharded(W, None, "model"), sharded(X, "data"))
    assert_close(loss(*args), expected[0])
    for actual, truth in zip(interop.jax_value_and_grad(loss)(*args), expected, strict=True):
        assert_close(actual, truth)


@pytest.mark.parametrize(("code", "way"), pairs(THROUGH_VIEWS, WAYS))
def test_a_write_through_a_view_gives_torchs_values_and_gradients(code, way):
    assert_value_and_gradient_are_torchs(code, way)


@pytest.mark.parametrize(
    "code",
    [
        *(f"torch.einsum('{each}', y[:, :4])[1].mul_(3)" for each in ("ij->ji", "ii->i", "ij->j")),
        "torch.tensor_split(y, 3)[1].mul_(3)",
        "torch.as_tensor(y).mul_(3)",
    ],
)
def test_a_function_that_torchax_lowers_whole_gives_a_view_where_torch_does(code):
    assert_value_and_gradient_are_torchs(code, "JittableModule")


@pytest.mark.parametrize(
    ("way", "code"), pairs(["keep_sharding", "JittableModule"], UNSEEN_BY_GRAD)
)
def test_what_torch_hides_from_the_gradient_is_hidden(code, way):
    assert_value_and_gradient_are_torchs(code, way)


# A traced mask can't pick a number of elements, and a CPU tensor can't take a traced value.
NEEDS_DATA = ("w[c > 1] = o[c > 1]", "c.copy_(r.bfloat16()); w.copy_(c)")


@pytest.mark.parametrize("way", ["jax_jit", "JittableModule"])
@pytest.mark.parametrize(
    "code", sampled([c for c in WHOLE + INDEXED + ALIASED if c not in NEEDS_DATA], every=4)
)
def test_every_write_reaches_a_compiled_functions_arguments(code, way):
    expected, names = cpu_names(), jax_names()
    arguments = {name: names[name] for name in "wnr"} | {n: sharded(expected[n]) for n in "oi"}
    layouts = {name: tensor.jax().sharding for name, tensor in arguments.items()}
    WAYS[way](lambda given: run(code, {"c": names["c"]} | given))(arguments)
    run(code, expected)
    for name, tensor in arguments.items():
        np.testing.assert_allclose(values(tensor), expected[name], rtol=1e-5, atol=1e-6)
        assert tensor.jax().sharding.is_equivalent_to(layouts[name], tensor.ndim)


def test_a_module_writes_through_a_view_of_its_buffer():
    class Cache(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rows", torch.zeros(8, 8))

        def forward(self, x):
            self.rows[2:6].add_(x)
            self.rows.T[0].fill_(-1)
            return self.rows.sum(0)

    truth, model = Cache(), interop.JittableModule(sv.Mesh.fsdp_mesh().shard_model(Cache()))
    before = sv.layout(model)
    for _ in range(2):
        assert_close(model(X), truth(X))
    assert_close(model.rows, truth.rows)
    assert not sv.diff(before, model)


def test_a_compiled_write_to_an_alias_reaches_its_base():
    x = sharded(X, "data")
    with sv.keep_sharding():
        interop.jax_jit(lambda row: row.zero_())(x.T[3])
    assert_close(x, X.index_fill(1, torch.tensor(3), 0))


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.BatchNorm1d(8, momentum=0.3),
        lambda: nn.InstanceNorm1d(8, track_running_stats=True),
    ],
)
@pytest.mark.parametrize("twice", [False, True])
def test_keep_sharding_keeps_running_statistics_in_their_shards(make, twice):
    truth, x = make(), torch.stack([W, W.T * 2 + 1])
    model = sv.Mesh({"data": 2, "model": 4}, sv.SingleAxisSharder("model", 4, True)).shard_model(
        make()
    )
    before, expected = sv.layout(model), truth(x)
    with sv.keep_sharding(), torchax.default_env() if twice else contextlib.nullcontext():
        state = model.state_dict()
        assert_close(model(sharded(x, "data")), expected)
    for name in ("running_mean", "running_var"):
        assert_close(getattr(model, name), getattr(truth, name))
        assert_close(state[name], getattr(truth, name))
    assert not sv.diff(before, model)


@each_way
def test_a_query_that_sees_no_key_gives_zeros(way):
    mask, q = torch.ones(4, 4).tril(-1).bool(), X[None]
    attend = WAYS[way](lambda q, mask: functional.scaled_dot_product_attention(q, q, q, mask))
    assert_close(
        attend(sharded(q), sharded(mask)), functional.scaled_dot_product_attention(q, q, q, mask)
    )


def test_backward_still_passes_through_matmul_and_attention():
    def loss(w, x):
        y = x @ w
        return functional.scaled_dot_product_attention(y, y * 2, x, is_causal=True).sin().sum()

    w, expected = sharded(W, "model").requires_grad_(), by_torch(loss, W / 4, X)[1] / 4
    with sv.keep_sharding():
        loss(w / 4, sharded(X)).backward()
    assert_close(w.grad, expected)


@pytest.mark.parametrize("outer", [contextlib.nullcontext, torch.no_grad])
def test_no_grad_counts_inside_a_transform_and_not_around_it(outer):
    loss = loss_with("with torch.no_grad(): v = y.cos()\ny = y * v")
    expected, x = by_torch(loss, W, X)[1], sharded(X)
    with outer():
        assert_close(sv.grad(loss)(sharded(W), x), expected)
    plain = by_torch(loss_with(""), W, X)[1]
    with sv.keep_sharding(), outer():
        assert_close(
            jax.grad(lambda w: loss_with("")(interop.torch_view(w), x).jax())(W.numpy()), plain
        )


def test_keep_sharding_leaks_no_key_and_draws_torchaxs_own_numbers():
    env, drawn = torchax.default_env(), []
    for context in (torchax.default_env, sv.keep_sharding):
        with context():
            env.manual_seed(3)
            first = torch.rand(4, device="jax")
        with env:
            drawn.append([values(first), values(torch.rand(4, device="jax"))])
    np.testing.assert_array_equal(*drawn)
    with sv.keep_sharding():
        jax.jit(lambda: torch.rand(4, device="jax").jax())()
    assert not isinstance(env.prng_key, jax.core.Tracer)


def test_a_mesh_that_is_set_doesnt_stay_on_the_random_key():
    dropout = interop.jax_jit(functional.dropout)
    with jax.set_mesh(jax_mesh(x=4, explicit=True)):
        dropout(torch.ones(64))
    assert set(values(dropout(sharded(torch.ones(64), "data")))) == {0, 2}


@pytest.mark.parametrize("way", ["call_torch", "jax_jit"])
def test_a_fill_in_interop_follows_torchaxs_seed(way):
    fill, env = WAYS[way](lambda x: x.clone()[:2].normal_()), torchax.default_env()
    env.manual_seed(0)
    first, second = values(fill(X)), values(fill(X))
    env.manual_seed(0)
    np.testing.assert_array_equal(values(fill(X)), first)
    assert (first != second).all()


@pytest.mark.parametrize("fill", ["normal_(2, 3)", "uniform_(1, 2)"])
def test_complex_fills_have_torchs_moments(fill):
    expected = eval(f"x.{fill}", {"x": torch.zeros(128, 128, dtype=torch.complex64)}).numpy()
    with sv.keep_sharding():
        drawn = values(eval(f"x.{fill}", {"x": sharded(torch.from_numpy(expected), "model")}))
    for part in (np.real, np.imag):
        assert part(drawn).mean() == pytest.approx(part(expected).mean(), abs=0.1)
        assert part(drawn).std() == pytest.approx(part(expected).std(), rel=0.05)


def test_interop_leaves_the_layout_of_temporaries_to_jax():
    def accumulate(x):
        return torch.zeros(4, 8, device="jax").add_(x).relu_()

    array = sharded(X, "data", "model").jax()
    assert interop.call_torch(accumulate, array).sharding == on("data", "model")
    assert "custom_partitioning" not in str(jax.make_jaxpr(interop.jax_view(accumulate))(array))


def test_a_refused_write_in_a_compiled_module_changes_nothing():
    model = Calls(lambda x: model.rows[0].add_(1).add_(x))
    model.rows = sharded(W, "model")
    with pytest.raises(RuntimeError, match=r"add_ on a float32 tensor of shape \(8,\)"):
        interop.JittableModule(model)(X)
    assert_close(model.rows, W)


def test_threads_enter_and_leave_at_their_own_pace():
    barrier, owners = threading.Barrier(2), (torchax.tensor.Tensor, torchax.tensor.Environment)
    before = [dict(vars(owner)) for owner in owners]

    def work(row):
        def zero_a_row(x):
            view = x.T[row]
            barrier.wait(60)
            view.zero_()
            return x

        return interop.jax_jit(zero_a_row)(sharded(X))

    with ThreadPoolExecutor(2) as pool:
        for row, result in enumerate(pool.map(work, range(2))):
            assert_close(result, X.index_fill(1, torch.tensor(row), 0))
    assert before == [dict(vars(owner)) for owner in owners]


def test_a_tuple_of_tensors_survives_a_compiled_call():
    class Pairs(nn.Module):
        def __init__(self):
            super().__init__()
            self.pair = (torch.ones(8), "text", (torch.full((8,), 2.0), torch.full((8,), 3.0)))

        def forward(self, x):
            return x * self.pair[0] + self.pair[2][0] * self.pair[2][1]

    model = sv.Mesh.fsdp_mesh().shard_model(Pairs())
    before = copy.copy(model.pair)
    assert_close(interop.JittableModule(model)(X), X + 6)
    assert list(map(id, jax.tree.leaves(model.pair))) == list(map(id, jax.tree.leaves(before)))


def test_the_very_first_call_may_be_under_a_transform():
    code = """
        import shardviz as sv, jax, torch
        jax.jit(sv.interop.jax_view(torch.sin))(1.0)
        print(sv.interop.jax_jit(torch.rand_like)(torch.ones(2)).shape)
    """
    assert run_python(code) == "torch.Size([2])\n"


@pytest.mark.parametrize("way", ["keep_sharding", "JittableModule"])
@pytest.mark.parametrize(
    "code",
    [
        "m = x > 0; m += y > 0; y = y * m",
        "y = y.T * 2; y.T.view(-1)[1] = 5",
        "y = y.T.clone().sin(); v = y.T; y.mul_(2); y = y + v.T",
        "y = y.T * 2; y.contiguous().zero_(); y.reshape(-1).zero_()",
        "c = torch.view_as_complex(y.view(4, 4, 2)); c *= 2j; torch.view_as_real(c)[1] = 0",
        "with torch.inference_mode(): v = w[:4] * 2\ny = y * v.clone()",
        # Scaled, or the loss is the sine of 171, where torch's own float32 is off by 1e-3.
        "with torch.no_grad(): v = y.T * 2\nv[0] += y[:, 0]; y = y * v.T / 16",
        "v = y.clone(); torch.nn.init.constant_(v, 2.0); y = y * v",
    ],
)
def test_writes_that_depend_on_types_strides_and_hidden_modes(code, way):
    if way == "keep_sharding" and ("inference" in code or "init" in code):
        way = "jax_jit"
    assert_value_and_gradient_are_torchs(code, way)


def test_an_embedding_with_a_max_norm_is_renormed():
    torch.manual_seed(0)
    table, ids = nn.Embedding(8, 8, max_norm=1.0), torch.tensor([1, 3])
    placed = sv.Mesh.fsdp_mesh().shard_model(copy.deepcopy(table))
    expected = table(ids)
    with sv.keep_sharding():
        assert_close(placed(ids.to("jax")), expected)
    assert_close(placed.weight, table.weight)


def test_an_alias_that_is_first_read_under_jit_keeps_no_tracer():
    with sv.keep_sharding():
        base = sharded(W, None, "model")
        row = base[0]
        base.mul_(2)
        jax.jit(lambda: row.jax() + 1)()
        assert_close(row, 2 * W[0])
