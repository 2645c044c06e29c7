"""Sizes that vary from call to call.

Wherever the compiler holds a size, a stride or a count, that is an `int` or a `Size`. Annotations
say `int` for both. The functions here take either, and give ints for ints.
"""

from __future__ import annotations

from staged.ir.sizes.algebra import Size, Symbol, key_of, least, maximum, minimum, most
from staged.ir.sizes.evaluation import evaluator, room, substituted, symbols_in
from staged.ir.sizes.formula import Formula, Symbolic
from staged.ir.sizes.questions import (
    ceil_div,
    common_factor,
    doublings,
    fits,
    fixed_part,
    indicator,
    is_below,
    is_within,
    moves,
    round_up,
    same,
    varies,
)

__all__ = [
    "Formula",
    "Size",
    "Symbol",
    "Symbolic",
    "ceil_div",
    "common_factor",
    "doublings",
    "evaluator",
    "fits",
    "fixed_part",
    "indicator",
    "is_below",
    "is_within",
    "key_of",
    "least",
    "maximum",
    "minimum",
    "most",
    "moves",
    "room",
    "round_up",
    "same",
    "substituted",
    "symbols_in",
    "varies",
]
