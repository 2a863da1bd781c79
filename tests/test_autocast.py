"""Under autocast, each op gives the dtype that it gives on the CPU."""

import contextlib
import copy
import threading

import jax
import numpy as np
import pytest
import torch
import torchax
from torch import linalg, nn
from torch.nn import functional as F

import shardviz as sv
from shardviz import interop
from shardviz._sharding.torch_conversion import to_host
from shardviz._torch.compat.jax_precision import x64
from support import pairs

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


def labels(x):
    return torch.arange(len(x), device=x.device)


# Each takes two 4×4 matrices.
OPS = {
    "@": lambda a, b: a @ b,
    "linalg.matmul": linalg.matmul,
    "mm": torch.mm,
    "aten.mm": torch.ops.aten.mm.default,
    "bmm": lambda a, b: a[None].bmm(b[None]),
    "addmm": lambda a, b: torch.addmm(a, a, b),
    "baddbmm": lambda a, b: torch.baddbmm(a[None], a[None], b[None]),
    "addbmm": lambda a, b: torch.addbmm(a, a[None], b[None]),
    "linear": lambda a, b: F.linear(a, b, b[0]),
    "linear by keyword": lambda a, b: F.linear(input=a, weight=b),
    "tensordot": lambda a, b: torch.tensordot(a, b.to(a.dtype), 1),
    "inner": lambda a, b: torch.inner(a, a),
    "vecdot": linalg.vecdot,
    "multi_dot": lambda a, b: linalg.multi_dot([a, a, a]),
    "matrix_power": lambda a, b: linalg.matrix_power(a, 2),
    "einsum matmul": lambda a, b: torch.einsum("ij,jk->ik", a, b),
    "einsum outer": lambda a, b: torch.einsum("i,j->ij", a[0], b[0]),
    "einsum transpose": lambda a, b: torch.einsum("ij->ji", a),
    "outer": lambda a, b: torch.outer(a[0], b[0]),
    "mv": lambda a, b: torch.mv(a, a[0]),
    "dot": lambda a, b: torch.dot(a[0], a[1]),
    "conv1d": lambda a, b: F.conv1d(a[None], b[..., None]),
    "conv2d same": lambda a, b: F.conv2d(a[None], b[None, None, :3, :3], padding="same"),
    "conv_transpose1d": lambda a, b: F.conv_transpose1d(a[None], b[..., None]),
    "prelu": lambda a, b: F.prelu(a, b[0]),
    "attention": lambda a, b: F.scaled_dot_product_attention(a[None], b[None], b[None]),
    "masked attention": lambda a, b: F.scaled_dot_product_attention(a[None], b[None], b[None], b),
    "reflect": lambda a, b: F.pad(a, (1, 1), "reflect"),
    "replicate": lambda a, b: F.pad(a[None], (1, 1, 1, 1), "replicate"),
    "constant": lambda a, b: F.pad(a, (1, 1)),
    "avg_pool2d": lambda a, b: F.avg_pool2d(a[None], 2),
    "avg_pool3d": lambda a, b: F.avg_pool3d(a[None, None], (1, 2, 2)),
    "max_pool3d": lambda a, b: F.max_pool3d(a[None, None], (1, 2, 2)),
    "solve": linalg.solve,
    "inv": lambda a, b: linalg.inv(a),
    "cholesky": lambda a, b: linalg.cholesky(a @ a.T),
    "svdvals": lambda a, b: linalg.svdvals(a),
    "cdist": torch.cdist,
    "prod": lambda a, b: a.prod(0),
    "trace": lambda a, b: a.trace(),
    "rfft": lambda a, b: torch.fft.rfft(a),
    "polar": torch.polar,
    "mse_loss": F.mse_loss,
    "l1_loss": F.l1_loss,
    "huber_loss": F.huber_loss,
    "kl_div": lambda a, b: F.kl_div(a, b.abs(), reduction="sum"),
    "logits": F.binary_cross_entropy_with_logits,
    "cross_entropy": lambda a, b: F.cross_entropy(a, labels(a)),
    "smoothed": lambda a, b: F.cross_entropy(a, labels(a), label_smoothing=0.1),
    "nll_loss": lambda a, b: F.nll_loss(a, labels(a)),
    "cat": lambda a, b: torch.cat([a, b]),
    "stack": lambda a, b: torch.stack([a, b]),
    "index_copy": lambda a, b: a.index_copy(0, labels(a), b),
    "softmax": lambda a, b: a.softmax(-1),
    "sum": lambda a, b: a.sum(),
    "add": torch.add,
    "gelu": lambda a, b: F.gelu(a),
    "layer_norm": lambda a, b: F.layer_norm(a, (4,)),
    "affine layer_norm": lambda a, b: F.layer_norm(a, (4,), b[0], b[1]),
    "group_norm": lambda a, b: F.group_norm(a, 1, b[0], b[1]),
    "batch_norm": lambda a, b: F.batch_norm(a, None, None, b[0], b[1], training=True),
    "batch_norm in eval": lambda a, b: F.batch_norm(a, b[2], b[3], b[0], b[1]),
    "instance_norm": lambda a, b: F.instance_norm(a[None], weight=b[0], bias=b[1]),
    "normalize": lambda a, b: F.normalize(a),
    "in place": lambda a, b: a.clone().addmm_(a, a),
    "out": lambda a, b: torch.mm(a, a, out=torch.empty_like(a)),
    "integers": lambda a, b: labels(a)[None] @ labels(a),
}
DTYPES = {
    "float32": (BF16, F32, F32),
    "bfloat16": (BF16, BF16, BF16),
    "mixed": (BF16, BF16, F32),
    "float16": (F16, F16, F32),
}
MODULES = {
    "multihead": lambda: (nn.MultiheadAttention(8, 2), 3),
    "encoder": lambda: (nn.TransformerEncoderLayer(8, 2, 16, dropout=0), 1),
    "reflected": lambda: (nn.Sequential(nn.Conv1d(8, 8, 1), nn.ReflectionPad1d(1)), 1),
    "normed": lambda: (nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.BatchNorm1d(8)), 1),
    "averaged": lambda: (nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8, momentum=None)), 1),
    "instance": lambda: (
        nn.Sequential(nn.Linear(8, 8), nn.InstanceNorm1d(8, track_running_stats=True)).eval(),
        1,
    ),
}


def matrices(*dtypes):
    generator = torch.Generator().manual_seed(0)
    return [(torch.rand(4, 4, generator=generator) + 2 * torch.eye(4)).to(d) for d in dtypes]


def assert_close(found, expected):
    scale = max(1, expected.abs().max().item())
    torch.testing.assert_close(found, expected, atol=0.03 * scale, rtol=0)


@pytest.mark.parametrize(("op", "dtypes"), pairs(list(OPS), list(DTYPES)))
def test_an_op_gives_the_cpus_dtype_and_values(op, dtypes):
    narrow, *given = DTYPES[dtypes]
    inputs = matrices(*given)
    with torch.autocast("cpu", narrow):
        expected = OPS[op](*inputs)
        with sv.keep_sharding():
            found = to_host(OPS[op](*(x.to("jax") for x in inputs)).jax())
    assert_close(found, expected.int() if op == "integers" else expected)


@pytest.mark.parametrize("mode", [x64, contextlib.nullcontext])
def test_traced_ops_give_the_cpus_dtypes(mode):
    def dtypes(*inputs):
        results = {name: op(*(x.to(BF16) for x in inputs)) for name, op in OPS.items()}
        return {name: result.dtype for name, result in results.items() if name != "integers"}

    inputs, found = matrices(F32, F32), {}
    with torch.autocast("cpu", BF16), mode():
        record = interop.jax_view(lambda *inputs: found.update(dtypes(*inputs)))
        jax.eval_shape(record, *(x.numpy() for x in inputs))
        assert found == dtypes(*inputs)


@pytest.mark.parametrize("name", MODULES)
def test_a_prepared_module_and_its_gradients(name, prepare):
    torch.manual_seed(0)
    (model, count), x, outcomes = MODULES[name](), torch.randn(8, 8, 8), []
    for each in (model, prepare(copy.deepcopy(model))):
        with torch.autocast("cpu", BF16):
            results = jax.tree.leaves(each(*[x] * count))
        sum(result.float().sin().mean() for result in results).backward()
        outcomes.append([t.cpu() for t in (*results, *(p.grad for p in each.parameters()))])
    for expected, found in zip(*outcomes, strict=True):
        assert_close(found, expected)


@pytest.mark.parametrize("op", ["tensordot", "solve", "reflect", "@", "mse_loss"])
def test_an_op_on_a_prepared_models_result(op, prepare):
    torch.manual_seed(0)
    model, (a, b), outcomes = nn.Linear(4, 4), matrices(F32, F32), []
    model.weight.data = torch.eye(4)
    for each in (model, prepare(copy.deepcopy(model))):
        with torch.autocast("cpu", BF16):
            result = OPS[op](each(a), b)
        result.float().mean().backward()
        outcomes.append([result.cpu(), each.weight.grad.cpu()])
    for expected, found in zip(*outcomes, strict=True):
        assert_close(found, expected)


def test_torchs_own_backward_passes_through_the_casts():
    def gradient(a, b):
        with torch.autocast("cpu", BF16):
            result = torch.tensordot(a.requires_grad_(), b, 1)
        return torch.autograd.grad(result.sum(), a)[0]

    with sv.keep_sharding():
        found = gradient(*(x.to("jax") for x in matrices(F32, F32)))
    assert_close(to_host(found.jax()), gradient(*matrices(F32, F32)))


def test_float64_is_left_alone():
    with x64(), torch.autocast("cpu", BF16):
        shape = jax.eval_shape(interop.jax_view(torch.tensordot), np.ones((2, 2)), np.ones((2, 2)))
    assert shape.dtype == np.float64


def test_another_thread_is_not_cast():
    def multiply():
        with sv.keep_sharding():
            found.append(torch.tensordot(*(x.to("jax") for x in matrices(F32, F32)), 1).dtype)

    found = []
    with torch.autocast("cpu", BF16):
        multiply()
        (thread := threading.Thread(target=multiply)).start()
        thread.join()
    assert found == [BF16, F32]


def test_torchax_still_ignores_autocast():
    """When it follows torch's policy, autocast.py and torch_autocast.py can go."""
    with torchax.default_env(), torch.autocast("cpu", BF16):
        x = torch.ones(2, 2, device="jax")
        assert (x @ x).dtype == F32
