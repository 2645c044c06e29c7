"""`named_scope` and `full_precision`, which mark the ops traced within them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, overload

from staged.errors import ArgumentError
from staged.ir.scope import FULL_PRECISION, Scope
from staged.ir.tracing import enter_scope, leave_scope

_Params = ParamSpec("_Params")
_Result = TypeVar("_Result")


class _Marker:
    """A context manager and a decorator. Outside a trace it does nothing."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope

    def __enter__(self) -> None:
        enter_scope(self._scope)

    def __exit__(self, *exception: object) -> None:
        leave_scope()

    @overload
    def __call__(self) -> _Marker: ...

    @overload
    def __call__(self, fn: Callable[_Params, _Result]) -> Callable[_Params, _Result]: ...

    def __call__(self, fn: Any = None) -> Any:
        if fn is None:
            return self
        if not callable(fn):
            raise ArgumentError(f"a scope decorates a function, not {fn!r}")

        @functools.wraps(fn, updated=())
        def within(*args: Any, **kwargs: Any) -> Any:
            with self:
                return fn(*args, **kwargs)

        return within


class _FullPrecision(_Marker):
    """Nothing that is traced within it is narrowed, and neither are its derivatives.

    Use it as a context manager or as a decorator, with or without `()`.
    """


full_precision = _FullPrecision(Scope(decision=FULL_PRECISION))


def named_scope(name: str) -> _Marker:
    """Names the ops within it, for a `Policy` and for `precision_report`.

    Use it as a context manager or as a decorator. Scopes nest, as does a name with "/" in it.
    """
    if not isinstance(name, str) or not all(name.split("/")):
        raise ArgumentError(f"a scope's name must be a string with no empty part, got {name!r}")
    return _Marker(Scope(tuple(name.split("/"))))
