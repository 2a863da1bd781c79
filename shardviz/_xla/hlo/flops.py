"""Counts a program's arithmetic. XLA's own count takes every loop to run once."""

import math
import re

from shardviz._core.types import Shape
from shardviz._xla.hlo.parser import Computation, HloModule, Instruction

_ELEMENTWISE = re.compile(
    "add|subtract|multiply|divide|remainder|maximum|minimum|negate|abs|power|r?sqrt|cbrt|exponential.*"
    "|log.*|tanh?|sine|cosine|erf|atan2"
)


def count_flops(program: HloModule) -> int:
    counted: dict[str, int] = {}

    def of(computation: Computation) -> int:
        if computation.name not in counted:
            total = 0
            for instruction in computation.instructions.values():
                called = [
                    of(callee) * (1 if runs is None else runs)
                    for callee, runs in program.callees(computation, instruction)
                ]
                total += max(called) if instruction.opcode == "conditional" else sum(called)
                total += own_flops(computation, instruction)
            counted[computation.name] = total
        return counted[computation.name]

    return of(program.entry)


def own_flops(computation: Computation, instruction: Instruction) -> int:
    """Without those of the computations that it calls."""

    def operand(number: int) -> Shape:
        return computation.operands(instruction)[number].shape

    opcode = instruction.opcode
    if opcode in ("dot", "ragged-dot"):
        left, summed = operand(0), instruction.numbers("lhs_contracting_dims")
        flops = 2 * math.prod(instruction.shape) * math.prod(left[dim] for dim in summed)
        # Where the groups divide the sum, each has a matrix of the result and a part of the work.
        has_ragged_sum = {*instruction.numbers("lhs_ragged_dims")} & {*summed}
        return flops // instruction.shape[0] if has_ragged_sum else flops
    if opcode == "convolution":
        kernel, labels = operand(1), instruction.find(r"dim_labels=\w+_(\w+)->")
        taps = math.prod(kernel) // max(1, kernel[labels.index("o")])
        holes = math.prod(map(int, (instruction.find(r"lhs_dilate=([\dx]+)") or "1").split("x")))
        return 2 * math.prod(instruction.shape) * taps // holes
    if opcode == "custom-call":  # a Pallas kernel may say what it does
        return int(instruction.find(r'"flops": ?"?(\d+)') or 0)
    if opcode == "reduce":
        return math.prod(operand(0))
    return math.prod(instruction.shape) if _ELEMENTWISE.fullmatch(opcode) else 0
