"""A Llama's training step in plain JAX, as the yardstick for prepared models and for estimates.

Its layers are scanned, its attention is Pallas's flash kernel, its weights are bfloat16 with
float32 Adam and a master copy, and its state is donated.
"""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import flash_attention
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P


def weights_of(config):
    """Each weight's shape and spec."""
    width, wide, layers = config.hidden_size, config.intermediate_size, config.num_hidden_layers
    keys = config.num_key_value_heads * config.head_dim
    outputs = {"q": width, "k": keys, "v": keys, "gate": wide, "up": wide}
    stack = {name: ((layers, width, n), P(None, "data", "model")) for name, n in outputs.items()}
    for name, inputs in {"o": width, "down": wide}.items():
        stack[name] = (layers, inputs, width), P(None, "model", "data")
    return {
        "embedding": ((config.vocab_size, width), P("model", "data")),
        "head": ((width, config.vocab_size), P("data", "model")),
        "norm": ((width,), P()),
        "layers": stack | dict.fromkeys(("norm1", "norm2"), ((layers, width), P())),
    }


def normed(x, scale):
    wide = x.astype(jnp.float32)
    spread = jnp.square(wide).mean(-1, keepdims=True) + 1e-5
    return (wide * jax.lax.rsqrt(spread)).astype(x.dtype) * scale


def rotated(x):
    length, size = x.shape[-2:]
    angles = jnp.outer(jnp.arange(length), 5e5 ** (-jnp.arange(0, size, 2) / size))
    cos, sin = (f(angles).astype(x.dtype) for f in (jnp.cos, jnp.sin))
    first, second = jnp.split(x, 2, -1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def attention(q, k, v):
    sizes = {field.name: 512 for field in dataclasses.fields(flash_attention.BlockSizes)}
    blocks = flash_attention.BlockSizes(**sizes | {"block_b": 1})
    k, v = (jnp.repeat(x, q.shape[1] // k.shape[1], 1) for x in (k, v))
    scale = q.shape[-1] ** -0.5
    return flash_attention.flash_attention(q, k, v, causal=True, sm_scale=scale, block_sizes=blocks)


def loss_of(config, mesh, remat, weights, tokens):
    def held(*spec):
        return lambda x: jax.lax.with_sharding_constraint(x, NamedSharding(mesh, P(*spec)))

    whole, by_position, by_feature = (
        held("data"),
        held("data", "model"),
        held("data", None, "model"),
    )
    by_head = P("data", "model")
    attend = jax.shard_map(
        attention, mesh=mesh, in_specs=by_head, out_specs=by_head, check_vma=False
    )

    def layer(x, own):
        y = whole(normed(x, own["norm1"]))
        q, k, v = (
            by_feature(y @ own[name]).reshape(*tokens.shape, -1, config.head_dim).swapaxes(1, 2)
            for name in "qkv"
        )
        seen = attend(rotated(q), rotated(k), v).swapaxes(1, 2).reshape(x.shape)
        x = by_position(x + seen @ own["o"])
        y = whole(normed(x, own["norm2"]))
        hidden = jax.nn.silu(by_feature(y @ own["gate"])) * by_feature(y @ own["up"])
        return by_position(x + hidden @ own["down"]), None

    first = by_position(weights["embedding"][tokens])
    last, _ = jax.lax.scan(
        jax.checkpoint(layer) if remat == "full" else layer, first, weights["layers"]
    )
    logits = by_feature(whole(normed(last, weights["norm"])) @ weights["head"]).astype(jnp.float32)
    is_next = jax.nn.one_hot(jnp.roll(tokens, -1, 1), config.vocab_size)
    return (jax.nn.logsumexp(logits, -1) - (logits * is_next).sum(-1)).mean()


def step_and_arguments(config, mesh, batch, sequence, remat):
    """The jitted step, and shapes to call it with."""

    def step(state, tokens):
        weights, master, mean, square = state
        loss, grads = jax.value_and_grad(partial(loss_of, config, mesh, remat))(weights, tokens)
        mean = jax.tree.map(lambda m, g: m + 0.1 * (g - m), mean, grads)
        square = jax.tree.map(lambda s, g: s + 0.01 * (g.astype(s.dtype) ** 2 - s), square, grads)
        master = jax.tree.map(lambda w, m, s: w - 1e-4 * m / (s**0.5 + 1e-8), master, mean, square)
        return (jax.tree.map(lambda w: w.astype(jnp.bfloat16), master), master, mean, square), loss

    def shaped(shape, spec, dtype):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec))

    def tree(dtype):
        pairs = weights_of(config)
        return jax.tree.map(lambda p: shaped(*p, dtype), pairs, is_leaf=lambda p: type(p) is tuple)

    state = tuple(map(tree, ("bfloat16", "float32", "float32", "float32")))
    layouts = jax.tree.map(lambda shape: shape.sharding, state)
    jitted = jax.jit(step, donate_argnums=0, out_shardings=(layouts, None))
    return jitted, (state, shaped((batch, sequence), P("data"), "int32"))
