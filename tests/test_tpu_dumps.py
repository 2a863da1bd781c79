"""Reads what the TPU's compiler wrote of small programs. `make tpu-dumps` writes it anew."""

from dataclasses import replace

import pytest

import shardviz as sv
from shardviz._core.hardware import CHIPS
from shardviz._core.placement import DeviceMesh
from shardviz._xla.compat.hlo_dump import Refusal, refusal_in
from shardviz._xla.dumps import read_dump
from shardviz._xla.flow.graph import HloGraph
from shardviz._xla.flow.steps import Traced
from shardviz._xla.hlo.collectives import find_collectives
from shardviz._xla.hlo.origin import marked_modules
from shardviz._xla.hlo.parser import CutShort, HloModule
from tpu_programs import CASES, LAYERS, WIDTH, by_kind, saved_dump

GIB = 2**30


def read(name, **changes):
    case = CASES[name]
    names = ["down", "up", "x"] if case.scanned else [*["down", "up"] * LAYERS, "x"]
    dump = saved_dump(name)._replace(**changes)
    return read_dump(
        dump, DeviceMesh.of_sizes(case.sizes), True, marked_modules([]), Traced([], names, [], [])
    )


@pytest.mark.parametrize("name", ["fused", "sparse-cores"])
def test_bytes_agree_with_a_count_by_hand(name):
    collectives = read(name).collectives
    assert by_kind(collectives) == CASES[name].by_hand
    assert all(each.source.startswith("tpu_programs.py:") and not each.note for each in collectives)
    assert {each.phase for each in collectives if each.kind == "reduce-scatter"} == {"backward"}


def test_a_gather_that_is_spread_over_fusions_or_sent_round_a_ring_counts_once():
    case, collectives = CASES["overlapped"], read("overlapped").collectives
    assert all(each.count for each in collectives)
    assert {"all-gather", "collective-permute"} <= {each.kind for each in collectives}

    def received(phase):
        sizes = {"reduce-scatter": case.data}
        return sum(c.total_nbytes * sizes.get(c.kind, 1) for c in collectives if c.phase == phase)

    # A ring takes a step more or less than there are shards. Unrolled, no weight is gathered twice.
    assert received("forward") == pytest.approx(2 * LAYERS * case.matrix, rel=1 / 8)
    assert received("backward") == pytest.approx(2 * LAYERS * case.matrix, rel=1 / 8)


@pytest.mark.parametrize("name", CASES)
def test_flops_and_memory(name):
    case, reading = CASES[name], read(name)
    memory, weights = reading.footprint, 2 * LAYERS * case.matrix // case.data
    assert reading.flops == pytest.approx(case.flops, rel=0.01)
    assert memory.arguments == weights + case.activation
    assert memory.results == pytest.approx(weights, rel=0.001)
    assert sum(buffer.nbytes for buffer in memory.buffers) == max(memory.timeline)
    assert 0.85 * memory.peak < max(memory.timeline) <= memory.peak
    assert 0.1 < memory.backward_from / len(memory.timeline) < 0.7
    (x,) = (buffer for buffer in memory.buffers if buffer.module == "x")
    assert (x.kind, x.shape, x.dtype) == ("argument", (case.tokens // case.data, WIDTH), "bfloat16")


def test_a_refusal_has_the_compilers_figure_and_the_buffers():
    memory, refusal = read("refused").footprint, saved_dump("refused").outcome
    assert memory.is_over
    assert memory.peak == pytest.approx(refusal.needed, abs=0.005 * GIB)
    assert memory.limit == CHIPS["v5e"].memory
    largest = memory.buffers[0]
    assert (largest.shape[0], largest.nbytes) == (LAYERS, LAYERS * CASES["refused"].activation)
    assert largest.source.startswith("tpu_programs.py:")


def test_a_refusal_before_any_buffer_was_placed():
    memory = read("refused", final="", assignment="", live_ranges="").footprint
    assert (memory.peak, memory.buffers) == (saved_dump("refused").outcome.needed, ())


@pytest.mark.parametrize("part", ["partitioned", "final", "assignment", "live_ranges"])
@pytest.mark.parametrize("share", [0, 0.5])
def test_a_dump_that_is_cut_short(part, share):
    text = getattr(saved_dump("fused"), part)
    with pytest.raises(CutShort):
        read("fused", **{part: text[: int(share * len(text))]})


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (
            "RESOURCE_EXHAUSTED: Ran out of memory on HBM, the total memory required for HLO "
            "temporaries (1.50T) exceeds available HBM (15.75G).",
            Refusal(1536 * GIB, 15.75 * GIB),
        ),
        (
            "Ran out of memory in memory space hbm. Used 28.50G of 15.75G hbm. Exceeded hbm",
            Refusal(28.5 * GIB, 15.75 * GIB),
        ),
        (
            "Allocation (size=68719476736) would exceed memory (size=17179869184) :: "
            "#allocation7 [shape = 'f32[8]', space=hbm, size = 0xffffffffffffffff]",
            Refusal(64 * GIB, 16 * GIB),
        ),
        ("Ran out of memory in memory space vmem. Used 130.00M of 128.00M vmem.", None),
    ],
)
def test_the_ways_in_which_a_refusal_is_worded(message, expected):
    assert refusal_in(message) == expected


def test_the_view_of_a_program_that_does_not_fit(tmp_path):
    on_cpus = CASES["refused"]._replace(tokens=64).trace(sv.Mesh(CASES["refused"].sizes))
    footprint = read("refused").footprint
    trace = sv.Trace(
        replace(on_cpus._program, backend="tpu", compiled_for=CHIPS["v5e"], footprint=footprint)
    )
    finding = trace.findings[0]
    assert (finding.code, finding.severity) == ("over-capacity", "error")
    assert finding.nbytes == trace.peak_nbytes - 15.75 * GIB
    assert "6.0 GiB" in finding.message or "12.0 GiB" in finding.message
    opening = str(trace).splitlines()[2]
    assert opening.startswith("Peak memory")
    assert "of the 15.8 GiB usable on a TPU v5e" in opening
    assert "bf16[3,1048576,1024]" in str(trace)
    assert "sv-chart" in trace.to_html().partition("</style>")[2]
    trace.save(tmp_path / "trace.png")
    with pytest.raises(sv.ShardingError, match="over-capacity"):
        sv.check(trace)


GROUPS = "replica_groups={{0,1}}"
PAIRS = "source_target_pairs={{0,1},{1,0}}"


@pytest.mark.parametrize(
    ("start", "done", "expected"),
    [
        (f"(f32[4], f32[8]) all-gather-start(%p), {GROUPS}", "all-gather", [("all-gather", 32)]),
        (
            f"((f32[4], f32[4]), (f32[8], f32[8])) all-gather-start(%p, %p), {GROUPS}",
            "all-gather",
            [("all-gather", 64)],
        ),
        (
            f"(f32[4], f32[4]) all-reduce-start(%p, %p), {GROUPS}",
            "all-reduce",
            [("all-reduce", 32)],
        ),
        (
            f"((f32[4]), f32[2]) reduce-scatter-start(%p), {GROUPS}",
            "reduce-scatter",
            [("reduce-scatter", 8)],
        ),
        (
            f"(f32[4]{{0:T(128)S(1)}}, f32[4], u32[], u32[]) collective-permute-start(%p), {PAIRS}",
            "collective-permute",
            [("collective-permute", 16)],
        ),
        ("(f32[4], u32[], token[]) send(%p), is_host_transfer=true", "send", []),
        ("(f32[4], u32[], token[]) recv(%p), is_host_transfer=true", "recv", []),
    ],
)
def test_asynchronous_forms(start, done, expected):
    text = (
        "ENTRY %main (p: f32[4]) -> f32[8] {\n  %p = f32[4]{0} parameter(0)\n"
        f"  %start = {start}\n  ROOT %done = f32[8]{{0}} {done}-done(%start)\n}}"
    )
    found = find_collectives(HloModule(text), DeviceMesh.of_sizes({"x": 2}), marked_modules([]))
    collectives = [each.collective for each in found]
    assert [(each.kind, each.nbytes) for each in collectives] == expected
    assert all(each.axes == ("x",) for each in collectives)


@pytest.mark.parametrize("name", CASES)
def test_a_flows_graph_reads_the_tpus_text(name):
    """The saved dumps lack the stage that a flow reads, so the one after it stands in."""
    program, mesh = HloModule(saved_dump(name).partitioned), DeviceMesh.of_sizes(CASES[name].sizes)
    graph = HloGraph(program, mesh, [], [], [])
    dots = [
        i
        for c in program.computations.values()
        for i in c.instructions.values()
        if i.opcode == "dot"
    ]
    assert (
        {node.instruction.name for node in graph.nodes if node.opcode == "dot"}
        == {d.name for d in dots}
        != set()
    )
