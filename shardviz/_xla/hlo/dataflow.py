"""Follows a gathered array through a partitioned program, to its source and to its uses."""

import re

from shardviz._core.placement import DeviceMesh, Spec
from shardviz._core.program import Work
from shardviz._core.types import Shape
from shardviz._xla.hlo.parser import Computation, Instruction, axes_of, device_groups

_RESHAPES = ("copy", "reshape", "transpose", "convert", "bitcast")
_PLUMBING = (*_RESHAPES, "tuple", "get-tuple-element", "all-gather")
_FAMILIAR_NAMES = {"conditional": "callback", "reduce-window": "cumulative or windowed op"}
_SEARCH_LIMIT = 500


def source_chain(computation: Computation, gather: Instruction) -> list[Instruction]:
    """The gather and what leads to it, back to the first step that computes anything."""
    chain = [gather]
    passing = (*_RESHAPES, "all-gather", "collective-permute", "slice", "dynamic-slice")
    while chain[-1].opcode in passing:
        chain.append(computation.operands(chain[-1])[0])
    return chain


def _splits(instruction: Instruction) -> bool:
    """Whether it is the partitioner's slice of a device's own part, and not the user's index."""
    return instruction.opcode == "dynamic-slice" and "dynamic_slice" not in instruction.op_name


def is_only_sliced(computation: Computation, instruction: Instruction) -> bool:
    users = computation.users[instruction.name]
    return bool(users) and all(
        _splits(user) or (user.opcode in _RESHAPES and is_only_sliced(computation, user))
        for user in users
    )


def spec_before(chain: list[Instruction], rank: int, mesh: DeviceMesh) -> Spec:
    spec: list[tuple[str, ...]] = [()] * rank
    for step in chain:
        if step.opcode != "all-gather":
            break
        axes = axes_of(device_groups(step.rest, len(mesh)), mesh)
        spec[int(step.find(r"dimensions=\{(\d+)"))] += tuple(
            a for a in axes if a not in sum(spec, ())
        )
    return tuple(spec)


class WholeWork:
    """Finds work that every device does on a gathered array, to keep only its part of it."""

    def __init__(self, computation: Computation, devices: int) -> None:
        self._computation, self._devices = computation, devices
        self._same: dict[frozenset[int], set[str]] = {}

    def after(self, gather: Instruction) -> Instruction | None:
        """The op for which the array was gathered, if such work follows."""
        whole = self._same_across(gather)
        pending: list[tuple[Instruction, Instruction | None]] = [(gather, None)]
        seen: set[str] = set()
        while pending and len(seen) < _SEARCH_LIMIT:
            instruction, first = pending.pop(0)
            for user in self._computation.users[instruction.name]:
                if self._runs_on_one_device(user):
                    return first or user
                if _splits(user) and first and picks_by_device(self._computation, user):
                    return user if first.opcode == "pad" else first  # a window's halo
                if user.name in whole and user.name not in seen and user.opcode != "all-gather":
                    seen.add(user.name)
                    pending.append((user, first or (None if user.opcode in _PLUMBING else user)))
        return None

    def feeds_sharded_matmul(self, gather: Instruction) -> bool:
        """Whether it is multiplied by a matrix that is sharded, for which it has to be whole."""
        whole = self._same_across(gather)
        pending, seen = [gather], {gather.name}
        while pending and len(seen) < _SEARCH_LIMIT:
            for user in self._computation.users[pending.pop(0).name]:
                if user.opcode == "dot" and user.name not in whole:
                    return True
                if user.name in whole and user.name not in seen:
                    seen.add(user.name)
                    pending.append(user)
        return False

    def _group(self, collective: Instruction) -> frozenset[int]:
        groups = device_groups(collective.rest, self._devices)
        return frozenset(next((group for group in groups if 0 in group), ()))

    def _same_across(self, gather: Instruction) -> set[str]:
        """The values that don't differ between the devices that took part in a gather."""
        group = self._group(gather)
        if group in self._same:
            return self._same[group]
        whole = self._same[group] = set()
        for name, instruction in self._computation.instructions.items():
            operands = [operand.partition("#")[0] for operand in instruction.operands]
            if instruction.opcode == "parameter":
                is_whole = "sharding={replicated}" in instruction.rest
            else:
                is_whole = bool(operands) and whole.issuperset(operands)
                is_whole |= instruction.opcode in ("constant", "iota")
            if instruction.opcode in ("all-gather", "all-reduce"):
                is_whole = is_whole or group <= self._group(instruction)
            if is_whole:
                whole.add(name)
        return whole

    def _runs_on_one_device(self, instruction: Instruction) -> bool:
        return instruction.opcode == "conditional" and picks_by_device(
            self._computation, instruction
        )


def picks_by_device(computation: Computation, instruction: Instruction) -> bool:
    """Whether a slice's offsets, or a conditional's branch, depend on which device runs it."""
    level = computation.operands(instruction)[instruction.opcode == "dynamic-slice" :]
    for _ in range(12):
        if any(step.opcode == "partition-id" for step in level):
            return True
        below = (o for step in level for o in computation.operands(step))
        level = list({step.name: step for step in below if _is_index(step)}.values())
    return False


def _is_index(instruction: Instruction) -> bool:
    return re.match(r"[su]\d+\[\d*\]|pred\[\]", instruction.result) is not None


def work_of(
    computation: Computation, op: Instruction, chain: list[Instruction], shape: Shape, spec: Spec
) -> Work:
    """What is known of the op, with its dimensions in the order that the user's array has."""
    rank = len(shape)
    windows = (u for u in computation.users[op.name] if u.opcode == "reduce-window")
    op = next(windows, op) if op.opcode == "dynamic-slice" else op
    name = op.find(r'custom_call_target="([^"]*)"') or op.opcode
    along: list[int] | None = None
    if op.opcode == "fft":
        along = list(range(rank - len(op.find(r"fft_length=\{([\d,]*)").split(",")), rank))
    elif name.lower() == "topk":
        along = [rank - 1]
    elif op.opcode == "sort":
        along = [int(op.find(r"dimensions=\{(\d+)"))]
    elif op.opcode == "reduce-window":
        sizes = op.find(r"size=([\dx]+)").split("x")
        along = [dim for dim, size in enumerate(sizes) if size != "1"]
    elif op.opcode in ("cholesky", "triangular-solve") or re.match(
        "lapack|cusolver|Qr|Eigh|Lu", name
    ):
        along = [rank - 2, rank - 1]
    order = list(range(rank))  # for each of the op's dimensions, the user's
    for step in chain:
        if step.opcode == "transpose":
            moved = list(map(int, step.find(r"dimensions=\{([\d,]*)").split(",")))
            order = [moved[dim] for dim in order]
        elif step.opcode == "reshape":  # the user's dimensions are lost
            return Work(_FAMILIAR_NAMES.get(name, name), shape, spec, tuple(range(rank)))
    back = [order.index(dim) for dim in range(rank)]
    return Work(
        _FAMILIAR_NAMES.get(name, name),
        tuple(shape[dim] for dim in back),
        tuple(spec[dim] for dim in back),
        None if along is None else tuple(order[dim] for dim in along),
        is_custom=op.opcode in ("custom-call", "conditional"),
    )
