"""Matrix products. Those of float16 and bfloat16 arrays accumulate in float32."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

from staged.errors import ArgumentError, ShapeError
from staged.ir import dtypes
from staged.ir.tracing import Array, bind, name_arguments, type_of
from staged.numpy import _reductions
from staged.numpy._elementwise import multiply
from staged.numpy._promotion import broadcast, common_shape, operand, promote
from staged.numpy._shapes import expand_dims, moveaxis, reshape, squeeze, transpose
from staged.ops import contractions


def _contract(lhs: Array, rhs: Array, batch: int) -> Array:
    dtype = lhs.dtype
    if dtype == dtypes.BOOL:
        lhs, rhs = operand(lhs, dtypes.INT32), operand(rhs, dtypes.INT32)
    return operand(bind(contractions.dot, lhs, rhs, batch=batch), dtype)


def _check_contractible(name: str, a: Array, b: Array) -> None:
    cause = f"{name} cannot contract {type_of(a)} with {type_of(b)}"
    if not a.ndim or not b.ndim:
        raise ShapeError(cause, "A scalar has no axis to contract. Multiply with *.")
    depth = b.shape[max(b.ndim - 2, 0)]
    if a.shape[-1] != depth:
        which = "first" if b.ndim <= 2 else "second to last"
        error = ShapeError(
            f"{cause}: {a.shape[-1]} != {depth}",
            f"The right operand's {which} axis must be {a.shape[-1]}.",
        )
        name_arguments(error, (a, b))
        raise error


def matmul(a: Array, b: Array, /) -> Array:
    """`a @ b`, broadcasting over all but the last two axes."""
    a, b = promote(a, b)
    _check_contractible("matmul", a, b)
    if b.ndim <= 2:
        return _contract(a, b, 0)
    if a.ndim == 1:
        return squeeze(matmul(expand_dims(a, 0), b), -2)
    batch = common_shape("matmul", (a, b), (a.shape[:-2], b.shape[:-2]))
    a, b = (broadcast(x, (*batch, *x.shape[-2:])) for x in (a, b))
    return _contract(a, b, len(batch))


def dot(a: Array, b: Array, /) -> Array:
    """Contracts the last axis of `a` with the second to last, or only, axis of `b`."""
    a, b = promote(a, b)
    if not a.ndim or not b.ndim:
        return multiply(a, b)
    _check_contractible("dot", a, b)
    return _contract(a, moveaxis(b, max(b.ndim - 2, 0), 0), 0)


def einsum(subscripts: str, /, *operands: Array) -> Array:
    """Einstein summation, contracting from left to right. A term may not repeat a label."""
    arrays = promote(*operands)
    terms, result = _parse(subscripts, [array.ndim for array in arrays])
    sizes: dict[str, int] = {}
    for term, array in zip(terms, arrays, strict=True):
        for label, size in zip(term, array.shape, strict=True):
            if sizes.setdefault(label, size) == 1:
                sizes[label] = size
            elif size not in (1, sizes[label]):
                raise ShapeError(
                    f"einsum {subscripts!r} gives one axis the sizes {sizes[label]} and {size}"
                )
    arrays = [broadcast(a, tuple(sizes[x] for x in t)) for a, t in zip(arrays, terms, strict=True)]

    total, labels = arrays[0], terms[0]
    for step in range(1, len(arrays)):
        later = set(result).union(*terms[step + 1 :])
        total, labels = _sum_out(total, labels, later.union(terms[step]))
        other, others = _sum_out(arrays[step], terms[step], later.union(labels))
        batch = [x for x in labels if x in others and x in later]
        depth = [x for x in labels if x in others and x not in later]
        rows = [x for x in labels if x not in others]
        columns = [x for x in others if x not in labels]
        groups = [[[x] for x in part] for part in (batch, rows, columns)]
        total = _contract(
            _grouped(total, labels, [*groups[0], *groups[1], depth]),
            _grouped(other, others, [*groups[0], depth, *groups[2]]),
            len(batch),
        )
        labels = [*batch, *rows, *columns]
    total, labels = _sum_out(total, labels, set(result))
    return transpose(total, [labels.index(label) for label in result])


def _grouped(array: Array, labels: list[str], groups: list[list[str]]) -> Array:
    """One axis for each group of labels."""
    sizes = [math.prod(array.shape[labels.index(x)] for x in group) for group in groups]
    return reshape(transpose(array, [labels.index(x) for group in groups for x in group]), sizes)


def _sum_out(array: Array, labels: list[str], kept: set[str]) -> tuple[Array, list[str]]:
    axes = [axis for axis, label in enumerate(labels) if label not in kept]
    summed = _reductions.sum(array, axes, array.dtype) if axes else array
    return summed, [label for label in labels if label in kept]


def _parse(subscripts: str, ranks: Sequence[int]) -> tuple[list[list[str]], list[str]]:
    """The labels of each operand and of the result. Axes under `...` are numbered from the end."""

    def refuse(cause: str) -> ArgumentError:
        return ArgumentError(f"einsum {subscripts!r} {cause}")

    def expand(term: str, extra: int) -> list[str]:
        before, dots, after = term.partition("...")
        if not all(label.isalpha() for label in before + after):
            raise refuse("may use only letters, commas, ... and ->")
        labels = [*before, *(str(n) for n in range(extra if dots else 0, 0, -1)), *after]
        if len(set(labels)) != len(labels):
            raise refuse("repeats a label within one term, which is not supported")
        return labels

    inputs, arrow, output = str(subscripts).replace(" ", "").partition("->")
    written = inputs.split(",")
    if len(written) != len(ranks):
        raise refuse(f"has {len(written)} terms for {len(ranks)} operands")
    extras = [
        rank - len(term.replace("...", "")) for term, rank in zip(written, ranks, strict=True)
    ]
    terms = list(map(expand, written, extras))
    if [len(term) for term in terms] != list(ranks):
        raise refuse(f"does not fit operands of {' and '.join(map(str, ranks))} dimensions")
    counts = Counter(label for term in terms for label in term)
    if not arrow:
        output = "..." + "".join(sorted(x for x, n in counts.items() if n == 1 and x.isalpha()))
    result = expand(output, max(extras))
    if not counts.keys() >= set(result):
        raise refuse("has a label in its result that no operand has")
    return terms, result
