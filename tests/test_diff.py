import gc
import weakref

import jax
import pytest
import torch
import torchax
from hypothesis import given
from hypothesis import strategies as st

import shardviz as sv
from support import SMOLLM, Drawn, arrays, jax_mesh, put, tiles_by_jax


def kinds(before, after):
    return [(change.name, change.kind) for change in sv.diff(before, after).changes]


@given(arrays(ranks=(1, 2)), st.data())
def test_a_diff_is_empty_exactly_when_jaxs_tiles_agree(array, data):
    other = data.draw(st.one_of(st.just(array), arrays(ranks=(array.ndim,))))
    a, b = (
        put((120,) * array.ndim, *x.sharding.spec, mesh=x.sharding.mesh) for x in (array, other)
    )
    assert bool(sv.diff(a, b)) == (tiles_by_jax(a) != tiles_by_jax(b))


def test_spelling_makes_no_difference():
    assert kinds(put((8,), ("data", "model")), put((8,), "x", mesh=jax_mesh(x=8))) == []
    assert kinds(jax.numpy.ones(8), put((8,), "x", mesh=jax_mesh(x=1))) == []
    assert "No change" in str(sv.diff(put((8, 8), "data"), put((8, 8), "data", None)))


def test_every_kind_of_change():
    x, y = put((8,)), put((8,))
    before = {"a": x, "b": x, "c": put((8,)), "d": put((8,)), "e": put((8,)), "f": put((8,))}
    after = {"a": x, "b": put((8,)), "c": y, "d": y, "e": put((4,)), "new": put((8,))}
    before["g"], after["g"] = put((8,)), put((8,), dtype="int8")
    assert dict(kinds(before, after)) == {
        **{"b": "untied", "d": "tied", "e": "reshaped", "new": "added"},
        **{"g": "cast", "f": "removed"},
    }
    assert sv.diff(before, after).figure().axes[0].texts


def test_an_emptied_tree():
    assert "1 removed" in str(sv.diff({"w": put((8,))}, {}))


def test_grids_stand_side_by_side_with_each_devices_change(tmp_path):
    sv.layout({"w": put((8, 8), "data", "model")}).save(tmp_path / "baseline.json")
    view = Drawn(sv.diff(tmp_path / "baseline.json", {"w": jax.numpy.ones((8, 8))}).to_html())
    assert [len(grid[0]) for grid in view.grids["small"]] == [2, 1]
    assert view.grids["cards"][0][0][0][:2] == [
        ["CPU 0", "256 B", "+224 B"],
        ["CPU 1", "0 B", "−32 B"],
    ]


def test_watch_keeps_nothing_alive_and_lets_errors_through(capsys):
    tree = {"w": put((8,), "model")}
    old = weakref.ref(tree["w"])
    with pytest.raises(ZeroDivisionError), sv.watch(tree) as watched:  # noqa: PT012
        tree["w"] = put((8,), "data")
        assert old() is None
        _ = 1 / 0
    new = weakref.ref(tree["w"])
    del tree
    gc.collect()
    assert new() is None
    assert [change.name for change in watched.diff.changes] == ["w"]
    assert "1 moved" in capsys.readouterr().out


@pytest.mark.filterwarnings("ignore:.*copying from a non-meta")  # torchax tensors report is_meta
def test_writes_to_a_real_model():
    mesh = sv.Mesh({"data": 2, "model": 4}, sv.ParallelSharder(fsdp="data", tensor="model"))
    model = mesh.load_pretrained(SMOLLM, num_hidden_layers=2)
    weights = {name: torch.ones(t.shape, dtype=t.dtype) for name, t in model.state_dict().items()}
    with torchax.default_env(), torch.no_grad():
        with sv.watch(model) as slice_copy:
            model.lm_head.weight[0, :].copy_(weights["model.norm.weight"].to("jax"))
        with sv.watch(model) as kept, sv.keep_sharding():
            model.load_state_dict(weights)
        with sv.watch(model) as bare:
            model.load_state_dict(weights)
    assert (slice_copy.diff.changes, kept.diff.changes) == ([], [])
    assert [c.name for c in bare.diff.changes] == list(dict(model.named_parameters()))
    assert {change.after.placement.device_count for change in bare.diff.changes} == {1}
    assert "one-device" in [finding.code for finding in bare.diff.findings]
