"""A prepared model follows what it reads from outside, and warns of what it does on the host."""

import argparse
import copy
import dataclasses
import random

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import shardviz as sv
from shardviz._runtime.modules.settings import settings
from small_scripts import Around, X, assert_alike, trained
from support import compilations

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def test_cpu_tensors_inside_the_model(prepare):
    def script(prepare):
        outer = torch.ones(8)
        model = prepare(Around(lambda m, x: torch.cat([m.layer(x) + torch.arange(8), outer[None]])))
        first = model(X)
        outer += 1
        return first, model(X)

    assert_alike(script, prepare)
    noisy = prepare(
        Around(lambda _, x: torch.stack([torch.randn(8, 8).to(x.device), x * torch.rand(8)]))
    )
    assert (noisy(X) != noisy(X)).all()


@pytest.mark.parametrize("draw", [random.random, np.random.rand, lambda: torch.rand(()).item()])
def test_a_draw_on_the_host_gives_a_warning(prepare, draw):
    with pytest.warns(UserWarning, match="every call then has the same numbers"):
        prepare(Around(lambda _, x: x * draw()))(X)


SCALE = 1.0


def test_values_from_outside_the_model_are_followed(prepare, monkeypatch):
    def script(prepare):
        shift, options = torch.zeros(8), argparse.Namespace(power={"of": 1})
        model = Around(lambda m, x: (x * SCALE + shift + m.deep["a"]["b"]) ** options.power["of"])
        model.deep = {"a": {"b": 0.0}}
        monkeypatch.setitem(globals(), "SCALE", 1.0)
        yield prepare(model)(X)
        monkeypatch.setitem(globals(), "SCALE", 2.0)
        yield model(X)
        shift = shift + 1
        yield model(X)
        options.power["of"] = 2
        yield model(X)
        model.deep["a"]["b"] = 1.0
        yield model(X)

    assert_alike(script, prepare)


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: float = 1.0


class Schedule:
    start = 1.0

    def __init__(self):
        self.step, self.table = 1, np.ones(5000, "float32")

    @property
    def rate(self):
        return self.step / 2

    def __call__(self):
        return self.rate * self.start


def reversal(options):
    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda _, grad: -options.step * grad)

    return Reversed


def setting(name, value):
    return lambda owner: setattr(owner, name, value)


HIDDEN_CHANGES = {
    "property": (Schedule, lambda o, x: x * o.rate, setting("step", 3)),
    "method": (Schedule, lambda o, x: x * o(), setting("step", 3)),
    "class": (
        lambda: type("Own", (Schedule,), {})(),
        lambda o, x: x * o(),
        lambda o: setattr(type(o), "start", 3),
    ),
    "getattr": (Schedule, lambda o, x: x * getattr(o, "late", 1), setting("late", 3)),
    "slot": (Slotted, lambda o, x: x * o.scale, setting("scale", 3)),
    "backward": (Schedule, lambda o, x: reversal(o).apply(x), setting("step", 3)),
    "array": (Schedule, lambda o, x: x * torch.tensor(o.table[:8]), lambda o: o.table.fill(3)),
    "data": (lambda: torch.ones(8), lambda o, x: x * o, lambda o: o.data.fill_(3)),
    "numpy": (lambda: torch.ones(8), lambda o, x: x * o, lambda o: o.numpy().fill(3)),
    "deep": (lambda: [([[1]],)], lambda o, x: x * o[0][0][0][0], lambda o: o[0][0][0].insert(0, 3)),
    "long": (lambda: [1] * 5000, lambda o, x: x * o[-1], lambda o: o.append(3)),
    "set": (set, lambda o, x: x * (1 + ("on" in o)), lambda o: o.add("on")),
    "mode": (lambda: nn.Sequential(nn.Dropout(1.0)), lambda o, x: o(x), nn.Module.eval),
}


@pytest.mark.parametrize("name", HIDDEN_CHANGES)
def test_a_change_is_followed_however_the_model_reaches_it(prepare, name):
    make, use, change = HIDDEN_CHANGES[name]

    def script(prepare):
        outer = make()
        model = prepare(Around(lambda m, x: use(outer, m.layer(x))))
        before = torch.autograd.grad(model(X).sum(), model.layer.bias)[0]
        change(outer)
        after = torch.autograd.grad(model(X).sum(), model.layer.bias)[0]
        assert not torch.equal(before, after)
        return before, after

    assert_alike(script, prepare)


def test_a_new_part_is_not_taken_for_an_old_one_at_the_same_address():
    model, seen = nn.Sequential(nn.Tanh()), set()
    for number in range(20):
        model[0] = type(f"Part{number}", (nn.Module,), {})()
        seen.add(settings(model))
    for _ in range(20):
        model.function = lambda: None
        seen.add(settings(model))
    assert len(seen) == 40


def test_a_counter_in_the_model_gives_a_warning(prepare):
    def forward(model, x):
        model.calls += 1
        return x

    model = Around(forward)
    model.calls = 0
    with pytest.warns(UserWarning, match="changes calls in Python"):
        prepare(model)(X)


def test_compiling_on_every_step_gives_a_warning(prepare):
    model = prepare(Around(lambda model, x: x * model.scale))
    for model.scale in range(19):
        model(X)
    model.scale = 19
    with pytest.warns(UserWarning, match="for the 20th time"):
        assert torch.equal(model(X), X * 19)


def test_a_value_that_the_model_does_not_read_compiles_nothing(prepare):
    options = argparse.Namespace(scale=2, step=0)

    class Logging(Around):
        def log(self):
            return options.step

    model = prepare(Logging(lambda _, x: x * options.scale))
    model(X)
    with compilations() as compiled:
        options.step += 1
        model(X)
    assert (model.log(), len(compiled)) == (1, 0)


def test_a_teacher_from_outside_the_model_is_followed(prepare):
    def script(prepare):
        teacher = prepare(Around())
        model = prepare(Around(lambda m, x: m.layer(x) - torch.no_grad()(teacher)(x)))
        yield model(X).detach()
        trained(teacher)
        yield model(X).detach()

    assert_alike(script, prepare)


def test_a_trace_takes_cpu_tensors_too(prepare):
    model = prepare(Around(lambda model, x: model.layer(x) + torch.arange(8)))
    assert sv.trace(model, X).activations["output"].shape == (8, 8)


def test_a_layer_drop_of_zero_gives_none(prepare):
    sizes = {"hidden_size": 16, "ffn_dim": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = transformers.OPTModel(transformers.OPTConfig(vocab_size=16, **sizes))
    assert prepare(model)(torch.full((8, 4), 3))[0].shape == (8, 4, 16)


def test_a_function_that_torch_takes_apart_gets_outside_tensors_too(prepare):
    similarity = Around(lambda m, x: torch.cosine_similarity(m.layer(x), X))
    assert_alike(lambda prepare: trained(prepare(copy.deepcopy(similarity))), prepare)


def test_a_generator_in_the_model_gives_a_warning(prepare):
    generator = torch.Generator()
    model = prepare(Around(lambda _, x: x.exp().multinomial(1, generator=generator)))
    with pytest.warns(UserWarning, match="draws from a torch.Generator"):
        model(X)
