"""What torch code may do that a traced program used to miss. CPU torch gives the right values."""

import copy
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.sharding import PartitionSpec as P
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import shardviz as sv
from shardviz import interop
from shardviz._torch.compat.transformers_hooks import Pattern
from shardviz._torch.ops import attention
from shardviz._torch.ops.known_shardings import ActivationAxes
from support import clean_environment, jax_mesh, llama, python_command, run_python, sweep


def placed(model, devices=4):
    return interop.JittableModule(
        sv.Mesh({"x": devices}, sv.ParallelSharder("x")).shard_model(model)
    )


def assert_trains_alike(model, *args, atol=1e-5):
    expected = copy.deepcopy(model)
    (loss := expected(*args).float().square().mean()).backward()
    module = placed(model)

    def loss_of(params, buffers, args):
        return module.functional_call("forward", params, buffers, *args).float().square().mean()

    step = interop.jax_jit(interop.jax_value_and_grad(loss_of))
    value, grads = step(module.params, module.buffers, args)
    np.testing.assert_allclose(value.jax(), loss.item(), atol=atol)
    for name, parameter in expected.named_parameters():
        np.testing.assert_allclose(grads[name].jax(), parameter.grad, atol=atol, err_msg=name)
    for name, buffer in expected.named_buffers():
        np.testing.assert_allclose(module.buffers[name].jax(), buffer, atol=atol, err_msg=name)


class Around(nn.Module):
    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last, self.function = nn.Linear(8, 8), nn.Linear(8, 4), function
        self.norm = nn.BatchNorm1d(8, momentum=None, affine=False)
        self.register_buffer("seen", torch.zeros(8))

    def forward(self, x):
        return self.last(self.function(self, self.first(x)))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale, shift):
        ctx.save_for_backward(x)
        ctx.scale, ctx.is_positive, order = scale, x > 0, x.argsort()
        ctx.mark_non_differentiable(order)
        return x.round() + shift, order

    @staticmethod
    def backward(ctx, grad, _):
        (x,) = ctx.saved_tensors
        return -ctx.scale * grad * x * ctx.is_positive, None, grad


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.mul_(2)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.mark_dirty(inputs[0])

    @staticmethod
    def backward(ctx, grad):
        return 7 * grad


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, in_place=False):
        if in_place:
            ctx.mark_dirty(x.div_(2))
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad * 5, None


class Straight(torch.autograd.Function):
    @staticmethod
    def forward(x, scale=2.0):
        return x.round()

    @staticmethod
    def setup_context(ctx, inputs, output):
        _, ctx.scale = inputs

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.scale, None


reverse, double, halve, straight = Reversed.apply, Doubled.apply, Halved.apply, Straight.apply


def without_gradients(_, y):
    with torch.no_grad():
        constant = halve(y, False)
    return y * constant


def hooked(_, y):
    y.register_hook(lambda grad: grad.clamp(0, 0.01))
    return y


def remembering(model, y):
    model.seen.copy_(y.detach()[0])
    return y


FUNCTIONS = {
    "data": lambda _, y: y * y.data,
    "hook": hooked,
    "function": lambda model, y: reverse(y, 3.0, model.first.bias)[0],
    "function in place": lambda _, y: (Doubled.apply(y), y)[1],
    "apply from long ago": lambda _, y: halve(y, False) * y,
    "apply from long ago, in place": lambda _, y: halve(y, True) * double(y),
    "apply from long ago, without gradients": without_gradients,
    "function with a keyword": lambda _, y: Straight.apply(y, scale=3.0),
    "function with a default": lambda _, y: Straight.apply(y),
    "function with a keyword, from long ago": lambda _, y: straight(y, scale=3.0),
    "checkpoint": lambda model, y: checkpoint(model.first, y, use_reentrant=False),
    "reentrant checkpoint": lambda _, y: checkpoint(torch.tanh, y, use_reentrant=True),
    "index": lambda _, y: y + y[torch.arange(len(y)), y.argmax(1)][:, None],
    "index of a table": lambda _, y: y * torch.arange(8.0)[y.argmax(1)][:, None],
    "cumulative batch norm": lambda model, y: model.norm(model.norm(y) * 2 + 1),
    "buffer": remembering,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_gradients_and_buffers_are_torchs(name):
    if "with a keyword" in name and torch.__version__ < "2.10":
        pytest.skip("torch itself refuses the keyword")
    assert_trains_alike(Around(FUNCTIONS[name]), torch.randn(4, 8, generator=torch.manual_seed(1)))


@pytest.mark.skipif(torch.__version__ < "2.14", reason="earlier ones refuse the keyword")
def test_a_function_with_a_context_and_a_keyword():
    assert_trains_alike(Around(lambda _, y: halve(x=y, in_place=True)), torch.ones(4, 8))


def test_a_parameters_hook():
    model, expected, x = nn.Linear(8, 4), nn.Linear(8, 4), torch.ones(4, 8)
    module = placed(model)
    for each in (model, expected):
        each.weight.register_hook(lambda grad: grad * 3)
    expected(x).sum().backward()
    grad = interop.jax_value_and_grad(lambda p: module.functional_call("forward", p, {}, x).sum())
    np.testing.assert_allclose(grad(module.params)[1]["weight"].jax(), expected.weight.grad)


def test_a_grouped_convolution_under_fsdp():
    assert_trains_alike(nn.Conv2d(4, 4, 3, groups=2), torch.randn(4, 4, 6, 6))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers_run_twice(kind):
    model, x = kind(8, 8), torch.randn(3, 4, 8)
    expected, module = model(x)[0].detach(), placed(model)
    for inputs in (x, x, x[:2]):
        np.testing.assert_allclose(module(inputs)[0].jax(), expected[: len(inputs)], atol=1e-5)


def test_autocast_gives_torchs_types_and_spares_what_opts_out():
    model, ids = llama(num_hidden_layers=1).eval(), torch.arange(32).reshape(2, 16)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        expected = model(ids, labels=ids)
    module = placed(model)
    assert module(ids).logits.dtype == torch.float32
    with torch.autocast("cpu", torch.bfloat16):
        found = module(ids, labels=ids)
        angles = interop.JittableModule(model.model.rotary_emb)(torch.ones(1), ids[:1] + 3000)
    assert (found.logits.dtype, found.loss.dtype) == (torch.bfloat16, torch.float32)
    np.testing.assert_allclose(found.loss.jax(), expected.loss, rtol=1e-3)
    exact = llama().model.rotary_emb(torch.ones(1), ids[:1] + 3000)
    np.testing.assert_allclose(angles[0].jax(), exact[0], atol=1e-3)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_gradient_checkpointing_recomputes(mesh):
    ids = jax.ShapeDtypeStruct((8, 128), "int32")
    model = llama(num_hidden_layers=4, use_cache=False).train()
    kept = sv.trace(model, ids, grad=True, mesh=mesh)
    model.gradient_checkpointing_enable()
    assert sv.trace(model, ids, grad=True, mesh=mesh).flops > 1.15 * kept.flops


def test_a_changed_number_or_argument_object_is_traced_again():
    class Options:
        shift = 0

    class Scaled(nn.Linear):
        def forward(self, x, options):
            return x * float(self.scale) * self.settings.shift + options.shift

    model, options = Scaled(4, 4), Options()
    model.scale, model.settings = np.float32(2), Options()
    model.settings.shift, module = 1, placed(model)
    found = [module(torch.ones(1), options).jax().item()]
    model.scale = np.float32(3)
    found.append(module(torch.ones(1), options).jax().item())
    options.shift = 10
    found.append(module(torch.ones(1), options).jax().item())
    model.settings.shift = 2
    assert [*found, module(torch.ones(1), options).jax().item()] == [2, 3, 13, 16]


def test_threads_share_a_fresh_module_and_draw_their_own_masks():
    module = placed(nn.Sequential(*(nn.Linear(64, 64) for _ in range(4)), nn.Dropout()))
    start = threading.Barrier(3)

    def mask(_):
        start.wait()
        return tuple(np.asarray(module(torch.ones(64)).jax()) == 0)

    with ThreadPoolExecutor(3) as pool:
        assert len(set(pool.map(mask, range(3)))) == 3


def test_after_torchaxs_own_init_and_with_its_seed():
    printed = run_python("""
        import shardviz as sv, torch, torchax, jax, flax.linen
        from torchax import mesh_util
        sv.ensure_devices(2)
        theirs = mesh_util.Mesh.fsdp_mesh()
        with torchax.default_env():
            theirs.initialize_model_sharded(torch.nn.Linear, (4, 4))
        drop = sv.interop.jax_jit(lambda x: torch.nn.functional.dropout(x))
        print(drop(torch.ones(64)).jax().tolist() != drop(torch.ones(64)).jax().tolist())

        def kernel(seed):
            torchax.default_env().manual_seed(seed)
            sample = (jax.numpy.ones((1, 4)),)
            dense = sv.Mesh.fsdp_mesh().initialize_flax_sharded(flax.linen.Dense(4), sample)
            return [p.jax().tolist() for p in dense.parameters()]
        print(kernel(1) == kernel(1) != kernel(2))
    """)
    assert printed.split()[-2:] == ["True", "True"]


LENGTH = 300
IS_KEY = np.arange(LENGTH) >= np.array([[0], [70]])
PATTERNS = {
    "causal": Pattern(True),
    "padded": Pattern(True, is_key=IS_KEY),
    "sliding": Pattern(True, 50, is_key=IS_KEY & (np.arange(LENGTH) < 200)),
    "packed": Pattern(True, segments=np.arange(LENGTH) // np.array([[90], [200]])),
    "both ways": Pattern(is_key=IS_KEY),
}


def dense(pattern):
    query, key = np.ogrid[:LENGTH, :LENGTH]
    mask = np.ones((2, 1, LENGTH, LENGTH), bool) & ((key <= query) | (not pattern.causal))
    mask &= query - key < (pattern.window or LENGTH)
    if pattern.is_key is not None:
        mask &= pattern.is_key[:, None, None]
    if pattern.segments is not None:
        mask &= (pattern.segments[:, :, None] == pattern.segments[:, None])[:, None]
    return mask


@pytest.mark.parametrize(
    ("route", "name"),
    [
        (route, name) if name == "sliding" else sweep(route, name)
        for route in ("kernel", "blocks", "mask")
        for name in PATTERNS
    ],
)
def test_long_attention_is_torchs(route, name, monkeypatch):
    pattern, generator = PATTERNS[name], torch.manual_seed(0)
    q, k, v = (
        torch.randn(2, n, LENGTH, 16, generator=generator).requires_grad_() for n in (4, 1, 1)
    )
    mask = dense(pattern)
    expected = functional.scaled_dot_product_attention(q, k, v, torch.tensor(mask), enable_gqa=True)
    expected.square().sum().backward()
    pattern = jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, np.ndarray) else x, pattern)
    monkeypatch.setattr(attention, "pattern_of", lambda _: pattern if route == "blocks" else None)

    def total(*arrays):
        if route == "kernel":
            axes = ActivationAxes(jax_mesh(data=2, model=2), ("data",), ("model",))
            result = attention.flash(*arrays, pattern, 0.25, axes, interpret=True)
        else:
            options = {"dropout": 0, "is_causal": False, "scale": None, "is_grouped": True}
            result = attention.attend(*arrays, jnp.asarray(mask), **options)
        return jnp.square(result).sum(), result

    on_mesh = jax.NamedSharding(jax_mesh(data=2, model=2), P("data"))
    arrays = [jax.device_put(x.detach().numpy(), on_mesh) for x in (q, k, v)]
    grads, result = jax.jit(jax.grad(total, (0, 1, 2), has_aux=True))(*arrays)
    np.testing.assert_allclose(result, expected.detach(), atol=1e-5)
    for found, tensor in zip(grads, (q, k, v), strict=True):
        np.testing.assert_allclose(found, tensor.grad, atol=2e-4)


@pytest.mark.parametrize("mask", ["attention_mask", "position_ids"])
def test_attentions_memory_grows_with_the_sequence(mesh, mask):
    def temporaries(length):
        ids = jax.ShapeDtypeStruct((2, length), "int32")
        model = llama(num_hidden_layers=1, use_cache=False, max_position_embeddings=length)
        return sv.trace(model, ids, **{mask: ids}, grad=True, mesh=mesh).memory["temporaries"]

    assert temporaries(2**15) < 1.05 * 8 * temporaries(2**12)


@pytest.mark.parametrize("given", ["nothing", "padding", "positions"])
def test_transformers_masks_are_known_by_their_patterns(given, monkeypatch):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 16}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "use_cache": False}
    model = transformers.MistralModel(
        transformers.MistralConfig(**sizes, **heads, sliding_window=3)
    )
    ids, known, theirs = torch.arange(16).reshape(2, 8), [], attention.pattern_of
    options = {"padding": {"attention_mask": ids % 7 > 1}, "positions": {"position_ids": ids % 5}}
    monkeypatch.setattr(attention, "pattern_of", lambda m: known.append(theirs(m)) or known[-1])
    expected = model(ids, **options.get(given, {}))[0].detach()
    found = placed(model)(ids, **options.get(given, {}))[0].jax()
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert [(each.causal, each.window) for each in known] == [(True, 3)]


def test_xla_still_aborts_on_that_grouped_convolution():
    """When this fails, the lowering of convolutions can go."""
    code = """
        import shardviz as sv, torch
        from shardviz._torch.runtime.routing import LOWERINGS
        from test_runtime_faults import test_a_grouped_convolution_under_fsdp as run
        sv.ensure_devices(4)
        del LOWERINGS[torch.conv2d]
        run()
    """
    environment = clean_environment(PYTHONPATH=str(Path(__file__).parent))
    ended = subprocess.run(python_command(code), env=environment, capture_output=True)
    assert ended.returncode == -signal.SIGABRT
