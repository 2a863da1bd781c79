"""When a prepared model compiles again, and when it runs op by op instead."""

import argparse
import contextlib
import copy
import functools
import logging
import pickle
import random

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

import shardviz as sv
from shardviz._torch.prepare.capture import compiler
from small_scripts import Around, X, assert_alike, op_by_op, trained
from support import compilations, llama

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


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
    monkeypatch.setattr(compiler, "MOST_ENTRIES", 3)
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
