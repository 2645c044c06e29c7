"""Joins launches into one, which runs their kernels in turn on each block of rows."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from staged.ir import scalar
from staged.ir.graph import Var
from staged.ir.index import Axis, Index, volume
from staged.ir.sizes import least
from staged.lower.fusion.assembly import Fused
from staged.lower.kernel import Blocked, Buffer, Kernel, positions_of, reindexed


def kernel_of(fused: Fused) -> Kernel:
    assert isinstance(fused.kernel, Kernel)
    return fused.kernel


def left_operand(product: Fused) -> list[Var]:
    """The tensors that a tiled product's left operand is read from."""
    kernel = kernel_of(product)
    term = next((x for x in kernel.exprs if x.op == "dot"), kernel.reductions[0].args[0])
    return [product.buffers[x.detail] for x in scalar.walk(term.args[:1]) if x.op == "load"]


def has_whole_rows(tensors: Iterable[Var], rows: int) -> bool:
    return all(least(var.type.size) >= 1 and not var.type.size % rows for var in tensors)


def in_blocks(
    stages: Sequence[Fused], local: Sequence[Var], batches: int, rows: int, height: int
) -> Fused | None:
    """The launch in which the `local` tensors are scratch. None if a block needs another's rows."""
    shared = list(dict.fromkeys(v for fused in stages for v in fused.buffers if v not in local))
    batch, start = Axis("batch", batches), Axis("start", rows - height + 1)
    numbers = {var: at for at, var in enumerate([*shared, *local])}
    written = {var: why for fused in stages for var, why in fused.reasons.items()}
    passed_on = [var for fused in stages for var in fused.reads if var in written]
    pitches = {numbers[var]: var.type.size // (batches * rows) for var in (*local, *passed_on)}
    kernels = [_in_a_block(x, batch, start, height, numbers, pitches, len(shared)) for x in stages]
    if None in kernels:
        return None
    seen = {v: b for x in stages for v, b in zip(x.buffers, kernel_of(x).buffers, strict=True)}
    buffers = tuple(seen[var] for var in shared)
    buffers += tuple(Buffer(var.type.dtype, pitches[numbers[var]] * height) for var in local)
    inner = tuple(replace(kernel, buffers=buffers) for kernel in kernels if kernel)
    sources = tuple(dict.fromkeys(source for fused in stages for source in fused.sources))
    reasons = {var: why for var, why in written.items() if var not in local}
    return Fused(Blocked(batch, start, height, inner, len(shared)), tuple(shared), reasons, sources)


def _in_a_block(
    fused: Fused,
    batch: Axis,
    start: Axis,
    height: int,
    numbers: dict[Var, int],
    pitches: dict[int, int],
    shared: int,
) -> Kernel | None:
    """The kernel for one block. None if it would reach into what another block writes."""
    kernel, row, rows = kernel_of(fused), Axis("row", height), start.size + height - 1
    first = batch.index * rows + start.index
    if kernel.panel:
        values = {kernel.axes[0]: batch.index, kernel.axes[1]: start.index + row.index}
        values = {axis: index for axis, index in values.items() if axis.moves}
        axes = [Axis("_", 1), row, kernel.axes[2]]
    else:
        # Its axes cover the batch and the rows and, if they were merged, a part of each row.
        per_row, left_over = divmod(volume(kernel.axes), batch.size * rows)
        if left_over:
            return None
        within = Axis("within", per_row)
        position = (first + row.index) * per_row + within.index
        values = positions_of(kernel.axes, position)
        axes = [axis for axis in (row, within) if axis.moves]
    fits = True

    def access(buffer: int, index: Index) -> tuple[int, Index]:
        nonlocal fits
        number = numbers[fused.buffers[buffer]]
        if number in pitches:
            own = index - first * pitches[number]
            fits &= own.axes.isdisjoint((batch, start)) and own.is_inside(height * pitches[number])
            index = index if number < shared else own
        return number, index

    measured = tuple((numbers[fused.buffers[at]], symbol) for at, symbol in kernel.measured)
    moved = replace(reindexed(kernel, values, access=access), axes=tuple(axes), measured=measured)
    return moved if fits else None
