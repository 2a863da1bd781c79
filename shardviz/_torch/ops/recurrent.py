"""LSTM, GRU and RNN layers as scans. torch would unroll them, and compile every time step."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch

from shardviz._compat import torch_internals
from shardviz._compat.torch_modes import plain_torch
from shardviz._compat.torchax_tensors import JaxTensor, wrap
from shardviz._sharding.torch_conversion import array_of, jax_dtype
from shardviz._torch.compat import aten_ops, torchax_state
from shardviz._torch.compat.jax_precision import x64
from shardviz._torch.compat.torchax_hooks import LeftToTorch
from shardviz._torch.ops import autocast
from shardviz._torch.ops.inplace.resharding import is_traced
from shardviz._torch.ops.lowerings import on_arrays

State = tuple[jax.Array, ...]
"""The hidden state, and for an LSTM the cell state."""
Cell = Callable[[jax.Array, jax.Array, State], State]
"""Gives the next state from the input's gates, the hidden state's gates and the last state."""


def _lstm_cell(from_input: jax.Array, from_hidden: jax.Array, state: State) -> State:
    i, f, g, o = jnp.split(from_input + from_hidden, 4, -1)
    c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
    return jax.nn.sigmoid(o) * jnp.tanh(c), c


def _gru_cell(from_input: jax.Array, from_hidden: jax.Array, state: State) -> State:
    (r_i, z_i, n_i), (r_h, z_h, n_h) = jnp.split(from_input, 3, -1), jnp.split(from_hidden, 3, -1)
    n = jnp.tanh(n_i + jax.nn.sigmoid(r_i + r_h) * n_h)
    return ((state[0] - n) * jax.nn.sigmoid(z_i + z_h) + n,)


def _tanh_cell(from_input: jax.Array, from_hidden: jax.Array, _: State) -> State:
    return (jnp.tanh(from_input + from_hidden),)


def _relu_cell(from_input: jax.Array, from_hidden: jax.Array, _: State) -> State:
    return (jax.nn.relu(from_input + from_hidden),)


class _Options(NamedTuple):
    cell: Cell
    has_biases: bool
    layers: int
    directions: int
    dropout: float
    batch_first: bool
    matmul_dtype: np.dtype[Any] | None


def _lower(cell: Cell, op: Any, /, *args: Any, **kwargs: Any) -> tuple[JaxTensor, ...]:
    # Only the packed overload has a list, the weights, in fourth place.
    is_packed = "batch_sizes" in kwargs or (len(args) > 3 and isinstance(args[3], list | tuple))
    given = aten_ops.bind(op.data if is_packed else op.input, args, kwargs)
    tensors = aten_ops.tensors_in(given)
    needs_grad = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    if needs_grad and not any(is_traced(array_of(tensor)) for tensor in tensors):
        raise LeftToTorch  # `backward()` must find each op in torch's graph
    x, states, weights, batch_sizes = aten_ops.map_items(
        torch.Tensor,
        array_of,
        (
            given["data" if is_packed else "input"],
            tuple(aten_ops.tensors_in(given["hx"])),
            list(given["params"]),
            given.get("batch_sizes"),
        ),
    )
    narrow = autocast.dtype_for_op()
    if narrow is None and len(dtypes := {array.dtype.name for array in (x, *states, *weights)}) > 1:
        raise RuntimeError(
            "A recurrent layer's input, state and weights must have the same dtype, but they have "
            f"{' and '.join(sorted(dtypes))}."
        )
    options = _Options(
        cell,
        has_biases=given["has_biases"],
        layers=given["num_layers"],
        directions=2 if given["bidirectional"] else 1,
        dropout=given["dropout"] if given["train"] and given["num_layers"] > 1 else 0.0,
        batch_first=given.get("batch_first", False),
        matmul_dtype=None if narrow is None or x.dtype == np.float64 else jax_dtype(narrow),
    )
    key = torchax_state.next_key() if options.dropout else None
    return tuple(map(wrap, _run(options, x, states, weights, batch_sizes, key)))


@partial(jax.jit, static_argnums=0)
def _run(
    options: _Options,
    x: jax.Array,
    states: State,
    weights: Sequence[jax.Array],
    batch_sizes: jax.Array | None,
    key: jax.Array | None,
) -> tuple[jax.Array, ...]:
    if batch_sizes is not None:
        ends, rows = jnp.cumsum(batch_sizes), jnp.arange(len(x))
        steps = jnp.searchsorted(ends, rows, side="right")
        positions = steps, rows - (ends - batch_sizes)[steps]
        shape = len(batch_sizes), states[0].shape[1]
        padded = jnp.zeros((*shape, x.shape[-1]), x.dtype).at[positions].set(x)
        is_active = jnp.arange(shape[1]) < batch_sizes[:, None]
        y, finals = _layers(options, padded, states, weights, is_active, key)
        return y[positions], *finals
    x = x.swapaxes(0, 1) if options.batch_first else x
    if not len(x):
        raise RuntimeError("Expected sequence length to be larger than 0 in RNN")
    y, finals = _layers(options, x, states, weights, None, key)
    results = y.swapaxes(0, 1) if options.batch_first else y, *finals
    is_fused = options.cell is _lstm_cell and states[0].shape == states[1].shape
    if is_fused and options.matmul_dtype is not None:  # the CPU casts oneDNN's LSTM as one op
        return tuple(result.astype(options.matmul_dtype) for result in results)
    return results


def _layers(
    options: _Options,
    x: jax.Array,
    states: State,
    weights: Sequence[jax.Array],
    is_active: jax.Array | None,
    key: jax.Array | None,
) -> tuple[jax.Array, State]:
    count, finals = len(weights) // (options.layers * options.directions), []
    for layer in range(options.layers):
        if layer and key is not None:
            with x64(False):  # or it would draw float64
                layer_key = jax.random.fold_in(key, layer)
                kept = jax.random.bernoulli(layer_key, 1 - options.dropout, x.shape)
            x = jnp.where(kept, x / (1 - options.dropout or 1), np.zeros((), x.dtype))
        outputs = []
        for direction in range(options.directions):
            n = layer * options.directions + direction
            initial, own = tuple(state[n] for state in states), weights[n * count : (n + 1) * count]
            final, output = _scan(options, x, initial, own, is_active, reverse=direction == 1)
            finals.append(final)
            outputs.append(output)
        x = jnp.concatenate(outputs, -1)
    return x, tuple(map(jnp.stack, zip(*finals, strict=True)))


def _scan(
    options: _Options,
    x: jax.Array,
    initial: State,
    weights: Sequence[jax.Array],
    is_active: jax.Array | None,
    reverse: bool,
) -> tuple[State, jax.Array]:
    """Runs one layer in one direction. The weights are in torch's order, with a projection last."""
    w_ih, w_hh, *rest = weights
    b_ih, b_hh = rest[:2] if options.has_biases else (None, None)
    projection = rest[-1] if len(rest) % 2 else None

    def linear(x: jax.Array, weight: jax.Array, bias: jax.Array | None) -> jax.Array:
        dtype = options.matmul_dtype or x.dtype
        wide = jnp.promote_types(dtype, jnp.float32)  # torch rounds once, after adding the bias
        result = jnp.matmul(x.astype(dtype), weight.astype(dtype).T, preferred_element_type=wide)
        return (result if bias is None else result + bias.astype(dtype)).astype(dtype)

    def advance(state: State, from_input: jax.Array) -> State:
        h, *others = options.cell(from_input, linear(state[0], w_hh, b_hh), state)
        return h if projection is None else linear(h, projection, None), *others

    def step(state: State, each: tuple[jax.Array, jax.Array | None]) -> tuple[State, jax.Array]:
        from_input, active = each
        new = advance(state, from_input)
        if active is not None:  # outside its sequence, an example keeps its state
            new = jax.tree.map(partial(jnp.where, active[:, None]), new, state)
        return new, new[0]

    from_inputs = linear(x, w_ih, b_ih)  # one large matmul for all the steps
    # Under autocast the first step may change the state's dtype, which a scan doesn't allow.
    after = jax.eval_shape(advance, initial, from_inputs[0])
    initial = tuple(old.astype(new.dtype) for old, new in zip(initial, after, strict=True))
    return jax.lax.scan(step, initial, (from_inputs, is_active), reverse=reverse)


def _pack(
    input: torch.Tensor, lengths: torch.Tensor, batch_first: bool
) -> tuple[JaxTensor, torch.Tensor]:
    """torch packs the rows' numbers on the host, which also checks the lengths."""
    lengths = _on_host(lengths)
    count = math.prod(shape := input.shape[:2])
    with plain_torch():
        numbers = torch.arange(count, device="cpu").view(shape)
        rows, batch_sizes = torch_internals.PACK_SEQUENCE(numbers, lengths, batch_first)
    positions = np.divmod(array_of(rows), shape[1])
    return on_arrays(lambda x: x[positions], input), batch_sizes


def _pad(
    data: torch.Tensor,
    batch_sizes: torch.Tensor,
    batch_first: bool,
    padding_value: float,
    total_length: int,
) -> tuple[JaxTensor, torch.Tensor]:
    batch_sizes, count = _on_host(batch_sizes), len(data)
    with plain_torch():
        rows, lengths = torch_internals.PAD_SEQUENCE(
            torch.arange(count, device="cpu"), batch_sizes, batch_first, count, total_length
        )

    def gather(x: jax.Array) -> jax.Array:
        padding = jnp.full((1, *x.shape[1:]), padding_value, x.dtype)
        return jnp.concatenate([x, padding])[array_of(rows)]

    return on_arrays(gather, data), lengths


def _on_host(sizes: torch.Tensor) -> torch.Tensor:
    """They decide the result's shape, so JAX raises here if they are traced."""
    values = np.array(array_of(sizes), np.int64)
    with plain_torch():
        return torch.from_numpy(values)


PACKING: dict[Callable[..., Any], Callable[..., Any]] = {
    torch_internals.PACK_SEQUENCE: _pack,
    torch_internals.PAD_SEQUENCE: _pad,
}
LOWERINGS: dict[Callable[..., Any], Callable[..., Any]] = {
    torch.lstm: partial(_lower, _lstm_cell, torch.ops.aten.lstm),
    torch.gru: partial(_lower, _gru_cell, torch.ops.aten.gru),
    torch.rnn_tanh: partial(_lower, _tanh_cell, torch.ops.aten.rnn_tanh),
    torch.rnn_relu: partial(_lower, _relu_cell, torch.ops.aten.rnn_relu),
}
