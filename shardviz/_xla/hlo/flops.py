"""Counts a program's arithmetic. XLA's own count takes every loop to run once."""

import math
import re

from shardviz._core.types import Shape
from shardviz._xla.hlo.parser import Computation, HloModule, Instruction, arrays_in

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
                total += _own(computation, instruction)
            counted[computation.name] = total
        return counted[computation.name]

    return of(program.entry)


def _shape(instruction: Instruction) -> Shape:
    return next((array.shape for array in arrays_in(instruction.result)), ())


def _own(computation: Computation, instruction: Instruction) -> int:
    def operand(number: int) -> Shape:
        return _shape(computation.operands(instruction)[number])

    def dims(name: str) -> list[int]:
        return [int(dim) for dim in instruction.find(rf"{name}=\{{([\d,]*)").split(",") if dim]

    opcode = instruction.opcode
    if opcode in ("dot", "ragged-dot"):
        left, summed = operand(0), dims("lhs_contracting_dims")
        flops = 2 * math.prod(_shape(instruction)) * math.prod(left[dim] for dim in summed)
        # Where the groups divide the sum, each has a matrix of the result and a part of the work.
        has_ragged_sum = {*dims("lhs_ragged_dims")} & {*summed}
        return flops // _shape(instruction)[0] if has_ragged_sum else flops
    if opcode == "convolution":
        kernel, labels = operand(1), instruction.find(r"dim_labels=\w+_(\w+)->")
        taps = math.prod(kernel) // max(1, kernel[labels.index("o")])
        holes = math.prod(map(int, (instruction.find(r"lhs_dilate=([\dx]+)") or "1").split("x")))
        return 2 * math.prod(_shape(instruction)) * taps // holes
    if opcode == "custom-call":  # a Pallas kernel may say what it does
        return int(instruction.find(r'"flops": ?"?(\d+)') or 0)
    if opcode == "reduce":
        return math.prod(operand(0))
    return math.prod(_shape(instruction)) if _ELEMENTWISE.fullmatch(opcode) else 0
