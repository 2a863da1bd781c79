import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

import shardviz as sv
from support import ROOT, python_command, run_python


def test_import_is_light_and_jax_only_use_never_loads_torch(tmp_path):
    printed = run_python(
        """
        import sys
        import shardviz as sv
        print(sorted({"jax", "torch", "matplotlib"} & set(sys.modules)))
        sv.ensure_devices(8)
        import numpy as np
        tree = sv.Mesh.fsdp_mesh().shard_model({"w": np.ones((8, 8), "float32")})
        sv.show(tree)
        sv.layout(tree).save("a.json")
        sv.load("a.json").save("a.png")
        print("torch" in sys.modules)
        """,
        cwd=tmp_path,
    ).splitlines()
    assert (printed[0], printed[-1]) == ("[]", "False")


def test_torchax_imports_without_starting_a_backend_or_patching_torch():
    printed = run_python("""
        import shardviz, torch
        from shardviz._compat.jax_internals import backend_started
        before = dict(vars(torch._ops.OpOverloadPacket))
        import torchax
        print(backend_started())
        with torchax.default_env():
            print((torch.ones(2, device="jax") * 2).sum().item())
        print(before == dict(vars(torch._ops.OpOverloadPacket)))
        print(hasattr(torch.ops.aten.prod, "no_such_overload"))
    """)
    assert printed.split() == ["False", "4.0", "True", "False"]


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older torch has the overloads")
def test_upstream_still_needs_the_import_hook():
    done = subprocess.run(python_command("import torchax"), capture_output=True, text=True)
    cause = re.compile(r"AttributeError: .*'aten\b.* has no (overload name|attribute)")
    assert cause.match(done.stderr.splitlines()[-1]), "remove _torch/compat/import_hooks.py"


def test_a_gpu_stays_torchs_accelerator():
    """Or no `backward()` could run on it. Only the answer that there is a GPU is simulated."""
    printed = run_python("""
        import copy
        from unittest import mock
        import shardviz as sv, torch
        sv.ensure_devices(2, emulate=True)
        before = torch.accelerator.current_accelerator()
        with mock.patch("torch.accelerator.is_available", return_value=True):
            import torchax
        model, x = torch.nn.Linear(4, 4), torch.ones(2, 4)
        prepared = sv.Mesh.fsdp_mesh().prepare(copy.deepcopy(model))
        for each in (model, prepared):
            with torch.autocast("cpu", torch.bfloat16):
                each(x).sum().backward()
        torch.testing.assert_close(prepared.weight.grad.cpu(), model.weight.grad)
        with sv.keep_sharding():
            y = model.to("jax")(x.to("jax:0") + torch.zeros(4, device=torch.device("jax")))
            assert isinstance(y.to(y.device).to("meta"), torchax.tensor.Tensor)
        print(torch.accelerator.current_accelerator() == before, y.device)
    """)
    assert printed.splitlines()[-1] == "True privateuseone:0"


def test_naming_the_backend_still_displaces_the_gpu():
    """When it doesn't, or autograd stops asking for the accelerator, torchax_device.py can go."""
    printed = run_python("""
        import shardviz, torch
        torch.accelerator.is_available = lambda: False
        import torchax
        print(torch.accelerator.current_accelerator())
    """)
    assert printed.split() == ["jax"]
    headers = Path(torch.__file__).parent.glob("include/torch/csrc/autograd/*.h")
    assert any("opt_device_type = at::getAccelerator()" in path.read_text() for path in headers)


def test_every_public_name_loads_and_is_documented():
    # The name must open a row of a table, or be one of several that do.
    first_cells = re.findall(r"^\| (.*?) \|", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    documented = {name for cell in first_cells for name in re.findall(r"`(?:with )?(\w+)", cell)}
    assert [name for name in sv.__all__ if not getattr(sv, name).__doc__] == []
    assert [name for name in sv.__all__ if name not in documented] == []
    with pytest.raises(AttributeError, match="no_such"):
        _ = sv.no_such


def test_built_wheel_works_outside_the_checkout(tmp_path):
    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, ROOT]
    subprocess.run(command, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path)
    code = """
        import shardviz as sv, numpy as np
        print(sv.__file__)
        print(sv.layout([np.ones(2), np.ones(3)]).to_html())
    """
    printed = run_python(code, cwd=tmp_path)
    assert printed.startswith(str(tmp_path))
    assert all(part in printed for part in (".sv-table {", "addEventListener", "filter tensors"))
