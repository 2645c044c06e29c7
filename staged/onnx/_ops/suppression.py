"""`NonMaxSuppression`: a loop that settles the best boxes that are left, a block at a time."""

from __future__ import annotations

import staged.numpy as snp
from staged import nn
from staged.errors import ShapeError
from staged.frontend import Array
from staged.onnx._table import counted, op
from staged.transforms.batching import vmap
from staged.transforms.control_flow import while_loop

#: How many boxes of each class one trip settles.
_BLOCK = 64


@op("NonMaxSuppression", widens=True)
def _non_max_suppression(
    boxes: Array,
    scores: Array,
    most: Array = 0,
    overlap: Array = None,
    lowest: Array = None,
    center_point_box: int = 0,
) -> Array:
    batch, classes, size = scores.shape
    if boxes.shape[1:] != (size, 4):
        raise ShapeError(f"boxes of the shape {boxes.shape} have scores of {scores.shape}")
    scores, limit = snp.reshape(scores, (batch * classes, size)), snp.reshape(most, ())
    order, is_open = _candidates(scores, lowest)
    # A row that is never chosen lets there be no boxes at all.
    sides = snp.pad(_sides(boxes, center_point_box), ((0, 0), (0, 0), (0, 1)))
    sides = snp.take_along_axis(snp.repeat(sides, classes, 1), order[None], -1)
    is_kept = _survivors(
        sides, is_open, limit, snp.reshape(0.0 if overlap is None else overlap, ())
    )
    is_kept &= snp.cumsum(is_kept, -1) <= limit
    rows, ranks = snp.nonzero(is_kept, size=counted(snp.count_nonzero(is_kept), scores.size))
    found = rows // classes, rows % classes, snp.at(order)[rows, ranks].get()
    return snp.astype(snp.stack(found, -1), snp.int64)


def _sides(boxes: Array, has_centres: int) -> Array:
    """[5, batch, boxes]: the low ends of both axes, their high ends, and the area."""
    first, second = snp.split(snp.moveaxis(boxes, -1, 0), 2)
    if has_centres:
        low, high = first - second / 2, first + second / 2
    else:
        low, high = snp.minimum(first, second), snp.maximum(first, second)
    return snp.concatenate([low, high, (high[:1] - low[:1]) * (high[1:] - low[1:])])


def _candidates(scores: Array, lowest: Array) -> tuple[Array, Array]:
    """Each row's boxes from the best down, then a block of filling, and which are candidates."""
    size = scores.shape[1]
    if lowest is None:
        order, is_open = snp.argsort(scores, descending=True), snp.ones(scores.shape, bool)
    else:  # Few pass a threshold, so only as many as in the fullest row are sorted and compared.
        passed = snp.cumsum(snp.greater(scores, snp.reshape(lowest, ())), -1)
        counts = snp.max(passed, -1, keepdims=True, initial=0)
        ranks = snp.arange(counted(snp.max(counts, initial=0), size))
        order = vmap(lambda row: snp.searchsorted(row, ranks + 1))(passed)
        is_open = ranks < counts
        theirs = snp.where(is_open, snp.take_along_axis(scores, order, -1), -snp.inf)
        order = snp.take_along_axis(order, snp.argsort(theirs, descending=True), -1)
    filling = (0, 0), (0, _BLOCK)
    return snp.pad(order, filling), snp.pad(is_open, filling)


def _overlap(first: Array, second: Array, threshold: Array) -> Array:
    """[rows, boxes of `first`, boxes of `second`]: whether the two share too much."""
    a, b = first[..., None], second[..., None, :]
    height, width = (snp.minimum(a[n + 2], b[n + 2]) - snp.maximum(a[n], b[n]) for n in (0, 1))
    shared = height * width
    return (height > 0) & (width > 0) & (shared / (a[4] + b[4] - shared) > threshold)


def _survivors(sides: Array, is_open: Array, limit: Array, threshold: Array) -> Array:
    """Which boxes no better one suppresses. A row stops soon after it has `limit` of them."""
    rows, earlier = snp.arange(is_open.shape[0])[:, None], snp.tri(_BLOCK, k=-1, dtype=bool)

    def settle(state: tuple[Array, Array]) -> tuple[Array, Array]:
        is_open, is_kept = state
        is_valid, places = nn.top_k(is_open, _BLOCK)
        block = snp.take_along_axis(sides, places[None], -1)
        yields = _overlap(block, block, threshold) & earlier

        def decide(guesses: tuple[Array, Array]) -> tuple[Array, Array]:
            # Each round is right for at least one more box, and mostly for all after a few.
            return is_valid & ~snp.any(yields & guesses[0][:, None], -1), guesses[0]

        stays, _ = while_loop(lambda x: snp.any(x[0] != x[1]), decide, (is_valid, ~is_valid))
        is_kept = snp.at(is_kept)[rows, places].max(stays)
        is_open = snp.at(is_open)[rows, places].set(False)
        # A box that does not stay becomes one that overlaps nothing.
        is_open &= ~snp.any(_overlap(snp.where(stays, block, 0), sides, threshold), 1)
        return is_open & (snp.count_nonzero(is_kept, -1, keepdims=True) < limit), is_kept

    start = is_open & snp.greater(limit, 0), snp.zeros_like(is_open)
    return while_loop(lambda state: snp.any(state[0]), settle, start)[1]
