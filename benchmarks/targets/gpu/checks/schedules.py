"""Kernels whose invocations cooperate, at sizes that leave ragged edges on every tile.

Small integers have exact sums in any order and in float16, so one wrong element shows.
"""

import itertools
from functools import partial

import numpy as np

import staged
import staged.numpy as snp
from benchmarks.support.arrays import normal
from benchmarks.support.tables import spelled
from benchmarks.targets.gpu import references
from benchmarks.targets.gpu.comparing import exactly, within
from staged import nn

#: (rows, depth, columns): one row, few results, small tiles whole and ragged, and large ones.
_MATMULS = [
    (1, 515, 130), (33, 301, 31), (128, 64, 128), (97, 35, 131), (512, 48, 512), (515, 37, 1027),
]  # fmt: skip
#: (side, channels, features, window, stride, groups)
_CONVS = [(23, 3, 35, 7, 2, 1), (19, 20, 36, 3, 1, 1), (13, 24, 24, 3, 1, 24), (9, 6, 10, 3, 2, 2)]


def _integers(*shape):
    return np.float32(np.random.default_rng(shape).integers(-3, 4, shape))


def products(trial, precision):
    for rows, depth, columns in _MATMULS:
        x, w = _integers(rows, depth), _integers(depth, columns)
        label, expected = f"matmul {spelled((rows, depth, columns))}", references.matmul(x, w)
        trial.check(label, snp.matmul, x, w, expected=expected, precision=precision)
    x, w = _integers(3, 67, 21), _integers(3, 70, 21)
    label = "batched and transposed, with an epilogue"
    trial.check(label, lambda x, w: nn.relu(x @ w.mT + 1), x, w, precision=precision)

    for side, channels, features, window, stride, groups in _CONVS:
        x = _integers(2, side, side + 2, channels)
        w = _integers(window, window, channels // groups, features)
        layer = partial(nn.conv, stride=stride, padding=window // 2, groups=groups, layout="NHWC")
        label, expected = f"conv by {spelled(w.shape)}", references.conv(x, w, stride, groups)
        trial.check(label, layer, x, w, expected=expected, precision=precision)

    for length, is_causal in (45, False), (130, True), (700, True):
        operands = normal(3, 2, length, 3, 24)
        trial.check(
            f"attention over {length}",
            partial(nn.dot_product_attention, is_causal=is_causal),
            *operands,
            expected=references.attention(*operands, is_causal),
            judge=within(precision),
            precision=precision,
        )


def integer_products(trial):
    def sums(x, w):
        return (x.astype(np.int32) - 130) @ w.astype(np.int32)

    random = np.random.default_rng(0)
    for rows, depth, columns in _MATMULS[:4]:
        shape, x = spelled((rows, depth, columns)), random.integers(0, 256, (rows, depth), np.uint8)
        trial.check(
            f"bytes {shape}", sums, x, random.integers(-128, 128, (depth, columns), np.int8)
        )
    for rows, precision in itertools.product((1, 37), ("int8", "int4")):
        x, w = normal(rows, 192), staged.freeze(normal(192, 70))
        expected = staged.compile(snp.matmul, precision=precision)(x, w)
        options = {"expected": expected, "judge": within("float16"), "precision": precision}
        trial.check(f"{precision}, {rows} rows, against the CPU", snp.matmul, x, w, **options)


def reductions(trial):
    for shape, axis in ((37, 65), 1), ((5, 3001), 1), ((1003, 37), 0), ((70_001,), 0):
        trial.check(
            f"sum, max and argmax of {spelled(shape)} over axis {axis}",
            lambda x, axis=axis: (x.sum(axis), x.max(axis), x.argmax(axis)),
            _integers(*shape),
        )
    x = _integers(7, 1030)
    trial.check("cumsum", lambda x: x.cumsum(1), x)
    trial.check("integers and booleans", lambda x: (x.sum(1), (x > 2).any(0)), np.int32(x))
    trial.check("max pool", partial(nn.max_pool, window=3, stride=2), _integers(2, 8, 15, 17))
    x[2, 777] = np.nan
    judge = trial.for_special_values(exactly)
    trial.check("NaN", lambda x: (x.max(1), x.sum(1), x.argmax(1)), x, judge=judge)
    x, judge = normal(33, 771), within("float32")
    trial.check("softmax", nn.softmax, x, expected=references.softmax(x), judge=judge)
    trial.check("layer norm", nn.layer_norm, x, expected=nn.layer_norm(np.float64(x)), judge=judge)


def sorting(trial):
    for shape in (9, 37), (3, 1000), (2, 2500):
        x = np.rint(normal(*shape) * 50) + 0  # With ties, and without negative zeros.
        expected = np.sort(x), np.argsort(x, stable=True)
        trial.check(spelled(shape), lambda x: (snp.sort(x), snp.argsort(x)), x, expected=expected)
    trial.check("top_k", partial(nn.top_k, k=5), normal(4, 333))


def indexing(trial):
    ids = np.random.default_rng(0).integers(-60, 60, 301)  # Repeated, negative and out of range.
    for dtype in np.float32, np.float16, np.int8:
        table, updates = _integers(50, 7).astype(dtype), _integers(301, 7).astype(dtype)
        name, is_inside = table.dtype, (ids >= -50) & (ids < 50)
        expected = table[np.clip(ids, -50, 49)]
        trial.check(f"{name} gather", lambda t, ids: t[ids], table, ids, expected=expected)
        expected = table.copy()
        np.add.at(expected, ids[is_inside], updates[is_inside])
        inputs = table, ids, updates
        trial.check(f"{name} scatter", lambda t, i, u: t.at[i].add(u), *inputs, expected=expected)
        # Neighbouring invocations write parts of one word.
        trial.check(f"{name} views", lambda t: snp.concatenate([t.T[::-1], t.T[:, ::3]], 1), table)
