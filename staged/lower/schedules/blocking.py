"""Sizes a contraction's register tile, cache blocks and tasks from the processor's description."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from staged.ir.dtypes import is_bfloat16
from staged.ir.graph import Node
from staged.ir.index import ceil_div
from staged.lower.kernel import Buffer, Panel
from staged.lower.schedules.contraction import Contraction
from staged.lower.winograd import winograd
from staged.ops import contractions
from staged.target import SimdTarget

_TASKS_PER_THREAD = 4
_SMALLEST_TASK = 200_000  # Multiply-adds: below this, handing work over costs more than doing it.
CACHE_LINE = 64
_WINOGRAD_BLOCK = 42  # Tiles: enough to multiply for as long as the weights take to arrive.
_FMA_IN_FLIGHT = 8  # Two units with a latency of four cycles.
_TALLEST_TILE, _COMMON_TILE = 8, 6
_FEWEST_ROWS_TO_INTERLEAVE = 256  # At each call, as that packing stores one element at a time.


def choose_panel(target: SimdTarget, node: Node, frozen: bool) -> Panel:
    """For frozen weights it ignores the rows, so that every batch size shares one packed copy."""
    _, rows, columns, _ = contractions.extents(node)
    lanes, left = target.lanes(node.output.type.dtype), node.inputs[0].type
    run = node.inputs[1].type.shape[-2] if node.primitive is contractions.conv else left.shape[-1]
    pairs = target.multiplies_bfloat16 and is_bfloat16(left.dtype) and not run % 2
    width = min(target.tile(node.output.type.dtype).vectors, ceil_div(columns, lanes)) * lanes
    if node.primitive is winograd:
        return Panel(width, winograd=(node.output.type.shape[1], node.output.type.shape[2]))
    return Panel(width, pairs and (frozen or rows >= _FEWEST_ROWS_TO_INTERLEAVE))


def attention_rows(target: SimdTarget, batch: int, rows: int, row_scratch: Sequence[Buffer]) -> int:
    """As many as fit in a quarter of the level 2 cache, and leave work for every thread."""
    row_bytes = sum(buffer.size * buffer.dtype.itemsize for buffer in row_scratch)
    fitting = max(target.l2_bytes // 4 // row_bytes, 4 * _COMMON_TILE)
    shared = ceil_div(rows, ceil_div(_TASKS_PER_THREAD * target.threads, batch))
    return _balanced(rows, min(fitting, max(shared, 2 * _COMMON_TILE)))


@dataclass(frozen=True)
class Blocking:
    #: Of a register tile.
    rows: int
    #: A block of depth is this many whole segments, or this long a part of one.
    segments: int
    run: int
    #: Of a task.
    tiles: int
    panels: int
    #: Whether a block of narrow weights is widened once for all its tiles. It pays only where
    #: the processor has no instruction for that.
    widens: bool

    @property
    def depth(self) -> int:
        return self.segments * self.run


def choose_blocking(product: Contraction, target: SimdTarget, parallel: bool) -> Blocking:
    lanes, itemsize = target.lanes(product.dtype), product.dtype.itemsize
    rows = _tile_rows(product.rows.size, product, target)
    all_tiles = ceil_div(product.rows.size, rows)

    # The tallest tile's rows take two thirds of the level 1 cache.
    deepest = 2 * target.l1_bytes // 3 // (_TALLEST_TILE * (2 if product.pairs else itemsize))
    run = product.run.size
    if run > deepest:
        step = max(lanes, target.tile(product.dtype).unroll)
        run = ceil_div(_balanced(run, deepest), step) * step
    segments = _balanced(product.segments, deepest // product.run.size)

    # The weights take half of the level 2 cache, and waiting partial sums a quarter.
    widens = product.widens_in_software and all_tiles > 1
    weight_bytes = product.packed.dtype.itemsize + (itemsize if widens else 0)
    panel_bytes = segments * run * product.panel * weight_bytes
    panels, tiles = _balanced(product.panels, target.l2_bytes // 2 // panel_bytes), all_tiles
    if segments * run < product.depth:
        tiles = _balanced(tiles, target.l2_bytes // 4 // (rows * panels * product.panel * itemsize))

    def tasks() -> int:
        return product.batch.size * ceil_div(all_tiles, tiles) * ceil_div(product.panels, panels)

    work = product.batch.size * product.rows.size * product.columns.size * product.depth
    # Columns are divided first: each division of the rows fetches the weights once more.
    wanted = min(_TASKS_PER_THREAD * target.threads, work // _SMALLEST_TASK)
    while parallel and tasks() < max(wanted, work // target.largest_task):
        if tiles > 1 and (tiles * rows > 4 * panels * product.panel or panels == 1):
            tiles = ceil_div(tiles, 2)
        elif panels > 1:
            panels = ceil_div(panels, 2)
        else:
            break
    return Blocking(rows, segments, run, tiles, panels, widens)


def winograd_blocking(product: Contraction, target: SimdTarget, tiles: int) -> tuple[int, int, int]:
    """The tiles of a register tile, and the tiles and panels of a task."""
    blocks = ceil_div(tiles, _WINOGRAD_BLOCK)
    blocks += -blocks % target.threads if blocks > target.threads else 0
    block = ceil_div(tiles, blocks)
    # Each division of the panels transforms the inputs once more.
    panels = ceil_div(product.panels, ceil_div(target.threads, blocks))
    height = _tile_rows(block, product, target)
    return height, block, panels


def _balanced(total: int, most: int) -> int:
    """The size of the fewest equal parts that are no larger than `most`."""
    return ceil_div(total, ceil_div(total, max(most, 1)))


def _tile_rows(total: int, product: Contraction, target: SimdTarget) -> int:
    """The height that wastes least, of those that fit in the registers."""
    vectors = product.panel // target.lanes(product.dtype)
    spare = vectors + (1 if target.has_fma else 2)
    tallest = min((target.registers - spare) // vectors, target.tile(product.dtype).rows, total)

    def cost(rows: int) -> int:
        multiply_adds = max(rows * vectors, _FMA_IN_FLIGHT + 1)
        return ceil_div(total, rows) * (4 * multiply_adds + vectors)

    return min(range(tallest, 0, -1), key=cost)
