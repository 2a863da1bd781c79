"""Findings about what a compiled program holds, and about its sheer size."""

from collections.abc import Iterator

from shardviz._core import words
from shardviz._core.finding import Finding
from shardviz._core.program import Buffer, Program
from shardviz._inspect.buffer_groups import like_buffers
from shardviz._inspect.traffic_totals import totals

_WORTH_SAYING = 16 * 2**20
_TIMES_THE_SHARDS = 8
_TIMES_THE_MODEL = 50


def over_capacity(program: Program) -> Iterator[Finding]:
    memory = program.footprint
    if not memory.is_over or memory.limit is None:
        return
    excess = max(1, memory.peak - memory.limit)
    chip = program.compiled_for.name if program.compiled_for else "device"
    about = "about " if program.scaled else ""
    needs = f"{about}{words.size(memory.peak)} of {words.size(memory.limit)}"
    if memory.refused:
        part = ", even with only a few of its layers" if program.scaled else ""
        detail = f"The compiler refuses it{part}: a device needs {needs}."
    else:
        detail = f"With all its layers, a device needs {needs}."
    groups = like_buffers(memory.buffers)[:3]
    groups = [group for group in groups if 10 * group.nbytes >= groups[0].nbytes]
    if groups:
        largest = (f"{group.label} ({words.size(group.nbytes)})" for group in groups)
        detail += f" The largest buffers are those of {', '.join(largest)}."
    if memory.arguments + memory.results > memory.limit:
        detail += " The arguments and results alone are too large: shard them over more devices."
    else:
        detail += " Give each device fewer examples at a time"
        detail += ", or recompute activations." if program.gradients else "."
    yield Finding.of(
        "over-capacity",
        "error",
        tuple(dict.fromkeys(buffer.name for group in groups for buffer in group.items)),
        excess,
        f"It doesn't fit: {words.size(excess)} too much for a {chip}.",
        detail,
        None,
    )


def large_temporary(program: Program) -> Iterator[Finding]:
    memory = program.footprint
    buffer, shards = memory.largest_temporary, max(1, memory.arguments + memory.results)
    least = max(_WORTH_SAYING, _TIMES_THE_SHARDS * shards, (memory.limit or 0) // 10)
    if buffer is None or buffer.nbytes < least:
        return
    if not _is_gathered_weight(buffer, program):
        where = f", at {buffer.source}" if buffer.source and buffer.module else ""
        yield Finding.of(
            "large-temporary",
            "warning",
            (buffer.name,),
            buffer.nbytes,
            f"One temporary takes {words.size(buffer.nbytes)} on each device.",
            f"That is {buffer.nbytes / shards:,.0f} times the device's arguments and results. It "
            f"is {words.array(buffer.dtype, buffer.shape)}, made by {buffer.name}{where}. Shard "
            "it over more devices, or work on a part of it at a time.",
            None,
        )


def _is_gathered_weight(buffer: Buffer, program: Program) -> bool:
    """FSDP makes one matrix whole at a time, and its gradient, however many shards it has."""
    tensors = (program.model or program.inputs).tensors
    matrices = {tuple(sorted(t.shape)) for t in tensors if len(t.shape) == 2 and t.splits != (1, 1)}
    dims = sorted(size for size in buffer.shape if size > 1)
    return any(len(dims) == 2 and _divides(dims, shape) for shape in matrices)


def _divides(dims: list[int], shape: tuple[int, ...]) -> bool:
    orders = (dims, dims[::-1])
    return any(all(whole % part == 0 for part, whole in zip(o, shape, strict=True)) for o in orders)


def heavy_traffic(program: Program) -> Iterator[Finding]:
    moved, whole = sum(c.total_nbytes for c in program.collectives), max(1, program.whole_nbytes)
    if moved < max(_WORTH_SAYING, _TIMES_THE_MODEL * whole):
        return
    # A long loop of small exchanges, as in decoding, is as heavy as it has to be.
    once = [collective.nbytes for collective in program.collectives]
    if sum(once) < _TIMES_THE_MODEL * whole and max(once) < whole / 4:
        return
    (kind, axes), most = next(iter(totals(program.collectives).items()))
    sites = sorted(program.collectives, key=lambda collective: -collective.total_nbytes)
    yield Finding.of(
        "heavy-traffic",
        "warning",
        tuple(dict.fromkeys(c.site for c in sites if (c.kind, c.axes) == (kind, axes))),
        moved,
        f"Each device receives {words.size(moved)}, {moved / whole:,.0f} times the size of the "
        f"{'model and its inputs' if program.model else 'arguments'}.",
        f"FSDP moves about 3 times that in a training step. Of this, {words.size(most.nbytes)} is "
        f"{kind}s over {' and '.join(axes) or 'the mesh'}, and the largest is at {sites[0].site}.",
        None,
    )
