"""Gets a decorated function through pickle, which finds functions by their names.

A decorator has taken that name. What a script defines must also travel by value under cloudpickle,
as the script is not there on a Dask worker.
"""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable
from typing import Any


def _is_named(value: Any) -> bool:
    module = sys.modules.get(getattr(value, "__module__", None) or "")
    path = str(getattr(value, "__qualname__", "?")).split(".")
    return functools.reduce(lambda found, name: getattr(found, name, None), path, module) is value


def importable_name(value: Any) -> str | None:
    is_importable = _is_named(value) and value.__module__ not in ("__main__", "__mp_main__")
    return value.__qualname__ if is_importable else None


def reachable(function: Callable[..., Any], decorated: Any, attribute: str) -> Callable[..., Any]:
    """`function`, under a name that leads to it once it is that attribute of `decorated`."""
    if not (isinstance(function, types.FunctionType) and _is_named(decorated)):
        return function
    twin = types.FunctionType(
        function.__code__,
        function.__globals__,
        function.__name__,
        function.__defaults__,
        function.__closure__,
    )
    twin.__module__, twin.__doc__ = function.__module__, function.__doc__
    twin.__kwdefaults__ = function.__kwdefaults__
    twin.__qualname__ = f"{decorated.__qualname__}.{attribute}"
    return twin
