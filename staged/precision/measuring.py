"""Measures each site's range and rounding error, by running the graph in the interpreter."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from staged.ir import dtypes
from staged.ir.dtypes import FLOAT32, FLOAT64, DType, NDArray, Shape
from staged.ir.graph import Graph, Node, Var
from staged.ir.primitive import Kind, Primitive
from staged.ir.scope import Decision
from staged.ops.guard import range_of, row_peaks
from staged.passes.rewrite import Rewriter
from staged.precision import rows
from staged.precision.narrowing import Narrowing

_AT_ONCE = 1 << 15  # Elements, so that their float64 copies stay in the cache.


@dataclass(eq=False)
class Measurement:
    """One site's range and error over all its runs, with everything before it in float32."""

    node: Node
    decision: Decision
    dtype: DType
    #: For each operand, whether it is the same at every call, as frozen weights are.
    invariant: list[bool]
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

    @property
    def is_in_range(self) -> bool:
        return range_of(self.dtype).low <= self.low and self.high < range_of(self.dtype).high

    def add(self, result: NDArray, *operands: NDArray) -> NDArray:
        self.runs, self.scaled_rows, node = self.runs + 1, 0, self.node
        if self.decision.bits:  # Its one operand is then the quantised result.
            self._squares += _sums_of_squares(operands[0], result)
            return result
        rounded = [
            self._rounded(x, *rows.of_operand(node, at), self.invariant[at])
            if dtypes.is_float(x.dtype) and x.shape
            else x
            for at, x in enumerate(operands)
        ]
        (narrow,) = node.primitive.run(rounded, node.params)
        if node.primitive.kind is not Kind.CONTRACTION and narrow.shape:
            narrow = self._rounded(narrow, narrow.shape, (narrow.ndim - 1,), all(self.invariant))
        elif self.decision.watches_result:
            narrow = self._rounded(narrow, narrow.shape, tuple(range(narrow.ndim)), False)
        self._squares += _sums_of_squares(narrow, result)
        return result

    def _rounded(self, x: NDArray, shape: Shape, axes: tuple[int, ...], invariant: bool) -> NDArray:
        wide = x.astype(dtypes.accumulator(x.dtype), copy=False).reshape(shape)
        peaks, scale = np.expand_dims(row_peaks(wide, axes), axes), np.ones((), wide.dtype)
        tiny = (peaks > 0) & (peaks < range_of(self.dtype).low)
        is_weight = invariant and (peaks >= range_of(self.dtype).low).any()
        if tiny.any() and (is_weight or self.decision.scales):
            self.scaled_rows += int(tiny.sum())
            scale, peaks = np.ldexp(1.0, np.where(tiny, -np.frexp(peaks)[1], 0)), peaks[~tiny]
        self.high = max(self.high, float(peaks.max(initial=0)))
        self.low = min(self.low, float(peaks.min(initial=np.inf, where=peaks > 0)))
        narrow = dtypes.cast(wide * scale, self.dtype).astype(FLOAT32)
        return dtypes.cast(narrow / scale, x.dtype).reshape(x.shape)


_measured = Primitive(
    "measured",
    Kind.ELEMENTWISE,
    lambda result, *operands, into: result,
    lambda *arrays, into: into.add(*arrays),
)


class _Measuring(Narrowing):
    """Narrows nothing, and shows each site's operands and result to its `Measurement`."""

    def __init__(self, otherwise: DType) -> None:
        super().__init__()
        self._otherwise = otherwise
        self.found: dict[str, Measurement] = {}

    def site(
        self,
        new: Rewriter,
        node: Node,
        operands: list[Var],
        decision: Decision,
        invariant: list[bool],
    ) -> Var:
        dtype = decision.dtype if decision.narrows else self._otherwise
        into = self.found.setdefault(decision.site, Measurement(node, decision, dtype, invariant))
        others = (
            [super().site(new, node, operands, decision, invariant)] if decision.bits else operands
        )
        return new.emit(_measured, *new.copy(node, operands), *others, into=into)


def measuring(
    decided: Graph, frozen: Sequence[Var], otherwise: DType
) -> tuple[dict[str, Measurement], Graph]:
    """Each site's measurement, and a graph with nothing narrowed that fills them as it is run.

    A site that stays wide is measured as if it were narrowed to `otherwise`.
    """
    narrowing = _Measuring(otherwise)
    return narrowing.found, narrowing.graph(decided, frozen)


def _sums_of_squares(actual: NDArray, expected: NDArray) -> NDArray:
    """Those of the differences and of `expected`. An inf or a NaN counts only if they differ.

    A NaN may stand for an infinity, since that is what a quantised product makes of one.
    """
    if dtypes.is_complex(expected.dtype):
        actual, expected = (np.stack([x.real, x.imag]) for x in (actual, expected))
    totals, actual, expected = np.zeros(2), actual.reshape(-1), expected.reshape(-1)
    with np.errstate(all="ignore"):
        for start in range(0, expected.size, _AT_ONCE):
            got, wanted = (x[start : start + _AT_ONCE].astype(FLOAT64) for x in (actual, expected))
            agree = (got == wanted) | np.isnan(wanted) | (np.isinf(wanted) & np.isnan(got))
            differences = np.where(agree, 0, got - wanted)
            wanted = np.where(np.isfinite(wanted), wanted, 0)
            totals += np.square(differences).sum(), np.square(wanted).sum()
    return np.nan_to_num(totals, nan=np.inf, posinf=np.inf)


def _ratio(differences: float, expected: float) -> float:
    return math.sqrt(differences / expected) if expected else math.inf if differences else 0.0


def relative_error(actual: NDArray, expected: NDArray) -> float:
    """Relative L2."""
    return _ratio(*_sums_of_squares(actual, expected))
