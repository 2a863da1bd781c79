"""Finds a torch model's repeated layers, and works out its program from those of a few."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from functools import cache
from itertools import groupby
from statistics import median_low
from typing import TypeVar

import torch

from shardviz._core.program import Buffer, Collective, Program, Repeats, Step
from shardviz._core.snapshot import Snapshot
from shardviz._core.tensor import TensorLayout
from shardviz._models.blocks import settings_of

T = TypeVar("T")


@cache
def _pattern(stack: str) -> re.Pattern[str]:
    return re.compile(
        rf"^((?:params\.|grads\.|∂)?{re.escape(stack + ('.' if stack else ''))})(\d+)\b"
    )


def block_of(name: str | None, stack: Repeats) -> int | None:
    """The number of the layer that a module or a tensor belongs to."""
    found = _pattern(stack.name).match(name or "")
    return int(found[2]) if found else None


def _renamed(name: str | None, stack: Repeats, number: int) -> str:
    return _pattern(stack.name).sub(rf"\g<1>{number}", name or "")


def extended(figure: int, stacks: Sequence[Repeats], shorter: Sequence[tuple[Repeats, int]]) -> int:
    """A sample's figure for all layers, from what it is with fewer of each stack in turn."""
    return figure + sum(
        max(0, figure - less) * (stack.count - stack.compiled) // (stack.compiled - fewer.compiled)
        for stack, (fewer, less) in zip(stacks, shorter, strict=True)
    )


def scaled(
    sample: Program, stacks: Sequence[Repeats], shorter: Sequence[tuple[Repeats, Program]]
) -> Program:
    """`sample` has a few layers of each stack, and each of `shorter` has fewer of one."""

    def whole_of(figure: Callable[[Program], int]) -> int:
        return extended(figure(sample), stacks, [(fewer, figure(each)) for fewer, each in shorter])

    footprint = replace(
        sample.footprint,
        arguments=whole_of(lambda program: program.footprint.arguments),
        results=whole_of(lambda program: program.footprint.results),
        temporaries=whole_of(lambda program: program.footprint.temporaries),
    )
    whole = replace(
        sample,
        footprint=footprint,
        flops=whole_of(lambda program: program.flops),
        scaled=tuple(stacks),
        whole_nbytes=whole_of(lambda program: program.whole_nbytes),
    )
    for stack in stacks:
        whole = _with_all_layers(whole, stack)
    return whole


def _with_all_layers(program: Program, stack: Repeats) -> Program:
    """Each layer that wasn't compiled gets what one of its kind got, each of those in turn."""
    cycle = (stack.compiled - stack.lead) // stack.period * stack.period
    first = stack.compiled - cycle

    def repeated(
        items: Iterable[T], name: Callable[[T], str | None], moved: Callable[[T, int], T]
    ) -> tuple[T, ...]:
        result: list[T] = []
        for block, run in groupby(items, lambda item: block_of(name(item), stack)):
            own = list(run)
            result += own
            if block is not None and block >= first:
                copies = range(block + cycle, stack.count, cycle)
                result += (moved(item, number) for number in copies for item in own)
        return tuple(result)

    copies: dict[tuple[int, int], Collective] = {}
    step_copies: dict[tuple[Step, int], Step] = {}

    def collective_in(collective: Collective, number: int) -> Collective:
        """A gather and the list of collectives refer to the same object."""
        old = collective.movement
        movement = replace(
            old,
            name=_renamed(old.name, stack, number),
            other=_renamed(old.other, stack, number),
            before=old.before and _tensor_in(old.before, stack, number),
            after=old.after and _tensor_in(old.after, stack, number),
        )
        module = _renamed(collective.module, stack, number) or None
        moved = replace(collective, module=module, movement=movement)
        return copies.setdefault((id(collective), number), moved)

    def tensors(snapshot: Snapshot) -> Snapshot:
        every = repeated(
            snapshot.tensors,
            lambda t: t.name,
            lambda t, n: _tensor_in(t, stack, n),
        )
        inside = [tensor for tensor in every if block_of(tensor.name, stack) is not None]
        by_layer = iter(sorted(inside, key=lambda tensor: block_of(tensor.name, stack) or 0))
        in_order = (t if block_of(t.name, stack) is None else next(by_layer) for t in every)
        return replace(snapshot, tensors=tuple(in_order))

    def step_in(step: Step, number: int) -> Step:
        def renamed(tensors: tuple[TensorLayout, ...]) -> tuple[TensorLayout, ...]:
            return tuple(_tensor_in(tensor, stack, number) for tensor in tensors)

        if (step, number) not in step_copies:
            step_copies[step, number] = replace(
                step,
                module=_renamed(step.module, stack, number),
                inputs=renamed(step.inputs),
                outputs=renamed(step.outputs),
                collectives=tuple(collective_in(each, number) for each in step.collectives),
                forward=step.forward and step_in(step.forward, number),
            )
        return step_copies[step, number]

    steps = _all_steps(program.steps, stack, range(first, stack.compiled), step_in)
    return replace(
        program,
        steps=tuple(steps),
        collectives=tuple(each for step in steps for each in step.collectives),
        gathers=repeated(
            program.gathers,
            lambda g: g.collective.module,
            lambda g, n: replace(
                g, collective=collective_in(g.collective, n), chain=f"{g.chain}#{n}"
            ),
        ),
        activations=tensors(program.activations),
        gradients=program.gradients and tensors(program.gradients),
        footprint=replace(
            program.footprint, buffers=_all_buffers(program.footprint.buffers, stack)
        ),
    )


def _tensor_in(tensor: TensorLayout, stack: Repeats, number: int) -> TensorLayout:
    name = _renamed(tensor.name, stack, number)
    return tensor if name == tensor.name else replace(tensor, name=name)


def _all_steps(
    steps: Sequence[Step], stack: Repeats, cycle: range, step_in: Callable[[Step, int], Step]
) -> list[Step]:
    """The missing layers follow the last one forwards, and so come before it backwards."""
    result = list(steps)
    for phase in ("forward", "backward"):
        own: dict[int | None, list[Step]] = defaultdict(list)
        for step in steps:
            if step.phase == phase:
                own[block_of(step.module, stack)].append(step)
        if last := own[cycle[-1]]:
            numbers = range(stack.compiled, stack.count)
            at = result.index(last[-1]) + 1 if phase == "forward" else result.index(last[0])
            result[at:at] = (
                step_in(step, number)
                for number in (numbers if phase == "forward" else reversed(numbers))
                for step in own[cycle[(number - cycle.start) % len(cycle)]]
            )
    return result


def _all_buffers(buffers: Sequence[Buffer], stack: Repeats) -> tuple[Buffer, ...]:
    """The missing layers go before the last, and hold what most layers of their kind hold.

    That leaves out what belongs to the layer at work.
    """
    last, missing = stack.compiled - stack.period, stack.count - stack.compiled

    def moved(buffer: Buffer, number: int) -> Buffer:
        return replace(buffer, module=_renamed(buffer.module, stack, number))

    held: Counter[tuple[Buffer, int]] = Counter()
    every = []
    for buffer in buffers:
        block = block_of(buffer.module, stack)
        if block is not None:
            held[moved(buffer, 0), block] += 1
        every.append(buffer if block is None or block < last else moved(buffer, block + missing))
    for buffer in dict.fromkeys(buffer for buffer, _ in held):
        for kind in range(last, stack.compiled):
            alike = range(kind, stack.lead - 1, -stack.period)
            usual = median_low(held[buffer, block] for block in alike)
            numbers = range(kind, kind + missing, stack.period) if usual else ()
            every += (moved(buffer, number) for number in numbers for _ in range(usual))
    return tuple(sorted(every, key=lambda b: (-b.nbytes, block_of(b.module, stack) or 0)))


_FEWER, _MORE = 2, 4


def repeated_layers(model: torch.nn.Module, snapshot: Snapshot) -> list[Repeats]:
    """The outermost lists that are long enough to be worth shortening."""
    stacks: list[Repeats] = []
    for name, module in model.named_modules():
        is_inner = any(block_of(name, stack) is not None for stack in stacks)
        if is_inner or not isinstance(module, torch.nn.ModuleList | torch.nn.Sequential):
            continue
        # This also leaves out a list in which one layer stands twice.
        if [key for key, _ in module.named_children()] != list(map(str, range(len(module)))):
            continue
        whole = Repeats(name, len(module), 0, 1)
        tensors: dict[int, list[Hashable]] = defaultdict(list)
        for t in snapshot.tensors:
            for number in {block_of(each, whole) for each in t.names} - {None}:
                shared = t.names if len({block_of(each, whole) for each in t.names}) > 1 else ()
                tensors[number or 0].append((t.shape, t.dtype, t.placement, shared))
        kinds = [(tuple(tensors[i]), settings_of(layer)) for i, layer in enumerate(module)]
        if stack := _repeats(name, [kinds.index(kind) for kind in kinds]):
            stacks.append(stack)
    return stacks


def _repeats(name: str, kinds: Sequence[int]) -> Repeats | None:
    options = []
    for period in range(1, len(kinds) // 2):
        breaks = [i + 1 for i, kind in enumerate(kinds[:-period]) if kind != kinds[i + period]]
        options.append(Repeats(name, len(kinds), max(breaks, default=0), period))
    best = min(options, key=lambda stack: sum(sample_sizes(stack)), default=None)
    return best if best and sum(sample_sizes(best)) < len(kinds) * 0.75 else None


def sample_sizes(stack: Repeats) -> tuple[int, int]:
    """Two numbers of layers from which whole periods lead to the stack's own."""
    fewer = stack.lead + max(_FEWER, stack.period)
    fewer += (stack.count - fewer) % stack.period
    return fewer, fewer - (_FEWER - _MORE) // stack.period * stack.period
