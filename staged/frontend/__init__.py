"""What an importer of another format needs beyond the public interface."""

from __future__ import annotations

from staged.errors.source import SourceLine, attributed_to, user_line
from staged.frontend.static_values import LONGEST_ARGUMENT, Needs, known_value
from staged.frontend.stored_precision import (
    in_int8,
    in_stored_dtype,
    watched,
    with_codes,
)
from staged.frontend.unknowns import MOST_SYMBOLS, finds_sizes, found_size, found_values, fresh_key
from staged.ir.dtypes import NDArray
from staged.ir.sizes import least, maximum, minimum, most, same, varies
from staged.ir.tracing import Array, bind_constant, snapshot

__all__ = [
    "LONGEST_ARGUMENT",
    "MOST_SYMBOLS",
    "Array",
    "NDArray",
    "SourceLine",
    "attributed_to",
    "bind_constant",
    "computed_value",
    "constant_value",
    "finds_sizes",
    "found_size",
    "fresh_key",
    "in_int8",
    "in_stored_dtype",
    "least",
    "maximum",
    "minimum",
    "most",
    "same",
    "settled_value",
    "snapshot",
    "static_value",
    "user_line",
    "varies",
    "watched",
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
    return known_value(value, Needs.ARGUMENTS, fixes=True)


def settled_value(value: Array) -> NDArray | None:
    """As `static_value`, but None where that would cost a compilation that a found size saves."""
    return (
        known_value(value, Needs.CONSTANTS, wholes=True) if finds_sizes() else static_value(value)
    )


def computed_value(value: Array, reads_arguments: bool = True) -> NDArray | None:
    """As `static_value`, but a few integers that depend on data become sizes too.

    Unless it `reads_arguments`, so do those that follow from short arguments.
    """
    return found_values(value, Needs.ARGUMENTS if reads_arguments else Needs.CONSTANTS)
