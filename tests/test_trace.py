import copy
import inspect
import itertools
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers as hf
from flax import nnx
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import shardviz as sv
from shardviz import interop
from shardviz._core.placement import DeviceMesh
from shardviz._xla.hlo.collectives import find_collectives
from shardviz._xla.hlo.origin import marked_modules
from shardviz._xla.hlo.parser import HloModule, device_groups
from support import Drawn, jax_mesh, llama, meshes, pairs, put, run_python

XY = jax_mesh(X=4, Y=2)


def on(*spec, mesh=XY):
    return lambda x: jax.lax.with_sharding_constraint(x, NamedSharding(mesh, P(*spec)))


def moves(trace):
    return [(collective.kind, collective.axes) for collective in trace.collectives]


def codes(trace):
    return {finding.code for finding in trace.findings}


def apply_fix(trace, code, **namespace):
    namespace |= {"sv": sv, "jax": jax, "P": P}
    exec(next(finding.fix for finding in trace.findings if finding.code == code), namespace)
    return namespace


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        (("X", None), (None, "Y"), []),
        ((None, "X"), (None, None), [("all-gather", ("X",))]),
        ((None, "X"), ("X", None), [("all-reduce", ("X",))]),
        (("X", None), (None, "X"), [("all-gather", ("X",))]),
    ],
)
def test_the_scaling_books_matmul_cases(a, b, expected):
    operands = (put((64, 64), *spec, mesh=XY, dtype=jnp.bfloat16) for spec in (a, b))
    trace = sv.trace(jnp.matmul, *operands)
    assert moves(trace) == expected
    assert {(c.dtype, c.nbytes) for c in trace.collectives} <= {("bfloat16", 64 * 64 * 2)}


def test_the_scaling_books_times():
    printed = run_python("""
        import jax, shardviz as sv
        from jax.sharding import NamedSharding, PartitionSpec as P
        sv.ensure_devices(64)
        mesh = sv.Mesh({"X": 4, "Y": 4, "Z": 4}).jax_mesh
        split = NamedSharding(mesh, P("X", "Y"))
        x = jax.ShapeDtypeStruct((1024, 4096), "bfloat16", sharding=split)
        for spec in (P(None, "Y"), P()):
            gather = lambda x: jax.lax.with_sharding_constraint(x, NamedSharding(mesh, spec))
            trace = sv.trace(gather, x, chip="v4")
            print(int(1e6 * sum(c.seconds for c in trace.collectives)), "estimated" in str(trace))
    """)
    assert printed.splitlines()[1:] == ["23 True", "46 True"]


def test_a_tensor_gathered_only_to_be_split_again():
    x = put((16, 16, 16), "Y", None, "X", mesh=XY)

    def move(x):
        return jax.lax.with_sharding_constraint(x, NamedSharding(XY, P(None, ("X", "Y"))))

    trace = sv.trace(move, x)
    whole = max(trace.collectives, key=lambda collective: collective.nbytes)
    assert (whole.kind, whole.shape, whole.nbytes) == ("all-gather", (16, 16, 16), 16384)
    assert whole.source == f"test_trace.py:{inspect.getsourcelines(move)[1] + 1}"
    assert whole.source in Drawn(trace.to_html()).text
    fixed = sv.trace(lambda x: apply_fix(trace, "regathered", x=x, mesh=sv.Mesh(XY))["x"], x)
    assert fixed.collectives == []


def test_loops_are_counted_and_permutes_named():
    def f(x):
        def step(x, _):
            return jax.lax.fori_loop(2, 5, lambda _, x: x * x.sum(), x), None

        x, _ = jax.lax.scan(step, x, length=7)
        return jax.lax.while_loop(lambda x: x[0, 0] > 0, lambda x: jnp.roll(x, 1, 1), x)

    collectives = sv.trace(f, put((8, 8), None, "X", mesh=XY)).collectives
    counts = {(c.kind, c.axes, c.count) for c in collectives}
    assert {("all-reduce", ("X",), 21), ("collective-permute", ("X",), None)} <= counts


@settings(max_examples=25)
@given(meshes(), st.data())
def test_axes_are_the_users_own_on_any_mesh(mesh, data):
    axes = data.draw(st.sets(st.sampled_from(mesh.axis_names), min_size=1))
    axes = tuple(axis for axis in mesh.axis_names if axis in axes and mesh.shape[axis] > 1)
    assume(axes)
    x = put((120,), data.draw(st.permutations(axes).map(tuple)), mesh=mesh)
    trace = sv.trace(jnp.sum, x)
    assert {c.kind for c in trace.collectives} == {"all-reduce"}
    assert sorted(axis for c in trace.collectives for axis in c.axes) == sorted(axes)


@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.data())
def test_every_spelling_of_device_groups(sizes, data):
    dims = list(range(len(sizes)))
    inner = data.draw(st.lists(st.sampled_from(dims), min_size=1, unique=True))
    outer = [dim for dim in dims if dim not in inner]

    def number(coordinates):
        return int(np.ravel_multi_index([coordinates[dim] for dim in dims], sizes))

    groups = [
        [
            number(dict(zip(outer + inner, fixed + moving, strict=True)))
            for moving in itertools.product(*(range(sizes[dim]) for dim in inner))
        ]
        for fixed in itertools.product(*(range(sizes[dim]) for dim in outer))
    ]
    axes = ",".join(f"'a{dim}'={size}" for dim, size in enumerate(sizes))
    for spelling in (
        str(groups).replace("[", "{").replace("]", "}").replace(" ", ""),
        f"[{len(groups)},{len(groups[0])}]<={sizes}T({str(outer + inner)[1:-1]})".replace(" ", ""),
        f"mesh[{axes}] {{{','.join(repr(f'a{dim}') for dim in inner)}}}",
    ):
        assert device_groups(f"replica_groups={spelling}, to_apply=%add", 0) == groups


def test_sub_axes_and_reordered_devices():
    assert device_groups("replica_groups=mesh['x'=4] {'x':(1)2}", 4) == [[0, 2], [1, 3]]
    reordered = "replica_groups=mesh['a'=2,'b'=3], device_ids=([3,2]T(1,0)) {'b'}, dimensions={0}"
    assert device_groups(reordered, 6) == [[0, 2, 4], [1, 3, 5]]


def test_what_cannot_be_parsed_is_listed():
    text = (
        "ENTRY %main (p: f32[2]) -> f32[2] {\n  ROOT %a = f32[2]{0} all-new(), replica_groups=?\n}"
    )
    (found,) = find_collectives(HloModule(text), DeviceMesh.of_sizes({"x": 2}), marked_modules([]))
    collective = found.collective
    assert (collective.kind, collective.nbytes, collective.module) == ("all-new", 8, None)
    assert collective.note == "its device groups can't be read"


def test_repeated_calls_and_the_persistent_cache(tmp_path):
    (tmp_path / "scratch").mkdir()
    code = """
        import jax, numpy as np, shardviz as sv
        jax.config.update("jax_compilation_cache_dir", "cache")
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        sv.ensure_devices(8)
        x = sv.Mesh.fsdp_mesh().shard_model(np.ones(8, "float32"))
        f = jax.jit(lambda x: x.sum())
        f(x)
        import glob
        files = glob.glob("*/*")
        print([len(sv.trace(f, x).collectives) for _ in range(2)], files == glob.glob("*/*") != [])
    """
    assert run_python(code, tmp_path, TMPDIR=str(tmp_path / "scratch")).endswith("[1, 1] True\n")


def gpt2():
    return hf.GPT2LMHeadModel(
        hf.GPT2Config(
            n_embd=64, n_head=4, n_layer=2, vocab_size=256, bos_token_id=0, eos_token_id=0
        )
    ).eval()


def tokens(mesh, *spec, length=32):
    return interop.torch_view(put((8, length), *spec, mesh=mesh.jax_mesh, dtype=np.int32))


def megatron():
    return sv.Mesh({"data": 2, "model": 4}, sv.ParallelSharder(tensor="model"))


@pytest.mark.parametrize(
    ("build", "make_mesh"), pairs([llama, gpt2], [megatron, sv.Mesh.fsdp_mesh])
)
def test_every_collective_of_a_model_has_its_module(build, make_mesh):
    mesh = make_mesh()
    with torch.device("meta"):
        model = build()
    trace = sv.trace(model, tokens(mesh, mesh.jax_mesh.axis_names[0]), grad=True, mesh=mesh)
    names = dict(model.named_modules())
    of_layers = [collective for collective in trace.collectives if collective.shape]  # not the loss
    assert [c for c in of_layers if c.module not in names or not c.axes or c.note] == []
    assert {collective.phase for collective in of_layers} == {"forward", "backward"}
    assert trace.activations["lm_head"].shape == (8, 32, 256)
    assert all(tensor.placement.mesh.named for tensor in trace.activations.values())
    assert all(p.device.type == "meta" for p in model.parameters())
    assert not any(m._forward_pre_hooks or m._forward_hooks for m in model.modules())


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_megatron_needs_two_all_reduces_a_layer(attention):
    mesh = megatron()
    model = mesh.shard_model(llama(attn_implementation=attention))
    trace = sv.trace(interop.compile_nn_module(model), tokens(mesh, "data"), use_cache=False)
    inside = [(c.module, c.kind, c.axes) for c in trace.collectives if ".layers." in c.module]
    assert inside == [
        (f"model.layers.{i}.{part}", "all-reduce", ("model",))
        for i in range(2)
        for part in ("self_attn.o_proj", "mlp.down_proj")
    ]
    assert trace.activations["model.layers.0.mlp.up_proj"].shard_shape == (4, 32, 32)
    sv.check(trace)
    assert all(
        s in str(trace) for s in ("Compiled for CPU", "TPU's compiler", "2 identical layers")
    )
    assert trace.figure().axes[0].texts


def test_keeping_the_batch_split_removes_all_to_alls_and_keeps_values():
    mesh = sv.Mesh({"fsdp": 8}, sv.ParallelSharder(fsdp="fsdp"))
    reference = llama(hidden_size=256, intermediate_size=512, num_key_value_heads=8)
    model, batch = mesh.shard_model(copy.deepcopy(reference)), tokens(mesh, "fsdp", length=8)
    before = sv.trace(model, batch, grad=True)
    assert "all-to-all" in {collective.kind for collective in before.collectives}
    apply_fix(before, "batch-unsplit", mesh=mesh, model=model)
    grad = apply_fix(before, "replicated-gradients")["grad"]
    after = sv.trace(model, batch, grad=grad)
    assert Counter(c.kind for c in after.collectives).keys() == {"all-gather", "all-reduce"}
    assert codes(after) == set()
    assert "all-to-all" in str(sv.diff(before, after))
    assert (bool(sv.diff(before, after)), bool(sv.diff(after, after))) == (True, False)
    expected = reference(torch.arange(64).reshape(8, 8)).logits.detach()
    np.testing.assert_allclose(
        interop.JittableModule(model)(batch).logits.jax(), expected, atol=1e-5
    )


def test_gathers_inside_attention():
    mesh = megatron()
    rules = sv.RuleSharder({"*.[qkv]_proj.weight": P("model"), "*.o_proj.weight": P(None, "model")})
    model = mesh.shard_model(
        llama(hidden_size=72, num_attention_heads=9, num_key_value_heads=3), rules
    )
    apply_fix(sv.trace(model, tokens(mesh, "data")), "attention-gather", mesh=mesh, model=model)
    assert "attention-gather" not in codes(sv.trace(model, tokens(mesh, "data")))


def test_torch_function_with_grad():
    w, x = interop.torch_view((put((64, 64), "X", mesh=XY), put((8, 64), None, "X", mesh=XY)))
    trace = sv.trace(lambda w, x, scale: torch.tanh(x @ w) * scale, w, x, grad=True, scale=2)
    assert moves(trace) == [("all-reduce", ("X",))]


def test_one_device_moves_nothing():
    assert "Nothing moves" in str(sv.trace(jnp.sum, jnp.ones(8)))


def test_an_error_in_the_model_leaves_no_hook():
    model = sv.Mesh.fsdp_mesh().shard_model(torch.nn.Linear(8, 8))
    before = sv.layout(model)
    with pytest.raises((TypeError, ValueError)):
        sv.trace(model, torch.ones(3, 5))
    assert (model._forward_hooks, model._forward_pre_hooks, sv.layout(model)) == ({}, {}, before)


def test_bad_input():
    with pytest.raises(ValueError, match=r"on no device.*mesh="):
        sv.trace(torch.nn.Linear(8, 8), torch.ones(8))
    with pytest.raises(ValueError, match="chip's name"):
        sv.trace(jnp.sum, jnp.ones(8), chip="16GiB")
    with pytest.raises(ValueError, match="Auto axes"):
        megatron().keep_batch_split(torch.nn.Linear(8, 8), "batch")


def test_upstream_still_needs_the_dump():
    operands = put((64, 64), None, "X", mesh=XY), put((64, 64), "X", mesh=XY)
    compiled = jax.jit(jnp.matmul).lower(*(x.astype("bfloat16") for x in operands)).compile()
    (line,) = (line for line in compiled.as_text().splitlines() if " all-reduce(" in line)
    assert "= f32[" in line, "the final HLO keeps its dtypes: reconsider _xla/compat/hlo_dump.py"


def test_layouts_over_part_of_an_axis():
    mesh = megatron()
    model = mesh.shard_model(llama(num_attention_heads=4, num_key_value_heads=2))
    trace = sv.trace(model, tokens(mesh, "data"), grad=True)
    assert trace.activations["model.layers.0.self_attn.q_proj"].shard_shape == (4, 32, 16)


def test_upstream_still_cannot_inspect_part_of_an_axis():
    def f(x):
        jax.debug.inspect_array_sharding(2 * x.reshape(8, 2, 32), callback=lambda _: None)
        return x

    with pytest.raises(
        jax.errors.JaxRuntimeError
    ):  # or else remove _xla/compat/chosen_shardings.py
        jax.jit(f)(put((8, 64), "data", "model"))


@pytest.mark.parametrize("form", ["method", "argument", "nnx", "nnx by sharder"])
def test_weights_count_wherever_the_model_stands(form):
    mesh, options = megatron(), {}
    model = torch.nn.Sequential(torch.nn.Linear(16, 64), torch.nn.Linear(64, 16))
    if "nnx" in form:
        rngs = nnx.Rngs(0)
        layers = nnx.Linear(16, 64, rngs=rngs), nnx.Linear(64, 16, rngs=rngs)
        model = nnx.Sequential(*layers, nnx.Dropout(0.5, rngs=rngs))
    if "sharder" in form:
        options = {"mesh": mesh}
    else:
        mesh.shard_model(model)
    call = {"method": lambda: (model.forward,), "argument": lambda: (lambda m, x: m(x), model)}
    arguments = (*call.get(form, lambda: (model,))(), put((8, 16), "data"))
    assert moves(sv.trace(*arguments, **options)) == [("all-reduce", ("model",))]
    backward = sv.trace(*arguments, grad=True, **options).collectives
    assert ("all-reduce", ("data",), "backward") in {(c.kind, c.axes, c.phase) for c in backward}


def test_closed_over_weights_give_a_warning():
    w = put((16, 16), "model")
    with pytest.warns(UserWarning, match="closes over 1 sharded array") as warned:
        sv.trace(lambda x: x @ w, put((8, 16), "data"))
    assert warned[0].filename == __file__


def test_modules_with_nothing_to_train():
    assert sv.trace(torch.nn.Softmax(1), put((8, 16), "data")).collectives == []
    with pytest.raises(ValueError, match="nothing to differentiate by"):
        sv.trace(torch.nn.Softmax(1), put((8, 16), "data"), grad=True)


@pytest.mark.filterwarnings("ignore:Explicitly requested dtype")  # from torchax's arange
def test_a_table_of_positions_is_not_a_lost_batch():
    mesh = megatron()
    config = hf.T5Config(d_model=32, d_kv=4, d_ff=64, num_layers=1, vocab_size=64)
    model = mesh.shard_model(hf.T5EncoderModel(config).eval())
    sv.check(sv.trace(model, tokens(mesh, "data", length=8)))


def test_a_large_model_shows_progress(capsys):
    model = torch.nn.Sequential(*(torch.nn.Identity() for _ in range(100)))
    sv.trace(model, put((8, 16), "data"))
    assert "Compiling: 100%" in capsys.readouterr().err


def test_a_step_that_takes_its_own_gradients_has_a_backward_pass():
    def step(w, x):
        return jax.value_and_grad(lambda w: jnp.tanh(x @ w).sum())(w)

    w, x = put((8, 8)), put((8, 8))
    assert "forward and backward" in str(sv.trace(step, w, x)).splitlines()[0]
    assert "backward" not in str(sv.trace(lambda w, x: x @ w, w, x)).splitlines()[0]


def test_traffic_leads_the_view_of_a_cpus_program():
    text = str(sv.trace(lambda x: x.sum(), put((8, 8), "data")))
    assert text.index("all-reduce") < text.index("Peak memory")
