"""Products whose operands go straight from buffers to registers."""

from __future__ import annotations

from dataclasses import dataclass

from staged.ir.index import ZERO, Index, unravel
from staged.ir.sizes import ceil_div, indicator, most, varies
from staged.lower.schedules.contraction import Contraction
from staged.lower.schedules.evaluation import Writer
from staged.lower.schedules.gpu.quads import LANES, Quad, finish_sums, multiplied, quads_in
from staged.lower.schedules.gpu.team import Team, workgroup_for
from staged.lower.values import Value


class _Tiling:
    """Divides a product into tiles of one panel and at most `most_rows` rows."""

    def __init__(self, writer: Writer, most_rows: int) -> None:
        self._writer, self.product = writer, (product := Contraction(writer))
        self._grid = product.batch.size, ceil_div(product.rows.size, most_rows), product.panels
        self._rows = (
            most_rows if varies(self._grid[1]) else most(ceil_div(product.rows.size, self._grid[1]))
        )
        self._vectors = product.width // LANES
        self.count = self._grid[0] * self._grid[1] * self._grid[2]
        self.zeros = [writer.builder.constant(0, product.dtype, LANES)] * self._rows * self._vectors

    def add(self, tile: Index, quad: Quad, sums: list[Value]) -> list[Value]:
        batch, down, panel = unravel(tile, self._grid)
        left = [quad.left(batch, down * self._rows + row) for row in range(self._rows)]
        for lane in range(LANES):
            if (counts := quad.counts(lane).constant) is None or counts:
                right = [quad.right(batch, panel, lane, at) for at in range(self._vectors)]
                sums = multiplied(self.product, [row[lane] for row in left], right, sums)
        return sums

    def finish(self, tile: Index, sums: list[Value]) -> None:
        batch, down, panel = unravel(tile, self._grid)

        def place(at: Index) -> tuple[Index, Index, Index]:
            row, vector = unravel(at, (self._rows, self._vectors))
            return batch, down * self._rows + row, panel * self.product.width + vector * LANES

        finish_sums(self._writer, sums, place)


@dataclass(frozen=True)
class RegisterTile:
    """The schedule in which one invocation computes each tile, of `rows` by one panel."""

    rows: int

    def __call__(self, writer: Writer) -> None:
        builder, tiling = writer.builder, _Tiling(writer, self.rows)
        product, tile = tiling.product, builder.tasks(tiling.count)
        whole, left_over = divmod(product.run.size, LANES)

        def segment(number: Index, sums: list[Value]) -> list[Value]:
            def step(at: Index, sums: list[Value], is_whole: bool = True) -> list[Value]:
                return tiling.add(tile, Quad(product, number, at, is_whole), sums)

            sums = builder.fold(whole, sums, step)
            return builder.fold(
                indicator(left_over), sums, lambda _, s: step(ZERO + whole, s, False)
            )

        tiling.finish(tile, builder.fold(product.segments, tiling.zeros, segment))


@dataclass(frozen=True)
class SplitTile:
    """The schedule in which a team shares each tile's depth, for products with few tiles."""

    rows: int
    team: int
    by_subgroups: bool

    def __call__(self, writer: Writer) -> None:
        tiling = _Tiling(writer, self.rows)
        product, workgroup = tiling.product, workgroup_for(self.team, self.by_subgroups)
        team = Team(writer, tiling.count, self.team, workgroup)
        sums = team.fold(
            quads_in(product),
            tiling.zeros,
            lambda at, sums: tiling.add(team.job, Quad.numbered(product, at), sums),
        )
        sums = team.combined(sums, "add", product.dtype, self.by_subgroups)
        with writer.builder.when(team.leads):
            tiling.finish(team.job, sums)
