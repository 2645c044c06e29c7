"""Products whose operands pass through shared memory, a slab of depth at a time."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from staged.ir.dtypes import FLOAT16, FLOAT32, INT32, UINT32, DType
from staged.ir.index import ZERO, Index, unravel
from staged.ir.sizes import ceil_div
from staged.lower import loops
from staged.lower.loops import Matrix, Memory, Opcode
from staged.lower.schedules.contraction import Contraction
from staged.lower.schedules.evaluation import Writer
from staged.lower.schedules.gpu.quads import (
    LANES,
    Quad,
    finish_sums,
    finish_vector,
    multiplied,
    quads_in,
)
from staged.lower.schedules.gpu.team import Team
from staged.lower.values import Value


@dataclass(frozen=True)
class _Slabs:
    """The row-major parts of the two operands that a workgroup keeps in shared memory at once.

    The left is `height` by `depth`, and the right is `depth` by `width`.
    """

    height: int
    width: int
    depth: int
    #: The elements' dtype in shared memory, where float16 lies two to a word.
    dtype: DType

    @property
    def pitches(self) -> tuple[int, int]:
        """Each slab's row length. 16 spare bytes put rows in different banks, still aligned."""
        spare = max(16 // self.dtype.itemsize, LANES)
        return self.depth + spare, self.width + spare

    @property
    def sizes(self) -> tuple[int, int]:
        return self.height * self.pitches[0], self.depth * self.pitches[1]

    @property
    def nbytes(self) -> int:
        return sum(self.sizes) * self.dtype.itemsize


class _Workgroup:
    """One workgroup's tile of a product, and the shared memory that its operands pass through."""

    def __init__(self, writer: Writer, slabs: _Slabs, size: int) -> None:
        self._builder, self._slabs, self._product = writer.builder, slabs, Contraction(writer)
        batches, rows, columns = (axis.size for axis in writer.kernel.axes)
        grid = batches, ceil_div(rows, slabs.height), ceil_div(columns, slabs.width)
        self.team = Team(writer, grid[0] * grid[1] * grid[2], size, size)
        self.batch, down, across = unravel(self.team.job, grid)
        self.top, self.first_column = down * slabs.height, across * slabs.width
        dtype, per_element = (UINT32, 2) if slabs.dtype == FLOAT16 else (slabs.dtype, 1)
        self.left, self.right = (
            writer.builder.scratch(dtype, size // per_element, True) for size in slabs.sizes
        )

    def fold(
        self, sums: list[Value], steps: int, step: Callable[[Index, list[Value]], list[Value]]
    ) -> list[Value]:
        """Fills the slabs with each part of the depth in turn, and takes `steps` through each."""
        builder, quads = self._builder, self._slabs.depth // LANES

        def slab(number: Index, sums: list[Value]) -> list[Value]:
            self._fill(number * quads, quads)
            builder.barrier()
            sums = builder.fold(steps, sums, step)
            builder.barrier()
            return sums

        return builder.fold(ceil_div(quads_in(self._product), quads), sums, slab)

    def _fill(self, first: Index, quads: int) -> None:
        product, slabs, pitches = self._product, self._slabs, self._slabs.pitches

        def fill_left(item: Index) -> None:
            row, at = unravel(item, (slabs.height, quads))
            elements = Quad.numbered(product, first + at).left(self.batch, self.top + row)
            self._keep(self.left, row * pitches[0] + at * LANES, elements)

        def fill_right(item: Index) -> None:
            order = slabs.width // product.width, quads, LANES, product.width // LANES
            panel, at, lane, vector = unravel(item, order)  # As they lie in the buffer.
            column = panel * product.width + vector * LANES
            panel += self.first_column // product.width
            value = Quad.numbered(product, first + at).right(self.batch, panel, lane, vector)
            elements = [value.lane(its) for its in range(LANES)]
            self._keep(self.right, (at * LANES + lane) * pitches[1] + column, elements)

        self.team.each(slabs.height * quads, fill_left)
        self.team.each(slabs.width * quads, fill_right)

    def _keep(self, memory: Memory, index: Index, elements: list[Value]) -> None:
        builder = self._builder
        if self._slabs.dtype == FLOAT16:
            pairs = (builder.vector(elements[at : at + 2], 2) for at in (0, 2))
            elements = [builder.emit(Opcode.PACK_HALVES, UINT32, 1, pair) for pair in pairs]
            index //= 2
        builder.store(memory, index, builder.vector(elements, len(elements)))


@dataclass(frozen=True)
class SharedTile:
    """The schedule of `down` by `across` invocations, each with `rows` by `vectors` of sums."""

    down: int
    across: int
    rows: int
    vectors: int

    @property
    def workgroup(self) -> int:
        return self.down * self.across

    def _slabs(self, dtype: DType) -> _Slabs:
        return _Slabs(self.down * self.rows, self.across * self.vectors * LANES, 4 * LANES, dtype)

    def shared_bytes(self, dtype: DType) -> int:
        return self._slabs(dtype).nbytes

    def __call__(self, writer: Writer) -> None:
        builder, product = writer.builder, Contraction(writer)
        slabs = self._slabs(product.dtype)
        group, pitches = _Workgroup(writer, slabs, self.workgroup), slabs.pitches
        y, x = unravel(group.team.rank, (self.down, self.across))

        # An invocation's rows and columns are spread out, so that neighbours read neighbours.
        def row(at: Index | int) -> Index:
            return y + at * self.down

        def column(at: Index | int) -> Index:
            return (x + at * self.across) * LANES

        def step(quad: Index, sums: list[Value]) -> list[Value]:
            starts = (row(at) * pitches[0] + quad * LANES for at in range(self.rows))
            left = [builder.load(group.left, start, LANES) for start in starts]
            for lane in range(LANES):
                line = (quad * LANES + lane) * pitches[1]
                starts = (line + column(at) for at in range(self.vectors))
                right = [builder.load(group.right, start, LANES) for start in starts]
                sums = multiplied(product, [vector.lane(lane) for vector in left], right, sums)
            return sums

        def place(at: Index) -> tuple[Index, Index, Index]:
            down, across = unravel(at, (self.rows, self.vectors))
            return group.batch, group.top + row(down), group.first_column + column(across)

        zeros = [builder.constant(0, slabs.dtype, LANES)] * (self.rows * self.vectors)
        finish_sums(writer, group.fold(zeros, slabs.depth // LANES, step), place)


@dataclass(frozen=True)
class CooperativeTile:
    """The schedule of 2 x 2 subgroups, each with `repeats` by `repeats` cooperative matrices.

    It is for float16 operands. The sums are float32, as everywhere.
    """

    shape: tuple[int, int, int]
    subgroup_size: int
    repeats: int

    @property
    def workgroup(self) -> int:
        return 4 * self.subgroup_size

    @property
    def _slabs(self) -> _Slabs:
        rows, columns, _ = self.shape
        return _Slabs(2 * self.repeats * rows, 2 * self.repeats * columns, 8 * LANES, FLOAT16)

    def shared_bytes(self, dtype: DType) -> int:
        return self._slabs.nbytes + self._slabs.height * self._slabs.width * dtype.itemsize

    def __call__(self, writer: Writer) -> None:
        builder, slabs, (rows, columns, depth) = writer.builder, self._slabs, self.shape
        group, pitches = _Workgroup(writer, slabs, self.workgroup), slabs.pitches
        y, x = unravel(builder.as_index(builder.emit(Opcode.SUBGROUP, INT32, 1), 4), (2, 2))
        tops = [(y * self.repeats + at) * rows for at in range(self.repeats)]
        firsts = [(x * self.repeats + at) * columns for at in range(self.repeats)]

        def load(memory: Memory, row: Index, column: Index, pitch: int, matrix: Matrix) -> Value:
            address = builder.matrix_at(memory, (row * pitch + column) // 2, pitch // 2)
            return builder.load_here(address, FLOAT16, 1, matrix)

        def step(at: Index, sums: list[Value]) -> list[Value]:
            a, b = Matrix("left", rows, depth), Matrix("right", depth, columns)
            left = [load(group.left, top, at * depth, pitches[0], a) for top in tops]
            right = [load(group.right, at * depth, first, pitches[1], b) for first in firsts]
            return builder.multiply_matrices(left, right, sums)

        zero = builder.zero_matrix(rows, columns)
        sums = group.fold([zero] * self.repeats**2, slabs.depth // depth, step)
        # The driver hides which invocation holds which sum, so they go through shared memory.
        finished = builder.scratch(FLOAT32, slabs.height * slabs.width, True)
        corners = (ZERO + top * slabs.width + first for top in tops for first in firsts)
        for corner, total in zip(corners, sums, strict=True):
            builder.add(loops.Store(builder.matrix_at(finished, corner, slabs.width), total))
        builder.barrier()

        def finish(item: Index) -> None:
            row, vector = unravel(item, (slabs.height, slabs.width // LANES))
            place = group.batch, group.top + row, group.first_column + vector * LANES
            finish_vector(writer, place, finished, item * LANES)

        group.team.each(slabs.height * slabs.width // LANES, finish)
