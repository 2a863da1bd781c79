import copy
import math
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torchax
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P
from safetensors.torch import load_file, save_file
from torch.nn import init

import shardviz as sv
from shardviz._torch.ops.windows import Window
from support import jax_mesh, llama, put


def on_jax(tensor, *spec, mesh=None):
    """Split by `spec`, or else committed to one device."""
    where = put(tensor.shape, *spec, mesh=mesh).sharding if spec else jax.devices()[0]
    array = jax.device_put(tensor.numpy().copy(), where)
    return torchax.tensor.Tensor(array, torchax.default_env())


def values(tensor):
    return np.asarray(tensor.jax())


def cpu_names():
    generator = torch.Generator().manual_seed(0)
    names = {name: torch.rand(8, 16, generator=generator) + 0.5 for name in "worc"}
    return names | {"i": torch.tensor([5, 0, 2]), "n": torch.arange(128).reshape(8, 16).int()}


def jax_names(mesh=None):
    """`w` and `n` are sharded by columns, `r` by rows. `o`, `i` are on one device, `c` on CPU."""
    specs = {"w": (None, "model"), "n": (None, "model"), "r": ("model",), "o": (), "i": ()}
    names = cpu_names()
    return names | {name: on_jax(names[name], *spec, mesh=mesh) for name, spec in specs.items()}


def run(code, names):
    exec(code, {"torch": torch, "init": init, "F": torch.nn.functional}, names)


def assert_like_torch(code, mesh=None, before=""):
    expected, names = cpu_names(), jax_names(mesh)
    held = {name: (names[name], names[name].jax().sharding) for name in "wnro"}
    run(f"{before}\n{code}", expected)
    with torchax.default_env():
        run(before, names)
    with sv.keep_sharding():
        run(code, names)
    for name, (tensor, sharding) in held.items():
        assert names[name] is tensor
        assert (tensor.dtype, tensor.size()) == (expected[name].dtype, expected[name].size())
        np.testing.assert_allclose(values(tensor), expected[name], rtol=1e-5, atol=1e-6)
        assert tensor.jax().sharding.is_equivalent_to(sharding, 2)


def lines(text):
    return [form.strip() for line in text.strip().splitlines() for form in line.split(" | ")]


WHOLE = lines("""
    w.copy_(o) | w.copy_(r) | w.copy_(c) | w.copy_(o[0]) | w.copy_(c[:, :1]) | w.copy_(n)
    w.copy_(c.double()) | w.copy_(c.bfloat16()) | w.copy_(c.T.contiguous().T) | o.copy_(w)
    w.data = o | w.data = c | w.set_(o) | w.zero_() | w.fill_(3) | w.fill_(o[0, 0]) | n.fill_(2.5)
    w.add_(o, alpha=2) | w.mul_(r) | w.sub_(c) | w.lerp_(o, 0.25) | w.masked_fill_(o > 1, 7)
    w.addmm_(o[:, :8], r, beta=0.5) | w.addcmul_(o, r, value=2) | w.addcdiv_(o, r)
    w.clamp_(1, 1.2) | c.copy_(r.bfloat16()); w.copy_(c)
    w.div_(0.3, rounding_mode='floor') | w.neg_().abs_().exp_().log_().rsqrt_() | w.tril_(1)
    w.square_() | w.gt_(o) | w.copysign_(-o) | w.cumsum_(1) | w.nan_to_num_() | w.fill_diagonal_(0)
    F.relu(w.sub_(1), inplace=True) | F.silu(w, inplace=True) | F.hardtanh_(w) | w.erf_()
    w += r | w -= 1 | w *= o[0] | w /= 2 | w **= 2 | w %= 0.3 | n //= 3 | n &= 5 | n <<= 1 | n ^= n
    w.index_add_(0, i, o[:3]) | w.index_copy_(0, i, r[:3]) | w.index_fill_(1, i, 2)
    w.index_put_((i,), o[:3], accumulate=True) | w.scatter_(1, i[None], 4.0)
    w.scatter_add_(1, i[None], o) | w.masked_scatter_(o > 1, r) | torch.ops.aten.add_(w, o)
    torch.add(o, o, out=w) | torch.mul(c, c, out=w) | torch.matmul(o[:, :8], r, out=w)
    torch.cat([o[4:], r[:4]], out=w) | torch.ops.aten.sin.out(o, out=w) | torch.ones(8, 16, out=w)
    torch.sort(o, 1, out=(w, torch.empty_like(n, dtype=torch.long) if w.is_cpu else n.clone()))
    init.zeros_(w) | init.constant_(w, 2) | init.eye_(w) | w.t_().t_() | w.unsqueeze_(0).squeeze_(0)
    torch._foreach_add_([w, r], [o, o], alpha=2) | torch._foreach_copy_([w], [c])
    torch.linspace(0, 1, 16, out=w[0]) | w.copy_(2) | w.resize_(8, 16)
    torch.utils.swap_tensors(w, r)
""")
INDEXED = lines("""
    w[:] = o | w[:] = c | w[0] = 1 | w[1:5:2, -3:] = o[:2, :3] | w[..., 2] = r[:, 0] | w[0] = o[:1]
    w[w > 1] = 0 | w[c > 1] = o[c > 1] | w[i] = o[:3] | w[[1, 2]] = 5 | w[i, i] = c[0, :3]
    w[:, i] += 1 | w[2] *= 2 | w[i[0]].zero_() | w[i].zero_() | w[o[:, 0] > 1] = r[0] | w[4:4] = 1
    w.view(2, 4, 16)[0, :, i] = o[:4, :3] | w[None, :, i] = 3 | n[0] = 2.5
    w[0, :].copy_(o[1]) | w[:, :].copy_(o) | w[0].zero_() | w[:4].zero_() | w[2:][1][3:].fill_(9)
""")
ALIASED = lines("""
    w.data.copy_(o) | w.data += o | w.detach().copy_(o) | w.view(-1).mul_(2) | w.T.mul_(o.T)
    w.narrow(0, 0, 4).copy_(o[:4]) | w.select(1, 3).zero_() | w.chunk(2, 1)[1].neg_()
    w.flatten()[5:40].zero_() | w.diagonal().zero_() | w.unbind()[2].add_(1) | w.split(3)[2].zero_()
    w.view(2, 4, 16).permute(2, 0, 1)[3].zero_() | w.as_strided((2, 2), (3, 17), 1).zero_()
    w.reshape(4, 32)[:, ::3].zero_() | w.unsqueeze(0).expand(1, 8, 16).zero_()
    for row in w: row.mul_(2) | torch.add(o[0], 1, out=w[3]) | w[:4].copy_(w[4:])
    w.T.contiguous().zero_() | w.T.reshape(-1).zero_() | w.T.flatten().zero_() | w.clone().zero_()
    w.to(torch.float32, copy=True).zero_() | w.type_as(n) | w.contiguous().zero_()
    v = w.T; w.add_(1); v.mul_(2); r.copy_(v.T) | a, b = w.chunk(2); a.zero_(); b.add_(w[:4] + 1)
    old = w.data; w.data = o; r.copy_(old) | v = w[0]; w.data += 1; v.mul_(2)
    torch.nn.Parameter(w).data.zero_()
""")


@pytest.mark.parametrize("code", WHOLE + INDEXED + ALIASED)
def test_a_write_gives_torchs_values_and_keeps_the_layout(code):
    assert_like_torch(code)


@pytest.mark.parametrize("code", lines("w.add_(r) | w.copy_(o[0]) | w[:4] = 1 | w[i] = o[:3]"))
def test_explicit_axes(code):
    assert_like_torch(code, jax_mesh(explicit=True, data=2, model=4))


@pytest.mark.parametrize("code", lines("w.narrow(1, 2, 4).square_() | w.T.reshape(-1).zero_()"))
def test_inference_mode(code):
    assert_like_torch(f"with torch.inference_mode(): {code}")


@pytest.mark.parametrize("view", lines("w[2:] | w.T | w.view(4, 32).narrow(0, 1, 2) | w.T[1]"))
def test_a_view_from_before_the_block_writes_through(view):
    assert_like_torch("v.mul_(2); v[0] = 1", before=f"v = {view}")


@pytest.mark.parametrize(
    "code",
    lines("""
    w.copy_(torch.ones(3, 5)) | w.copy_(o[:3, :5]) | w[0].copy_(o) | w[0].add_(o) | w.add_(o[:3])
    w[:4] = o | w[i] = o | w[8] = 0 | w[i + 4] = 0 | w.index_copy_(0, i + 4, o[:3]) | n.add_(0.5)
    w.index_add_(0, i, o[:3, :1]) | n.div_(2) | torch.add(o, o, out=n) | w[0].expand(8, 16).add_(1)
    w.normal_(0, -1) | w.uniform_(3, 2) | n.normal_() | w.bernoulli_(2) | w.fill_(o) | w.data = 3
    w.T.view(-1).zero_() | w[0].masked_fill_(o > 1, 0)
    """),
)
def test_what_torch_refuses_raises_and_changes_nothing(code):
    with pytest.raises((RuntimeError, IndexError, TypeError)) as refusal:
        run(code, cpu_names())
    names = jax_names()
    with pytest.raises(refusal.type), sv.keep_sharding():
        run(code, names)
    for name in "wn":
        np.testing.assert_array_equal(values(names[name]), cpu_names()[name])


def test_out_is_resized_only_when_empty():
    names = jax_names()
    with sv.keep_sharding():
        out = torch.add(names["w"], 1, out=torch.empty(0, device="jax"))
        with pytest.raises(
            RuntimeError, match=r"shape \(8, 16\): the result has the shape \(16,\)"
        ):
            torch.neg(names["o"][0], out=names["w"])
    assert out.size() == (8, 16)
    np.testing.assert_allclose(values(out), cpu_names()["w"] + 1)


def test_data_of_another_shape_keeps_the_splits_that_fit():
    w = on_jax(torch.ones(8, 16), "data", "model")
    with sv.keep_sharding():
        w.data = torch.zeros(3, 8, dtype=torch.bfloat16)
    assert (w.size(), w.dtype, w.jax().sharding.spec) == ((3, 8), torch.bfloat16, P(None, "model"))


@pytest.mark.filterwarnings("ignore:index_reduce")
def test_an_op_that_torchax_lacks_is_named():
    with sv.keep_sharding(), pytest.raises(NotImplementedError, match=r"aten\.index_reduce_"):
        run("w.index_reduce_(0, i, o[:3], 'amax')", jax_names())


def test_a_narrow_dtype_is_kept():
    names = jax_names()
    with sv.keep_sharding():
        w = names["w"].bfloat16()
        run("w.normal_(); w.copy_(c); w.mul_(o); w[0] = r[0]; w[i] = o[:3]", names | {"w": w})
    assert w.jax().dtype == jnp.bfloat16


def test_a_tensor_that_was_never_placed_stays_free_to_mix():
    w = jax_names()["w"]
    with sv.keep_sharding():
        total = torch.zeros(8, 16, device="jax").add_(w)
        assert len(total.jax().devices()) == 1
        np.testing.assert_array_equal(values(total + w), 2 * values(w))


def test_a_cpu_source_goes_straight_to_the_shards_and_is_copied(monkeypatch):
    names, made = jax_names(), []
    make = jax.make_array_from_callback

    def spy(shape, sharding, read):
        return make(shape, sharding, lambda index: made.append(read(index)) or made[-1])

    monkeypatch.setattr(jax, "make_array_from_callback", spy)
    with sv.keep_sharding():
        names["w"].copy_(names["c"])
    names["c"].zero_()
    assert {piece.shape for piece in made} == {(8, 4)}
    np.testing.assert_array_equal(values(names["w"]), cpu_names()["c"])


def test_a_copy_outlives_its_source():
    w, source = jax_names()["w"], on_jax(torch.ones(8, 16), None, "model")
    with sv.keep_sharding():
        w.copy_(source)
    source.jax().delete()
    assert values(w).sum() == 128


@pytest.mark.parametrize(
    "code",
    lines("""
    w.normal_() | w.normal_(1, 0.02) | w.uniform_(2, 3) | w.bernoulli_(0.2) | w.exponential_(2)
    w.bernoulli_(torch.full((128,), 0.7)) | w.cauchy_(1, 2) | w.log_normal_(0, 0.5) | w.random_()
    w.geometric_(0.3) | w.random_(3, 9) | w.random_(5) | w.data[:32].normal_(generator=g)
    init.kaiming_uniform_(w) | init.xavier_normal_(w) | init.trunc_normal_(w, std=0.02)
    init.trunc_normal_(w, a=1, b=2) | init.orthogonal_(w) | init.sparse_(w[:, :4], 0.5)
    torch.randn(64, 128, out=w, generator=g) | F.dropout(w.fill_(1), 0.3, inplace=True)
    """),
)
@pytest.mark.filterwarnings("ignore:Explicitly requested dtype")  # from torchax's randperm
def test_a_random_fill_has_torchs_distribution_and_is_fresh(code):
    torch.manual_seed(0)
    expected = torch.zeros(64, 128)
    w, generator, draws = on_jax(expected, None, "model"), torch.Generator().manual_seed(1), []
    sharding = w.jax().sharding
    run(code, {"w": expected, "g": generator})
    for _ in range(2):
        with sv.keep_sharding():
            run(code, {"w": w, "g": generator})
        draws.append(values(w))
    assert w.jax().sharding == sharding
    assert not np.array_equal(*draws)
    assert not np.array_equal(draws[0][:, :32], draws[0][:, 32:64])
    ours, theirs = np.sort(draws[0], None), np.sort(expected.numpy(), None)
    gaps = np.searchsorted(ours, theirs, "right") - np.searchsorted(theirs, theirs, "right")
    assert np.abs(gaps).max() / ours.size < 0.03  # Kolmogorov-Smirnov, at p = 0.001


def test_a_seed_gives_the_same_draws_in_any_layout():
    names = jax_names()
    with sv.keep_sharding():
        run("torch.manual_seed(3); w.normal_(); torch.manual_seed(3); r.normal_()", names)
    np.testing.assert_array_equal(values(names["w"]), values(names["r"]))


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize(
    ("kind", "options"),
    [("SGD", {"momentum": 0.9}), ("AdamW", {"amsgrad": True}), ("RMSprop", {}), ("Adagrad", {})],
)
def test_torch_optimizers(kind, options, foreach):
    def train(names):
        weight = torch.nn.Parameter(names["w"])
        optimizer = getattr(torch.optim, kind)([weight], lr=0.1, foreach=foreach, **options)
        for _ in range(2):
            weight.grad = names["r"].clone()
            torch.nn.utils.clip_grad_norm_([weight], 1.0)
            optimizer.step()
        return weight.detach(), optimizer.state[weight]

    names = jax_names()
    sharding = names["w"].jax().sharding
    with sv.keep_sharding():
        weight, state = train(names)
    np.testing.assert_allclose(values(weight), train(cpu_names())[0], rtol=1e-5)
    assert weight.jax().sharding == sharding
    assert all(len(tensor.jax().devices()) == 8 for tensor in state.values() if tensor.ndim)


@pytest.mark.parametrize(
    "code",
    lines("w.copy_(r) | w.zero_() | w.T[2:].mul_(2) | w[r > 1] = 0 | w[r[0].argmin() % 8] = 1"),
)
def test_under_jit(code):
    def step(w, r):
        names = torchax.default_env().j2t_iso({"w": w, "r": r})
        run(code, names)
        return names["w"].jax()

    names, expected = jax_names(), cpu_names()
    run(code, expected)
    with sv.keep_sharding():
        result = jax.jit(step)(names["w"].jax(), names["r"].jax())
    np.testing.assert_allclose(result, expected["w"])
    assert result.sharding.is_equivalent_to(names["w"].jax().sharding, 2)


def test_gradients_through_writes_are_torchs():
    def loss(w):
        x = w * 2
        x[0].mul_(w[1])
        x.data.clamp_(max=2)
        return (x * x).sum()

    expected = cpu_names()["w"].requires_grad_()
    loss(expected).backward()
    with sv.keep_sharding():
        gradient = jax.grad(lambda w: loss(torchax.default_env().j2t_iso(w)).jax())
        for function in (gradient, jax.jit(gradient)):
            np.testing.assert_allclose(function(jax_names()["w"].jax()), expected.grad, rtol=1e-5)


def test_a_forward_pass_with_a_padding_mask():
    ids, mask = torch.arange(12).reshape(2, 6), torch.tensor([[1] * 6, [1] * 4 + [0] * 2])
    model = llama(num_hidden_layers=1).requires_grad_(False)
    expected = model(ids, mask).logits
    sv.Mesh.fsdp_mesh().shard_model(model)
    with sv.keep_sharding():
        logits = model(ids.to("jax"), mask.to("jax")).logits
    np.testing.assert_allclose(values(logits), expected, atol=1e-5)


@settings(max_examples=200)
@given(st.data())
def test_windows_agree_with_as_strided(data):
    whole = np.arange(48).reshape(data.draw(st.sampled_from([(48,), (6, 8), (2, 1, 4, 6)])))
    steps = data.draw(st.lists(st.tuples(st.integers(1, 4), st.integers(0, 24)), max_size=3))
    while (last := sum((size - 1) * stride for size, stride in steps)) >= 48:
        steps.pop()
    shape, strides = tuple(size for size, _ in steps), tuple(stride for _, stride in steps)
    offset = data.draw(st.integers(0, 47 - last))
    part = Window(shape, strides, offset).read(whole)
    assert part.size == math.prod(shape)
    np.testing.assert_array_equal(part, torch.arange(48).as_strided(shape, strides, offset))


def keeps_layout():
    names = jax_names()
    return len(names["w"].copy_(names["o"]).jax().devices()) == 8


def test_it_nests_and_restores_everything_after_an_error(env):
    owners = (torchax.tensor.Tensor, torchax.view.View, torchax.tensor.Environment)
    before = [dict(vars(owner)) for owner in owners], torch.utils.swap_tensors, env.enabled
    with sv.keep_sharding():
        with pytest.raises(KeyError), sv.keep_sharding(), env:
            raise KeyError
        assert keeps_layout()
    with pytest.raises(KeyError), sv.keep_sharding():
        raise KeyError
    assert before == ([dict(vars(o)) for o in owners], torch.utils.swap_tensors, env.enabled)
    assert not keeps_layout()


def test_it_leaves_the_environment_that_it_entered():
    with sv.keep_sharding():
        assert keeps_layout()
    assert not torchax.default_env().enabled
    with pytest.raises(AssertionError, match="within the torchax environment"):
        keeps_layout()


def test_other_threads_are_left_alone():
    def work():
        with torchax.default_env():
            seen.append(keeps_layout())

    seen, thread = [], threading.Thread(target=work)
    with sv.keep_sharding():
        thread.start()
        thread.join()
    assert seen == [False]


def test_cpu_tensors_are_left_alone():
    for code in ["w.copy_(o[0])", "w.T[1].zero_()", "torch._foreach_mul_([w], 2)", "w[i] = 1"]:
        names, expected = cpu_names(), cpu_names()
        run(code, expected)
        with sv.keep_sharding():
            run(code, names)
        assert torch.equal(names["w"], expected["w"])


# Each of these fails once torchax no longer needs what keep_sharding does about it.
@pytest.mark.parametrize(
    "fault",
    lines("""
    w.is_meta | w.data is w | w.type_as(n) is w | w.to(torch.float32, copy=True) is w
    w.copy_(o[:3].clone()).size() != w.shape | w.detach().zero_().any() != w.any()
    w[0].clone().add_(r).shape == r.shape | len(torch.zeros_like(w).jax().devices()) == 1
    """),
)
def test_torchax_still_has_the_fault(env, fault):
    assert eval(fault, {"torch": torch}, jax_names())


def test_torchax_still_cant_deepcopy(env):
    weight = torch.nn.Parameter(jax_names()["w"])
    with pytest.raises(TypeError, match="cannot pickle"):
        copy.deepcopy(weight)
    with sv.keep_sharding():
        twin = copy.deepcopy(weight)
        weight.data.zero_()
    assert isinstance(twin, torch.nn.Parameter)
    assert (twin.requires_grad, twin.jax().sharding) == (True, weight.jax().sharding)
    np.testing.assert_array_equal(values(twin), cpu_names()["w"])


def test_torchax_still_cant_read_safetensors(tmp_path):
    save_file({"w": torch.ones(2)}, tmp_path / "w.safetensors")
    with pytest.raises(ValueError, match="UntypedStorage"), torchax.default_env():
        load_file(tmp_path / "w.safetensors")
    with sv.keep_sharding():
        assert load_file(tmp_path / "w.safetensors")["w"].tolist() == [1, 1]
