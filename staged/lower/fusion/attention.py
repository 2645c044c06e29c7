"""Runs a product, the row kernels after it and a second product together, in blocks of rows.

That is attention, however it was written: a block's scores stay in one thread's cache or one
workgroup's shared memory, and no score matrix is stored. A block holds whole rows, so the softmax,
its rounding and its guard stay as they are in the graph.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from staged.ir import scalar
from staged.ir.graph import Var
from staged.ir.index import Axis, Index, unravel, volume
from staged.lower.fusion.assembly import Fused
from staged.lower.fusion.bindings import Bindings
from staged.lower.kernel import Blocked, Buffer, Kernel, reindexed

_WIDEST_HEAD = 256  # Beyond this the right operands are weights, too large to read for each block.
_MOST_STAGES = 5

#: (batch, rows, the scratch of one row) -> the rows of a block, or None to leave the kernels apart.
BlockRows = Callable[[int, int, Sequence[Buffer]], int | None]


def block_attention(
    launches: Sequence[Fused], kept: Iterable[Var], block_rows: BlockRows, bindings: Bindings
) -> list[Fused]:
    """`kept` are the values that something other than a launch reads."""
    writers = {var: fused for fused in launches for var in fused.reasons}
    readers = Counter([*kept, *(var for fused in launches for var in fused.reads)])
    merged: dict[Fused, Fused | None] = {}
    for last in launches:
        stages = _stages_before(last, writers, readers)
        one = _merge(stages, block_rows) if stages and merged.keys().isdisjoint(stages) else None
        if one and bindings.hold(one.buffers):
            merged.update({**dict.fromkeys(stages), last: one})
    return [one for fused in launches if (one := merged.get(fused, fused))]


def _kernel(fused: Fused) -> Kernel:
    assert isinstance(fused.kernel, Kernel)
    return fused.kernel


def _is_product(fused: Fused) -> bool:
    panel = _kernel(fused).panel
    return panel is not None and not panel.winograd


def _left_operand(fused: Fused) -> list[Var]:
    left, _ = _kernel(fused).reductions[0].args[0].args
    return [fused.buffers[expr.detail] for expr in scalar.walk([left]) if expr.op == "load"]


def _stages_before(last: Fused, writers: dict[Var, Fused], readers: Counter[Var]) -> list[Fused]:
    """The launches from the scores' product to `last`, if nothing else needs what they store."""
    if not _is_product(last) or _kernel(last).axes[2].size > _WIDEST_HEAD:
        return []
    batch, rows, _ = _kernel(last).axes
    size = batch.size * rows.size * volume(_kernel(last).reductions[0].bound)
    stages, inside = [last], Counter(last.reads)
    while len(stages) < _MOST_STAGES:
        wanted = _left_operand(last) if stages[0] is last else stages[0].reads
        found = [writers[var] for var in wanted if var in writers and var.type.size == size]
        found = [f for f in found if all(inside[var] == readers[var] for var in f.reasons)]
        if not found or found[0].overwrites or _kernel(found[0]).is_sort:
            return []
        stages.insert(0, first := found[0])
        inside.update(first.reads)
        if _kernel(first).panel:
            same_rows = [axis.size for axis in _kernel(first).axes[:2]] == [batch.size, rows.size]
            narrow = volume(_kernel(first).reductions[0].bound) <= _WIDEST_HEAD
            normalises = any(_kernel(fused).reductions for fused in stages[1:-1])
            return stages if _is_product(first) and same_rows and narrow and normalises else []
    return []


def _merge(stages: list[Fused], block_rows: BlockRows) -> Fused | None:
    batches, rows = (axis.size for axis in _kernel(stages[0]).axes[:2])
    local = [var for fused in stages[:-1] for var in fused.reasons]
    if any(var.type.size % (batches * rows) for var in local):
        return None
    shared = list(dict.fromkeys(v for fused in stages for v in fused.buffers if v not in local))
    one_row = [Buffer(var.type.dtype, var.type.size // (batches * rows)) for var in local]
    if (height := block_rows(batches, rows, one_row)) is None:
        return None
    batch, start = Axis("batch", batches), Axis("start", rows - height + 1)
    numbers = {var: at for at, var in enumerate([*shared, *local])}
    pitches = {numbers[var]: var.type.size // (batches * rows) for var in local}
    buffers = tuple(
        Buffer(var.type.dtype, pitches[at] * height if at in pitches else var.type.size)
        for var, at in numbers.items()
    )
    kernels = [
        _in_a_block(
            _kernel(fused), batch, start, height, [numbers[v] for v in fused.buffers], pitches
        )
        for fused in stages
    ]
    if None in kernels:
        return None
    inner = tuple(replace(kernel, buffers=buffers) for kernel in kernels if kernel)
    blocked = Blocked(batch, start, height, inner, len(shared))
    sources = tuple(dict.fromkeys(source for fused in stages for source in fused.sources))
    return Fused(blocked, tuple(shared), stages[-1].reasons, sources)


def _in_a_block(
    kernel: Kernel,
    batch: Axis,
    start: Axis,
    height: int,
    numbers: list[int],
    pitches: dict[int, int],
) -> Kernel | None:
    """The kernel for one block. None if it would reach into another block's scratch."""
    row, rows = Axis("row", height), start.size + height - 1
    first = batch.index * rows + start.index
    if kernel.panel:
        values = {kernel.axes[0]: batch.index, kernel.axes[1]: start.index + row.index}
        values = {axis: index for axis, index in values.items() if axis.size > 1}
        axes = [Axis("_", 1), row, kernel.axes[2]]
    else:
        # Its outer axes, or with merged axes a part of each row too, are the batch and the rows.
        per_row, left_over = divmod(volume(kernel.axes), batch.size * rows)
        if left_over:
            return None
        within = Axis("within", per_row)
        position = (first + row.index) * per_row + within.index
        values = dict(
            zip(kernel.axes, unravel(position, [a.size for a in kernel.axes]), strict=True)
        )
        axes = [axis for axis in (row, within) if axis.size > 1]
    fits = True

    def access(buffer: int, index: Index) -> tuple[int, Index]:
        nonlocal fits
        number = numbers[buffer]
        if number in pitches:
            index -= first * pitches[number]
            fits &= index.axes.isdisjoint((batch, start))
            fits &= index.low >= 0 and index.high < height * pitches[number]
        return number, index

    moved = replace(reindexed(kernel, values, access=access), axes=tuple(axes))
    return moved if fits else None
