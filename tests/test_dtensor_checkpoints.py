"""Distributed checkpoints are read without running them, and match what real ranks wrote."""

import math
import pickle
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import shardviz as sv
from ranks import held_by
from shardviz._api.cli import main
from support import clean_environment, python_command

pytestmark = pytest.mark.filterwarnings("ignore")


def test_a_folder_that_is_no_checkpoint(tmp_path):
    with pytest.raises(IsADirectoryError, match=r"no \.metadata file"):
        sv.load(tmp_path)


def test_a_checkpoints_pickle_runs_nothing(tmp_path):
    class Touching:
        def __reduce__(self):
            return Path.touch, (tmp_path / "touched",)

    dcp.save(
        {"model": {"w": torch.ones(4, 2, dtype=torch.bfloat16)}, "note": "text"},
        checkpoint_id=tmp_path,
        no_dist=True,
    )
    path = tmp_path / ".metadata"
    metadata = pickle.loads(good := path.read_bytes())
    metadata.planner_data = Touching()
    path.write_bytes(pickle.dumps(metadata))
    assert [(t.name, t.shape, t.dtype) for t in sv.load(tmp_path).values()] == [
        ("model.w", (4, 2), "bfloat16")
    ]
    for data in (pickle.dumps(Touching()), good[:-40], b""):
        path.write_bytes(data)
        with pytest.raises(ValueError, match="is damaged, or is not"):
            sv.plan(tmp_path, "data=2")
    assert not (tmp_path / "touched").exists()


def test_real_processes_and_their_checkpoint(tmp_path, capsys):
    code = """
        import sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint.state_dict import get_state_dict
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

        rank, folder = int(sys.argv[1]), sys.argv[2]
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=4)
        mesh = dist.device_mesh.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        model = torch.nn.Sequential(torch.nn.Linear(3, 10), torch.nn.Linear(3, 5))
        for weight in model.parameters():
            weight.data = torch.arange(weight.numel()).float().view(weight.shape)
        parallelize_module(model, mesh["tp"], {"0": ColwiseParallel()})
        fully_shard(model, mesh=mesh["dp"])
        if rank == 0:
            import shardviz as sv

            sv.show(model), sv.show(), sv.layout(model).save(f"{folder}/layout.json")
            assert "torchax" not in sys.modules
            assert not sys.modules["jax._src.xla_bridge"].backends_are_initialized()
        own = {name: weight.to_local().data for name, weight in model.named_parameters()}
        torch.save(own, f"{folder}/{rank}.pt")
        weights, state = get_state_dict(model, torch.optim.Adam(model.parameters(), foreach=False))
        dcp.save({"model": weights, "optim": state}, checkpoint_id=f"{folder}/checkpoint")
        dist.destroy_process_group()
    """
    environment = clean_environment(GLOO_SOCKET_IFNAME="lo")
    processes = [
        subprocess.Popen([*python_command(code), r, tmp_path], env=environment) for r in "0123"
    ]
    try:
        assert [process.wait(300) for process in processes] == [0] * 4
    finally:
        for process in processes:
            process.kill()
    layout, stored = sv.load(tmp_path / "layout.json"), sv.load(tmp_path / "checkpoint")
    for rank in range(4):
        for name, local in torch.load(tmp_path / f"{rank}.pt").items():
            whole = np.arange(math.prod(layout[name].shape)).reshape(layout[name].shape)
            assert held_by(rank, layout[name], whole) == local.flatten().tolist()
    for name, tensor in layout.items():
        for tile, written in zip(tensor.tiles(), stored[f"model.{name}"].tiles(), strict=True):
            assert tile.index == written.index
            assert written.devices[0] in tile.devices
    assert "other devices" not in str(stored)
    assert set(sv.plan(tmp_path / "checkpoint", "data=1")) == {f"model.{name}" for name in layout}
    assert main(["show", str(tmp_path / "checkpoint"), "-o", str(tmp_path / "stored.json")]) == 0
    assert capsys.readouterr().out.strip() == str(sv.load(tmp_path / "stored.json"))


@pytest.mark.parametrize("key", ["optimizer", "solver"])
@pytest.mark.parametrize("kind", [torch.optim.RMSprop, torch.optim.Adafactor])
def test_a_plan_takes_the_weights_and_no_state_whatever_their_names(tmp_path, key, kind):
    model = torch.nn.ParameterDict(
        {name: torch.ones(4, 4) for name in ("step", "optimizer", "state")}
    )
    optimizer = kind(model.parameters())
    sum(model.values()).sum().backward()
    optimizer.step()
    stored = {"model": model.state_dict(), key: optimizer.state_dict()}
    dcp.save(stored, checkpoint_id=tmp_path, no_dist=True)
    assert set(sv.plan(tmp_path, "data=2")) == {f"model.{name}" for name in model}


def test_forms_that_hide_the_shapes_say_so(tmp_path):
    stored, planner = {"w": torch.ones(4, 4)}, dcp.DefaultSavePlanner(flatten_state_dict=False)
    dcp.save({"model": stored}, checkpoint_id=tmp_path / "nested", planner=planner, no_dist=True)
    with pytest.raises(ValueError, match="flatten_state_dict=False"):
        sv.load(tmp_path / "nested")
    writer = dcp.HuggingFaceStorageWriter(str(tmp_path / "pieces"), save_distributed=True)
    dcp.save(stored, storage_writer=writer, no_dist=True)
    for path in (tmp_path / "pieces", *tmp_path.glob("pieces/*.safetensors")):
        with pytest.raises(ValueError, match="each rank's pieces"):
            sv.plan(path, "data=2")
