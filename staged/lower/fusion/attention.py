"""Runs a product, the row kernels after it and a second product together, in blocks of rows.

That chain is attention with its weights normalised before the second product. No score matrix is
stored. A block has whole rows, so the softmax, its rounding and its guard stay as in the graph.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from staged.ir.graph import Var
from staged.ir.index import volume
from staged.ir.sizes import most
from staged.lower.few_rows import WIDEST_HEAD
from staged.lower.fusion.assembly import Fused
from staged.lower.fusion.banding import within_band
from staged.lower.fusion.bindings import Bindings
from staged.lower.fusion.blocks import has_whole_rows, in_blocks, kernel_of, left_operand
from staged.lower.kernel import Blocked, Buffer

_MOST_STAGES = 5

#: (batch, rows, the scratch of one row) -> the rows of a block, or None to leave the kernels apart.
BlockRows = Callable[[int, int, Sequence[Buffer]], int | None]


def block_attention(
    launches: Sequence[Fused],
    kept: Iterable[Var],
    block_rows: BlockRows,
    bindings: Bindings,
    runs: Callable[[Blocked], bool],
) -> list[Fused]:
    """Merges each such chain into one launch. `kept` are values that must stay stored."""
    writers = {var: fused for fused in launches for var in fused.reasons}
    readers = Counter([*kept, *(var for fused in launches for var in fused.reads)])
    merged: dict[Fused, Fused | None] = {}
    for last in launches:
        stages = _stages_before(last, writers, readers)
        one = _merge(stages, block_rows) if stages and merged.keys().isdisjoint(stages) else None
        if (
            one
            and isinstance(one.kernel, Blocked)
            and bindings.hold(one.buffers)
            and runs(one.kernel)
        ):
            merged.update({**dict.fromkeys(stages), last: one})
    return [one for fused in launches if (one := merged.get(fused, fused))]


def _is_product(fused: Fused) -> bool:
    panel = kernel_of(fused).panel
    return panel is not None and not panel.winograd and not kernel_of(fused).codes


def _stages_before(last: Fused, writers: dict[Var, Fused], readers: Counter[Var]) -> list[Fused]:
    """The launches from the scores' product to `last`, if nothing else needs what they store."""
    if not _is_product(last) or most(kernel_of(last).axes[2].size) > WIDEST_HEAD:
        return []
    batch, rows, _ = kernel_of(last).axes
    size = batch.size * rows.size * volume(kernel_of(last).reductions[0].bound)
    stages, inside = [last], Counter(last.reads)
    while len(stages) < _MOST_STAGES:
        wanted = left_operand(last) if stages[0] is last else stages[0].reads
        found = [writers[var] for var in wanted if var in writers and var.type.size == size]
        found = [f for f in found if all(inside[var] == readers[var] for var in f.reasons)]
        if (
            not found
            or found[0].overwrites
            or kernel_of(found[0]).line_op
            or kernel_of(found[0]).mixes
        ):
            return []
        stages.insert(0, first := found[0])
        inside.update(first.reads)
        if kernel_of(first).panel:
            same_rows = [axis.size for axis in kernel_of(first).axes[:2]] == [batch.size, rows.size]
            narrow = most(volume(kernel_of(first).reductions[0].bound)) <= WIDEST_HEAD
            normalises = any(kernel_of(fused).reductions for fused in stages[1:-1])
            return stages if _is_product(first) and same_rows and narrow and normalises else []
    return []


def _merge(stages: list[Fused], block_rows: BlockRows) -> Fused | None:
    batches, rows = (axis.size for axis in kernel_of(stages[0]).axes[:2])
    local = [var for fused in stages[:-1] for var in fused.reasons]
    if not has_whole_rows(local, batches * rows):
        return None
    one_row = [Buffer(var.type.dtype, var.type.size // (batches * rows)) for var in local]
    height = block_rows(batches, rows, one_row)
    one = None if height is None else in_blocks(stages, local, batches, rows, height)
    if one is None:
        return None
    assert isinstance(one.kernel, Blocked)
    return replace(one, kernel=within_band(one.kernel))
