"""What is wrong with a model of DTensors is found, and its fix in torch's terms works."""

import peft
import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shardviz as sv
from ranks import codes, fix, plan_for, shard, wide
from shardviz._inspect.compat.torch_distributed import _fsdp_groups, _fsdp_parameters
from support import llama

pytestmark = pytest.mark.filterwarnings("ignore")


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


def bytes_in_fsdp(model):
    """Of the storages that this rank holds for the model's weights and unreduced gradients."""
    storages = {}
    for module in (m for m in model.modules() if isinstance(m, FSDPModule)):
        for each in _fsdp_parameters(module):
            whole = getattr(each, "_unsharded_param", None)
            after = getattr(each, "_sharded_post_forward_param", None)
            for tensor in (each.sharded_param, whole, after, getattr(whole, "grad", None)):
                if tensor is not None:
                    storage = getattr(tensor, "_local_tensor", tensor).untyped_storage()
                    storages[storage.data_ptr()] = storage.size()
    return sum(storages.values())


@pytest.mark.parametrize("case", ["root", "bfloat16", "in part", "with tp", "without sync"])
def test_what_fsdp2_has_gathered_is_counted(grid, case):
    model = mlp(256)
    if case == "with tp":
        parallelize_module(model, grid["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    options = {
        "bfloat16": {"mp_policy": MixedPrecisionPolicy(torch.bfloat16)},
        "in part": {"reshard_after_forward": 2},
    }
    fully_shard(model, mesh=grid["dp" if case == "with tp" else "tp"], **options.get(case, {}))
    before = sv.layout(model)
    loss = model(torch.ones(2, 256)).sum()
    if case == "without sync":
        model.set_requires_gradient_sync(False)
        loss.backward()
    after = sv.layout(model)
    assert before.max_device_nbytes < after.max_device_nbytes == bytes_in_fsdp(model)
    assert after["0.weight"] == before["0.weight"]
    assert "✓" not in str(after)
    if case != "without sync":
        exec(fix(model, "gathered"), {"model": model})
        assert sv.layout(model) == before
        loss.backward()


@pytest.mark.skipif(not hasattr(FSDPModule, "reset_iter_state"), reason="torch can't recover")
def test_the_fix_frees_what_a_failed_forward_pass_has_gathered(grid):
    model = mlp(256)
    fully_shard(model[1], mesh=grid["tp"])
    before = sv.layout(fully_shard(model, mesh=grid["tp"]))
    with pytest.raises(RuntimeError, match="shapes"):
        model(torch.ones(2, 3))
    exec(fix(model, "gathered"), {"model": model})
    assert sv.layout(model) == before
    model(torch.ones(2, 256)).sum().backward()


def test_parameters_on_a_slice_of_the_mesh_get_no_tick(grid):
    def clip(model):
        model(torch.ones(2, 4, dtype=torch.long)).logits.sum().backward()
        return nn.utils.clip_grad_norm_(model.parameters(), 1.0)

    model = shard(wide(), grid)
    layout = sv.layout(model)
    assert layout["model.norm.weight"].mesh_slice == ("dp",)
    assert 'on mesh["dp"] only' in str(layout)
    assert "✓" not in str(layout)
    (finding,) = layout.findings
    assert all("norm" in name or "embed" in name or "head" in name for name in finding.names)
    with pytest.raises((RuntimeError, ValueError, AssertionError), match="mesh"):
        clip(model)


def test_gradients_that_wait_for_hsdps_all_reduce_are_counted(grid):
    model = fully_shard(mlp(256), mesh=grid)
    before = sv.layout(model).max_device_nbytes
    model.set_requires_all_reduce(False)
    model(torch.ones(2, 256)).sum().backward()
    (group,) = _fsdp_groups(model)
    assert sv.layout(model).max_device_nbytes == before + group._partial_reduce_output.nbytes


def test_a_tied_weight_is_gathered_once(grid):
    model = nn.Sequential(nn.Embedding(128, 64), nn.Linear(64, 128, bias=False))
    model[1].weight = model[0].weight
    fully_shard([*model], mesh=grid["tp"], reshard_after_forward=False)
    fully_shard(model, mesh=grid["tp"])(torch.ones(2, dtype=torch.long))
    assert sv.layout(model).max_device_nbytes == bytes_in_fsdp(model)


def test_a_frozen_parameter_may_be_on_a_slice(grid):
    model = shard(wide(), grid)
    for parameter in model.parameters():
        parameter.requires_grad_(parameter.device_mesh.ndim == 2)
    assert "✓" in str(sv.layout(model))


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
    assert attention(*[torch.ones(2, 512)] * 3)[0].shape == (2, 512)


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


def mlp(width=64):
    return nn.Sequential(nn.Linear(width, width), nn.Linear(width, width))


@pytest.mark.parametrize("reshard", [False, 2])
def test_a_forward_pass_moves_nothing_however_its_weights_are_reached(grid, reshard):
    model = fully_shard(mlp(), mesh=grid["tp"], reshard_after_forward=reshard)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2, 64)).sum().backward()
    optimizer.step()
    optimizer.state[model[0].weight]["exp_avg"] = torch.zeros(64, 64)

    def layouts():
        shown = model[0], optimizer, [optimizer, model], dict(model.named_parameters())
        return list(map(sv.layout, shown))

    before = layouts()
    model(torch.ones(2, 64))
    for old, new in zip(before, layouts(), strict=True):
        assert dict(old) == {name: t for name, t in new.items() if t.kind != "gathered"}
    assert codes([optimizer, model]) == ["unlike-parameters"]
    model[1].weight = nn.Parameter(torch.ones(32, 64))
    assert sv.layout(model)["1.weight"].shape == (32, 64)


def test_an_optimizer_from_between_tensor_parallelism_and_fsdp(grid):
    model = parallelize_module(mlp(), grid["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    early = torch.optim.Adam(model.parameters())
    assert codes([model, early]) == []
    fully_shard(model, mesh=grid["dp"])
    assert "made before" in sv.layout([model, early]).findings[0].message
    copies = [parameter.detach().clone().requires_grad_() for parameter in model.parameters()]
    assert codes([model, torch.optim.Adam(copies)]) == []


@pytest.mark.parametrize(
    ("kind", "expected"), [(Shard(0), ["unlike-parameters"]), (Replicate(), [])]
)
def test_a_partial_gradient_is_as_large_as_a_whole_one(grid, kind, expected):
    model = nn.Linear(64, 64, bias=False)
    model.weight = nn.Parameter(distribute_tensor(model.weight, grid["tp"], [kind]))
    model.weight.grad = DTensor.from_local(torch.ones(64, 64), grid["tp"], [Partial()])
    assert codes(model) == expected


@pytest.mark.parametrize("place", ["0.weight", "extra", "more.extra"])
def test_a_parameter_that_no_further_call_can_take(grid, tmp_path, place):
    def with_parameter(model):
        path, _, name = place.rpartition(".")
        model.get_submodule(path).register_parameter(name, nn.Parameter(torch.ones(64, 64)))
        return model

    late, fresh = (mlp() for _ in range(2))
    late.more, fresh.more = nn.ParameterDict(), nn.ParameterDict()
    sv.layout(with_parameter(fully_shard(late, mesh=grid["dp"]))).save(tmp_path / "a.json")
    assert "on a fresh model" in fix(sv.load(tmp_path / "a.json"), "outside-fsdp")
    exec(fix(late, "outside-fsdp"), {"model": with_parameter(fresh), "mesh": grid})
    assert codes(fresh) == []


def test_a_fix_shards_a_module_that_is_called(grid):
    class Shifted(nn.Module):
        def forward(self, x):
            return x + self.shifts[0]

    model = fully_shard(nn.Sequential(Shifted(), nn.Linear(8, 8)), mesh=grid["dp"])
    model[0].shifts = nn.ParameterList([torch.ones(8)])
    run_fix(model, "outside-fsdp", grid)
    assert codes(model) == []
    assert model(torch.ones(2, 8)).shape == (2, 8)


def test_the_fix_for_many_adapters_is_short(grid):
    model = peft.get_peft_model(
        fully_shard(wide(num_hidden_layers=12), mesh=grid["dp"]),
        peft.LoraConfig(target_modules="all-linear"),
    )
    code = fix(model, "outside-fsdp")
    assert len(code) < 900
    exec(code, {"model": model, "mesh": grid})
    assert "outside-fsdp" not in codes(model)
