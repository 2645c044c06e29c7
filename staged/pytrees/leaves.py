"""Sorts the leaves of a user's pytrees into arrays, numbers and static values."""

from __future__ import annotations

import enum
import struct
from collections.abc import Hashable
from typing import Any

import numpy as np
import optree

from staged.errors import ArgumentError, DTypeError, SizeError
from staged.ops.operands import is_number, native_array, number_as, number_dtype
from staged.pytrees.objects import ATOMS, has_attributes, is_fixed
from staged.support.deferred import DeferredArray
from staged.support.internals import keys_and_metadata

_DEEPEST_STATIC = 100


def too_deep(subject: str) -> SizeError:
    return SizeError(
        f"{subject} contains itself, or is nested too deeply: "
        f"the limit is {optree.MAX_RECURSION_DEPTH:,} levels"
    )


def is_static(leaf: Any) -> bool:
    return isinstance(leaf, str | bytes | np.dtype | enum.Enum) or callable(leaf)


def is_object(leaf: Any) -> bool:
    """Whether it is an instance with attributes, such as a model, and no kind of array."""
    kind = type(leaf)
    return has_attributes(kind) and not (issubclass(kind, ATOMS) or _is_array_like(leaf))


def _is_array_like(leaf: Any) -> bool:
    try:
        return hasattr(leaf, "__array__") or hasattr(leaf, "__dlpack__")
    except KeyError:  # A dict whose keys are its attributes.
        return False


def normalised(leaf: Any, name: str) -> Any:
    """A static value, a Python number, or an `ndarray` of a supported dtype."""
    if is_static(leaf):
        return leaf
    if is_number(leaf):
        if isinstance(leaf, int):
            number_as(leaf, number_dtype(leaf))  # Refuses what fits no dtype.
        return leaf
    if not _is_array_like(leaf):
        raise DTypeError(
            f"{name} is a {type(leaf).__name__}, which cannot be traced",
            "Use arrays and numbers, in tuples, lists and dicts. "
            "Name any other argument in static_argnums.",
        )
    return native_array(leaf, name)


def particulars(structure: optree.PyTreeSpec) -> tuple[list[Hashable], list[Any]]:
    """What a function can tell of a tree, and `==` on structures cannot.

    That is a key, for the order and the types of dict keys and the types of metadata, and the
    metadata that may change.
    """
    keys, metadata = keys_and_metadata(structure)
    keys += list(map(type, keys))
    if not metadata:
        return keys, metadata
    keys += [static_key(data, "") for data in metadata if is_fixed(data)]
    return keys, [data for data in metadata if not is_fixed(data)]


def leaf_key(leaf: Any, name: str) -> Hashable:
    """What compiled code assumes about a normalised leaf."""
    if type(leaf) is np.ndarray or isinstance(leaf, DeferredArray):
        return leaf.shape, leaf.dtype
    return static_key(leaf, name) if is_static(leaf) else ("number", number_dtype(leaf))


def static_key(value: Any, name: str, depth: int = 0) -> tuple[Any, Any]:
    """A key for a static value. Unlike `==`, it tells apart 1, 1.0 and True, and 0.0 and -0.0."""
    if depth > _DEEPEST_STATIC:
        raise SizeError(
            f"the static argument {name} is nested too deeply: "
            f"the limit is {_DEEPEST_STATIC} levels"
        )
    if type(value) in (int, bool, str):
        return type(value), value
    if isinstance(value, tuple):
        return type(value), tuple(static_key(item, name, depth + 1) for item in value)
    if isinstance(value, float | complex | np.inexact):
        return type(value), struct.pack("dd", value.real, value.imag)
    try:
        hash(value)
    except TypeError:
        raise ArgumentError(
            f"the static argument {name} is a {type(value).__name__}, which cannot be hashed",
            "Pass a hashable value, such as a tuple or a frozen dataclass.",
        ) from None
    return type(value), value
