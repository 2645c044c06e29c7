"""A small product in a loop, with weights that are loaded once and kept through all the trips.

A software driver loads lane by lane, which would otherwise take most of a recurrent layer's time.
"""

from __future__ import annotations

from typing import NamedTuple

from staged.ir import scalar
from staged.ir.dtypes import FLOAT32
from staged.ir.index import Index, volume
from staged.ir.scalar import Expr
from staged.ir.sizes import varies
from staged.lower.builder import Lanes
from staged.lower.kernel import positions_of
from staged.lower.schedules.evaluation import Writer
from staged.lower.schedules.gpu.quads import LANES
from staged.lower.values import Value

#: The product is written out whole, and more would take a driver seconds to compile.
_MOST_WEIGHTS = 4096


class Resident(NamedTuple):
    """The schedule for the sum of `left` times `weights`, where only those vary by column."""

    left: Expr
    weights: Expr

    @staticmethod
    def of(writer: Writer) -> Resident | None:
        kernel = writer.kernel
        if len(kernel.reductions) != 1 or kernel.inner or kernel.is_update or not kernel.axes:
            return None
        (total,), column = kernel.reductions, kernel.axes[-1]
        (term,), count = total.args, volume(total.bound) * column.size
        is_product = (total.detail, term.op, term.dtype, len(total.bound)) == (
            "add",
            "mul",
            FLOAT32,
            1,
        )
        if not is_product or varies(count) or count > _MOST_WEIGHTS:
            return None
        left, weights = sorted(term.args, key=lambda x: column in x.free_axes)
        loads = [writer.buffers[x.detail] for x in scalar.walk([weights]) if x.op == "load"]
        is_constant = weights.free_axes == {column, *total.bound} and not any(
            x.written for x in loads
        )
        return Resident(left, weights) if is_constant and column not in left.free_axes else None

    def __call__(self, writer: Writer) -> None:
        builder, (total,), (*outer, column) = (
            writer.builder,
            writer.kernel.reductions,
            writer.kernel.axes,
        )
        (depth,), width = total.bound, 1 if column.size % LANES else LANES
        lanes, vectors = Lanes(width, width), column.size // width

        def row(number: Index) -> None:
            point, left = writer.at(positions_of(outer, number)), list[Value]()
            for first in range(0, depth.size, LANES):
                quad = Lanes(LANES, min(LANES, depth.size - first))
                value = point.moved({depth: quad.axis.index + first}, quad).value(self.left)
                left += map(value.lane, quad.numbers)
            for turn in range(0, vectors, builder.workgroup):
                item = builder.member + turn
                own = point.moved(
                    {column: item.clamp(0, vectors - 1) * width + lanes.axis.index}, lanes
                )
                # Two sums, so that one need not wait for the other.
                sums = [builder.constant(0, FLOAT32, width)] * 2
                for at, element in enumerate(left):
                    weights = own.moved({depth: Index() + at}).value(self.weights)
                    sums[at % 2] = element.mul_add(weights, sums[at % 2])
                own.provide(total, sums[0] + sums[1])
                with builder.when(builder.within(item, vectors)):
                    own.store_results()

        builder.loop(volume(outer), row)
