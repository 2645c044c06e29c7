"""Looks inside users' objects, without running any of their code."""

from __future__ import annotations

import collections
import enum
import functools
import types
from collections.abc import Iterable
from typing import Any

import numpy as np

#: Values that never change, and hold no others.
ATOMS = (type(None), int, float, complex, str, bytes, np.number, np.bool_, np.dtype, enum.Enum)
#: These packages' objects keep books in their attributes, which no result depends on.
_BOOKKEEPERS = frozenset(
    ["_io", "asyncio", "concurrent", "logging", "multiprocessing", "pathlib", "queue", "staged",
     "tempfile", "threading", "unittest", "weakref"]
)  # fmt: skip
_FIXED = (*ATOMS, types.FunctionType, types.BuiltinFunctionType, np.ufunc, type, types.ModuleType)
_DEEPEST_TUPLE = 8
_SEQUENCES = list, tuple, set, frozenset, collections.deque


def package_of(module: Any) -> str:
    return str(module).partition(".")[0]


def keeps_books(kind: type) -> bool:
    is_record = hasattr(kind, "__dataclass_fields__")
    return package_of(kind.__module__) in _BOOKKEEPERS and not is_record


def is_fixed(value: Any, depth: int = 0) -> bool:
    """Whether it has no state: an atom, a function, a class, a module, or a tuple of those."""
    if type(value) is tuple:
        return depth < _DEEPEST_TUPLE and all(is_fixed(item, depth + 1) for item in value)
    return issubclass(type(value), _FIXED)


def has_attributes(kind: type) -> bool:
    return bool(kind.__dictoffset__ or getattr(kind, "__slots__", ()))


def attributes_of(value: Any) -> dict[str, Any]:
    """An instance's own attributes, from its `__dict__` and its slots."""
    state: Any = object.__getstate__(value) if has_attributes(type(value)) else None
    return {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else state or {}


def wrapped_by(value: Any) -> Any:
    return attributes_of(value).get("__wrapped__")


def rules_of(value: Any) -> Any:
    """The functions that a `custom_jvp` or a `custom_vjp` is differentiated by."""
    return attributes_of(value).get("_rules")


def items_of(value: Any) -> Iterable[Any] | None:
    """What a container or one of Python's wrappers of a function holds. None for anything else."""
    kind = type(value)  # Not `isinstance`, which a lazy proxy would answer by loading.
    if kind in _SEQUENCES:
        return list(value)
    if issubclass(kind, dict):
        pairs = collections.OrderedDict if issubclass(kind, collections.OrderedDict) else dict
        return [part for pair in list(pairs.items(value)) for part in pair]
    if issubclass(kind, _SEQUENCES):
        return list(next(base for base in _SEQUENCES if issubclass(kind, base)).__iter__(value))
    if kind is types.MappingProxyType:
        return [part for pair in value.items() for part in pair]
    if kind is types.MethodType:
        return value.__func__, value.__self__
    if issubclass(kind, functools.partial):
        return value.func, value.args, value.keywords
    if issubclass(kind, property):
        return [value.fget]
    if issubclass(kind, staticmethod | classmethod):
        return [value.__func__]
    if kind is slice:
        return value.start, value.stop, value.step
    if issubclass(kind, np.ndarray) and value.dtype.hasobject:
        return np.asarray(value).ravel().tolist()  # type: ignore[no-any-return]
    return None
