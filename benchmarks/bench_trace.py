"""Tracing Llama 8B beside a bare compile, and interop's communication beside plain torchax."""

import jax
import numpy as np
import torch
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from transformers import LlamaConfig, LlamaForCausalLM

import shardviz as sv
from measure import best_of, in_fresh_process, peak_mib, run
from shardviz import interop


def megatron():
    sv.ensure_devices(8)
    return sv.Mesh({"data": 2, "model": 4}, sv.ParallelSharder(tensor="model"))


def logits_of(model, call_torch):
    def logits(state, tokens):
        return torch.func.functional_call(model, state, (tokens,), {"use_cache": False}).logits

    return lambda state, tokens: call_torch(logits, state, tokens)


def llama_8b(traced):
    mesh = megatron()
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
    with torch.device("meta"):
        config = LlamaConfig(
            **sizes, num_attention_heads=32, num_key_value_heads=8, vocab_size=128256
        )
        model = LlamaForCausalLM(config).to(torch.bfloat16).eval()

    def shape(dims, dtype, *spec):
        return jax.ShapeDtypeStruct(dims, dtype, sharding=NamedSharding(mesh.jax_mesh, P(*spec)))

    tokens = shape((8, 512), "int32", "data")
    state = {
        name: shape(t.shape, t.dtype, *(axes or None for axes in t.placement.spec))
        for name, t in sv.plan(model, mesh).items()
    }
    if traced:
        seconds, _ = best_of(
            1, lambda: sv.trace(model, tokens, mesh=mesh, use_cache=False).to_html()
        )
    else:
        forward = jax.jit(logits_of(model, interop.call_torch))
        seconds, _ = best_of(1, lambda: forward.lower(state, tokens).compile())
    return seconds, peak_mib()


def beside_torchax(attention):
    import torchax.interop

    mesh = megatron()
    sizes = {"hidden_size": 512, "intermediate_size": 1408, "num_hidden_layers": 4}
    config = LlamaConfig(
        **sizes, num_attention_heads=8, vocab_size=1024, attn_implementation=attention
    )
    model = mesh.shard_model(LlamaForCausalLM(config).eval())
    state = interop.jax_view(dict([*model.named_parameters(), *model.named_buffers()]))
    tokens = mesh.shard_model(np.zeros((8, 128), "int32"), lambda *_: P("data"))
    results = []
    for call_torch in (interop.call_torch, torchax.interop.call_torch):
        forward = logits_of(model, call_torch)
        step = jax.jit(forward).lower(state, tokens).compile()
        seconds, _ = best_of(10, lambda step=step: step(state, tokens).block_until_ready())
        results.append((sv.trace(forward, state, tokens).nbytes, seconds))
    (ours, our_time), (theirs, their_time) = results
    return (
        f"{attention}: {ours / 2**20:.1f} MiB moved, {ours / theirs:.2f}× plain torchax; "
        f"step {our_time * 1e3:.0f} ms, {our_time / their_time:.2f}×"
    )


def main():
    (traced, peak), (bare, _) = (in_fresh_process(llama_8b, flag) for flag in (True, False))
    print(
        f"Llama 8B: traced in {traced:.1f} s, {traced / bare:.2f}× a bare compile; {peak:.0f} MiB"
    )
    for attention in ("eager", "sdpa"):
        print(in_fresh_process(beside_torchax, attention))


run(main)
