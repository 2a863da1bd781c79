"""A prepared model's Python does what it does on the CPU, whether the model is compiled or not."""

import argparse
import collections
import contextlib
import dataclasses
import functools
import io
import itertools
import logging
import os
import random
import sys
import threading
import time
import types
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from small_scripts import Around, X, assert_alike, op_by_op, trained
from support import compilations

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
SCALE = 1.0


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


def setting(name, value):
    return lambda owner: setattr(owner, name, value)


def own_class():
    return type("Own", (Schedule,), {})()


def scheduler():
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], 1.0)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    optimizer.step()
    return schedule


def with_default():
    return lambda x, scales=[1]: x * scales[0]


CHANGES = {
    "property": (Schedule, lambda o, x: x * o.rate, setting("step", 3)),
    "method": (Schedule, lambda o, x: x * o(), setting("step", 3)),
    "class attribute": (own_class, lambda o, x: x * o(), lambda o: setattr(type(o), "start", 3)),
    "new method": (
        own_class,
        lambda o, x: x * o(),
        lambda o: setattr(type(o), "__call__", lambda _: 3),
    ),
    "other class": (
        own_class,
        lambda o, x: x * o.start,
        setting("__class__", type("Other", (Schedule,), {"start": 3})),
    ),
    "getattr": (Schedule, lambda o, x: x * getattr(o, "late", 1), setting("late", 3)),
    "computed name": (Schedule, lambda o, x: x * getattr(o, "STEP".lower()), setting("step", 3)),
    "new computed name": (
        Schedule,
        lambda o, x: x * getattr(o, "LATE".lower(), 1),
        setting("late", 3),
    ),
    "vars": (Schedule, lambda o, x: x * vars(o)["step"], setting("step", 3)),
    "asdict": (Slotted, lambda o, x: x * dataclasses.asdict(o)["scale"], setting("scale", 3)),
    "slot": (Slotted, lambda o, x: x * o.scale, setting("scale", 3)),
    "array": (Schedule, lambda o, x: x * torch.tensor(o.table[:8]), lambda o: o.table.fill(3)),
    "data": (lambda: torch.ones(8), lambda o, x: x * o, lambda o: o.data.fill_(3)),
    "numpy": (lambda: torch.ones(8), lambda o, x: x * o, lambda o: o.numpy().fill(3)),
    "deep": (lambda: [([[1]],)], lambda o, x: x * o[0][0][0][0], lambda o: o[0][0][0].insert(0, 3)),
    "long": (lambda: [1] * 50_000, lambda o, x: x * o[-1], lambda o: o.append(3)),
    "set": (set, lambda o, x: x * (1 + ("on" in o)), lambda o: o.add("on")),
    "user dict": (
        lambda: collections.UserDict(a=1),
        lambda o, x: x * o["a"],
        lambda o: o.update(a=3),
    ),
    "mode": (lambda: nn.Sequential(nn.Dropout(1.0)), lambda o, x: o(x), nn.Module.eval),
    "scheduler": (scheduler, lambda o, x: x * o.get_last_lr()[0], lambda o: o.step()),
    "default": (with_default, lambda o, x: o(x), lambda o: o.__defaults__[0].insert(0, 3)),
    "partial": (
        lambda: functools.partial(torch.mul, other=1),
        lambda o, x: o(x),
        lambda o: o.keywords.update(other=3),
    ),
    "module": (
        lambda: types.ModuleType("settings"),
        lambda o, x: x * getattr(o, "scale", 1),
        setting("scale", 3),
    ),
}


def reversal(options):
    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda _, grad: -options.step * grad)

    return Reversed


HIDDEN_CHANGES = {
    "backward": (Schedule, lambda o, x: reversal(o).apply(x), setting("step", 3)),
    "thread": (threading.local, lambda o, x: x * getattr(o, "scale", 1), setting("scale", 3)),
    "large": (lambda: torch.ones(2**22 + 8), lambda o, x: x * o[:8], lambda o: o.data.fill_(3)),
    "file": (lambda: io.StringIO("1"), lambda o, x: x * int(o.getvalue()), lambda o: o.write("3")),
    "environment": (
        lambda: os.environ.pop("SHARDVIZ_TEST", None),
        lambda _, x: x * int(os.environ.pop("SHARDVIZ_TEST", 1)),
        lambda _: os.environ.update(SHARDVIZ_TEST="3"),
    ),
}


@pytest.mark.parametrize("name", [*CHANGES, *HIDDEN_CHANGES])
def test_a_change_is_followed_however_the_model_reaches_it(prepare, name):
    make, use, change = (CHANGES | HIDDEN_CHANGES)[name]

    def script(prepare):
        outer = make()
        model = prepare(Around(lambda m, x: use(outer, m.layer(x))))
        before = torch.autograd.grad(model(X).sum(), model.layer.bias)[0]
        change(outer)
        after = torch.autograd.grad(model(X).sum(), model.layer.bias)[0]
        assert not torch.equal(before, after)
        return before, after

    with op_by_op() if name in HIDDEN_CHANGES else contextlib.nullcontext():
        assert_alike(script, prepare)


def seeded_generator():
    generator = torch.Generator().manual_seed(0)
    return lambda: torch.rand((), generator=generator)


DRAWS = {
    "random": lambda: random.random,
    "numpy": lambda: np.random.rand,
    "Random": lambda: random.Random(0).random,
    "default_rng": lambda: np.random.default_rng(0).random,
    "RandomState": lambda: np.random.RandomState(0).rand,
    "one number": lambda: lambda: torch.rand(()).item(),
    "randperm": lambda: lambda: torch.randperm(8).tolist()[0],
    "in place": lambda: lambda: torch.empty(8).normal_(),
    "Generator": seeded_generator,
    "count": lambda: functools.partial(next, itertools.count()),
    "generator": lambda: functools.partial(next, (n * n for n in range(9))),
}


@pytest.mark.parametrize("name", DRAWS)
def test_the_host_draws_the_cpus_numbers(prepare, name):
    def script(prepare):
        draw = DRAWS[name]()
        model = prepare(Around(lambda m, x: m.layer(x) * draw()))
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        return [model(X) for _ in range(3)]

    with op_by_op():
        assert_alike(script, prepare)


def test_hooks_that_are_cleared_by_a_new_table(prepare):
    def script(prepare):
        model = prepare(Around())
        model.layer.register_forward_hook(lambda _, __, y: y * 2)
        yield model(X)
        model.layer._forward_hooks = collections.OrderedDict()
        yield model(X)

    assert_alike(script, prepare)


CALLS = 0


def count_in_global(_):
    global CALLS
    CALLS += 1
    return CALLS


def count_in_attribute(model):
    model.layer.calls = getattr(model.layer, "calls", 0) + 1
    return model.layer.calls


def count_in_class(model):
    type(model.box).start += 1
    return model.box.start


def count_in_cell():
    calls = 0

    def count(_):
        nonlocal calls
        calls += 1
        return calls

    return count


def count_in(container, add):
    return lambda _: (add(container), float(sum(container)))[1]


COUNTERS = {
    "global": lambda: globals().update(CALLS=0) or count_in_global,
    "attribute": lambda: count_in_attribute,
    "class": lambda: count_in_class,
    "cell": count_in_cell,
    "list": lambda: count_in([], lambda items: items.append(1)),
    "deque": lambda: count_in(collections.deque(), lambda items: items.appendleft(1)),
    "set": lambda: count_in(set(), lambda items: items.add(len(items) + 1)),
    "dict": lambda: count_in({}, lambda items: items.setdefault(len(items) + 1)),
    "array": lambda: count_in(np.zeros(2), lambda items: items.__iadd__(1)),
    "tensor": lambda: count_in(torch.zeros(2), lambda items: items.add_(1)),
}


@pytest.mark.parametrize("name", COUNTERS)
@pytest.mark.parametrize("then", ["compiles", "branches"])
def test_a_counter_counts_each_call_once(prepare, name, then):
    def script(prepare):
        count = COUNTERS[name]()

        def forward(model, x):
            y = model.layer(x) * count(model)
            return -y if then == "branches" and y.any() else y

        model = Around(forward)
        model.box = own_class()
        return [prepare(model)(X), model(X), model(X), model(X)]

    with op_by_op():
        assert_alike(script, prepare)


def test_printing_and_logging_happen_once_for_each_call(prepare, capsys, caplog):
    logger = logging.getLogger("model")
    for say in (print, logger.warning, lambda text: sys.stdout.write(f"{text}\n")):
        model = prepare(Around(lambda m, x, say=say: (m.layer(x), say("called"))[0]))
        with op_by_op():
            model(X), model(X), model(X)
    assert capsys.readouterr().out == "called\n" * 6
    assert caplog.messages == ["called"] * 3


def test_the_slower_way_is_told_once_with_its_line(prepare):
    def forward(model, x):
        time.monotonic()
        return model.layer(x)

    model, line = prepare(Around(forward)), forward.__code__.co_firstlineno + 1
    with warnings.catch_warnings(record=True, action="always") as given:
        model(X), model(X[:4]), model.eval()(X)
    assert [(each.filename, str(each.message)) for each in given] == [
        (
            __file__,
            "Around runs op by op around the submodules that can be compiled, which is slower, "
            f"because it uses time ({__file__}:{line}).",
        )
    ]
    with compilations() as compiled:
        model(X)
    assert (len(compiled), len(model.layer.forward._calls)) == (0, 3)


BRANCHES = {
    "if": lambda m, x: m.layer(x) if x.sum() > 0 else -m.layer(x),
    "mask": lambda m, x: m.layer(x[x[:, 0] > 0]),
    "loop": lambda m, x: functools.reduce(lambda y, _: m.layer(y), range(int(x.max())), x),
    "numpy": lambda m, x: m.layer(torch.from_numpy(np.sort(x.numpy()))),
    "host op": lambda m, x: m.layer(m.layer(x).detach().geqrf()[0]),
    "cpu write": lambda m, x: torch.zeros(8).add_(m.layer(x)[0]),
    "checkpoint": lambda m, x: checkpoint(
        lambda x: m.layer(x).tanh() * x.max().item(), m.layer(x), use_reentrant=False
    ),
    "reentrant": lambda m, x: checkpoint(
        lambda x: m.layer(x).tanh() * x.max().item(), m.layer(x), use_reentrant=True
    ),
}


@pytest.mark.parametrize("name", BRANCHES)
def test_python_may_read_a_tensors_values(prepare, name):
    def script(prepare):
        model = prepare(Around(BRANCHES[name]))
        return [model(-X), *trained(model, X / 2 + 1)]

    with op_by_op():
        assert_alike(script, prepare)


def test_an_error_that_only_tracing_causes_is_not_caught_by_the_model(prepare):
    def forward(model, x):
        try:
            return model.layer(x) * x.max().item()
        except:  # noqa: E722
            return x

    with op_by_op():
        assert_alike(lambda prepare: [prepare(Around(forward))(X)], prepare)


def test_a_call_that_fails_leaves_the_model_compiled(prepare):
    model = prepare(Around())
    with pytest.raises((ValueError, RuntimeError, TypeError), match="3"):
        model(X[:, :3])
    torch.testing.assert_close(model(X).cpu(), Around()(X))
    assert sys.gettrace() is None or "coverage" in repr(sys.gettrace())
