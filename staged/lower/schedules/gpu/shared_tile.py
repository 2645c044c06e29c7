"""Products of a workgroup's slabs: by multiply-adds, or by cooperative matrices."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from dataclasses import dataclass

from staged.ir.dtypes import FLOAT16, FLOAT32, INT32, DType
from staged.ir.index import ZERO, Index, unravel
from staged.ir.sizes import ceil_div
from staged.lower import loops
from staged.lower.builder import Builder
from staged.lower.loops import Address, Matrix, Opcode
from staged.lower.schedules.contraction import Contraction
from staged.lower.schedules.evaluation import Writer
from staged.lower.schedules.gpu.quads import LANES, finish_sums, finish_vector, multiplied
from staged.lower.schedules.gpu.slabs import Slab, Slabs, SlabShape, slab_bytes
from staged.lower.values import Value

#: A tile's batch, first row and first column.
Corner = tuple[Index, Index, Index]


class WorkgroupTile(ABC):
    """The schedule in which a workgroup computes each tile, from operands in shared memory."""

    @property
    @abstractmethod
    def workgroup(self) -> int: ...

    @abstractmethod
    def shape(self, dtype: DType) -> SlabShape:
        """Of its slabs, for sums of this dtype."""

    @abstractmethod
    def zeros(self, builder: Builder, dtype: DType) -> list[Value]: ...

    @abstractmethod
    def add(self, product: Contraction, left: Slab, right: Slab, sums: list[Value]) -> list[Value]:
        """`sums` plus the product of one pair of slabs."""

    @abstractmethod
    def spill(self, builder: Builder, sums: list[Value], tile: Slab) -> None:
        """Writes the sums to shared memory."""

    @abstractmethod
    def _finish(self, writer: Writer, corner: Corner, sums: list[Value]) -> None: ...

    def shared_bytes(self, dtype: DType) -> int:
        return self.shape(dtype).nbytes

    def sums(self, product: Contraction, slabs: Slabs, corner: Corner) -> list[Value]:
        zeros = self.zeros(product.builder, product.dtype)
        return slabs.fold_product(
            product, corner, zeros, lambda _, sums: self.add(product, slabs.left, slabs.right, sums)
        )

    def finish_through(self, writer: Writer, corner: Corner, sums: list[Value], tile: Slab) -> None:
        """Runs the epilogue on sums that pass through `tile`."""
        builder, shape, (batch, top, first) = writer.builder, self.shape(tile.dtype), corner
        self.spill(builder, sums, tile)
        builder.barrier()

        def finish(turn: Index) -> None:
            item = turn * self.workgroup + builder.member
            row, vector = unravel(item, (shape.height, shape.width // LANES))
            place = batch, top + row, first + vector * LANES
            finish_vector(writer, place, tile.memory, tile.at(row, vector * LANES))

        items = shape.height * shape.width // LANES
        builder.loop((items + self.workgroup - 1 - builder.member) // self.workgroup, finish)

    def __call__(self, writer: Writer) -> None:
        builder, product = writer.builder, Contraction(writer)
        shape, (batches, rows, columns) = self.shape(product.dtype), writer.kernel.axes
        grid = batches.size, ceil_div(rows.size, shape.height), ceil_div(columns.size, shape.width)
        task = builder.workgroups(grid[0] * grid[1] * grid[2], self.workgroup)
        batch, down, across = unravel(task, grid)
        corner = batch, down * shape.height, across * shape.width
        self._finish(writer, corner, self.sums(product, Slabs(builder, shape), corner))


@dataclass(frozen=True)
class SharedTile(WorkgroupTile):
    """`down` by `across` invocations, each with `rows` by `vectors` of sums."""

    down: int
    across: int
    rows: int
    vectors: int

    @property
    def workgroup(self) -> int:
        return self.down * self.across

    def shape(self, dtype: DType) -> SlabShape:
        width = self.across * self.vectors * LANES
        return SlabShape(self.down * self.rows, width, 4 * LANES, dtype)

    def zeros(self, builder: Builder, dtype: DType) -> list[Value]:
        return [builder.constant(0, dtype, LANES)] * (self.rows * self.vectors)

    def _place(self, builder: Builder, at: Index | int) -> tuple[Index, Index]:
        """An invocation's rows and columns are spread out, so that neighbours read neighbours."""
        y, x = unravel(builder.member, (self.down, self.across))
        row, vector = unravel(ZERO + at, (self.rows, self.vectors))
        return y + row * self.down, (x + vector * self.across) * LANES

    def add(self, product: Contraction, left: Slab, right: Slab, sums: list[Value]) -> list[Value]:
        builder = product.builder
        rows = [self._place(builder, at * self.vectors)[0] for at in range(self.rows)]
        columns = [self._place(builder, at)[1] for at in range(self.vectors)]
        # Written out, as Mesa would move the next slab's loads to after a loop.
        for first in range(0, self.shape(left.dtype).depth, LANES):
            quads = [builder.load(left.memory, left.at(row, first), LANES) for row in rows]
            for lane in range(LANES):
                line = [
                    builder.load(right.memory, right.at(first + lane, x), LANES) for x in columns
                ]
                sums = multiplied(product, [quad.lane(lane) for quad in quads], line, sums)
        return sums

    def spill(self, builder: Builder, sums: list[Value], tile: Slab) -> None:
        for at, total in enumerate(sums):
            builder.store(tile.memory, tile.at(*self._place(builder, at)), total)

    def _finish(self, writer: Writer, corner: Corner, sums: list[Value]) -> None:
        def place(at: Index) -> Corner:
            row, column = self._place(writer.builder, at)
            return corner[0], corner[1] + row, corner[2] + column

        finish_sums(writer, sums, place)


@dataclass(frozen=True)
class CooperativeTile(WorkgroupTile):
    """A grid of `subgroups`, each with a grid of `repeats` cooperative matrices.

    It is for float16 operands. The sums are float32, as everywhere.
    """

    matrix: tuple[int, int, int]
    subgroup_size: int
    subgroups: tuple[int, int]
    repeats: tuple[int, int]

    @property
    def workgroup(self) -> int:
        return self.subgroups[0] * self.subgroups[1] * self.subgroup_size

    def shape(self, dtype: DType) -> SlabShape:
        height, width = (self.subgroups[n] * self.repeats[n] * self.matrix[n] for n in (0, 1))
        return SlabShape(height, width, 8 * LANES, FLOAT16)

    def shared_bytes(self, dtype: DType) -> int:
        shape = self.shape(dtype)
        return shape.nbytes + slab_bytes(shape.height, shape.width, dtype)

    def zeros(self, builder: Builder, dtype: DType) -> list[Value]:
        return [builder.zero_matrix(*self.matrix[:2])] * (self.repeats[0] * self.repeats[1])

    def _starts(self, builder: Builder) -> list[list[Index]]:
        """The first row of each of this subgroup's matrices, and the first column."""
        number = builder.emit(Opcode.SUBGROUP, INT32, 1)
        own = builder.as_index(number, self.workgroup // self.subgroup_size)
        return [
            [(place * count + at) * size for at in range(count)]
            for place, count, size in zip(
                unravel(own, self.subgroups), self.repeats, self.matrix, strict=False
            )
        ]

    def add(self, product: Contraction, left: Slab, right: Slab, sums: list[Value]) -> list[Value]:
        builder, (rows, columns, depth) = product.builder, self.matrix
        tops, firsts = self._starts(builder)

        def load(slab: Slab, row: Index | int, column: Index | int, matrix: Matrix) -> Value:
            return builder.load_here(_address(builder, slab, row, column), FLOAT16, 1, matrix)

        for at in range(0, self.shape(FLOAT32).depth, depth):
            lefts = [load(left, top, at, Matrix("left", rows, depth)) for top in tops]
            rights = [load(right, at, first, Matrix("right", depth, columns)) for first in firsts]
            sums = builder.multiply_matrices(lefts, rights, sums)
        return sums

    def spill(self, builder: Builder, sums: list[Value], tile: Slab) -> None:
        for (top, first), total in zip(
            itertools.product(*self._starts(builder)), sums, strict=True
        ):
            builder.add(loops.Store(_address(builder, tile, top, first), total))

    def _finish(self, writer: Writer, corner: Corner, sums: list[Value]) -> None:
        """The driver hides which invocation holds which sum, so they go through shared memory."""
        shape = self.shape(FLOAT32)
        tile = Slab.new(writer.builder, shape.height, shape.width, FLOAT32)
        self.finish_through(writer, corner, sums, tile)


def _address(builder: Builder, slab: Slab, row: Index | int, column: Index | int) -> Address:
    pitch = slab.pitch * slab.dtype.itemsize // slab.memory.dtype.itemsize
    return builder.matrix_at(slab.memory, slab.at(row, column), pitch)
