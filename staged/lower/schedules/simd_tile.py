"""Matrix products and implicit-GEMM convolution for processors with SIMD registers and caches.

    for each block of depth                  the block of weights stays in the level 2 cache
      for each tile of rows                  the rows, gathered and widened, stay in level 1
        for each panel of columns            the sums stay in registers
        after the last block: the epilogue, rolled, along whole rows

Only the depth's blocking affects rounding, and it ignores the thread count.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

from staged.ir.index import ZERO, Index, unravel
from staged.ir.sizes import ceil_div, least, maximum, most, round_up, varies
from staged.lower.builder import SCALAR, Builder, Lanes
from staged.lower.loops import Memory, Opcode
from staged.lower.numerics import formats
from staged.lower.schedules.blocking import CACHE_LINE, MATRIX_DEPTH, choose_blocking
from staged.lower.schedules.contraction import Contraction
from staged.lower.schedules.evaluation import Writer
from staged.lower.values import Value
from staged.targets.dots import PairDot
from staged.targets.target import SimdTarget

UNROLL = 4
_FEW_LINES = 4
_TALLEST, _LINE = 8, 16  # The rows that prefetching goes through, and the floats in a line.
_SHALLOW = 256  # Up to this depth, the epilogue's traffic is a large part of a product's time.
AHEAD = 48  # How many cache lines ahead weights are prefetched.


def contraction(writer: Writer, target: SimdTarget) -> None:
    Task(writer, target).write()


def register_tile(
    builder: Builder,
    sums: list[Value],
    steps: Index,
    left: Callable[[int, Index], Value],
    right: Callable[[Index], list[Value]],
    prefetch: Callable[[Index], None],
    is_even: bool = False,
    unroll: int = UNROLL,
    dot: PairDot | None = None,
) -> list[Value]:
    """Adds `left(row, step) * right(step)` to the sums. If `is_even`, `unroll` divides `steps`.

    With a `dot`, the operands are words of pairs.
    """

    def multiply_add(scalar: Value, vector: Value, total: Value) -> Value:
        if dot is None:
            return scalar.mul_add(vector, total)
        word = builder.splat(scalar, vector.lanes) if dot is PairDot.VDPBF16PS else scalar
        operands = vector, word, total
        return builder.emit(Opcode.DOT_PAIRS, total.dtype, total.lanes, *operands, detail=dot)

    def step(k: Index, sums: list[Value]) -> list[Value]:
        vectors, previous = right(k), iter(sums)
        return [
            multiply_add(scalar, vector, next(previous))
            for scalar in (left(row, k) for row in range(len(sums) // len(vectors)))
            for vector in vectors
        ]

    return unrolled_fold(builder, steps, sums, step, prefetch, unroll, is_even)


def unrolled_fold(
    builder: Builder,
    steps: Index,
    sums: list[Value],
    step: Callable[[Index, list[Value]], list[Value]],
    prefetch: Callable[[Index], None],
    unroll: int,
    is_even: bool = False,
) -> list[Value]:
    """Makes `unroll` steps in each trip, and then those that are left over."""

    def unrolled(trip: Index, sums: list[Value]) -> list[Value]:
        prefetch(trip)
        for k in range(unroll):
            sums = step(trip * unroll + k, sums)
        return sums

    sums, done = builder.fold(steps // unroll, sums, unrolled), steps // unroll * unroll
    return sums if is_even else builder.fold(steps % unroll, sums, lambda k, s: step(done + k, s))


def finish_rows(
    product: Contraction,
    batch: Index,
    rows: tuple[Index, int],
    columns: tuple[Index, int],
    width: int,
    sums: Memory,
    start_of: Callable[[Index], Index],
) -> None:
    """Runs the epilogue on the `rows` and `columns` that exist, each given as a first and a count.

    `start_of` gives where each row's sums are.
    """
    (first_row, height), (first, span) = rows, columns
    builder = product.builder

    def one_row(row: Index) -> None:
        def finish(column: Index, lanes: Lanes) -> None:
            total = builder.read(sums, start_of(row) + column - first, lanes)
            product.finish(batch, first_row + row, column, lanes, total)

        product.writer.sweep(product.columns.size, first, span, width, finish)

    builder.loop((product.rows.size - first_row).clamp(1, height), one_row)


def prefetch_lines(builder: Builder, memory: Memory, start: Index, count: int) -> None:
    """Prefetches `count` elements. If that varies, it is a few lines, as a loop would cost more."""
    line = CACHE_LINE // memory.dtype.itemsize
    for at in range(0, min(most(count), _FEW_LINES * line) if varies(count) else count, line):
        builder.prefetch(memory, start + at)


def _first_of(
    builder: Builder, cases: list[tuple[Value, Callable[[], None]]], otherwise: Callable[[], None]
) -> None:
    """Writes each case's body, to run if its condition is the first that holds."""
    with contextlib.ExitStack() as nested:
        for condition, body in cases:
            with builder.when(condition):
                body()
            nested.enter_context(builder.when(~condition))
        otherwise()


@dataclass(frozen=True)
class DepthBlock:
    """The part of the depth that is summed in one pass: whole segments, or part of one run."""

    number: Index
    first_segment: Index
    segments: Index
    start_in_run: Index
    #: Its start and length along the whole depth.
    start: Index
    length: Index


#: (block, panel, step of depth) -> that row of the panel, as vectors.
Weights = Callable[[DepthBlock, Index, Index], list[Value]]


class Task:
    """Writes one task of a product: some tiles of rows by some panels, over the whole depth."""

    def __init__(self, writer: Writer, target: SimdTarget) -> None:
        self._writer = writer
        self._builder = builder = writer.builder
        self._product = product = Contraction(writer)
        self._blocking = blocking = choose_blocking(product, target, builder.is_parallel)
        self._lanes = target.lanes(product.dtype)
        #: The lanes for gathering rows and for the epilogue, which may be fewer than the tile's.
        self._edge_lanes = min(self._lanes, writer.machine.lanes)
        self._prefetches, self._unroll = target.prefetches, target.tile(product.dtype).unroll
        #: Weights of fewer bytes are likely to be in a cache already.
        self._cached = target.l2_bytes // 4
        #: How much of the depth one instruction takes.
        self._stride = 2 if product.pairs else 1
        #: And how much one trip of the innermost loop does.
        self._trip = MATRIX_DEPTH if product.panel.matrices else UNROLL * self._stride
        is_cut = blocking.run != product.run.size
        self._parts_of_run = maximum(ceil_div(product.run.size, blocking.run), 1) if is_cut else 1
        self._depth_blocks = ceil_div(product.segments, blocking.segments) * self._parts_of_run

        all_tiles = ceil_div(product.rows.size, blocking.rows)
        across = ceil_div(product.panels, blocking.panels)
        down = ceil_div(all_tiles, blocking.tiles)
        task = builder.tasks(product.batch.size * across * down)
        self._batch, column_block, row_block = unravel(task, (product.batch.size, across, down))
        self._first_panel = column_block * blocking.panels
        self._first_tile = row_block * blocking.tiles
        self._panels = (product.panels - self._first_panel).clamp(1, blocking.panels)
        self._tiles = (all_tiles - self._first_tile).clamp(1, blocking.tiles)
        # A thread takes consecutive tasks, so this is most likely where its next one starts.
        batch, column_block = (task + 1) // (down * across), (task + 1) // down % across
        self._next_task = batch, column_block * blocking.panels

        self._sums_pitch = blocking.most_panels * product.width
        kept_tiles = blocking.tiles if self._depth_blocks != 1 else 1
        self._sums = builder.scratch(product.dtype, kept_tiles * blocking.rows * self._sums_pitch)
        # Gathered rows are an odd number of cache lines apart, so they fall into different sets.
        gathered = product.packed.dtype if product.pairs else product.dtype
        line = max(CACHE_LINE // gathered.itemsize, self._lanes)
        self._rows_pitch = (ceil_div(most(blocking.depth), line) | 1) * line
        self._rows = self._widened = None
        self._reads_runs = writer.machine.is_simd and product.has_contiguous_runs and not is_cut
        if product.panel.matrices or not (product.has_contiguous_rows or self._reads_runs):
            self._rows = builder.scratch(gathered, blocking.rows * self._rows_pitch)
        if blocking.widens:
            self._widened = builder.scratch(product.dtype, blocking.depth * self._sums_pitch)

    def write(self) -> None:
        def one_block(number: Index) -> None:
            block = self._depth_block(number)
            if self._widened is not None and self._product.widens_in_software:
                self._widen_weights(block)
            self._builder.loop(self._tiles, lambda tile: self._row_tile(block, tile))

        self._builder.loop(self._depth_blocks, one_block)

    def _depth_block(self, number: Index) -> DepthBlock:
        product, run, segments = self._product, self._blocking.run, self._blocking.segments
        if self._parts_of_run != 1:
            segment, within = number // self._parts_of_run, number % self._parts_of_run * run
            start = segment * product.run.size + within
            length = (product.run.size - within).clamp(min(least(product.run.size), 1), run)
            return DepthBlock(number, segment, ZERO + 1, within, start, length)
        segment = number * segments
        count = (product.segments - segment).clamp(1, segments)
        return DepthBlock(number, segment, count, ZERO, segment * run, count * run)

    def _packed_weights(self, block: DepthBlock, panel: Index, k: Index) -> list[Value]:
        product = self._product
        offset = product.packed_offset(self._batch, self._first_panel + panel, block.start + k)
        return product.right(offset, self._lanes)

    def _widened_places(self, panel: Index, k: Index) -> list[Index]:
        start = (panel * self._blocking.depth + k) * self._product.width
        return [start + at for at in range(0, self._product.width, self._lanes)]

    def _widening_weights(self, block: DepthBlock, panel: Index, k: Index) -> list[Value]:
        """As `_packed_weights`, and keeps them for the other tiles of rows."""
        assert self._widened is not None
        vectors = self._packed_weights(block, panel, k)
        for place, vector in zip(self._widened_places(panel, k), vectors, strict=True):
            self._builder.store(self._widened, place, vector)
        return vectors

    def _widened_weights(self, block: DepthBlock, panel: Index, k: Index) -> list[Value]:
        assert self._widened is not None
        places = self._widened_places(panel, k)
        return [self._builder.load(self._widened, at, self._lanes) for at in places]

    def _widen_weights(self, block: DepthBlock) -> None:
        """A pass of its own, as converting in software needs the tile's registers."""

        def copy(panel: Index, k: Index) -> None:
            self._widening_weights(block, panel, k)

        loop = self._builder.loop
        loop(self._panels, lambda at: loop(block.length, lambda k: copy(at, k)))

    def _row_tile(self, block: DepthBlock, tile: Index) -> None:
        builder, blocking = self._builder, self._blocking
        first_row = (self._first_tile + tile) * blocking.rows
        self._gather_rows(block, first_row)

        def one_panel(panel: Index) -> None:
            def multiply(source: Weights, height: int = blocking.rows) -> None:
                self._multiply(block, tile, panel, height, source)

            usual = self._packed_weights if self._widened is None else self._widened_weights
            is_first = builder.within(tile, 1)
            cases = []
            if self._widened is not None and not self._product.widens_in_software:
                cases.append((is_first, lambda: multiply(self._widening_weights)))
            if blocking.last_rows:
                is_tall = builder.within(first_row + blocking.last_rows, self._product.rows.size)
                cases.append((~is_tall, lambda: multiply(usual, blocking.last_rows)))
            _first_of(builder, cases, lambda: multiply(usual))

        builder.loop(self._panels, one_panel)
        with builder.when(builder.within(self._depth_blocks - 1 - block.number, 1)):
            product = self._product
            columns = self._first_panel * product.width, blocking.panels * product.width
            finish_rows(
                product, self._batch, (first_row, blocking.rows), columns, self._edge_lanes,
                self._sums, lambda row: self._sums_of(tile) + row * self._sums_pitch,
            )  # fmt: skip

    def _sums_of(self, tile: Index) -> Index:
        return tile * (self._blocking.rows * self._sums_pitch) if self._depth_blocks != 1 else ZERO

    def _multiply(
        self, block: DepthBlock, tile: Index, panel: Index, height: int, right: Weights
    ) -> None:
        """Adds one register tile's products over a block of depth to the sums in scratch."""
        sums = self._register_tile(block, tile, height, panel, right)
        self._add_to_sums(block, self._sums_of(tile) + panel * self._product.width, sums)

    def _gather_rows(self, block: DepthBlock, first_row: Index) -> None:
        builder, product, rows = self._builder, self._product, self._rows
        height, run = ZERO + self._blocking.rows, self._blocking.run
        if rows is None:
            return

        def one_segment(row: Index, number: Index) -> None:
            start = row * self._rows_pitch + number * run - block.start_in_run
            segment = block.first_segment + number

            def copy(at: Index, lanes: Lanes) -> None:
                value = product.left(self._batch, first_row + row, segment, at, lanes)
                value = (
                    formats.encoded(value, product.packed_dtype, rows.dtype)
                    if product.pairs
                    else value
                )
                self._builder.write(rows, start + at, lanes, value)

            span = round_up(run, self._lanes)
            self._writer.sweep(product.run.size, block.start_in_run, span, self._edge_lanes, copy)

        if product.panel.matrices:  # A row's stale contents reach only its own, unread, sums.
            height = (product.rows.size - first_row).clamp(1, self._blocking.rows)
        builder.loop(height, lambda r: builder.loop(block.segments, lambda s: one_segment(r, s)))

    def _register_tile(
        self, block: DepthBlock, tile: Index, height: int, panel: Index, right: Weights
    ) -> list[Value]:
        builder, product, blocking = self._builder, self._product, self._blocking
        first_row = (self._first_tile + tile) * blocking.rows

        def left(row: int, k: Index) -> Value:
            if self._rows is not None:
                load = builder.load_pairs if product.pairs else builder.load
                return load(self._rows, k + row * self._rows_pitch)
            if product.pairs:
                return product.left_pair(self._batch, first_row + row, block.start + k)
            return product.left(self._batch, first_row + row, ZERO, block.start + k, SCALAR)

        def one_run(segment: Index, sums: list[Value]) -> list[Value]:
            run, tap = product.run.size, block.first_segment + segment
            unroll = UNROLL - 1 if run % UNROLL else UNROLL  # Images have three channels.
            return register_tile(
                builder,
                sums,
                ZERO + run,
                lambda row, k: product.left(self._batch, first_row + row, tap, k, SCALAR),
                lambda k: right(block, panel, segment * run + k),
                lambda trip: self._prefetch(block, tile, panel, segment * (run // unroll) + trip),
                unroll=unroll,
            )

        zero, trip_depth = (
            builder.constant(0, product.dtype, self._lanes),
            self._unroll * self._stride,
        )
        zeros = [zero] * (height * product.width // self._lanes)
        if self._reads_runs:
            return builder.fold(block.segments, zeros, one_run)
        return register_tile(
            builder,
            zeros,
            block.length // self._stride,
            lambda row, step: left(row, step * self._stride),
            lambda step: right(block, panel, step * self._stride),
            lambda trip: self._prefetch(block, tile, panel, trip),
            is_even=not (blocking.run % trip_depth or product.run.size % trip_depth),
            unroll=self._unroll,
            dot=product.panel.dot,
        )

    def _prefetch(self, block: DepthBlock, tile: Index, panel: Index, trip: Index) -> None:
        # A stage of attention finds its operands in cache.
        if not (self._prefetches and self._builder.is_parallel):
            return
        first_row = (self._first_tile + tile) * self._blocking.rows
        if self._rows is not None or most(self._product.rows.size) > self._blocking.rows:
            self._prefetch_rows(block, first_row + self._blocking.rows, panel, trip)
        if most(self._product.depth) <= _SHALLOW:
            self._prefetch_results(first_row, panel, trip)
        if self._is_uncached(self._product.packed):
            self._prefetch_weights(block, tile, panel, trip)

    def _is_uncached(self, memory: Memory) -> bool:
        return most(memory.size) * memory.dtype.itemsize >= self._cached

    def _prefetch_rows(self, block: DepthBlock, first: Index, panel: Index, trip: Index) -> None:
        """The next tile's rows, a line in each trip. Each panel takes half of the lines."""
        at = block.start + trip // _TALLEST * 2 * _LINE + panel % 2 * _LINE
        self._product.prefetch_left(self._batch, first + trip % _TALLEST, at)

    def _prefetch_weights(self, block: DepthBlock, tile: Index, panel: Index, trip: Index) -> None:
        product, packed = self._product, self._product.packed
        line, count = CACHE_LINE // packed.dtype.itemsize, self._trip * product.width
        builder, tiles, share = (
            self._builder,
            self._blocking.tiles,
            ceil_div(count, self._blocking.tiles),
        )
        # With one tile of rows the weights are read once, so fetch a little way ahead.
        start = product.packed_offset(self._batch, self._first_panel + panel, block.start)
        start += AHEAD * line
        if tiles != 1:  # Otherwise fetch the next block, a share during each tile.
            later = self._next_block(block) + product.panel.offset(product.depth, panel, ZERO)
            later += tile * (self._blocking.depth // self._trip * share)
            is_one = builder.within(ZERO + tiles - 1, 1)
            start = self._either(is_one, start, later) if varies(tiles) else later
        prefetch_lines(builder, packed, start + trip * share, share)

    def _prefetch_results(self, first_row: Index, panel: Index, trip: Index) -> None:
        """A share of what the epilogue will read and write for this register tile."""
        product, column = self._product, (self._first_panel + panel) * self._product.width
        rounds = max(most(product.depth) // (UNROLL * self._stride * _TALLEST), 1)
        for memory, start in product.rows_of_results(
            self._batch, first_row + trip % _TALLEST, column
        ):
            if self._is_uncached(memory):
                share = max(ceil_div(product.width, rounds), CACHE_LINE // memory.dtype.itemsize)
                part = trip // _TALLEST % ceil_div(product.width, share)
                prefetch_lines(self._builder, memory, start + part * share, share)

    def _either(self, condition: Value, chosen: Index, otherwise: Index) -> Index:
        """One of two places to prefetch from."""
        value = condition.select(*map(self._builder.value_of, (chosen, otherwise)))
        return self._builder.as_index(value, 4 * self._product.packed.size)

    def _next_block(self, block: DepthBlock) -> Index:
        """Where the weights that this thread is likely to need next start."""
        builder, product, following = self._builder, self._product, block.number + 1
        depth = self._depth_block(following).start
        own = product.packed_offset(self._batch, self._first_panel, depth)
        other = product.packed_offset(*self._next_task, ZERO)
        return self._either(builder.within(following, self._depth_blocks), own, other)

    def _add_to_sums(self, block: DepthBlock, start: Index, sums: list[Value]) -> None:
        builder, vectors = self._builder, self._product.width // self._lanes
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
