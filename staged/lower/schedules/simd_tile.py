"""Matrix products and implicit-GEMM convolution for processors with SIMD registers and caches.

    for each block of depth                  the block of weights stays in the level 2 cache
      for each tile of rows                  the rows, gathered and widened, stay in level 1
        for each panel of columns            the sums stay in registers
        after the last block: the epilogue, rolled, along whole rows

Only the depth's blocking affects rounding, and it ignores the thread count.
"""

from __future__ import annotations

from dataclasses import dataclass

from staged.ir.dtypes import DType
from staged.ir.index import ZERO, Index, ceil_div, unravel
from staged.lower.loops import Value
from staged.lower.schedules.contraction import Contraction
from staged.lower.schedules.evaluation import SCALAR, Lanes, Writer
from staged.target import CpuTarget

_UNROLL = 4
_TASKS_PER_THREAD = 4
_SMALLEST_TASK = 200_000  # Multiply-adds: below this, handing work over costs more than doing it.
_CACHE_LINE = 64
_FMA_IN_FLIGHT = 8  # Two units with a latency of four cycles.


def _lanes(target: CpuTarget, dtype: DType) -> int:
    return target.vector_bytes // dtype.itemsize


def panel_width(target: CpuTarget, columns: int, dtype: DType) -> int:
    lanes = _lanes(target, dtype)
    return min(target.registers // 8, ceil_div(columns, lanes)) * lanes


def _balanced(total: int, most: int) -> int:
    """The size of the fewest equal parts that are no larger than `most`."""
    return ceil_div(total, ceil_div(total, max(most, 1)))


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

    @staticmethod
    def choose(product: Contraction, target: CpuTarget) -> Blocking:
        lanes = _lanes(target, product.dtype)
        rows = _tile_rows(product.rows.size, product.panel // lanes, target)
        itemsize = product.dtype.itemsize
        deepest = target.l1_bytes // (16 * itemsize)
        run = product.run.size
        if run > deepest:
            run = ceil_div(_balanced(run, deepest), lanes) * lanes
        segments = _balanced(product.segments, deepest // product.run.size)

        panel_bytes = segments * run * product.panel * product.packed.dtype.itemsize
        panels = _balanced(product.panels, target.l2_bytes // 2 // panel_bytes)
        all_tiles = ceil_div(product.rows.size, rows)
        tiles = all_tiles
        if segments * run < product.depth:  # Partial sums wait in the level 2 cache too.
            tiles = _balanced(
                tiles, target.l2_bytes // 4 // (rows * panels * product.panel * itemsize)
            )

        work = product.batch.size * product.rows.size * product.columns.size * product.depth
        wanted = min(_TASKS_PER_THREAD * target.threads, work // _SMALLEST_TASK)
        while (
            product.batch.size * ceil_div(all_tiles, tiles) * ceil_div(product.panels, panels)
            < wanted
        ):
            if tiles > 1 and (tiles * rows > panels * product.panel // 2 or panels == 1):
                tiles = ceil_div(tiles, 2)
            elif panels > 1:
                panels = ceil_div(panels, 2)
            else:
                break
        return Blocking(rows, segments, run, tiles, panels)


def _tile_rows(total: int, vectors: int, target: CpuTarget) -> int:
    """The height that wastes least, of those that fit in the registers."""
    spare = vectors + (1 if target.has_fma else 2)
    tallest = min((target.registers - spare) // vectors, 8, total)

    def cycles(rows: int) -> int:
        return ceil_div(total, rows) * (4 * max(rows * vectors, _FMA_IN_FLIGHT + 1) + vectors)

    return min(range(tallest, 0, -1), key=cycles)


def contraction(writer: Writer, target: CpuTarget) -> None:
    _Task(writer, target).write()


@dataclass(frozen=True)
class _DepthBlock:
    first_segment: Index
    segments: Index
    start_in_run: Index
    #: Its start and length along the whole depth.
    start: Index
    length: Index


class _Task:
    def __init__(self, writer: Writer, target: CpuTarget) -> None:
        self._writer, self._builder = writer, writer.builder
        self._product = product = Contraction(writer)
        self._plan = plan = Blocking.choose(product, target)
        self._lanes = _lanes(target, product.dtype)
        self._parts_of_run = ceil_div(product.run.size, plan.run)
        self._depth_blocks = ceil_div(product.segments, plan.segments) * self._parts_of_run

        all_tiles = ceil_div(product.rows.size, plan.rows)
        grid = (
            product.batch.size,
            ceil_div(product.panels, plan.panels),
            ceil_div(all_tiles, plan.tiles),
        )
        self._batch, column_block, row_block = unravel(
            self._builder.tasks(grid[0] * grid[1] * grid[2]), grid
        )
        self._first_panel, self._first_tile = column_block * plan.panels, row_block * plan.tiles
        self._panels = (product.panels - self._first_panel).clamp(1, plan.panels)
        self._tiles = (all_tiles - self._first_tile).clamp(1, plan.tiles)
        # A thread takes consecutive tasks, so this is most likely where its next one starts.
        self._next_task_panel = (column_block + (row_block + 1) // grid[2]) * plan.panels

        self._sums_pitch = plan.panels * product.panel
        kept_tiles = plan.tiles if self._depth_blocks > 1 else 1
        self._sums = self._builder.scratch(product.dtype, kept_tiles * plan.rows * self._sums_pitch)
        lhs = product.lhs
        self._in_place = (
            lhs.op == "load" and product.segments == 1 and lhs.index is not None
            and lhs.index.stride(product.run) == 1
        )  # fmt: skip
        self._rows_pitch = (ceil_div(plan.segments * plan.run, _CACHE_LINE // 4) | 1) * (
            _CACHE_LINE // 4
        )
        if not self._in_place:
            self._rows = self._builder.scratch(product.dtype, plan.rows * self._rows_pitch)

    def write(self) -> None:
        def block(number: Index) -> None:
            self._builder.loop(self._tiles, lambda tile: self._row_tile(number, tile))

        self._builder.loop(self._depth_blocks, block)

    def _depth_block(self, number: Index) -> _DepthBlock:
        product, plan = self._product, self._plan
        if self._parts_of_run > 1:
            segment, start = number // self._parts_of_run, number % self._parts_of_run * plan.run
            length = (product.run.size - start).clamp(1, plan.run)
            return _DepthBlock(segment, ZERO + 1, start, segment * product.run.size + start, length)
        segment = number * plan.segments
        count = (product.segments - segment).clamp(1, plan.segments)
        return _DepthBlock(segment, count, ZERO, segment * plan.run, count * plan.run)

    def _row_tile(self, number: Index, tile: Index) -> None:
        builder, plan = self._builder, self._plan
        block = self._depth_block(number)
        first_row = (self._first_tile + tile) * plan.rows
        sums_at = tile * (plan.rows * self._sums_pitch) if self._depth_blocks > 1 else ZERO
        if not self._in_place:
            builder.loop(plan.rows, lambda row: self._gather_row(block, first_row + row, row))

        def panel(at: Index) -> None:
            sums = self._register_tile(number, block, tile, first_row, at)
            self._add_to_sums(number, sums_at + at * self._product.panel, sums)

        builder.loop(self._panels, panel)
        with builder.when(builder.within(self._depth_blocks - 1 - number, 1)):
            rows = (self._product.rows.size - first_row).clamp(1, plan.rows)
            builder.loop(
                rows, lambda row: self._epilogue(first_row + row, sums_at + row * self._sums_pitch)
            )

    def _gather_row(self, block: _DepthBlock, row: Index, slot: Index) -> None:
        product, span = self._product, ceil_div(self._plan.run, self._lanes) * self._lanes

        def segment(number: Index) -> None:
            start = slot * self._rows_pitch + number * self._plan.run - block.start_in_run

            def copy(at: Index, lanes: Lanes) -> None:
                value = product.left(self._batch, row, block.first_segment + number, at, lanes)
                self._writer.at({}, lanes).write(self._rows, start + at, value)

            self._writer.sweep(product.run.size, block.start_in_run, span, self._lanes, copy)

        self._builder.loop(block.segments, segment)

    def _register_tile(
        self, number: Index, block: _DepthBlock, tile: Index, first_row: Index, panel: Index
    ) -> list[Value]:
        builder, product, plan = self._builder, self._product, self._plan
        weights = product.packed_offset(self._batch, self._first_panel + panel, block.start)

        def left(row: int, k: Index) -> Value:
            if self._in_place:
                return product.left(self._batch, first_row + row, ZERO, block.start + k, SCALAR)
            return builder.load(self._rows, k + row * self._rows_pitch)

        def step(k: Index, sums: list[Value]) -> list[Value]:
            right = product.right(weights + k * product.panel, self._lanes)
            previous = iter(sums)
            return [
                scalar.mul_add(vector, next(previous))
                for scalar in (left(row, k) for row in range(plan.rows))
                for vector in right
            ]

        def unrolled(trip: Index, sums: list[Value]) -> list[Value]:
            self._prefetch(number, tile, panel, trip)
            for k in range(_UNROLL):
                sums = step(trip * _UNROLL + k, sums)
            return sums

        sums = [builder.constant(0, product.dtype, self._lanes)] * (
            plan.rows * product.panel // self._lanes
        )
        trips = block.length // _UNROLL
        sums = builder.fold(trips, sums, unrolled)
        if plan.run % _UNROLL or product.run.size % _UNROLL:
            done = trips * _UNROLL
            sums = builder.fold(block.length % _UNROLL, sums, lambda k, s: step(done + k, s))
        return sums

    def _prefetch(self, number: Index, tile: Index, panel: Index, trip: Index) -> None:
        """Fetches the next block of weights, a share during each tile of rows."""
        product, plan = self._product, self._plan
        if plan.tiles < 2 or (self._depth_blocks == 1 and plan.panels == product.panels):
            return
        wraps = (number + 1) // self._depth_blocks
        following = self._depth_block((number + 1) % self._depth_blocks).start
        first = self._builder.as_index(
            self._builder.within(wraps, 1).select(
                self._builder.value_of(self._first_panel),
                self._builder.value_of(self._next_task_panel),
            ),
            2 * product.panels + 1,
        )
        share = ceil_div(_UNROLL * product.panel, plan.tiles)
        trips = plan.segments * plan.run // _UNROLL
        start = product.packed_offset(self._batch, first + panel, following)
        self._builder.prefetch(product.packed, start + (tile * trips + trip) * share)

    def _add_to_sums(self, number: Index, start: Index, sums: list[Value]) -> None:
        builder, vectors = self._builder, self._product.panel // self._lanes
        places = [
            start + at // vectors * self._sums_pitch + at % vectors * self._lanes
            for at in range(len(sums))
        ]
        with builder.when(builder.within(number, 1)):
            for place, value in zip(places, sums, strict=True):
                builder.store(self._sums, place, value)
        with builder.when(builder.within(number - 1, self._depth_blocks)):
            for place, value in zip(places, sums, strict=True):
                builder.store(
                    self._sums, place, builder.load(self._sums, place, self._lanes) + value
                )

    def _epilogue(self, row: Index, sums_at: Index) -> None:
        product, first = self._product, self._first_panel * self._product.panel

        def finish(column: Index, lanes: Lanes) -> None:
            total = self._writer.at({}, lanes).read(self._sums, sums_at + column - first)
            product.finish(self._batch, row, column, lanes, total)

        self._writer.sweep(product.columns.size, first, self._sums_pitch, self._lanes, finish)
