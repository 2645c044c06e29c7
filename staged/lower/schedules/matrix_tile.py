"""Products of bfloat16 on a processor with matrix registers.

The blocks, the tasks and the epilogue are `simd_tile`'s. The register tile is up to 2 x 2 matrices.
"""

from __future__ import annotations

from staged.ir.dtypes import FLOAT32, UINT32
from staged.ir.index import ZERO, Index
from staged.lower import loops
from staged.lower.loops import Matrix, Memory
from staged.lower.schedules.blocking import MATRIX, MATRIX_DEPTH
from staged.lower.schedules.evaluation import Writer
from staged.lower.schedules.simd_tile import DepthBlock, Task, Weights, register_tile
from staged.lower.values import Value
from staged.targets.target import SimdTarget

_VECTOR_ROWS = 8


def matrix_contraction(writer: Writer, target: SimdTarget) -> None:
    _MatrixTask(writer, target).write()


class _MatrixTask(Task):
    """Its rows are always gathered, so that a matrix never reaches past its operand's end."""

    def _multiply(
        self, block: DepthBlock, tile: Index, panel: Index, height: int, right: Weights
    ) -> None:
        builder, product, rows = self._builder, self._product, self._rows
        assert rows is not None
        tops, firsts = range(0, height, MATRIX), range(0, product.width, MATRIX)
        start = self._sums_of(tile) + panel * product.width
        corners = [start + top * self._sums_pitch + first for top in tops for first in firsts]

        def load(use: str, memory: Memory, at: Index, pitch: int) -> Value:
            dtype, matrix = FLOAT32 if use == "total" else UINT32, Matrix(use, MATRIX, MATRIX)
            return builder.load_here(builder.matrix_at(memory, at, pitch), dtype, 1, matrix)

        def earlier(*_: object) -> list[Value]:
            return [load("total", self._sums, corner, self._sums_pitch) for corner in corners]

        def step(trip: Index, sums: list[Value]) -> list[Value]:
            self._prefetch(block, tile, panel, trip)
            k, pitch = trip * MATRIX_DEPTH, self._rows_pitch
            at = product.packed_offset(self._batch, self._first_panel + panel, block.start + k)
            lefts = [load("left", rows, k + top * pitch, pitch) for top in tops]
            rights = [load("right", product.packed, at + 2 * n, 2 * product.width) for n in firsts]
            return builder.multiply_matrices(lefts, rights, sums)

        sums = [builder.zero_matrix(MATRIX, MATRIX) for _ in corners]
        sums = builder.fold(block.number.clamp(0, 1), sums, earlier)
        sums = builder.fold(block.length // MATRIX_DEPTH, sums, step)
        for corner, total in zip(corners, sums, strict=True):
            builder.add(loops.Store(builder.matrix_at(self._sums, corner, self._sums_pitch), total))
        if self._blocking.run % MATRIX_DEPTH or product.run.size % MATRIX_DEPTH:
            with builder.when(~builder.within(block.length % MATRIX_DEPTH, 1)):
                builder.loop(
                    height // _VECTOR_ROWS,
                    lambda n: self._rest_of_depth(block, panel, start, n * _VECTOR_ROWS),
                )

    def _prefetch(self, block: DepthBlock, tile: Index, panel: Index, trip: Index) -> None:
        """Only the weights. The processor itself foresees the gathering and the epilogue."""
        if self._builder.is_parallel and self._is_uncached(self._product.packed):
            self._prefetch_weights(block, tile, panel, trip)

    def _rest_of_depth(self, block: DepthBlock, panel: Index, start: Index, top: Index) -> None:
        """Adds, in vectors, the steps that are too few for a matrix."""
        builder, rows, done = self._builder, self._rows, block.length // MATRIX_DEPTH * MATRIX_DEPTH
        assert rows is not None
        places = [
            start + (top + row) * self._sums_pitch + first
            for row in range(_VECTOR_ROWS)
            for first in range(0, self._product.width, self._lanes)
        ]
        sums = register_tile(
            builder,
            [builder.load(self._sums, place, self._lanes) for place in places],
            ZERO + block.length % MATRIX_DEPTH // 2,
            lambda row, k: builder.load_pairs(rows, (top + row) * self._rows_pitch + done + k * 2),
            lambda k: self._packed_weights(block, panel, done + k * 2),
            lambda trip: None,
            is_even=True,
            unroll=1,
            dot=self._product.panel.dot,
        )
        for place, total in zip(places, sums, strict=True):
            builder.store(self._sums, place, total)
