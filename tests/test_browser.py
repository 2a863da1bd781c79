import jax
import nbformat
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from playwright.sync_api import expect

import shardviz as sv
from lab import Tab
from shardviz._core.placement import DeviceMesh, Placement
from shardviz._core.snapshot import Snapshot
from shardviz._inspect.folding import fold
from shardviz._inspect.program_totals import like_buffers
from support import llama, names_in_layers, planned

TREE = """
import jax, numpy as np, shardviz as sv
from jax.sharding import PartitionSpec as P
sv.ensure_devices(8)
shapes = {"attn.weight": (8, 8), "mlp.weight": (8, 64), "norm.weight": (8,)}
tree = {f"layers.{i}.{k}": np.ones(v, "float32") for i in range(12) for k, v in shapes.items()}
tree["z $a$ <b>"] = np.ones(8, "float32")
mesh = sv.Mesh({"data": 2, "model": 4}, lambda _, s: P("data", "model") if s.ndim > 1 else P())
tree = mesh.shard_model(tree)
"""


@pytest.fixture(scope="module")
def tab(jupyterlab, browser):
    cells = [TREE, "sv.show(tree)", "sv.layout(tree)", "jax.jit(sv.show)(tree['z $a$ <b>'])"]
    tab = jupyterlab.open(browser, cells, height=2600)
    tab.run_all()
    return tab


@pytest.fixture
def views(tab):
    yield tab.page.locator(".shardviz")
    assert (tab.errors, tab.outside) == ([], [])


def names(view):
    return view.locator(".sv-row:visible > tr:first-child .sv-code")


def test_each_cell_draws_one_view(tab, views):
    expect(views).to_have_count(3)
    counts = [cell.locator(".shardviz").count() for cell in tab.page.locator(".jp-CodeCell").all()]
    assert counts[:4] == [0, 1, 1, 1]
    expect(names(views.first)).to_have_text(
        ["attn.weight", "mlp.weight", "norm.weight", "z $a$ <b>"]
    )


def test_filter_searches_folded_names_in_its_own_view(views):
    box = views.first.get_by_role("searchbox")
    box.press_sequentially("layers.11.MLP")
    expect(names(views.first)).to_have_text(["mlp.weight"])
    expect(names(views.nth(1))).to_have_count(4)
    box.fill("layers.12.")
    expect(views.first.get_by_role("status")).to_have_text("0 of 4 rows")
    box.fill("")
    expect(names(views.first)).to_have_count(4)


def test_hover_lights_a_devices_shards(views):
    views.first.locator(".sv-cards td", has_text="CPU 5").hover()
    expect(views.first.locator(".sv-small .sv-lit")).to_have_text(["5", "5", "all 8", "all 8"])
    expect(views.nth(1).locator(".sv-lit")).to_have_count(0)
    views.first.locator(".sv-header").hover()
    expect(views.first.locator(".sv-lit")).to_have_count(0)


def test_sort_and_colour(views):
    view, tile = views.nth(1), views.nth(1).locator(".sv-small td").first
    view.get_by_role("button", name="size").click()
    expect(names(view).first).to_have_text("mlp.weight")
    view.get_by_role("button", name="model order").click()
    expect(names(view).first).to_have_text("attn.weight")
    expect(tile).to_have_css("background-color", "rgb(127, 177, 227)")
    view.get_by_role("button", name="bytes").click()
    expect(tile).not_to_have_css("background-color", "rgb(127, 177, 227)")


def test_keyboard(tab, views):
    view, keys = views.first, tab.page.keyboard
    view.locator(".sv-cards td").first.focus()
    keys.press("ArrowDown")
    keys.press("ArrowRight")
    expect(view.locator(".sv-small .sv-lit").first).to_have_text("5")
    view.locator(".sv-heading [role=button]").press("Enter")
    expect(names(view)).to_have_count(1)
    keys.press("Enter")
    keys.press("Tab")
    keys.press("Enter")
    expect(view.get_by_text("[4:8, 2:4]")).to_be_visible()


def large_layout():
    shape = (1024, 1024)
    sizes = {"data": 32, "model": 8}
    return sv.layout(
        {
            "model.layers.self_attn.q_proj.weight": planned(shape, "model", "data", **sizes),
            "half": planned(shape, None, "model", **sizes),
        }
    )


def test_untrusted_notebook_is_readable(jupyterlab, browser):
    output = nbformat.v4.new_output("display_data", {"text/html": large_layout().to_html()})
    tab = jupyterlab.open(browser, [nbformat.v4.new_code_cell("", outputs=[output])])
    view = tab.page.locator(".shardviz")
    view.locator("summary").first.click()
    assert view.locator("style, script").count() == 0
    tile = view.locator("td[style]", has_text="[0:128, 0:32]")
    expect(tile).to_be_visible()
    expect(tile).not_to_have_css("background-color", "rgba(0, 0, 0, 0)")
    expect(view.locator(".sv-controls")).to_be_hidden()


@pytest.mark.parametrize("scripts", [True, False])
def test_saved_file_is_offline_and_fits_a_narrow_column(browser, tmp_path, scripts):
    large_layout().save(tmp_path / "a.html")
    tab = Tab(browser, width=700, java_script_enabled=scripts)
    tab.page.goto((tmp_path / "a.html").as_uri())
    tab.page.locator("summary").first.click()
    expect(tab.page.get_by_text("[0:128, 0:32]")).to_be_visible()
    assert tab.page.locator(".sv-table").bounding_box()["width"] <= 660
    assert tab.page.get_by_role("searchbox").is_visible() == scripts
    if scripts:
        tab.page.locator(".sv-dots td[title^='device 9:']").hover()
        expect(tab.page.locator(".sv-large .sv-lit b")).to_have_text(
            ["device 9", "device 1,9,…,249"]
        )
        rules = """[...document.styleSheets[0].cssRules].flatMap(
            (rule) => rule.selectorText ?? [...rule.cssRules].map((r) => r.selectorText))"""
        assert all(".shardviz" in selector for selector in tab.page.evaluate(rules))
    assert (tab.errors, tab.outside) == ([], [])


@pytest.fixture(scope="module")
def page(browser):
    return Tab(browser).page


FILTER = """(names) => names.map((name) => {
    const box = document.querySelector("[type=search]");
    box.value = name;
    box.dispatchEvent(new Event("input", {bubbles: true}));
    return [...document.querySelectorAll(".sv-row")].map((row) => !row.hidden);
})"""


@settings(max_examples=30)
@given(names_in_layers())
def test_the_scripts_filter_finds_a_name_in_the_rows_that_hold_it(page, tree):
    # Between marks, a name is no piece of another, nor of a row's own text unless it is that row's.
    tree = {f"<.{name}.>": array for name, array in tree.items()} | {"<y>": np.ones(3)}
    tensors = list(sv.layout(tree).values())
    rows = [each for section in fold(tensors, lambda t: t.shape) for each in section.folds]
    names = [*tree, *(name.replace("1", "3") for name in tree)]
    page.set_content(sv.layout(tree).to_html())
    assert page.evaluate(FILTER, names) == [
        [name in {tensor.name for tensor in row.items} for row in rows] for name in names
    ]


@settings(max_examples=30)
@given(st.sets(st.integers(0, 23), min_size=1))
def test_the_script_lights_exactly_the_devices_of_a_tile(page, ids):
    everywhere = DeviceMesh.of_sizes({"x": 24})
    some = DeviceMesh((("y", len(ids)),), sorted(ids))
    tensors = (
        sv.TensorLayout("large", (24, 64), "int8", 1, Placement(everywhere, (("x",), ()))),
        sv.TensorLayout("copied", (1,), "int8", 1, Placement(some, ((),))),
    )
    page.set_content(sv.Layout(Snapshot("Tensors", tensors)).to_html())
    page.locator(".sv-small td").last.dispatch_event("mouseover")
    lit = page.locator(".sv-dots .sv-lit").evaluate_all("(cells) => cells.map((c) => c.title)")
    assert [title.partition(":")[0] for title in lit] == [f"device {n}" for n in sorted(ids)]


def test_arrow_keys_stay_in_the_view_and_shortcuts_reach_the_notebook(jupyterlab, browser):
    tab = jupyterlab.open(browser, [TREE + "sv.show(tree)", "1"], height=2000)
    tab.run_all()
    keys, card = tab.page.keyboard, tab.page.locator(".sv-cards td").first
    notebook = "jupyterapp.shell.currentWidget"
    for start in (card, tab.page.get_by_role("searchbox").last, tab.page.locator("summary").last):
        start.focus()
        for key in ("ArrowUp", "ArrowDown", "ArrowDown", "ArrowDown", "ArrowLeft"):
            keys.press(key)
        assert tab.page.evaluate("() => !!document.activeElement.closest('.shardviz')")

    card.focus()
    assert tab.page.evaluate(f"{notebook}.context.model.dirty")
    keys.press("Control+s")
    tab.page.wait_for_function(f"!{notebook}.context.model.dirty")
    card.focus()
    keys.press("Shift+Enter")
    tab.page.wait_for_function(f"{notebook}.model.cells.get(0).executionCount === 3")
    assert tab.errors == []


def test_an_untrusted_view_beside_a_trusted_one_has_no_dead_controls(jupyterlab, browser):
    output = nbformat.v4.new_output("display_data", {"text/html": large_layout().to_html()})
    cells = [nbformat.v4.new_code_cell("", outputs=[output])]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), jupyterlab.folder / "untrusted.ipynb")
    tab = jupyterlab.open(browser, [TREE + "sv.show(tree)"], width=2000, height=1600)
    tab.run_all()
    options = {"path": "untrusted.ipynb", "kernel": {"name": "python3"}}
    tab.command("docmanager:open", **options, options={"mode": "split-right"})
    view = tab.page.locator(".shardviz", has_text="half")
    view.locator("summary").first.click()
    view.locator("td[style]", has_text="[0:128, 0:32]").hover()
    view.locator(".sv-row").last.click()
    expect(view.locator(".sv-controls")).to_be_hidden()
    expect(tab.page.locator(".sv-controls:visible")).to_have_count(1)
    assert tab.errors == []


def test_the_device_with_the_focus_is_named_on_a_large_mesh(page):
    page.set_content(large_layout().to_html())
    page.locator(".sv-dots td[tabindex]").first.focus()
    page.keyboard.press("ArrowRight")
    focused = page.evaluate("document.activeElement.title")
    assert not focused.startswith("device 0:")
    expect(page.locator(".sv-focus")).to_have_text(focused)


def test_any_devices_range_can_be_asked_for(page):
    layout = large_layout()
    page.set_content(layout.to_html())
    for position, tensor in enumerate(layout.values()):
        row = page.locator(".sv-row").nth(position)
        row.locator("summary").click()
        ranges = {device: bounds for bounds, ids in tensor.tiles() for device in ids}
        for device in (0, 77, 255):
            row.get_by_label("range of device").fill(str(device))
            expected = ", ".join(f"{start}:{stop}" for start, stop in ranges[device])
            expect(row.locator("output")).to_have_text(f"[{expected}]")
        row.get_by_label("range of device").fill("256")
        expect(row.locator("output")).to_contain_text("no such device")


def test_captions_are_readable_in_the_dark(jupyterlab, browser):
    tab = jupyterlab.open(browser, [TREE + "sv.show(mesh.shard_model(np.ones((4, 8, 8))))"])
    tab.run_all()
    tab.set_theme("Dark")
    red = """(element) => {
        const pen = document.createElement("canvas").getContext("2d");
        pen.fillStyle = getComputedStyle(element).color;
        pen.fillRect(0, 0, 1, 1);
        return pen.getImageData(0, 0, 1, 1).data[0];
    }"""
    assert tab.page.locator(".shardviz caption").first.evaluate(red) > 128


@pytest.fixture(scope="module")
def traces():
    mesh = sv.Mesh({"data": 2, "model": 4})
    ids = jax.ShapeDtypeStruct((8, 16), "int32")
    sharders = sv.ParallelSharder(fsdp="data", tensor="model"), sv.ParallelSharder(tensor="model")
    return [sv.trace(llama(), ids, mesh=mesh, sharder=each, grad=True) for each in sharders]


def opened(browser, result, **options):
    tab = Tab(browser, **options)
    tab.page.set_content(result.to_html())
    return tab.page


def test_the_other_buffers_open(browser, traces):
    table = opened(browser, traces[0]).locator(".sv-table", has_text="live at the peak")
    expect(table.locator(".sv-row:visible")).to_have_count(6)
    table.get_by_role("button", name="other buffers").click()
    expect(table.locator(".sv-row:visible")).to_have_count(
        len(like_buffers(traces[0]._program.footprint.buffers))
    )


def test_a_diffs_layers_fold_in_each_table(browser, traces):
    page = opened(browser, sv.diff(*traces))
    expect(page.locator(".sv-header")).to_contain_text("traffic")
    table = page.locator(".sv-table", has_text="caused by")
    assert table.locator(".sv-nested:visible").count()
    for heading in table.locator(".sv-heading [role=button]").all():
        heading.click()
    expect(table.locator(".sv-nested:visible")).to_have_count(0)


def test_no_table_needs_sideways_scrolling_in_a_narrow_notebook(browser, traces):
    """In a window of 640 px, JupyterLab leaves an output 504."""
    plan = sv.plan("llama-3.1-70b", "data=32,model=8", optimizer="adamw")
    for result in (plan, traces[0], sv.diff(*traces)):
        boxes = opened(browser, result, width=504 + 16).locator(".sv-scroll")
        assert set(boxes.evaluate_all("boxes => boxes.map((box) => box.scrollWidth)")) == {504}
