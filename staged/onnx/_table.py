"""The table from ONNX's ops to functions on the public interface."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from staged.errors import UnsupportedError
from staged.frontend import LONGEST_ARGUMENT, Array, static_value

_Function = TypeVar("_Function", bound=Callable[..., Any])
#: A function that has one of these parameters is given it.
CONTEXT = ("opset", "outputs")


@dataclass(frozen=True)
class Op:
    """`function` takes the inputs by position and the attributes by name.

    Where a later opset turned an attribute into an input, one parameter serves for both.
    """

    function: Callable[..., Any]
    #: The names that it takes.
    parameters: frozenset[str]
    #: The positions of inputs that decide shapes. They arrive as Python numbers or lists,
    #: unless they are also `unread`.
    static: tuple[int, ...]
    #: The positions of inputs of which only the type matters.
    unread: tuple[int, ...]
    #: Whether it is arithmetic, which takes float16 and bfloat16 in float32.
    widens: bool
    #: Whether it is a product, which is arithmetic but takes a matrix of weights as it is.
    accumulates: bool


OPS: dict[str, Op] = {}


def op(
    name: str,
    *,
    static: Sequence[int] = (),
    unread: Sequence[int] = (),
    widens: bool = False,
    accumulates: bool = False,
    passes_to: Callable[..., Any] = lambda: None,
) -> Callable[[_Function], _Function]:
    """`passes_to` is the function that takes the attributes which this one does not name."""

    def register(function: _Function) -> _Function:
        names = (n for its in (function, passes_to) for n in inspect.signature(its).parameters)
        OPS[name] = Op(function, frozenset(names), (*static,), (*unread,), widens, accumulates)
        return function

    return register


class DataDependent(UnsupportedError):
    """A loop that meets this can still try another form."""


STATIC_HINT = (
    "Shapes are fixed while tracing. They may follow from other shapes, from constants, and from "
    f"inputs that are scalars or vectors of up to {LONGEST_ARGUMENT} numbers."
)


def static(value: Array) -> Any:
    if (known := static_value(value)) is None:
        raise DataDependent("a shape or an axis here depends on data", STATIC_HINT)
    return known.tolist()


def one(value: Any) -> Any:
    """A static scalar, which exporters also write as a vector of one."""
    while isinstance(value, list):
        (value,) = value
    return value


def several(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def choice(attribute: str, value: Any, meanings: dict[Any, Any]) -> Any:
    if value not in meanings:
        raise UnsupportedError(f"{attribute}={value!r} is not supported")
    return meanings[value]
