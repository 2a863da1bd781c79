import os
import sys
from importlib.metadata import distributions

import pytest
from hypothesis import HealthCheck, settings
from packaging.version import Version

import lab
import shardviz as sv
from support import llama

sv.ensure_devices(8, emulate=True)

# PEFT refuses to work beside Colab's torchao. Notebook 02 hides it in the same way.
if any(Version(found.version) < Version("0.16") for found in distributions(name="torchao")):
    sys.modules["torchao"] = None

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=100,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture
def mesh():
    return sv.Mesh({"data": 2, "model": 4}, sv.ParallelSharder(fsdp="data", tensor="model"))


@pytest.fixture
def folder(tmp_path):
    """The checkpoint of a small Llama."""
    llama().save_pretrained(tmp_path)
    return tmp_path


@pytest.fixture
def env():
    """Runs the test inside the torchax environment."""
    import torchax

    with torchax.default_env() as environment:
        yield environment


@pytest.fixture(scope="module")
def browser():
    if not lab.find_chromium():
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop("Browser tests need Chromium on PATH, or its path in CHROMIUM.")
    with lab.chromium() as chromium:
        yield chromium


@pytest.fixture(scope="module")
def jupyterlab(browser, tmp_path_factory):
    with lab.jupyterlab(tmp_path_factory.mktemp("lab")) as server:
        yield server


@pytest.fixture
def prepare():
    return sv.Mesh.fsdp_mesh().prepare


@pytest.fixture
def grid():
    """Rank 3's view of 2 × 4 fake ranks."""
    from torch.distributed.device_mesh import init_device_mesh

    from ranks import as_rank

    with as_rank(3, 8):
        yield init_device_mesh("cpu", (2, 4), mesh_dim_names=("dp", "tp"))
