"""Products of integers that have a scale for each group along the depth."""

from __future__ import annotations

from dataclasses import dataclass

from staged.ir.index import Index, unravel
from staged.ir.sizes import ceil_div
from staged.lower.builder import Lanes
from staged.lower.numerics.byte_products import parts_of
from staged.lower.schedules.contraction import Contraction
from staged.lower.schedules.evaluation import Writer
from staged.lower.schedules.gpu.quads import LANES, finish_sums, multiplied
from staged.lower.schedules.gpu.team import Team, workgroup_for
from staged.lower.values import Value

_QUAD = Lanes(LANES, LANES)


@dataclass(frozen=True)
class GroupTile:
    """The schedule for tiles of `rows` by one panel. A `team` may share each tile's groups."""

    rows: int
    team: int = 1
    by_subgroups: bool = False

    def __call__(self, writer: Writer) -> None:
        builder, product = writer.builder, Contraction(writer)
        grid = product.batch.size, ceil_div(product.rows.size, self.rows), product.panels
        count, vectors = grid[0] * grid[1] * grid[2], product.width // LANES
        workgroup = workgroup_for(self.team, self.by_subgroups)
        team = Team(writer, count, self.team, workgroup) if self.team > 1 else None
        batch, down, panel = unravel(team.job if team else builder.tasks(count), grid)

        def place(at: Index) -> tuple[Index, Index, Index]:
            row, vector = unravel(at, (self.rows, vectors))
            return batch, down * self.rows + row, panel * product.width + vector * LANES

        def add_group(group: Index, totals: list[Value]) -> list[Value]:
            def step(k: Index, sums: list[Value]) -> list[Value]:
                assert product.codes is not None
                start = product.packed_offset(batch, panel, group * product.run.size + k)
                right = [parts_of(word, product.codes) for word in product.right(start, LANES)]
                rows = [down * self.rows + row for row in range(self.rows)]
                for part, words in enumerate(zip(*right, strict=True)):
                    left = [product.left_words(batch, row, group, k, part) for row in rows]
                    sums = multiplied(product, left, words, sums)
                return sums

            cells = (place(Index() + at) for at in range(len(totals)))
            terms = [
                product.of_group(b, r, c + _QUAD.axis.index, group, _QUAD) for b, r, c in cells
            ]
            starts = [builder.splat(start, LANES) for start, _ in terms]
            sums = builder.fold(product.run.size, starts, step)
            return [
                own.convert(total.dtype).mul_add(scale, total)
                for own, (_, scale), total in zip(sums, terms, totals, strict=True)
            ]

        zeros = [builder.constant(0, product.result_dtype, LANES)] * self.rows * vectors
        totals = (team or builder).fold(product.segments, zeros, add_group)
        if team is None:
            finish_sums(writer, totals, place)
            return
        totals = team.combined(totals, "add", product.result_dtype, self.by_subgroups)
        with builder.when(team.leads):
            finish_sums(writer, totals, place)
