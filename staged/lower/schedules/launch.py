"""Writes one launch's loops: a kernel by its schedule, or several in turn on each block of rows."""

from __future__ import annotations

from collections.abc import Callable

from staged.ir.index import unravel
from staged.lower.builder import Builder
from staged.lower.kernel import Blocked, Kernel
from staged.lower.loops import Loops
from staged.lower.schedules.evaluation import Machine, Schedule, Writer, memories


def write_loops(
    kernel: Kernel | Blocked,
    name: str,
    machine: Machine,
    choose: Callable[[Kernel], Schedule],
    workgroup: int = 0,
) -> Loops:
    """With a `workgroup`, that many invocations take each block, and share its scratch."""
    builder = Builder(machine.index_dtype, machine.floats, machine.keeps_subnormals)
    if isinstance(kernel, Kernel):
        choose(kernel)(Writer(kernel, machine, builder, buffers := memories([kernel], machine)))
        return builder.finish(name, buffers)
    buffers = memories(kernel.stages, machine)
    buffers[kernel.shared :] = [
        builder.scratch(m.dtype, m.size, is_shared=bool(workgroup))
        for m in buffers[kernel.shared :]
    ]
    grid = kernel.batch.size, kernel.blocks
    batch, block = unravel(builder.workgroups(grid[0] * grid[1], workgroup), grid)
    builder.bind(kernel.batch, batch)
    builder.bind(kernel.start, (block * kernel.height).clamp(0, kernel.start.size - 1))
    for stage in kernel.stages:
        if workgroup and stage is not kernel.stages[0]:
            builder.barrier()
        with builder.tasks_in_turn():
            choose(stage)(Writer(stage, machine, builder, buffers))
    return builder.finish(name, buffers[: kernel.shared])
