"""The table from ONNX's ops to functions on the public interface."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from staged.errors import UnsupportedError
from staged.frontend import LONGEST_ARGUMENT, Array, static_value

_Function = TypeVar("_Function", bound=Callable[..., Any])
#: Parameters that are not attributes: the model's opset, and the node's number of outputs.
CONTEXT = ("opset", "outputs")
EVERY_INPUT = range(sys.maxsize)


@dataclass(frozen=True)
class Op:
    """A row of the table. `function` takes a node's inputs by position and its attributes by name.

    Where a later opset turned an attribute into an input, one parameter serves for both.
    """

    function: Callable[..., Any]
    #: The names of the function's parameters, which are the attributes that it supports.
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
    #: The positions of inputs whose values it only selects or moves into its results. Those that
    #: arithmetic has left in float32 stay so.
    moves: Container[int]
    #: Whether it converts its first input to another dtype.
    casts: bool
    #: Whether its first two inputs may be `Dequantised`, so that it can multiply their integers.
    takes_codes: bool


OPS: dict[str, Op] = {}


def op(
    name: str,
    *,
    static: Sequence[int] = (),
    unread: Sequence[int] = (),
    widens: bool = False,
    accumulates: bool = False,
    moves: Container[int] = (),
    casts: bool = False,
    takes_codes: bool = False,
    passes_to: Callable[..., Any] = lambda: None,
) -> Callable[[_Function], _Function]:
    """A decorator that enters a function in the table as `name`. `Op` explains the options.

    `passes_to` is the function that takes the attributes which the decorated one does not name.
    """

    def register(function: _Function) -> _Function:
        names = (n for its in (function, passes_to) for n in inspect.signature(its).parameters)
        OPS[name] = Op(
            function,
            frozenset(names),
            (*static,),
            (*unread,),
            widens,
            accumulates,
            moves,
            casts,
            takes_codes,
        )
        return function

    return register


class DataDependent(UnsupportedError):
    """A shape or a trip count depends on data. `Loop` catches this, to try another form."""


STATIC_HINT = (
    "Shapes are fixed while tracing. They may follow from other shapes, from constants, and from "
    f"inputs that are scalars or vectors of up to {LONGEST_ARGUMENT} numbers."
)


def static(value: Array) -> Any:
    """`value` as a number, a size or a list. Arguments that it follows from join the signature."""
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
