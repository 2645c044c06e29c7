"""The record that holds everything the compiler knows about one primitive."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol

import numpy as np

from staged.errors import InternalError, ShapeError
from staged.ir.dtypes import NDArray, Shape
from staged.ir.index import Axis, Coords
from staged.ir.scalar import Expr
from staged.ir.sizes import most
from staged.ir.tensor_type import TensorType

_MOST_AXES = 64  # NumPy's limit.
_MOST_ELEMENTS = 2**56  # So that every byte offset fits in 64 bits.
#: Every primitive, by the name that a stored graph refers to it by.
PRIMITIVES: dict[str, Primitive] = {}


class Kind(enum.Enum):
    """What passes need to know about a primitive, so that none has to list them by name."""

    CONSTANT = "has no operands"
    ELEMENTWISE = "combines the elements at one position; scalar operands apply everywhere"
    VIEW = "picks elements of its operands without arithmetic"
    REDUCTION = "combines elements along axes"
    LINE = "computes a whole line along an axis at once, as a sort does"
    MIXING = "combines the elements within each block of the last axis"
    CONTRACTION = "sums products of two operands"
    UPDATE = "changes some elements of its first operand"
    COMPOUND = "is an algorithm, which lowering writes out in other primitives"
    EFFECT = "has no result, and runs for the sake of what it prints"
    CALL = "runs nested graphs"
    CONTROL = "marks a loop or a branch whose nested graphs have been inlined"


class Role(enum.Enum):
    """Which operands of a contraction vary along a factor of its result."""

    BATCH = "both"
    ROW = "the left"
    COLUMN = "the right"


class Element(Protocol):
    """The element of a result that an index rule is asked to define."""

    @property
    def coords(self) -> Coords: ...

    @property
    def type(self) -> TensorType: ...

    def reduction_axes(self, shape: Shape) -> Sequence[Axis]:
        """Axes to reduce over, one for each entry of `shape`."""

    def lookup_axis(self, size: int) -> Axis:
        """An axis to be bound to a run-time value."""


@dataclass(frozen=True)
class Operand:
    """An operand as an index rule sees it: a function from coordinates to an expression."""

    type: TensorType
    at: Callable[[Coords], Expr]


def no_meaning(*args: Any, **params: Any) -> NoReturn:
    """The `evaluate` rule of primitives that only lowering introduces, which are never run."""
    raise InternalError("a primitive that has no meaning of its own was interpreted")


@dataclass(frozen=True, eq=False, repr=False)
class Primitive:
    """One operation of the graph IR, with all of its rules.

    Every rule takes the node's params as keywords, after the arguments shown here.

    Params are hashable and known while tracing. A param that is a `Graph` is a nested graph,
    which the printer, the verifier and the passes enter by themselves. Whatever is known only
    at run time, such as a loop's bound, is an operand. Derivatives and batching of calls
    transform their nested graphs, and so are in `staged.transforms`.
    """

    name: str
    kind: Kind
    #: (*operand types) -> the result's type. Raises the error that the user sees.
    infer: Callable[..., Any]
    #: (*arrays) -> the result, computed by NumPy. This defines the meaning.
    evaluate: Callable[..., Any]
    #: (element, *operands) -> an expression for that element. An update's element
    #: is one of its last operand. None for calls.
    index: Callable[..., Expr] | None = None
    #: Whether `infer` and `evaluate` return a sequence.
    several_results: bool = False
    #: Roughly the instructions that one element takes; fusion recomputes only what is cheap.
    cost: int = 1
    #: Whether a view keeps every element of its first operand, and has only scalars besides.
    keeps_all: bool = False
    #: For a one-to-one view: (operand coords, operand type) -> that element's coords in the result.
    place: Callable[..., Coords] | None = None
    #: For a contraction: (*operand types) -> its result's shape as (size, role) factors.
    factors: Callable[..., Sequence[tuple[int, Role]]] | None = None
    #: (xp, position, tangent, result, *operands) -> what the tangent of the operand at `position`
    #: adds to the result's. `xp` is `staged.numpy`. None where the derivative is zero, and for
    #: an update, whose one rule takes all the tangents. With several results, `result` is a list,
    #: and so is what it returns.
    derivative: Callable[..., Any] | None = None
    #: (xp, position, cotangent, result, *operands) -> the cotangent of the operand at `position`.
    #: Without it, `derivative` is transposed.
    pullback: Callable[..., Any] | None = None
    #: (xp, batched, *operands) -> the result, with a batch axis first. `batched` says which
    #: operands have one.
    batching: Callable[..., Any] | None = None
    #: Whether it must run where it stands, at every call: never folded, prepared or hoisted.
    pinned: bool = False

    def __post_init__(self) -> None:
        if PRIMITIVES.setdefault(self.name, self) is not self:
            raise InternalError(f"two primitives are named {self.name}")

    def result_types(
        self, types: Sequence[TensorType], params: Mapping[str, Any]
    ) -> tuple[TensorType, ...]:
        inferred = self.infer(*types, **params)
        results = tuple(inferred) if self.several_results else (inferred,)
        for type in results:
            largest = math.prod(filter(None, map(most, type.shape)))
            if len(type.shape) > _MOST_AXES or largest > _MOST_ELEMENTS:
                raise ShapeError(
                    f"{self.name} would give {type}, which is too large",
                    f"An array has at most {_MOST_AXES} axes and 2^56 elements.",
                )
        return results

    def run(self, arrays: Sequence[NDArray], params: Mapping[str, Any]) -> list[NDArray]:
        with np.errstate(all="ignore"):
            results = self.evaluate(*arrays, **params)
        return [np.asarray(result) for result in (results if self.several_results else [results])]

    def __repr__(self) -> str:
        return self.name
