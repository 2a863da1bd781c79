"""Finds the lists of like layers in a torch model, of which a few can stand for all."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import torch

from shardviz._analysis.scaling import block_of
from shardviz._model.blocks import settings_of
from shardviz._records.communication import Repeats
from shardviz._records.snapshot import Snapshot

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
                shared = t.names * (len({block_of(each, whole) for each in t.names}) > 1)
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
