"""Scalar expressions: what one element of a tensor is, as a function of its coordinates."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from staged.ir import dtypes
from staged.ir.dtypes import DType
from staged.ir.index import Axis, Index
from staged.support.locks import freed_by_fork


@dataclass(frozen=True, eq=False)
class Expr:
    """A node of an expression DAG. Equal expressions are the same object.

    `op` is an elementwise primitive's name, or one of:

        constant   `detail` is the value's bytes
        load       element `index` of the buffer numbered `detail`
        position   the value of `index`
        within     whether `0 <= index < detail`
        reduce     `args[0]` over all of `bound`, combined by the elementwise op `detail`
        sorted     the `index`-th least of `args[0]` along `bound[0]`. `detail` says it is bitonic
        fourier    the real part, or with `detail` the imaginary one, of the frequency `index` of
                   `args[:2]` along `bound[0]`. `args[2:]` are the roots of unity along `bound[1]`
        hadamard   `args[0]`, transformed in blocks of `detail` along the kernel's last axis
        dot        the sum of products of the small integers in two words, as `detail` describes
        bitcast    the bits of `args[0]`
        lookup     `args[1]`, with `bound[0]` set to the run-time value `args[0]`, clamped
        watch      `args[0]`, checked against the range of the dtype of `args[1]`. Its row's peak
                   is element `index` of the buffer numbered `detail`
        update     the load `args[2]` combined with `args[1]` by `detail`, or replaced if that is
                   None, with `bound[0]` set to `args[0]`. Out of range, nothing is stored
    """

    op: str
    dtype: DType
    args: tuple[Expr, ...]
    index: Index | None
    bound: tuple[Axis, ...]
    detail: Any
    free_axes: frozenset[Axis]

    @property
    def value(self) -> Any:
        """A constant's value."""
        return np.frombuffer(self.detail, self.dtype)[0]

    def __repr__(self) -> str:
        return f"<{self.op} {dtypes.name(self.dtype)}>"


_interned: weakref.WeakValueDictionary[tuple[Any, ...], Expr] = weakref.WeakValueDictionary()
_interning = freed_by_fork(threading.Lock())


def make(
    op: str,
    dtype: DType,
    *args: Expr,
    index: Index | None = None,
    bound: tuple[Axis, ...] = (),
    detail: Any = None,
) -> Expr:
    key = (op, dtype, args, index, bound, detail)
    with _interning:
        expr = _interned.get(key)
        if expr is None:
            free = frozenset[Axis]().union(*(arg.free_axes for arg in args)).difference(bound)
            expr = _interned[key] = Expr(*key, free | index.axes if index is not None else free)
        return expr


def remade(expr: Expr, args: Iterable[Expr]) -> Expr:
    """`expr` with other arguments."""
    return make(expr.op, expr.dtype, *args, index=expr.index, bound=expr.bound, detail=expr.detail)


def constant(value: Any, dtype: DType) -> Expr:
    return make("constant", dtype, detail=np.asarray(value, dtype).tobytes())


def load(buffer: int, dtype: DType, index: Index) -> Expr:
    return make("load", dtype, index=index, detail=buffer)


def convert(expr: Expr, dtype: DType) -> Expr:
    return expr if expr.dtype == dtype else make("convert", dtype, expr)


def select_within(index: Index, size: int, inside: Expr, outside: Expr) -> Expr:
    """`inside` where `0 <= index < size`, else `outside`."""
    if index.is_inside(size):
        return inside
    if index.is_outside(size):
        return outside
    within = make("within", dtypes.BOOL, index=index, detail=size)
    return make("select", inside.dtype, within, inside, outside)


def reduce(combiner: str, axes: Sequence[Axis], body: Expr) -> Expr:
    bound = tuple(axis for axis in axes if axis.moves)
    return make("reduce", body.dtype, body, bound=bound, detail=combiner) if bound else body


def identity(combiner: str, dtype: DType) -> Any:
    """The result of reducing no elements."""
    lowest, highest = dtypes.extremes(dtype)
    return {"add": 0, "mul": 1, "max": lowest, "min": highest}[combiner]


def walk(roots: Iterable[Expr]) -> list[Expr]:
    """Every node once, each after its arguments."""
    visited: dict[Expr, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        expr, expanded = stack.pop()
        if expanded:
            visited[expr] = None
        elif expr not in visited:
            stack.append((expr, True))
            stack.extend((arg, False) for arg in reversed(expr.args))
    return list(visited)
