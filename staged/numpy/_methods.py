"""Gives tracers the operators and methods of arrays, and makes NumPy's functions trace."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NoReturn

import numpy as np

from staged.errors import ShapeError, TracerError, UnsupportedError
from staged.ir.tracing import Array, Tracer
from staged.numpy._indexing import getitem
from staged.numpy._refusal import refuse
from staged.numpy._shapes import reshape, swapaxes, transpose

_BINARY_OPERATORS = {
    "add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide",
    "floordiv": "floor_divide", "mod": "remainder", "pow": "power", "matmul": "matmul",
    "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor", "lshift": "left_shift",
    "rshift": "right_shift",
}  # fmt: skip
_OTHER_OPERATORS = {
    "eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater",
    "ge": "greater_equal", "neg": "negative", "pos": "asarray", "abs": "absolute",
    "invert": "invert",
}  # fmt: skip
_METHODS = (
    "all", "any", "argmax", "argmin", "astype", "clip", "dot", "max", "mean", "min", "prod",
    "ravel", "repeat", "squeeze", "std", "sum", "swapaxes", "take", "var", "argsort", "conj",
    "cumprod", "cumsum", "diagonal", "round", "searchsorted", "sort", "trace",
)  # fmt: skip
_UFUNC_METHODS = {
    "add.reduce": "sum", "multiply.reduce": "prod", "maximum.reduce": "max",
    "minimum.reduce": "min",
    "logical_and.reduce": "all", "logical_or.reduce": "any", "add.accumulate": "cumsum",
    "multiply.accumulate": "cumprod",
}  # fmt: skip


def _reflected(function: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    return lambda self, other: function(other, self)


def _length(self: Tracer) -> int:
    if not self.ndim:
        raise ShapeError(f"the scalar {self} has no length")
    return self.shape[0]


def _rows(self: Tracer) -> Iterator[Array]:
    return (getitem(self, row) for row in range(_length(self)))


def _assign(self: Tracer, key: Any, value: Any) -> NoReturn:
    raise TracerError(f"{self} cannot be changed in place", "Write x = x.at[index].set(value).")


def _spread(arguments: tuple[Any, ...]) -> Any:
    """Methods take `x.reshape(2, 3)` as well as `x.reshape((2, 3))`."""
    return arguments[0] if len(arguments) == 1 else arguments


def install(namespace: ModuleType) -> None:
    functions = vars(namespace)

    def counterpart(owner: str, name: str, args: Any, options: dict[str, Any]) -> Array:
        """Runs our function in place of NumPy's."""
        module = namespace.linalg if owner == "numpy.linalg" else namespace
        if not owner.startswith("numpy") or name not in module.__all__:
            refuse(owner, name, module.__all__)
        if options.pop("out", None) is not None:
            raise TracerError(
                f"{owner}.{name} cannot write a traced value into an array",
                "Leave out `out`, and write a = a + x in place of a += x.",
            )
        try:
            inspect.signature(getattr(module, name)).bind(*args, **options)
        except TypeError as error:
            raise UnsupportedError(
                f"{owner}.{name} is not supported with these arguments: {error}"
            ) from None
        return getattr(module, name)(*args, **options)

    def array_ufunc(_: Tracer, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Array:
        name = ufunc.__name__
        if method != "__call__":
            name, options = (
                _UFUNC_METHODS.get(f"{name}.{method}", f"{name}.{method}"),
                {"axis": 0, **options},
            )
        return counterpart("numpy", name, inputs, options)

    def array_function(_: Tracer, function: Any, types: Any, args: Any, options: Any) -> Array:
        return counterpart(function.__module__, function.__name__, args, dict(options))

    members: dict[str, Any] = {
        "__array_ufunc__": array_ufunc,
        "__array_function__": array_function,
        "__array_namespace__": lambda self, *, api_version=None: namespace,
        "__getattr__": lambda self, name: refuse("Array", name, dir(Tracer)),
        "__divmod__": lambda self, other: (self // other, self % other),
        "__round__": lambda self, decimals=0: functions["round"](self, decimals),
        "__getitem__": getitem,
        "at": property(functions["at"]),
        "copy": functions["positive"],
        "device": None,
        "itemsize": property(lambda self: self.dtype.itemsize),
        "real": property(functions["real"]),
        "to_device": lambda self, device, *, stream=None: self,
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
