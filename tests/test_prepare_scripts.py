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
from shardviz._torch.compat import torch_disguise, xla_scatter
from small_scripts import Around, X, assert_alike, op_by_op, trained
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


def test_a_parameter_that_a_view_or_a_graph_holds_still_stands_for_the_models(prepare):
    def script(prepare):
        model = Around()
        parameters, earlier = list(model.parameters()), (model.layer.weight.T, model(X))
        trained(prepare(model), X, lambda: nn.utils.clip_grad_norm_(parameters, 0.5))
        assert len(earlier) == 2
        return *parameters, *model.parameters()

    assert_alike(script, prepare)
    earlier = (model := Around())(X)
    prepare(model)
    with pytest.raises(RuntimeError, match=r"from layer\.\w+ before prepare moved"):
        earlier.sum().backward()


def test_a_distribution_inside_the_model(prepare):
    def forward(model, x):
        normal = torch.distributions.Normal(model.layer(x), x.exp())
        return normal.log_prob(x).tanh() + 0 * normal.rsample()

    assert_alike(lambda prepare: trained(prepare(Around(forward))), prepare)
    with pytest.raises(ValueError, match="Expected parameter scale"):
        torch.distributions.Normal(0.0, -prepare(Around())(X).abs())


def test_a_gradient_inside_the_program_says_that_it_cannot_be_seen(prepare):
    loss, logits = prepare(Around(lambda m, x: ((y := m.layer(x)).sum(), y)))(X)
    loss.retain_grad()
    for call in (
        logits.retain_grad,
        lambda: logits.register_hook(print),
        lambda: torch.autograd.grad(loss, logits),
        lambda: loss.backward(inputs=[logits]),
    ):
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


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # Dynamo itself reads it
def test_torch_compile_leaves_a_prepared_model_to_jax(prepare):
    def script(prepare):
        model = prepare(Around())
        step = torch.compile(lambda x: model(x).square().sum(), backend="eager")
        step(X).backward()
        return model.layer.bias.grad, *trained(torch.compile(model, backend="eager"))

    assert_alike(script, prepare)


@pytest.mark.parametrize("move", [lambda m: m.to("cuda"), lambda m: m.to("xla:0"), nn.Module.cuda])
def test_a_move_to_an_accelerator_is_refused_with_its_remedy(prepare, move):
    model = prepare(Around())
    before = sv.layout(model)
    with pytest.raises(RuntimeError, match=r"would take it off.*use_cpu=True"):
        move(model)
    assert not sv.diff(before, model)


def test_a_mesh_without_a_sharder_lays_a_model_out_as_a_plan_does():
    for model in (nn.Linear(4, 1), nn.BatchNorm1d(4), nn.Linear(64, 256)):
        mesh = sv.Mesh({"data": 4})
        plans = [sv.plan(model, {"data": 4}), sv.plan(model, mesh), sv.layout(mesh.prepare(model))]
        shapes = [{name: t.shard_shape for name, t in plan.items()} for plan in plans]
        assert shapes[0] == shapes[1] == shapes[2]


class HostGradient(torch.autograd.Function):
    """Makes its weight's gradient on the weight's `device`, as trl's chunked loss does."""

    @staticmethod
    def forward(ctx, h, weight):
        ctx.save_for_backward(h, weight)
        return (h @ weight.T).sum()

    @staticmethod
    def backward(ctx, grad):
        h, weight = ctx.saved_tensors
        own = torch.zeros(weight.shape, device=weight.device)
        own += grad * h.sum(0)
        return grad * weight.sum(0).expand_as(h), own


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_gradient_from_the_host_joins_those_on_the_mesh(prepare, is_tied):
    def script(prepare):
        model = Around()
        model.head = model.layer if is_tied else nn.Linear(8, 8)
        optimizer = torch.optim.AdamW(prepare(model).parameters(), 0.1)
        for _ in range(2):
            HostGradient.apply(model(X), model.head.weight).backward()
            optimizer.step()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        assert type(model.head.weight.grad) is type(model.layer.bias.grad)
        return *model.parameters(), model.head.weight.grad

    assert_alike(script, prepare)


@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize("first_scale", [2.0**10, 2.0**127])
def test_a_fused_optimizer_with_a_grad_scaler(prepare, is_late, first_scale):
    def script(prepare):
        model = prepare(Around()) if is_late else Around()
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.0, fused=True)
        if not is_late:
            prepare(model, optimizer)
        scaler = torch.amp.GradScaler("cpu", first_scale, backoff_factor=2.0**-120)
        for _ in range(3):
            optimizer.zero_grad()
            scaler.scale(model(X).square().sum() * 4).backward()
            scaler.step(optimizer)
            scaler.update()
        return *model.parameters(), torch.tensor(scaler.get_scale())

    assert_alike(script, prepare)


def test_an_embedding_with_a_max_norm(prepare):
    def script(prepare):
        torch.manual_seed(0)
        model = prepare(nn.Embedding(8, 8, max_norm=0.5))
        model(torch.arange(4)).square().sum().backward()
        return model.weight, model.weight.grad

    with op_by_op():
        assert_alike(script, prepare)


def test_a_lazy_module_needs_one_batch_first(prepare):
    model = nn.Sequential(nn.Linear(8, 8), nn.LazyLinear(8))
    with pytest.raises(ValueError, match="Call the model on one batch before"):
        prepare(model)
    expected = model(X).detach()
    torch.testing.assert_close(prepare(model)(X).cpu(), expected)


def test_a_module_without_tensors(prepare):
    assert_alike(lambda prepare: [prepare(nn.Softmax(-1))(X)], prepare)
