"""A tick is shown only where nothing is wrong, and a warning only where something is."""

import contextlib
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from torch.testing._internal.two_tensor import TwoTensor
from transformers import BertConfig, BertModel

import shardviz as sv
from support import Drawn, jax_mesh, llama, pairs, put, run_python

TICK = "✓"


def codes(result):
    return [finding.code for finding in result.findings if finding.severity != "note"]


def shown(capsys, obj, **options):
    capsys.readouterr()
    sv.show(obj, **options)
    return capsys.readouterr().out


def test_match_never_changes_a_plans_verdict(capsys):
    plan = sv.plan("llama-3.1-70b", {"fsdp": 8}, optimizer="adam", chip="v5e")
    text = shown(capsys, plan, match="k_proj")
    assert "115" in plan.findings[0].headline
    assert plan.findings[0].headline in text
    assert TICK not in text
    assert "to spare" not in text
    assert "k_proj" in text
    assert "down_proj" not in text


def test_match_never_changes_the_verdict_of_any_result(capsys):
    good = {"fine": put((512, 512), "data", "model"), "stray": put((512, 512), "data", "model")}
    bad = good | {"stray": jnp.ones((512, 512))}
    x = put((8,), "data")
    table = sv.autodiff({"fine": jnp.sin, "linear": lambda a: 2 * a}, x)
    for result in (sv.layout(bad), sv.diff(good, bad), table):
        text = shown(capsys, result, match="fine")
        assert codes(result)
        assert all(finding.headline in text for finding in result.findings)
        assert TICK not in text
    assert "no change" not in shown(capsys, sv.diff(good, bad), match="fine")


def test_integer_weights_cant_be_trained():
    with pytest.raises(ValueError, match=r"no weight to train.*int8"):
        sv.plan("llama-3.1-8b", {"fsdp": 8}, dtype="int8", optimizer="adam")


def test_weights_that_are_split_over_one_axis_of_two():
    both = sv.ParallelSharder(fsdp="fsdp", tensor="tensor")
    rules = {"*.down_proj.weight": P(None, "tensor"), "*.mlp.*": P("tensor")}
    sizes = {"fsdp": 64, "tensor": 4}
    (finding,) = sv.plan("llama-3.1-8b", sizes, sv.RuleSharder(rules, default=both)).findings
    assert (finding.code, finding.severity) == ("partly-replicated", "warning")
    assert "fsdp=64" in finding.headline
    assert len(finding.names) == 3 * 32
    assert all(".mlp." in name for name in finding.names)


@pytest.mark.parametrize("zero", [1, 2, 3])
@pytest.mark.parametrize(
    "sizes", [{"data": 64, "model": 4}, {"data": 8, "model": 32}, {"data": 5, "model": 3}]
)
def test_our_own_layouts_get_no_warning_about_copies(sizes, zero):
    sharder = sv.ParallelSharder(fsdp="data", tensor="model", zero=zero)
    assert codes(sv.plan("llama-3.1-8b", sizes, sharder, optimizer="adam")) == []


def losing_step(params):
    return {"w": put((512, 512))}


def test_watch_follows_a_rebound_name():
    params = {"w": put((512, 512), "data", "model")}
    with sv.watch(params) as watched:
        params = losing_step(params)
    assert [change.after.copies for change in watched.diff.changes] == [8]
    assert "lost-sharding" in codes(watched.diff)


def test_watch_follows_items_attributes_and_the_parts_of_a_literal():
    state, params = {"params": {"w": put((512, 512), "data")}}, {"w": put((512, 512), "data")}
    with sv.watch(state["params"]) as item, sv.watch({"p": params}) as literal:
        state["params"], params = losing_step(None), losing_step(None)
    assert [change.name for change in item.diff.changes + literal.diff.changes] == ["w", "p.w"]


def test_watch_says_when_it_cant_follow(capsys):
    with sv.watch(put((8,), "data")):
        pass
    assert "No variable was found" in capsys.readouterr().out


def test_a_collective_that_moves_between_layers_is_a_change(capsys):
    def traced(layer):
        rules = {f"model.layers.{layer}.mlp.down_proj.weight": P(None, "model")}
        tokens = jnp.zeros((2, 8), jnp.int32)
        model = llama(num_hidden_layers=4, use_cache=False)
        return sv.trace(model, tokens, mesh={"model": 8}, sharder=sv.RuleSharder(rules))

    first, last = traced(0), traced(3)
    moved = sv.diff(first, last)
    assert first.nbytes == last.nbytes > 0
    assert moved
    assert not sv.diff(first, traced(0))
    assert {row["name"] for row in moved.records() if row["change"] == "collectives"} == {
        f"model.layers.{layer}.mlp.down_proj" for layer in (0, 3)
    }
    text = shown(capsys, moved, match="layers.3")
    assert "layers.3.mlp.down_proj" in text
    assert "layers.0" not in text
    assert "no change" not in text


class TwoLayers(nnx.Module):
    def __init__(self):
        self.up = nnx.Linear(64, 128, use_bias=False, rngs=nnx.Rngs(0))
        self.down = nnx.Linear(128, 64, use_bias=False, rngs=nnx.Rngs(1))

    def __call__(self, x):
        return self.down(nnx.relu(self.up(x)))


def test_the_updates_of_an_nnx_step_are_outputs():
    @nnx.jit
    def step(model, x):
        loss, grads = nnx.value_and_grad(lambda m: (m(x) ** 2).mean())(model)
        nnx.update(model, jax.tree.map(lambda w, g: w - g, nnx.state(model, nnx.Param), grads))
        return loss

    mesh = sv.Mesh({"data": 8}, lambda *_: P())
    model = mesh.shard_model(TwoLayers())
    before = np.asarray(model.up.kernel[...])
    traced = sv.trace(step, model, put((16, 64), "data", mesh=mesh.jax_mesh))
    assert {c.kind for c in traced.collectives} == {"all-reduce"}
    assert traced.nbytes == 4 + 2 * 64 * 128 * 4
    assert {"up", "down"} <= {c.module for c in traced.collectives}
    np.testing.assert_array_equal(model.up.kernel[...], before)


UNPARTITIONED = {
    "fft": lambda x: jnp.fft.fft(x).real,
    "cumsum": lambda x: jnp.cumsum(x, 0),
    "top_k": lambda x: jax.lax.top_k(x, 64)[0],
}


@pytest.mark.parametrize(
    ("spec", "name"), pairs([(("data", "model"),), ("data", "model"), ("model",)], UNPARTITIONED)
)
def test_work_on_a_gathered_array_is_flagged_and_its_fix_helps(name, spec):
    x = put((8, 64, 64), *spec) % 7

    x_sharding = x.sharding

    def traced(op):
        def step(x):
            return jax.lax.with_sharding_constraint(op(x) * 2, x_sharding)

        return sv.trace(step, x)

    before = traced(UNPARTITIONED[name])
    if name == "fft" and jax.__version_info__ >= (0, 12):  # which has learnt to partition it
        assert (before.collectives, before.findings) == ([], [])
        return
    (finding,) = before.findings
    assert finding.code == "unpartitioned"
    assert f"test_verdicts.py:{UNPARTITIONED[name].__code__.co_firstlineno}" in finding.message
    names = {"sv": sv, "op": UNPARTITIONED[name]}
    exec(finding.fix, names)
    after = traced(names["op"])
    assert after.findings == []
    assert "all-gather" not in {c.kind for c in after.collectives}
    assert after.nbytes <= (before.nbytes if name == "cumsum" else 0)
    np.testing.assert_allclose(jax.jit(names["op"])(x), UNPARTITIONED[name](x), atol=1e-4)


def test_a_gathered_weight_is_no_wasted_work():
    mesh = jax_mesh(data=8)
    x, w = put((512, 64), "data", mesh=mesh), put((64, 64), "data", mesh=mesh)
    traced = sv.trace(lambda x, w: jnp.sin(x @ jnp.tanh(w)), x, w)
    assert "all-gather" in {c.kind for c in traced.collectives}
    assert traced.findings == []


@pytest.mark.parametrize("limit", [0, 200, 1500])
def test_a_dump_that_is_cut_short_is_an_error(limit):
    printed = run_python(f"""
        import resource, signal, sys, jax, numpy as np, shardviz as sv
        sv.ensure_devices(8)
        x = sv.Mesh.fsdp_mesh().shard_model(np.ones((64, 64), "float32"))
        def step(x):
            for _ in range(8):
                x = x / x.sum()
            return x
        assert sv.trace(step, x).collectives
        sys.dont_write_bytecode = True  # which would be cut short too
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, resource.RLIM_INFINITY))
        try:
            print(sv.trace(lambda x: step(x) + 1, x))
        except ValueError as error:
            print("refused:", error)
    """)
    assert "refused:" in printed
    assert "disk is full" in printed


@pytest.mark.parametrize("shape", [(64, 64), (64, 32)])
def test_autodiff_doesnt_match_dimensions_by_size(shape):
    x = put(shape, "data", mesh=jax_mesh(data=8)) / 1000
    lost = {row["transform"] for row in sv.autodiff(lambda x: x.T @ x, x).records() if row["lost"]}
    assert not lost & {"forward", "vmap", "jvp"}


def test_autodiff_still_sees_a_forward_pass_lose_its_split():
    mesh = jax_mesh(data=8)
    whole = NamedSharding(mesh, P())
    x = put((64, 64), "data", mesh=mesh)
    table = sv.autodiff(lambda x: jax.lax.with_sharding_constraint(x.T * 2, whole), x)
    assert "forward" in {row["transform"] for row in table.records() if row["lost"]}


@pytest.mark.parametrize("name", ["grad(total)(x)", "x_grad", "gradient"])
def test_a_replicated_gradient_beside_its_split_input_is_marked(name):
    x = put((8,), "x", mesh=jax_mesh(x=8))
    layout = sv.layout({"x": x, "double(x)": 2 * x, name: jax.grad(lambda a: a.sum())(x)})
    assert [(f.code, f.names) for f in layout.findings] == [("unlike-parameters", (name,))]


def test_a_subclass_that_we_dont_know_is_unknown():
    layout = sv.layout({"w": TwoTensor(torch.ones(64, 64), torch.ones(64, 64))})
    assert layout["w"].placement.memory == "unknown"
    assert codes(layout) == ["unknown"]
    assert "TwoTensor" in str(layout)
    assert TICK not in str(layout)


def test_a_subclass_with_ordinary_storage_is_where_it_says():
    class Tagged(torch.Tensor):
        pass

    assert sv.layout(torch.ones(4).as_subclass(Tagged))["tensor"].placement.memory == "host"


def test_a_plan_takes_a_mesh_without_a_sharder():
    sizes = {"data": 2, "model": 4}
    assert sv.plan("llama-3.1-8b", sv.Mesh(sizes)).max_device_nbytes == (
        sv.plan("llama-3.1-8b", sizes).max_device_nbytes
    )


def test_the_default_sharder_leaves_a_replica_axis_alone():
    plan = sv.plan("llama-3.1-8b", {"replica": 2, "data": 16, "model": 8})
    assert plan["lm_head.weight"].copies == 2


def test_unreduced_axes_are_read_traced_and_saved(tmp_path):
    mesh = jax_mesh(explicit=True, data=2, model=4)

    def partial_sums(a, b):
        return jnp.einsum("ij,jk->ik", a, b, out_sharding=P("data", None, unreduced={"model"}))

    a, b = put((8, 8), "data", "model", mesh=mesh), put((8, 8), "model", mesh=mesh)
    with jax.set_mesh(mesh):
        layout = sv.layout({"sums": jax.jit(partial_sums)(a, b)})
        traced = sv.trace(partial_sums, a, b)
    assert layout["sums"].shard_shape == (4, 8)
    assert layout["sums"].placement.unreduced == ("model",)
    assert "model" in Drawn(layout.to_html()).text
    assert traced.collectives == []
    layout.save(tmp_path / "a.json")
    assert sv.load(tmp_path / "a.json") == layout


@pytest.mark.parametrize(
    "call",
    [
        lambda tree: sv.plan(tree, {"data": 8}),
        lambda tree: sv.Mesh.fsdp_mesh().shard_model(tree),
        lambda tree: sv.trace(lambda tree: 0, tree),
        lambda tree: sv.autodiff(lambda tree: 0.0, tree),
        lambda tree: sv.shardings_like(tree, tree),
    ],
)
def test_a_dict_that_holds_itself_leaves_the_interpreter_whole(call):
    def depth(reached=0):
        try:
            return depth(reached + 1)
        except RecursionError:
            return reached

    tree, before = {"w": np.ones((8, 8), "float32")}, (depth(), sys.getrecursionlimit())
    tree["self"] = tree
    with contextlib.suppress(ValueError):  # reading each tensor once is as good as refusing
        call(tree)
    assert (depth(), sys.getrecursionlimit()) == before


@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_a_pinning_data_loader_works_after_shard_model():
    sv.Mesh.fsdp_mesh().shard_model(torch.nn.Linear(8, 8))
    (batch,) = torch.utils.data.DataLoader(torch.arange(4), batch_size=4, pin_memory=True)
    assert batch.tolist() == [0, 1, 2, 3]


def test_ensure_devices_reports_the_devices_that_a_mesh_will_have(capsys):
    assert len(sv.ensure_devices(4, emulate=True)) == 4
    assert f"Using {sv.Mesh.fsdp_mesh().jax_mesh.size} emulated" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["images", "x_batch", "data", "logits"])
def test_data_parallelism_is_healthy_whatever_the_batch_is_called(name):
    sv.check({"params": {"a": put((512, 512)), "b": put((512, 512))}, name: put((64, 512), "data")})


def test_watch_follows_the_name_that_it_was_given_and_no_alias():
    script = {"sv": sv, "step": losing_step}
    script["params"] = script["best"] = {"w": put((512, 512), "data")}
    exec("with sv.watch(best) as watched: params = step(params)", script)
    assert not script["watched"].diff


def test_a_watch_says_that_it_is_for_one_block():
    params = {"w": put((512, 512), "data")}
    watched = sv.watch(params)
    with watched:
        params = losing_step(params)
    with pytest.raises(RuntimeError, match="for one block"), watched:
        pass


def test_an_embedding_that_is_split_by_feature_is_no_fault_of_attention():
    sizes = {"hidden_size": 64, "num_attention_heads": 8, "intermediate_size": 128}
    bert = BertModel(BertConfig(vocab_size=30522, num_hidden_layers=1, **sizes)).eval()
    model = sv.Mesh({"data": 2, "model": 4}).shard_model(bert, sv.ParallelSharder(tensor="model"))
    assert "attention-gather" not in codes(sv.trace(model, put((4, 8), "data", dtype="int32")))


def test_autodiff_leaves_an_nnx_models_state_alone():
    norm = sv.Mesh.fsdp_mesh().shard_model(nnx.BatchNorm(8, rngs=nnx.Rngs(0)))
    sv.autodiff(lambda model: model(jnp.ones((4, 8))), norm)
    np.testing.assert_array_equal(norm.mean[...], 0)
