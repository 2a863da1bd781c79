"""A prepared model's Python does what it does on the CPU, whether the model is compiled or not."""

import argparse
import collections
import contextlib
import copy
import dataclasses
import functools
import io
import itertools
import logging
import math
import os
import pickle
import random
import sys
import threading
import time
import types
import warnings

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import shardviz as sv
from shardviz._torch.prepare.capture import cache
from small_scripts import Around, X, assert_alike, op_by_op, trained
from support import compilations, llama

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


def test_arguments_keep_their_identity_and_attributes(prepare):
    sentinel, shared = Schedule(), []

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


def test_a_value_that_changes_on_every_step_stops_compiling(prepare):
    model = prepare(Around(lambda model, x: model.layer(x) * model.scale))
    expected = Around().layer(X)
    with op_by_op("uses scale, which keeps changing"):
        for model.scale in range(30):
            torch.testing.assert_close(model(X).cpu(), expected * model.scale)
    assert len(model.forward._calls) == 7
    for _ in range(64):
        model(X)
    assert len(model.forward._calls) == 8


def test_a_value_that_changes_now_and_then_stays_compiled(prepare):
    model = prepare(Around(lambda model, x: x * model.scale))
    with torch.no_grad():
        for model.scale in range(9):
            for _ in range(33):
                found = model(X)
            assert torch.equal(found, X * model.scale)


def test_the_cache_of_programs_has_a_bound(prepare, monkeypatch):
    monkeypatch.setattr(cache, "MOST_ENTRIES", 3)
    model = prepare(nn.Linear(8, 8))
    for length in (1, 2, 3, 1, 4, 5):
        model(X[:length])
    assert [entry.sizes[1][0][0][0] for entry in model.forward._calls._entries] == [5, 4, 1]


def test_what_the_model_does_not_read_compiles_nothing(prepare):
    options = argparse.Namespace(scale=2, step=0)

    class Logging(Around):
        def log(self):
            return options.step

    model = Logging(lambda m, x: m.layer(x) * options.scale)
    model.logger, model.generator = logging.getLogger("model"), random.Random()
    prepare(model)(X)
    with compilations() as compiled:
        options.step += 1
        model.epoch, model.layer.bias = 1, nn.Parameter(model.layer.bias.detach() + 0)
        compiled.clear()
        model(X)
    assert (model.log(), len(compiled)) == (1, 0)


def test_switching_modes_and_adapters_compiles_once(prepare):
    import peft

    config = peft.LoraConfig(r=8, target_modules=["q_proj"])
    model = prepare(peft.get_peft_model(llama(num_hidden_layers=1), config))
    ids = torch.arange(32).view(8, 4)
    for _ in range(3):
        with compilations() as compiled:
            model.train()(ids, labels=ids)
            with torch.no_grad(), model.disable_adapter():
                model.eval()(ids)
    assert (len(compiled), len(model.forward._calls)) == (0, 2)


def opt(layerdrop):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "ffn_dim": 16, "num_attention_heads": 2, "num_hidden_layers": 3}
    config = transformers.OPTConfig(vocab_size=16, **sizes, layerdrop=layerdrop, dropout=0)
    return transformers.OPTForCausalLM(config).train()


@pytest.mark.parametrize(("layerdrop", "remat"), [(0.0, "none"), (0.4, "full")])
def test_layer_drop_drops_the_cpus_layers(prepare, layerdrop, remat):
    def script(prepare):
        model, ids = prepare(opt(layerdrop)), torch.arange(32).view(8, 4) % 16
        torch.manual_seed(0)
        for _ in range(4):
            found = model(ids, labels=ids, output_hidden_states=True)
            found.loss.backward()
            yield from (found.loss.detach(), *(each.detach() for each in found.hidden_states))
        yield from (layer.fc1.weight.grad for layer in model.model.decoder.layers)

    with op_by_op("modeling_opt.py") if layerdrop else contextlib.nullcontext():
        assert_alike(script, functools.partial(prepare, remat=remat))


def test_a_model_that_has_run_op_by_op_can_be_copied_and_pickled(prepare):
    model = prepare(nn.Sequential(nn.Linear(8, 8), nn.Tanh()))
    with model[0].register_forward_hook(lambda _, __, y: y * y.max().item()), op_by_op():
        model(X)
    twin, plain = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    expected = plain(X)
    nn.init.zeros_(model[0].weight)
    assert type(expected) is torch.Tensor
    torch.testing.assert_close(twin(X).cpu(), expected)
    torch.testing.assert_close(twin[0](X).tanh().cpu(), expected)


def test_a_removed_module_is_not_kept_alive(prepare):
    import gc
    import weakref

    model = prepare(Around())
    model(X)
    old, model.layer = weakref.ref(model.layer), nn.Linear(8, 8)
    model(X)
    gc.collect()
    assert old() is None


def test_a_trace_takes_cpu_tensors_too(prepare):
    model = prepare(Around(lambda model, x: model.layer(x) + torch.arange(8)))
    assert sv.trace(model, X).activations["output"].shape == (8, 8)


def test_a_function_that_torch_takes_apart_gets_outside_tensors_too(prepare):
    similarity = Around(lambda m, x: functional.cosine_similarity(m.layer(x), X))
    assert_alike(lambda prepare: trained(prepare(copy.deepcopy(similarity))), prepare)


@pytest.mark.parametrize("part", ["__code__", "__defaults__"])
def test_a_function_that_is_reloaded_in_place(prepare, part):
    def script(prepare):
        def forward(model, x, scale=1):
            return model.layer(x) * scale

        model = prepare(Around(forward))
        yield model(X)
        setattr(forward, part, getattr(lambda model, x, scale=3: model.layer(x) + scale, part))
        yield model(X)

    assert_alike(script, prepare)
