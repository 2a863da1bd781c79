import flax.linen
import numpy as np
import pytest
import torch
import torchax
import torchax.flax
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torchax.interop import JittableModule, torch_view

import shardviz as sv
from support import compilations, llama, only, put, tiles_by_jax


@pytest.mark.parametrize(("device", "memory"), [("cpu", "host"), ("meta", "meta")])
def test_module_names_follow_the_state_dict(device, memory):
    with torch.device(device):
        model = llama()
    layout = sv.layout(model)
    assert list(layout)[:20] == list(model.state_dict())[:20]
    assert layout["lm_head.weight"].name == "model.embed_tokens.weight"
    assert layout.nbytes == sum(t.nbytes for t in [*model.parameters(), *model.buffers()])
    assert {row["memory"] for row in layout.records()} == {memory}
    assert sv.layout(model.state_dict())["lm_head.weight"].aliases == ("lm_head.weight",)


def test_attributes_cycles_and_lazy_modules():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.LazyLinear(2, bias=False))
    model.table = {"rows": [torch.ones(2)]}
    model[0].owner = model
    kinds = {name: tensor.kind for name, tensor in sv.layout(model).items()}
    assert kinds == {"0.weight": "parameter", "1.weight": "parameter", "table.rows.0": "attribute"}


def test_to_jax_is_seen_on_one_device_with_the_attribute_left_behind(env):
    model = nn.Linear(4, 4)
    model.extra = torch.ones(4)
    layout = sv.layout(model.to("jax"))
    assert layout.device_nbytes == {0: 80}
    assert layout["extra"].placement.memory == "host"


def test_torchax_jittable_module_shows_the_weights_that_it_runs():
    wrapped = JittableModule(sv.Mesh.fsdp_mesh().shard_model(llama()))
    assert sv.layout(wrapped) == sv.layout(wrapped._model)
    assert str(sv.layout(wrapped)).startswith("LlamaForCausalLM")
    wrapped.params["model.embed_tokens.weight"] = torch_view(put((256, 64), None, "model"))
    assert sv.layout(wrapped)["lm_head.weight"].shard_shape == (256, 16)


def test_torchax_flax_module(env):
    sample = torch_view(put((2, 4)))
    layout = sv.layout(torchax.flax.FlaxNNModule(env, flax.linen.Dense(8), (sample,)))
    assert layout["_params.params.kernel"].shape == (4, 8)


def test_torchax_tensor():
    array = put((8, 16), "data", "model")
    assert only(torch_view(array)).tiles() == tiles_by_jax(array)


_entries = st.one_of(
    st.integers(-8, 7),
    st.builds(slice, st.integers(0, 3), st.integers(4, 8), st.integers(1, 3)),
    st.just(slice(None)),
)


@given(_entries, _entries, st.booleans())
def test_a_view_is_drawn_where_its_source_lies(rows, columns, new_axis):
    array = put((8, 8), "data", "model")
    index = (rows, None, columns) if new_axis else (rows, columns)
    with torchax.default_env():
        view = torch_view(array)[index]
    with compilations() as compiled:
        layout = sv.layout(view)
    owner = np.zeros((8, 8), int)
    for shard in array.addressable_shards:
        owner[shard.index] = shard.device.id
    drawn = np.full(owner[index].shape, -1)
    for tile in only(layout).tiles():
        (drawn[tuple(slice(*bounds) for bounds in tile.index)],) = tile.devices
    assert not compiled
    assert (drawn == owner[index]).all()
    assert layout.device_nbytes == {d: 4 * (drawn == d).sum() for d in np.unique(drawn)}
