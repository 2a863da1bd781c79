"""From an object to finished HTML, beside JAX's visualiser and treescope."""

import contextlib
import io
import time
import tracemalloc

import jax
import numpy as np
import treescope
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import shardviz as sv
from measure import best_of, in_fresh_process, run


def llama_like(mesh):
    """The 291 tensors of Llama 8B, at a sixteenth of its width."""
    column, row, hidden = P("model", "data"), P("data", "model"), 256
    layer = {
        "self_attn.q_proj": ((hidden, hidden), column),
        "self_attn.k_proj": ((64, hidden), column),
        "self_attn.v_proj": ((64, hidden), column),
        "self_attn.o_proj": ((hidden, hidden), row),
        "mlp.gate_proj": ((896, hidden), column),
        "mlp.up_proj": ((896, hidden), column),
        "mlp.down_proj": ((hidden, 896), row),
        "input_layernorm": ((hidden,), P()),
        "post_attention_layernorm": ((hidden,), P()),
    }
    tensors = {f"model.layers.{i}.{name}": layer[name] for i in range(32) for name in layer}
    tensors |= dict.fromkeys(["model.embed_tokens", "lm_head"], ((8016, hidden), column))
    tensors["model.norm"] = ((hidden,), P())
    return {
        f"{name}.weight": jax.device_put(np.zeros(shape, "float16"), NamedSharding(mesh, spec))
        for name, (shape, spec) in tensors.items()
    }


def against_peers(data, model):
    sv.ensure_devices(data * model)
    tree = llama_like(sv.Mesh({"data": data, "model": model}).jax_mesh)
    sv.layout(np.ones(1)).to_html()  # loads the modules, and nothing about this mesh

    def visualiser():
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            for array in tree.values():
                jax.debug.visualize_array_sharding(array)
        return printed.getvalue()

    def with_treescope():
        figures = [treescope.render_array_sharding(array) for array in tree.values()]
        return treescope.render_to_html(treescope.figures.inline(*figures), compressed=False)

    first, html = best_of(1, lambda: sv.layout(tree).to_html())
    again, _ = best_of(5, lambda: sv.layout(tree).to_html())
    floor, _ = best_of(5, lambda: [(a.shape, a.sharding.spec) for a in tree.values()])
    loop, _ = best_of(1, visualiser)
    peer, peer_html = best_of(1, with_treescope)
    return (
        f"{len(tree)} tensors, {data * model} devices: {first * 1e3:.1f} ms at first, "
        f"{again * 1e3:.1f} ms again, {len(html.encode()) / 1e3:.0f} KB\n"
        f"  visualize_array_sharding loop {loop:.2f} s ({loop / first:.0f}× the first call)\n"
        f"  treescope {peer:.2f} s ({peer / first:.0f}×), {len(peer_html) / 1e6:.1f} MB\n"
        f"  reading shapes and specs {floor * 1e3:.2f} ms (shardviz takes {again / floor:.0f}×)"
    )


def scaling():
    sv.ensure_devices(8)
    sharding = NamedSharding(sv.Mesh({"x": 8}).jax_mesh, P("x"))
    lines = []
    for count in (500, 5_000, 50_000):
        names = (f"layers.{i}.experts.{j}.weight" for i in range(50) for j in range(count // 50))
        tree = {name: jax.device_put(np.zeros((8, 8), "int8"), sharding) for name in names}
        seconds, html = best_of(3, lambda tree=tree: sv.layout(tree).to_html())
        tracemalloc.start()
        sv.layout(tree).to_html()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        lines.append(
            f"{count:,} tensors: {seconds * 1e3:.0f} ms, peak {peak / 2**20:.1f} MiB, "
            f"{len(html) / 1e3:.0f} KB"
        )
    too_many, start = [np.ones(1)] * 5_000_000, time.perf_counter()
    with contextlib.suppress(ValueError):
        sv.layout(too_many)
    return "\n".join([*lines, f"5,000,000 tensors: refused in {time.perf_counter() - start:.1f} s"])


def main():
    print(in_fresh_process(against_peers, 2, 4))
    print(in_fresh_process(against_peers, 32, 8))
    print(in_fresh_process(scaling))


run(main)
