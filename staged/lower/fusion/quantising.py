"""Runs the kernels that quantise an operand together, on blocks of rows that stay in the cache.

Those are its rotation, its range and its codes. A product of integers that makes the operand joins
them if its weights are small, since it then reads them once for each block.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from staged.ir.graph import Var
from staged.ir.sizes import ceil_div, minimum, most, varies
from staged.lower.fusion.assembly import Fused
from staged.lower.fusion.blocks import has_whole_rows, in_blocks, kernel_of
from staged.lower.integers.words import IN_WORDS
from staged.lower.kernel import Kernel

#: In elements: the longest row, and about what a block holds.
_LONGEST_ROW, _BLOCK = 16384, 8192
#: A block with a product is a few register tiles high.
_TILE_ROWS = 24


class Threads(NamedTuple):
    """What a processor's threads need: the cache that each has, and tasks to keep all busy."""

    cache_bytes: int
    enough_tasks: int


def block_quantising(
    launches: Sequence[Fused], inputs: Collection[Var], kept: Collection[Var], threads: Threads
) -> list[Fused]:
    """Merges each such chain into one launch. `kept` are values that must stay stored."""
    writers = {
        var: fused
        for fused in launches
        if isinstance(fused.kernel, Kernel) and not (fused.overwrites or fused.kernel.measured)
        for var in fused.reasons
        if var not in kept
    }
    readers = Counter([*kept, *(var for fused in launches for var in fused.reads)])
    places = {fused: at for at, fused in enumerate(launches)}
    merged: dict[Fused, Fused | None] = {}
    for last in dict.fromkeys(x for var, x in writers.items() if x.reasons[var] == IN_WORDS):
        chain = sorted(_chain(last, writers), key=places.__getitem__)
        for stages in _with_a_product(chain, writers, threads), chain:
            is_free = merged.keys().isdisjoint(stages) and _is_closed(stages, inputs, writers)
            if is_free and (one := _merge(stages, readers)):
                merged.update({**dict.fromkeys(stages), last: one})
    return [one for fused in launches if (one := merged.get(fused, fused))]


def _chain(last: Fused, writers: Mapping[Var, Fused]) -> list[Fused]:
    """The launch that writes codes, and those of the statistics and the rotation behind it."""
    size, chain = max(most(var.type.size) for var in last.reasons), [last]
    if kernel_of(last).panel:
        return []
    for fused in chain:
        for var in () if kernel_of(fused).mixes else fused.reads:
            if (writer := writers.get(var)) and writer not in chain:
                kernel = kernel_of(writer)
                is_statistic = most(var.type.size) < size and not (kernel.panel or kernel.line_op)
                chain += [writer] * (kernel.mixes or is_statistic)
    return chain


def _with_a_product(
    chain: list[Fused], writers: Mapping[Var, Fused], threads: Threads
) -> list[Fused]:
    before = {writers.get(var) for fused in chain for var in fused.reads} - {None, *chain}
    if len(before) != 1 or (product := before.pop()) is None or not kernel_of(product).codes:
        return []
    kernel = kernel_of(product)
    batch, rows, _ = (axis.size for axis in kernel.axes)
    weight_bytes = most(kernel.flops) // (2 * most(batch * rows))
    is_long = most(rows) >= _TILE_ROWS * threads.enough_tasks
    is_light = weight_bytes <= threads.cache_bytes // 4
    return [product, *chain] if batch == 1 and is_long and is_light else []


def _is_closed(stages: list[Fused], inputs: Collection[Var], writers: Mapping[Var, Fused]) -> bool:
    """Whether the later stages need nothing but what the first has, so no cycle can form."""
    if len(stages) < 2 or any(var not in writers for fused in stages for var in fused.reasons):
        return False
    known = {*stages[0].reads, *(var for fused in stages for var in fused.reasons)}
    return all(var in known or var in inputs for fused in stages[1:] for var in fused.reads)


def _merge(stages: list[Fused], readers: Counter[Var]) -> Fused | None:
    written = [var for fused in stages for var in fused.reasons]
    rows, first = min((var.type.size for var in written), key=most), kernel_of(stages[0])
    if not has_whole_rows(written, rows) or (first.panel and first.axes[1].size != rows):
        return None
    length = max(most(var.type.size // rows) for var in written)
    rotations = (
        expr.detail for x in stages for expr in kernel_of(x).exprs if expr.op == "hadamard"
    )
    if length > _LONGEST_ROW or any(length % size for size in rotations):
        return None
    height = ceil_div(_BLOCK, length)
    height = minimum(ceil_div(height, _TILE_ROWS) * _TILE_ROWS if first.panel else height, rows)
    if first.panel and not varies(rows):  # The last block overlaps, so they are made even.
        height = ceil_div(rows, rows // height)
    inside = Counter(var for fused in stages for var in fused.reads)
    local = [var for var in written if inside[var] == readers[var]]
    return in_blocks(stages, local, 1, rows, height)
