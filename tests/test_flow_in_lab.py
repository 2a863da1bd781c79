"""A flow's view in a real JupyterLab."""

import pytest
from playwright.sync_api import expect

SETUP = """
import jax, shardviz as sv
sv.ensure_devices(8)
mesh = sv.Mesh({"data": 2, "model": 4}).jax_mesh
def array(shape, *spec):
    return jax.ShapeDtypeStruct(shape, "float32", sharding=jax.NamedSharding(mesh, jax.P(*spec)))
def mlp(w, x):
    h = jax.nn.gelu(x @ w["up"])
    return ((h @ w["down"]) ** 2).sum()
w = {"up": array((64, 256), "data", "model"), "down": array((256, 64), "model", "data")}
sv.layout(w)
"""
FLOW = 'sv.flow(mlp, w, array((4096, 64), "data"), grad=sv.grad, chip="v5e")'
KINDS = """
def moves(a):
    a = jax.lax.all_to_all(a, "model", 1, 0, tiled=True)
    a = jax.lax.ppermute(a, "model", [(i, (i + 1) % 4) for i in range(4)])
    a = jax.lax.all_gather(a, "model", axis=1, tiled=True)
    return jax.lax.psum(jax.lax.psum_scatter(a, "model", tiled=True), "data")
specs = dict(in_specs=jax.P("model", "data"), out_specs=jax.P("model"))
sv.flow(jax.shard_map(moves, mesh=mesh, **specs), array((16, 16), "model", "data"))
"""


@pytest.fixture(scope="module")
def tab(jupyterlab, browser):
    tab = jupyterlab.open(browser, [SETUP, FLOW, KINDS], width=1366, height=4000)
    tab.run_all()
    return tab


@pytest.fixture
def views(tab):
    yield tab.page.locator(".shardviz:has(.sv-flow)")
    assert (tab.errors, tab.outside) == ([], [])


def test_the_controls_narrow_the_steps(views):
    view = views.first
    rows, moves = view.locator(".sv-row:visible"), view.locator(".sv-tinted:visible")
    everything = rows.count()
    expect(moves).to_have_count(6)
    view.get_by_role("button", name="backward", exact=True).first.click()
    expect(moves).to_have_count(2)
    view.get_by_label("only where data moves").check()
    expect(rows).to_have_count(4)
    view.get_by_label("filter steps").fill("w.down")
    expect(moves).to_have_count(1)
    view.get_by_label("filter steps").fill("")
    view.get_by_label("only where data moves").uncheck()
    view.get_by_role("button", name="both").click()
    expect(rows).to_have_count(everything)


@pytest.mark.parametrize(
    ("kind", "pieces"),
    [
        ("all-to-all", 4),
        ("collective-permute", 1),
        ("all-gather", 4),
        ("reduce-scatter", 4),
        ("all-reduce", 2),
    ],
)
def test_each_collective_opens_and_plays(views, kind, pieces):
    row = views.last.locator(".sv-tinted", has=views.page.locator(".sv-move", has_text=kind))
    row.locator("summary").click()
    expect(row.locator(".sv-devices table")).to_have_count(16)
    flying = row.locator(".sv-play").evaluate(
        "(button) => (button.click(), button.closest('.sv-exchange').querySelectorAll('i').length)"
    )
    assert flying >= 8 * pieces
    expect(row.locator(".sv-exchange i")).to_have_count(0)


@pytest.mark.parametrize("width", [1366, 820, 560])
def test_no_step_overflows(tab, views, width):
    tab.page.set_viewport_size({"width": width, "height": 4000})
    scroller = views.first.locator(".sv-scroll")
    assert scroller.evaluate("(box) => box.scrollWidth - box.clientWidth") <= 1
