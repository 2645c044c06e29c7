"""Reductions that a team shares, so that neighbouring invocations read neighbouring words."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from staged.ir.index import Axis, Index, unravel, volume
from staged.ir.scalar import Expr
from staged.ir.sizes import ceil_div, most
from staged.lower.builder import Lanes, carrying_nothing
from staged.lower.kernel import positions_of
from staged.lower.schedules.evaluation import Point, Writer
from staged.lower.schedules.gpu.team import WORKGROUP, Team
from staged.lower.values import Value


def _along(
    row: Point,
    team: Team,
    axes: Sequence[Axis],
    initial: list[Value],
    step: Callable[[Point, list[Value]], list[Value]],
) -> list[Value]:
    """Deals out the vectors along `axes`: the whole ones, and then each line's last part."""
    *outer, last = axes
    width = row.writer.machine.lanes_for(last.size)
    whole, left_over = divmod(last.size, width)

    def deal(first: int, count: int, lanes: Lanes, values: list[Value]) -> list[Value]:
        def visit(item: Index, values: list[Value]) -> list[Value]:
            line, vector = unravel(item, (volume(outer), count))
            place = (vector + first) * width + lanes.axis.index
            return step(row.moved({**positions_of(outer, line), last: place}, lanes), values)

        return team.fold(volume(outer) * count, values, visit)

    values = deal(0, whole, Lanes(width, width), initial)
    return deal(whole, 1, Lanes(width, left_over), values) if left_over else values


def team_rows(writer: Writer, size: int, by_subgroups: bool) -> None:
    """A team for each row, with vectors along it."""
    kernel, builder = writer.kernel, writer.builder
    team = Team(writer, volume(kernel.axes), size, max(size, WORKGROUP))
    row = writer.at(positions_of(kernel.axes, team.job))

    def reduced(expr: Expr) -> Value:
        neutral, combine = writer.reducer(expr)

        def add_term(point: Point, sums: list[Value]) -> list[Value]:
            return [combine(sums[0], point.lanes.where_active(point.value(expr.args[0]), neutral))]

        start = builder.splat(neutral, writer.machine.lanes_for(expr.bound[-1].size))
        (own,) = _along(row, team, expr.bound, [start], add_term)
        own = builder.across_lanes(own, combine)
        return team.combined([own], expr.detail, expr.dtype, by_subgroups)[0]

    for expr in kernel.reductions:
        row.provide(expr, reduced(expr))
    with builder.when(team.has_job if kernel.inner else team.leads):
        if kernel.inner:
            _along(row, team, kernel.inner, [], carrying_nothing(Point.store_results))
        else:
            row.store_results()


def team_columns(writer: Writer, size: int, by_subgroups: bool) -> None:
    """A team for each vector of results. A last, partial vector moves back to be whole."""
    kernel, builder = writer.kernel, writer.builder
    *outer, last = kernel.axes
    width = writer.machine.lanes_for(last.size)
    lanes = Lanes(width, min(width, most(last.size)))
    grid = volume(outer), ceil_div(last.size, width)
    team = Team(writer, grid[0] * grid[1], size, WORKGROUP, interleaved=True)
    line, vector = unravel(team.job, grid)
    first = (vector * width).clamp(0, last.size - lanes.active)
    positions = positions_of(outer, line)
    point = writer.at({**positions, last: first + lanes.axis.index}, lanes)

    def reduced(expr: Expr) -> Value:
        neutral, combine = writer.reducer(expr)

        def add_term(item: Index, sums: list[Value]) -> list[Value]:
            term = point.moved(positions_of(expr.bound, item)).value(expr.args[0])
            return [combine(sums[0], term)]

        own = team.fold(volume(expr.bound), [builder.splat(neutral, width)], add_term)
        return team.combined(own, expr.detail, expr.dtype, by_subgroups)[0]

    for expr in kernel.reductions:
        point.provide(expr, reduced(expr))

    def store(place: Index, stored: Lanes) -> None:
        result = writer.at({**positions, last: place}, stored)
        skipped = max(lanes.active - stored.active, 0)
        for expr in kernel.reductions:
            kept = [point.value(expr).lane(at) for at in range(skipped, lanes.active)]
            result.provide(expr, builder.vector(kept, width))
        result.store_results()

    with builder.when(team.leads):
        writer.sweep(last.size, vector * width, width, width, store)
