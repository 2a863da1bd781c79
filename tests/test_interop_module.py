"""JittableModule and its relatives, on sharded models and against CPU torch."""

import copy

import jax
import numpy as np
import optax
import pytest
import torch
import torchax
from jax.sharding import PartitionSpec as P
from torch import nn
from transformers import DynamicCache

import shardviz as sv
from shardviz import interop
from shardviz.interop import JittableModule
from support import compilations, llama
from test_interop import X, assert_close, on, sharded, values

IDS = torch.arange(24).reshape(4, 6)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)
        self.second.weight = self.first.weight
        self.second.bias = self.first.bias.requires_grad_(False)
        self.norm, self.drop = nn.BatchNorm1d(8), nn.Dropout(0.0)
        self.scale = torch.full((8,), 2.0)

    def forward(self, x, act=None, negate=False):
        y = self.drop(self.norm(self.second(self.encode(x))))
        y = getattr(torch, act)(y) if act else y
        return -y if negate else y

    def encode(self, x):
        return self.first(x) * self.scale


def shard(model):
    return sv.Mesh({"data": 2, "model": 4}, sv.SingleAxisSharder("model", 4, True)).shard_model(
        model
    )


def holds_no_tracer(model):
    tensors = jax.tree.leaves(interop.jax_view(interop.extract_all_buffers(model)))
    return not any(isinstance(tensor, jax.core.Tracer) for tensor in tensors)


@pytest.fixture
def net():
    return JittableModule(shard(Net().eval()))


@pytest.fixture
def truth():
    return Net().eval()


def test_it_passes_for_the_model(net, truth):
    assert isinstance(net, Net)
    assert isinstance(net, JittableModule)
    assert list(net.state_dict()) == list(truth.state_dict())
    assert len(list(net.buffers())) == len(list(truth.buffers()))
    assert len(list(net.parameters())) == len(list(truth.parameters()))
    assert str(sv.layout(net)) == str(sv.layout(shard(truth)))


def test_sharding_the_wrapper_shards_the_model(truth):
    model = Net().eval()
    wrapper = JittableModule(model)
    assert_close(wrapper(X), truth(X))
    assert shard(wrapper) is wrapper
    assert sv.layout(model)["first.weight"].shard_shape == (2, 8)
    assert wrapper.params["first.weight"] is model.second.weight
    assert_close(wrapper(X), truth(X))


def test_ties_are_merged_and_attributes_covered(net):
    assert set(net.params) == {"first.weight", "norm.weight", "norm.bias"}
    assert {name for name in net.buffers if "norm" not in name} == {"first.bias", "scale"}
    assert "second.weight" in JittableModule(net, dedup_parameters=False).params


def test_flags_are_static(net, truth):
    for args, kwargs in [((), {}), (("tanh", True), {}), ((), {"negate": True})]:
        assert_close(net(sharded(X, "data"), *args, **kwargs), truth(X, *args, **kwargs))
    with pytest.raises(TypeError, match="neither a tensor nor hashable"):
        net(X, {"tanh"})


UPDATES = {
    "dict": lambda net, w: setattr(net, "params", net.params | {"first.weight": w}),
    "item": lambda net, w: net.params.update({"first.weight": w}),
    "data": lambda net, w: setattr(net.first.weight, "data", w),
    "set_all": lambda net, w: interop.set_all_buffers(net, {"second.weight": w}, {}),
}


@pytest.mark.parametrize("how", UPDATES)
def test_new_weights_are_seen_without_compiling(net, truth, how, capsys):
    truth.first.weight.data.mul_(3)
    truth.scale = truth.scale + 1
    weight, scale = sharded(truth.first.weight, "model", None), sharded(truth.scale, "model")
    net(X)
    with compilations() as compiled:
        UPDATES[how](net, weight)
        net.scale = scale
        result = net(X)
    assert not compiled
    assert_close(result, truth(X))
    assert isinstance(net.first.weight, nn.Parameter)
    assert net.second.weight is net.first.weight
    assert not capsys.readouterr().out


def test_bad_tensors_change_nothing(net, truth):
    zeros = {"norm.weight": torch.zeros(8)}
    with pytest.raises(ValueError, match=r"no tensor 'frist\.weight'"):
        net.params = zeros | {"frist.weight": X}
    with pytest.raises(ValueError, match=r"scale must have the shape \(8,\), not \(4, 8\)"):
        net.functional_call("forward", zeros, {"scale": X}, X)
    assert_close(net(X), truth(X))


def test_modes_settings_and_hooks_are_followed(net, truth):
    net(X)
    for model in (net, truth):
        model.register_forward_hook(lambda module, args, y: y + 1)
    assert_close(net(X), truth(X))
    assert_close(net.train()(X), truth.train()(X))
    net.drop.p = 0.5
    first = values(net(X))
    with compilations() as compiled:
        assert (values(net(X)) != first).any()
    assert not compiled
    net.eval()
    np.testing.assert_array_equal(values(net(X)), values(net(X)))


def summed(net):
    return lambda params, buffers, x: net.functional_call("forward", params, buffers, x).sum()


WAYS_TO_RUN = {
    "call": lambda net, x: net(x),
    "functional": lambda net, x: net.functional_call("forward", net.params, net.buffers, x),
    "jit of grad": lambda net, x: interop.jax_jit(interop.jax_value_and_grad(summed(net)))(
        net.params, net.buffers, x
    ),
    "grad": lambda net, x: interop.jax_value_and_grad(lambda p: summed(net)(p, net.buffers, x))(
        net.params
    ),
}


@pytest.mark.parametrize("way", WAYS_TO_RUN)
def test_running_statistics_are_kept(net, truth, way):
    WAYS_TO_RUN[way](net.train(), sharded(X, "data"))
    truth.train()(X)
    for name, buffer in truth.named_buffers():
        assert_close(net.buffers[name], buffer)
    assert net.norm.running_var.jax().sharding.spec == P("model")


def test_an_update_that_cannot_escape_a_transform_raises(net):
    net.train()
    for closure in (lambda x: net(x), lambda x: summed(net)(net.params, net.buffers, x)):
        with pytest.raises(ValueError, match=r"norm\.running_mean.*an argument"):
            interop.jax_jit(closure)(X)
        assert holds_no_tracer(net)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.total, self.seen, self.traces = torch.zeros(8), [], 0

    def forward(self, x, keep=False, fail=False):
        self.traces += 1
        self.total = self.total + x.sum(0)
        if keep:
            self.last = x
            self.seen.append(x)
        return 1 / 0 if fail else x


def test_reassigned_attributes_are_kept_and_new_ones_refused():
    model = shard(Stateful())
    wrapper = JittableModule(model)
    wrapper(X), wrapper(X)
    assert model.traces == 1
    with pytest.raises(ZeroDivisionError):
        wrapper(X, keep=True, fail=True)
    assert_close(model.total, 2 * X.sum(0))
    with pytest.raises(RuntimeError, match=r"last, seen\.0"):
        wrapper(X, keep=True)
    assert holds_no_tracer(model)


def test_a_flag_that_the_first_call_sets_is_seen_by_the_second():
    class Once(nn.Module):
        ready = False

        def forward(self, x):
            was_ready, self.ready = self.ready, True
            return x if was_ready else -x

    model = JittableModule(Once())
    assert_close(model(X), -X)
    assert_close(model(X), X)


def test_autocast_is_followed():
    product = interop.jax_jit(lambda x: x @ x.T)
    assert product(X).dtype == torch.float32
    with torchax.default_env().override_property(autocast_dtype=torch.bfloat16):
        assert product(X).dtype == torch.bfloat16


def test_other_methods(net, truth):
    net.make_jitted("encode")
    assert_close(net.encode(X), truth.encode(X))
    scale = {"scale": torch.ones(8)}
    assert_close(net.functional_call(Net.encode, {}, scale, X), truth.first(X))
    with pytest.raises(AttributeError, match="no method 'decode'"):
        net.make_jitted("decode")


def test_jit_options_count_from_params_as_in_torchax(truth):
    options = {"static_argnums": 3, "out_shardings": on(None, "data")}
    result = JittableModule(shard(Net().eval()), options)(X, "tanh")
    assert result.jax().sharding == on(None, "data")
    assert_close(result, truth(X, "tanh"))


@pytest.mark.parametrize(
    "wrap", [interop.jax_jit, lambda m: interop.compile_nn_module(m, ["forward", "encode"])]
)
def test_a_deep_copy_runs_on_its_own_weights(wrap, truth):
    original = wrap(Net().eval())
    duplicate = copy.deepcopy(original)
    shard(original).scale = sharded(torch.zeros(8))
    assert_close(duplicate(X), truth(X))
    truth.scale = torch.zeros(8)
    assert_close(original(X), truth(X))


@pytest.mark.parametrize("returned", [True, False])
def test_a_cache_serves_the_next_token(returned):
    expected = llama(num_hidden_layers=1)(IDS)
    model = JittableModule(shard(llama(num_hidden_layers=1)))
    cache = None if returned else DynamicCache()
    name = "cache" if "cache" in expected else "past_key_values"  # renamed in transformers 5
    output = model(IDS[:, :-1], **{name: cache})
    assert type(output) is type(expected)
    cache = output[name] if returned else cache
    assert_close(model(IDS[:, -1:], **{name: cache}).logits, expected.logits[:, -1:])
    assert cache.get_seq_length() == 6


@pytest.mark.filterwarnings("ignore:Explicitly requested dtype")  # torchax asks for int64
def test_generate_calls_the_method_compiled_in_place():
    options = {"max_new_tokens": 2, "do_sample": False, "pad_token_id": 255}
    expected = llama(num_hidden_layers=1).generate(IDS, **options)
    model = shard(llama(num_hidden_layers=1))
    assert interop.compile_nn_module(model) is model
    traced = []
    model.lm_head.register_forward_hook(lambda module, args, y: traced.append(type(y.jax())))
    with torchax.default_env():
        assert_close(model.generate(sharded(IDS), **options), expected)
    assert [issubclass(kind, jax.core.Tracer) for kind in traced] == [True, True]


def test_training_lowers_the_loss_and_compiles_once():
    truth = llama(num_hidden_layers=1)
    model = JittableModule(shard(copy.deepcopy(truth))).train()
    optimizer, ids = optax.adam(1e-2), sharded(IDS, "data")

    def loss(params, buffers, ids):
        return model.functional_call("forward", params, buffers, ids, labels=ids).loss

    def step(params, state, buffers, ids):
        value, grads = interop.jax_value_and_grad(loss)(params, buffers, ids)
        updates, state = interop.call_jax(optimizer.update, grads, state)
        return interop.call_jax(optax.apply_updates, params, updates), state, value

    layouts = jax.tree.map(lambda x: x.sharding, interop.jax_view(model.params))
    state = interop.call_jax(optimizer.init, model.params)
    state_layouts = optax.tree_utils.tree_map_params(
        optimizer, lambda _, layout: layout, state, layouts, transform_non_params=lambda _: on()
    )
    state = interop.call_jax(jax.device_put, state, state_layouts)
    step = interop.jax_jit(step, {"out_shardings": (layouts, state_layouts, None)})
    losses, counts = [], []
    for _ in range(4):
        with compilations() as compiled:
            model.params, state, value = step(model.params, state, model.buffers, ids)
        losses.append(value.jax().item())
        counts.append(len(compiled))
    assert counts[1:] == [0, 0, 0]

    torch_optimizer = torch.optim.Adam(truth.parameters(), 1e-2)
    for value in losses:
        torch_optimizer.zero_grad()
        expected = truth(IDS, labels=IDS).loss
        expected.backward()
        torch_optimizer.step()
        assert value == pytest.approx(expected.item(), rel=1e-3)
    assert losses[-1] < losses[0] - 1


def test_a_view_sees_an_item_that_was_just_assigned(net):
    net.params["first.weight"] = sharded(X.T @ X, None, "data")
    assert sv.layout({"wrapped": net})["wrapped.second.weight"].shard_shape == (8, 4)
