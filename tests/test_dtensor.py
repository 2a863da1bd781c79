"""DTensors are read as torch itself lays them out."""

import math
import random

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import shardviz as sv
from ranks import as_rank, codes, fix, held_by, shard, wide
from support import Drawn, only, sweep

pytestmark = pytest.mark.filterwarnings("ignore")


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


def test_fsdp2_over_tensor_parallelism_with_gradients_and_state(grid):
    model = wide()
    with sv.watch(model) as watched:
        shard(model, grid)
    assert {change.kind for change in watched.diff.changes} == {"moved"}
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    model(tokens := torch.ones(2, 4, dtype=torch.long), labels=tokens).loss.backward()
    optimizer.step()
    layout = sv.layout({"model": model, "optimizer": optimizer})
    assert [f.code for f in layout.findings] == ["mesh-slice"]  # the norms and the embeddings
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
    for view in (layouts[2], sv.diff(layouts[1], layouts[2])):
        assert "to be reduced by max over a" in str(view)
    assert "to be reduced by 3-norm over a" in str(layouts[-1])


def test_a_part_that_contradicts_its_placements_is_unknown(grid):
    odd = DTensor.from_local(torch.ones(5), grid["tp"], [Shard(0)], shape=(8,), stride=(1,))
    (finding,) = sv.layout(odd).findings
    assert "is 5, where its placements give 2" in finding.message


def test_fsdp1_says_that_it_is_unknown():
    from torch.distributed.fsdp import FullyShardedDataParallel

    with as_rank(0, 4):
        model = FullyShardedDataParallel(nn.Linear(8, 8), device_id=torch.device("cpu"))
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.ones(2, 8)).sum().backward()
        optimizer.step()
        (finding,) = sv.layout([model, optimizer]).findings
    assert sum("grad" in name or "exp_avg" in name for name in finding.names) == 3
    assert (finding.code, finding.severity) == ("unknown", "warning")
    assert "FSDP1" in finding.message
