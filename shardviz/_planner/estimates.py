"""Estimates a job on a mesh, and settles what the job leaves open."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from shardviz._core import words
from shardviz._core.errors import ShardingError
from shardviz._core.estimate import OVER, Estimate
from shardviz._core.hardware import Chip, is_rented
from shardviz._core.jobs import REMAT, Job, Serving, Training
from shardviz._core.types import bits_of
from shardviz._planner.device_state import DeviceState
from shardviz._planner.device_work import device_work_of
from shardviz._planner.rates import rates_of
from shardviz._planner.steps import JobStep, Time
from shardviz._planner.workload import Workload

_WAITS = 0.1
"""From this share of a step, waiting for an axis is what holds a job back."""


class Indivisible(ShardingError):
    """A batch doesn't divide over a mesh."""


def estimate(work: Workload, held: DeviceState, job: Job, chip: Chip) -> Estimate:
    """With the fastest settings that fit, or else those that need the least memory."""
    require_divisible(job, held)
    return min(estimates(step_of(work, held, chip), job, chip), key=sort_key)


def step_of(work: Workload, held: DeviceState, chip: Chip) -> JobStep:
    return JobStep(work, held, device_work_of(work, held, chip), rates_of(chip, work.itemsize))


def sort_key(estimate: Estimate) -> tuple[bool, float, int]:
    """The lower the better."""
    peak = estimate.peak_nbytes
    return (False, estimate.seconds or 0, 0) if peak <= estimate.capacity else (True, 0, peak)


def estimates(step: JobStep, job: Job, chip: Chip) -> Iterator[Estimate]:
    """One for each remat that the job allows, with as few microbatches as fit."""
    examples = job.batch // step.held.size(step.held.batch)
    if isinstance(job, Serving):
        yield _serving(step, job, chip, examples)
        return
    chosen = tuple(name for name in ("remat", "microbatches") if getattr(job, name) is None)
    for remat in [job.remat] if job.remat else REMAT:
        tried = []
        for count in [job.microbatches] if job.microbatches else divisors(examples):
            memory = step.training_memory(examples // count, remat, count)
            tried.append((sum(memory.values()), count, memory))
            if tried[-1][0] <= chip.memory:
                break
        _, count, memory = min(tried)
        time = step.training_time(examples // count, remat, count)
        found = _made(step, replace(job, remat=remat, microbatches=count), chip, memory, time)
        yield replace(found, moments=step.moments(examples // count, remat), chosen=chosen)


def least_seconds(step: JobStep, job: Job) -> float:
    """No remat or microbatch makes a step shorter than this."""
    examples = job.batch // step.held.size(step.held.batch)
    return (
        sum(step.training_time(examples, "none", 1).parts.values())
        if isinstance(job, Training)
        else 0
    )


@lru_cache(maxsize=256)
def divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def _serving(step: JobStep, job: Serving, chip: Chip, examples: int) -> Estimate:
    itemsize = bits_of(job.cache_dtype) / 8 if job.cache_dtype else step.work.itemsize
    memory = step.serving_memory(examples, itemsize)
    one, two = (sum(step.serving_memory(count, itemsize).values()) for count in (1, 2))
    most = max(0, 1 + (chip.memory - one) // max(1, two - one)) * step.held.size(step.held.batch)
    if "cache" not in memory:
        return replace(
            _made(step, job, chip, memory, step.forward_time(examples)), largest_batch=most
        )
    found = _made(step, job, chip, memory, step.token_time(examples, memory["cache"]))
    first = sum(step.forward_time(1).parts.values()) or None
    return replace(found, first_token_seconds=first, largest_batch=most)


def _made(step: JobStep, job: Job, chip: Chip, memory: dict[str, int], time: Time) -> Estimate:
    work, devices = step.work, math.prod(step.held.sizes.values())
    peak, notes = devices * chip.flops, work.assumptions
    if step.loads.is_cache_copied:
        axis = f"{step.held.tensor[0]}={step.held.size(step.held.tensor)}"
        notes += (
            f"The KV cache's heads don't divide by {axis}, so shardviz copies it along that axis.",
        )
    if not is_rented(chip, devices):
        notes += (f"{devices:,} × {chip.name} is no size that is rented: see docs/chips.md.",)
    phase = "training" if isinstance(job, Training) else "next token" if "cache" in memory else ""
    tokens = job.batch * (1 if phase == "next token" else work.tokens)
    ideal = job.batch * work.flops[phase or "forward"] / peak if peak else 0
    limit = _limit(memory, chip, time, is_training=phase == "training")
    return Estimate(job, memory, chip.memory, *time, tokens, ideal, limit, notes)


def _limit(memory: dict[str, int], chip: Chip, time: Time, is_training: bool) -> str:
    if (peak := sum(memory.values())) > chip.memory:
        part = max(memory, key=memory.__getitem__)
        share = f"{words.size(memory[part])} of the {words.size(peak)} needed"
        return f"Limited by memory: the largest part is the {words.part(part)}, at {share}."
    if not time.parts:
        return "Only memory is estimated: times need a chip's name, and not its size."
    total = sum(time.parts.values())
    waits = {name: seconds for name, seconds in time.parts.items() if name.startswith(OVER)}
    worst = max(waits, key=waits.__getitem__, default="")
    moving = time.parts.get("memory traffic", 0)
    computing = total - moving - sum(waits.values())
    if worst and sum(waits.values()) >= max(_WAITS * total, moving if moving > computing else 0):
        return f"Limited by {worst}: {waits[worst] / total:.0%} of a step waits for it."
    if moving > computing:
        read = "KV cache" if memory.get("cache", 0) > memory["weights"] else "weights"
        why = "the batch on a device is small" if is_training else f"each step reads the {read}"
        return f"Limited by memory bandwidth: {why}."
    if again := time.parts.get("recomputation", 0) / total:
        return f"Limited by compute, and {again:.0%} of a step is recomputation."
    return "Limited by compute: communication hides behind it." if waits else "Limited by compute."


def require_divisible(job: Job, held: DeviceState) -> None:
    replicas, count = held.size(held.batch), getattr(job, "microbatches", None) or 1
    unit = replicas * count
    if job.batch % unit == 0:
        return
    axes = " × ".join(f"{a}={held.sizes[a]}" for a in held.batch if held.sizes[a] > 1)
    among = [f"over {axes}"] if axes else []
    if count > 1:
        among.append(f"into {count} microbatches")
    near = dict.fromkeys(n for n in (job.batch // unit * unit, (job.batch // unit + 1) * unit) if n)
    advice = f"Use a multiple of {unit:,}, such as {' or '.join(f'{n:,}' for n in near)}"
    if job.batch % replicas == 0:
        fewer = words.some([str(n) for n in divisors(job.batch // replicas)], 8)
        advice += f", or one of these numbers of microbatches: {fewer}"
    raise Indivisible(f"A batch of {job.batch:,} doesn't divide {' and '.join(among)}. {advice}.")
