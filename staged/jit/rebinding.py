"""Notices when a variable or an attribute that a traced function may read is rebound."""

from __future__ import annotations

import types
import weakref
from collections.abc import Sequence
from typing import Any

from staged.jit.reach import Reach
from staged.pytrees.leaves import static_key
from staged.pytrees.objects import attributes_of, has_attributes, items_of, keeps_books

_UNBOUND = object()
_VALUES = (bool, int, float, str, bytes)
_DEEPEST_CONTAINER = 8


class _Cell:
    """A closure variable, read as a dictionary of globals is."""

    def __init__(self, cell: types.CellType) -> None:
        self._cell = cell

    def get(self, name: str, default: Any) -> Any:
        try:
            return self._cell.cell_contents
        except ValueError:
            return default


class _Attributes:
    """An instance's attributes or slots, read likewise. It holds the instance weakly."""

    def __init__(self, owner: Any) -> None:
        is_weak = type(owner).__weakrefoffset__
        self._owner = weakref.ref(owner) if is_weak else lambda: owner
        self._has_slots = _has_slots(owner)

    def get(self, name: str, default: Any) -> Any:
        if (owner := self._owner()) is None:
            return default
        return (attributes_of(owner) if self._has_slots else owner.__dict__).get(name, default)


class _Weak:
    """An attribute's value that may lead back to the instance, and so is held weakly too."""

    def __init__(self, value: Any, items: list[Any] | None) -> None:
        self._kind, self.items = type(value), items
        self._value = weakref.ref(value) if items is None else None

    @staticmethod
    def where_needed(value: Any, depth: int = 0) -> Any:
        kind = type(value)
        if (items := items_of(value)) is not None and depth < _DEEPEST_CONTAINER:
            held = [_Weak.where_needed(item, depth + 1) for item in items]
            return _Weak(value, held) if _Weak in map(type, held) else value
        is_needed = kind.__weakrefoffset__ and has_attributes(kind) and not keeps_books(kind)
        return _Weak(value, None) if is_needed else value

    def matches(self, now: Any) -> bool:
        if self._value is not None:
            return self._value() is now is not None
        items, held = list(items_of(now) or ()), self.items or ()
        is_alike = type(now) is self._kind and len(items) == len(held)
        return is_alike and all(map(_is_equal, items, held))


class Bindings:
    """What the variables are bound to that `function` may read, given these `passed` objects.

    With `weakly`, it keeps no instance alive, and takes longer to check.
    """

    def __init__(self, function: Any, passed: Sequence[Any], weakly: bool) -> None:
        reach = Reach(function, passed)
        self._assigned, self._keys = reach.assigned, list(reach.variables)
        #: Where each variable lives, its name, and its value.
        self._variables = [
            _read(_space(owner, weakly), name) for (_, name), owner in reach.variables.items()
        ]

    def rebound(self) -> str | None:
        """The name of a variable that has another value by now."""
        for space, name, value in self._variables:
            if (now := space.get(name, _UNBOUND)) is not value and not _is_equal(now, value):
                return name
        return None

    def recall(self, earlier: Bindings) -> None:
        """Takes the values from before the trace: another thread may have rebound one since."""
        known = dict(zip(earlier._keys, earlier._variables, strict=True))
        for at, key in enumerate(self._keys):
            if key in known and (value := known[key][2]) is not _UNBOUND:
                is_container = type(value) is _Weak and value.items is not None
                self._variables[at] = self._variables[at] if is_container else known[key]

    def accept_own_assignments(self) -> None:
        """After a trace: a function that counts its traces must not cause the next one."""
        self._variables = [
            _read(space, name) if name in self._assigned else (space, name, value)
            for space, name, value in self._variables
        ]


def _has_slots(owner: Any) -> bool:
    return any(vars(kind).get("__slots__") for kind in type(owner).__mro__)


def _space(owner: Any, weakly: bool) -> Any:
    kind = type(owner)
    if kind is types.CellType:
        return _Cell(owner)
    if kind is dict:
        return owner
    is_direct = issubclass(kind, type) or not (weakly or _has_slots(owner))
    return vars(owner) if is_direct else _Attributes(owner)


def _read(space: Any, name: str) -> tuple[Any, str, Any]:
    value = space.get(name, _UNBOUND)
    return space, name, _Weak.where_needed(value) if type(space) is _Attributes else value


def _is_equal(now: Any, value: Any) -> bool:
    if type(value) is _Weak:
        return value.matches(now)
    are_values = type(now) in _VALUES and type(value) in _VALUES
    return now is value or (are_values and static_key(now, "") == static_key(value, ""))
