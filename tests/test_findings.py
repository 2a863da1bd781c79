import re

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
import torchax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from torch import nn

import shardviz as sv
from shardviz._inspect.findings import LABELS
from support import ROOT, Drawn, jax_mesh, llama, pairs, put
from test_sharders import FAMILIES

SIZES = {"data": 2, "model": 4}
MEGATRON = {"*.[qkv]_proj.weight": P("model"), "*.o_proj.weight": P(None, "model")}


def both_axes():
    return sv.Mesh(SIZES, sv.ParallelSharder(fsdp="data", tensor="model"))


def codes(obj, *severities):
    return [f.code for f in sv.layout(obj).findings if f.severity in severities or not severities]


def beside_a_split_tensor(tensor):
    return {"model": {"w": put((64, 64), "data", "model"), "odd": tensor}, "mesh": both_axes()}


def everything_on_one_device():
    return {"model": {"w": jnp.ones((64, 64))}}


def deleted():
    model = {"w": put((64, 64), "data", "model")}
    step = jax.jit(lambda tree: jax.tree.map(lambda w: w + 1, tree), donate_argnums=0)
    return {"model": model, "result": step(model)}


def on_meta():
    return {"model": nn.Linear(8, 8, device="meta"), "mesh": both_axes(), "init_args": (8, 8)}


def unmatched_head():
    mesh = sv.Mesh(SIZES, sv.RuleSharder({"model.*_proj.weight": P("data"), "*embed*": P("model")}))
    return {
        "model": mesh.shard_model(llama(vocab_size=4096, tie_word_embeddings=False)),
        "mesh": mesh,
    }


def cut_heads():
    model = llama(hidden_size=72, num_attention_heads=9, num_key_value_heads=3)
    return {"model": both_axes().shard_model(model, sv.RuleSharder(MEGATRON)), "mesh": both_axes()}


def cut_qkv():
    rules = sv.RuleSharder({"*.in_proj_weight": P("model")})
    model = both_axes().shard_model(nn.TransformerEncoderLayer(32, 4, 64), rules)
    return {"model": model, "mesh": both_axes()}


def tensor_parallel_only():
    mesh = sv.Mesh(SIZES, sv.ParallelSharder(tensor="model"))
    return {"model": mesh.shard_model(llama()), "mesh": mesh}


def untied_by_to_jax():
    with torchax.default_env():
        return {"model": both_axes().shard_model(llama().to("jax"))}


def ignored_annotation():
    init = linen.with_partitioning(linen.initializers.ones, (None, "model"))
    variables = linen.Dense(64, kernel_init=init).init(jax.random.key(0), jnp.ones((1, 64)))
    return {"model": both_axes().shard_model(variables, lambda *_: P("data")), "mesh": both_axes()}


CASES = [
    ("one-device", lambda: beside_a_split_tensor(jnp.ones((16, 16))), ("odd",), 1024),
    ("one-device", everything_on_one_device, ("w",), 16384),
    ("on-host", lambda: beside_a_split_tensor(np.ones((16, 16), "float32")), ("odd",), 1024),
    ("uneven", lambda: beside_a_split_tensor(jnp.ones((64, 64))), ("odd",), 16384 * 7 // 8),
    (
        "mixed-meshes",
        lambda: beside_a_split_tensor(put((16, 16), "x", mesh=jax_mesh(range(7, -1, -1), x=8))),
        ("odd",),
        1024,
    ),
    ("deleted", deleted, ("w",), 16384),
    ("meta", on_meta, ("weight", "bias"), 288),
    ("replicated", unmatched_head, ("lm_head.weight",), 7 * 2**20),
    ("split-heads", cut_heads, None, 2 * 4 * 72 * (72 + 24 + 24 + 72)),
    ("split-qkv", cut_qkv, ("self_attn.in_proj_weight",), 96 * 32 * 4),
    ("unused-axis", tensor_parallel_only, (), None),
    ("lost-tie", untied_by_to_jax, ("lm_head.weight",), 256 * 64 * 4),
    ("annotation", ignored_annotation, ("params.kernel",), 16384),
]

MARKS = {
    **{"one-device": "on one device", "on-host": "on the host", "mixed-meshes": "other mesh"},
    **{"deleted": "deleted", "meta": "no data", "replicated": "replicated"},
    **{"split-heads": "splits heads", "split-qkv": "splits QKV", "lost-tie": "lost its tie"},
    "annotation": "not as annotated",
}


@pytest.mark.parametrize(("code", "make", "names", "nbytes"), CASES)
def test_each_finding_is_made_shown_saved_and_cured_by_its_fix(tmp_path, code, make, names, nbytes):
    namespace = make() | {"sv": sv, "P": P}
    layout = sv.layout(namespace["model"])
    (finding,) = (f for f in layout.findings if f.code == code)
    assert names in (None, finding.names)
    assert nbytes in (None, finding.nbytes)
    drawn = Drawn(layout.to_html()).text
    assert drawn.index(finding.fix) < drawn.index("shape, sharded over")
    rows = layout.to_html().partition("shape, sharded over")[2]
    marks = re.findall(r'class="sv-(?:warning|note)">(.*?)<', rows)
    assert (MARKS[code] in marks) if code in MARKS else not LABELS[code]
    layout.save(tmp_path / "a.json")
    assert sv.load(tmp_path / "a.json").findings == layout.findings

    exec(finding.fix, namespace)
    assert code not in codes(namespace["model"])


@pytest.mark.parametrize("name", ["opt_state", "grads"])
def test_state_and_gradients_unlike_their_parameters(name):
    params = {"a": put((64, 64), "data", "model"), "b": put((64, 64), "model")}
    linear = jax.grad(lambda p: p["a"].sum() + p["b"].sum())
    made = jax.jit(optax.adam(0.1).init if name == "opt_state" else linear)(params)
    (finding,) = (
        f
        for f in sv.layout({"params": params, name: made}).findings
        if f.code == "unlike-parameters"
    )
    assert "out_shardings" in finding.fix
    assert len(finding.names) == (4 if name == "opt_state" else 2)
    namespace = {"sv": sv, "jax": jax, "params": params, name: made}
    exec(finding.fix, namespace)
    sv.check({"params": params, name: namespace[name]})


def test_adams_state_alone_is_flagged_with_out_shardings():
    state = jax.jit(optax.adam(0.1).init)({"w": put((64, 64), "model")})
    with pytest.raises(sv.ShardingError, match=r"(?s)on CPU 0 alone.*out_shardings"):
        sv.check(state)


def test_torch_gradients_are_read():
    model = both_axes().shard_model(nn.Linear(64, 64))
    with torchax.default_env():
        model.weight.grad = sv.interop.torch_view(put((64, 64)))
    assert "unlike-parameters" in codes(model)


HEALTHY_MESHES = [
    sv.Mesh.fsdp_mesh,
    both_axes,
    lambda: sv.Mesh({"data": 8}, sv.SingleAxisSharder("data", 8, True)),
    lambda: sv.Mesh({"model": 8}, sv.ParallelSharder(tensor="model")),
    lambda: sv.Mesh({"data": 8}, sv.RuleSharder({})),
]


@pytest.mark.parametrize(("family", "mesh"), pairs(FAMILIES, HEALTHY_MESHES))
def test_healthy_models_give_no_warning(family, mesh):
    assert codes(mesh().shard_model(FAMILIES[family][0]()), "warning", "error") == []


def test_an_axis_that_divides_a_tensor_but_not_its_shards():
    (note,) = sv.layout({"w": put((28, 1001), "model")}).findings
    assert "No dimension of a shard divides by data=2" in str(note)


def test_healthy_training_states_give_no_warning():
    whole, split = {"w": put((512, 512))}, {"w": put((512, 512), "data")}
    sv.check({"params": split, "state": optax.adam(0.1).init(split), "norm": jnp.ones(4096)})
    sv.check({"params": whole, "batch": put((512, 512), "data")})
    sv.check({"params": whole, "zero": optax.adam(0.1).init(split)})


def test_check_lists_problems_and_can_ignore_them():
    model = beside_a_split_tensor(np.ones((64, 64)))["model"]
    with pytest.raises(sv.ShardingError, match=r"(?s)1 problem.*\[on-host\].*odd.*Fix: model ="):
        sv.check(model)
    sv.check(model, ignore=["on-host"])
    with pytest.raises(ValueError, match="the codes are"):
        sv.check(model, ignore="onhost")


def test_hostile_names_stay_text_in_fixes():
    name = 'a"); raise SystemExit("[*\n'
    namespace = beside_a_split_tensor(put((8,))) | {"sv": sv, "P": P}
    namespace["model"][name] = put((512, 512))
    exec(sv.layout(namespace["model"]).findings[0].fix, namespace)
    assert sv.layout(namespace["model"])[name].copies == 1
    assert namespace["model"]["w"].sharding == NamedSharding(
        both_axes().jax_mesh, P("data", "model")
    )


def test_a_match_keeps_the_findings_of_the_whole(capsys):
    sv.show(beside_a_split_tensor(torch.ones(64, 64))["model"], match="odd")
    assert "The rest are on devices" in capsys.readouterr().out


def test_every_code_is_documented():
    manual = (ROOT / "docs/findings.md").read_text()
    assert [code for code in LABELS if f"`{code}`" not in manual] == []
