"""A program's launches and jumps, as one function in LLVM IR."""

from __future__ import annotations

from collections.abc import Sequence

from staged.ir.sizes import varies
from staged.targets.bases import Bases
from staged.targets.linking.packing import weights_block
from staged.targets.linking.sizes import SizeWriter
from staged.targets.program import Jump, NativeKernel, Program


def steps_function(program: Program, kernels: Sequence[NativeKernel]) -> str:
    """Defines `@steps(ptr %bases, ptr %context)`.

    `%bases` is the table that `Bases` describes, with 8 bytes for each entry. Each launch that has
    tasks calls `@launch(context, step, kernel, tasks, bases, places)`. If the program has symbols,
    a third parameter points to their values, as i64.
    """
    bases, sizes = (
        Bases(program, weights_block(program.weights).offsets),
        SizeWriter(program.symbols, "%symbols"),
    )
    tables: list[str] = []
    lines, longest = ["  br label %step0"] * bool(program.steps), 0
    for at, step in enumerate(program.steps):
        lines.append(f"step{at}:")
        if not isinstance(step, Jump):
            kernel, places = kernels[step.kernel], f"@places{at}"
            words = [
                *(word for place in step.buffers for word in bases.locate(place)),
                *kernel.sizes,
            ]
            if varies(*words):
                places, longest = "%places", max(longest, len(words))
                for number, word in enumerate(words):
                    lines += [
                        f"  %word{at}.{number} = getelementptr i64, ptr %places, i32 {number}",
                        f"  store i64 {sizes.wide(word)}, ptr %word{at}.{number}",
                    ]
            else:
                listed = ", ".join(f"i64 {word}" for word in words)
                tables.append(f"{places} = internal constant [{len(words)} x i64] [{listed}]")
            tasks = sizes.narrow(kernel.tasks)
            if varies(kernel.tasks):
                lines += [
                    f"  %idle{at} = icmp eq i32 {tasks}, 0",
                    f"  br i1 %idle{at}, label %step{at + 1}, label %busy{at}\nbusy{at}:",
                ]
            lines += [
                f"  call void @launch(ptr %context, i32 {at}, ptr @{kernel.symbol}, "
                f"i32 {tasks}, ptr %bases, ptr {places})",
                f"  br label %step{at + 1}",
            ]
        elif step.unless is None:
            lines.append(f"  br label %step{step.to}")
        else:
            base, offset = bases.locate(step.unless)
            lines += [
                f"  %slot{at} = getelementptr i64, ptr %bases, i32 {base}",
                f"  %base{at} = load ptr, ptr %slot{at}",
                f"  %place{at} = getelementptr i8, ptr %base{at}, i64 {sizes.wide(offset)}",
                f"  %flag{at} = load i32, ptr %place{at}",
                f"  %jumps{at} = icmp eq i32 %flag{at}, 0",
                f"  br i1 %jumps{at}, label %step{step.to}, label %step{at + 1}",
            ]
    parameters = "ptr %bases, ptr %context" + ", ptr %symbols" * bool(program.symbols)
    head = [f"define internal void @steps({parameters}) nounwind {{"]
    head += [f"  %places = alloca [{longest} x i64]"] * bool(longest)
    head += sizes.lines if program.steps else []
    return "\n".join([*tables, *head, *lines, f"step{len(program.steps)}:", "  ret void", "}", ""])


def bases_table(pointers: Sequence[str]) -> str:
    """Instructions that make `%bases`."""
    lines = [f"  %bases = alloca [{len(pointers)} x i64]"]
    for at, pointer in enumerate(pointers):
        lines += [
            f"  %slot{at} = getelementptr i64, ptr %bases, i32 {at}",
            f"  store ptr {pointer}, ptr %slot{at}",
        ]
    return "\n".join(lines)
