"""A script runs on two local processes as it does on the CPU, or says how they disagree."""

import socket
import subprocess
import textwrap
from pathlib import Path

from support import clean_environment, python_command

START = """
    import io, sys, jax
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    port, rank, folder = sys.argv[1], int(sys.argv[2]), sys.argv[3]
    jax.distributed.initialize(f"localhost:{port}", 2, rank)
    import numpy as np, pytest, shardviz as sv, torch
    from scripts import PROMPTS, assert_same_state, made, text, train

    adam = lambda model: torch.optim.AdamW(model.parameters(), 1e-3, eps=1e-5)
    sharder = sv.ParallelSharder(fsdp="data", tensor="model")
    mesh = sv.Mesh({"data": 2, "model": 2}, sharder)
"""


def run_twice(code, folder):
    with socket.socket() as free:
        free.bind(("localhost", 0))
        port = str(free.getsockname()[1])
    environment = clean_environment(PYTHONPATH=str(Path(__file__).parent))
    command = python_command(textwrap.dedent(START) + textwrap.dedent(code))
    processes = [subprocess.Popen([*command, port, rank, folder], env=environment) for rank in "01"]
    try:
        return [process.wait(300) for process in processes]
    finally:
        for process in processes:
            process.kill()


def test_training_and_saving(tmp_path):
    code = """
        expected, model = made("llama"), made("llama")
        losses = train(*mesh.prepare(model, adam(model)), text)
        np.testing.assert_allclose(losses, train(expected, adam(expected), text), rtol=1e-3)
        kept = model.model.layers[0].mlp.up_proj.weight.detach()
        kept.data_ptr()
        if rank:  # so that only one process still has this copy on the host
            sv.check(model)
            del kept
        model.save_pretrained(folder, is_main_process=rank == 0)

        def full_disk(*_, **__):
            raise OSError("No space left")

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("transformers.modeling_utils.safe_save_file", full_disk)
            for path, cause in ((folder, "No space"), (f"{folder}/config.json/a", "Not a dir")):
                with pytest.raises(Exception, match="Another process" if rank else cause):
                    model.save_pretrained(path, max_shard_size="20KB")
        assert model(**text(0)).loss.isfinite()
        assert_same_state(type(model).from_pretrained(folder), expected, atol=2e-4)
        assert b"lm_head" not in open(f"{folder}/model.safetensors", "rb").read()
    """
    assert run_twice(code, tmp_path) == [0, 0]


def test_weights_seeds_and_batches_that_differ(tmp_path):
    code = """
        torch.manual_seed(rank)
        model = torch.nn.Sequential(torch.nn.Linear(16, 4096), torch.nn.LayerNorm(4096))
        with pytest.raises(ValueError, match="different random states"):
            mesh.prepare(model)
        torch.manual_seed(0)
        with pytest.raises(sv.ShardingError, match="values for 0.weight, 0.bias. Give"):
            mesh.prepare(model)
        assert type(model[0].weight) is torch.nn.Parameter
        torch.manual_seed(0)
        model[0].reset_parameters()
        expected = model(x := torch.randn(4, 16)).detach()
        mesh.prepare(model)
        for own in (x + rank, x[rank:]):
            with pytest.raises(ValueError, match="different values for tensor 1 .* whole batch"):
                model(own)
        for found in (model(x).tolist(), model(x).numpy(force=True)):
            np.testing.assert_allclose(found, expected, atol=1e-5)
    """
    assert run_twice(code, tmp_path) == [0, 0]


def test_resuming_on_another_mesh_and_generating(tmp_path):
    code = """
        model = made("llama")
        model, optimizer = mesh.prepare(model, adam(model))
        train(model, optimizer, text, range(1))
        torch.save(optimizer.state_dict(), state := io.BytesIO())
        model.save_pretrained(folder, max_shard_size="20KB")
        other = sv.Mesh({"model": 2, "data": 2}, sharder)
        resumed = other.load_pretrained(folder).train()
        resumed, its_optimizer = other.prepare(resumed, adam(resumed))
        its_optimizer.load_state_dict(torch.load(io.BytesIO(state.getvalue())))
        both = resumed.eval(), type(model).from_pretrained(folder)
        assert torch.equal(*(each.generate(**PROMPTS, max_new_tokens=5) for each in both))
        losses = train(resumed.train(), its_optimizer, text, range(1, 2))
        np.testing.assert_allclose(losses, train(model, optimizer, text, range(1, 2)), rtol=1e-4)
    """
    assert run_twice(code, tmp_path) == [0, 0]
