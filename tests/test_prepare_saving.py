"""A prepared model is saved and resumed, also from two processes."""

import gc
import io

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers as hf

import shardviz as sv
from scripts import assert_same_state, made, text, train
from shardviz._torch.prepare.tensors import host_copies
from support import llama

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


@pytest.mark.parametrize("name", ["llama", "mixtral"])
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


@pytest.mark.parametrize("name", ["llama", "mixtral", "t5"])
def test_the_files_are_those_of_the_cpu(mesh, tmp_path, name):
    for side, model in {"cpu": made(name), "mesh": mesh.prepare(made(name))}.items():
        state = model.state_dict(keep_vars=True)
        model.save_pretrained(tmp_path / side, state_dict=state, max_shard_size="30KB")
    expected, found = (
        {p.name: p.read_bytes() for p in (tmp_path / side).iterdir()} for side in ("cpu", "mesh")
    )
    assert found == expected


def test_a_view_lies_in_its_bases_memory(mesh):
    def seen(weight):
        views = weight.detach(), weight.view(-1)[-1], weight[3:], weight.T[2], weight[5].clone()
        is_shared = [
            v.untyped_storage().data_ptr() == weight.untyped_storage().data_ptr() for v in views
        ]
        starts = [view.data_ptr() - weight.data_ptr() for view in views[:-1]]
        return is_shared, starts, safetensors.torch.save({"a": weight[:3], "b": weight[3:]})

    model = llama()
    expected = seen(model.lm_head.weight.data)
    assert seen(mesh.prepare(model).lm_head.weight.data) == expected


def test_a_step_frees_a_weights_copy_on_the_host(mesh):
    model = torch.nn.Linear(8, 8)
    model, optimizer = mesh.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    model.weight.data_ptr()
    _, storage = host_copies._copies[id(model.weight.jax())]
    model(torch.ones(2, 8)).sum().backward()
    assert storage() is not None
    optimizer.step()
    assert storage() is None


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_a_save_holds_one_file_at_a_time_and_fails_whole(mesh, tmp_path, monkeypatch, name):
    gc.collect()  # other tests' models
    model, theirs, held = mesh.prepare(made(name)), hf.modeling_utils.safe_save_file, []
    model.save_pretrained(tmp_path)
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}

    def saving(part, path, **options):
        if len(held) == fails_at:
            raise OSError("No space left on device")
        theirs(part, path, **options)
        on_host = (storage() for _, storage in list(host_copies._copies.values()))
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
