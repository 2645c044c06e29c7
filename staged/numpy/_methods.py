"""Gives tracers the operators and methods of arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import numpy as np

from staged.errors import ShapeError, TracerError
from staged.ir.tracing import Array, Tracer
from staged.numpy._indexing import getitem
from staged.numpy._shapes import reshape, swapaxes, transpose

_BINARY_OPERATORS = {
    "add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide",
    "floordiv": "floor_divide", "mod": "remainder", "pow": "power", "matmul": "matmul",
    "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor",
}  # fmt: skip
_OTHER_OPERATORS = {
    "eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater",
    "ge": "greater_equal", "neg": "negative", "pos": "asarray", "abs": "absolute",
    "invert": "invert",
}  # fmt: skip
_METHODS = (
    "all", "any", "argmax", "argmin", "astype", "clip", "dot", "max", "mean", "min", "prod",
    "ravel", "repeat", "squeeze", "std", "sum", "swapaxes", "take", "var",
)  # fmt: skip


def _reflected(function: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    return lambda self, other: function(other, self)


def _length(self: Tracer) -> int:
    if not self.ndim:
        raise ShapeError(f"the scalar {self} has no length")
    return self.shape[0]


def _rows(self: Tracer) -> Iterator[Array]:
    return (getitem(self, row) for row in range(_length(self)))


def _assign(self: Tracer, key: Any, value: Any) -> NoReturn:
    raise TracerError(
        f"{self} cannot be changed in place", "Build a new array with snp.where(mask, value, x)."
    )


def _spread(arguments: tuple[Any, ...]) -> Any:
    """Methods take `x.reshape(2, 3)` as well as `x.reshape((2, 3))`."""
    return arguments[0] if len(arguments) == 1 else arguments


def install(functions: Mapping[str, Any]) -> None:
    """`functions` is the public namespace."""

    def array_ufunc(_: Tracer, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Array:
        # NumPy sends `array + tracer` here.
        if method != "__call__" or options or ufunc.__name__ not in functions:
            raise TracerError(
                f"this use of numpy.{ufunc.__name__} is not supported on a traced array",
                "Use staged.numpy, and write a = a + x in place of a += x.",
            )
        return functions[ufunc.__name__](*inputs)

    members: dict[str, Any] = {
        "__array_ufunc__": array_ufunc,
        "__getitem__": getitem,
        "__setitem__": _assign,
        "__len__": _length,
        "__iter__": _rows,
        "__hash__": None,
        "T": property(transpose),
        "mT": property(lambda self: swapaxes(self, -1, -2)),
        "flatten": functions["ravel"],
        "item": lambda self: self._refuse("item()", "Return the value from the function."),
        "reshape": lambda self, *shape: reshape(self, _spread(shape)),
        "transpose": lambda self, *axes: transpose(self, _spread(axes) if axes else None),
    }
    for operator, name in _BINARY_OPERATORS.items():
        members[f"__{operator}__"] = functions[name]
        members[f"__r{operator}__"] = _reflected(functions[name])
    members.update({f"__{op}__": functions[name] for op, name in _OTHER_OPERATORS.items()})
    members.update({name: functions[name] for name in _METHODS})
    for name, member in members.items():
        setattr(Tracer, name, member)
