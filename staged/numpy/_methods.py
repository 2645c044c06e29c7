"""Gives tracers the operators and methods of arrays, and makes NumPy's functions trace."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NoReturn

import numpy as np

from staged.errors import ShapeError, TracerError, UnsupportedError
from staged.ir.sizes import Formula, Symbolic
from staged.ir.tracing import Array, Tracer, refuse_concrete
from staged.numpy import _shapes
from staged.numpy._indexing import getitem
from staged.ops.operands import operand
from staged.ops.refusal import refuse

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
_OPERATOR_OF = {name: special for special, name in (_BINARY_OPERATORS | _OTHER_OPERATORS).items()}
_METHODS = (
    "all", "any", "argmax", "argmin", "astype", "clip", "dot", "max", "mean", "min", "prod",
    "ravel", "repeat", "squeeze", "std", "sum", "swapaxes", "take", "var", "argsort", "conj",
    "cumprod", "cumsum", "diagonal", "round", "searchsorted", "sort", "trace", "conjugate",
    "nonzero",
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
    return operator.index(self.shape[0])


def _rows(self: Tracer) -> Iterator[Array]:
    return (getitem(self, row) for row in range(_length(self)))


def _assign(self: Tracer, key: Any, value: Any) -> NoReturn:
    raise TracerError(f"{self} cannot be changed in place", "Write x = x.at[index].set(value).")


def reshape(self: Tracer, *shape: Any) -> Array:
    """The same elements in a new shape, as `x.reshape(2, -1)` or as `x.reshape((2, -1))`."""
    return _shapes.reshape(self, shape[0] if len(shape) == 1 else shape)


def transpose(self: Tracer, *axes: Any) -> Array:
    """Reorders the axes, as `x.transpose(1, 0)` or `x.transpose((1, 0))`. The default reverses."""
    return _shapes.transpose(self, axes[0] if len(axes) == 1 else axes or None)


def _ufunc_of_sizes(_: Any, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
    """NumPy's function of a varying size: a number, or an array in the dtype that NumPy gives."""
    if method != "__call__" or options or any(isinstance(x, Tracer) for x in inputs):
        traced = (operand(x) if isinstance(x, Symbolic) else x for x in inputs)
        return getattr(ufunc, method)(*traced, **options)
    if not any(np.ndim(x) for x in inputs if not isinstance(x, Symbolic)):
        numbers = tuple(x if isinstance(x, Symbolic) else np.asarray(x).item() for x in inputs)
        if ufunc.__name__ in _OPERATOR_OF:
            return getattr(operator, f"__{_OPERATOR_OF[ufunc.__name__]}__")(*numbers)
        return Formula(ufunc, numbers)
    kinds = [x.kind if isinstance(x, Symbolic) else np.asarray(x).dtype for x in inputs]
    kinds = [np.dtype(kind) if kind not in (int, float, complex) else kind for kind in kinds]
    resolved = ufunc.resolve_dtypes((*kinds, *[None] * ufunc.nout))
    return ufunc(*map(operand, inputs, resolved))


def install(namespace: ModuleType) -> None:
    functions = vars(namespace)

    def counterpart(owner: str, name: str, args: Any, options: dict[str, Any]) -> Array:
        """Runs our function in place of NumPy's."""
        module = {"numpy.linalg": namespace.linalg, "numpy.fft": namespace.fft}.get(
            owner, namespace
        )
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
            name = _UFUNC_METHODS.get(f"{name}.{method}", f"{name}.{method}")
            options = {"axis": 0, **options}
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
        "__copy__": lambda self: self,  # It never changes.
        "__deepcopy__": lambda self, memo: self,
        "__reduce_ex__": lambda self, _: refuse_concrete(self, "pickle", "Use copy.deepcopy."),
        "__getitem__": getitem,
        "at": property(functions["at"]),
        "copy": functions["positive"],
        "real": property(functions["real"]),
        "imag": property(functions["imag"]),
        "__setitem__": _assign,
        "__len__": _length,
        "__iter__": _rows,
        "__hash__": None,
        "T": property(_shapes.transpose, doc="The array with its axes in reverse order."),
        "mT": property(functions["matrix_transpose"]),
        "flatten": functions["ravel"],
        "reshape": reshape,
        "transpose": transpose,
    }
    for special, name in _BINARY_OPERATORS.items():
        members[f"__{special}__"] = functions[name]
        members[f"__r{special}__"] = _reflected(functions[name])
    members.update({f"__{op}__": functions[name] for op, name in _OTHER_OPERATORS.items()})
    members.update({name: functions[name] for name in _METHODS})
    for name, member in members.items():
        setattr(Tracer, name, member)
    Symbolic.__array_ufunc__ = _ufunc_of_sizes  # type: ignore[attr-defined]
