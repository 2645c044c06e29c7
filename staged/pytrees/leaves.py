"""Sorts the leaves of a user's pytrees into arrays, numbers and static values."""

from __future__ import annotations

import enum
import struct
from collections.abc import Hashable
from typing import Any

import numpy as np
import optree

from staged.errors import ArgumentError, DTypeError, SizeError
from staged.numpy._promotion import is_number, native_array, number_as, number_dtype

_DEEPEST_STATIC = 100


def too_deep(subject: str) -> SizeError:
    return SizeError(
        f"{subject} contains itself, or is nested too deeply: "
        f"the limit is {optree.MAX_RECURSION_DEPTH:,} levels"
    )


def is_static(leaf: Any) -> bool:
    return isinstance(leaf, str | bytes | np.dtype | enum.Enum) or callable(leaf)


def normalised(leaf: Any, name: str) -> Any:
    """A static value, a Python number, or an `ndarray` of a supported dtype."""
    if is_static(leaf):
        return leaf
    if is_number(leaf):
        if isinstance(leaf, int):
            number_as(leaf, number_dtype(leaf))  # Refuses what fits no dtype.
        return leaf
    if not any(hasattr(leaf, protocol) for protocol in ("__array__", "__dlpack__")):
        raise DTypeError(
            f"{name} is a {type(leaf).__name__}, which cannot be traced",
            "Use arrays and real numbers, in tuples, lists and dicts. "
            "Name any other argument in static_argnums.",
        )
    return native_array(leaf, name)


def leaf_key(leaf: Any, name: str) -> Hashable:
    """What compiled code assumes about a normalised leaf."""
    if type(leaf) is np.ndarray:
        return leaf.shape, leaf.dtype
    return static_key(leaf, name) if is_static(leaf) else ("number", number_dtype(leaf))


def static_key(value: Any, name: str, depth: int = 0) -> tuple[Any, Any]:
    """Tells apart 1, 1.0 and True, and 0.0 and -0.0, which Python takes to be equal."""
    if depth > _DEEPEST_STATIC:
        raise SizeError(
            f"the static argument {name} is nested too deeply: "
            f"the limit is {_DEEPEST_STATIC} levels"
        )
    if isinstance(value, tuple):
        return type(value), tuple(static_key(item, name, depth + 1) for item in value)
    if isinstance(value, float | np.floating):
        return type(value), struct.pack("d", value)
    try:
        hash(value)
    except TypeError:
        raise ArgumentError(
            f"the static argument {name} is a {type(value).__name__}, which cannot be hashed",
            "Pass a hashable value, such as a tuple or a frozen dataclass.",
        ) from None
    return type(value), value
