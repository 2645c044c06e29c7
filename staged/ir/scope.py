"""What a node remembers of its surroundings, for the precision rule."""

from __future__ import annotations

from typing import NamedTuple

from staged.ir import dtypes
from staged.ir.dtypes import DType


class Decision(NamedTuple):
    """The precision rule's choice for a node: the dtype that its operands are to have, and why."""

    dtype: DType
    reason: str
    site: str = ""
    #: Whether each row of its operands is scaled into range by a power of two, at every call.
    scales: bool = False
    #: For a product that was written in 16 bits, whether the guard checks its result's rounding.
    watches_result: bool = False
    #: If not 0, the operand at the position `weights` is rounded to integers of this many bits.
    #: `dtype` then serves only if that operand turns out not to be frozen.
    bits: int = 0
    weights: int = 1
    #: Whether those weights are a table's too, and so must be stored as a table is.
    shares_table: bool = False

    @property
    def rung(self) -> str:
        """Its place on the ladder, by the name that a policy gives that."""
        return f"int{self.bits}" if self.bits else dtypes.name(self.dtype)

    @property
    def narrows(self) -> bool:
        return self.dtype is not None and dtypes.is_narrow(self.dtype)


FULL_PRECISION = Decision(dtypes.FLOAT32, "full_precision")
#: The reason of the products in a file that is in 16 bits. A policy may widen or quantise them.
AS_STORED = "the file's dtype"
#: The reason of an op that changes nothing, and is there for the guard to check a file's rounding.
ROUNDED_AS_STORED = "rounded to the file's dtype"


class Scope(NamedTuple):
    """The `named_scope`s around a node, and its precision if that has been decided.

    It is relative to the node's own graph: the scopes in a nested graph start from nothing.
    """

    names: tuple[str, ...] = ()
    decision: Decision | None = None

    def around(self, inner: Scope) -> Scope:
        """`inner` nested in this scope. Its decision wins, unless this one is `full_precision`."""
        if self is OUTERMOST:
            return inner
        decision = self.decision if self.decision == FULL_PRECISION else inner.decision
        return Scope(self.names + inner.names, decision or self.decision)

    def for_derivatives(self) -> Scope:
        """This scope without a narrowing, since derivatives have magnitudes of their own."""
        return Scope(self.names) if self.decision and self.decision.narrows else self

    def __str__(self) -> str:
        dtype = f"in {dtypes.name(self.decision.dtype)}" if self.decision else ""
        return " ".join(filter(None, ["/".join(self.names), dtype]))


OUTERMOST = Scope()
