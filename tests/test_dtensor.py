"""DTensors are read as torch itself lays them out."""

import contextlib
import math
import pickle
import random
import subprocess
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard
from torch.testing._internal.distributed.fake_pg import FakeStore

import shardviz as sv
from shardviz._api.cli import main
from support import Drawn, clean_environment, llama, only, python_command, sweep

pytestmark = pytest.mark.filterwarnings("ignore")


@contextlib.contextmanager
def as_rank(rank, world):
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world)
    try:
        yield
    finally:
        dist.destroy_process_group()


@pytest.fixture
def grid():
    with as_rank(3, 8):
        yield init_device_mesh("cpu", (2, 4), mesh_dim_names=("dp", "tp"))


def held_by(rank, tensor, whole):
    """The elements that a layout says a rank has."""
    own = (tile.index for tile in tensor.tiles() if rank in tile.devices)
    return sorted(
        x for index in own for x in whole[tuple(slice(*i) for i in index)].flatten().tolist()
    )


def piece_by_torch(whole, mesh, placements):
    for dim, placement in enumerate(placements):
        if hasattr(placement, "dim"):
            pieces, _ = placement._split_tensor(whole, mesh.size(dim), with_padding=False)
            whole = pieces[mesh.get_coordinate()[dim]]
    return whole


@pytest.mark.parametrize("seed", [*range(5), *map(sweep, range(5, 40))])
def test_tiles_are_torchs_rank_by_rank(seed, tmp_path):
    rng = random.Random(seed)
    sizes = rng.choice([(6,), (2, 3), (4, 2), (2, 2, 2)])
    world, names = math.prod(sizes), tuple("abc"[: len(sizes)])
    ranks = (
        torch.arange(world).view(sizes)
        if seed % 2
        else torch.arange(world).view(sizes[::-1]).permute(*reversed(range(len(sizes))))
    )
    cases = []
    for _ in range(25):
        shape = [rng.choice([1, 3, 7, 12, 24]) for _ in range(rng.randint(1, 3))]
        axes = tuple(name for name in names if rng.random() < 0.8) or names
        dims = (rng.randrange(len(shape)) for _ in axes)
        kinds = (
            [Shard(d)] * 2 + [_StridedShard(d, split_factor=rng.choice([2, 3])), Replicate()]
            for d in dims
        )
        cases.append(
            (torch.arange(math.prod(shape)).view(shape), axes, list(map(rng.choice, kinds)))
        )
    if torch.__version__ < "2.10":  # where FSDP2 and _split_tensor differ on uneven strides
        cases = [case for case in cases if _StridedShard not in map(type, case[2])]
    seen = []
    for rank in range(world):
        with as_rank(rank, world):
            root, tensors = DeviceMesh("cpu", ranks, mesh_dim_names=names), {}
            for number, (whole, axes, placements) in enumerate(cases):
                local = piece_by_torch(whole, root[axes], placements)
                geometry = {"shape": whole.shape, "stride": whole.stride()}
                tensors[f"t{number}"] = DTensor.from_local(
                    local, root[axes], placements, **geometry
                )
            seen.append(layout := sv.layout(tensors))
            for (name, tensor), (whole, *_) in zip(tensors.items(), cases, strict=True):
                assert held_by(rank, layout[name], whole) == sorted(
                    tensor.to_local().flatten().tolist()
                )
            assert layout.device_nbytes[rank] == sum(t.to_local().nbytes for t in tensors.values())
    assert all(layout == seen[0] for layout in seen)
    seen[0].save(tmp_path / "layout.json")
    assert sv.load(tmp_path / "layout.json") == seen[0]
    assert "mesh a=" in Drawn(seen[0].to_html()).text


def plan_for(*left_out):
    columns = (
        "self_attn.q_proj",
        "self_attn.k_proj",
        "self_attn.v_proj",
        "mlp.gate_proj",
        "mlp.up_proj",
    )
    plan = {name: ColwiseParallel() for name in columns}
    plan |= {name: RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")}
    return {name: style for name, style in plan.items() if not name.startswith(left_out or "-")}


def wide(**overrides):
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "tie_word_embeddings": False}
    return llama(**sizes | {"vocab_size": 64} | overrides)


def shard(model, mesh, *left_out):
    for layer in model.model.layers:
        parallelize_module(layer, mesh["tp"], plan_for(*left_out))
        fully_shard(layer, mesh=mesh["dp"])
    return fully_shard(model, mesh=mesh["dp"])


def codes(obj):
    return [finding.code for finding in sv.layout(obj).findings if finding.severity != "note"]


def fix(obj, code):
    (finding,) = (each for each in sv.layout(obj).findings if each.code == code)
    assert "sv." not in finding.fix
    return finding.fix


def test_fsdp2_over_tensor_parallelism_with_gradients_and_state(grid):
    model = wide()
    with sv.watch(model) as watched:
        shard(model, grid)
    assert {change.kind for change in watched.diff.changes} == {"moved"}
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    model(tokens := torch.ones(2, 4, dtype=torch.long), labels=tokens).loss.backward()
    optimizer.step()
    layout = sv.layout({"model": model, "optimizer": optimizer})
    assert layout.findings == []
    name = "model.layers.0.self_attn.q_proj.weight"
    for each in (f"model.{name}", f"model.{name}.grad", f"optimizer.exp_avg.{name}"):
        assert [tile.devices for tile in layout[each].tiles()] == [
            (n,) for n in (0, 4, 1, 5, 2, 6, 3, 7)
        ]
    assert "[_StridedShard(0, split_factor=4), Shard(0)] on dp=2 × tp=4" in repr(layout[each])
    assert layout["model.model.norm.weight"].tiles()[1].devices == (4, 5, 6, 7)
    assert layout["model.model.rotary_emb.inv_freq"].tiles()[0].devices == (3,)
    assert "rank 7" in str(layout)
    assert any(name.startswith("model.") for name in sv.layout())

    weight = model.get_parameter(name)
    state = optimizer.state[weight]
    state["exp_avg"] = state["exp_avg"].redistribute(placements=[Replicate()] * 2)
    everything = {"model": model, "optimizer": optimizer}
    exec(fix(everything, "unlike-parameters"), everything.copy() | {"everything": everything})
    assert codes(everything) == []


def test_hsdp_a_pipelines_stage_and_flattened_dimensions():
    with as_rank(9, 16):
        mesh = init_device_mesh("cpu", (2, 2, 2, 2), mesh_dim_names=("pp", "replica", "dp", "cp"))
        model = fully_shard(nn.Linear(8, 8), mesh=mesh["replica", "dp"])
        assert [tile.devices for tile in sv.layout(model)["weight"].tiles()] == [
            (8, 9, 12, 13),
            (10, 11, 14, 15),
        ]
        flat = only(distribute_tensor(torch.ones(8), mesh["dp", "cp"]._flatten("both"), [Shard(0)]))
        assert flat.placement.spec == (("dp", "cp"),)
        assert flat.tiles()[1].devices == (9, 13)


def test_a_partial_is_a_sum_still_to_be_taken(grid):
    layout = sv.layout(DTensor.from_local(torch.ones(4, 4), grid, [Shard(0), Partial()]))
    assert layout["tensor"].placement.unreduced == ("tp",)
    for phrase in ("Σ 0–3", "to be added over tp"):
        assert phrase in str(layout)


def test_a_diff_tells_partials_apart_by_their_op_and_their_ranks(tmp_path):
    kinds = Replicate(), Partial(), Partial("max"), Partial("avg")
    with as_rank(0, 4):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b"))
        cases = [[kind, Replicate()] for kind in kinds] + [[Replicate(), k] for k in kinds[1:]]
        tensors = [DTensor.from_local(torch.ones(4), mesh, case) for case in cases]
        split = distribute_tensor(torch.ones(8, 4), mesh, [Shard(0), Replicate()])
        tensors += [torch.linalg.vector_norm(split, order, dim=0) for order in (2, 3)]
        layouts = [sv.layout({"x": tensor}) for tensor in tensors]
        flat = DTensor.from_local(torch.ones(4), mesh._flatten("both"), [Partial("max")])
        both = DTensor.from_local(torch.ones(4), mesh, [Partial("max")] * 2)
        assert not sv.diff({"x": flat}, {"x": both})
    for i, before in enumerate(layouts):
        assert [bool(sv.diff(before, after)) for after in layouts] == [
            j != i for j in range(len(layouts))
        ]
        before.save(tmp_path / "saved.json")
        assert sv.load(tmp_path / "saved.json") == before
    assert layouts[2]["x"].placement.code == '[Partial("max"), Replicate()]'
    assert "to be reduced by max over a" in str(layouts[2])
    assert "to be reduced by 3-norm over a" in str(layouts[-1])


def test_a_layer_left_out_of_the_plan(grid):
    model = shard(wide(), grid, "mlp")
    assert codes(model) == ["partly-replicated"]
    code, model = fix(model, "partly-replicated"), wide()
    exec(code, {"model": model, "mesh": grid})
    assert codes(shard(model, grid, "mlp")) == []


@pytest.mark.parametrize("with_fsdp", [True, False])
def test_a_large_plain_weight(grid, with_fsdp):
    model = wide(vocab_size=1024)
    for layer in model.model.layers:
        parallelize_module(layer, grid["tp"], plan_for())
        if with_fsdp:
            fully_shard(layer, mesh=grid["dp"])
    assert codes(model) == ["replicated", *["outside-fsdp"] * with_fsdp]
    for code in [fix(model, each) for each in codes(model)]:
        exec(code, {"model": model, "mesh": grid})
    assert {"replicated", "outside-fsdp"}.isdisjoint(codes(model))
    assert model(torch.ones(2, 4, dtype=torch.long)).logits.shape == (2, 4, 1024)


def test_weights_that_fsdp2_has_gathered_are_no_fault(grid):
    model = fully_shard(wide(), mesh=grid["tp"])
    before = sv.layout(model)
    model(torch.ones(2, 4, dtype=torch.long))
    assert not isinstance(model.lm_head.weight, DTensor)
    assert sv.layout(model) == before


@pytest.mark.parametrize("axes", [("dp",), ("dp", "tp")])
def test_a_fix_keeps_ties_and_takes_the_other_weights_mesh(grid, axes):
    model, over = (
        wide(vocab_size=1024, tie_word_embeddings=True),
        grid[axes]._flatten("all") if axes[1:] else grid[axes],
    )
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2, 4, dtype=torch.long)).logits.sum().backward()
    optimizer.step()
    model.zero_grad()
    for layer in model.model.layers:
        fully_shard(layer, mesh=over)
    exec(fix(model, "replicated"), {"model": model, "mesh": grid})
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.lm_head.weight.device_mesh == over
    assert codes(model) == []
    model(torch.ones(2, 4, dtype=torch.long)).logits.sum().backward()
    assert codes({"model": model, "optimizer": optimizer}) == ["unlike-parameters"]

    model.extra, kept = nn.Linear(4, 4, device="meta"), model.lm_head.weight
    exec(fix(model, "meta"), {"model": model, "mesh": grid})
    assert model.lm_head.weight is kept
    assert not model.extra.weight.is_meta


def run_fix(obj, code, grid):
    exec(fix(obj, code), names := {"model": obj, "mesh": grid})
    return names


def trained(model):
    model(tokens := torch.ones(2, 4, dtype=torch.long), labels=tokens).loss.backward()
    return model


def test_small_parameters_that_no_fully_shard_took(grid, tmp_path):
    model = llama(tie_word_embeddings=False)
    for layer in model.model.layers:
        fully_shard(layer, mesh=grid["dp"])
    model.model.embed_tokens.requires_grad_(False)
    (finding,) = (f for f in sv.layout({"net": model}).findings if f.code == "outside-fsdp")
    assert set(finding.names) == {"net.model.norm.weight", "net.lm_head.weight"}
    sv.layout(model).save(tmp_path / "a.json")
    assert sv.load(tmp_path / "a.json").findings == sv.layout(model).findings
    run_fix({"net": model}, "outside-fsdp", grid)
    assert codes(model) == codes({"net": model, "other": nn.Linear(2, 2)}) == []

    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"]))
    assert codes(model) == ["outside-fsdp"]
    run_fix(model, "outside-fsdp", grid)
    if peft.__version__.startswith("0.20."):
        pytest.skip("it sizes the adapter by one rank's part of the weight, and so can't run it")
    assert codes(trained(model)) == []
    assert all(isinstance(p.grad, DTensor) for p in model.parameters() if p.requires_grad)


def test_a_weight_that_only_tensor_parallelism_took(grid):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    parallelize_module(model, grid["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    assert codes(model) == []
    fully_shard(model[0], mesh=grid["dp"])
    run_fix(model, "outside-fsdp", grid)
    assert model[1].weight.device_mesh == grid


def test_ddp_averages_what_fsdp_leaves(grid):
    model = nn.Sequential(nn.parallel.DistributedDataParallel(nn.Linear(8, 8)), nn.Linear(8, 8))
    fully_shard(model[1], mesh=grid["dp"])
    assert codes(model) == []
    assert sv.layout(model)["0.module.weight"].aliases == ()


@pytest.mark.parametrize("by", ["tp", "dp"])
def test_a_lost_tie(grid, by):
    model = wide(tie_word_embeddings=True)
    if by == "tp":
        whole = Replicate()
        plan = {"lm_head": ColwiseParallel(output_layouts=whole)}
        plan["model.embed_tokens"] = RowwiseParallel(input_layouts=whole)
        run_fix(parallelize_module(model, grid["tp"], plan), "lost-tie", grid)
    else:
        for module in (model.lm_head, model.model.embed_tokens, model):
            fully_shard(module, mesh=grid["dp"])
        code, model = fix(model, "lost-tie"), wide(tie_word_embeddings=True)
        exec(code, {"model": model, "mesh": grid["dp"]})
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert "lost-tie" not in codes(trained(model))


def test_dtensors_on_meta_have_no_data(grid, tmp_path):
    with torch.device("meta"):
        model = fully_shard(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), mesh=grid["dp"])
    sv.layout(model).save(tmp_path / "a.json")
    assert codes(sv.load(tmp_path / "a.json")) == ["meta"]
    with sv.watch(model) as watched:
        run_fix(model, "meta", grid)
    assert len(watched.diff.changes) == 4
    assert codes(model) == []


def test_no_style_is_offered_for_a_layer_that_has_none(grid):
    attention, linear = nn.MultiheadAttention(512, 8), nn.Linear(512, 512)
    model = nn.ModuleDict({"up": nn.Linear(512, 512), "attention": attention, "other": linear})
    parallelize_module(model, grid["tp"], {"up": ColwiseParallel()})
    assert "no style for the other layers" in fix(model, "replicated")
    run_fix(model, "replicated", grid)
    assert isinstance(linear.weight, DTensor)


def test_an_optimizers_faults_alone_in_a_list_and_before_any_state(grid):
    early = torch.optim.Adam((model := nn.Linear(64, 64)).parameters())
    optimizer = torch.optim.Adam(fully_shard(model, mesh=grid["dp"]).parameters(), foreach=False)
    assert "made before" in sv.layout([model, early]).findings[0].message
    model(torch.ones(2, 64)).sum().backward()
    optimizer.step()
    for shown in (optimizer, [model, optimizer], {"net": model, "opt": optimizer}):
        optimizer.state[model.weight]["exp_avg"] = torch.zeros(64, 64)
        run_fix(shown, "unlike-parameters", grid)
        assert codes(shown) == []


def test_fewer_experts_than_ranks(grid):
    def experts():
        return nn.ParameterDict({"experts": torch.ones(2, 64, 64)})

    model = fully_shard(experts(), mesh=grid["tp"])
    assert sv.layout(model).findings[0].names == ("experts",)
    evenly = run_fix(model, "uneven", grid)["evenly"]
    assert codes(fully_shard(experts(), mesh=grid["tp"], shard_placement_fn=evenly)) == []


def test_a_folder_that_is_no_checkpoint(tmp_path):
    with pytest.raises(IsADirectoryError, match=r"no \.metadata file"):
        sv.load(tmp_path)


def test_cut_heads_and_mixed_meshes(grid):
    model = shard(wide(num_key_value_heads=2), grid)
    exec(fix(model, "split-heads"), names := {"mesh": grid})
    assert names["mesh"].shape == (4, 2)
    assert codes(shard(wide(num_key_value_heads=2), names["mesh"])) == []
    assert codes(fully_shard(wide(num_key_value_heads=2), mesh=init_device_mesh("cpu", (8,)))) == []
    other = init_device_mesh("cpu", (4, 2), mesh_dim_names=("dp", "tp"))
    tensors = {
        n: distribute_tensor(torch.ones(n, 64), m, [Shard(0), Shard(1)])
        for n, m in ((64, grid), (32, other))
    }
    assert "init_device_mesh(mesh.device_type, (2, 4)" in fix(tensors, "mixed-meshes")


def test_a_whole_dtensor_in_a_dict(grid):
    tensors = {
        name: distribute_tensor(torch.ones(512, 512), grid, placements)
        for name, placements in {"a": [Shard(0), Shard(1)], "b": [Replicate()] * 2}.items()
    }
    exec(
        fix(tensors, "replicated"),
        {"mesh": grid, "model": tensors, "obj": tensors, "tensors": tensors},
    )
    assert tensors["b"].placements == tensors["a"].placements


def test_a_part_that_contradicts_its_placements_is_unknown(grid):
    odd = DTensor.from_local(torch.ones(5), grid["tp"], [Shard(0)], shape=(8,), stride=(1,))
    (finding,) = sv.layout(odd).findings
    assert "is 5, where its placements give 2" in finding.message


def test_fsdp1_says_that_it_is_unknown():
    from torch.distributed.fsdp import FullyShardedDataParallel

    with as_rank(0, 4):
        model = FullyShardedDataParallel(nn.Linear(8, 8), device_id=torch.device("cpu"))
        (finding,) = sv.layout(model).findings
    assert (finding.code, finding.severity) == ("unknown", "warning")
    assert "FSDP1" in finding.message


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
