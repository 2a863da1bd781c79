"""In a real kernel, `sv.show()` names what holds an array, and its fix frees that array."""

import json
import sys

import pytest
from jupyter_client.manager import KernelManager

from support import clean_environment

SET_UP = """
import gc, json, jax, numpy as np, torch, shardviz as sv
sv.ensure_devices(8)
mesh = sv.Mesh({"data": 8})
gc.disable()
def large(): return mesh.shard_model(np.ones((512, 512), "float32"))
def prepared(): return mesh.prepare(torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.Tanh()))
def fail(array):
    try:
        jax.jit(lambda x: x @ x[:3])(array)
    except TypeError as error:
        raise ValueError from error
def report():
    found = [f for f in sv.layout().findings if f.code == "unreached"]
    sizes = [array.nbytes for array in jax.live_arrays() if not array.is_deleted()]
    print(json.dumps([[[f.message, f.fix] for f in found], sum(n >= 2**20 for n in sizes)]))
"""
CASES = {
    "the last output": (["large()"], "only by the notebook's Out"),
    "an earlier output": (["large()", "1", "2", "3"], "only by the notebook's Out"),
    "a model in Out": (["prepared()", "1"], "only by the notebook's Out"),
    "a deleted model": (["model = prepared()", "del model"], "not yet freed"),
    "a graph": (["y = prepared()(torch.ones(8, 512)); gc.collect();"], "autograd graph of y"),
    "graphs in a list": (["ys = [prepared()(torch.ones(8, 512))]; gc.collect();"], "graph of ys"),
    "a traceback": (["fail(large())"], "the last error's traceback"),
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernel")
    manager = KernelManager(connection_file=str(folder / "kernel.json"))
    manager.kernel_spec.argv[0] = sys.executable
    manager.start_kernel(env=clean_environment(IPYTHONDIR=str(folder)), cwd=str(folder))
    client = manager.client()
    client.start_channels()

    def run(cell):
        """What it prints."""
        messages = []
        reply = client.execute_interactive(cell, output_hook=messages.append, timeout=600)
        assert reply["content"]["status"] == "ok" or cell.startswith("fail("), reply["content"]
        return "".join(
            m["content"]["text"] for m in messages if m["content"].get("name") == "stdout"
        )

    try:
        client.wait_for_ready(120)
        run(SET_UP)
        yield run
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


@pytest.mark.parametrize("case", CASES)
def test_the_holder_is_named_and_its_fix_frees_the_array(run, case):
    cells, holder = CASES[case]
    for cell in cells:
        run(cell)
    for _ in range(2):  # looking frees nothing
        ((message, fix),), count = json.loads(run("report()"))
        assert holder in message
        assert count
    run(fix)
    assert json.loads(run("report()")) == [[], 0]


def test_the_users_own_underscore_is_a_variable(run):
    run("_, n = large(), 1")
    assert run("print(sv.layout()['_'].shape)") == "(512, 512)\n"
    assert json.loads(run("report()"))[0] == []
    run("del _")
