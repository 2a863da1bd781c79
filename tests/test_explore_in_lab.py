"""Drives the explorer in a real JupyterLab."""

import nbformat
from playwright.sync_api import expect

SOON = {"timeout": 60_000}


def test_choosing_a_mesh_and_opening_the_notebook_without_a_kernel(jupyterlab, browser):
    cell = 'import shardviz as sv\nsv.explore("llama-3.1-70b", "data=32, model=8", chip="v5e")'
    tab = jupyterlab.open(browser, [cell], height=2400)
    tab.run_all()
    page = tab.page
    live = page.locator(".shardviz-explorer")
    verdict = live.locator(".shardviz-results .sv-verdict")
    expect(live).to_contain_text("the job is unchecked", **SOON)
    expect(page.locator(".shardviz-still")).to_be_hidden()

    live.get_by_role("button", name="train").click()
    expect(live.get_by_text("Working…")).to_be_visible()
    expect(verdict).to_contain_text("Fits", **SOON)
    expect(live.get_by_text("Working…")).to_be_hidden()
    expect(live.locator("svg")).to_have_count(2)
    live.get_by_role("button", name="data=64 × model=4").click()
    expect(live.locator(".shardviz-row .mod-primary")).to_have_text("data=64 × model=4")

    batch = live.get_by_label("sequences")
    batch.fill("many")
    batch.press("Enter")
    expect(live.get_by_text("Nothing is planned")).to_be_visible()
    expect(verdict).to_have_count(0)
    expect(batch).to_have_css("box-shadow", "rgb(217, 69, 58) 0px 0px 0px 2px")
    batch.fill("1,024")
    batch.press("Enter")
    expect(verdict).to_contain_text("Fits", **SOON)

    page.set_viewport_size({"width": 640, "height": 2400})
    page.wait_for_timeout(500)
    cut_off = """(root) => [...root.querySelectorAll("b, small, svg, input, select, .sv-bar")]
        .filter((e) => e.getBoundingClientRect().right > root.getBoundingClientRect().right + 1)
        .map((e) => e.outerHTML)"""
    assert live.evaluate(cut_off) == []
    assert (tab.errors, tab.outside) == ([], [])

    figures = verdict.text_content()
    saved = page.evaluate("() => jupyterapp.shell.currentWidget.model.toJSON().cells[0]")
    reopened = jupyterlab.open(browser, [nbformat.from_dict(saved)]).page
    expect(reopened.locator(".shardviz-still .sv-verdict")).to_have_text(figures, **SOON)
    reopened.wait_for_timeout(2000)
    expect(reopened.get_by_text("Error displaying widget")).to_be_hidden()


def test_filters_outlast_a_redraw(jupyterlab, browser):
    cell = 'import shardviz as sv\nsv.explore("llama-3.1-70b", chip="v5e", optimizer="adam")'
    tab = jupyterlab.open(browser, [cell], height=3000)
    tab.run_all()
    page = tab.page
    diff, view = (page.locator(".shardviz-explorer .shardviz-live").nth(i) for i in (0, -1))
    expect(view).to_contain_text("It doesn't fit", **SOON)
    view.get_by_role("searchbox").fill("layers.3.mlp.down_proj")
    page.get_by_text("Compare with a pinned plan").click()
    page.get_by_role("button", name="pin to compare").click()
    page.get_by_label("devices").select_option("256")
    expect(view).to_contain_text("mesh data=64 × model=4", **SOON)
    assert diff.bounding_box()["height"] < 1200
    diff.get_by_role("searchbox").fill("down_proj")
    page.get_by_role("button", name="data=32 × model=8").click()
    expect(view).to_contain_text("mesh data=32 × model=8")
    expect(view.get_by_role("searchbox")).to_have_value("layers.3.mlp.down_proj")
    expect(diff.locator(".sv-row:visible")).to_have_count(1)
    view.locator(".sv-dots td").first.hover()
    expect(view.locator(".sv-small .sv-lit:visible").first).to_be_visible()
    assert (tab.errors, tab.outside) == ([], [])
