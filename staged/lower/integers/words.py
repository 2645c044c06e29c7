"""Contractions of 32-bit words that each hold several small integers.

To packing, fusion and the tiles these are ordinary int32 products, with a quarter of the depth and
another multiplication. They are always tiled, and so are never evaluated from their index rules.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from staged.ir import scalar
from staged.ir.dtypes import FLOAT32, INT32, NDArray
from staged.ir.index import ZERO
from staged.ir.primitive import Element, Kind, Operand, Primitive, no_meaning
from staged.ir.scalar import Expr
from staged.ir.tensor_type import TensorType
from staged.ops import contractions
from staged.ops.quantised import grouped_factors
from staged.targets.dots import ByteDot

IN_WORDS = "codes, to be read as words"


class Codes(NamedTuple):
    """How the words of a product's operands are filled, and what multiplies them.

    A word on the right holds `parts` interleaved parts, and each meets one word on the left. The
    left operand has a last axis for them.
    """

    dot: ByteDot
    #: Of each integer on the right. Those of 4 bits are unsigned.
    bits: int
    #: Whether the right operand, and not the left, is the unsigned one of an uneven instruction.
    is_right_unsigned: bool

    @property
    def left_bits(self) -> int:
        return 16 if self.dot is ByteDot.HALVES else 8

    @property
    def parts(self) -> int:
        return self.left_bits // self.bits

    def __repr__(self) -> str:
        return f"{self.bits} bits by {self.dot.name.lower()}"


def _in_words_type(x: TensorType) -> TensorType:
    return TensorType((*x.shape[:-1], x.shape[-1] * x.dtype.itemsize // 4), INT32)


def _in_words(x: NDArray) -> NDArray:
    return np.ascontiguousarray(x).view(INT32)


def _in_words_index(element: Element, x: Operand) -> Expr:
    *outer, word = element.coords
    return scalar.make("word", INT32, x.at((*outer, word * (4 // x.type.dtype.itemsize))))


#: The bytes along the last axis as words. At run time its operand is a `store` or an argument.
in_words = Primitive("in_words", Kind.VIEW, _in_words_type, _in_words, _in_words_index, cost=0)


def _without_parts(lhs: TensorType) -> TensorType:
    return TensorType(lhs.shape[:-1], lhs.dtype)


def _of_words(plain: Primitive) -> Primitive:
    def infer(lhs: TensorType, rhs: TensorType, codes: Codes, **params: Any) -> Any:
        return plain.infer(_without_parts(lhs), rhs, **params)

    def factors(lhs: TensorType, rhs: TensorType, codes: Codes, **params: Any) -> Any:
        assert plain.factors is not None
        return plain.factors(_without_parts(lhs), rhs, **params)

    def index(element: Element, lhs: Operand, rhs: Operand, codes: Codes, **params: Any) -> Expr:
        assert plain.index is not None
        first_part = Operand(_without_parts(lhs.type), lambda coords: lhs.at((*coords, ZERO)))
        total = plain.index(element, first_part, rhs, **params)
        term = scalar.make("dot", INT32, *total.args[0].args, detail=codes)
        return scalar.reduce("add", total.bound, term)

    name = f"word_{plain.name}"
    return Primitive(name, Kind.CONTRACTION, infer, no_meaning, index, factors=factors)


word_dot, word_conv = _of_words(contractions.dot), _of_words(contractions.conv)


def _groups_index(
    element: Element, lhs: Operand, rhs: Operand, *others: Operand, codes: Codes, batch: int
) -> Expr:
    (left, right, sums, zero), (member, row, column) = others, element.coords
    group, step = element.reduction_axes(lhs.type.shape[2:4])
    of_row, of_column = (member, row, group.index), (member, group.index, column)
    words = (
        lhs.at((*of_row, step.index, ZERO)),
        rhs.at((member, group.index * step.size + step.index, column)),
    )
    term = scalar.make("dot", INT32, *words, detail=codes)
    raw = scalar.make("reduce", INT32, term, bound=(step,), detail="add")
    minus_zero = scalar.convert(zero.at(of_column if zero.type.shape else ()), INT32)
    total = scalar.make("add", INT32, raw, scalar.make("mul", INT32, sums.at(of_row), minus_zero))
    scale = scalar.make(
        "mul", FLOAT32, left.at(of_row), scalar.convert(right.at(of_column), FLOAT32)
    )
    scaled = scalar.make("mul", FLOAT32, scalar.convert(total, FLOAT32), scale)
    return scalar.make("reduce", FLOAT32, scaled, bound=(group,), detail="add")


#: word_groups(lhs, rhs, left, right, sums, zero): `grouped_dot`, given the sum of each group on the
#: left and the zero points negated. lhs is [batch, rows, groups, words, parts], and rhs is
#: [batch, groups * words, columns].
word_groups = Primitive(
    "word_groups",
    Kind.CONTRACTION,
    lambda lhs, rhs, *_, codes, batch: TensorType((*lhs.shape[:2], rhs.shape[-1]), FLOAT32),
    no_meaning,
    _groups_index,
    factors=grouped_factors,
)
