"""Attention in every dtype, with 64-bit mode on, and with torch's causal masks."""

import re
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention.bias import CausalBias, causal_lower_right, causal_upper_left

import shardviz as sv
from shardviz import interop
from shardviz._torch.compat.jax_precision import x64
from shardviz._torch.ops import attention, known_shardings
from shardviz._torch.ops.known_shardings import ActivationAxes
from support import jax_mesh, pairs, run_python
from test_runtime_faults import LENGTH, PATTERNS, dense

OPTIONS = {"dropout": 0, "is_causal": True, "scale": None, "is_grouped": False}


def flash_loss(name, interpret=False):
    axes = ActivationAxes(jax_mesh(data=2, model=2), ("data",), ("model",))

    def loss(q, k, v):
        # The masks of a 64-bit model have 64-bit positions.
        pattern = jax.tree.map(
            lambda x: jnp.asarray(x) if isinstance(x, np.ndarray) else x, PATTERNS[name]
        )
        result = attention.flash(q, k, v, pattern, 0.25, axes, interpret)
        return jnp.square(result).sum()

    return loss


def on_mesh(array):
    return jax.device_put(array, jax.NamedSharding(jax_mesh(data=2, model=2), jax.P("data")))


def lowered_for_tpu(function, *args):
    return jax.jit(function).trace(*args).lower(lowering_platforms=("tpu",)).as_text()


@pytest.mark.parametrize(
    ("dtype", "is_kernel"),
    [("bfloat16", True), ("float32", True), ("float16", False), ("float64", False)],
)
def test_the_kernel_gets_only_the_dtypes_that_it_takes(dtype, is_kernel, monkeypatch):
    calls, tpus = [], SimpleNamespace(devices=np.array([SimpleNamespace(platform="tpu")]))
    monkeypatch.setattr(attention, "flash", lambda q, *_: calls.append(q) or q)
    with x64(), known_shardings.assuming_axes(ActivationAxes(tpus, (), ())):
        q = on_mesh(np.ones((2, 2, LENGTH, 16), jnp.dtype(dtype)))
        result = jax.jit(partial(attention.attend, **OPTIONS)).trace(q, q, q).out_info
    assert (bool(calls), result.dtype) == (is_kernel, dtype)


TRANSFORMS = {
    "forward": lambda loss: loss,
    "gradient": lambda loss: jax.grad(loss, (0, 1, 2)),
    "remat": lambda loss: jax.grad(jax.checkpoint(jax.jit(loss)), (0, 1, 2)),
}


@pytest.mark.parametrize(("name", "transform"), pairs(list(PATTERNS), TRANSFORMS))
def test_the_kernel_is_the_same_in_64_bit_mode(name, transform):
    q, kernels = on_mesh(np.ones((2, 2, LENGTH, 128), jnp.bfloat16)), []
    for is_wide in (True, False):
        with x64(is_wide):
            text = lowered_for_tpu(TRANSFORMS[transform](flash_loss(name)), q, q, q)
        assert "f64" not in re.findall(r"\w+", text)
        kernels.append(re.findall(r"@tpu_custom_call\(.*?backend_config = (\S+ \S+ \S+)", text))
    assert kernels[0]
    assert kernels[0] == kernels[1]


def test_the_kernel_still_needs_32_bit_mode(monkeypatch):
    """When it doesn't, `_in_32_bits` can go."""
    monkeypatch.setattr(attention, "_in_32_bits", lambda kernel: kernel)
    q = on_mesh(np.ones((2, 2, LENGTH, 128), jnp.bfloat16))
    with x64(), pytest.raises(Exception, match=r"64|recursion"):
        lowered_for_tpu(jax.grad(flash_loss("sliding")), q, q, q)


@pytest.mark.parametrize("name", PATTERNS)
def test_the_kernels_values_in_64_bit_mode(name):
    torch.manual_seed(0)
    tensors = [torch.randn(2, 2, LENGTH, 16).requires_grad_() for _ in range(3)]
    mask = torch.tensor(dense(PATTERNS[name]))
    expected = functional.scaled_dot_product_attention(*tensors, mask).square().sum()
    expected.backward()
    arrays = [on_mesh(x.detach().numpy()) for x in tensors]
    with x64():
        step = jax.jit(jax.value_and_grad(flash_loss(name, interpret=True), (0, 1, 2)))
        traced = step.trace(*arrays)
    # jax 0.7.2's interpreter traces the kernel again as it lowers, which a TPU's lowering survives.
    loss, grads = traced.lower().compile()(*arrays)
    np.testing.assert_allclose(loss, expected.item(), rtol=1e-4)
    for found, tensor in zip(grads, tensors, strict=True):
        np.testing.assert_allclose(found, tensor.grad, atol=2e-4)


@pytest.mark.parametrize("length", [8, LENGTH])
def test_no_float64_in_64_bit_mode(length):
    def loss(q):
        options = {"dropout_p": 0.5, "is_causal": True, "scale": np.float64(0.3)}
        return functional.scaled_dot_product_attention(q, q, q, **options).sum()

    with x64():
        jaxpr = jax.make_jaxpr(jax.grad(interop.jax_view(loss)))(np.ones((2, length, 4), "f"))
    assert "f64" not in str(jaxpr)


class Attend(nn.Module):
    def __init__(self, make):
        super().__init__()
        self.make, self.linear = make, nn.Linear(8, 8)

    def forward(self, q, k, mask=None):
        mask = self.make(q.shape[-2], k.shape[-2]) if mask is None else mask
        return functional.scaled_dot_product_attention(self.linear(q), k, k, attn_mask=mask)


@pytest.mark.filterwarnings("ignore:Lower right causal bias")
@pytest.mark.parametrize("make", [causal_lower_right, causal_upper_left])
@pytest.mark.parametrize(("queries", "keys"), [(3, 5), (5, 3), (4, 4), (300, 310)])
def test_torchs_causal_masks(prepare, make, queries, keys):
    torch.manual_seed(0)
    model, q, k = Attend(make), torch.randn(2, 2, queries, 8), torch.randn(2, 2, keys, 8)
    expected = model(q, k)
    (grad,) = torch.autograd.grad(expected.square().sum(), model.linear.weight)
    found = interop.JittableModule(Attend(make).requires_grad_(False))
    found.load_state_dict(model.state_dict())
    prepare(model)
    for given in ({}, {"mask": make(queries, keys)}):
        np.testing.assert_allclose(found(q, k, **given).jax(), expected.detach(), atol=1e-5)
        model.zero_grad()
        (result := model(q, k, **given)).square().sum().backward()
        torch.testing.assert_close(result.cpu(), expected)
        torch.testing.assert_close(model.linear.weight.grad.cpu(), grad, atol=1e-4, rtol=1e-4)


def test_a_causal_mask_that_the_model_keeps(prepare):
    class Keeps(Attend):
        def forward(self, q, k):
            return super().forward(q, k, self.mask)

    model, q, k = Keeps(None), torch.randn(2, 2, 3, 8), torch.randn(2, 2, 5, 8)
    model.mask = causal_lower_right(3, 5)
    expected = model(q, k)
    torch.testing.assert_close(prepare(model)(q, k).cpu(), expected)


def test_a_causal_mask_outside_the_model(prepare):
    model, x, mask = nn.Linear(8, 8), torch.randn(2, 2, 5, 8), causal_lower_right(3, 5)

    def attend(y):
        return functional.scaled_dot_product_attention(y[:, :, :3], y, y, mask)

    expected = attend(model(x))
    torch.testing.assert_close(attend(prepare(model)(x)).cpu(), expected)


def test_a_causal_mask_that_doesnt_fit(prepare):
    model, q = prepare(Attend(None)), torch.randn(2, 2, 4, 8)
    with pytest.raises(RuntimeError, match="for 3 queries and 5 keys, but there are 4 and 4"):
        model(q, q, causal_lower_right(3, 5))


def test_torch_still_cant_make_a_causal_mask_under_a_mode(monkeypatch):
    """When it can, the patch of `__new__` can go."""
    monkeypatch.setattr(CausalBias, "__new__", torch.Tensor.__new__)
    with sv.keep_sharding(), pytest.raises(RuntimeError, match="new Tensor subclass"):
        causal_lower_right(3, 5)


def test_a_causal_mask_still_doesnt_hold_its_values():
    """When it does, the patch of `detach` can go."""
    assert causal_lower_right(3, 5).shape != (3, 5)


def test_causal_masks_may_be_imported_last():
    code = """
        import shardviz as sv, sys
        with sv.keep_sharding():
            print("torch.nn.attention.bias" in sys.modules)
        from torch.nn.attention.bias import causal_lower_right
        with sv.keep_sharding():
            print(causal_lower_right(3, 5).seq_len_kv)
    """
    assert run_python(code).split() == ["False", "5"]
