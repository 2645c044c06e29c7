"""The table from ONNX's ops to functions on the public interface."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from staged.errors import UnsupportedError
from staged.frontend import Array, computed_value, found_size, settled_value

_Function = TypeVar("_Function", bound=Callable[..., Any])
#: Parameters that are not attributes: the model's opset, the node's number of outputs, and a random
#: key, which takes the place of the attribute `seed`.
CONTEXT = ("opset", "outputs", "key")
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
    #: Whether it is arithmetic with products, whose operands are narrowed to a 16-bit file's dtype.
    multiplies: bool
    #: The positions of results that are float32 in their own right, even in such a file.
    statistics: Container[int]
    #: The positions of inputs whose values it only selects or moves into its results. Those that
    #: arithmetic has left in float32 stay so.
    moves: Container[int]
    #: Whether it converts its first input to another dtype.
    casts: bool
    #: Whether its first two inputs may be `Dequantised`, so that it can multiply their integers.
    takes_codes: bool
    #: The parameters of `CONTEXT` that it is given.
    context: frozenset[str]


OPS: dict[str, Op] = {}


def op(
    name: str,
    *,
    static: Sequence[int] = (),
    unread: Sequence[int] = (),
    widens: bool = False,
    multiplies: bool = False,
    statistics: Container[int] = (),
    moves: Container[int] = (),
    casts: bool = False,
    takes_codes: bool = False,
    names_own: Sequence[str] = (),
    passes_to: Callable[..., Any] = lambda: None,
) -> Callable[[_Function], _Function]:
    """A decorator that enters a function in the table as `name`. `Op` explains the options.

    A name such as "Clip-6" is for that version of the op alone.

    `passes_to` is the function that takes the attributes which the decorated one does not name.
    `names_own` are attributes that are spelt like a parameter of `CONTEXT`.
    """

    def register(function: _Function) -> _Function:
        names = tuple(n for its in (function, passes_to) for n in inspect.signature(its).parameters)
        names = (*names, *["seed"] * ("key" in inspect.signature(function).parameters))
        OPS[name] = Op(
            function,
            frozenset(names),
            (*static,),
            (*unread,),
            widens,
            multiplies,
            statistics,
            moves,
            casts,
            takes_codes,
            frozenset(CONTEXT).intersection(names).difference(names_own),
        )
        return function

    return register


class DataDependent(UnsupportedError):
    """A shape depends on data where none may. `If` and `Loop` catch this, to try another form."""


STATIC_HINT = (
    "A size may depend on data in a model that is passed to staged.compile, but not within "
    "a Scan or a Loop that ends on data, under grad or vmap, or in an export."
)


def static(value: Array, reads_arguments: bool = True) -> Any:
    """`value` as a number, a size or a list. Arguments that it reads join the signature."""
    if (known := computed_value(value, reads_arguments)) is None:
        raise DataDependent("a shape or an axis here depends on data", STATIC_HINT)
    return known.tolist()


def counted(count: Array, limit: int | None = None) -> int:
    """The size that an integer scalar is, which is not negative, and at most any `limit`."""
    if (size := found_size(count, limit)) is None:
        raise DataDependent("the shape of this result depends on data", STATIC_HINT)
    return size


def length(count: Array, limit: int | None = None) -> int:
    """As `counted`, for one that may follow from short arguments, which an export then keeps."""
    known = settled_value(count)
    size: int = counted(count, limit) if known is None else known.item()
    return size


def one(value: Any) -> Any:
    """A static scalar, which exporters also write as a vector of one."""
    while isinstance(value, list):
        (value,) = value
    return value


def optional(inputs: Sequence[Any], count: int) -> list[Any]:
    """A node's first `count` inputs, with None for those that it leaves out."""
    return [*inputs, *[None] * count][:count]


def several(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def choice(attribute: str, value: Any, meanings: dict[Any, Any]) -> Any:
    if value not in meanings:
        raise UnsupportedError(f"{attribute}={value!r} is not supported")
    return meanings[value]
