"""The state of the Python objects among a call's arguments, to compare with a later call's.

A trace reads such an object as plain Python does, so its graph holds for that state alone.
"""

from __future__ import annotations

import array
import contextlib
import copy
import types
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from staged.ir.tracing import Tracer, is_snapshot
from staged.pytrees.leaves import static_key
from staged.pytrees.objects import (
    ATOMS,
    attributes_of,
    has_attributes,
    is_fixed,
    items_of,
    keeps_books,
    wrapped_by,
)
from staged.support.host import check_memory

_COMMON = frozenset([type(None), bool, int, str])


class _Same:
    """Equals only another that holds the very same object."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return type(other) is _Same and other.value is self.value


def _identity(value: Any) -> Any:
    """A key for an object that equals only itself. If it can, it lets that object die."""
    return weakref.ref(value) if type(value).__weakrefoffset__ else value


def object_key(value: Any, name: str) -> tuple[Hashable, Hashable]:
    """A static value's part of a signature, and what tells it from other instances of its class."""
    kind: Any = type(value)
    if has_attributes(kind) and not is_fixed(value) and not issubclass(kind, tuple):
        if kind.__eq__ is object.__eq__ and kind.__hash__ is object.__hash__:
            return kind, _identity(value)
        try:
            hash(value)
        except TypeError:  # An id may be taken again, but the states must match too.
            return kind, id(value)
    return static_key(value, name), None


class State:
    """All that can be reached from some objects through attributes and containers."""

    def __init__(self, objects: Sequence[Any]) -> None:
        self._lives = [weakref.ref(x) for x in objects if type(x).__weakrefoffset__]
        self._description: list[Any] = []
        #: The bytes of each array that can be written to: a view of them, or in a snapshot a copy.
        self._contents: list[Any] = []
        # It keeps what it numbers, or a temporary's id could be taken by the next.
        numbers: dict[int, tuple[int, Any]] = {}
        pending = list(objects)
        while pending:
            kind = type(value := pending.pop())
            if kind in _COMMON:
                self._description += kind, value
            elif issubclass(kind, ATOMS):
                self._description += static_key(value, "")
            elif id(value) in numbers:
                self._description += "again", numbers[id(value)][0]
            else:
                numbers[id(value)] = len(numbers), value
                parts = self._describe(value, kind)
                self._description += kind, len(parts)
                pending += parts

    def _describe(self, value: Any, kind: type) -> list[Any]:
        """Records what is particular to `value`, and returns what it holds."""
        if kind is Tracer:  # An earlier trace has left it there, and it has no value.
            return []
        if kind is types.FunctionType or issubclass(kind, type | types.ModuleType):
            self._description.append(_identity(value))  # `Bindings` watches their variables.
            return []
        items = items_of(value)
        if items is None and (found := _as_array(value, kind)) is not None:
            self._describe_array(found)
            if not issubclass(kind, np.ndarray):
                return []
        elif keeps_books(kind) or (items is None and not has_attributes(kind)):
            self._description.append(value if kind.__hash__ is not None else _Same(value))
            return [wrapped_by(value)]
        elif kind.__eq__ is object.__eq__:
            self._description.append(_identity(value))
        attributes = attributes_of(value)
        self._description += attributes
        return [*(items or ()), *attributes.values()]

    def _describe_array(self, x: Any) -> None:
        if is_snapshot(x) or (isinstance(x, np.memmap) and x.mode == "r"):
            self._description.append(_Same(x))
            return
        self._description += x.shape, x.strides, x.dtype
        if 0 in x.strides:  # A broadcast holds less than it shows.
            x = x[tuple(slice(None if stride else 1) for stride in x.strides)]
        self._contents.append(np.asarray(x).ravel("K").view(np.uint8).data)

    def snapshot(self) -> State:
        """This state with its own copy of the arrays, to keep."""
        check_memory(sum(map(len, self._contents)), "a copy of an argument's attributes")
        kept = copy.copy(self)
        kept._contents = list(map(bytearray, self._contents))  # It compares by `memcmp`.
        return kept

    def matches(self, now: State) -> bool:
        return self._description == now._description and self._contents == now._contents

    @property
    def is_orphaned(self) -> bool:
        """Whether one of its objects has died, and so can never be passed again."""
        return any(life() is None for life in self._lives)


def _as_array(value: Any, kind: type) -> Any:
    """None unless it is an array in memory. One that is lazy or in a file is not read."""
    if issubclass(kind, np.ndarray):
        return value
    is_foreign = hasattr(kind, "__dlpack__") or hasattr(kind, "to_numpy")
    if (is_foreign and hasattr(kind, "__array__")) or kind in (bytearray, array.array, memoryview):
        with contextlib.suppress(TypeError, RuntimeError):  # Then a trace cannot read it either.
            if not (found := np.asarray(value)).dtype.hasobject:
                return found
    return None


NO_STATE = State([])
