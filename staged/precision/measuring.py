"""Measures each site's range and rounding error, by running the graph in the interpreter."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from staged.ir import dtypes
from staged.ir.dtypes import FLOAT32, FLOAT64, DType, NDArray
from staged.ir.graph import Graph, Node, Var
from staged.ir.interpreter import interpret
from staged.ir.primitive import Kind, Primitive
from staged.ir.scope import Decision
from staged.ops.guard import range_of, row_peaks
from staged.passes.rewrite import Rewriter
from staged.precision.narrowing import Narrowing, row_axes


@dataclass(eq=False)
class Measurement:
    """Of one site, over every time that it ran, with all that came before it in float32."""

    node: Node
    dtype: DType
    #: For each operand, whether it is frozen.
    static: list[bool]
    runs: int = 0
    #: The least and the greatest of its non-zero rows' largest magnitudes.
    low: float = math.inf
    high: float = 0.0
    #: Near-dead frozen rows, which the guard scales into range. `low` leaves them out.
    scaled_rows: int = 0
    _squares: NDArray = field(default_factory=lambda: np.zeros(2))

    @property
    def error(self) -> float:
        """Relative L2, of the site's result when it alone is narrowed."""
        return _ratio(*self._squares)

    def add(self, result: NDArray, *operands: NDArray) -> NDArray:
        self.runs, self.scaled_rows, node = self.runs + 1, 0, self.node
        rounded = [
            self._rounded(x, row_axes(node, at), self.static[at])
            if dtypes.is_float(x.dtype) and x.shape
            else x
            for at, x in enumerate(operands)
        ]
        (narrow,) = node.primitive.run(rounded, node.params)
        if node.primitive.kind is not Kind.CONTRACTION and narrow.shape:
            narrow = self._rounded(narrow, (narrow.ndim - 1,), all(self.static))
        self._squares += _sums_of_squares(narrow, result)
        return result

    def _rounded(self, x: NDArray, axes: tuple[int, ...], static: bool) -> NDArray:
        wide = x.astype(dtypes.accumulator(x.dtype), copy=False)
        peaks, scale = np.expand_dims(row_peaks(wide, axes), axes), np.ones((), wide.dtype)
        tiny = (peaks > 0) & (peaks < range_of(self.dtype).low)
        if static and tiny.any() and (peaks >= range_of(self.dtype).low).any():
            self.scaled_rows += int(tiny.sum())
            scale, peaks = np.ldexp(1.0, np.where(tiny, -np.frexp(peaks)[1], 0)), peaks[~tiny]
        self.high = max(self.high, float(peaks.max(initial=0)))
        self.low = min(self.low, float(peaks.min(initial=np.inf, where=peaks > 0)))
        narrow = dtypes.cast(wide * scale, self.dtype).astype(FLOAT32)
        return dtypes.cast(narrow / scale, x.dtype)


_measured = Primitive(
    "measured",
    Kind.ELEMENTWISE,
    lambda result, *operands, into: result,
    lambda *arrays, into: into.add(*arrays),
)


class _Measuring(Narrowing):
    def __init__(self, otherwise: DType) -> None:
        self._otherwise = otherwise
        self.found: dict[str, Measurement] = {}

    def site(
        self, new: Rewriter, node: Node, operands: list[Var], decision: Decision, static: list[bool]
    ) -> Var:
        dtype = decision.dtype if decision.narrows else self._otherwise
        into = self.found[decision.site] = Measurement(node, dtype, static)
        return new.emit(_measured, *new.copy(node, operands), *operands, into=into)


def measure(
    decided: Graph, frozen: Sequence[Var], arrays: Sequence[NDArray], otherwise: DType
) -> tuple[dict[str, Measurement], list[NDArray]]:
    """Also the results with nothing narrowed. A wide site is measured as if it were `otherwise`."""
    measuring = _Measuring(otherwise)
    return measuring.found, interpret(measuring.graph(decided, frozen), arrays)


def _sums_of_squares(actual: NDArray, expected: NDArray) -> NDArray:
    """Of the differences and of `expected`. An inf or a NaN counts only if they disagree on it."""
    actual, expected = actual.astype(FLOAT64).ravel(), expected.astype(FLOAT64).ravel()
    finite = np.isfinite(expected)
    with np.errstate(all="ignore"):
        differences = np.where((actual == expected) | np.isnan(expected), 0, actual - expected)
        total = np.nan_to_num(differences @ differences, nan=np.inf, posinf=np.inf)
        return np.array([total, expected[finite] @ expected[finite]])


def _ratio(differences: float, expected: float) -> float:
    return math.sqrt(differences / expected) if expected else math.inf if differences else 0.0


def relative_error(actual: NDArray, expected: NDArray) -> float:
    """Relative L2."""
    return _ratio(*_sums_of_squares(actual, expected))
