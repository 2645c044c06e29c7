"""`watch`: its operand unchanged, with its range checked wherever it is computed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from staged.ir import dtypes, scalar
from staged.ir.dtypes import DType, NDArray, Shape
from staged.ir.graph import Node, Var
from staged.ir.index import Axis, Index
from staged.ir.primitive import Element, Kind, Operand, Primitive


class Range(NamedTuple):
    """What a narrow dtype holds: a row's largest finite magnitude must be 0, or in [low, high)."""

    low: float
    #: The least magnitude that rounds to infinity.
    high: float


_FLOAT16 = Range(2.0**-14, 65520.0)
# bfloat16 has float32's exponents, so only the very largest values are out of its range.
_BFLOAT16 = Range(0.0, 2.0**128 - 2.0**119)


def range_of(narrow: DType) -> Range:
    return _BFLOAT16 if dtypes.is_bfloat16(narrow) else _FLOAT16


@dataclass(frozen=True, repr=False)
class Watch:
    """The param of a `watch` node: the narrow dtype that its operand must fit, row by row."""

    dtype: DType
    #: The row that each element belongs to, in terms of `element_axes`.
    row: Index
    #: Names this watch, and the int32 buffer in which generated code keeps its findings.
    peaks: Var = field(hash=False)
    #: If true, the watch is in a branch, so must not fuse into an operand computed before that.
    in_branch: bool = False

    @property
    def sizes(self) -> tuple[Any, ...]:
        return self.row, self.peaks.type

    def with_sizes(self, replace: Callable[[Any], Any]) -> Watch:
        peaks = Var(replace(self.peaks.type), self.peaks.name)
        return Watch(self.dtype, replace(self.row), peaks, self.in_branch)

    def __repr__(self) -> str:
        return f"{dtypes.name(self.dtype)} in row {self.row}"


class Alarm(NamedTuple):
    """A watch's finding: the largest of its rows' peaks that the narrow dtype cannot hold."""

    #: The name of its watch's `peaks`.
    watch: str
    magnitude: float


def element_axes(shape: Shape) -> list[Axis]:
    return [Axis(f"a{at}", size) for at, size in enumerate(shape)]


def row_peaks(x: NDArray, axes: Shape | None) -> NDArray:
    """The largest finite magnitudes along `axes`."""
    peaks: NDArray = np.abs(x).max(axes, initial=0, where=np.isfinite(x))
    return peaks


def out_of_range(peaks: NDArray, dtype: DType) -> float:
    """The largest peak that `dtype` cannot hold, or 0."""
    low, high = range_of(dtype)
    return float(np.max(peaks, initial=0, where=(peaks < low) | (peaks >= high)))


def check_watch(fits: Watch, x: NDArray) -> list[Alarm]:
    """Checks `x` with NumPy, and gives the alarm that generated code would, if any."""
    peaks = row_peaks(x, () if fits.row.axes else None)
    if fits.row.axes:
        grids: tuple[NDArray, ...] = np.indices(x.shape, sparse=True)
        positions = dict(zip(element_axes(x.shape), grids, strict=True))
        sizes, peaks = peaks, np.zeros(fits.peaks.type.size, x.dtype)
        np.maximum.at(peaks, np.broadcast_to(fits.row.evaluate(positions), x.shape), sizes)
    magnitude = out_of_range(peaks, fits.dtype)
    return [Alarm(fits.peaks.name, magnitude)] if magnitude else []


def read_status(watches: Sequence[tuple[str, int]], status: NDArray) -> list[Alarm]:
    """The alarms in the status that generated code wrote. `watches` has each one's words."""
    owners = [name for name, count in watches for _ in range(count)]
    worst: dict[str, float] = {}
    for block in np.flatnonzero(status).tolist():
        owner = owners[block % len(owners)]
        worst[owner] = max(worst.get(owner, 0), float(status.view(np.float32)[block]))
    return [Alarm(*pair) for pair in worst.items()]


def must_stay(node: Node) -> bool:
    """Whether this is a watch inside a branch, which may not be computed outside it."""
    return node.primitive is watch and node.params["fits"].in_branch


def _watch_index(element: Element, x: Operand, fits: Watch) -> scalar.Expr:
    coords = dict(zip(element_axes(x.type.shape), element.coords, strict=True))
    return scalar.make(
        "watch",
        x.type.dtype,
        x.at(element.coords),
        scalar.constant(0, fits.dtype),
        index=fits.row.substitute(coords),
        detail=fits.peaks,  # Fusion gives it a number among the kernel's buffers.
    )


watch = Primitive(
    "watch", Kind.ELEMENTWISE, lambda x, fits: x, lambda x, fits: x, _watch_index, cost=2
)
