import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given

import shardviz as sv
from shardviz._inspect.folding import fold
from support import Drawn, arrays, jax_mesh, names_in_layers, only, planned, put, run_python


def stack(layers, **sizes):
    return {
        f"layers.{i}.{part}.weight": planned((8192, 8192), *sizes, **sizes)
        for i in range(layers)
        for part in ("k_proj", "v_proj")
    }


def test_layers_fold_and_the_odd_one_stands_out():
    tree = stack(12, x=2, y=4)
    assert re.search(r"layers.0–11 12 identical layers\n  {k,v}_proj.*×24", str(sv.layout(tree)))
    tree["layers.7.k_proj.weight"] = planned((8192, 8192), "y", x=2, y=4)
    printed = str(sv.layout(tree))
    assert "12 layers, not all alike" in printed
    assert re.search(r"layers.{0–6,8–11}.k_proj.weight .*×11", printed)
    assert "layers.7.k_proj.weight (! layout differs)" in printed


def test_a_tick_names_a_layer_that_lies_unlike_the_rest(capsys):
    tree = stack(12, x=2, y=4) | {
        "layers.7.k_proj.weight": planned((8192, 8192), "y", "x", x=2, y=4)
    }
    sv.show(tree, match="v_proj")
    assert "but other layers are unlike layers.7.k_proj.weight" in capsys.readouterr().out


@given(names_in_layers())
def test_folding_loses_nothing_and_joins_only_like_tensors(tree):
    tensors = sv.layout(tree)
    folds = [f for s in fold(list(tensors.values()), lambda t: t.shape) for f in s.folds]
    assert sorted(t.name for f in folds for t in f.items) == sorted(tensors)
    assert all(len({tensor.shape for tensor in each.items}) == 1 for each in folds)


@given(arrays(ranks=(3, 4, 5)))
def test_panels_hide_no_tile(array):
    (grid,) = Drawn(sv.layout(array).to_html()).grids["large"]
    drawn = [cell[1] for panel in grid for row in panel for cell in row]
    ranges = (", ".join(f"{a}:{b}" for a, b in tile.index) for tile in only(array).tiles())
    assert drawn == [f"[{index}]" for index in ranges]


def test_replication_is_plain():
    view = Drawn(sv.layout({"all": put((8,)), "half": put((8,), "model")}).to_html())
    assert view.grids["small"] == [[[[["all 8"]]]], [[[["0,4"], ["1,5"], ["2,6"], ["3,7"]]]]]
    assert "stored 8 times" in view.text


def test_memory_map_follows_the_mesh_and_lists_other_devices():
    mesh = jax_mesh([3, 1, 2, 0], a=2, b=2)
    stray = jax.device_put(np.ones(4, np.int8), jax.devices()[6])
    main, others = Drawn(sv.layout([put((8,), "a", mesh=mesh), stray]).to_html()).grids["cards"]
    assert [[cell[0] for cell in row] for row in main[0]] == [
        ["CPU 3", "CPU 1"],
        ["CPU 2", "CPU 0"],
    ]
    assert others == [[[["CPU 6", "4 B"]]]]


def test_only_a_lone_tensor_opens_at_once():
    assert "<details open>" in sv.layout(put((8,))).to_html()
    assert "<details open>" not in sv.layout([put((8,)), put((4,))]).to_html()


@pytest.mark.parametrize(
    "sizes", [{"x": 256}, {"x": 32, "y": 8}, {"x": 1024, "y": 8}, {"x": 128, "y": 64}]
)
def test_large_meshes_stay_small_and_say_what_is_left_out(sizes):
    html = sv.layout(stack(128, **sizes)).to_html()
    assert len(html) < 100_000
    assert re.search(r"[\d,]+ of [\d,]+ tiles left out", html)


@pytest.mark.parametrize("mesh", ["data=1024,model=8", "data=128,model=64", "dp=16,fsdp=64,tp=8"])
def test_a_training_plan_on_8192_devices_stays_small(mesh):
    assert len(sv.plan("llama-405b", mesh, optimizer="adam").to_html().encode()) < 300_000


def test_fifty_thousand_experts_fold_into_one_row():
    names = (f"layers.{i}.experts.{j}.weight" for i in range(50) for j in range(1000))
    sharding = planned((8, 8), "x", x=8).sharding
    tree = {name: jax.ShapeDtypeStruct((8, 8), np.int8, sharding=sharding) for name in names}
    assert re.search(r"experts.0–999.weight .*×50,000", str(sv.layout(tree)))


def test_rows_that_do_not_fold_are_capped():
    printed = str(sv.layout({f"t{n}x": np.ones(n) for n in range(1000)}))
    assert "700 smaller rows (700 tensors) are left out" in printed
    assert "t999x" in printed


def test_users_text_stays_text(capsys):
    name = '<img src=x onerror="alert(1)">&amp;$a$\x1b[2J'
    array = put((8,), "<u>", mesh=jax_mesh(**{"<u>": 8}))
    layout = sv.layout({name: array, "<s>": array, "b": put((2,))})
    view = Drawn(layout.to_html())
    assert not view.tags & {"img", "u", "s"}
    assert name.replace("\x1b", r"\x1b") in view.text
    sv.show(layout, title="\x07")
    assert not {"\x1b", "\x07"} & set(capsys.readouterr().out)
    texts = [text.get_text() for text in sv.layout({r"$\bad{$": array}).figure().axes[0].texts]
    assert r"$\bad{$" in texts


@pytest.mark.parametrize("match", ["K_PROJ", "*.k_*", re.compile(r"\d\.k")])
def test_match(capsys, match):
    sv.show(stack(3, x=2), match=match, title="Keys")
    printed = capsys.readouterr().out
    assert printed.startswith("Keys: 3 of 6 tensors")
    assert "v_proj" not in printed


def test_match_of_nothing():
    with pytest.raises(ValueError, match=r"matches 'zzz'.*layers\.0\.k_proj"):
        sv.show(stack(3, x=2), match="zzz")


def test_same_input_gives_the_same_bytes_in_any_process(tmp_path):
    code = """
        import hashlib, pathlib, numpy as np, shardviz as sv
        sv.ensure_devices(8)
        tree = {f"h.{i}.{p}_proj": np.ones((8, 8), "int8") for i in range(5) for p in "qkv"}
        for suffix in ("html", "png", "svg", "csv", "json"):
            sv.layout(sv.Mesh.fsdp_mesh().shard_model(tree)).save(f"a.{suffix}")
            print(hashlib.sha1(pathlib.Path(f"a.{suffix}").read_bytes()).hexdigest())
    """
    first, second = (run_python(code, tmp_path, PYTHONHASHSEED=seed) for seed in "12")
    assert first == second


def test_a_terminal_without_unicode():
    code = "import shardviz as sv, jax; sv.show(jax.numpy.ones((2, 2)))"
    assert "CPU 0" in run_python(code, PYTHONIOENCODING="ascii")


def test_a_device_has_one_figure_on_its_card_and_in_a_warning():
    layout = sv.layout(
        {"w": put((512, 512), "data", "model"), "odd": jnp.ones((512, 256)), "b": put((600,))}
    )
    (uneven,) = (finding for finding in layout.findings if finding.code == "uneven")
    assert f"It has {layout.max_device_nbytes / 1024:.1f} KiB" in uneven.detail


def test_an_opened_row_draws_all_16_tiles():
    html = sv.layout({"w": planned((64, 64), "x", x=16)}).to_html()
    assert all(f"[{4 * i}:{4 * i + 4}, 0:64]" in html for i in range(16))


def test_folded_names_in_a_list_read_as_one():
    tree = {"w": put((64, 64), "data"), **{f"{i}.weight": jnp.ones((64, 64)) for i in (0, 2)}}
    with pytest.raises(sv.ShardingError, match=r"\{0,2\}\.weight"):
        sv.check(tree)


def test_autodiff_names_every_array_that_lost_its_split():
    names = [f"transformer.encoder.{part}.projection" for part in ("first", "second", "third")]
    params = {name: put((8, 8 * (i + 1)), "data") for i, name in enumerate(names)}
    table = sv.autodiff(
        lambda p: sum(jnp.sin(p[n]).sum() for n in names[:2]) + p[names[2]].sum(), params
    )
    assert names[2] in table.findings[0].detail
    assert names[0] not in table.findings[0].detail
    assert names[2] in Drawn(table.to_html()).text


def test_gradients_in_a_tree_are_not_counted_as_weights():
    params = {"w": put((64, 64), "data", "model")}
    tree = {
        "params": params,
        "grads": {"w": 2 * params["w"]},
        "state": optax.adam(1.0).init(params),
    }
    text = str(sv.layout(tree))
    assert "weights 2.0 KiB" in text
    assert "gradients 2.0 KiB" in text
