"""The type of a value in a graph, and the rule by which shapes broadcast."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

from staged.ir import dtypes
from staged.ir.dtypes import DType, Shape
from staged.support.locks import cached_property


@dataclass(frozen=True)
class TensorType:
    """The shape and dtype of a value. Its layout in memory is no part of it."""

    shape: Shape
    dtype: DType

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def sizes(self) -> Shape:
        return self.shape

    def with_sizes(self, replace: Callable[[Shape], Shape]) -> TensorType:
        return TensorType(replace(self.shape), self.dtype)

    def __str__(self) -> str:
        return f"{dtypes.name(self.dtype)}[{','.join(map(str, self.shape))}]"


def broadcast_shapes(*shapes: Shape) -> Shape | None:
    """NumPy's rule, without its limits on rank and size. None where the shapes do not fit."""
    result = []
    for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        first, *others = [size for size in sizes if size != 1] or [1]
        if any(size != first for size in others):
            return None
        result.append(first)
    return tuple(reversed(result))
