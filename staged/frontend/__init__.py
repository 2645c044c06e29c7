"""What an importer of another format needs beyond the public interface."""

from __future__ import annotations

from staged.ir.dtypes import NDArray
from staged.ir.tracing import Array, bind_constant, snapshot
from staged.knowledge import LONGEST_ARGUMENT, Needs, known_value
from staged.source import SourceLine, attributed_to, user_line

__all__ = [
    "LONGEST_ARGUMENT",
    "Array",
    "NDArray",
    "SourceLine",
    "attributed_to",
    "bind_constant",
    "constant_value",
    "snapshot",
    "static_value",
    "user_line",
]


def constant_value(value: Array) -> NDArray | None:
    """Its contents, if they follow from constants and shapes alone."""
    return known_value(value, Needs.CONSTANTS)


def static_value(value: Array) -> NDArray | None:
    """Its contents, if need be from short arguments, whose values then join the signature."""
    return known_value(value, Needs.ARGUMENTS)
