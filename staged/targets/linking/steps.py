"""A program's launches and jumps, as one function in LLVM IR."""

from __future__ import annotations

from collections.abc import Sequence

from staged.linking.packing import weights_block
from staged.program import Jump, NativeKernel, Place, Program, Space


def steps_function(program: Program, kernels: Sequence[NativeKernel]) -> str:
    """Defines `@steps(ptr %bases, ptr %context)`.

    `bases` has 8 bytes for each argument, donated argument and result, and then for the weights'
    block and the arena. Each launch calls `@launch(context, step, kernel, tasks, bases, places)`.
    """
    first = {
        Space.ARGUMENT: 0,
        Space.DONATED: len(program.arguments),
        Space.RESULT: len(program.arguments) + len(program.donated),
    }
    weights, offsets = first[Space.RESULT] + len(program.results), weights_block(program.weights)

    def base_and_offset(place: Place) -> tuple[int, int]:
        if place.space is Space.ARENA:
            return weights + 1, place.at
        if place.space is Space.WEIGHT:
            return weights, offsets.offsets[place.at]
        return first[place.space] + place.at, 0

    tables, lines = [], ["define internal void @steps(ptr %bases, ptr %context) nounwind {"]
    for at, step in enumerate(program.steps):
        lines += [f"  br label %step{at}"] * (at == 0) + [f"step{at}:"]
        if not isinstance(step, Jump):
            words = [f"i64 {word}" for place in step.buffers for word in base_and_offset(place)]
            tables.append(
                f"@places{at} = internal constant [{len(words)} x i64] [{', '.join(words)}]"
            )
            kernel = kernels[step.kernel]
            lines += [
                f"  call void @launch(ptr %context, i32 {at}, ptr @{kernel.symbol}, "
                f"i32 {kernel.tasks}, ptr %bases, ptr @places{at})",
                f"  br label %step{at + 1}",
            ]
        elif step.unless is None:
            lines.append(f"  br label %step{step.to}")
        else:
            base, offset = base_and_offset(step.unless)
            lines += [
                f"  %slot{at} = getelementptr i64, ptr %bases, i32 {base}",
                f"  %base{at} = load ptr, ptr %slot{at}",
                f"  %place{at} = getelementptr i8, ptr %base{at}, i64 {offset}",
                f"  %flag{at} = load i32, ptr %place{at}",
                f"  %jumps{at} = icmp eq i32 %flag{at}, 0",
                f"  br i1 %jumps{at}, label %step{step.to}, label %step{at + 1}",
            ]
    return "\n".join([*tables, *lines, f"step{len(program.steps)}:", "  ret void", "}", ""])


def bases_table(pointers: Sequence[str]) -> str:
    """Instructions that make `%bases`."""
    lines = [f"  %bases = alloca [{len(pointers)} x i64]"]
    for at, pointer in enumerate(pointers):
        lines += [
            f"  %slot{at} = getelementptr i64, ptr %bases, i32 {at}",
            f"  store ptr {pointer}, ptr %slot{at}",
        ]
    return "\n".join(lines)
