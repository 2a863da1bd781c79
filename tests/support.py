"""Small meshes, arrays and models that many tests share."""

import contextlib
import math
import os
import subprocess
import sys
import textwrap
from collections import Counter
from html.parser import HTMLParser
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import shardviz as sv

ROOT = Path(__file__).parent.parent
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def sweep(*values):
    """A case of a long list that is left out of CI's sample. `make test-sweeps` runs it."""
    return pytest.param(*values, marks=pytest.mark.sweep)


def sampled(cases, every):
    """CI runs one in so many of these cases, and the others are sweeps."""
    return [sweep(case) if number % every else case for number, case in enumerate(cases)]


def pairs(firsts, seconds):
    """Cases of every pair. CI runs enough to meet each value, and the others are sweeps."""
    return [
        (first, second) if (i - j) % min(len(firsts), len(seconds)) == 0 else sweep(first, second)
        for i, first in enumerate(firsts)
        for j, second in enumerate(seconds)
    ]


def jax_mesh(order=None, explicit=False, **sizes):
    devices = np.array(jax.devices("cpu"))[list(order or range(math.prod(sizes.values())))]
    kinds = (AxisType.Explicit if explicit else AxisType.Auto,) * len(sizes)
    return jax.sharding.Mesh(devices.reshape(*sizes.values()), tuple(sizes), axis_types=kinds)


def put(shape, *spec, mesh=None, dtype=np.float32):
    """An array of counting numbers, by default on data=2 × model=4."""
    values = np.arange(math.prod(shape)).reshape(shape).astype(dtype)
    return jax.device_put(values, NamedSharding(mesh or jax_mesh(data=2, model=4), P(*spec)))


def planned(shape, *spec, dtype=np.float32, **sizes):
    """A shape on an abstract mesh of any size."""
    mesh = jax.sharding.AbstractMesh(tuple(sizes.values()), tuple(sizes))
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, P(*spec)))


def only(obj):
    (tensor,) = sv.layout(obj).values()
    return tensor


def tiles_by_jax(array):
    holders = {}
    for device, index in array.sharding.devices_indices_map(array.shape).items():
        bounds = tuple(s.indices(n)[:2] for s, n in zip(index, array.shape, strict=True))
        holders.setdefault(bounds, []).append(device.id)
    return sorted((bounds, tuple(sorted(ids))) for bounds, ids in holders.items())


def bytes_by_jax(arrays):
    held = Counter()
    for array in arrays:
        held.update({shard.device.id: shard.data.nbytes for shard in array.addressable_shards})
    return dict(held)


@st.composite
def meshes(draw):
    shapes = [(8,), (2, 4), (4, 2), (2, 2, 2), (2, 3), (1, 8), (3,), (1,), (2, 1, 2), (5,)]
    shape = draw(st.sampled_from(shapes))
    order = draw(st.permutations(range(8)))[: math.prod(shape)]
    return jax_mesh(order, draw(st.booleans()), **dict(zip("xyz", shape, strict=False)))


@st.composite
def arrays(draw, ranks=(0, 1, 2, 3, 4, 5)):
    mesh, rank = draw(meshes()), draw(st.sampled_from(ranks))
    spec = [()] * rank
    for axis in draw(st.permutations(mesh.axis_names)):
        dim = draw(st.integers(0, rank))
        if dim < rank:
            spec[dim] += (axis,)
    shape = [math.prod(mesh.shape[a] for a in axes) * draw(st.integers(1, 3)) for axes in spec]
    dtype = draw(st.sampled_from(["float32", "bfloat16", "int8", "float8_e4m3fn", "int4", "bool"]))
    return put(shape, *(axes or None for axes in spec), mesh=mesh, dtype=jax.numpy.dtype(dtype))


@st.composite
def names_in_layers(draw):
    """Host arrays of two sizes, under names that fold in every way, or nearly do."""
    parts = st.sampled_from(
        ["a", "k_proj", "v_proj", "0", "1", "2", "07", "10", "h_0", "h_1", "", "_"]
    )
    names = st.lists(parts, min_size=1, max_size=4).map(".".join)
    sizes = draw(st.dictionaries(names, st.integers(1, 2)))
    return {"x": np.ones(1)} | {name: np.ones(size) for name, size in sizes.items()}


def llama_config(**overrides):
    from transformers import LlamaConfig

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 4, "vocab_size": 256}
    return LlamaConfig(**sizes | heads | {"tie_word_embeddings": True} | overrides)


def llama(**overrides):
    import torch
    from transformers import LlamaForCausalLM

    torch.manual_seed(0)
    return LlamaForCausalLM(llama_config(**overrides)).eval()


def python_command(code):
    return [sys.executable, "-c", textwrap.dedent(code)]


def clean_environment(**variables):
    inherited = {k: v for k, v in os.environ.items() if k not in ("PJRT_NPROC", "XLA_FLAGS")}
    return inherited | {"JAX_PLATFORMS": "cpu"} | variables


def run_python(code, cwd=None, **variables):
    """What a fresh interpreter prints."""
    done = subprocess.run(
        python_command(code),
        env=clean_environment(**variables),
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@contextlib.contextmanager
def compilations():
    """A list that grows by one whenever XLA compiles."""
    seen, listening = [], [True]

    def listen(event, *_, **__):
        if listening and event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        listening.clear()


class Drawn(HTMLParser):
    """The text, tags and grids of a view. A grid is panels of rows of each cell's lines."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.text, self.grids = set(), "", {}
        self._tag = self._grid = self._cell = None
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self._tag, classes = tag, dict(attributes).get("class", "").split()
        if "sv-grid" in classes:
            self._grid = []
            self.grids.setdefault(classes[1].removeprefix("sv-"), []).append(self._grid)
        elif tag == "table" and "sv-table" not in classes:
            self._grid.append([])
            self._cell = []
        elif self._cell is not None and tag == "tr":
            self._grid[-1].append([])
        elif self._cell is not None and tag == "td":
            self._cell = []
            self._grid[-1][-1].append(self._cell)

    def handle_endtag(self, tag):
        self._tag = None
        if tag == "table":
            self._cell = None

    def handle_data(self, data):
        if self._tag not in ("style", "script"):
            self.text += data
            if self._cell is not None:
                self._cell.append(data)
