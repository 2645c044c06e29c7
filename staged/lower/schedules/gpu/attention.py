"""Attention at any length: a workgroup takes a block of rows, and goes through the keys in tiles.

One pass finds each row's maximum and sum, and a second computes the scores again to weigh the
values. A single pass would have to round the weights before they are normalised, unlike the graph.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from staged.ir.dtypes import FLOAT16, FLOAT32
from staged.ir.index import ZERO, Index, unravel
from staged.ir.scalar import Expr
from staged.ir.sizes import ceil_div, maximum, most
from staged.lower.kernel import Blocked
from staged.lower.numerics import operations
from staged.lower.schedules.contraction import Contraction
from staged.lower.schedules.evaluation import Point, Writer
from staged.lower.schedules.gpu.attention_form import is_softmax, weights_of
from staged.lower.schedules.gpu.quads import LANES
from staged.lower.schedules.gpu.shared_tile import WorkgroupTile
from staged.lower.schedules.gpu.slabs import Fetched, Slab, Slabs, slab_bytes
from staged.lower.values import Value

#: The rows of a block, and the keys of a tile.
ROWS, KEYS = 32, 64


def shared_bytes(tile: WorkgroupTile) -> int:
    shape = tile.shape(FLOAT32)
    narrowed = slab_bytes(ROWS, KEYS, FLOAT16) * (shape.dtype == FLOAT16)
    return shape.nbytes + slab_bytes(ROWS, KEYS, FLOAT32) + narrowed


class _Quad(NamedTuple):
    """Four neighbouring keys of a tile: the point of each, and whether it exists."""

    column: Index
    points: list[tuple[Point, Value]]

    def values(self, expr: Expr, padding: Value) -> list[Value]:
        return [exists.select(point.value(expr), padding) for point, exists in self.points]


class Attention:
    """Writes one block, with a `tile` of `ROWS` by `KEYS`. `writer` is for the first stage.

    Between the two products each invocation has one row, and a share of that row's keys.
    """

    def __init__(self, writer: Writer, blocked: Blocked, tile: WorkgroupTile) -> None:
        form = weights_of(blocked)
        assert form is not None
        self._writer, self._tile, self._form, self._keys = writer, tile, form, form.key.size
        self._builder = builder = writer.builder
        self._first = Contraction(writer)
        self._last = Contraction(replace(writer, kernel=blocked.stages[-1]))
        self._slabs = Slabs(builder, shape := tile.shape(FLOAT32))
        self._weights = self._scores = Slab.new(builder, ROWS, KEYS, FLOAT32)
        if shape.dtype == FLOAT16:
            self._weights = Slab.new(builder, ROWS, KEYS, FLOAT16)
        self._team = tile.workgroup // ROWS
        self._row, self._rank = unravel(builder.member, (ROWS, self._team))
        self._point = writer.at({form.row: self._row.clamp(0, form.row.size - 1)})

    def write(self) -> None:
        waiting = self._form.reductions
        while waiting:
            if waiting[1:] and is_softmax(*waiting[:2]):
                self._normalise(waiting.pop(0), waiting.pop(0))
            else:
                self._reduce(waiting.pop(0))
        firsts = range(0, most(self._last.columns.size), KEYS)
        zeros = self._tile.zeros(self._builder, FLOAT32)

        def parts(sums: list[Value]) -> Iterator[tuple[int, list[Value]]]:
            return ((x, sums[n * len(zeros) :][: len(zeros)]) for n, x in enumerate(firsts))

        def weigh(start: Index, sums: list[Value]) -> list[Value]:
            self._over_own_keys(start, [], self._keep_weights)
            return [x for first, its in parts(sums) for x in self._add_values(start, first, its)]

        for first, sums in parts(self._over_tiles(zeros * len(firsts), weigh)):
            corner = ZERO, ZERO, ZERO + first
            self._tile.finish_through(self._last.writer, corner, sums, self._scores)
            self._builder.barrier()

    def _over_tiles(
        self, initial: list[Value], step: Callable[[Index, list[Value]], list[Value]]
    ) -> list[Value]:
        """Takes a `step` from the first key of each tile, with its scores in shared memory."""

        def tile(number: Index, values: list[Value]) -> list[Value]:
            sums = self._tile.sums(self._first, self._slabs, (ZERO, ZERO, number * KEYS))
            self._tile.spill(self._builder, sums, self._scores)
            self._builder.barrier()
            return step(number * KEYS, values)

        return self._builder.fold(ceil_div(self._keys, KEYS), initial, tile)

    def _over_own_keys(
        self, start: Index, initial: list[Value], step: Callable[[_Quad, list[Value]], list[Value]]
    ) -> list[Value]:
        builder, form = self._builder, self._form

        def quad(turn: Index, values: list[Value]) -> list[Value]:
            column, points = (turn * self._team + self._rank) * LANES, []
            scores = builder.load(self._scores.memory, self._scores.at(self._row, column), LANES)
            for lane in range(LANES):
                key = start + column + lane
                point = self._point.moved({form.key: key.clamp(0, maximum(self._keys - 1, 0))})
                point.provide(form.exists, exists := builder.within(key, self._keys))
                point.provide(form.score, scores.lane(lane))
                points.append((point, exists))
            return step(_Quad(column, points), values)

        return builder.fold(KEYS // LANES // self._team, initial, quad)

    def _over_row(
        self, initial: list[Value], step: Callable[[_Quad, list[Value]], list[Value]]
    ) -> list[Value]:
        return self._over_tiles(initial, lambda at, values: self._over_own_keys(at, values, step))

    def _provide(self, reduction: Expr, own: Value) -> Value:
        """Combines what the invocations of a row have found."""
        builder, scores, (_, combine) = self._builder, self._scores, self._writer.reducer(reduction)
        scores.keep(builder, self._row, self._rank * LANES, [own] * LANES)
        builder.barrier()
        places = (scores.at(self._row, rank * LANES) for rank in range(self._team))
        found = [builder.load(scores.memory, place, LANES).lane(0) for place in places]
        builder.barrier()
        self._point.provide(reduction, total := functools.reduce(combine, found))
        return total

    def _reduce(self, reduction: Expr) -> None:
        neutral, combine = self._writer.reducer(reduction)

        def step(quad: _Quad, own: list[Value]) -> list[Value]:
            return [functools.reduce(combine, quad.values(reduction.args[0], neutral), own[0])]

        self._provide(reduction, *self._over_row([neutral], step))

    def _normalise(self, peak: Expr, total: Expr) -> None:
        """A softmax's two reductions in one pass: the sum is scaled whenever the peak rises."""
        lowest, larger = self._writer.reducer(peak)

        def exp(x: Value) -> Value:
            return operations.apply("exp", (x,), FLOAT32, self._writer.machine.half)

        def step(quad: _Quad, own: list[Value]) -> list[Value]:
            terms = quad.values(peak.args[0], lowest)
            highest = functools.reduce(larger, terms, own[0])
            base = highest.eq(-math.inf).select(0, highest)
            return [highest, sum((exp(x - base) for x in terms), own[1] * exp(own[0] - base))]

        highest, own = self._over_row([lowest, lowest.like(0)], step)
        self._provide(total, own * exp(highest - self._provide(peak, highest)))

    def _keep_weights(self, quad: _Quad, nothing: list[Value]) -> list[Value]:
        weights = quad.values(self._form.value, self._builder.constant(0, FLOAT32))
        self._weights.keep(self._builder, self._row, quad.column, weights)
        return nothing

    def _add_values(self, start: Index, first: int, sums: list[Value]) -> list[Value]:
        """Adds a tile of weights times the values' columns from `first`."""
        product, slabs, depth = self._last, self._slabs, self._slabs.shape.depth

        def fetch(number: Index) -> Iterator[Fetched]:
            def read(panel: Index, row: Index, vector: Index) -> Value:
                key = start + number * depth + row
                place = panel.clamp(0, product.panels - 1), key.clamp(0, maximum(self._keys - 1, 0))
                offset = product.packed_offset(ZERO, *place) + vector * LANES
                exists = self._builder.within(key, self._keys)
                return exists.select(product.right_vector(offset, LANES), 0)

            return slabs.fetch_right(product, ZERO + first, read)

        def step(number: Index, sums: list[Value]) -> list[Value]:
            weights = self._weights._replace(start=number * depth)
            return self._tile.add(product, weights, slabs.right, sums)

        return slabs.fold(KEYS // depth, fetch, sums, step)
