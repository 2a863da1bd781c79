"""Waste gets no tick, each fix clears its finding, and sound steps get no warning."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import shardviz as sv
from support import jax_mesh

MESH = jax_mesh(data=2, model=4)


def array(shape, *spec, mesh=MESH, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, P(*spec)))


def codes(flow):
    return [(finding.code, finding.severity) for finding in flow.findings]


def pasted(fix, x):
    """What `x` is after the fix."""
    namespace = {"sv": sv, "x": x}
    exec(fix, namespace)
    return namespace["x"]


class Model(nnx.Module):
    def __init__(self, rngs):
        def init(*spec):
            return nnx.with_partitioning(nnx.initializers.normal(), spec)

        self.embed = nnx.Embed(3200, 256, embedding_init=init("model", "data"), rngs=rngs)
        self.norm = nnx.RMSNorm(256, rngs=rngs)
        self.up = nnx.Linear(
            256, 1024, use_bias=False, kernel_init=init("data", "model"), rngs=rngs
        )
        self.down = nnx.Linear(
            1024, 256, use_bias=False, kernel_init=init("model", "data"), rngs=rngs
        )

    def __call__(self, tokens, fix):
        x = self.embed(tokens)
        x = pasted(fix, x)
        return x + self.down(jax.nn.gelu(self.up(self.norm(x))))


def test_every_device_works_on_the_whole_batch():
    with jax.set_mesh(MESH):
        model = nnx.merge(*nnx.get_abstract_model(lambda: Model(nnx.Rngs(0)), MESH))

    def flow_of(fix, shape=(64, 256)):
        def step(model, tokens):
            return nnx.value_and_grad(lambda model: (model(tokens, fix) ** 2).mean())(model)

        return sv.flow(step, model, array(shape, "data", dtype="int32"))

    before = flow_of("")
    assert codes(before) == [("batch-unsplit", "warning")]
    (finding,) = before.findings
    assert set(finding.names) == {"up", "down"}
    assert next(step.source for step in before if step.op == "gather") in finding.fix
    after = flow_of(finding.fix)
    assert codes(after) == []
    assert after.trace.nbytes < before.trace.nbytes
    # For a few tokens it is the cheaper way, which is worth knowing but no fault.
    small = flow_of("", (8, 4))
    assert codes(small) == [("batch-unsplit", "note")]
    assert "no problems found" not in str(small)


def test_the_batch_is_found_among_plain_arrays():
    def loss(weights, tokens, fix=""):
        x = pasted(fix, weights["embed"][tokens])
        return (jnp.tanh(x @ weights["up"]) @ weights["down"]).sum()

    weights = {
        "embed": array((3200, 256), "model", "data"),
        "up": array((256, 1024), "data", "model"),
        "down": array((1024, 256), "model", "data"),
    }
    tokens = array((64, 256), "data", dtype="int32")
    finding = sv.flow(loss, weights, tokens).findings[0]
    assert (finding.code, finding.severity) == ("batch-unsplit", "warning")
    assert "batch-unsplit" not in dict(codes(sv.flow(loss, weights, tokens, fix=finding.fix)))


def scanned(x, fix):
    return lax.map(jnp.sin, pasted(fix, x))


def recurrent(x, fix):
    x, state = pasted(fix, x), lax.with_sharding_constraint(jnp.ones((4096, 64)), P("data"))
    return lax.fori_loop(
        0, 9, lambda _, h: lax.with_sharding_constraint(jnp.tanh(h @ x), P("data")), state
    )


@pytest.mark.parametrize("function", [scanned, recurrent])
def test_a_collective_that_could_stand_before_its_loop(function):
    x = array((64, 64), "data")
    before = sv.flow(function, x, "")
    assert codes(before) == [("loop-invariant", "warning")]
    after = sv.flow(function, x, before.findings[0].fix)
    assert codes(after) == []
    assert [(c.kind, c.count) for c in after.collectives] == [("all-gather", 1)]


def test_gradient_accumulation_may_gather_for_each_microbatch():
    def step(w, batches):
        def add(total, x):
            gradient = jax.grad(lambda w: jnp.tanh(x @ w).sum())(w)
            return total + gradient, None

        return lax.scan(add, jnp.zeros_like(w), batches)[0]

    flow = sv.flow(step, array((64, 64), "data"), array((4, 4096, 64), None, "data"))
    assert codes(flow) == [("loop-invariant", "note")]


def test_an_unchecked_shard_maps_gradient_sums_equal_copies():
    specs = {"mesh": MESH, "in_specs": P("data"), "out_specs": P("data")}
    x = array((64, 64), "data")
    before = sv.flow(jax.shard_map(jnp.sin, **specs, check_vma=False), x, grad=sv.grad)
    assert codes(before) == [("summed-copies", "warning")]
    namespace = {}
    exec(before.findings[0].fix, namespace)
    after = sv.flow(namespace["shard_map"](jnp.sin, **specs), x, grad=sv.grad)
    assert codes(after) == []
    assert after.trace.nbytes == 4


def test_a_needed_sum_in_an_unchecked_shard_map_is_left_alone():
    specs = {
        "mesh": MESH,
        "in_specs": (P(), P(("data", "model"))),
        "out_specs": P(("data", "model")),
    }
    function = jax.shard_map(lambda w, x: jnp.tanh(x @ w), **specs, check_vma=False)
    flow = sv.flow(function, array((64, 64)), array((64, 64), ("data", "model")), grad=True)
    assert max(c.nbytes for c in flow.collectives) == 64 * 64 * 4
    assert codes(flow) == []


def test_the_fix_for_an_unpartitioned_op_has_a_clean_gradient():
    def op(x):
        return jnp.cumsum(x, 1)

    x = array((64, 64), None, "data")
    (finding,) = sv.flow(op, x).findings
    namespace = {"sv": sv, "op": op}
    exec(finding.fix, namespace)
    flow = sv.flow(lambda x: namespace["op"](x) ** 2, x, grad=sv.grad)
    assert (finding.code, codes(flow)) == ("unpartitioned", [])


@pytest.mark.parametrize("explicit", [False, True])
def test_a_large_matmul_that_every_device_repeats(explicit):
    def function(a, b, fix=""):
        return pasted(fix, a) @ b

    mesh = jax_mesh(explicit=explicit, data=2, model=4)
    a = array((1024, 1024), mesh=mesh)
    before = sv.flow(function, a, a)
    assert codes(before) == [("repeated-matmul", "warning")]
    after = sv.flow(function, a, a, fix=before.findings[0].fix)
    assert (codes(after), after.trace.flops) == ([], before.trace.flops // 8)
    small = array((64, 64), mesh=mesh)
    assert codes(sv.flow(function, small, small)) == []


@pytest.mark.parametrize(
    ("up", "down", "batch"),
    [
        (P(), P(), P(("data", "model"))),
        (P(("data", "model")), P(("data", "model")), P(("data", "model"))),
        (P(None, ("data", "model")), P(("data", "model")), P()),
        (P(None, "model"), P("model"), P("data")),
        (P("data", "model"), P("model", "data"), P("data")),
    ],
    ids=["data parallel", "fsdp", "tensor parallel", "data and tensor", "fsdp and tensor"],
)
def test_sound_steps_have_no_findings(up, down, batch):
    def loss(weights, x):
        for pair in weights:
            x = lax.with_sharding_constraint(x + jax.nn.gelu(x @ pair[0]) @ pair[1], batch)
        return (x**2).mean()

    weights = [(array((512, 2048), *up), array((2048, 512), *down))] * 2
    assert codes(sv.flow(loss, weights, array((64, 512, 512), *batch), grad=sv.grad)) == []


@pytest.mark.parametrize("axis", ["expert", "x"])
def test_a_sound_expert_step_has_no_findings(axis):
    mesh = jax_mesh(**{axis: 8})

    def loss(experts, x, routes):
        sent = jnp.einsum("bsec,bsm->ebcm", routes, x)
        sent = lax.with_sharding_constraint(sent, P(axis))
        hidden = jax.nn.gelu(jnp.einsum("ebcm,emh->ebch", sent, experts[0]))
        back = jnp.einsum("ebch,ehm->ebcm", hidden, experts[1])
        back = lax.with_sharding_constraint(back, P(None, axis))
        return (jnp.einsum("bsec,ebcm->bsm", routes, back) ** 2).mean()

    experts = [array(shape, axis, mesh=mesh) for shape in ((8, 256, 1024), (8, 1024, 256))]
    x, routes = (array(shape, axis, mesh=mesh) for shape in ((16, 256, 256), (16, 256, 8, 64)))
    flow = sv.flow(loss, experts, x, routes, grad=sv.grad)
    assert "all-to-all" in {c.kind for c in flow.collectives}
    assert codes(flow) == []


def test_the_fix_for_a_constraint_that_gathers_takes_its_place():
    def loss(weights, x, fix):
        def layer(x, w):
            return pasted(fix, jnp.tanh(x @ w)), None

        return lax.scan(layer, x, weights)[0].sum()

    arguments = array((4, 128, 128), None, "data", "model"), array((64, 128), "data")
    own = 'import jax; x = jax.lax.with_sharding_constraint(x, jax.P("data"))'
    (finding,) = sv.flow(loss, *arguments, own, grad=sv.grad).findings
    assert (finding.code, "in place of the constraint" in finding.fix) == ("unpartitioned", True)
    assert codes(sv.flow(loss, *arguments, finding.fix, grad=sv.grad)) == []
