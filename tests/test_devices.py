from types import SimpleNamespace

import jax
import pytest

import shardviz as sv
from support import run_python


def test_calling_again_is_harmless(capsys):
    assert sv.ensure_devices(8) == jax.devices()
    assert sv.ensure_devices(4) == jax.devices()[:4]
    assert sv.Mesh.fsdp_mesh().jax_mesh.size == 8
    assert capsys.readouterr().out.startswith("Using 8 emulated CPU devices.")


def test_too_late_says_to_restart():
    with pytest.raises(RuntimeError, match=r"already started with 8 .* Restart the kernel"):
        sv.ensure_devices(16)


@pytest.mark.parametrize("n", [0, -1, 2.5, "8", True, None, 10**9])
def test_bad_counts(n):
    with pytest.raises(ValueError, match="whole number"):
        sv.ensure_devices(n)


def test_a_larger_count_in_xla_flags_is_kept():
    code = "import shardviz as sv, jax; sv.ensure_devices(2); print(jax.device_count())"
    assert run_python(code, XLA_FLAGS="--xla_force_host_platform_device_count=6").endswith("6\n")


@pytest.fixture
def simulate_tpu(monkeypatch):
    real = jax.devices

    def simulate(chips):
        tpus = [SimpleNamespace(id=i, platform="tpu", device_kind="TPU v5e") for i in range(chips)]
        monkeypatch.setattr(jax, "devices", lambda backend=None: real(backend) if backend else tpus)
        return tpus

    monkeypatch.setattr("shardviz._sharding.meshes._emulating", False)
    yield simulate
    jax.config.update("jax_default_device", None)


def test_enough_accelerators_are_used(simulate_tpu, capsys):
    tpus = simulate_tpu(8)
    assert sv.ensure_devices(8) == tpus
    assert capsys.readouterr().out == "Using 8 TPU v5e devices.\n"


@pytest.mark.parametrize(("chips", "emulate"), [(1, False), (8, True)])
def test_emulation_beside_a_tpu(simulate_tpu, capsys, chips, emulate):
    simulate_tpu(chips)
    cpus = sv.ensure_devices(8, emulate=emulate)
    assert f"8 emulated CPU devices, beside {chips} idle TPU v5e" in capsys.readouterr().out
    assert sv.ensure_devices(1) == cpus[:1]
    assert list(sv.Mesh.fsdp_mesh().jax_mesh.devices) == cpus == jax.devices("cpu")
    assert jax.config.jax_default_device == cpus[0]


def test_a_loop_that_never_blocks_does_not_deadlock():
    printed = run_python("""
        import shardviz as sv, jax, numpy as np
        sv.ensure_devices(8)
        x = sv.Mesh.fsdp_mesh().shard_model(np.ones((256, 256), "float32"))
        step = jax.jit(lambda x: x @ x.T / x.sum() * 256, out_shardings=x.sharding)
        for _ in range(500):
            x = step(x)
        print(float(x[0, 0]))
    """)
    assert printed.endswith("1.0\n")


def test_upstream_still_refuses_more_devices_once_it_has_started():
    """When this fails, `ensure_devices` can add them, and needn't ask whether JAX has started."""
    with pytest.raises(RuntimeError, match="before backends are initialized"):
        jax.config.update("jax_num_cpu_devices", 16)
    assert jax.config.jax_num_cpu_devices == jax.device_count() == 8


def test_xla_flags_that_are_set_too_late_add_no_devices(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_force_host_platform_device_count=16")
    with pytest.raises(RuntimeError, match="already started with 8 CPU devices"):
        sv.ensure_devices(16)
