"""A 3 x 3 convolution by Winograd's algorithm. Everything between its operands stays in cache.

for each tile of the task's block        its 6 x 6 inputs become 36 points
for each panel of features
  for each point                         a matrix product over the channels, for all the tiles
  for each tile                          its 36 sums become 4 x 4 results; then the epilogue
"""

from __future__ import annotations

import math
from collections.abc import Callable

from staged.ir.dtypes import FLOAT32
from staged.ir.index import ZERO, Index, ravel, unravel
from staged.ir.sizes import ceil_div, most
from staged.lower.builder import Lanes
from staged.lower.schedules.blocking import CACHE_LINE, winograd_blocking
from staged.lower.schedules.contraction import Contraction
from staged.lower.schedules.evaluation import Writer
from staged.lower.schedules.simd_tile import UNROLL, prefetch_lines, register_tile
from staged.lower.values import Value
from staged.lower.winograd import FAR, IN, NEAR, OUT
from staged.targets.target import SimdTarget

_POINTS = IN * IN


def _spread(d: list[Value]) -> list[Value]:
    """The input transform along one axis: six inputs become six points.

    Each is the product of (x - p) over the other points p, with `d` standing for the powers of x.
    """

    def end(at: int) -> Value:
        upper = d[at + 2].mul_add(-(NEAR**2 + FAR**2), d[at + 4])
        return d[at].mul_add((NEAR * FAR) ** 2, upper)

    middle = []
    for own, other in (NEAR, FAR), (FAR, NEAR):
        even, odd = d[2].mul_add(-(other**2), d[4]), d[1].mul_add(-(other**2), d[3])
        middle += [odd.mul_add(own, even), odd.mul_add(-own, even)]
    return [end(0), *middle, end(1)]


def _gathered(m: list[Value]) -> list[Value]:
    """The output transform along one axis: six sums become four results.

    Result k is the sum of each point's value times that point to the power k.
    """
    near, far = ((m[k] + m[k + 1], m[k] - m[k + 1]) for k in (1, 3))
    return [
        m[0] + near[0] + far[0],
        far[1].mul_add(FAR, near[1] * NEAR),
        far[0].mul_add(FAR**2, near[0] * NEAR**2),
        far[1].mul_add(FAR**3, near[1].mul_add(NEAR**3, m[5])),
    ]


def _both_ways(
    transform: Callable[[list[Value]], list[Value]], read: Callable[[int, int], Value]
) -> list[Value]:
    """Transforms the columns of a 6 x 6 tile and then its rows. The result is row-major."""
    columns = [transform([read(i, j) for i in range(IN)]) for j in range(IN)]
    return [value for row in zip(*columns, strict=True) for value in transform(list(row))]


def convolution(writer: Writer, target: SimdTarget, image: tuple[int, int]) -> None:
    _Task(writer, target, image).write()


class _Task:
    """Writes one task of a convolution: a block of 4 x 4 tiles by some panels of features."""

    def __init__(self, writer: Writer, target: SimdTarget, image: tuple[int, int]) -> None:
        self._writer, self._builder = writer, writer.builder
        self._product = product = Contraction(writer)
        self._lanes, self._channels = target.lanes(FLOAT32), product.depth // 9
        self._image = (product.rows.size // (image[0] * image[1]), *image)
        self._grid = (self._image[0], *(ceil_div(side, OUT) for side in image))
        tiles = math.prod(self._grid)
        self._height, block, panels = winograd_blocking(product, target, tiles)

        blocks = ceil_div(product.panels, panels), ceil_div(tiles, block)
        across, down = unravel(self._builder.tasks(blocks[0] * blocks[1]), blocks)
        self._first_tile, self._first_panel = down * block, across * panels
        self._tiles = (tiles - self._first_tile).clamp(1, block)
        self._panels = (product.panels - self._first_panel).clamp(1, panels)

        # A tile's points are an odd number of cache lines apart, so they fall into different sets.
        line = CACHE_LINE // FLOAT32.itemsize
        self._pitch = ceil_div(self._channels, line) * line
        rows = ceil_div(most(block), self._height) * self._height
        self._inputs_pitch, self._sums_pitch = (
            (ceil_div(rows * width, line) | 1) * line for width in (self._pitch, product.width)
        )
        self._inputs = self._builder.scratch(FLOAT32, _POINTS * self._inputs_pitch)
        self._sums = self._builder.scratch(FLOAT32, _POINTS * self._sums_pitch)
        self._results = self._builder.scratch(FLOAT32, OUT * OUT * product.width)
        self._groups = ceil_div(block, self._height)

    def write(self) -> None:
        builder = self._builder

        def one_panel(number: Index) -> None:
            panel, groups = self._first_panel + number, (self._tiles - 1) // self._height + 1
            builder.loop(
                _POINTS,
                lambda point: builder.loop(groups, lambda at: self._multiply(panel, point, at)),
            )
            builder.loop(self._tiles, lambda tile: self._finish(panel, tile))

        builder.loop(self._tiles, self._transform_inputs)
        builder.loop(self._panels, one_panel)

    def _corner(self, tile: Index) -> tuple[Index, Index, Index]:
        number = self._builder.value_of(self._first_tile + tile)
        place = self._builder.as_index(number, math.prod(self._grid))
        sample, down, across = unravel(place, self._grid)
        return sample, down * OUT, across * OUT

    def _transform_inputs(self, tile: Index) -> None:
        sample, *corner = self._corner(tile)

        def some_channels(channel: Index, lanes: Lanes) -> None:
            def read(*place: int) -> Value:
                """One input of the tile, addressed as a tap of a result, which keeps it in bounds.

                Past the image's edge it repeats another input, on which no real result depends.
                """
                taps = [min(offset, 2) for offset in place]
                sides = zip(corner, place, taps, self._image[1:], strict=True)
                pixel = [(start + offset - tap).clamp(0, n - 1) for start, offset, tap, n in sides]
                depth = channel + (taps[0] * 3 + taps[1]) * self._channels
                return self._product.left_at(ravel([sample, *pixel], self._image), depth, lanes)

            for point, value in enumerate(_both_ways(_spread, read)):
                at = tile * self._pitch + channel + point * self._inputs_pitch
                self._builder.write(self._inputs, at, lanes, value)

        self._writer.sweep(self._channels, ZERO, self._channels, self._lanes, some_channels)

    def _multiply(self, panel: Index, point: Index, group: Index) -> None:
        builder, product, first = self._builder, self._product, group * self._height

        def weights(point: Index, channel: Index) -> Index:
            step = point * self._channels + channel
            return product.panel.offset(_POINTS * self._channels, panel, step)

        def left(row: int, k: Index) -> Value:
            # Rows past the last tile repeat it: stale scratch could hold slow subnormals.
            tile = builder.value_of(first + row), builder.value_of(self._tiles - 1)
            at = builder.as_index((tile[0] < tile[1]).select(*tile), self._groups * self._height)
            return builder.load(self._inputs, point * self._inputs_pitch + at * self._pitch + k)

        def prefetch(trip: Index) -> None:
            """Fetches the next point's weights, a share during each group of tiles."""
            share = ceil_div(UNROLL * product.width, self._groups)
            start = weights(point + 1, ZERO) + (group * (self._channels // UNROLL) + trip) * share
            prefetch_lines(builder, product.packed, start, share)

        def right(k: Index) -> list[Value]:
            return product.right(weights(point, k), self._lanes)

        count = self._height * product.width // self._lanes
        zeros = [builder.constant(0, FLOAT32, self._lanes)] * count
        sums = register_tile(builder, zeros, ZERO + self._channels, left, right, prefetch)
        start = point * self._sums_pitch + first * product.width
        for at, total in enumerate(sums):
            builder.store(self._sums, start + at * self._lanes, total)

    def _finish(self, panel: Index, tile: Index) -> None:
        builder, product, width = self._builder, self._product, self._product.width
        sample, top, left = self._corner(tile)

        def some_features(vector: Index) -> None:
            def read(i: int, j: int) -> Value:
                at = tile * width + vector * self._lanes + (i * IN + j) * self._sums_pitch
                return builder.load(self._sums, at, self._lanes)

            for pixel, value in enumerate(_both_ways(_gathered, read)):
                builder.store(self._results, vector * self._lanes + pixel * width, value)

        def one_pixel(i: Index, j: Index) -> None:
            sides = zip((top + i, left + j), self._image[1:], strict=True)
            row = ravel([sample, *(at.clamp(0, size - 1) for at, size in sides)], self._image)

            def epilogue(column: Index, lanes: Lanes) -> None:
                at = (i * OUT + j - panel) * width + column
                total = self._builder.read(self._results, at, lanes)
                product.finish(ZERO, row, column, lanes, total)

            self._writer.sweep(product.columns.size, panel * width, width, self._lanes, epilogue)

        builder.loop(width // self._lanes, some_features)
        down = (self._image[1] - top).clamp(1, OUT)
        across = (self._image[2] - left).clamp(1, OUT)
        builder.loop(down, lambda i: builder.loop(across, lambda j: one_pixel(i, j)))
