"""Numbers that follow from varying sizes and are not sizes, such as `n ** -0.5` or `n > 8`."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

from staged.ir.sizes.asking import asked, is_user_asking


def _lazy(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: Symbolic, *others: Any) -> Any:
        if not all(isinstance(other, int | float | complex | Symbolic) for other in others):
            return NotImplemented
        return Formula(function, (*others, self) if reflected else (self, *others))

    return method


def _concretely(function: Callable[..., Any], use: str) -> Callable[..., Any]:
    return lambda self, *others: function(self.concrete(use), *others)


def _reflected_concretely(function: Callable[..., Any], use: str) -> Callable[..., Any]:
    return lambda self, other: function(other, self.concrete(use))


class Symbolic:
    """Stands for a Python number while tracing. `staged.numpy` adds NumPy's ufunc protocol."""

    __slots__ = ()

    #: The type of the Python number that it would be at fixed shapes.
    kind: type

    def concrete(self, use: str) -> Any:
        """Its value in the call that is being traced. The sizes in it then stay fixed."""
        raise NotImplementedError

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance(x.shape[0], int)` takes the path that it takes at fixed shapes."""
        return self.kind if is_user_asking() else type(self)

    def __copy__(self) -> Symbolic:
        return self

    def __deepcopy__(self, memo: Any) -> Symbolic:
        return self

    __add__, __radd__ = _lazy(operator.add), _lazy(operator.add, True)
    __sub__, __rsub__ = _lazy(operator.sub), _lazy(operator.sub, True)
    __mul__, __rmul__ = _lazy(operator.mul), _lazy(operator.mul, True)
    __truediv__, __rtruediv__ = _lazy(operator.truediv), _lazy(operator.truediv, True)
    __floordiv__, __rfloordiv__ = _lazy(operator.floordiv), _lazy(operator.floordiv, True)
    __mod__, __rmod__ = _lazy(operator.mod), _lazy(operator.mod, True)
    __pow__, __rpow__ = _lazy(operator.pow), _lazy(operator.pow, True)
    __neg__, __pos__, __abs__ = _lazy(operator.neg), _lazy(operator.pos), _lazy(operator.abs)
    __lt__, __le__ = _lazy(operator.lt), _lazy(operator.le)
    __gt__, __ge__ = _lazy(operator.gt), _lazy(operator.ge)
    __eq__, __ne__ = _lazy(operator.eq), _lazy(operator.ne)

    __bool__ = _concretely(bool, "a Python condition")
    __int__, __float__ = _concretely(int, "int()"), _concretely(float, "float()")
    __round__, __trunc__ = _concretely(round, "round()"), _concretely(math.trunc, "trunc()")
    __floor__, __ceil__ = _concretely(math.floor, "floor()"), _concretely(math.ceil, "ceil()")
    __index__ = _concretely(operator.index, "a size or a Python index")
    __hash__ = _concretely(hash, "a dict or a set")
    __and__ = __rand__ = _concretely(operator.and_, "the operator &")
    __or__ = __ror__ = _concretely(operator.or_, "the operator |")
    __xor__ = __rxor__ = _concretely(operator.xor, "the operator ^")
    __lshift__ = _concretely(operator.lshift, "the operator <<")
    __rshift__ = _concretely(operator.rshift, "the operator >>")
    __rlshift__ = _reflected_concretely(operator.lshift, "the operator <<")
    __rrshift__ = _reflected_concretely(operator.rshift, "the operator >>")

    def __format__(self, spec: str) -> str:
        return format(self.concrete("a format"), spec) if spec else str(self)


_COMPARISONS = operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne


class Formula(Symbolic):
    """A function of sizes and Python numbers. It is computed in the dtype of the array it meets."""

    __slots__ = ("function", "kind", "operands")

    def __init__(self, function: Callable[..., Any], operands: tuple[Any, ...]) -> None:
        self.function, self.operands = function, operands
        samples = [x.kind(1) if isinstance(x, Symbolic) else x for x in operands]
        self.kind = bool if function in _COMPARISONS else type(function(*samples))

    def concrete(self, use: str) -> Any:
        values = [x.concrete(use) if isinstance(x, Symbolic) else x for x in self.operands]
        return self.function(*values)

    def _ratio(self) -> tuple[Any, int] | None:
        """The size and the positive integer of which it is the exact quotient, if it is one."""
        if len(self.operands) == 2 and hasattr(self.operands[0], "terms"):
            size, other = self.operands
            if self.function is operator.truediv and type(other) is int and other > 0:
                return size, other
        return None

    def __floor__(self) -> Any:
        ratio = self._ratio()
        return ratio[0] // ratio[1] if ratio else super().__floor__()

    def __ceil__(self) -> Any:
        ratio = self._ratio()
        return -(-ratio[0] // ratio[1]) if ratio else super().__ceil__()

    def __repr__(self) -> str:
        return f"{self.function.__name__}({', '.join(map(repr, self.operands))})"


def note_spelled(size: Symbolic) -> None:
    if asked.oracle is not None:
        asked.oracle.spelled(size)
