"""Turns products of 8-bit integers into products of words, for the target's own instruction.

Zero points leave the tile: the sum of `(a - za) * (w - zw)` is that of `a * w`, less `za` times the
sum of `w - zw`, less `zw` times the sum of `a`. That holds even where int32 wraps. So codes can be
moved by 128 to the signedness that an instruction takes, and every target gives the same sums.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection

import numpy as np

from staged.ir.dtypes import INT8, INT16, INT32, UINT8, DType, Shape
from staged.ir.graph import Graph, Node, Var
from staged.ir.literal import Literal, literal
from staged.ir.sizes import most, round_up
from staged.lower.integers.operands import Coded, coded, constant_along
from staged.lower.integers.words import IN_WORDS, Codes, in_words, word_conv, word_dot, word_groups
from staged.lower.packing import is_worth_tiling
from staged.ops import contractions, indexing, reductions, views
from staged.ops import elementwise as ops
from staged.ops.quantised import grouped_dot
from staged.ops.runs import Run
from staged.passes.fold import fold
from staged.passes.rewrite import Rewriter, rewrite
from staged.passes.simplify import simplify
from staged.passes.split import invariant_values
from staged.targets.dots import ByteDot

_SIGN_BITS = 0x80808080 - 2**32


def use_dots(graph: Graph, frozen: Collection[Var], choose: Callable[[int], ByteDot]) -> Graph:
    """`choose` is given the bits of the right operand's codes."""
    if not any(node.primitive is grouped_dot or _is_in_int32(node) for node in graph.nodes):
        return graph
    invariant = invariant_values(graph, frozen)
    transposed = {n.inputs[0] for n in graph.nodes if n.primitive is views.transpose} & invariant

    def rule(new: Rewriter, node: Node, inputs: list[Var]) -> list[Var] | None:
        if node.primitive is grouped_dot and node.output not in invariant:
            dot = choose(node.params["bits"])
            codes = Codes(dot, node.params["bits"], dot.is_uneven)
            return [_Operands(new, codes, node.inputs[1] in invariant).grouped(*inputs)]
        # The left operand is the unsigned one if it can be: then its sums are seldom needed.
        codes = Codes(choose(8), 8, choose(8) is ByteDot.VRMPY)
        if _is_in_int32(node) and is_worth_tiling(node, invariant):
            lhs, rhs = (coded(new, var) for var in inputs)
            operands = _Operands(new, codes, node.inputs[1] in invariant)
            write = operands.conv if node.primitive is contractions.conv else operands.dot
            result = write(node, lhs, rhs) if lhs and rhs else None
            return None if result is None else [result]
        if _reads_rows_of_codes(node) and node.inputs[0] in transposed:
            return [_Operands(new, codes, is_invariant=True).rows_of_table(*inputs)]
        return None

    # Simplified, so that a table and the product that shares it come to the very same words.
    return fold(simplify(rewrite(graph, rule)))


def _is_in_int32(node: Node) -> bool:
    is_product = node.primitive in (contractions.dot, contractions.conv)
    return is_product and node.output.type.dtype == INT32


def _reads_rows_of_codes(node: Node) -> bool:
    if node.primitive is not indexing.take or (node.params["axis"], node.params["batch"]) != (1, 0):
        return False
    table = node.inputs[0].type
    return table.dtype == INT8 and len(table.shape) == 3 and not table.shape[2] % 4


class _Operands:
    """Writes one product's operands as words that hold `codes`, and the product itself."""

    def __init__(self, new: Rewriter, codes: Codes, is_invariant: bool) -> None:
        self._new, self._codes, self._is_invariant = new, codes, is_invariant
        is_left_unsigned = codes.dot.is_uneven and not codes.is_right_unsigned
        self._left: DType = INT16 if codes.left_bits == 16 else UINT8 if is_left_unsigned else INT8
        self._right = UINT8 if codes.is_right_unsigned or codes.bits == 4 else INT8
        #: How many integers a word on the right holds.
        self._count = 32 // codes.bits

    def dot(self, node: Node, lhs: Coded, rhs: Coded) -> Var | None:
        new, (batch, rows, columns, depth) = self._new, contractions.extents(node)
        shapes = (batch, rows, depth), (batch, depth, columns)
        left_zero = constant_along(new, self._reshaped(lhs.zero, shapes[0]), (2,))
        right_zero = constant_along(new, self._reshaped(rhs.zero, shapes[1]), (1,))
        if left_zero is None or right_zero is None or most(depth) <= self._count:
            return None
        given = lhs.codes
        lhs, rhs = self._recentred(Coded(given, left_zero), Coded(rhs.codes, right_zero))
        right = new.reshape(rhs.codes, shapes[1])
        left = self._read_in_place(given, shapes[0]) or self._left_words(
            new.reshape(lhs.codes, shapes[0])
        )
        total = new.emit(word_dot, left, self._right_words(right), batch=1, codes=self._codes)
        row_sums = new.reshape(self._sums(left), (batch, rows, 1))
        total = self._less_zeros(total, lhs.zero, rhs.zero, row_sums, right)
        return new.reshape(total, node.output.type.shape)

    def conv(self, node: Node, lhs: Coded, rhs: Coded) -> Var | None:
        new, groups = self._new, node.params["groups"]
        *window, channels, features = rhs.codes.type.shape
        pixels, shape = lhs.codes.type.shape[:-1], node.output.type.shape
        by_group, taps = (*pixels, groups, channels), math.prod(window)
        within_a_sample = *range(1, len(pixels)), len(pixels) + 1
        left_zero = constant_along(new, self._reshaped(lhs.zero, by_group), within_a_sample)
        matrix = taps * channels, groups, features // groups
        right_zero = constant_along(new, self._reshaped(rhs.zero, matrix), (0,))
        is_shallow = most(taps * round_up(channels, self._count)) <= self._count
        if left_zero is None or right_zero is None or is_shallow:
            return None
        given = lhs.codes
        lhs, rhs = self._recentred(Coded(given, left_zero), Coded(rhs.codes, right_zero))
        left = self._read_in_place(given, by_group) or self._left_words(
            new.reshape(lhs.codes, by_group)
        )
        words, parts = left.type.shape[-2:]
        right = self._right_words(new.reshape(rhs.codes, (taps, channels, features)))
        total = new.emit(
            word_conv,
            new.reshape(left, (*pixels, groups * words, parts)),
            new.reshape(right, (*window, words, features)),
            **node.params,
            codes=self._codes,
        )
        ones = new.spread(new.constant(1, INT32), (*window, 1, groups))
        (row_sums,) = new.copy(node, [self._sums(left), ones])
        row_sums = new.reshape(row_sums, (*shape[:-1], groups, 1))
        total = new.reshape(total, (*shape[:-1], *matrix[1:]))
        right = new.reshape(rhs.codes, matrix)
        total = self._less_zeros(total, lhs.zero, rhs.zero, row_sums, right, axis=0)
        return new.reshape(total, shape)

    def grouped(self, lhs: Var, rhs: Var, left_scales: Var, right_scales: Var, zero: Var) -> Var:
        new, (batch, groups, length, columns) = self._new, rhs.type.shape
        left = self._left_words(new.convert(lhs, self._left))
        padded = round_up(length, self._count)
        right = new.reshape(new.pad_end(rhs, 2, padded, 0), (batch, groups * padded, columns))
        right, shift = Coded(right, 0).as_dtype(new, self._right)
        right = self._right_words(right)
        # int8 holds the negated zero points of 4 bits.
        wide = new.convert(zero, INT8 if self._codes.bits == 4 else INT16)
        assert isinstance(shift, int)
        others = left_scales, right_scales, self._sums(left), new.combine(ops.sub, -shift, wide)
        return new.emit(word_groups, left, right, *others, codes=self._codes, batch=1)

    def rows_of_table(self, table: Var, positions: Var) -> Var:
        """Reads a table from the words of the product that shares it, so that it is held once."""
        new, parts, picks = self._new, self._codes.parts, positions.type.shape
        right = Coded(new.transpose(table, (0, 2, 1)), 0).as_dtype(new, self._right).codes
        words = new.transpose(self._right_words(right), (0, 2, 1))
        words = new.emit(indexing.take, words, positions, axis=1, batch=0)
        shifts = np.arange(0, 32, 8, dtype=INT32).reshape(-1, parts).T.ravel()
        shifted = new.combine(
            ops.shift_right,
            new.reshape(words, (*words.type.shape, 1)),
            new.emit(literal, value=Literal.of(shifts)),
        )
        codes = Coded(new.convert(shifted, self._right), 0).as_dtype(new, INT8).codes
        return new.reshape(codes, (table.type.shape[0], *picks, table.type.shape[2]))

    def _recentred(self, lhs: Coded, rhs: Coded) -> tuple[Coded, Coded]:
        return lhs.as_dtype(self._new, self._left), rhs.as_dtype(self._new, self._right)

    def _reshaped(self, zero: Var | int, shape: Shape) -> Var | int:
        return self._new.reshape(zero, shape) if isinstance(zero, Var) and zero.type.shape else zero

    def _padded(self, codes: Var) -> Var:
        *outer, depth = codes.type.shape
        return self._new.pad_end(codes, len(outer), round_up(depth, self._count), 0)

    def _left_words(self, codes: Var) -> Var:
        """[..., depth] as [..., words on the right, parts]."""
        new, parts = self._new, self._codes.parts
        words = new.emit(in_words, new.emit(views.store, self._padded(codes), reason=IN_WORDS))
        return new.reshape(words, (*words.type.shape[:-1], words.type.shape[-1] // parts, parts))

    def _read_in_place(self, codes: Var, shape: Shape) -> Var | None:
        """As `_left_words`, for an argument's codes: they are padded and recentred as words."""
        new, padding = self._new, self._new.producer(codes, views.pad)
        argument = padding.inputs[0] if padding else codes
        is_whole = not shape[-1] % 4 and argument.type.shape[-1] == codes.type.shape[-1]
        if (
            argument in new.producers
            or not is_whole
            or self._codes.parts > 1
            or argument.type.shape[-1] % 4
        ):
            return None
        words = new.emit(in_words, argument)
        if padding:
            fill = new.convert(new.convert(padding.inputs[1], UINT8), INT32)
            (words,) = new.copy(padding, [words, new.combine(ops.mul, fill, 0x01010101)])
        if codes.type.dtype != self._left:
            words = new.combine(ops.bitwise_xor, words, _SIGN_BITS)
        words = new.emit(views.store, words, reason="laid out for a contraction")
        return new.reshape(words, (*shape[:-1], shape[-1] // 4, 1))

    def _right_words(self, codes: Var) -> Var:
        """[batch, depth, columns] as [batch, words, columns]."""
        new, parts = self._new, self._codes.parts
        codes = self._padded(new.transpose(codes, (0, 2, 1)))
        batch, columns, depth = codes.type.shape
        shape = batch, columns, depth // self._count, parts, self._count // parts
        codes = new.transpose(new.reshape(codes, shape), (0, 1, 2, 4, 3))
        if self._codes.bits == 4:
            low, high = (new.slice(codes, 4, Run(at, parts // 2, 2)) for at in (0, 1))
            codes = new.combine(ops.bitwise_or, low, new.combine(ops.shift_left, high, 4))
        codes = new.reshape(codes, (batch, columns, depth * self._codes.bits // 8))
        if not self._is_invariant:
            codes = new.emit(views.store, codes, reason=IN_WORDS)
        return new.transpose(new.emit(in_words, codes), (0, 2, 1))

    def _sums(self, words: Var) -> Var:
        """The sums of the integers in [..., words, parts], a word at a time."""
        apply, rank = self._new.combine, len(words.type.shape)
        if self._left != INT16:
            unsigned = words if self._left == UINT8 else apply(ops.bitwise_xor, words, _SIGN_BITS)
            bytes_apart = unsigned, apply(ops.shift_right, unsigned, 8)
            words = apply(ops.add, *(apply(ops.bitwise_and, x, 0x00FF00FF) for x in bytes_apart))
        halves = apply(ops.shift_left, words, 16), words
        each = apply(ops.add, *(apply(ops.shift_right, x, 16) for x in halves))
        each = apply(ops.sub, each, 4 * 128) if self._left == INT8 else each
        return self._new.emit(reductions.reduce_sum, each, axes=(rank - 2, rank - 1))

    def _less_zeros(
        self,
        total: Var,
        left: Var | int,
        right: Var | int,
        row_sums: Var,
        codes: Var,
        axis: int = 1,
    ) -> Var:
        """`left` and `right` are the zero points. The right `codes` have their depth on `axis`."""
        new, shape = self._new, codes.type.shape
        if left != 0:
            sums = new.emit(reductions.reduce_sum, new.convert(codes, INT32), axes=(axis,))
            sums = new.reshape(sums, (*shape[:axis], 1, *shape[axis + 1 :]))
            if right != 0:
                depth = new.constant(shape[axis], INT32)
                sums = new.combine(ops.sub, sums, new.combine(ops.mul, depth, right))
            total = new.combine(ops.sub, total, new.combine(ops.mul, sums, left))
        if right != 0:
            total = new.combine(ops.sub, total, new.combine(ops.mul, row_sums, right))
        return total
