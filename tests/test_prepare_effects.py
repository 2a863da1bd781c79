"""What a prepared model stores, writes and hands to hooks is as on the CPU."""

import copy
import dataclasses
import math
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from small_scripts import Around, X, assert_alike, op_by_op, trained

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


@pytest.mark.parametrize("start", ["none", "number", "attribute", "buffer"])
def test_a_loss_that_is_stored_on_a_module_is_trained(prepare, start):
    def forward(model, x):
        model.aux = model.gate(x).square().mean()
        return model.layer(x).sum()

    def script(prepare):
        model = Around(forward)
        model.gate = nn.Linear(8, 8)
        starts = {"number": 0.0, "attribute": torch.zeros(()), "buffer": nn.Buffer(torch.zeros(()))}
        if start in starts:
            model.aux = starts[start]
        optimizer, losses = torch.optim.SGD(prepare(model).parameters(), 0.1), []
        for _ in range(3):
            optimizer.zero_grad()
            (model(X) + model.aux).backward()
            optimizer.step()
            losses.append(model.aux)
        return *losses, *model.parameters()

    assert_alike(script, prepare)


@pytest.mark.parametrize("way", ["remat", "checkpoint"])
def test_a_recomputed_block_may_store_a_loss(prepare, way):
    def forward(block, x):
        block.aux = block.layer(x).square().mean()
        return block.layer(x).tanh()

    def through_blocks(model, x):
        for block in model.blocks:
            x = block(x) if way == "remat" else checkpoint(block, x, use_reentrant=False)
        return x.sum()

    def script(prepare):
        model = Around(through_blocks)
        model.blocks = nn.ModuleList([Around(forward), Around(forward)])
        prepare(model)
        for x in (X, -X):
            (model(x) + sum(block.aux for block in model.blocks)).backward()
        return [model.blocks[0].aux, *(each.grad for each in model.blocks.parameters())]

    assert_alike(script, lambda model: prepare(model, remat="full" if way == "remat" else "none"))


@pytest.mark.parametrize("keep", [torch.Tensor.detach, torch.Tensor.clone])
def test_a_state_is_carried_from_call_to_call(prepare, keep):
    def forward(model, x):
        y = model.layer(x + model.state[0] - model.state[1]).tanh()
        model.state = keep(y), keep(y / 2)
        return y

    def script(prepare):
        model = prepare(Around(forward))
        model.state = first = torch.zeros(8, 8), torch.ones(8, 8)
        (model(X) + model(X) + model(X)).sum().backward()
        assert model.state[0].requires_grad == (keep is torch.Tensor.clone)
        return model.layer.weight.grad, *model.state, *first

    assert_alike(script, prepare)


def test_a_cpu_tensor_that_is_set_later_stays_the_scripts_own(prepare):
    def script(prepare):
        model = prepare(Around(lambda m, x: m.layer(x) * m.mask))
        model.mask = mask = torch.ones(8)
        yield model(X)
        mask[:4] = 0
        yield model(X)

    assert_alike(script, prepare)


def test_a_lazy_set_up_is_done_once_and_stays_compiled(prepare):
    def forward(model, x):
        if model.length < len(x):
            model.length, model.table = len(x), torch.arange(len(x), device=x.device)
        return model.layer(x) + model.table[: len(x), None]

    def script(prepare):
        model = prepare(Around(forward))
        model.length = 0
        return [model(x) for x in (X[:4], X[:4], X, X[:4], X)]

    assert_alike(script, prepare)


@dataclasses.dataclass
class Batch:
    x: torch.Tensor
    notes: list


class Caller(nn.Linear):
    def forward(self, function, *args):
        return function(super().forward, *args)


def caller():
    torch.manual_seed(0)
    return Caller(8, 8)


def test_writes_to_arguments_reach_the_caller(prepare):
    def forward(layer, features, items, batch):
        features["y"] = layer(features.pop("x"))
        items[1:] = [items[0] * 2, features["y"]]
        batch.x, batch.notes[0] = layer(batch.x), "done"
        return features

    def script(prepare):
        model = prepare(caller())
        for _ in range(2):
            features, items, batch = {"z": 1, "x": X, "a": 2}, [X, None], Batch(X, [""])
            assert model(forward, features, items, batch) is features
            assert (list(features), batch.notes) == (["z", "a", "y"], ["done"])
            assert items[0] is X
            assert items[2] is features["y"]
            yield from (*items, batch.x, *torch.autograd.grad(batch.x.sum(), model.bias))

    assert_alike(script, prepare)


class Sentinel:
    def __init__(self):
        self.step, self.table = 1, np.ones(5000, "float32")


def test_arguments_keep_their_identity_and_attributes(prepare):
    sentinel, shared = Sentinel(), []

    def script(prepare):
        model, tagged = prepare(caller()), X.clone()

        def same(_, a, b):
            return a * (a is b) * getattr(a, "scale", 1)

        yield from (model(same, X, X), model(same, X, X.clone()))
        for tagged.scale in (2, 3):
            yield model(same, tagged, tagged)

        def is_sentinel(layer, mode):
            return layer(X) * (mode is sentinel)

        def aliased(layer, items):
            items.append(1)
            return layer(X) * len(shared)

        shared.clear()
        yield from (model(is_sentinel, sentinel), model(aliased, []), model(aliased, shared))

    with op_by_op():
        assert_alike(script, prepare)


def test_a_write_with_a_gradient_into_an_argument(prepare):
    def script(prepare):
        model = prepare(caller())
        y = model(lambda layer, x: layer(x), X)
        model(lambda layer, y: y.relu_(), y)
        return y, *torch.autograd.grad(y.sum(), model.weight)

    with op_by_op():
        assert_alike(script, prepare)


def test_any_object_may_be_returned(prepare):
    def forward(model, x):
        y = model.layer(x)
        return Batch(y, [types.SimpleNamespace(best=y.max(1)), model.layer.bias, x.device, y])

    model = prepare(Around(forward))
    found = model(X)
    assert found.notes[1:3] == [model.layer.bias, torch.device("cpu")]
    assert found.notes[3] is found.x
    torch.testing.assert_close(found.notes[0].best.values.cpu(), Around().layer(X).amax(1))
    with op_by_op():
        later = prepare(Around(lambda m, x: (y := m.layer(x), lambda: y * 2)[1]))(X)
    torch.testing.assert_close(later().cpu(), Around().layer(X) * 2)


def test_hooks_keep_activations_and_see_gradients(prepare):
    def script(prepare):
        model, kept = prepare(Around()), []
        model(X)
        hooks = [
            model.layer.register_forward_hook(lambda _, __, y: kept.append(y) or y.retain_grad()),
            model.layer.register_full_backward_hook(lambda _, __, grads: kept.extend(grads)),
        ]
        for x in (X, -X):
            model(x.clone().requires_grad_()).sum().backward()
        for hook in hooks:
            hook.remove()
        return *kept, kept[0].grad, model(X)

    with op_by_op():
        assert_alike(script, prepare)


def test_a_hook_that_is_added_later_changes_an_activation(prepare):
    def halve(module, _, y):
        return y / 2 if isinstance(module, nn.Linear) else None

    def script(prepare):
        model = prepare(Around())
        yield model(X)
        for add in (
            model.layer.register_forward_hook,
            nn.modules.module.register_module_forward_hook,
        ):
            with add(halve):
                yield model(X)
            yield model(X)

    assert_alike(script, prepare)


def test_the_program_is_used_again_once_a_hook_is_gone(prepare):
    model, kept = prepare(Around()), {}
    with model.layer.register_forward_hook(lambda _, __, y: kept.update(y=y)), op_by_op():
        model(X)
    model(X)
    assert [type(entry.outcome).__name__ for entry in model.forward._calls._entries] == [
        "CompiledCall",
        "Impure",
    ]


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        ctx.save_for_backward(x)
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.scale * math.pi * torch.cos(*ctx.saved_tensors), None


def test_a_self_contained_backward_pass_is_compiled(prepare):
    rounded = Around(lambda m, x: StraightThrough.apply(m.layer(x), 0.1))
    assert_alike(lambda prepare: trained(prepare(copy.deepcopy(rounded))), prepare)


def test_tensors_from_outside_get_their_gradients(prepare):
    def script(prepare):
        steering, teacher = torch.ones(8, requires_grad=True), prepare(Around())
        model = prepare(Around(lambda m, x: m.layer(x) * steering - teacher(x)))
        trained(model)
        trained(teacher)
        return model(X), steering.grad, teacher.layer.bias.grad

    with op_by_op():
        assert_alike(script, prepare)
