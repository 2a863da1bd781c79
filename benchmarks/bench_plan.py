"""Planning Llama 405B on 8,192 devices beside 8, and the explorer's redraw for 70B."""

import time

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import shardviz as sv
from measure import best_of, run


def main():
    sizes = {"hidden_size": 16384, "intermediate_size": 53248, "num_hidden_layers": 126}
    heads = {"num_attention_heads": 128, "num_key_value_heads": 8, "vocab_size": 128256}
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(**sizes, **heads))
    for options in ({}, {"optimizer": "adam", "chip": "v5p"}):
        (few, _), (many, html) = (
            best_of(5, lambda m=mesh, o=options: sv.plan(model, m, **o).to_html())
            for mesh in ("data=2,model=4", "data=1024,model=8")
        )
        print(
            f"405B {options}: {many * 1e3:.0f} ms and {len(html.encode()) / 1e3:.0f} KB on 8,192 "
            f"devices, {many / few:.2f}× the time on 8"
        )
    job = sv.Training(1024, 8192)
    for options in ({}, {"optimizer": "adam"}, {"job": job}):
        explorer = sv.explore("llama-3.1-70b", "data=32,model=8", chip="v5p", **options)
        changes = {"devices": (512, 64, 1024, 128, 256), "mesh": ("data=64,model=4", "data=256")}
        if "job" in options:
            changes |= {
                "batch": ("512", "2048"),
                "chip": ("h100", "v6e"),
                "length": ("4096", "2048"),
            }
        for name, values in changes.items():
            control, times = explorer._controls.by_name[name], []
            for value in values:
                start = time.perf_counter()
                control.value = value
                times.append(time.perf_counter() - start)
            print(f"70B, {options}, {name}: {min(times) * 1e3:.0f} to {max(times) * 1e3:.0f} ms")


run(main)
