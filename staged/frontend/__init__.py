"""What an importer of another format needs beyond the public interface."""

from __future__ import annotations

from staged.errors.source import SourceLine, attributed_to, user_line
from staged.frontend.quantised import in_int8, with_codes
from staged.frontend.static_values import LONGEST_ARGUMENT, Needs, known_value
from staged.ir.dtypes import NDArray
from staged.ir.sizes import least, maximum, minimum, most, same, varies
from staged.ir.tracing import Array, bind_constant, snapshot

__all__ = [
    "LONGEST_ARGUMENT",
    "Array",
    "NDArray",
    "SourceLine",
    "attributed_to",
    "bind_constant",
    "constant_value",
    "in_int8",
    "least",
    "maximum",
    "minimum",
    "most",
    "same",
    "snapshot",
    "static_value",
    "user_line",
    "varies",
    "with_codes",
]


def constant_value(value: Array) -> NDArray | None:
    """Its contents, if they follow from constants and shapes alone.

    Integers that vary are sizes, in an array of objects, and so are bools, as 0 or 1.
    """
    return known_value(value, Needs.CONSTANTS)


def static_value(value: Array) -> NDArray | None:
    """Its contents, if need be from short arguments, whose values then join the signature.

    Whole numbers that vary are sizes, in an array of objects. Any other number that varies
    needs the present call's sizes, which then stay fixed.
    """
    return known_value(value, Needs.ARGUMENTS)
