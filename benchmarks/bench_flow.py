"""A flow beside a trace of the same call, from the call to finished HTML."""

import jax

import shardviz as sv
from measure import best_of, in_fresh_process, run


def one_matmul():
    sv.ensure_devices(8)
    sharding = jax.NamedSharding(sv.Mesh({"x": 2, "y": 4}).jax_mesh, jax.P("x", "y"))
    a = jax.ShapeDtypeStruct((4096, 4096), "bfloat16", sharding=sharding)
    flow, trace = (
        best_of(20, lambda call=call: call(lambda a, b: a @ b, a, a).to_html())[0]
        for call in (sv.flow, sv.trace)
    )
    return f"One matmul, warm: {flow * 1e3:.0f} ms, {flow / trace:.2f}× a trace"


def llama_8b(name, devices):
    sv.ensure_devices(devices)
    tokens = jax.ShapeDtypeStruct((devices, 2048), "int32")
    options = {"labels": tokens, "grad": True, "mesh": {"data": devices // 4, "model": 4}}
    call = getattr(sv, name)
    seconds, html = best_of(1, lambda: call("llama-3.1-8b", tokens, **options).to_html())
    return seconds, len(html.encode())


def main():
    print(in_fresh_process(one_matmul))
    for devices in (8, 256):
        (flow, size), (trace, _) = (
            in_fresh_process(llama_8b, n, devices) for n in ("flow", "trace")
        )
        print(
            f"Llama 8B, forward and backward, on {devices} devices: {flow:.1f} s, "
            f"{flow / trace:.2f}× a trace; {size / 1000:.0f} KB of HTML"
        )


run(main)
