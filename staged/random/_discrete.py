"""Distributions of booleans, integers and orders."""

from __future__ import annotations

import math
from typing import Any

import staged.numpy as snp
from staged.errors import ArgumentError, DTypeError, ShapeError, check_choice
from staged.ir import dtypes
from staged.ir.dtypes import INT32, INTEGERS, DType
from staged.ir.sizes import least, most
from staged.ir.tracing import Array, type_of
from staged.ops.operands import as_axis, as_shape, is_number, operand, promote
from staged.random._continuous import gumbel, uniform
from staged.random._keys import bits, dtype_for, shape_for, split


def bernoulli(key: Array, p: Array = 0.5, shape: Any = None, mode: str = "low") -> Array:
    """Booleans that are true with the probability `p`. Below 1e-7, use `mode="high"`."""
    check_choice("mode", mode, ("low", "high"))
    if not dtypes.is_float((p := operand(p)).dtype):
        raise DTypeError(f"bernoulli needs a float probability, got {type_of(p)}")
    shape = shape_for("bernoulli", shape, p.shape)
    if mode == "low":
        return snp.less(uniform(key, shape, p.dtype), p)
    coarse, fine = snp.unstack(uniform(key, (2, *shape), p.dtype))
    return snp.less(
        snp.multiply(fine, 2.0 ** -dtypes.float_info(p.dtype).nmant), snp.subtract(p, coarse)
    )


def _held(bound: Array, dtype: DType, wide: DType) -> tuple[Array, Array]:
    """`bound` held within `dtype`, as a `wide`, and whether it was above that."""
    low, high = dtypes.extremes(dtype)
    if is_number(bound):
        return operand(min(max(int(bound), low), high), wide), operand(int(bound) > high)
    bound = operand(bound, None if dtypes.is_integer(operand(bound).dtype) else wide)
    own_low, own_high = dtypes.extremes(bound.dtype)
    low, high = (operand(x, bound.dtype) for x in (max(low, own_low), min(high, own_high)))
    return operand(snp.clip(bound, low, high), wide), snp.greater(bound, high)


def randint(key: Array, shape: Any, minval: Array, maxval: Array, dtype: Any = None) -> Array:
    """Integers from `minval` up to `maxval`, which broadcast to `shape`. int32 by default."""
    dtype = dtype_for("randint", dtype, INT32, INTEGERS)
    wide = dtype if dtype.itemsize >= 4 else INT32
    (low, _), (high, is_above) = _held(minval, dtype, wide), _held(maxval, dtype, wide)
    shape, word = shape_for("randint", shape, low.shape, high.shape), f"uint{8 * wide.itemsize}"
    span = snp.add(snp.astype(snp.subtract(high, low), word), is_above)
    span = snp.where(snp.less(low, high), span, 1)

    def reduced(x: Array) -> Array:
        return snp.where(snp.equal(span, 0), x, snp.remainder(x, span))  # 0 stands for every value.

    # Two words are reduced as one of twice the width would be, which makes the bias negligible.
    upper, lower = (reduced(bits(its, shape, word)) for its in split(key))
    weight = reduced(snp.square(reduced(operand(2 ** (4 * wide.itemsize), span.dtype))))
    offset = reduced(snp.add(snp.multiply(upper, weight), lower))
    return snp.astype(snp.add(low, snp.astype(offset, wide)), dtype)


def _largest(x: Array, count: int) -> Array:
    return snp.argsort(x, descending=True)[..., :count]


def categorical(
    key: Array,
    logits: Array,
    axis: int = -1,
    shape: Any = None,
    replace: bool = True,
    mode: str | None = None,
) -> Array:
    """Positions along `axis`, drawn with the probabilities `softmax(logits)`, as int32.

    The other axes of `logits` broadcast to the end of `shape`. Without `replace`, the draws along
    its leading axes all differ. `mode` is `gumbel`'s.
    """
    logits = operand(logits)
    axis = as_axis(axis, logits.ndim)
    batch, classes = snp.moveaxis(logits, axis, -1).shape[:-1], logits.shape[axis]
    shape = shape_for("categorical", shape, batch)
    leading, own = shape[: len(shape) - len(batch)], shape[len(shape) - len(batch) :]
    if replace:
        noise = gumbel(key, (*leading, *own[:axis], classes, *own[axis:]), logits.dtype, mode)
        return snp.argmax(snp.add(noise, logits), len(leading) + axis)
    if (count := math.prod(leading)) > classes:
        raise ShapeError(f"cannot draw {count} of {classes} classes without replacement")
    scores = snp.moveaxis(snp.add(logits, gumbel(key, logits.shape, logits.dtype, mode)), axis, -1)
    return snp.moveaxis(_largest(scores, count), -1, 0).reshape(shape)


def _population(x: Any) -> Array:
    return operand(x) if snp.ndim(x) else snp.arange(*as_shape(x))


def _shuffled(key: Array, x: Array, axis: int) -> Array:
    """Sorts by random words, so often that no two elements are likely to have tied each time."""

    def rounds(size: int) -> int:
        return math.ceil(3 * math.log(max(size, 1)) / math.log(2**32 - 1))

    for done in range(rounds(most(x.size))):
        key, drawn = split(key)
        moved = snp.take_along_axis(x, snp.argsort(bits(drawn, x.shape), axis), axis)
        is_needed = done < rounds(least(x.size)) or snp.greater(
            x.size, math.floor((2**32 - 1) ** (done / 3))
        )
        x = moved if is_needed is True else snp.where(is_needed, moved, x)
    return x


def permutation(key: Array, x: Any, axis: int = 0, independent: bool = False) -> Array:
    """`x` in a random order along `axis`, or for an integer `arange(x)` in one.

    With `independent`, each line along that axis gets an order of its own.
    """
    x = _population(x)
    axis = as_axis(axis, x.ndim)
    if independent or x.ndim == 1:
        return _shuffled(key, x, axis)
    return snp.take(x, _shuffled(key, snp.arange(x.shape[axis]), 0), axis)


def choice(
    key: Array, a: Any, shape: Any = (), replace: bool = True, p: Array = None, axis: int = 0,
    mode: str | None = None,
) -> Array:  # fmt: skip
    """Slices of `a` along `axis`, or integers below `a`, drawn evenly or in proportion to `p`.

    `shape` takes the place of that axis. Without `replace`, none is drawn twice.
    """
    a, shape = _population(a), as_shape(shape)
    size, count = a.shape[as_axis(axis, a.ndim)], math.prod(shape)
    if count > (0 if size < 1 else count if replace else size):
        raise ArgumentError(
            f"cannot draw {count} of {size} elements{' without replacement' * (not replace)}"
        )
    if p is not None and (p := promote(p, to_float=True)[0]).shape != (size,):
        raise ShapeError(
            f"p must have one probability for each of {size} elements, got {type_of(p)}"
        )
    if p is None:
        drawn = randint(key, shape, 0, size) if replace else permutation(key, size)[:count]
    elif replace:
        totals = snp.cumsum(p)
        drawn = snp.searchsorted(
            totals, snp.multiply(totals[-1], snp.subtract(1, uniform(key, shape, p.dtype)))
        )
    else:
        drawn = _largest(snp.add(gumbel(key, size, p.dtype, mode), snp.log(p)), count)
    return snp.take(a, snp.reshape(drawn, shape), axis)
