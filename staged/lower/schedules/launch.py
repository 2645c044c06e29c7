"""Writes one launch's loops: a kernel by its schedule, or several in turn on each block of rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from staged.ir.index import ZERO, Index, unravel
from staged.ir.sizes import indicator, room
from staged.lower.builder import Builder
from staged.lower.kernel import Band, Blocked, Kernel
from staged.lower.loops import Loops, Memory
from staged.lower.schedules.evaluation import Machine, Schedule, Writer, memories
from staged.lower.values import Value, larger, smaller


def write_loops(
    kernel: Kernel | Blocked,
    name: str,
    machine: Machine,
    choose: Callable[[Kernel], Schedule],
) -> Loops:
    """Writes a launch with the schedules that `choose` picks. One thread takes each block."""
    if isinstance(kernel, Kernel):
        builder = builder_for(machine)
        _read_measures(builder, [kernel], buffers := memories([kernel], machine))
        choose(kernel)(Writer(kernel, machine, builder, buffers))
        function, results = builder.finish(name, buffers), buffers[kernel.stores[0].buffer].size
        return replace(function, tasks=function.tasks * indicator(room(results)))
    writer = start_block(kernel, machine)
    builder, buffers = writer.builder, writer.buffers
    buffers[kernel.shared :] = [builder.scratch(m.dtype, m.size) for m in buffers[kernel.shared :]]
    for stage in kernel.stages:
        with builder.tasks_in_turn():
            choose(stage)(replace(writer, kernel=stage))
    return builder.finish(name, buffers[: kernel.shared])


def builder_for(machine: Machine) -> Builder:
    builder = Builder(machine.index_dtype, machine.floats, machine.keeps_subnormals)
    builder.enough_tasks = machine.enough_tasks
    return builder


def start_block(kernel: Blocked, machine: Machine, workgroup: int = 0) -> Writer:
    """Gives each block a task, and returns the writer for its first stage."""
    builder, buffers = builder_for(machine), memories(kernel.stages, machine)
    writer = Writer(kernel.stages[0], machine, builder, buffers)
    _read_measures(builder, kernel.stages, buffers)
    grid = kernel.batch.size, kernel.blocks
    batch, block = unravel(builder.workgroups(grid[0] * grid[1], workgroup), grid)
    builder.bind(kernel.batch, batch)
    builder.bind(kernel.start, (block * kernel.height).clamp(0, kernel.start.size - 1))
    if kernel.band:
        _measure_band(writer, kernel.band)
    return writer


def _read_measures(builder: Builder, kernels: Sequence[Kernel], buffers: Sequence[Memory]) -> None:
    for number, symbol in (pair for kernel in kernels for pair in kernel.measured):
        builder.measure(symbol, builder.load(buffers[number], ZERO))


def _measure_band(writer: Writer, band: Band) -> None:
    """Finds the whole panels of keys that the block's rows need. There is always at least one."""
    builder, limit = writer.builder, band.length.limit
    assert limit is not None

    def widened(row: Index, so_far: list[Value]) -> list[Value]:
        point = writer.at({band.row: row})
        first, stop = (point.value(end).convert(builder.index_dtype) for end in band.ends)
        return [smaller(so_far[0], first), larger(so_far[1], stop)]

    keys, zero = builder.value_of(limit), builder.value_of(0)
    first, stop = builder.fold(band.row.size, [keys - 1, zero], widened)
    panel = larger(smaller(first, keys - 1), zero) / band.step
    last = larger(smaller(stop, keys), panel * band.step + 1) - 1
    stop = (last / band.step + 1) * band.step
    builder.measure(band.first, panel)
    builder.measure(band.length, smaller(stop, keys) - panel * band.step)
