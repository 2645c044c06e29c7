"""Sizes a contraction's register tile, cache blocks and tasks from the processor's description."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from staged.ir import dtypes
from staged.ir.dtypes import INT32
from staged.ir.graph import Node
from staged.ir.sizes import (
    ceil_div,
    indicator,
    is_within,
    least,
    maximum,
    minimum,
    most,
    round_up,
    varies,
)
from staged.lower.kernel import Buffer, Panel
from staged.lower.schedules.contraction import Contraction
from staged.lower.winograd import winograd
from staged.ops import contractions
from staged.targets.dots import ByteDot
from staged.targets.target import SimdTarget

TASKS_PER_THREAD = 4
_SMALLEST_TASK = 200_000  # Multiply-adds: below this, handing work over costs more than doing it.
_WORK_OF_A_BYTE = 8  # The multiply-adds that take as long as reading one from memory.
CACHE_LINE = 64
#: A matrix register is this many rows of this many words. Each word of an operand is a pair.
MATRIX = 16
MATRIX_DEPTH = 2 * MATRIX
_WINOGRAD_BLOCK = 42  # In tiles: multiplying this many hides the time to fetch their weights.
_FMA_IN_FLIGHT = 8  # Two units with a latency of four cycles.
_TALLEST_TILE, _COMMON_TILE = 8, 6
#: To repay packing pairs at each call, which is scalar.
_FEWEST_ROWS_TO_INTERLEAVE, _FEWEST_ROWS_FOR_MATRICES = 256, 96
_GATHERING_FOR_MATRICES = 16  # How much dearer it is, beside the products, than for vectors.
_FEWEST_ROWS_TO_SPLIT = 24
_TILES_TO_WIDEN = 4
_MANY_ROWS = 840  # Every height of a tile divides it.
#: The vector registers that an instruction needs besides the sums and the weights, if not 1.
_SPARE_REGISTERS = {ByteDot.HALVES: 2, ByteDot.NIBBLES: 4, ByteDot.PLAIN: 8}


def choose_panel(target: SimdTarget, node: Node, frozen: bool) -> Panel:
    """The panel for a contraction, as wide as the register tile.

    For frozen weights it ignores the rows, so that every batch size shares one packed copy.
    """
    _, rows, columns, depth = map(most, contractions.extents(node))
    if codes := node.params.get("codes"):
        lanes, run = target.lanes(INT32), node.inputs[1].type.shape[-2]
        pairs = codes.dot is ByteDot.SMMLA and node.output.type.dtype == INT32 and not run % 2
        return Panel(min(target.word_tile.vectors, ceil_div(columns, lanes)) * lanes, pairs)
    lanes, left = target.lanes(node.output.type.dtype), node.inputs[0].type
    run = node.inputs[1].type.shape[-2] if node.primitive is contractions.conv else left.shape[-1]
    dot = target.pair_dot(dtypes.name(left.dtype))
    pairs = dot is not None and not run % 2
    width = min(target.tile(node.output.type.dtype).vectors, ceil_div(columns, lanes)) * lanes
    if node.primitive is winograd:
        return Panel(width, winograd=(node.output.type.shape[1], node.output.type.shape[2]))
    has_matrices = pairs and target.has_matrices and depth >= MATRIX_DEPTH
    if has_matrices and (frozen or rows >= _FEWEST_ROWS_FOR_MATRICES):
        return Panel(min(width, 2 * MATRIX), pairs, matrices=True, dot=dot)
    if pairs and (frozen or rows >= _FEWEST_ROWS_TO_INTERLEAVE):
        return Panel(width, pairs, dot=dot)
    return Panel(width)


def attention_rows(target: SimdTarget, batch: int, rows: int, row_scratch: Sequence[Buffer]) -> int:
    """The rows in a block of attention: to fit a quarter of level 2, and keep all threads busy."""
    row_bytes = sum(buffer.size * buffer.dtype.itemsize for buffer in row_scratch)
    fitting = maximum(target.l2_bytes // 4 // row_bytes, 4 * _COMMON_TILE)
    shared = ceil_div(rows, ceil_div(TASKS_PER_THREAD * target.threads, batch))
    return _balanced(rows, minimum(fitting, maximum(shared, 2 * _COMMON_TILE)))


@dataclass(frozen=True)
class Blocking:
    """How a product is divided into register tiles, blocks of depth and tasks."""

    #: The height of a register tile.
    rows: int
    #: A block of depth is this many whole segments, or this long a part of one.
    segments: int
    run: int
    #: A task takes this many tiles of rows, by this many panels.
    tiles: int
    panels: int
    #: No call's tasks take more panels than this.
    most_panels: int
    #: Whether a block of narrow weights is widened once for all its tiles. It pays where
    #: the processor has no instruction for that, or runs it on the units that multiply.
    widens: bool
    #: If not 0, the last tile of rows has code of its own, for this height.
    last_rows: int = 0

    @property
    def depth(self) -> int:
        return self.segments * self.run


def choose_blocking(product: Contraction, target: SimdTarget, parallel: bool) -> Blocking:
    lanes, itemsize = target.lanes(product.dtype), product.dtype.itemsize
    rows, last_rows = _with_last_tile(product, target)
    all_tiles = ceil_div(product.rows.size, rows)

    # The tallest tile's rows take two thirds of the level 1 cache.
    tallest = 2 * MATRIX if product.panel.matrices else _TALLEST_TILE
    deepest = 2 * target.l1_bytes // 3 // (tallest * (2 if product.pairs else itemsize))
    run = product.run.size
    if most(run) > deepest:
        step = max(lanes, target.tile(product.dtype).unroll, MATRIX_DEPTH * product.panel.matrices)
        run = round_up(deepest if varies(run) else _balanced(run, deepest), step)
    segments = _balanced(most(product.segments), deepest // most(product.run.size))

    # This block of weights and the next take most of the level 2 cache, and waiting sums a quarter.
    is_narrow = product.packed.dtype.itemsize < itemsize and not product.pairs
    is_dear = is_narrow and target.widening_delays_products and most(all_tiles) >= _TILES_TO_WIDEN
    widens = is_dear or (product.widens_in_software and most(all_tiles) > 1)
    weight_bytes = 2 * product.packed.dtype.itemsize + (itemsize if widens else 0)
    panel_bytes = segments * most(run) * product.width * weight_bytes
    panels, tiles = _balanced(product.panels, 3 * target.l2_bytes // 5 // panel_bytes), all_tiles
    most_panels = most(panels)
    if not is_within(product.depth, segments * run):
        waiting = rows * most_panels * product.width * itemsize
        tiles = _balanced(tiles, target.l2_bytes // 4 // waiting)
    if parallel:
        tiles, panels = _shared_out(product, target, rows, tiles, panels)
    return Blocking(
        rows,
        segments,
        run,
        tiles,
        panels,
        most_panels if varies(panels) else panels,
        widens,
        last_rows,
    )


def word_blocking(product: Contraction, target: SimdTarget, parallel: bool) -> Blocking:
    """The blocking of a product of words, which takes its whole depth at once."""
    assert product.codes is not None
    dot, vectors = product.codes.dot, product.width // target.lanes(INT32)
    spare = _SPARE_REGISTERS.get(dot, 1) + vectors
    if dot in (ByteDot.SDOT, ByteDot.SMMLA) and product.codes.parts > 1:
        spare += 2 * vectors  # The words that are being split, and their groups' scales.
    tallest = min((target.registers - spare) // vectors, target.word_tile.rows)
    if dot is ByteDot.VRMPY:  # LLVM spills more sums than these.
        tallest = min(tallest, 16 // vectors)
    rows = _fewest_wasted(product.rows.size, vectors, tallest, 2 if product.pairs else 1)
    tiles = ceil_div(product.rows.size, rows)
    # Splitting words into parts takes as long as multiplying a row or two.
    widens = product.codes.parts > 1 and least(product.rows.size) >= _FEWEST_ROWS_TO_SPLIT
    panel_bytes = most(product.depth) * product.width * INT32.itemsize
    panel_bytes *= 1 + product.codes.parts * widens
    # The sums that wait for the epilogue stay in level 1.
    waiting = target.l1_bytes // 2 // (rows * product.width * INT32.itemsize)
    panels = _balanced(product.panels, min(target.l2_bytes // 3 // panel_bytes, waiting))
    most_panels = most(panels)
    if parallel:
        tiles, panels = _shared_out(product, target, rows, tiles, panels)
    most_panels = most_panels if varies(panels) else panels
    return Blocking(rows, product.segments, product.run.size, tiles, panels, most_panels, widens)


def _shared_out(
    product: Contraction, target: SimdTarget, rows: int, tiles: int, panels: int
) -> tuple[int, int]:
    """A task's tiles and panels, made fewer until every thread has several tasks."""
    all_tiles = ceil_div(product.rows.size, rows)

    def tasks() -> int:
        return product.batch.size * ceil_div(all_tiles, tiles) * ceil_div(product.panels, panels)

    # However few the rows, the weights take time to read.
    height = maximum(all_tiles * rows, _WORK_OF_A_BYTE * product.packed.dtype.itemsize)
    work = product.batch.size * height * product.columns.size * product.depth
    wanted = minimum(TASKS_PER_THREAD * target.threads, work // _SMALLEST_TASK)
    wanted = maximum(wanted, work // target.largest_task)
    # Columns are divided first: each division of the rows fetches the weights once more.
    # Each division of the columns gathers the rows once more, which matrices cannot hide.
    tile_cost = rows * (_GATHERING_FOR_MATRICES if product.panel.matrices else 1)
    if varies(wanted, tasks(), tiles, panels):  # The loop below, as a formula.
        each = maximum(ceil_div(wanted, product.batch.size), 1)
        tall = ceil_div(tiles * tile_cost, 4 * panels * product.width) * ceil_div(all_tiles, tiles)
        panels = minimum(panels, maximum(product.panels // ceil_div(each, minimum(tall, each)), 1))
        down = ceil_div(each, ceil_div(product.panels, panels))
        return maximum(minimum(tiles, ceil_div(all_tiles, down)), 1), panels
    while tasks() < wanted:
        if tiles > 1 and (tiles * tile_cost > 4 * panels * product.width or panels == 1):
            tiles = ceil_div(tiles, 2)
        elif panels > 1:
            panels = ceil_div(panels, 2)
        else:
            break
    return tiles, panels


def winograd_blocking(product: Contraction, target: SimdTarget, tiles: int) -> tuple[int, int, int]:
    """How many 4 x 4 tiles a register tile has, and how many tiles and panels a task has."""
    blocks = ceil_div(tiles, _WINOGRAD_BLOCK)
    blocks += -blocks % target.threads * indicator(blocks - target.threads)
    block = minimum(ceil_div(tiles, blocks), _WINOGRAD_BLOCK)
    # Each division of the panels transforms the inputs once more.
    panels = ceil_div(product.panels, ceil_div(target.threads, blocks))
    height = _tile_rows(block, product, target)
    return height, block, panels


def _balanced(total: int, limit: int) -> int:
    """The size of the fewest equal parts that are no larger than `limit`."""
    limit = maximum(limit, 1)
    if is_within(total, limit):
        return maximum(total, 1)
    return maximum(minimum(ceil_div(total, ceil_div(total, limit)), limit), 1)


def _with_last_tile(product: Contraction, target: SimdTarget) -> tuple[int, int]:
    """The height of the register tiles, and of a shorter last one if that repays its code."""
    total, vectors = product.rows.size, product.width // target.lanes(product.dtype)
    if product.panel.matrices:
        has_short_end = varies(total) or 0 < total % (2 * MATRIX) <= MATRIX
        return (MATRIX, 0) if most(total) <= MATRIX else (2 * MATRIX, MATRIX * has_short_end)
    rows, tallest = _tile_rows(total, product, target), _tile_rows(_MANY_ROWS, product, target)
    if (
        not product.writer.machine.is_simd
        or varies(total)
        or total <= tallest
        or not total % tallest
    ):
        return rows, 0
    uneven = total // tallest * _cost(tallest, vectors) + _cost(total % tallest, vectors)
    pays = uneven < 0.99 * ceil_div(total, rows) * _cost(rows, vectors)
    return (tallest, total % tallest) if pays else (rows, 0)


def _cost(rows: int, vectors: int) -> int:
    """Of one step of a tile. Its weights come from level 2, which a short tile waits for."""
    return 4 * max(rows * vectors, _FMA_IN_FLIGHT + 1) + 3 * vectors


def _tile_rows(total: int, product: Contraction, target: SimdTarget) -> int:
    """The register tile's height that wastes least, of those that fit in the registers."""
    vectors = product.width // target.lanes(product.dtype)
    spare = vectors + (1 if target.has_fma else 2)
    tallest = min((target.registers - spare) // vectors, target.tile(product.dtype).rows)
    return _fewest_wasted(total, vectors, tallest)


def _fewest_wasted(total: int, vectors: int, tallest: int, step: int = 1) -> int:
    tallest = min(tallest // step * step, round_up(most(total), step))
    if varies(total):
        return tallest
    return min(range(tallest, 0, -step), key=lambda n: ceil_div(total, n) * _cost(n, vectors))
