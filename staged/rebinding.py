"""Notices when a global or a closure variable that a traced function names is rebound."""

from __future__ import annotations

import dis
import functools
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator
from typing import Any

from staged.leaves import static_key

_UNBOUND = object()
#: Their globals are not expected to change, and following them would slow every call.
_LIBRARIES = ("staged", *sys.stdlib_module_names)
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("purelib", "platlib", "stdlib")})
_VALUES = (bool, int, float, str, bytes)


class _Cell:
    """A closure variable, read as a dictionary of globals is."""

    def __init__(self, cell: types.CellType) -> None:
        self._cell = cell

    def get(self, name: str, default: Any) -> Any:
        try:
            return self._cell.cell_contents
        except ValueError:
            return default


class Bindings:
    """What some functions' variables are bound to now, and those of the functions they name."""

    def __init__(self, functions: Iterable[Any]) -> None:
        #: Where each variable lives, its name, and its value.
        self._variables: list[tuple[Any, str, Any]] = []
        self._assigned: set[str] = set()
        roots = (function for root in functions for function in _functions_in(root))
        pending = [function for function in roots if _package(function.__globals__) != "staged"]
        homes = {_package(function.__globals__) for function in pending}
        seen: set[object] = set(pending)
        while pending:
            for key, space, name in self._named_by(pending.pop(), homes):
                if (key, name) in seen:
                    continue
                seen.add((key, name))
                self._variables.append((space, name, value := space.get(name, _UNBOUND)))
                for function in _functions_in(value):
                    if function not in seen and _is_users(function.__globals__, homes):
                        seen.add(function)
                        pending.append(function)

    def _named_by(
        self, function: types.FunctionType, homes: set[str]
    ) -> Iterator[tuple[int, Any, str]]:
        """Each variable's home, with that home's identity, and its name."""
        read, attributes, assigned = _names(function.__code__)
        self._assigned.update(assigned)
        cells = zip(function.__closure__ or (), function.__code__.co_freevars, strict=True)
        own: list[tuple[int, Any, str]] = [(id(cell), _Cell(cell), name) for cell, name in cells]
        own += [(id(function.__globals__), function.__globals__, name) for name in read]
        yield from own
        for value in [space.get(name, None) for _, space, name in own]:
            if type(value) is types.ModuleType and _is_users(space := vars(value), homes):
                yield from ((id(space), space, name) for name in attributes if name in space)

    def rebound(self) -> str | None:
        """The name of a variable that has another value by now."""
        for space, name, value in self._variables:
            if (now := space.get(name, _UNBOUND)) is not value and not _is_equal(now, value):
                return name
        return None

    def accept_own_assignments(self) -> None:
        """After a trace: a function that counts its traces must not cause the next one."""
        self._variables = [
            (space, name, space.get(name, _UNBOUND) if name in self._assigned else value)
            for space, name, value in self._variables
        ]


def _is_equal(now: Any, value: Any) -> bool:
    are_values = type(now) in _VALUES and type(value) in _VALUES
    return are_values and static_key(now, "") == static_key(value, "")


@functools.lru_cache(maxsize=512)
def _names(code: types.CodeType) -> tuple[list[str], list[str], list[str]]:
    """The globals and the attributes that it reads, and the outer variables that it assigns."""
    read, attributes, assigned, pending = [], [], [], [code]
    while pending:
        inner = pending.pop()
        pending += [value for value in inner.co_consts if isinstance(value, types.CodeType)]
        for instruction in dis.get_instructions(inner):
            operation, name = instruction.opname, instruction.argval
            if operation in ("LOAD_GLOBAL", "LOAD_NAME"):
                read.append(name)
            elif operation in ("LOAD_ATTR", "LOAD_METHOD"):
                attributes.append(name)
            elif operation == "STORE_GLOBAL" or (
                operation == "STORE_DEREF" and name in code.co_freevars
            ):
                assigned.append(name)
    return read, attributes, assigned


def _functions_in(value: Any) -> Iterator[types.FunctionType]:
    """The Python functions that calling `value` enters first."""
    for _ in range(100):  # A wrapper may wrap itself.
        kind = type(value)  # Not `isinstance`, which a lazy proxy would answer by loading.
        if kind is types.FunctionType:
            yield value
            value = getattr(value, "__wrapped__", None)
        elif kind is types.MethodType:
            value = value.__func__
        elif issubclass(kind, functools.partial):
            for bound in (*value.args, *value.keywords.values()):
                yield from _functions_in(bound) if callable(bound) else ()
            value = value.func
        elif not callable(value) or issubclass(kind, type):
            return
        else:
            wrapped = vars(value).get("__wrapped__") if kind.__dictoffset__ else None
            value = kind.__call__ if wrapped is None else wrapped
            if type(value) is types.WrapperDescriptorType:
                return


def _package(space: dict[str, Any]) -> str:
    return str(space.get("__name__")).partition(".")[0]


def _is_users(space: dict[str, Any], homes: set[str]) -> bool:
    package, file = _package(space), str(space.get("__file__"))
    return package in homes or not (package in _LIBRARIES or file.startswith(_INSTALLED))
