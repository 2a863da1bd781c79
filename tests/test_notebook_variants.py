"""Runs the notebooks in new processes, with other numbers of devices and other sizes."""

import pytest

from notebook_cells import NOTEBOOKS, Notebook
from support import run_python, sampled

OTHER_SIZES = {
    "00": {"hidden_size=128": "hidden_size=256", "vocab_size=4096": "vocab_size=1000"},
    "00b": {"4096, 14336, 32768": "2048, 8192, 16384"},
    "01": {"hidden_size=128": "hidden_size=192", "heads=8": "heads=12", "layers=4": "layers=2"},
    "02": {"Linear(256, 128": "Linear(64, 96", '"hidden_size": 128': '"hidden_size": 256'},
    "03": {"100_000, 128": "4_000, 64"},
    "04": {"256, 512": "128, 1024"},
    "05": {"llama-3.1-70b": "qwen3-32b"},
    "06": {'"hidden_size": 384': '"hidden_size": 768', '"vocab_size": 512': '"vocab_size": 2048'},
    "07": {'"intermediate_size": 256': '"intermediate_size": 512'},
    "08": {'"hidden_size": 1024': '"hidden_size": 256'},
}
ON_DEVICES = [number for number in NOTEBOOKS if number not in ("05", "08")]
WITH_COUNTS = [f"{number}-{count}" for number in ON_DEVICES for count in (4, 16)]


def run_afresh(cells, **variables):
    """Runs cells in a new process, which can have its own number of devices. Returns its output."""
    code = f"for cell in {cells!r}: exec(cell)"
    return run_python(code, MPLBACKEND="agg", **variables)


def changed(number, changes):
    cells = Notebook(number).cells
    for old, new in changes.items():
        assert any(old in cell for cell in cells)
        cells = [cell.replace(old, new) for cell in cells]
    return cells


@pytest.mark.parametrize("case", sampled(WITH_COUNTS, every=5))
def test_another_number_of_devices(case):
    number, count = case.split("-")
    cells = changed(number, {"ensure_devices(8)": f"ensure_devices({count})"})
    assert f"Using {count} emulated" in run_afresh(cells)


@pytest.mark.parametrize("number", sampled(ON_DEVICES, every=4))
def test_more_devices_than_were_asked_for(number):
    cells = ["import shardviz; shardviz.ensure_devices(16)", *Notebook(number).cells]
    assert "more than the 8 asked for" in run_afresh(cells)


@pytest.mark.parametrize("number", sampled(NOTEBOOKS, every=4))
def test_another_model_size_and_then_every_cell_again_from_the_bottom(number):
    cells = changed(number, OTHER_SIZES[number])
    assert run_afresh([*cells, *reversed(cells), "print('the end')"]).endswith("the end\n")
