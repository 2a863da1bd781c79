"""What the explorer's controls say, what it draws and what its code makes never differ."""

import math
import random

import ipywidgets as widgets
import jax
import numpy as np
import pytest
import torch
from flax import nnx
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output
from jax.sharding import PartitionSpec as P

import shardviz as sv
from shardviz._core.parsing import axis_sizes
from shardviz._core.words import duration, size
from support import Drawn, llama, llama_config, sweep

# ipywidgets 7 itself uses what traitlets and ipykernel have deprecated.
pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning:(ipywidgets|traitlets|ipykernel)"
)


JOB = sv.Training(16, 64)


def parts(widget):
    """Those that are displayed, whether or not they are folded away."""
    if widget.layout.display != "none":
        yield widget
        for child in getattr(widget, "children", ()):
            yield from parts(child)


def control(explorer, label):
    if label == "kind":
        return next(w for w in parts(explorer) if isinstance(w, widgets.ToggleButtons))
    return next(w for w in parts(explorer) if getattr(w, "description", "").startswith(label))


def mesh_buttons(explorer):
    return [w for w in parts(explorer) if isinstance(w, widgets.Button) and "=" in w.description]


def text(explorer):
    for fold in (w for w in parts(explorer) if isinstance(w, widgets.Accordion)):
        fold.selected_index = 0
    return Drawn("".join(w.value for w in parts(explorer) if isinstance(w, widgets.HTML))).text


def marked(explorer):
    return [w.description for w in parts(explorer) if "shardviz-refused" in w._dom_classes]


def run_code(explorer, **namespace):
    exec(explorer.code, namespace)
    return namespace["plan"]


def set_all(explorer, **values):
    for label, value in values.items():
        control(explorer, label.replace("_", " ")).value = value


def assert_one_state(explorer, model=None):
    shown, plan = text(explorer), explorer.layout_plan
    assert "shardviz-busy" not in explorer._dom_classes
    if marked(explorer) or "Nothing is planned" in shown:
        assert marked(explorer)
        assert "Nothing is planned" in shown
        assert not mesh_buttons(explorer)
        assert not [word for word in ("Fits", "t fit", "to spare", "planned, not") if word in shown]
        assert explorer.code.startswith("# An input is refused")
        return
    assert not sv.diff(run_code(explorer, model=model), plan)
    sizes = axis_sizes(control(explorer, "mesh").value)
    assert next(iter(plan.values())).placement.mesh.sizes == sizes
    assert control(explorer, "devices").value == math.prod(sizes.values())
    assert Drawn(plan.to_html()).text in shown
    assert all(line in shown for line in explorer.code.splitlines())
    if dtype := control(explorer, "dtype").value:
        assert next(iter(plan.values())).dtype == dtype
    if plan.job:
        assert plan.job.batch == int(control(explorer, "sequences").value)
        assert plan.job.length == int(control(explorer, "length").value)
        assert size(plan.estimate.peak_nbytes) in shown
    if not isinstance(plan.job, sv.Serving):
        has_state = any(tensor.kind == "optimizer state" for tensor in plan.values())
        assert has_state == (control(explorer, "optimizer").value == "adam")
    dims = [w.value for w in parts(explorer) if getattr(w, "description", "").startswith("dim ")]
    name = "tensor" if "tensor" in plan else control(explorer, "tensor").value.replace("*", "0")
    assert tuple(dims) == plan[name].placement.spec


TYPED = {
    "mesh": [
        "data=4, model=2",
        "x=2, y=2",
        "data=16",
        '"a b"=2, model=4',
        "8x8",
        "data=2, modle=4",
    ],
    "shape": ["64 x 32", "(8, 16, 4)", "1,024 x 8", "50257 x 768", "big"],
    "sequences": ["16", "64", "7", "many", ""],
    "length": ["64", "32", "-1"],
    "microbatches": ["", "2", "3", "0"],
}


def act(explorer, rng, models):
    kinds = widgets.Text | widgets.Dropdown | widgets.Button | widgets.ToggleButtons
    kinds |= widgets.ToggleButton | widgets.Checkbox
    options = [w for w in parts(explorer) if isinstance(w, kinds) and not w.disabled]
    wrong = [w for w in options if "shardviz-refused" in w._dom_classes]
    wrong += [w for w in options if wrong and w.description.endswith("automatic")]
    chosen = rng.choice(wrong if wrong and rng.random() < 0.7 else options)
    if isinstance(chosen, widgets.Button):
        chosen.click()
    elif isinstance(chosen, widgets.Text):
        chosen.value = rng.choice(TYPED.get(chosen.description, models))
    elif isinstance(chosen.value, bool):
        chosen.value = not chosen.value
    else:
        chosen.index = rng.randrange(min(6, len(chosen.options)))


@pytest.mark.parametrize("seed", [0, 1, *map(sweep, range(2, 24))])
def test_random_actions_leave_one_state(seed, tmp_path):
    llama_config(num_hidden_layers=3).save_pretrained(tmp_path)
    model, rng, planned = llama(), random.Random(seed), 0
    explorer = [
        sv.explore,
        lambda: sv.explore(model),
        lambda: sv.explore(model, chip="v5e", job=JOB),
    ][seed % 3]()
    for _ in range(400):
        act(explorer, rng, ["your LlamaForCausalLM", str(tmp_path), str(tmp_path / "none"), ""])
        assert_one_state(explorer, model)
        if (planned := planned + (not marked(explorer))) == 20:
            return
    pytest.fail("the refusals were never mended")


def test_the_verdict_comes_first_and_a_click_takes_a_mesh():
    job = sv.Training(64, 8192)
    explorer = sv.explore("llama-3.2-1b", "data=2, model=8", chip="v5e", job=job)
    ranking = sv.search("llama-3.2-1b", job, chip="v5e", devices=16)
    assert explorer.layout_plan.estimate.seconds > ranking[0].estimate.seconds
    assert [b.description for b in mesh_buttons(explorer) if b.button_style] == ["data=2 × model=8"]
    mesh_buttons(explorer)[0].click()
    assert not sv.diff(explorer.layout_plan, ranking[0])
    shown = text(explorer)
    assert shown.startswith("Fits")
    assert duration(ranking[0].estimate.seconds) in shown[:100]
    for phrase in ("Memory through one step", "by the number of devices", "MFU The share"):
        assert phrase in shown
    control(explorer, "fewest").click()
    fewest = sv.search("llama-3.2-1b", job, chip="v5e")[0]
    assert not sv.diff(explorer.layout_plan, fewest)
    assert not sv.diff(sv.explore("llama-3.2-1b", chip="v5e", job=job).layout_plan, fewest)


def test_a_job_is_one_click_from_todays_plan():
    explorer = sv.explore(model := llama())
    assert explorer.layout_plan == sv.plan(model, "data=2, model=4")
    for kind, job in (("train", sv.Training), ("serve", sv.Serving)):
        set_all(explorer, kind=kind)
        assert isinstance(explorer.layout_plan.job, job)
        assert_one_state(explorer, model)
    set_all(explorer, model="llama-3.2-1b")
    assert 'sv.plan("llama-3.2-1b"' in explorer.code


def test_an_overruled_tensor_reaches_the_sharder():
    explorer = sv.explore(model := llama())
    set_all(explorer, mesh="data=4, model=2", tensor="model.layers.*.mlp.up_proj.weight", dim_1=())
    assert explorer.layout_plan["model.layers.1.mlp.up_proj.weight"].shard_shape == (64, 64)
    live = sv.Mesh({"data": 4, "model": 2}, explorer.sharder).shard_model(model)
    assert not sv.diff(explorer.layout_plan, live)
    control(explorer, "automatic").click()
    assert explorer.layout_plan["model.layers.1.mlp.up_proj.weight"].shard_shape == (64, 16)


def test_without_a_job_the_meshes_bars_are_exact():
    explorer = sv.explore("llama-3.1-8b")
    set_all(explorer, devices=64, strategy="ZeRO-1 + tensor parallel", dtype="float32")
    set_all(explorer, optimizer="adam", chip="v5e")
    sharder = sv.ParallelSharder("data", "model", zero=1)

    def plan(data):
        mesh = {"data": data, "model": 64 // data}
        return sv.plan("llama-8b", mesh, sharder, dtype="f32", optimizer="adam", chip="v5e")

    assert explorer.layout_plan == run_code(explorer) == plan(16)
    assert all(size(plan(data).max_device_nbytes) in text(explorer) for data in (1, 4, 64))
    control(explorer, "data=8 × model=8").click()
    assert (explorer.layout_plan, control(explorer, "mesh").value) == (plan(8), "data=8, model=8")


@pytest.mark.parametrize(
    ("label", "value", "message"),
    [
        ("mesh", "data=<b>", "Can't read the mesh 'data=<b>"),
        ("dim 1", ("data",), "twice"),
        ("shape", "big", "not a workable shape"),
    ],
)
def test_a_refused_input_stays_marked_until_it_is_fixed(label, value, message):
    explorer = sv.explore()
    before, good = explorer.layout_plan, control(explorer, label).value
    control(explorer, label).value = value
    set_all(explorer, optimizer="adam", pin=True)
    assert message in text(explorer)
    assert any(description.startswith(label) for description in marked(explorer))
    assert explorer.layout_plan is before
    assert_one_state(explorer)
    control(explorer, label).value = good
    assert (marked(explorer), len(explorer.layout_plan)) == ([], 4)


def test_a_refusal_is_fixed_through_another_control():
    explorer = sv.explore()
    set_all(explorer, shape="50257 x 768", dim_0=())
    assert explorer.layout_plan["tensor"].shard_shape == (50257, 192)
    set_all(explorer, dim_0=("data",), shape="6 x 6", mesh="data=2, model=3")
    assert explorer.layout_plan["tensor"].shard_shape == (3, 2)


def test_choices_outlast_a_mistyped_axis_and_a_trip_to_one_device():
    explorer = sv.explore(llama(), "data=2, model=4")
    set_all(explorer, tensor="model.embed_tokens.weight", dim_1=())
    set_all(explorer, tensor="model.norm.weight", dim_0=("model",))
    before = explorer.layout_plan
    set_all(explorer, mesh="data=2, modle=4")
    assert marked(explorer)
    set_all(explorer, mesh="data=2, model=4", devices=1)
    set_all(explorer, devices=8)
    assert explorer.layout_plan == before


class Annotated(nnx.Module):
    def __init__(self):
        init = nnx.with_partitioning(nnx.initializers.ones, (None, "model"), eager_sharding=False)
        self.w = nnx.Param(init(jax.random.key(0), (8, 16)))


def test_a_meshs_sharder_and_annotations_are_followed():
    for model, mesh in [
        (llama(), sv.Mesh({"data": 2, "model": 4}, sv.ParallelSharder(tensor="model"))),
        (llama(), sv.Mesh({"x": 2, "y": 4}, lambda name, _: P("y") if "mlp" in name else P())),
        (llama(), sv.Mesh.fsdp_mesh()),
        (nnx.eval_shape(Annotated), "data=2, model=4"),
    ]:
        explorer = sv.explore(model, mesh, optimizer="adam")
        assert explorer.layout_plan == sv.plan(model, mesh, optimizer="adam")
        assert not sv.diff(run_code(explorer, model=model), explorer.layout_plan)
    assert explorer.layout_plan["w"].shard_shape == (8, 4)


def test_a_late_click_takes_the_mesh_that_was_on_the_button():
    explorer = sv.explore(llama(), "data=16, model=4")
    button = control(explorer, "data=8 × model=8")
    set_all(explorer, mesh="data=2")
    button.click()
    assert control(explorer, "mesh").value == "data=8, model=8"


@pytest.mark.parametrize("sizes", [{"x": 2, "y": 4}, {"data parallel": 2, "<b>": 4}])
def test_axes_of_any_name(sizes):
    explorer = sv.explore(mesh=sizes)
    set_all(explorer, optimizer="sgd")
    assert "impossible" not in text(explorer)
    mesh_buttons(explorer)[1].click()
    assert explorer.layout_plan["tensor"].placement.mesh.sizes == dict(
        zip(sizes, (4, 2), strict=True)
    )
    assert_one_state(explorer)


@pytest.mark.parametrize(
    ("typed", "shape"),
    [
        ("1,024 x 4,096", (1024, 4096)),
        ("2**10 x 8", (1024, 8)),
        ("8*4k", (8, 4096)),
        ("8,128", (8, 128)),
    ],
)
def test_shapes_as_people_type_them(typed, shape):
    explorer = sv.explore()
    set_all(explorer, shape=typed)
    assert (marked(explorer), explorer.layout_plan["tensor"].shape) == ([], shape)
    set_all(explorer, shape="1,024")
    assert marked(explorer) == ["shape"]


def test_a_group_takes_in_only_like_tensors():
    shapes = {"0.weight": (8, 8), "1.weight": (8,), "h.0.w": (8, 8), "h.1.w": (8, 8)}
    shapes |= {"h.0.mlp.w": (8, 8), "h.1.mlp.w": (8, 8), "h.1.mlp.bias": (8,)}
    model = {name: np.ones(shape, "float32") for name, shape in shapes.items()}
    explorer = sv.explore(model, optimizer="adam")
    assert [name for name, _ in control(explorer, "tensor").options] == [
        *("0.weight", "1.weight", "h.0.w", "h.1.w", "h.*.mlp.w", "h.1.mlp.bias")
    ]
    assert size(explorer.layout_plan.max_device_nbytes) in text(explorer)


def test_a_pinned_plan_is_compared_in_a_few_rows():
    explorer = sv.explore(llama(), "data=2, model=4", chip="v5e", job=JOB)
    set_all(explorer, pin=True)
    assert "No change" in text(explorer)
    set_all(explorer, mesh="data=4, model=2")
    text(explorer)
    (diff,) = (
        w.value for w in parts(explorer) if "Since the pinned" in str(getattr(w, "value", ""))
    )
    assert "peak memory" in diff
    assert "adam.mu" not in diff


@pytest.mark.filterwarnings("ignore:The default datetime adapter")  # from IPython 7
def test_a_picture_is_displayed_beside_the_widget():
    InteractiveShell.instance()
    try:
        with capture_output() as captured:
            sv.explore(llama(), chip="v5e", job=JOB)._ipython_display_()
    finally:
        InteractiveShell.clear_instance()
    still, live = (output.data for output in captured.outputs)
    assert "Fits" in Drawn(still["text/html"]).text
    assert "application/vnd.jupyter.widget-view+json" in live


def test_a_sample_and_a_batch_outlast_a_change_of_job():
    model, sample = torch.nn.Linear(8, 8), torch.ones(1, 8)
    explorer = sv.explore(model, "data=4", chip="v5e", job=sv.Training(12), sample=sample)
    for kind in ("", "serve", "train"):
        set_all(explorer, kind=kind)
        assert not sv.diff(run_code(explorer, model=model, sample=sample), explorer.layout_plan)
    assert explorer.layout_plan.job.batch == 12
