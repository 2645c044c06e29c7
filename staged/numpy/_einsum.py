"""Einstein summation, as matrix products in a good order."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from staged.errors import ArgumentError, ShapeError
from staged.ir.sizes import most
from staged.ir.tracing import Array
from staged.numpy import _reductions
from staged.numpy._assembling import diagonal
from staged.numpy._products import contract, in_preferred_dtype
from staged.numpy._shapes import reshape, transpose
from staged.ops.operands import broadcast, promote

_MOST_FOR_EXHAUSTIVE_SEARCH = 5
_Term = tuple[Array, list[str]]


def einsum(
    subscripts: str,
    /,
    *operands: Array,
    optimize: Any = None,
    precision: Any = None,
    preferred_element_type: Any = None,
) -> Array:
    """Sums of products over labelled axes: "bij,bjk->bik" is a batch of matrix products.

    Labels that the result lacks are summed, one that is repeated in an operand takes a diagonal,
    and `...` stands for axes that broadcast. Without `->`, the result has the labels that appear
    once, in sorted order. NumPy's form with lists of axes is not supported.

    The operands are converted to `preferred_element_type` if it is given. The order of contraction
    is always optimised, so `optimize` is ignored, as is JAX's `precision`.
    """
    arrays = in_preferred_dtype(promote(*operands), preferred_element_type)
    written, result = _parse(subscripts, [array.ndim for array in arrays])
    sizes: dict[str, int] = {}
    for labels, array in zip(written, arrays, strict=True):
        for label, size in zip(labels, array.shape, strict=True):
            if sizes.setdefault(label, size) == 1:
                sizes[label] = size
            elif size != 1 and size != sizes[label]:
                raise ShapeError(
                    f"einsum {subscripts!r} gives one axis the sizes {sizes[label]} and {size}"
                )
    terms = [
        _without_repeats(broadcast(array, tuple(sizes[x] for x in labels)), labels)
        for array, labels in zip(arrays, written, strict=True)
    ]
    for step in _order(terms, result, list(sizes)):
        term, *others = (terms.pop(at) for at in sorted(step, reverse=True))
        while others:
            later = set(result).union(*(labels for _, labels in terms + others[1:]))
            term = _multiply(others.pop(0), term, later)
        terms.append(term)
    total, labels = _sum_out(terms[0], set(result))
    return transpose(total, [labels.index(label) for label in result])


def _order(terms: list[_Term], result: list[str], labels: list[str]) -> Sequence[Sequence[int]]:
    if len(terms) <= 2 or len(labels) > 52:  # NumPy has 52 labels.
        return [range(len(terms))]
    problem: list[Any] = []
    for array, own in terms:
        problem += [
            np.broadcast_to(0, tuple(map(most, array.shape))),
            [labels.index(label) for label in own],
        ]
    search = "optimal" if len(terms) <= _MOST_FOR_EXHAUSTIVE_SEARCH else "greedy"
    path, _ = np.einsum_path(*problem, [labels.index(x) for x in result], optimize=(search, 2**62))
    return path[1:]


def _without_repeats(array: Array, labels: list[str]) -> _Term:
    for label, count in Counter(labels).items():
        for _ in range(count - 1):
            pair = [at for at, other in enumerate(labels) if other == label][:2]
            array = diagonal(array, 0, *pair)
            labels = [*(other for at, other in enumerate(labels) if at not in pair), label]
    return array, labels


def _multiply(first: _Term, second: _Term, later: set[str]) -> _Term:
    """The product of two terms, summed over the labels that are not needed `later`."""
    left, labels = _sum_out(first, later.union(second[1]))
    right, others = _sum_out(second, later.union(first[1]))
    batch = [x for x in labels if x in others and x in later]
    depth = [x for x in labels if x in others and x not in later]
    rows, columns = [x for x in labels if x not in others], [x for x in others if x not in labels]
    shared, down, across = ([[x] for x in part] for part in (batch, rows, columns))
    left = _grouped(left, labels, [*shared, *down, depth])
    right = _grouped(right, others, [*shared, depth, *across])
    return contract(left, right, len(batch)), [*batch, *rows, *columns]


def _grouped(array: Array, labels: list[str], groups: list[list[str]]) -> Array:
    """`array` with each group of its labels merged into one axis."""
    sizes = [math.prod(array.shape[labels.index(x)] for x in group) for group in groups]
    return reshape(transpose(array, [labels.index(x) for group in groups for x in group]), sizes)


def _sum_out(term: _Term, kept: set[str]) -> _Term:
    array, labels = term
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
        return [*before, *(str(n) for n in range(extra if dots else 0, 0, -1)), *after]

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
    if not counts.keys() >= set(result) or len(set(result)) != len(result):
        raise refuse("has a label in its result twice, or one that no operand has")
    return terms, result
