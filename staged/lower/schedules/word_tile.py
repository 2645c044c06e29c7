"""Products and convolutions of words of small integers, for processors with SIMD registers.

    for each tile of rows                    they are read where they lie, already padded
      for each panel of columns              the task's panels stay in the level 2 cache
        for each tap or group                a group's int32 sums are scaled and added in scratch
      the epilogue, rolled, along whole rows

Words make the depth a quarter as long, so it needs no blocks.
"""

from __future__ import annotations

from collections.abc import Callable

from staged.ir.dtypes import INT32
from staged.ir.index import ZERO, Axis, Index, unravel
from staged.ir.sizes import ceil_div, minimum, most, varies
from staged.lower.builder import Lanes
from staged.lower.loops import Opcode
from staged.lower.numerics.byte_products import parts_of
from staged.lower.schedules.blocking import CACHE_LINE, word_blocking
from staged.lower.schedules.contraction import Contraction
from staged.lower.schedules.evaluation import Writer
from staged.lower.schedules.simd_tile import AHEAD, finish_rows, prefetch_lines, unrolled_fold
from staged.lower.values import Value
from staged.targets.dots import ByteDot
from staged.targets.target import SimdTarget

_LINE = CACHE_LINE // INT32.itemsize
_MOST_POINTERS = 16
_LONGEST_UNROLLED = 8  # In steps of the tile. A run of no more is written out whole.


def contraction(writer: Writer, target: SimdTarget) -> None:
    _Task(writer, target).write()


class _Task:
    """Writes one task of a product: some tiles of rows by some panels."""

    def __init__(self, writer: Writer, target: SimdTarget) -> None:
        self._writer, self._builder = writer, (builder := writer.builder)
        self._product = product = Contraction(writer)
        assert product.codes is not None
        self._codes = product.codes
        self._blocking = blocking = word_blocking(product, target, builder.is_parallel)
        self._lanes = target.lanes(INT32)
        self._vectors = product.width // self._lanes
        self._edge_lanes = _epilogue_lanes(product, min(self._lanes, writer.machine.lanes))
        #: The words of depth that one step takes, and the steps of one trip of the inner loop.
        self._stride = 2 if product.pairs else 1
        steps = product.run.size // self._stride
        is_short = not varies(steps) and steps * self._codes.parts <= _LONGEST_UNROLLED
        usual = max(target.word_tile.unroll // (self._codes.parts * self._stride), 1)
        self._unroll = steps if is_short else usual
        if self._codes.dot is ByteDot.VRMPY:  # LLVM keeps a pointer for each row of each step.
            self._unroll = min(self._unroll, _MOST_POINTERS // blocking.rows)
        is_cached = most(product.packed.size) * INT32.itemsize < target.l2_bytes // 4
        self._prefetches = target.prefetches and not is_cached
        is_one_run = product.segments == 1 or product.is_grouped
        self._has_more_rows = (
            target.prefetches and is_one_run and most(product.rows.size) > blocking.rows
        )

        all_tiles = ceil_div(product.rows.size, blocking.rows)
        grid = ceil_div(product.panels, blocking.panels), ceil_div(all_tiles, blocking.tiles)
        task = builder.tasks(product.batch.size * grid[0] * grid[1])
        self._batch, column_block, row_block = unravel(task, (product.batch.size, *grid))
        self._first_panel = column_block * blocking.panels
        self._first_tile = row_block * blocking.tiles
        self._panels = (product.panels - self._first_panel).clamp(1, blocking.panels)
        self._tiles = (all_tiles - self._first_tile).clamp(1, blocking.tiles)
        self._pitch = blocking.most_panels * product.width
        self._sums = builder.scratch(product.result_dtype, blocking.rows * self._pitch)
        self._parts = None
        if blocking.widens:
            size = product.depth * self._codes.parts * self._pitch
            self._parts = builder.scratch(INT32, size)

    def write(self) -> None:
        builder = self._builder
        if self._parts is not None:
            builder.loop(
                self._panels,
                lambda at: builder.loop(self._product.depth, lambda k: self._split(at, k)),
            )
        builder.loop(self._tiles, self._row_tile)

    def _packed_parts(self, panel: Index, k: Index) -> list[list[Value]]:
        """For each vector of a panel's row, its parts."""
        product = self._product
        start = product.packed_offset(self._batch, self._first_panel + panel, k)
        places = range(0, product.width, self._lanes)
        return [
            parts_of(product.right_vector(start + at, self._lanes), self._codes) for at in places
        ]

    def _places_of_parts(self, panel: Index, k: Index) -> list[list[Index]]:
        parts, width = self._codes.parts, self._product.width
        start = (panel * self._product.depth + k) * parts * width
        return [
            [start + part * width + at for part in range(parts)]
            for at in range(0, width, self._lanes)
        ]

    def _split(self, panel: Index, k: Index) -> None:
        assert self._parts is not None
        self._prefetch((panel * self._product.depth + k) * self._product.width, self._product.width)
        vectors = zip(self._places_of_parts(panel, k), self._packed_parts(panel, k), strict=True)
        for places, parts in vectors:
            for place, part in zip(places, parts, strict=True):
                self._builder.store(self._parts, place, part)

    def _right(self, panel: Index, k: Index, part: int) -> list[Value]:
        if self._parts is None:
            return [parts[part] for parts in self._packed_parts(panel, k)]
        places = self._places_of_parts(panel, k)
        return [self._builder.load(self._parts, its[part], self._lanes) for its in places]

    def _row_tile(self, tile: Index) -> None:
        first_row = (self._first_tile + tile) * self._blocking.rows
        one_panel = self._groups if self._product.is_grouped else self._taps
        self._builder.loop(self._panels, lambda panel: one_panel(tile, first_row, panel))
        columns = (
            self._first_panel * self._product.width,
            self._blocking.panels * self._product.width,
        )
        finish_rows(
            self._product, self._batch, (first_row, self._blocking.rows), columns, self._edge_lanes,
            self._sums, lambda row: row * self._pitch,
        )  # fmt: skip

    def _places(self, panel: Index) -> list[Index]:
        """Where each vector of a register tile lies among the task's sums."""
        return [
            panel * self._product.width + row * self._pitch + vector * self._lanes
            for row in range(self._blocking.rows)
            for vector in range(self._vectors)
        ]

    def _zeros(self) -> list[Value]:
        return [self._builder.constant(0, INT32, self._lanes)] * self._blocking.rows * self._vectors

    def _taps(self, tile: Index, first_row: Index, panel: Index) -> None:
        sums = self._builder.fold(
            self._product.segments,
            self._zeros(),
            lambda segment, sums: self._run(tile, first_row, panel, segment, sums),
        )
        sums = self._by_rows(sums) if self._product.pairs else sums
        for place, value in zip(self._places(panel), sums, strict=True):
            self._builder.store(self._sums, place, value)

    def _groups(self, tile: Index, first_row: Index, panel: Index) -> None:
        builder, product, places = self._builder, self._product, self._places(panel)
        first_column = (self._first_panel + panel) * product.width
        width = min(self._lanes, self._writer.machine.lanes)
        lanes = Lanes(width, width)

        def add(place: Index, total: Value, scale: Value) -> None:
            earlier = builder.load(self._sums, place, width)
            builder.store(self._sums, place, total.convert(scale.dtype).mul_add(scale, earlier))

        def terms(group: Index, row: Index | int, column: Index | int) -> tuple[Value, Value]:
            position = first_column + column + lanes.axis.index
            return product.of_group(self._batch, first_row + row, position, group, lanes)

        def in_registers(group: Index) -> None:
            cells = [divmod(at, self._vectors) for at in range(len(places))]
            starts = [builder.splat(terms(group, r, v * width)[0], width) for r, v in cells]
            sums = self._run(tile, first_row, panel, group, starts)
            for place, total, (row, vector) in zip(places, sums, cells, strict=True):
                add(place, total, terms(group, row, vector * width)[1])

        def through_scratch(group: Index) -> None:
            """For a processor whose float arithmetic is scalar."""
            raw = builder.scratch(INT32, len(places) * self._lanes)
            for at, total in enumerate(self._run(tile, first_row, panel, group, self._zeros())):
                builder.store(raw, ZERO + at * self._lanes, total)

            def one(row: Index, column: Index) -> None:
                start, scale = terms(group, row, column)
                total = builder.load(raw, row * product.width + column) + start
                add(places[0] + row * self._pitch + column, total, scale)

            self._each_cell(one)

        zero = builder.constant(0, product.result_dtype, width)
        self._each_cell(
            lambda row, at: builder.store(self._sums, places[0] + row * self._pitch + at, zero),
            width,
        )
        builder.loop(product.segments, in_registers if width == self._lanes else through_scratch)

    def _each_cell(self, body: Callable[[Index, Index], None], step: int = 1) -> None:
        loop, columns = self._builder.loop, self._product.width // step
        loop(self._blocking.rows, lambda row: loop(columns, lambda at: body(row, at * step)))

    def _run(
        self, tile: Index, first_row: Index, panel: Index, segment: Index, sums: list[Value]
    ) -> list[Value]:
        """Adds the products of one tap or group to the register tile."""
        product, start = self._product, segment * self._product.run.size

        def step(k: Index, sums: list[Value]) -> list[Value]:
            for part in range(self._codes.parts):
                vectors, previous = self._right(panel, start + k, part), iter(sums)
                sums = [
                    product.multiply_add(word, vector, next(previous))
                    for row in range(self._blocking.rows)
                    for word in [product.left_words(self._batch, first_row + row, segment, k, part)]
                    for vector in vectors
                ]
            return sums

        def step_of_matrices(pair: Index, sums: list[Value]) -> list[Value]:
            """Each vector of sums is two rows by two columns."""
            rows = [
                product.left_words(self._batch, first_row + row, segment, pair * 2, 0, Lanes(4, 2))
                for row in range(self._blocking.rows)
            ]
            left = [_halves(rows[at], rows[at + 1], 0) for at in range(0, len(rows), 2)]
            first = product.packed_offset(self._batch, self._first_panel + panel, start + pair * 2)
            sums, count = list(sums), 2 * self._vectors
            for at in range(count):  # There are no registers for all of them at once.
                right = product.right_vector(first + 4 * at, 4)
                for cell, both in zip(range(at, len(sums), count), left, strict=True):
                    operands = both, right, sums[cell]
                    sums[cell] = self._builder.emit(
                        Opcode.DOT_BYTES, INT32, 4, *operands, detail=ByteDot.SMMLA
                    )
            return sums

        def prefetch(trip: Index) -> None:
            depth = self._unroll * self._stride
            if self._has_more_rows:  # A line of the next tile's in each trip.
                done = (panel * product.depth + start) * max(_LINE // depth, 1) + trip * _LINE
                product.prefetch_words(self._batch, first_row + self._blocking.rows, done)
            if self._parts is None:
                share = ceil_div(product.width, self._blocking.tiles)
                done = (tile * self._blocking.panels + panel) * product.depth + start
                self._prefetch((done + trip * depth) * share, depth * share, self._blocking.tiles)

        steps = product.run.size // self._stride
        body = step_of_matrices if product.pairs else step
        return unrolled_fold(self._builder, ZERO + steps, sums, body, prefetch, self._unroll)

    def _by_rows(self, sums: list[Value]) -> list[Value]:
        count = 2 * self._vectors
        return [
            _halves(sums[first + at], sums[first + at + 1], half)
            for first in range(0, len(sums), count)
            for half in (0, 1)
            for at in range(0, count, 2)
        ]

    def _prefetch(self, progress: Index, count: int, passes: int = 1) -> None:
        """Weights that are read once are fetched a little ahead, and otherwise a task ahead."""
        product = self._product
        if self._prefetches:
            block = self._blocking.panels * product.depth * product.width
            ahead = minimum(passes - 1, 1) * block + AHEAD * _LINE
            start = product.packed_offset(self._batch, self._first_panel, ZERO)
            prefetch_lines(self._builder, product.packed, start + progress + ahead, count)


def _epilogue_lanes(product: Contraction, lanes: int) -> int:
    """A whole panel at once, if that is contiguous.

    The epilogue can take as long as the tile, and one vector's chain of ops leaves units idle.
    """
    kernel, wide = product.writer.kernel, Lanes(product.width, product.width)
    if not product.writer.machine.is_simd or product.width & product.width - 1:
        return lanes
    column = {product.columns: Axis("panel", product.panels).index * wide.width + wide.axis.index}
    indices = [*(x.index for x in kernel.exprs if x.index), *(x.index for x in kernel.stores)]
    is_plain = all(index.substitute(column).stride(wide.axis) in (0, 1) for index in indices)
    return wide.width if is_plain and all(x.op != "lookup" for x in kernel.exprs) else lanes


def _halves(a: Value, b: Value, half: int) -> Value:
    """The first or the second two lanes of `a`, and then those of `b`."""
    lanes = tuple(2 * half + lane for lane in (0, 1, 4, 5))
    return a.builder.emit(Opcode.SHUFFLE, INT32, 4, a, b, detail=lanes)
