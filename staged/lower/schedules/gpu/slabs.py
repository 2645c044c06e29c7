"""Brings a product's operands into shared memory, a slab of depth at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from staged.ir.dtypes import FLOAT16, UINT32, DType
from staged.ir.index import ZERO, Index, unravel
from staged.ir.sizes import ceil_div
from staged.lower.builder import Builder
from staged.lower.loops import Memory, Opcode
from staged.lower.schedules.contraction import Contraction
from staged.lower.schedules.gpu.quads import LANES, Quad, quads_in
from staged.lower.values import Value


def _pitch(columns: int, dtype: DType) -> int:
    """16 spare bytes put rows in different banks, still aligned."""
    return columns + max(16 // dtype.itemsize, LANES)


def slab_bytes(rows: int, columns: int, dtype: DType) -> int:
    return rows * _pitch(columns, dtype) * dtype.itemsize


class Slab(NamedTuple):
    """A row-major matrix in shared memory, where float16 lies two to a word."""

    memory: Memory
    dtype: DType
    pitch: int
    start: Index = ZERO

    @staticmethod
    def new(builder: Builder, rows: int, columns: int, dtype: DType) -> Slab:
        word = UINT32 if dtype == FLOAT16 else dtype
        size = slab_bytes(rows, columns, dtype) // word.itemsize
        return Slab(builder.scratch(word, size, is_shared=True), dtype, _pitch(columns, dtype))

    def at(self, row: Index | int, column: Index | int) -> Index:
        index = self.start + row * self.pitch + column
        return index // 2 if self.dtype == FLOAT16 else index

    def keep(self, builder: Builder, row: Index, column: Index, elements: list[Value]) -> None:
        if self.dtype == FLOAT16:
            pairs = (builder.vector(elements[at : at + 2], 2) for at in (0, 2))
            elements = [builder.emit(Opcode.PACK_HALVES, UINT32, 1, pair) for pair in pairs]
        builder.store(self.memory, self.at(row, column), builder.vector(elements, len(elements)))


@dataclass(frozen=True)
class SlabShape:
    """The left slab is `height` by `depth`, and the right is `depth` by `width`."""

    height: int
    width: int
    depth: int
    dtype: DType

    @property
    def nbytes(self) -> int:
        left = slab_bytes(self.height, self.depth, self.dtype)
        return left + slab_bytes(self.depth, self.width, self.dtype)


#: Four elements, and the slab, row and column that they are for.
Fetched = tuple[Slab, Index, Index, list[Value]]
Step = Callable[[Index, list[Value]], list[Value]]


class Slabs:
    """A workgroup's two slabs, which all its invocations fill together."""

    def __init__(self, builder: Builder, shape: SlabShape) -> None:
        self._builder, self.shape = builder, shape
        self.left = Slab.new(builder, shape.height, shape.depth, shape.dtype)
        self.right = Slab.new(builder, shape.depth, shape.width, shape.dtype)

    def _share(self, *sizes: int) -> Iterator[tuple[Index, ...]]:
        """This invocation's points of a grid. One with too few repeats the last."""
        builder, count = self._builder, sizes[0] * sizes[1] * sizes[2]
        for first in range(0, count, builder.workgroup):
            yield unravel((builder.member + first).clamp(0, count - 1), sizes)

    def fetch_right(
        self, product: Contraction, first: Index, read: Callable[[Index, Index, Index], Value]
    ) -> Iterator[Fetched]:
        """`read` takes a panel, a row of the slab and a vector. `first` is the slab's column."""
        width = product.width  # Neighbours read in the order of the packed buffer.
        order = self.shape.width // width, self.shape.depth, width // LANES
        for panel, row, vector in self._share(*order):
            value = read(first // width + panel, row, vector)
            yield self.right, row, panel * width + vector * LANES, [*map(value.lane, range(LANES))]

    def fold(
        self, count: int, fetch: Callable[[Index], Iterator[Fetched]], sums: list[Value], step: Step
    ) -> list[Value]:
        """Takes a `step` on each of `count` fillings, while the next one's loads are under way."""
        builder = self._builder

        def keep(fetched: list[Fetched]) -> None:
            for slab, row, column, elements in fetched:
                slab.keep(builder, row, column, elements)
            builder.barrier()

        def turn(number: Index, sums: list[Value]) -> list[Value]:
            with builder.only_loading() as resume:
                fetched = list(fetch(number + 1)) if count != 1 else []
            sums = step(number, sums)
            builder.barrier()
            resume()
            if fetched:
                keep(fetched)
            return sums

        keep(list(fetch(ZERO)))
        return builder.fold(count, sums, turn)

    def fold_product(
        self,
        product: Contraction,
        corner: tuple[Index, Index, Index],
        sums: list[Value],
        step: Step,
    ) -> list[Value]:
        """Along the whole depth, for the tile that starts at this batch, row and column."""
        (batch, top, first), quads = corner, self.shape.depth // LANES

        def fetch(number: Index) -> Iterator[Fetched]:
            def quad(at: Index) -> Quad:
                return Quad.numbered(product, number * quads + at)

            def read(panel: Index, row: Index, vector: Index) -> Value:
                return quad(row // LANES).right(batch, panel, row % LANES, vector)

            for _, row, at in self._share(1, self.shape.height, quads):
                yield self.left, row, at * LANES, quad(at).left(batch, top + row)
            yield from self.fetch_right(product, first, read)

        return self.fold(ceil_div(quads_in(product), quads), fetch, sums, step)
