"""Matrix products and implicit-GEMM convolution for processors with SIMD registers and caches.

    for each block of depth                  the block of weights stays in the level 2 cache
      for each tile of rows                  the rows, gathered and widened, stay in level 1
        for each panel of columns            the sums stay in registers
        after the last block: the epilogue, rolled, along whole rows

Only the depth's blocking affects rounding, and it ignores the thread count.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from staged.ir.dtypes import UINT16, bfloat16
from staged.ir.index import ZERO, Index, ceil_div, unravel
from staged.lower.builder import Builder
from staged.lower.loops import Value
from staged.lower.numerics import formats
from staged.lower.schedules.blocking import CACHE_LINE, choose_blocking
from staged.lower.schedules.contraction import Contraction
from staged.lower.schedules.evaluation import SCALAR, Lanes, Writer
from staged.target import SimdTarget

UNROLL = 4
_AHEAD = 48  # In cache lines.


def contraction(writer: Writer, target: SimdTarget) -> None:
    _Task(writer, target).write()


def register_tile(
    builder: Builder,
    sums: list[Value],
    steps: Index,
    left: Callable[[int, Index], Value],
    right: Callable[[Index], list[Value]],
    prefetch: Callable[[Index], None],
    is_even: bool = False,
    unroll: int = UNROLL,
) -> list[Value]:
    """Adds `left(row, step) * right(step)` to the sums. If `is_even`, `unroll` divides `steps`."""

    def multiply_add(scalar: Value, vector: Value, total: Value) -> Value:
        if vector.dtype == total.dtype:
            return scalar.mul_add(vector, total)
        spread = builder.splat(scalar, vector.lanes)
        return builder.emit("dot_pairs", total.dtype, total.lanes, spread, vector, total)

    def step(k: Index, sums: list[Value]) -> list[Value]:
        vectors, previous = right(k), iter(sums)
        return [
            multiply_add(scalar, vector, next(previous))
            for scalar in (left(row, k) for row in range(len(sums) // len(vectors)))
            for vector in vectors
        ]

    def unrolled(trip: Index, sums: list[Value]) -> list[Value]:
        prefetch(trip)
        for k in range(unroll):
            sums = step(trip * unroll + k, sums)
        return sums

    sums, done = builder.fold(steps // unroll, sums, unrolled), steps // unroll * unroll
    return sums if is_even else builder.fold(steps % unroll, sums, lambda k, s: step(done + k, s))


@dataclass(frozen=True)
class _DepthBlock:
    number: Index
    first_segment: Index
    segments: Index
    start_in_run: Index
    #: Its start and length along the whole depth.
    start: Index
    length: Index


class _Task:
    def __init__(self, writer: Writer, target: SimdTarget) -> None:
        self._writer = writer
        self._builder = builder = writer.builder
        self._product = product = Contraction(writer)
        self._plan = plan = choose_blocking(product, target, builder.is_parallel)
        self._lanes = target.lanes(product.dtype)
        #: For gathering rows and for the epilogue.
        self._edge_lanes = min(self._lanes, writer.machine.lanes)
        self._prefetches, self._unroll = target.prefetches, target.tile(product.dtype).unroll
        #: Weights of fewer bytes are likely to be in a cache already.
        self._cached = target.l2_bytes // 4
        #: How much of the depth one instruction takes.
        self._stride = 2 if product.pairs else 1
        self._parts_of_run = ceil_div(product.run.size, plan.run)
        self._depth_blocks = ceil_div(product.segments, plan.segments) * self._parts_of_run

        all_tiles = ceil_div(product.rows.size, plan.rows)
        across, down = ceil_div(product.panels, plan.panels), ceil_div(all_tiles, plan.tiles)
        task = builder.tasks(product.batch.size * across * down)
        self._batch, column_block, row_block = unravel(task, (product.batch.size, across, down))
        self._first_panel, self._first_tile = column_block * plan.panels, row_block * plan.tiles
        self._panels = (product.panels - self._first_panel).clamp(1, plan.panels)
        self._tiles = (all_tiles - self._first_tile).clamp(1, plan.tiles)
        # A thread takes consecutive tasks, so this is most likely where its next one starts.
        batch, column_block = (task + 1) // (down * across), (task + 1) // down % across
        self._next_task = batch, column_block * plan.panels

        self._sums_pitch = plan.panels * product.panel
        kept_tiles = plan.tiles if self._depth_blocks > 1 else 1
        self._sums = builder.scratch(product.dtype, kept_tiles * plan.rows * self._sums_pitch)
        # An odd number of cache lines, so that the rows fall into different sets of the cache.
        gathered = UINT16 if product.pairs else product.dtype
        line = max(CACHE_LINE // gathered.itemsize, self._lanes)
        self._rows_pitch = (ceil_div(plan.depth, line) | 1) * line
        self._rows = self._widened = None
        if not product.has_contiguous_rows:
            self._rows = builder.scratch(gathered, plan.rows * self._rows_pitch)
        if plan.widens:
            self._widened = builder.scratch(product.dtype, plan.depth * self._sums_pitch)

    def write(self) -> None:
        def one_block(number: Index) -> None:
            block = self._depth_block(number)
            self._widen_weights(block)
            self._builder.loop(self._tiles, lambda tile: self._row_tile(block, tile))

        self._builder.loop(self._depth_blocks, one_block)

    def _depth_block(self, number: Index) -> _DepthBlock:
        product, plan = self._product, self._plan
        if self._parts_of_run > 1:
            segment, within = number // self._parts_of_run, number % self._parts_of_run * plan.run
            start = segment * product.run.size + within
            length = (product.run.size - within).clamp(1, plan.run)
            return _DepthBlock(number, segment, ZERO + 1, within, start, length)
        segment = number * plan.segments
        count = (product.segments - segment).clamp(1, plan.segments)
        return _DepthBlock(number, segment, count, ZERO, segment * plan.run, count * plan.run)

    def _packed_weights(self, block: _DepthBlock, panel: Index, k: Index) -> list[Value]:
        product = self._product
        offset = product.packed_offset(self._batch, self._first_panel + panel, block.start + k)
        return product.right(offset, self._lanes)

    def _widened_places(self, panel: Index, k: Index) -> list[Index]:
        start = (panel * self._plan.depth + k) * self._product.panel
        return [start + at for at in range(0, self._product.panel, self._lanes)]

    def _widen_weights(self, block: _DepthBlock) -> None:
        builder, widened = self._builder, self._widened
        if widened is None:
            return

        def copy(panel: Index, k: Index) -> None:
            vectors = self._packed_weights(block, panel, k)
            for place, vector in zip(self._widened_places(panel, k), vectors, strict=True):
                builder.store(widened, place, vector)

        builder.loop(self._panels, lambda at: builder.loop(block.length, lambda k: copy(at, k)))

    def _row_tile(self, block: _DepthBlock, tile: Index) -> None:
        builder, plan = self._builder, self._plan
        first_row = (self._first_tile + tile) * plan.rows
        sums_at = tile * (plan.rows * self._sums_pitch) if self._depth_blocks > 1 else ZERO
        self._gather_rows(block, first_row)

        def one_panel(panel: Index) -> None:
            sums = self._register_tile(block, tile, first_row, panel)
            self._add_to_sums(block, sums_at + panel * self._product.panel, sums)

        builder.loop(self._panels, one_panel)
        with builder.when(builder.within(self._depth_blocks - 1 - block.number, 1)):
            rows = (self._product.rows.size - first_row).clamp(1, plan.rows)
            builder.loop(
                rows, lambda row: self._epilogue(first_row + row, sums_at + row * self._sums_pitch)
            )

    def _gather_rows(self, block: _DepthBlock, first_row: Index) -> None:
        builder, product, plan, rows = self._builder, self._product, self._plan, self._rows
        if rows is None:
            return

        def one_segment(row: Index, number: Index) -> None:
            start = row * self._rows_pitch + number * plan.run - block.start_in_run
            segment = block.first_segment + number

            def copy(at: Index, lanes: Lanes) -> None:
                value = product.left(self._batch, first_row + row, segment, at, lanes)
                value = formats.encoded(value, bfloat16(), UINT16) if product.pairs else value
                self._writer.at({}, lanes).write(rows, start + at, value)

            span = ceil_div(plan.run, self._lanes) * self._lanes
            self._writer.sweep(product.run.size, block.start_in_run, span, self._edge_lanes, copy)

        builder.loop(plan.rows, lambda r: builder.loop(block.segments, lambda s: one_segment(r, s)))

    def _register_tile(
        self, block: _DepthBlock, tile: Index, first_row: Index, panel: Index
    ) -> list[Value]:
        builder, product, plan = self._builder, self._product, self._plan

        def left(row: int, k: Index) -> Value:
            if self._rows is not None:
                load = builder.load_pairs if product.pairs else builder.load
                return load(self._rows, k + row * self._rows_pitch)
            if product.pairs:
                return product.left_pair(self._batch, first_row + row, block.start + k)
            return product.left(self._batch, first_row + row, ZERO, block.start + k, SCALAR)

        def right(k: Index) -> list[Value]:
            if self._widened is None:
                return self._packed_weights(block, panel, k)
            return [
                builder.load(self._widened, at, self._lanes)
                for at in self._widened_places(panel, k)
            ]

        count = plan.rows * product.panel // self._lanes
        return register_tile(
            builder,
            [builder.constant(0, product.dtype, self._lanes)] * count,
            block.length // self._stride,
            lambda row, step: left(row, step * self._stride),
            lambda step: right(step * self._stride),
            lambda trip: self._prefetch(block, tile, panel, trip),
            is_even=not any(
                n % (self._unroll * self._stride) for n in (plan.run, product.run.size)
            ),
            unroll=self._unroll,
        )

    def _prefetch(self, block: _DepthBlock, tile: Index, panel: Index, trip: Index) -> None:
        product, packed = self._product, self._product.packed
        # A stage of attention finds its operands in cache.
        if not (self._prefetches and self._builder.is_parallel):
            return
        if self._rows is not None:
            # The next tile's rows, since gathering them has no other work to hide a miss behind.
            row = (self._first_tile + tile + 1) * self._plan.rows + trip % 8
            product.prefetch_left(self._batch, row, block.start + trip // 8 * (8 * UNROLL))
        if packed.size * packed.dtype.itemsize < self._cached:
            return
        line, count = CACHE_LINE // packed.dtype.itemsize, UNROLL * self._stride * product.panel
        if self._plan.tiles == 1:  # The weights stream past, so fetch a little way ahead in them.
            start = product.packed_offset(self._batch, self._first_panel + panel, block.start)
            start += trip * count + _AHEAD * line
        else:  # The next block of them, a share during each tile of rows.
            count = ceil_div(count, self._plan.tiles)
            start = self._next_block(block) + panel * (product.depth * product.panel)
            start += (tile * (self._plan.depth // (UNROLL * self._stride)) + trip) * count
        for at in range(0, count, line):
            self._builder.prefetch(packed, start + at)

    def _next_block(self, block: _DepthBlock) -> Index:
        """Where the weights that this thread is likely to need next start."""
        builder, product, following = self._builder, self._product, block.number + 1
        depth = self._depth_block(following).start
        own = builder.value_of(product.packed_offset(self._batch, self._first_panel, depth))
        other = builder.value_of(product.packed_offset(*self._next_task, ZERO))
        chosen = builder.within(following, self._depth_blocks).select(own, other)
        return builder.as_index(chosen, 4 * product.packed.size)

    def _add_to_sums(self, block: _DepthBlock, start: Index, sums: list[Value]) -> None:
        builder, vectors = self._builder, self._product.panel // self._lanes
        places = [
            start + at // vectors * self._sums_pitch + at % vectors * self._lanes
            for at in range(len(sums))
        ]
        with builder.when(builder.within(block.number, 1)):
            for place, value in zip(places, sums, strict=True):
                builder.store(self._sums, place, value)
        with builder.when(builder.within(block.number - 1, self._depth_blocks)):
            for place, value in zip(places, sums, strict=True):
                earlier = builder.load(self._sums, place, self._lanes)
                builder.store(self._sums, place, earlier + value)

    def _epilogue(self, row: Index, sums_at: Index) -> None:
        product, first = self._product, self._first_panel * self._product.panel

        def finish(column: Index, lanes: Lanes) -> None:
            total = self._writer.at({}, lanes).read(self._sums, sums_at + column - first)
            product.finish(self._batch, row, column, lanes, total)

        self._writer.sweep(product.columns.size, first, self._sums_pitch, self._edge_lanes, finish)
