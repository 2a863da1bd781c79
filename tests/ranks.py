"""Fake ranks, and models that are sharded over them."""

import contextlib

import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing._internal.distributed.fake_pg import FakeStore

import shardviz as sv
from support import llama


@contextlib.contextmanager
def as_rank(rank, world):
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world)
    try:
        yield
    finally:
        dist.destroy_process_group()


def held_by(rank, tensor, whole):
    """The elements that a layout says a rank has."""
    own = (tile.index for tile in tensor.tiles() if rank in tile.devices)
    return sorted(
        x for index in own for x in whole[tuple(slice(*i) for i in index)].flatten().tolist()
    )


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
