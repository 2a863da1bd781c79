"""A Llama made in its shards, beside one made on the CPU and then sharded."""

import time

import jax

import shardviz as sv
from measure import in_fresh_process, peak_mib, run


def make(layers, in_shards):
    sv.ensure_devices(8, emulate=True)
    import torchax
    from transformers import LlamaConfig, LlamaForCausalLM

    # Start-up is the same for both routes, and would hide the difference.
    torchax.default_env()
    sizes = {"hidden_size": 512, "intermediate_size": 1376, "num_attention_heads": 8}
    config = LlamaConfig(num_hidden_layers=layers, vocab_size=32000, **sizes)
    mesh = sv.Mesh.fsdp_mesh()
    before, start = peak_mib(), time.perf_counter()
    if in_shards:
        model = mesh.initialize_model_sharded(LlamaForCausalLM, (config,), seed=0)
    else:
        model = mesh.shard_model(LlamaForCausalLM(config))
    jax.block_until_ready([parameter.jax() for parameter in model.parameters()])
    return time.perf_counter() - start, peak_mib() - before, sv.layout(model).nbytes / 2**20


def main():
    print("Llama of width 512 on 8 emulated devices, whose shards count towards the peak.")
    print("layers  route            seconds  weights MiB  peak growth MiB")
    seconds = {}
    for layers in (2, 32):
        for in_shards, route in ((True, "in shards"), (False, "CPU, then shard")):
            seconds[layers, in_shards], peak, weights = in_fresh_process(make, layers, in_shards)
            print(f"{layers:6}  {route:15}  {seconds[layers, in_shards]:7.2f}", end="")
            print(f"  {weights:11.0f}  {peak:15.0f}")
    print(f"In shards, 32 layers take {seconds[32, True] / seconds[2, True]:.1f}× the time of 2.")


run(main)
