import subprocess
import sys

import pytest

import shardviz as sv
from shardviz._api.cli import main


def test_plan_show_and_diff(tmp_path, capsys):
    a, b = str(tmp_path / "a.json"), str(tmp_path / "b.json")
    axes = ["--mesh", "Data = 32, Model = 8", "--fsdp", "data", "--tensor", "MODEL"]
    assert main(["plan", "llama-3.1-70b", *axes, "--chip", "V5E", "-o", a]) == 0
    assert "to spare of 15.8 GiB on a TPU v5e" in capsys.readouterr().out
    assert sv.load(a)["lm_head.weight"].shard_shape == (16032, 256)
    assert main(["plan", "llama-3.1-70b", "--mesh", "data=8", "--chip", "v5e", "-o", b]) == 1
    assert [
        main(["show", a]),
        main(["show", b]),
        main(["show", b, "--ignore", "over-capacity"]),
    ] == [0, 1, 0]
    assert [main(["diff", a, a]), main(["diff", a, b, "-o", str(tmp_path / "d.html")])] == [0, 1]
    assert "723 moved" in (tmp_path / "d.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("plan llama-8b --mesh data", "Can't read the mesh"),
        ("plan llama-8b --mesh data=8 --tensor model", "has only the axes 'data'"),
        ("plan llama-8b --mesh data=99999999999", "too large"),
        ("plan llama-8b --mesh data=8 -o report.txt", "end it in one of"),
        ("plan missing.json --mesh data=8", "no file or folder"),
        ("plan README.md --mesh data=8", "not a safetensors file"),
        ("show missing.json", "missing.json"),
        ("diff README.md README.md", "not JSON"),
    ],
)
def test_bad_input_is_one_message(capsys, request, monkeypatch, arguments, message):
    monkeypatch.chdir(request.config.rootpath)
    assert main(arguments.split()) == 2
    assert message in capsys.readouterr().err


def test_help_runs_as_a_program():
    printed = subprocess.check_output([sys.executable, "-m", "shardviz", "--help"], text=True)
    assert "exit codes" in printed


def test_counts_are_read_alike_everywhere(tmp_path):
    job = ["--batch", "1,024", "--sequence", "8k", "--microbatches", "2**1", "--remat", "Full"]
    saved = str(tmp_path / "a.json")
    main(["plan", "llama-8b", "--mesh", "data=256,model=2^2", "--chip", "v5p", *job, "-o", saved])
    expected = sv.Training(1024, 8192, "full", 2)
    assert sv.load(saved).job == sv.Training("1,024", " 8K", "Full ", "2") == expected
    assert len(sv.load(saved).device_nbytes) == 1024
    assert len(sv.plan("llama-8b", "data=1,024, model=2").device_nbytes) == 2048
    assert len(sv.search("llama-8b", expected, chip="v5p", devices="2^7")[0].device_nbytes) == 128
    for text in ("1,5", "8.5k", "0", "1 024"):
        with pytest.raises(ValueError, match="batch is a whole number"):
            sv.Training(text)
