"""Hadamard's transform of each block along the last axis, with the whole block in registers."""

from __future__ import annotations

from staged.ir.index import ZERO, Index, unravel, volume
from staged.lower.builder import Lanes
from staged.lower.kernel import positions_of
from staged.lower.loops import Opcode
from staged.lower.schedules.evaluation import Point, Writer
from staged.lower.values import Value


def mixing(writer: Writer) -> None:
    """The operand and the results go through scratch, so that their code is written once."""
    builder, (*outer, last) = writer.builder, writer.kernel.axes
    (mixed,) = (expr for expr in writer.kernel.exprs if expr.op == "hadamard")
    size, width = mixed.detail, writer.machine.lanes
    block, lanes = builder.scratch(mixed.dtype, size), Lanes(width, width)
    grid = volume(outer), last.size // size

    def one_block(number: Index) -> None:
        row, first = unravel(number, grid)

        def point(at: Index) -> Point:
            position = first * size + at * width + lanes.axis.index
            return writer.at({**positions_of(outer, row), last: position}, lanes)

        def read(at: Index) -> None:
            builder.store(block, at * width, builder.splat(point(at).value(mixed.args[0]), width))

        def write(at: Index) -> None:
            (result := point(at)).provide(mixed, builder.load(block, at * width, width))
            result.store_results()

        builder.loop(size // width, read)
        places = [ZERO + at for at in range(0, size, width)]
        vectors = _across([_within(builder.load(block, place, width)) for place in places])
        for place, vector in zip(places, vectors, strict=True):
            builder.store(block, place, vector)
        builder.loop(size // width, write)

    writer.in_tasks(grid[0] * grid[1], writer.machine.grain // size, one_block)


def _within(x: Value) -> Value:
    builder, lanes = x.builder, range(x.lanes)
    for distance in (1 << level for level in range(x.lanes.bit_length() - 1)):
        partners = tuple(lane ^ distance for lane in lanes)
        signs = builder.vector([x.like(-1 if lane & distance else 1) for lane in lanes], x.lanes)
        x = x.mul_add(signs, builder.emit(Opcode.SHUFFLE, x.dtype, x.lanes, x, detail=partners))
    return x


def _across(vectors: list[Value]) -> list[Value]:
    if len(vectors) == 1:
        return vectors
    half = len(vectors) // 2
    pairs = list(zip(_across(vectors[:half]), _across(vectors[half:]), strict=True))
    return [a + b for a, b in pairs] + [a - b for a, b in pairs]
