"""What a node remembers of its surroundings, for the precision rule."""

from __future__ import annotations

from typing import NamedTuple

from staged.ir import dtypes
from staged.ir.dtypes import DType


class Decision(NamedTuple):
    """The dtype that a node's operands are to have."""

    dtype: DType
    reason: str
    site: str = ""

    @property
    def narrows(self) -> bool:
        return self.dtype is not None and dtypes.is_narrow(self.dtype)


FULL_PRECISION = Decision(dtypes.FLOAT32, "full_precision")


class Scope(NamedTuple):
    """Relative to the node's own graph: that of a nested graph starts from nothing."""

    names: tuple[str, ...] = ()
    decision: Decision | None = None

    def around(self, inner: Scope) -> Scope:
        """The inner decision stands, except that nothing is narrowed within `full_precision`."""
        if self is OUTERMOST:
            return inner
        decision = self.decision if self.decision == FULL_PRECISION else inner.decision
        return Scope(self.names + inner.names, decision or self.decision)

    def for_derivatives(self) -> Scope:
        """Tangents and cotangents have scales of their own, so a narrowing is not inherited."""
        return Scope(self.names) if self.decision and self.decision.narrows else self

    def __str__(self) -> str:
        dtype = f"in {dtypes.name(self.decision.dtype)}" if self.decision else ""
        return " ".join(filter(None, ["/".join(self.names), dtype]))


OUTERMOST = Scope()
