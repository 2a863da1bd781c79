"""What is on my devices: `show`, `layout` and `watch` with no argument."""

import json
import textwrap
import weakref

import jax.numpy as jnp
import pytest
import torch
from torch import nn

import shardviz as sv
from shardviz._inspect.memory import held_by_part
from support import llama, put, run_python

CELLS = """
import jax, jax.numpy as jnp, numpy as np, shardviz as sv, json
sv.ensure_devices(8)
mesh = sv.Mesh.fsdp_mesh()
def split(n): return mesh.shard_model(np.ones((n, 256), "float32"))
---
params = {"w": split(64), "b": split(8)}
same = params["w"]
shard = same.addressable_shards[0].data
on_host = np.ones(4096)
shell, everything = get_ipython(), globals()
class Trainer: pass
trainer = Trainer()
trainer.state = [split(16)]
hidden = (lambda array: lambda: array)(split(128))
---
split(256)
---
held = {}
for array in jax.live_arrays():
    for part in array.addressable_shards:
        held[part.data.unsafe_buffer_pointer()] = (part.device.id, part.data.nbytes)
truth = [sum(n for d, n in held.values() if d == device) for device in range(8)]
del array, part
count = len(jax.live_arrays())
with jax.transfer_guard("disallow_explicit"):
    layout = sv.layout()
    text, html = str(layout), layout.to_html()
facts = {
    "tensors": {name: [t.shape[0], t.kind] for name, t in layout.items()},
    "aliases": layout["params.w"].aliases,
    "bytes": list(layout.device_nbytes.values()) == truth,
    "allocated": len(jax.live_arrays()) - count,
    "text": text,
}
---
with sv.watch() as watched:
    fresh = jnp.ones((512, 256))
    del trainer
facts["changes"] = {change.name: change.kind for change in watched.diff.changes}
exec(next(f.fix for f in sv.layout().findings if f.code == "one-device"))
sv.layout().save("all.json")
facts["loaded"] = [[f.code, f.fix] for f in sv.load("all.json").findings]
facts["fresh"] = len(fresh.sharding.device_set)
---
print("FACTS", json.dumps(facts))
"""


@pytest.fixture(scope="module")
def facts(tmp_path_factory):
    script = f"""
        from IPython.core.interactiveshell import InteractiveShell
        for cell in {CELLS!r}.split("---"):
            InteractiveShell.instance().run_cell(cell, store_history=True).raise_error()
    """
    folder = tmp_path_factory.mktemp("ipython")
    printed = run_python(script, cwd=folder, IPYTHONDIR=str(folder))
    return json.loads(printed.rpartition("FACTS")[2])


def test_every_array_is_listed_once_under_its_variable(facts):
    assert facts["tensors"] == {
        "params.w": [64, ""],
        "params.b": [8, ""],
        "trainer.state.0": [16, ""],
        "Out[3]": [256, "old output"],
        "(no variable).0": [128, "unreached"],
    }
    assert facts["bytes"]
    assert facts["aliases"] == ["same"]
    assert "also named same" in facts["text"]


def test_it_allocates_nothing(facts):
    assert facts["allocated"] == 0


def test_what_no_variable_reaches_is_said_and_gets_no_tick(facts):
    assert "kept only by the notebook's Out" in facts["text"]
    assert "held inside hidden" in facts["text"]
    assert "✓" not in facts["text"]


def test_watch_sees_arrays_come_and_go(facts):
    assert facts["changes"] == {"fresh": "added", "trainer.state.0": "removed"}


def test_its_fixes_run(facts):
    assert facts["fresh"] == 8


def test_a_loaded_one_has_no_fix_for_variables_that_are_gone(facts, tmp_path):
    assert facts["loaded"] == [["unreached", ""], ["unreached", ""]]
    alone, spread = jnp.ones((512, 256)), put((512, 256), "data")
    sv.layout().save(tmp_path / "a.json")
    (finding,) = (f for f in sv.load(tmp_path / "a.json").findings if f.code == "one-device")
    assert ("alone" in finding.names, finding.fix) == (True, "")
    del alone, spread


def test_two_objects_with_one_memory_are_one_tensor_with_two_names():
    tensor = sv.Mesh.fsdp_mesh().shard_model(torch.ones(64, 64))
    array = tensor.jax()
    layout = sv.layout()
    assert layout["tensor"] is layout["array"]
    assert layout["array"].shape == array.shape


def test_only_what_is_trained_counts_as_weights():
    model = nn.Linear(512, 512, bias=False)
    optimizer = torch.optim.Adam(model.parameters())
    sv.Mesh({"data": 8}, sv.ParallelSharder(fsdp="data")).prepare(model, optimizer)
    model.kept = logits = model(torch.ones(2048, 512))
    logits.sum().backward()
    params = {"w": put((256, 8), "data"), "frozen": put((256, 8), "data")}
    shown = {"model": model, "x": put((8, 2**16), "data"), "params": params, "grads": {}}
    shown["grads"]["w"] = put((256, 8), "data")
    held = held_by_part(sv.layout(shown)._snapshot)
    by_jax = [model.weight.jax(), *params.values()], [logits.jax(), shown["x"]]
    weights, others = (sum(a.addressable_shards[0].data.nbytes for a in part) for part in by_jax)
    assert (held["weights"], held["other arrays"]) == (weights, others)


@pytest.mark.parametrize("block", ["params = None", "del params", "params = 'done'"])
@pytest.mark.parametrize("watched", ["params", "{'a': params, 'b': other}"])
def test_watch_sees_a_variable_let_go(block, watched):
    scope = {"sv": sv, "params": {"w": put((8, 8), "data")}, "other": put((8,))}
    exec(f"with sv.watch({watched}) as w:\n    {block}", scope)
    assert [(c.name[-1], c.kind) for c in scope["w"].diff.changes] == [("w", "removed")]


def test_a_callers_locals_name_the_arrays():
    model = sv.Mesh.fsdp_mesh().shard_model(nn.Linear(8, 8))
    batch = jnp.ones((3, 5))
    layout = sv.layout()
    assert layout["batch"].shape == batch.shape
    assert layout["model.weight"].shape == model.weight.shape


def test_a_layer_that_was_left_on_the_host_gets_no_tick():
    model = sv.Mesh.fsdp_mesh().shard_model(nn.Sequential(nn.Linear(64, 64)))
    model.append(nn.Linear(64, 64))
    (finding,) = (finding for finding in sv.layout().findings if finding.code == "on-host")
    assert "model.1.weight" in finding.names


def test_before_jax_starts_there_is_nothing_and_it_stays_unstarted():
    printed = run_python("import shardviz as sv; sv.show(); print(len(sv.ensure_devices(8)))")
    assert printed.splitlines()[-1] == "8"
    assert "no tensors" in printed


def test_a_device_that_reports_its_memory(tmp_path):
    script = textwrap.dedent("""
        import jax, shardviz as sv
        sv.ensure_devices(2)
        stats = {"bytes_in_use": 3 * 2**30, "bytes_limit": 16 * 2**30}
        jax.Device.memory_stats = lambda device: stats
        x = jax.numpy.ones(8)
        sv.layout().save("a.json")
        assert str(sv.load("a.json")) == str(sv.layout())
        sv.show()
    """)
    assert "3.0 GiB of 16.0 GiB" in run_python(script, cwd=tmp_path)


@pytest.mark.parametrize("named", [True, False])
def test_a_torch_optimizers_state_goes_by_its_parameters_names(named):
    model = sv.Mesh.fsdp_mesh().shard_model(nn.Sequential(nn.Linear(16, 8)))
    optimizer = torch.optim.AdamW(model.named_parameters() if named else model.parameters())
    with pytest.raises(ValueError, match="no state until its first step"):
        sv.layout(optimizer)
    with sv.keep_sharding():
        for parameter in model.parameters():
            parameter.grad = torch.ones_like(parameter)
        optimizer.step()
    layout = sv.layout(optimizer)
    moments = [name for name in layout if "exp_avg_sq" in name]
    assert [("0.weight" in name, "0.bias" in name) for name in moments] == [(1, 0), (0, 1)]
    assert layout[moments[0]].kind == "optimizer state"
    assert layout[moments[0]].placement == sv.layout(model)["0.weight"].placement
    sv.check({"model": model, "optimizer": optimizer})


def test_a_transformers_cache():
    cache = llama()(torch.zeros((2, 5), dtype=torch.long), use_cache=True).past_key_values
    assert {name: tensor.shape for name, tensor in sv.layout(cache).items()} == {
        f"layers.{layer}.{part}": (2, 4, 5, 8) for layer in (0, 1) for part in ("keys", "values")
    }


def test_watch_lets_a_deleted_variable_be_freed():
    params = {"w": put((8, 8), "data")}
    reference = weakref.ref(params["w"])
    with sv.watch(params):
        del params
        assert reference() is None


def test_a_fix_keeps_two_names_for_one_tree():
    printed = run_python("""
        import jax.numpy as jnp, shardviz as sv
        sv.ensure_devices(2)
        p = q = sv.Mesh.fsdp_mesh().shard_model({"a": jnp.ones((64, 64))})
        p["b"] = jnp.ones((64, 64))
        exec(next(f.fix for f in sv.layout().findings if f.code == "one-device"))
        print(p is q, len(q["b"].devices()))
    """)
    assert printed.endswith("True 2\n")


@pytest.mark.parametrize("start", ["sv.Mesh.fsdp_mesh().shard_model", "dict"])
def test_a_fix_moves_an_array_once_however_many_variables_hold_it(start):
    printed = run_python(f"""
        import jax, jax.numpy as jnp, shardviz as sv
        sv.ensure_devices(2)
        params = {start}({{"a": jnp.ones((64, 64))}})
        b = params["b"] = jnp.ones((64, 64))
        state = {{"params": params, "mean": jnp.zeros((64, 64))}}
        before = sv.layout().nbytes
        exec(next(f.fix for f in sv.layout().findings if f.code == "one-device"))
        print(b is params["b"] is state["params"]["b"], len(b.devices()))
        print(sv.layout().nbytes == before, len(sv.layout().findings))
    """)
    assert printed.endswith("True 2\nTrue 0\n")


def test_weights_beside_their_moving_average_are_weights():
    shown = {name: {"w": put((256, 8), "data")} for name in ("params", "ema", "grads")}
    assert set(held_by_part(sv.layout(shown)._snapshot)) == {"weights", "gradients"}
