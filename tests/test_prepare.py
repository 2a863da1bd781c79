"""A plain PyTorch script gives the same on a mesh as on the CPU."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune

import shardviz as sv
from scripts import MODELS, assert_same_state, made, text, train
from support import compilations, llama, sweep

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


@pytest.mark.parametrize(
    ("name", "remat"),
    [
        ("llama", "full"),
        *(sweep(name, remat) for name in MODELS for remat in ("none", "dots")),
        *(sweep(name, "full") for name in ("mixtral", "t5", "vit", "resnet")),
    ],
)
def test_training_gives_the_cpus_losses(mesh, name, remat):
    def optimizer_of(model):
        return torch.optim.AdamW(model.parameters(), 1e-3, eps=1e-5)

    expected, model, batches = made(name), made(name), MODELS[name][1]
    losses, kind = train(expected, optimizer_of(expected), batches), type(model)
    model, optimizer = mesh.prepare(model, optimizer_of(model), remat=remat)
    counts = []
    with compilations() as compiled:

        def check():
            sv.check({"model": model, "optimizer": optimizer})
            counts.append(len(compiled))

        np.testing.assert_allclose(
            train(model, optimizer, batches, each_step=check), losses, rtol=1e-3
        )
    assert type(model) is kind
    assert counts[1] == counts[2]
    assert_same_state(model, expected, atol=2e-4)


class Net(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(
            nn.Linear(8, 16), nn.ReLU(True), nn.Dropout(dropout), nn.Linear(16, 8)
        )
        self.other, self.unused = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x, labels=None):
        logits = self.layers(x)
        if labels is None:
            return logits, self.other(x)
        return functional.cross_entropy(logits, labels), logits


X, Y = torch.randn(8, 8, generator=torch.manual_seed(1)), torch.arange(8)
OPTIMIZERS = {
    "adam": lambda p: torch.optim.Adam(p, 0.01, weight_decay=0.1, amsgrad=True, maximize=True),
    "adamw": lambda p: torch.optim.AdamW(p, 0.01, weight_decay=1.0),
    "sgd": lambda p: torch.optim.SGD(p, 0.1, weight_decay=0.1),
    "momentum": lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, dampening=0.2),
    "nesterov": lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, nesterov=True),
    "adagrad": lambda p: torch.optim.Adagrad(p, 0.01),
}
OPTIMIZERS |= {
    name: lambda p, name=name: getattr(torch.optim, name)(p, 0.01)
    for name in ("RMSprop", "RAdam", "NAdam", "Adamax", "Adadelta", "Adafactor")
}


@pytest.mark.parametrize(
    "name", [name if name in ("adam", "momentum") else sweep(name) for name in OPTIMIZERS]
)
def test_optimizers_and_a_loss_outside_the_model(name):
    def run(model, optimizer):
        for _ in range(3):
            optimizer.zero_grad()
            functional.cross_entropy(model(X)[0], Y).backward()
            optimizer.step()
        return optimizer.state_dict()["state"]

    expected, model = Net(), Net()
    state = run(expected, OPTIMIZERS[name](expected.parameters()))
    mesh = sv.Mesh({"x": 4}, sv.ParallelSharder(fsdp="x", zero=1))
    found = run(*mesh.prepare(model, OPTIMIZERS[name](model.parameters())))
    assert_same_state(model, expected)
    assert model.unused.weight.grad is None is model.other.weight.grad
    assert {i: list(each) for i, each in found.items()} == {
        i: list(each) for i, each in state.items()
    }
    assert sv.layout(model)["layers.0.weight"].shard_shape == (16, 8)
    for key, value in found.get(0, {}).items():
        np.testing.assert_allclose(value.cpu(), state[0][key], atol=1e-5)
        assert value.shape != (16, 8) or sv.layout(value).max_device_nbytes == 16 * 8


def script(model):
    """What people do with a model's results, and with its parameters."""
    x, found = X.clone().requires_grad_(), []
    loss, logits = model(x, Y)
    (loss + logits[:, 1:].square().mean() * torch.tensor(0.5)).backward(retain_graph=True)
    found += [x.grad.clone(), *torch.autograd.grad(3 * loss, model.layers[0].weight)]
    logits = model(X)[0]
    logits /= 2
    logits[:, 0] = -1
    (logits.cpu() @ x).sum().backward()
    found += [model.layers[0].bias.grad, (logits.argmax(1) == Y).float().mean(), f"{loss:.3f}"]
    total, weight = torch.zeros(()), model.layers[3].weight
    total += loss.detach()
    kept, live = weight.detach().clone(), weight.detach()
    weight.data[0].mul_(2)
    weight.grad.data.clamp_(-0.1, 0.1)
    torch.optim.SGD(model.parameters(), 0.1).step()
    with torch.no_grad():
        nn.init.zeros_(model.layers[0].bias)
        found += [total, kept, live, model.to("cpu").eval()(X.to(weight.device))[0].softmax(-1)]
        found += [torch.cat([weight.T[:2], X]), X[logits.argmax(0)], torch.quantile(weight, 0.3)]
        found += [copy.deepcopy(model).to(torch.bfloat16)(X.bfloat16())[0].dtype, *list(logits)[:1]]
    return [each.detach().cpu() if torch.is_tensor(each) else each for each in found]


@pytest.mark.filterwarnings(
    "ignore:Explicitly requested dtype float64"
)  # quantile, from torch 2.14
def test_the_rest_of_a_script_needs_no_change(mesh):
    model = mesh.prepare(Net())
    for found, expected in zip(script(model), script(Net()), strict=True):
        if torch.is_tensor(expected):
            assert type(found) is torch.Tensor
            torch.testing.assert_close(found, expected)
        else:
            assert found == expected
    assert all(tensor.placement.mesh for tensor in sv.layout(model).values())
    assert type(torch.ones(2) + 1) is torch.Tensor


def test_a_step_donates_its_buffers_and_spares_copies(mesh):
    model = Net()
    model, optimizer = mesh.prepare(model, torch.optim.AdamW(model.parameters()))
    weight = model.layers[0].weight
    array, copied, state = weight.jax(), weight.detach().clone(), model.state_dict()
    model(X, Y)[0].backward()
    optimizer.step()
    assert array.is_deleted()
    assert torch.equal(copied, Net().layers[0].weight)
    assert torch.equal(state["layers.0.weight"], weight)


def test_dropout_follows_torchs_seed_and_remat_sees_the_same_mask(mesh):
    def gradient(remat, seed):
        model = mesh.prepare(Net(0.5), remat=remat)
        torch.manual_seed(seed)
        model(X, Y)[0].backward()
        return model.layers[0].weight.grad.cpu()

    torch.testing.assert_close(gradient("none", 1), gradient("full", 1))
    assert not torch.equal(gradient("none", 1), gradient("none", 2))
    model, before = mesh.prepare(Net()), torch.get_rng_state()
    model(X)
    assert torch.equal(torch.get_rng_state(), before)


def test_what_cannot_work_says_so(mesh):
    for arguments, options, message in [
        (({"w": X},), {}, "takes a torch module, not dict"),
        ((Net(), "adam"), {}, "takes a torch optimizer second, not str"),
        ((Net(),), {"remat": True}, "remat is one of 'none', 'dots', 'full', not True"),
        ((Net().to("meta"),), {}, "it has no data"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            mesh.prepare(*arguments, **options)
    model = mesh.prepare(Net())
    with pytest.raises(RuntimeError, match="no second derivatives"):
        torch.autograd.grad(model(X, Y)[0], model.layers[0].weight, create_graph=True)
    (loss := model(X, Y)[0]).backward()
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()
    with pytest.raises(ValueError, match=r"\(3\) does not match"):
        model(X[:, :3])
    torch.testing.assert_close(model(X)[0].cpu(), Net()(X)[0])


def test_a_trace_shows_what_runs(mesh):
    batch, model = text(0, 32), llama(num_hidden_layers=4)
    traces = {}
    for remat in ("none", "full"):
        traces[remat] = sv.trace(mesh.prepare(model, remat=remat), **batch, grad=True)
        assert traces[remat].activations["model.layers.3"].shard_shape[0] == 2
    assert traces["full"].flops > 1.15 * traces["none"].flops
    sv.check(traces["full"])


def test_an_optimizer_that_is_made_later(mesh):
    model, expected = mesh.prepare(Net()), Net()
    for each in (model, expected):
        optimizer = torch.optim.AdamW(each.parameters(), 0.01, fused=True)
        for _ in range(2):
            each(X, Y)[0].backward()
            array = getattr(each.layers[0].weight, "jax", lambda: None)()
            optimizer.step()
        assert array is None or array.is_deleted()
    assert_same_state(model, expected)


def test_an_op_that_torchax_lacks_writes_its_results_back(mesh):
    model, expected = mesh.prepare(Net()), Net()
    for each in (model, expected):
        scaler, optimizer = torch.amp.GradScaler("cpu"), torch.optim.SGD(each.parameters(), 0.1)
        scaler.scale(each(X, Y)[0]).backward()
        scaler.step(optimizer)
        prune.l1_unstructured(each.other, "weight", 0.5)
    assert_same_state(model, expected)
    assert model(X)[0].argmax(1).cpu().dtype == torch.int64


def test_spectral_norm_inference_mode_and_a_causal_mask(mesh):
    def made():
        torch.manual_seed(0)
        encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8), 1, None, False)
        encoder.norm = nn.utils.spectral_norm(nn.Linear(8, 8))
        return encoder.eval()

    model, expected = mesh.prepare(made()), made()
    mask = nn.Transformer.generate_square_subsequent_mask(8)
    with torch.inference_mode():
        torch.testing.assert_close(model(X, mask).cpu(), expected(X, mask), rtol=1e-4, atol=0)
    assert_same_state(model, expected)


@pytest.mark.parametrize("compiled", [sv.Mesh.prepare, lambda _, m: sv.interop.JittableModule(m)])
def test_a_compiled_model_sees_whether_gradients_are_on(mesh, compiled):
    class Asks(nn.Linear):
        def forward(self, x):
            return super().forward(x) * 0 + torch.is_grad_enabled()

    model, seen = compiled(mesh, mesh.shard_model(Asks(8, 8))), []
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode, torch.enable_grad):
        with mode():
            seen.append(int(model(torch.ones(2, 8)).jax()[0, 0]))
    assert seen == [1, 0, 0, 1]


def test_torchs_own_transformer_evaluates_without_its_fused_path(mesh):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    expected, x = nn.TransformerEncoder(layer, 1).eval(), torch.randn(2, 4, 8)
    padding = torch.arange(4) >= torch.tensor([[4], [2]])
    with torch.no_grad():
        found = mesh.prepare(copy.deepcopy(expected))(x, src_key_padding_mask=padding).cpu()
    torch.testing.assert_close(found, expected(x, src_key_padding_mask=padding))
