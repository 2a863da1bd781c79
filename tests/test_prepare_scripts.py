"""What scripts do around and inside a prepared model gives the CPU's result, or says why not."""

import jax
import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn.utils import prune
from torch.optim import swa_utils
from torch.utils import _foreach_utils as utils

import shardviz as sv
from shardviz._compat import torch_disguise, xla_scatter
from small_scripts import Around, X, assert_alike, trained
from support import jax_mesh

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


@pytest.mark.parametrize("options", [{"padding_idx": 0}, {"scale_grad_by_freq": True}])
def test_a_small_embeddings_gradient(prepare, options):
    def script(prepare):
        torch.manual_seed(0)
        model = prepare(nn.Sequential(nn.Embedding(64, 32, **options), nn.Linear(32, 8)))
        model(torch.arange(64).view(8, 8) // 2 * 2).square().sum().backward()
        return [model[0].weight.grad]

    assert_alike(script, prepare)


def zero_first_row(array):
    sharding = jax.NamedSharding(jax_mesh(data=8), jax.P("data"))
    split = jax.lax.with_sharding_constraint(array, sharding)
    return jax.lax.with_sharding_constraint(split.at[0].set(0), sharding)


@pytest.mark.parametrize(
    "write",
    [
        lambda y, i: y.__setitem__(0, 0),
        lambda y, i: y.__setitem__(i, 0),
        lambda y, i: y[i[0]].zero_(),
        lambda y, i: y.index_add_(0, i, -y[:1]),
        lambda y, i: y.index_copy_(0, i, y[:1] * 0),
    ],
)
def test_a_write_to_one_row_reaches_no_other_shard(write):
    mesh, whole = jax_mesh(data=8), np.arange(1.0, 257, dtype="float32").reshape(64, 4)

    def split(tensor):
        rows = jax.NamedSharding(mesh, jax.P("data"))
        return sv.interop.call_jax(jax.lax.with_sharding_constraint, tensor, rows)

    @sv.interop.jax_jit
    def run(x, index):
        write(y := split(x), index)
        return split(y)

    x = sv.interop.torch_view(jax.device_put(whole, jax.NamedSharding(mesh, jax.P())))
    expected = whole * (np.arange(64) > 0)[:, None]
    np.testing.assert_array_equal(run(x, torch.tensor([0])).jax(), expected)


def test_xla_still_writes_one_row_to_every_shard():
    whole = np.arange(1.0, 65, dtype="float32")[:, None]
    placed = jax.device_put(whole, jax.NamedSharding(jax_mesh(data=8), jax.P()))
    is_wrong = (np.asarray(jax.jit(zero_first_row)(placed))[1:] != whole[1:]).any()
    assert is_wrong == xla_scatter.IS_NEEDED


def test_a_scaled_loss_keeps_float16s_small_gradients(prepare):
    def script(prepare):
        model = prepare(Around(lambda model, x: model.layer(x).float().sum() * 1e-9))
        with torch.autocast("cpu", torch.float16):
            (model(X) * 2**20).backward()
        return [model.layer.bias.grad]

    assert_alike(script, prepare)


def test_parameters_stay_the_objects_that_the_script_has(prepare):
    def script(prepare):
        model = nn.Sequential(Around(), nn.utils.weight_norm(nn.Linear(8, 8)))
        parameters, seen = list(model.parameters()), []
        parameters[0].register_hook(lambda grad: grad * 0)
        parameters[1].register_hook(lambda grad: grad * 0).remove()
        parameters[1].register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))
        trained(prepare(model), X, lambda: nn.utils.clip_grad_norm_(parameters, 0.5))
        return [*parameters, *seen]

    assert_alike(script, prepare)
    recurrent = nn.GRU(8, 8)
    before, expected = list(recurrent.parameters()), recurrent(X)[0].detach()
    torch.testing.assert_close(prepare(recurrent)(X)[0].cpu(), expected)
    assert list(map(id, before)) == list(map(id, recurrent.parameters()))


def test_a_parameter_that_has_to_be_replaced_says_so_if_the_script_has_it(prepare):
    model, other = Around(), Around()
    views, parameters = [model.layer.weight.T, other.layer.weight.T], [other.layer.weight]
    prepare(model)
    with pytest.warns(UserWarning, match=r"still uses layer\.weight"):
        prepare(other)
    assert len(views) == 2 * len(parameters)


def test_a_distribution_inside_the_model(prepare):
    def forward(model, x):
        normal = torch.distributions.Normal(model.layer(x), x.exp())
        return normal.log_prob(x).tanh() + 0 * normal.rsample()

    assert_alike(lambda prepare: trained(prepare(Around(forward))), prepare)
    with pytest.raises(ValueError, match="Expected parameter scale"):
        torch.distributions.Normal(0.0, -prepare(Around())(X).abs())


def test_what_the_program_cannot_reach_says_so(prepare):
    steering = torch.ones(8, requires_grad=True)
    model = prepare(Around(lambda _, x: x + steering.to(x.device)))
    with torch.no_grad():
        assert torch.equal(model(X), X + 1)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="shape 8 that needs a gradient"):
            model(X)
    assert torch.equal(prepare(Around(lambda _, x: x + steering.detach()))(X), X + 1)
    for write in (
        lambda _, x: torch.zeros(8).add_(x[0]),
        lambda _, x: X.clone().__setitem__(0, x[0]),
    ):
        with pytest.raises(RuntimeError, match="writes to a CPU tensor"):
            prepare(Around(write))(X)
    loss, logits = prepare(Around(lambda m, x: ((y := m.layer(x)).sum(), y)))(X)
    loss.retain_grad()
    for call in (logits.retain_grad, lambda: logits.register_hook(print)):
        with pytest.raises(RuntimeError, match="can't see this result's gradient"):
            call()


def test_a_backward_pass_after_a_step(prepare):
    model = Around()
    model, optimizer = prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    late = model(X).sum(), (model.layer.weight * model.layer.weight).sum()
    model(X).sum().backward()
    optimizer.step()
    for loss in late:
        with pytest.raises(RuntimeError, match="an optimizer has stepped since"):
            loss.backward()


def test_initialising_and_pruning_afterwards(prepare):
    def script(prepare):
        model = prepare(Around())
        model.layer.reset_parameters()
        nn.init.normal_(model.layer.weight, 2.0, 0.0)
        nn.init.constant_(model.layer.bias, 0.3)
        prune.custom_from_mask(model.layer, "weight", X > 0)
        return trained(model)

    assert_alike(script, prepare)


@pytest.mark.parametrize(
    "change",
    [
        lambda weight: weight.data.clamp_(-0.1, 0.1),
        torch.no_grad()(lambda weight: weight.clamp_(-0.1, 0.1)),
        lambda weight: setattr(weight, "data", weight.data.clamp(-0.1, 0.1)),
    ],
)
def test_a_weight_that_the_forward_pass_changes(prepare, change):
    def forward(model, x):
        change(model.layer.weight)
        return model.layer(x)

    assert_alike(lambda prepare: trained(prepare(Around(forward))), prepare)


def test_a_negative_index_into_an_embedding_gives_nan(prepare):
    rows = prepare(nn.Embedding(8, 8))(torch.tensor([-1, 0]))
    assert rows.isnan().all(1).tolist() == [True, False]


def test_an_op_that_cannot_be_compiled_says_so(prepare):
    with pytest.raises(NotImplementedError, match=r"Around uses an op .*geqrf.* outside the model"):
        prepare(Around(lambda _, x: x.geqrf()))(X)


def test_a_check_of_values_passes_in_a_program(prepare):
    def forward(_, x):
        torch._check_tensor_all(x < 100)
        return x

    assert torch.equal(prepare(Around(forward))(X), X)


def test_a_view_with_a_gradient_can_be_written_once_it_is_alone(prepare):
    def script(prepare):
        weight = prepare(Around()).layer.weight
        product = (weight @ weight).T.mul_(X)
        return product, *torch.autograd.grad(product.sum(), weight)

    assert_alike(script, prepare)
    weight = prepare(Around()).layer.weight
    for view in (weight.T, weight.T.T, *(weight * 2).chunk(2)):
        with pytest.raises(RuntimeError, match="view of a tensor that needs a gradient"):
            view.mul_(2)


def test_averaging_copying_and_safetensors(prepare, tmp_path):
    def script(prepare):
        model, other = prepare(Around()), nn.Linear(8, 8)
        average = swa_utils.AveragedModel(model)
        for _ in range(2):
            trained(model)
            average.update_parameters(model)
        other.weight.data = model.layer.weight.data.clone()
        safetensors.torch.save_model(average, path := tmp_path / "model.safetensors")
        safetensors.torch.load_model(fresh := swa_utils.AveragedModel(model), path)
        return *fresh.parameters(), other.weight

    assert_alike(script, prepare)


@pytest.mark.parametrize(
    "script",
    [
        "new = torch.nn.Linear(8, 8); new.weight.data = model.weight.data",
        "average = torch.optim.swa_utils.AveragedModel(model); "
        "[average.update_parameters(model) for _ in range(2)]",
        "safetensors.torch._is_complete(model.weight) or 1 / 0",
    ],
)
def test_torch_and_safetensors_still_look_past_the_device(prepare, monkeypatch, script):
    model, names = prepare(nn.Linear(8, 8)), {"torch": torch, "safetensors": safetensors}
    monkeypatch.delattr(nn.Parameter, "data")
    monkeypatch.setattr(torch_disguise.Address, "__eq__", int.__eq__)
    monkeypatch.setattr(swa_utils, name := "_group_tensors_by_device_and_dtype", vars(utils)[name])
    with pytest.raises((RuntimeError, ZeroDivisionError)):
        exec(script, names | {"model": model})


def test_a_model_may_return_torchs_named_results_and_distributions(prepare):
    def forward(model, x):
        y, kinds = model.layer(x), torch.distributions
        return y.max(1), kinds.Categorical(logits=y), kinds.Independent(kinds.Normal(y, y.exp()), 1)

    def script(prepare):
        best, choice, normal = (model := prepare(Around(forward)))(X)
        loss = best.values + choice.log_prob(best.indices) + choice.entropy() + normal.log_prob(X)
        assert (choice.sample().shape, normal.rsample().shape) == ((8,), (8, 8))
        return loss, *torch.autograd.grad(loss.sum(), model.layer.weight)

    assert_alike(script, prepare)


def test_another_object_with_results_says_what_to_do(prepare):
    def forward(_, x):
        (holder := type("Box", (), {})()).result = x * 2
        return holder

    with pytest.raises(TypeError, match=r"Box, which holds its results\. Use a dict"):
        prepare(Around(forward))(X)
