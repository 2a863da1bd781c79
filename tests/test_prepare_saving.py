"""A prepared model is saved and resumed, also from two processes."""

import io
import socket
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf

import shardviz as sv
from scripts import assert_same_state, made, text, train
from support import clean_environment, llama, python_command, sweep

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


@pytest.mark.parametrize("name", ["llama", sweep("mixtral")])
def test_saving_and_resuming_on_another_mesh(mesh, tmp_path, name):
    def prepared(model, mesh):
        return mesh.prepare(model.train(), torch.optim.AdamW(model.parameters(), 1e-3, eps=1e-5))

    model, optimizer = prepared(made(name), mesh)
    train(model, optimizer, text, range(1))
    model.save_pretrained(tmp_path, max_shard_size="30KB")
    torch.save(optimizer.state_dict(), saved := io.BytesIO())
    torch.save(model.state_dict(), weights := io.BytesIO())
    assert b"shardviz" not in saved.getvalue() + weights.getvalue()
    plain = type(model).from_pretrained(tmp_path)
    assert_same_state(model, plain, atol=0)
    state = torch.load(io.BytesIO(weights.getvalue()))
    is_tied = state["lm_head.weight"].data_ptr() == state["model.embed_tokens.weight"].data_ptr()
    assert is_tied == (plain.lm_head.weight is plain.model.embed_tokens.weight) == (name == "llama")

    other = sv.Mesh({"x": 4}, sv.ParallelSharder(fsdp="x"))
    resumed, its_optimizer = prepared(other.load_pretrained(tmp_path), other)
    before = sv.layout(resumed)
    resumed.load_state_dict(state)
    its_optimizer.load_state_dict(torch.load(io.BytesIO(saved.getvalue())))
    assert not sv.diff(before, resumed)
    sv.check({"model": resumed, "optimizer": its_optimizer})
    losses = train(model, optimizer, text, range(1, 3))
    np.testing.assert_allclose(train(resumed, its_optimizer, text, range(1, 3)), losses, rtol=1e-4)


def test_a_save_holds_one_file_at_a_time_and_fails_whole(mesh, tmp_path, monkeypatch):
    from shardviz._prepare import tensors

    model, theirs, held = mesh.prepare(llama()), hf.modeling_utils.safe_save_file, []
    model.save_pretrained(tmp_path)
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}

    def saving(part, name, **options):
        if len(held) == fails_at:
            raise OSError("No space left on device")
        theirs(part, name, **options)
        on_host = (storage() for _, storage in list(tensors._host_copies.values()))
        held.append(
            sum(s.nbytes() for s in on_host if s is not None) / sum(t.nbytes for t in part.values())
        )

    monkeypatch.setattr(hf.modeling_utils, "safe_save_file", saving)
    fails_at = 2
    with pytest.raises(OSError, match="No space"):
        model.save_pretrained(tmp_path, max_shard_size="20KB")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before
    fails_at, held[:] = None, []
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    assert len(held) > 2
    assert max(held) <= 1
    assert not (tmp_path / "model.safetensors").exists()


@pytest.mark.sweep
def test_two_processes(tmp_path):
    code = """
        import sys, jax
        jax.config.update("jax_num_cpu_devices", 2)
        jax.config.update("jax_cpu_collectives_implementation", "gloo")
        jax.distributed.initialize(f"localhost:{sys.argv[1]}", 2, int(sys.argv[2]))
        import numpy as np, shardviz as sv, torch
        from scripts import assert_same_state, made, text, train

        expected, model = made("llama"), made("llama")
        adam = lambda model: torch.optim.AdamW(model.parameters(), 1e-3, eps=1e-5)
        mesh = sv.Mesh({"data": 2, "model": 2}, sv.ParallelSharder(fsdp="data", tensor="model"))
        losses = train(*mesh.prepare(model, adam(model)), text)
        np.testing.assert_allclose(losses, train(expected, adam(expected), text), rtol=1e-3)
        model.save_pretrained(sys.argv[3])
        assert_same_state(type(model).from_pretrained(sys.argv[3]), expected, atol=2e-4)
    """
    with socket.socket() as free:
        free.bind(("localhost", 0))
        port = str(free.getsockname()[1])
    environment = clean_environment(PYTHONPATH=str(Path(__file__).parent))
    commands = ([*python_command(code), port, rank, tmp_path] for rank in "01")
    processes = [subprocess.Popen(command, env=environment) for command in commands]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
