"""A trace's memory and work, whole models from a few layers, and Ctrl-C."""

import copy
import itertools
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers as hf
from jax.sharding import PartitionSpec as P
from torch import nn

import shardviz as sv
from shardviz._inspect.inspection import inspect
from shardviz._xla.compat import hlo_dump
from shardviz._xla.layer_scaling import repeated_layers, sample_sizes
from support import jax_mesh, llama, llama_config, put

X = jax_mesh(x=8)
MIB = 2**20


def shape(dims, *spec, dtype="float32"):
    return jax.ShapeDtypeStruct(dims, dtype, sharding=jax.NamedSharding(X, P(*spec)))


def codes(trace):
    return [finding.code for finding in trace.findings]


def step(weights, x):
    grads = jax.grad(lambda w: jnp.tanh(jnp.tanh(x @ w["a"]) @ w["b"]).sum())(weights)
    return jax.tree.map(jnp.subtract, weights, grads)


@pytest.mark.parametrize("donated", [(), (0,)])
@pytest.mark.parametrize("devices", [1, 8])
def test_memory_is_what_xla_reports(donated, devices):
    made = shape if devices > 1 else lambda dims, *_: jax.ShapeDtypeStruct(dims, "float32")
    args = {"a": made((256, 512), "x"), "b": made((512, 256), "x")}, made((1024, 256), "x")
    layouts = jax.tree.map(lambda each: each.sharding, args[0])
    jitted = jax.jit(step, donate_argnums=donated, out_shardings=layouts)
    told, trace = jitted.lower(*args).compile().memory_analysis(), sv.trace(jitted, *args)
    assert bool(told.alias_size_in_bytes) == bool(donated)
    assert trace.memory == {
        "arguments": told.argument_size_in_bytes,
        "results": told.output_size_in_bytes - told.alias_size_in_bytes,
        "temporaries": told.temp_size_in_bytes,
    }
    assert sum(b.nbytes for b in trace.buffers) <= trace.peak_nbytes == sum(trace.memory.values())
    assert {b.module for b in trace.buffers if b.kind == "argument"} == {
        "weights.a",
        "weights.b",
        "x",
    }


def test_buffers_name_their_module_and_line(mesh):
    class Wide(nn.Module):
        def forward(self, x):
            return (x[..., None] * x[..., None, :]).sort(-1)[0].sum(-1)

    model = nn.Sequential(nn.Linear(64, 1024), Wide(), nn.Linear(1024, 64))
    trace = sv.trace(model, put((64, 64), "data", mesh=mesh.jax_mesh), mesh=mesh)
    largest, line = trace.buffers[0], Wide.forward.__code__.co_firstlineno + 1
    assert (largest.kind, largest.module, largest.dtype) == ("temporary", "1", "float32")
    assert largest.nbytes == 4 * np.prod(largest.shape) >= 32 * MIB
    if jax.__version_info__ >= (0, 8):
        assert largest.source == f"test_trace_memory.py:{line}"
    (finding,) = (f for f in trace.findings if f.code == "large-temporary")
    assert (finding.names, finding.nbytes) == (("1",), largest.nbytes)


def test_what_a_jitted_function_says_of_its_arguments():
    x = jax.ShapeDtypeStruct((1024, 1024), "float32")
    split = jax.NamedSharding(X, P("x"))
    kept, donated = (
        sv.trace(jax.jit(jnp.sin, in_shardings=split, donate_argnums=each), x) for each in ((), 0)
    )
    assert (kept.peak_nbytes, donated.peak_nbytes) == (MIB, MIB // 2)
    assert "peak memory 1.0 MiB → 512.0 KiB" in str(sv.diff(kept, donated))
    assert sv.diff(kept, donated)


def test_a_long_loop_of_small_exchanges_is_not_heavy():
    def decode(w, x):
        hold = jax.lax.with_sharding_constraint
        return jax.lax.fori_loop(0, 4096, lambda _, x: hold(x @ w @ w.T, P()), x)

    trace = sv.trace(decode, shape((256, 1024), None, "x"), shape((64, 256)))
    assert trace.nbytes > 200 * MIB
    assert codes(trace) == []


def test_a_closed_over_array_is_counted():
    table = np.random.default_rng(0).random((1024, 1024), "float32")
    trace = sv.trace(lambda x: x @ table, shape((8, 1024), "x"))
    assert trace.memory["arguments"] == table.nbytes + 4 * 1024


def test_the_cpus_figure_is_labelled_and_gives_no_verdict():
    trace = sv.trace(jnp.sin, shape((2**20, 2**18), "x"), chip="v5e")
    assert trace.peak_nbytes == 2 * 2**37
    assert trace.findings == []
    assert "by a CPU's compiler, which doesn't tell whether it fits" in str(trace)
    assert "no problems found in its layouts and traffic" in str(trace)
    assert "to spare" not in str(trace)


def test_fsdp_may_gather_a_matrix_however_many_shards_it_has():
    def product(w, x):
        whole = jax.lax.with_sharding_constraint(w, jax.NamedSharding(X, P()))
        return x @ whole.astype("float32")

    trace = sv.trace(product, shape((4096, 4096), "x", dtype="bfloat16"), shape((8, 4096), "x"))
    assert trace.memory["temporaries"] > 8 * trace.memory["arguments"]
    assert "large-temporary" not in codes(trace)


@pytest.mark.parametrize(("layers", "is_heavy"), [(4, False), (64, True)])
def test_gathering_a_whole_stack_for_each_layer_is_heavy_traffic(layers, is_heavy):
    def run(stack, x):
        return jax.lax.fori_loop(0, layers, lambda i, x: jnp.tanh(x @ stack[i]), x)

    trace = sv.trace(run, shape((max(8, layers), 512, 512), "x"), shape((8, 512), "x"))
    assert ("heavy-traffic" in codes(trace)) == is_heavy


def test_flops_count_loops_convolutions_and_one_devices_share():
    def layers(weights, x):
        return jax.lax.scan(lambda x, w: (x @ w, None), x, weights)[0]

    product = 2 * 64 * 128 * 128
    trace = sv.trace(layers, shape((5, 128, 128)), shape((64, 128), "x"))
    assert trace.flops == pytest.approx(5 * product / 8, rel=0.001)
    assert sv.trace(jnp.matmul, jnp.ones((64, 128)), jnp.ones((128, 128))).flops == product
    assert sv.trace(jnp.exp, shape((64, 128), "x")).flops == 8 * 128

    from torch.utils.flop_counter import FlopCounterMode

    model = nn.Sequential(
        nn.Conv2d(8, 32, 3, 2, bias=False), nn.Conv2d(32, 32, 3, groups=4, bias=False)
    )
    with FlopCounterMode(display=False) as counter:
        model(images := torch.ones(2, 8, 33, 33))
    assert sv.trace(model, images, mesh={"x": 1}).flops == counter.get_total_flops()


TOKENS = jax.ShapeDtypeStruct((4, 32), "int32")


@pytest.mark.filterwarnings("ignore")
def test_a_few_layers_stand_for_all(mesh):
    config = llama_config(num_hidden_layers=9)
    scaled = sv.trace(config, TOKENS, labels=TOKENS, grad=True, mesh=mesh)
    mesh._all_layers = True
    whole = sv.trace(config, TOKENS, labels=TOKENS, grad=True, mesh=mesh)
    assert "Only 4 of the 9 layers in model.layers were compiled" in str(scaled)
    assert "were compiled" not in str(whole)
    assert (scaled.flops, scaled.nbytes) == (whole.flops, whole.nbytes)
    assert scaled.memory["arguments"] == whole.memory["arguments"]
    assert scaled.peak_nbytes == pytest.approx(whole.peak_nbytes, rel=0.1)
    assert list(scaled.activations) == list(whole.activations)
    assert {row["name"] for row in sv.diff(scaled, whole).records()} <= {"peak memory"}
    assert codes(scaled) == codes(whole)
    arguments = [{b.module for b in t.buffers if b.kind == "argument"} for t in (scaled, whole)]
    assert arguments[0] == arguments[1]


def stacks_of(config):
    with torch.device("meta"):
        model = hf.AutoModel.from_config(config)
    stacks = repeated_layers(model, inspect(model).snapshot)
    return {stack.name: (stack.lead, stack.period, *sample_sizes(stack)) for stack in stacks}


def test_every_kind_of_layer_is_compiled():
    assert stacks_of(hf.LlamaConfig(num_hidden_layers=8)) == {}
    assert stacks_of(hf.Gemma3TextConfig(num_hidden_layers=62)) == {"layers": (0, 6, 8, 14)}
    assert stacks_of(hf.DeepseekV3Config(num_hidden_layers=20)) == {"layers": (3, 1, 5, 7)}
    assert stacks_of(hf.T5Config(num_layers=12)) == dict.fromkeys(
        ["encoder.block", "decoder.block"], (1, 1, 3, 5)
    )
    shared = nn.Sequential(*[nn.Linear(2, 2)] * 20)
    assert repeated_layers(shared, inspect(shared).snapshot) == []


@pytest.mark.parametrize("oddity", [None, "counts", "stops early", "grows"])
def test_a_model_of_ones_own_is_scaled_if_it_can_be(oddity):
    class Two(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = (nn.ModuleList(nn.Linear(64, 64) for _ in range(n)) for n in (10, 13))

        def forward(self, x):
            own = [self.b[i] for i in range(13)] if oddity == "counts" else self.b
            for layer in self.a[: 6 if oddity == "stops early" else None]:
                x = layer(x)
            for number, layer in enumerate(own):
                x = layer(x.repeat(1, 2, 1) if oddity == "grows" and number == 8 else x)
            return x

    model, mesh = Two(), sv.Mesh({"x": 8}, sv.ParallelSharder(fsdp="x"))
    whole = sv.trace(model, shape((512, 64), "x"), mesh=mesh)
    mesh._chip = "v5e"  # as Mesh.for_chip has it
    trace = sv.trace(model, shape((512, 64), "x"), mesh=mesh)
    assert ("were compiled" in str(trace)) == (oddity is None)
    assert (trace.flops, trace.nbytes) == (whole.flops, whole.nbytes)
    assert (len(model.a), len(model.b)) == (10, 13)


def test_what_a_name_needs(mesh, tmp_path):
    with pytest.raises(TypeError, match="needs a batch and a mesh"):
        sv.trace("llama-3.1-8b", TOKENS)
    with pytest.raises(FileNotFoundError, match=r"Built in: llama-3\.1-8b"):
        sv.trace("no such model", TOKENS, mesh=mesh)
    with pytest.raises(sv.ShardingError, match="a multiple of 2 examples"):
        sv.trace(llama_config(), jax.ShapeDtypeStruct((3, 8), "int32"), mesh=mesh)
    llama().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="no forward pass"):
        sv.trace(tmp_path / "model.safetensors", TOKENS, mesh=mesh)


def contents(model):
    tensors = {name: id(t) for name, t in (*model.named_parameters(), *model.named_buffers())}
    hooks = [(len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()]
    return tensors, hooks


def test_ctrl_c_anywhere_leaves_the_model_as_it_was(mesh):
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(9)), nn.BatchNorm1d(8)).eval()
    expected, x = copy.deepcopy(model)(torch.ones(8, 8)).detach(), torch.ones(8, 8)
    before = contents(mesh.shard_model(model))
    mesh._chip = "v5e"  # so that layers are taken out, too
    watched = ("state.py", "hooks.py", "slots.py", "torch_modules.py")

    def interrupted(at):
        lines = itertools.count(1)

        def tracer(frame, event, _):
            if event == "line" and next(lines) == at:
                raise KeyboardInterrupt
            is_ours = "shardviz" in frame.f_code.co_filename
            return tracer if is_ours and frame.f_code.co_filename.endswith(watched) else None

        sys.settrace(tracer)
        try:
            sv.trace(model, x, mesh=mesh)
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
        return next(lines)

    for at in np.random.default_rng(0).integers(1, interrupted(0), 40):
        interrupted(at)
        assert contents(model) == before, at
    np.testing.assert_allclose(sv.interop.JittableModule(model)(x).jax(), expected, atol=1e-6)


def test_ctrl_c_while_torch_is_being_hooked_leaves_it_as_it_was():
    from torch.autograd.function import _SingleLevelFunction
    from torchax.tensor import Tensor

    def attributes():
        return [dict(vars(owner)) for owner in (Tensor, _SingleLevelFunction)]

    def tracer(frame, event, _):
        if event == "line" and next(lines) == at:
            raise KeyboardInterrupt
        return tracer if frame.f_code.co_name == "applied" else None

    with sv.keep_sharding():
        pass
    before = attributes()
    for at in range(1, 100):  # noqa: B007  # the tracer reads it
        lines = itertools.count(1)
        sys.settrace(tracer)
        try:
            with pytest.raises(KeyboardInterrupt), sv.keep_sharding():
                pass
        finally:
            sys.settrace(None)
        assert attributes() == before


def test_ctrl_c_does_not_wait_for_the_compiler():
    release = threading.Event()

    class Slow:
        def compile(self, **_):
            release.wait(60)

    def interrupt(stage):
        raise KeyboardInterrupt(stage)

    before = dict(jax.config.values)
    with pytest.raises(KeyboardInterrupt, match="Partitioning"):
        hlo_dump.compile_with_dump(Slow(), "tpu", interrupt)
    assert not release.is_set()
    release.set()
    assert dict(jax.config.values) == before
