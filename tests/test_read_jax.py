import dataclasses
import gc
import re
import socket
import subprocess
import weakref

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from jax._src.sharding_impls import GSPMDSharding
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import shardviz as sv
from support import (
    Drawn,
    arrays,
    bytes_by_jax,
    clean_environment,
    compilations,
    jax_mesh,
    only,
    planned,
    put,
    python_command,
    tiles_by_jax,
)


@given(arrays())
def test_tiles_equal_jax(array):
    tensor = only(array)
    assert tensor.tiles() == tiles_by_jax(array)
    assert tensor.shard_shape == array.sharding.shard_shape(array.shape)
    assert (tensor.nbytes, tensor.dtype) == (array.nbytes, str(array.dtype))
    assert tensor.copies == len(tensor.tiles()[0].devices)


@given(st.lists(arrays(), min_size=1, max_size=4))
def test_device_bytes_equal_jax(tree):
    layout = sv.layout(tree)
    assert layout.device_nbytes == bytes_by_jax(tree)
    assert layout.max_device_nbytes == max(bytes_by_jax(tree).values())


@given(arrays())
def test_unnamed_sharding_lies_where_the_named_one_does(array):
    named = array.sharding
    unnamed = GSPMDSharding(named._device_assignment, named._to_xla_hlo_sharding(array.ndim))
    tensor = only(jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=unnamed))
    assert tensor.tiles() == tiles_by_jax(array)
    assert tensor.placement.location == only(array).placement.location


@given(arrays(ranks=(1, 2)))
def test_drawn_grid_equals_jaxs_visualiser(capsys, array):
    jax.debug.visualize_array_sharding(array, use_color=False, max_width=400, min_width=24)
    lines = (re.findall(r"CPU ([\d,]+)", line) for line in capsys.readouterr().out.splitlines())
    expected = [[cell.split(",") for cell in line] for line in lines if line]

    def ids(label):
        runs = [[int(n) for n in run.split("–")] for run in label.removeprefix("CPU ").split(",")]
        return [str(n) for run in runs for n in range(run[0], run[-1] + 1)]

    ((panel,),) = Drawn(sv.layout(array).to_html()).grids["large"]
    assert [[ids(cell[0]) for cell in row] for row in panel] == expected


def test_scaling_book_example():
    layout = sv.layout(planned((128, 2048), ("X", "Y"), dtype=np.int8, X=2, Y=8, Z=2))
    assert set(layout.device_nbytes.values()) == {16_384}
    assert sum(layout.device_nbytes.values()) == 512 * 1024


def test_odd_arrays():
    keys = jax.random.split(jax.random.key(0), 8)
    tree = {
        "scalar": put(()),
        "empty": put((0, 8), None, "model"),
        "keys": jax.device_put(keys, NamedSharding(jax_mesh(x=8), P("x"))),
        "alone": jax.device_put(jnp.ones(3), jax.devices()[5]),
    }
    layout = sv.layout(tree)
    assert layout["scalar"].tiles() == [((), tuple(range(8)))]
    assert (layout["empty"].nbytes, layout["empty"].shard_shape) == (0, (0, 2))
    assert (layout["keys"].dtype, layout["keys"].shard_nbytes) == ("key<fry>", 8)
    assert layout["alone"].tiles() == [(((0, 3),), (5,))]
    assert all(name in Drawn(layout.to_html()).text for name in tree)


def test_tensors_on_no_device_are_never_drawn_as_replicated():
    gone = put((8,), "model")
    gone.delete()
    tree = {"gone": gone, "numpy": np.ones(4), "shape": jax.ShapeDtypeStruct((4,), np.int8)}
    layout = sv.layout(tree)
    assert [row["memory"] for row in layout.records()] == ["deleted", "host", "meta"]
    assert (layout.device_nbytes, layout.max_device_nbytes) == ({}, 0)
    assert [tensor.tiles() for tensor in layout.values()] == [[], [], []]
    assert "host memory 32 B" in str(layout)


def test_pinned_host_memory_is_not_device_memory():
    array = put((8, 8), "model")
    layout = sv.layout(jax.device_put(array, array.sharding.with_memory_kind("pinned_host")))
    assert layout.max_device_nbytes == 0
    assert "in pinned_host" in str(layout)


def test_names_ties_and_cycles():
    @dataclasses.dataclass
    class Box:
        content: object

    x = put((8,), "model")
    tree = {"b": [x, {"c": put((4,))}], "a": x, "b.0": put((2,)), "box": Box(put((1,))), "n": 3}
    tree["self"] = tree["box"].loop = tree
    tree["b"].append(tree["b"])
    layout = sv.layout(tree)
    assert list(layout) == ["b.0", "b.1.c", "b.0#2", "box.content"]
    assert layout["a"] is layout["b.0"]
    assert (layout["a"].aliases, layout.nbytes) == (("a",), 4 * (8 + 4 + 2 + 1))
    with pytest.raises(KeyError, match=r"Did you mean 'box\.content'"):
        layout["box.contents"]


def test_depth_is_no_limit():
    tree = put((8,))
    for _ in range(3000):
        tree = [tree]
    assert only(tree).name.count(".") == 2999


def test_linen_variables_and_optax_state():
    dense = nn.Dense(8, kernel_init=nn.with_partitioning(nn.initializers.ones, (None, "model")))
    variables = dense.init(jax.random.key(0), jnp.ones((1, 4)))
    assert set(sv.layout(variables)) == {"params.kernel", "params.bias"}
    state = sv.layout(optax.adam(0.1).init({"w": put((8, 8), "model")}))
    assert list(state) == ["0.count", "0.mu.w", "0.nu.w"]
    assert state["0.mu.w"].shard_shape == (2, 8)


def test_nnx_module_with_a_tie_and_a_cycle():
    class Pair(nnx.Module):
        def __init__(self):
            self.a = nnx.Linear(4, 8, rngs=nnx.Rngs(0))
            self.b = nnx.Linear(4, 8, use_bias=False, rngs=nnx.Rngs(1))
            self.b.kernel = self.a.kernel
            self.a.owner = self

    layout = sv.layout(Pair())
    assert list(layout) == ["a.kernel", "a.bias"]
    assert layout["b.kernel"].aliases == ("b.kernel",)
    assert set(sv.layout(nnx.state(nnx.Linear(4, 8, rngs=nnx.Rngs(0))))) == {"kernel", "bias"}


@pytest.mark.parametrize(
    ("obj", "advice"),
    [
        ({}, "pytree of arrays"),
        (None, "pytree of arrays"),
        (nn.Dense(4), "`init`"),
        (dict, "instance"),
        ("layout.json", "shardviz.load"),
        (iter([]), "the model itself"),
    ],
)
def test_no_tensors(obj, advice):
    with pytest.raises(ValueError, match=f"no tensors.*{advice}"):
        sv.show(obj)


def test_too_many_tensors():
    with pytest.raises(ValueError, match="the limit is 300,000 tensors"):
        sv.layout([np.ones(1)] * 1_000_000)


def test_looking_compiles_nothing_and_keeps_nothing():
    array = put((8, 24), "data", "model")
    with compilations() as compiled, jax.transfer_guard("disallow"):
        layout = sv.layout(array)
        layout.to_html()
    reference = weakref.ref(array)
    del array
    gc.collect()
    assert (compiled, reference()) == ([], None)


@pytest.mark.parametrize(
    "transform", [jax.jit, jax.grad, lambda f: jax.jit(jax.grad(f)), lambda f: jax.jit(jax.vmap(f))]
)
@pytest.mark.parametrize("explicit", [False, True])
def test_show_under_transforms_draws_the_compilers_choice(capsys, transform, explicit):
    def f(x):
        sv.show({"doubled": 2 * x, "constant": np.ones(2)})
        return x.sum()

    mesh = jax_mesh(explicit=explicit, data=2, model=4)
    with jax.set_mesh(mesh):
        transform(f)(put((8, 16), "model", "data", mesh=mesh))
    printed = capsys.readouterr().out
    assert printed.count("2 tensors") == 1
    assert "0|4 / 1|5 / 2|6 / 3|7  8 [model] × 16 [data]" in printed


def test_padded_shards_inside_jit(capsys):
    @jax.jit
    def f(x):
        sv.show(jax.lax.with_sharding_constraint(x[:10], NamedSharding(jax_mesh(x=4), P("x"))))
        return x

    f(put((12,), "x", mesh=jax_mesh(x=4)))
    assert re.findall(r"\[\d+:\d+\]", capsys.readouterr().out) == [
        *("[0:3]", "[3:6]", "[6:9]", "[9:10]")
    ]


def test_inside_shard_map_a_value_is_one_devices_part(capsys):
    def f(x):
        sv.show(x)
        return x

    jax.shard_map(f, mesh=jax_mesh(data=2, model=4), in_specs=P("model"), out_specs=P("model"))(
        put((8, 3), "model")
    )
    printed = capsys.readouterr().out
    assert "one device's part" in printed
    assert "2 × 3" in printed


def test_two_processes_show_all_devices():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    code = f"""
        import os, jax, numpy as np, shardviz as sv
        jax.config.update("jax_num_cpu_devices", 4)
        jax.config.update("jax_cpu_collectives_implementation", "gloo")
        jax.distributed.initialize({address!r}, 2, int(os.environ["RANK"]),
            cluster_detection_method="deactivate", coordinator_bind_address={address!r})
        layout = sv.layout(sv.Mesh.fsdp_mesh().shard_model(np.ones((16, 4), "float32")))
        assert layout.device_nbytes == {{device.id: 32 for device in jax.devices()}}
        assert all(f"CPU {{device.id}}<" in layout.to_html() for device in jax.devices())
        print(len(layout.device_nbytes), jax.local_device_count())
    """
    workers = [
        subprocess.Popen(
            python_command(code), env=clean_environment(RANK=rank), stdout=subprocess.PIPE
        )
        for rank in "01"
    ]
    try:
        assert [w.communicate(timeout=120)[0].split()[-2:] for w in workers] == [[b"8", b"4"]] * 2
    finally:
        for worker in workers:
            worker.kill()


def test_show_inside_jit_draws_a_layout_that_no_spec_can_write(capsys):
    @jax.jit
    def f(x):
        sv.show(2 * x.reshape(8, 2, 32))
        return x

    f(put((8, 64), "data", "model"))
    assert "each shard 4 × 1 × 16" in capsys.readouterr().out
