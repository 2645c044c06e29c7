"""Each schedule against the interpreter, at sizes below, at and above the edges of its tiles."""

import numpy as np
import pytest
from hypothesis import assume
from hypothesis import strategies as st

import staged
import staged.numpy as snp
from staged import nn
from staged.ir import dtypes
from staged.lower import winograd
from staged.lower.backends.simd import SimdBackend
from staged.lower.schedules import general
from staged.lower.schedules.gpu import choice
from tests.harness import (
    BFLOAT16,
    assert_same,
    check,
    dtypes_on,
    given_on_target,
    interpreted,
    lowering_of,
    normal,
    on,
    on_all,
    on_each_target,
    small_integers,
)


def around(*edges):
    return st.sampled_from(sorted({n for edge in edges for n in (edge - 1, edge, edge + 1) if n}))


ROWS = around(1, 4, 6, 8, 12, 16, 48)
COLUMNS = around(1, 4, 8, 16, 32, 64, 128)
DEPTHS = around(1, 4, 8, 16, 32, 64, 512, 768, 1024)
LENGTHS = around(1, 4, 8, 16, 32, 64, 128, 256)
PRECISIONS = st.sampled_from([None, "float16", "bfloat16"])


def maybe_frozen(array, frozen):
    return staged.freeze(array) if frozen else array


@on_all
@given_on_target(ROWS, DEPTHS, COLUMNS, PRECISIONS, st.booleans())
def test_matmul_with_an_epilogue(target, rows, depth, columns, precision, frozen):
    def f(x, weights, bias, residual):
        y = x @ weights
        return y, nn.relu(y * 0.5 + bias) + residual

    weights = maybe_frozen(small_integers(depth, columns), frozen)
    others = small_integers(columns), small_integers(rows, columns)
    check(f, small_integers(rows, depth), weights, *others, target=target, precision=precision)


@on_all
def test_matmul_at_every_edge_of_the_register_tile(target):
    """Hypothesis samples the combinations. This takes each height and width at least once."""
    widths = [3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 47, 48, 63, 64, 65]
    shapes = [(rows, 2 + rows % 7, columns) for rows, columns in enumerate(widths, 1)]
    pairs = [(small_integers(m, k), staged.freeze(small_integers(k, n))) for m, k, n in shapes]
    check(lambda pairs: [x @ w for x, w in pairs], pairs, target=target)


@on_each_target
@given_on_target(
    st.integers(1, 3), ROWS, around(2, 8, 33), COLUMNS, st.booleans(), st.booleans(), st.data()
)
def test_batched_and_transposed_matmul(target, batch, rows, depth, columns, left, right, data):
    kinds = dtypes_on(target, [np.float32, np.float16, np.float64, np.int32, np.int8])
    dtype = data.draw(st.sampled_from(kinds))
    x = small_integers(batch, *((depth, rows) if left else (rows, depth)), dtype=dtype)
    y = small_integers(batch, *((columns, depth) if right else (depth, columns)), dtype=dtype)
    check(lambda x, y: (x.mT if left else x) @ (y.mT if right else y), x, y, target=target)


@on("cpu", "tiny-caches", "avx512-tiles", "avx2", long=["hexagon", "hvx-scalarised"])
@pytest.mark.parametrize("shape", [(301, 130, 70), (13, 1100, 530), (200, 600, 200)])
@pytest.mark.parametrize("precision", [None, "float16"])
def test_matmul_in_many_blocks_and_tasks(target, shape, precision):
    rows, depth, columns = shape
    x, y = small_integers(rows, depth), small_integers(depth, columns)
    check(snp.matmul, x, y, target=target, precision=precision)


@on("cpu", "tiny-caches", long=["avx2", "neon-tiles"])
@pytest.mark.parametrize("precision", [None, "float16"])
def test_a_result_takes_over_a_residual_that_is_dead(target, precision):
    def f(w, x):
        for _ in range(3):
            x = snp.clip(snp.clip(x @ w[0], -1, 1) @ w[1] + x, -4, 4)
        kept = x @ w[0]
        shifted = snp.clip(x @ w[0] * 0 + snp.roll(kept, 1, 0), -1, 1)  # Not element by element.
        return (shifted @ w[1] + x) @ w[0], x.sum(0)  # Read again afterwards.

    w, x = staged.freeze((small_integers(200, 8), small_integers(8, 200))), small_integers(128, 200)
    check(f, w, x, target=target, precision=precision)
    steps = lowering_of(staged.compile(f, target=target).lower(w, x)).program.steps
    assert sum(len(set(step.buffers)) < len(step.buffers) for step in steps) == 2


@on("cpu", "avx2", long=["baseline", "neon-tiles", "vulkan"])
@given_on_target(
    st.tuples(st.integers(1, 9), st.integers(3, 19)),
    st.sampled_from([(3, 3), (5, 5), (7, 7), (1, 4), (2, 3)]),
    st.integers(1, 2),
    st.integers(1, 2),
    st.tuples(st.integers(0, 5), st.integers(0, 3)),
    st.sampled_from([5, 16, 40]),
    st.sampled_from([None, "float16"]),
    share=0.5,
)
def test_depthwise_convolution(target, sides, window, stride, gap, pad, channels, precision):
    def f(w, x):
        options = {"stride": stride, "dilation": gap, "padding": [pad, pad], "groups": channels}
        return nn.relu(nn.conv(x, w, layout="NHWC", **options) + 1)

    space = (max(n, (taps - 1) * gap + 1 - sum(pad)) for n, taps in zip(sides, window, strict=True))
    arguments = (
        staged.freeze(small_integers(*window, 1, channels)),
        small_integers(2, *space, channels),
    )
    check(f, *arguments, target=target, precision=precision)


@on_all
@given_on_target(st.data())
def test_convolution(target, data):
    draw = data.draw
    rank, groups = draw(st.sampled_from([1, 2, 2, 2, 3])), draw(st.sampled_from([1, 1, 1, 2, 5]))
    channels, features = draw(around(2, 8, 16, 32, 64)), draw(around(2, 4, 8, 16, 64))

    def per_axis(low, high):
        return draw(st.tuples(*[st.integers(low, high)] * rank))

    space, window = per_axis(1, 12 // rank + 2), per_axis(1, 3)
    stride, dilation = per_axis(1, 3), per_axis(1, 2)
    padding = list(zip(per_axis(0, 2), per_axis(0, 2), strict=True))
    sides = zip(space, padding, window, dilation, strict=True)
    assume(all(size + sum(pad) > (taps - 1) * gap for size, pad, taps, gap in sides))
    batch, last = draw(st.integers(1, 2)), draw(st.booleans())
    if last:
        x = small_integers(batch, *space, channels * groups)
        filters = small_integers(*window, channels, features * groups)
    else:
        x = small_integers(batch, channels * groups, *space)
        filters = small_integers(features * groups, channels, *window)
    layout = ("NWC", "NHWC", "NDHWC")[rank - 1] if last else None

    def f(x, filters, bias):
        options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        return nn.relu(nn.conv(x, filters, bias, layout=layout, **options))

    filters, bias = maybe_frozen(filters, draw(st.booleans())), small_integers(features * groups)
    check(f, x, filters, bias, target=target, precision=draw(PRECISIONS))


@on_all
@given_on_target(
    st.integers(1, 3), LENGTHS | around(16384), st.sampled_from([np.float32, np.float16, np.int8])
)
def test_pointwise(target, rows, length, dtype):
    def f(x, row, column, transposed):
        return (
            x * row + column,
            x - transposed.T,
            snp.flip(x, 1),
            x[:, ::2] + snp.arange(rows)[:, None],
        )

    shapes = (rows, length), (length,), (rows, 1), (length, rows)
    check(f, *(small_integers(*shape, dtype=dtype) for shape in shapes), target=target)


@on_all
@given_on_target(st.integers(1, 5), LENGTHS)
def test_rows(target, rows, length):
    def f(x, scale):
        return nn.softmax(x), nn.layer_norm(x, scale), snp.argmax(x, -1), snp.var(x, -1)

    args = normal(rows, length), normal(length)
    actual, expected = staged.compile(f, target=target)(*args), interpreted(f, *args)
    assert_same(actual[0], expected[0], 2e-6)
    assert_same(actual[1], expected[1], 2e-6, terms=2)
    assert_same(actual[2:], expected[2:], 2e-6)


@on_all
@given_on_target(
    st.tuples(around(2), around(4, 16), LENGTHS), st.sets(st.integers(0, 2), min_size=1), st.data()
)
def test_reductions_over_any_axes(target, shape, axes, data):
    dtype = data.draw(st.sampled_from([np.float32, np.float16, np.int32, np.uint8, np.bool_]))
    axes = tuple(axes)

    def f(x):
        return x.sum(axes), x.min(axes), x == x.max(axes, keepdims=True)

    check(f, small_integers(*shape).astype(np.int32).astype(dtype), target=target)


@on("cpu", "vulkan", long=["minimum", "desktop", "hexagon"])
@pytest.mark.parametrize("length", [16383, 16384, 16385, 20480, 1_000_003])
def test_long_reductions_are_divided(target, length):
    x, y = small_integers(2, length), small_integers(length, 5)
    check(lambda x, y: (x.sum(), x.max(1), y.sum(0), x @ y, x[0] @ x[1]), x, y, target=target)
    check(nn.softmax, normal(2, length), target=target, tolerance=1e-5)


@on_each_target
@given_on_target(
    around(4, 8, 16), st.integers(3, 9), st.integers(1, 3), st.integers(1, 2), st.booleans()
)
def test_pooling(target, channels, side, window, stride, last):
    x = small_integers(2, side, side + 1, channels)
    options = {"stride": stride, "padding": window // 2, "layout": "NHWC" if last else "NCHW"}

    def f(x):
        return nn.max_pool(x, window, **options), nn.avg_pool(x, window, **options)

    check(f, x, target=target, tolerance=1e-6)


@on_all
@given_on_target(
    around(1, 8, 16), around(1, 4, 16), st.sampled_from([np.int32, np.int64, np.uint8])
)
def test_lookups(target, count, width, dtype):
    positions = np.random.default_rng(count).integers(-30, 30, count).astype(dtype)

    def f(table, positions):
        return table[positions] * 2, table.T[:, positions] - table.sum(0)[:, None]

    check(f, small_integers(11, width), positions, target=target)


@on_each_target
@given_on_target(ROWS, around(2, 8), around(4, 16), PRECISIONS)
def test_the_plain_schedule_takes_any_kernel(target, rows, depth, columns, precision):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SimdBackend, "_choose", lambda *_: general.plain)
        patch.setattr(choice, "choose", lambda *_: general.plain)
        patch.setattr(choice, "tiles", lambda *_: [general.plain])
        x, w = small_integers(rows, depth), staged.freeze(small_integers(depth, columns))
        f = lambda x, w: nn.softmax(nn.relu(x @ w))  # noqa: E731
        check(f, x, w, target=target, precision=precision, tolerance=1e-6)


@on("cpu", long=["avx2", "baseline"])
@given_on_target(
    st.tuples(st.integers(1, 3), around(2, 16, 64), st.integers(3, 30), around(4, 12)),
    around(5, 16, 64, 128),
    st.integers(0, 1),
    st.sampled_from([None, "float16"]),
    share=1 / 2,
)
def test_winograd(target, shape, features, padding, precision):
    def f(w, x):
        return nn.relu(nn.conv(x + 1, w, padding=padding)), nn.conv(x, w, padding=1) @ x[0, 0].T

    w, x = normal(features, shape[1], 3, 3), normal(*shape)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(winograd, "_SAVING", 1e9)
        compiled = staged.compile(f, target=target, precision=precision)
        assert "winograd(" in compiled.lower(staged.freeze(w), x).as_text("main")
        assert "winograd(" not in compiled.lower(w, x).as_text("main")
        actual = compiled(staged.freeze(w), x)
    expected = interpreted(f, w, x, precision=precision)
    # Winograd's error follows the sums in each tile, of which the ReLU may leave only small ones.
    sums = nn.conv(x + 1, w, padding=padding)
    assert (actual[0].shape, actual[0].dtype) == (sums.shape, sums.dtype)
    assert np.abs(actual[0] - expected[0]).max() <= 1e-5 * np.abs(sums).max()
    assert_same(actual[1], expected[1], 1e-3 if precision else 1e-5, terms=np.inf)


def _by_hand(q, k, v):
    scores = snp.einsum("bthd,bshd->bhts", q, k) / 4
    scores = snp.where(snp.arange(k.shape[1]) % 5 > 0, scores, -snp.inf)
    weights = snp.exp(scores - scores.max(-1, keepdims=True))
    weights = weights / weights.sum(-1, keepdims=True)
    return snp.einsum("bhts,bshd->bthd", snp.where(snp.isnan(weights), 0, weights), v)


ATTENTION = {
    "built in": lambda q, k, v: nn.dot_product_attention(q, k, v, is_causal=True),
    "biased": lambda q, k, v: nn.dot_product_attention(q, k, v, q.sum(-1).mT[..., None]),
    "by hand": _by_hand,
    "one head": lambda q, k, v: q[0, :, 0] + nn.softmax(q[0, :, 0] @ k[0, :, 0].T) @ v[0, :, 0],
}


@on("cpu", "tiny-caches", "desktop", long=["hexagon", "hvx-scalarised"])
@pytest.mark.parametrize("form", ATTENTION)
@given_on_target(
    st.sampled_from([4, 13, 45, 101]),
    st.sampled_from([5, 64, 77]),
    st.integers(1, 3),
    st.sampled_from([None, "float16", "bfloat16"]),
    share=1 / 6,
)
def test_attention_runs_in_blocks(target, form, rows, keys, heads, precision):
    args = [normal(2, n, heads, 12, seed=at) for at, n in enumerate((rows, keys, keys))]
    lowered = staged.compile(ATTENTION[form], target=target, precision=precision).lower(*args)
    assert "rows from start" in lowered.as_text()
    # A weight may round the other way, since sums come in another order.
    tolerance = {None: 1e-5, "float16": 1e-3, "bfloat16": 8e-3}[precision]
    check(ATTENTION[form], *args, target=target, precision=precision, tolerance=tolerance, terms=4)


@pytest.mark.parametrize("precision", [None, "float16"])
@pytest.mark.parametrize("form", ATTENTION)
def test_long_attention_stores_no_scores(form, precision):
    x = np.zeros((1, 4096, 2, 64), np.float32)
    lowered = staged.compile(ATTENTION[form], precision=precision).lower(x, x, x)
    assert lowering_of(lowered).program.arena_bytes < 4 * x.nbytes


def test_scores_that_are_read_elsewhere_are_stored():
    def f(q, k):
        weights = nn.softmax(q @ k.mT)
        return weights @ k, weights.sum(1)

    check(f, normal(2, 40, 8), normal(2, 24, 8), target="cpu", tolerance=1e-5, terms=2)


@on("cpu", "neon-tiles", "tiny-caches")
@given_on_target(st.sampled_from([1, 7, 300]), st.sampled_from([2, 7, 10, 64, 2310]), st.booleans())
def test_bfloat16_in_pairs(target, rows, depth, frozen):
    def f(w, x):
        image = x.reshape(1, rows, 1, depth)
        return x @ w, nn.conv(image, snp.stack([w] * 3)[:, None], padding="SAME", layout="NHWC")

    w = small_integers(depth, 70)
    args = staged.freeze(w) if frozen else w, small_integers(rows, depth)
    check(f, *args, target=target, precision="bfloat16")


@on("cpu", "avx2", "baseline")
@given_on_target(
    st.lists(st.sampled_from([1, 3, 16, 17, 40, 290]), min_size=3, max_size=3).filter(
        lambda shape: np.prod(shape) < 300_000
    ),
    st.permutations(range(3)),
    st.sampled_from(["int8", "float16", "float32", "float64", "bool"]),
    st.integers(0, 20),
)
def test_transposes_and_padded_rows(target, shape, order, dtype, before):
    def f(x, y):
        widths = (0, 0), (0, 0), (before, 5)
        return snp.pad(x.transpose(order) + y, widths), snp.pad(x, widths, constant_values=1)

    x = small_integers(*shape, dtype=dtype)
    check(f, x, small_integers(*x.transpose(order).shape, dtype=dtype), target=target)


@on("cpu", "baseline", "desktop")
@pytest.mark.parametrize("columns", [31, 64, 130, 300])
def test_long_columns(target, columns):
    args = small_integers(2, 70), small_integers(70, columns)
    check(lambda v, w: (v @ w, w.max(0)), *args, target=target)


def _keys(shape, dtype):
    """With many ties, and for floats both zeros, both infinities and NaN."""
    keys = small_integers(*shape).astype(np.int32).astype(dtype)
    if dtypes.is_float(keys.dtype):
        keys.flat[1::7], keys.flat[2::11], keys.flat[3::13] = np.nan, -0.0, np.inf
        keys.flat[5::17] = -np.inf
    return keys


@on("cpu", "vulkan", "minimum", "hexagon")
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((70, 2), np.float32),
        ((3, 5), bool),
        ((2, 3, 9), np.float16),
        ((33, 64), np.int8),
        ((2, 257), BFLOAT16),
        ((1024,), np.uint64),
        ((2, 1025), np.float32),
    ],
)
def test_sorting(target, shape, dtype):
    x = _keys(shape, dtype)
    f = staged.compile(lambda x: (snp.argsort(x), snp.argsort(x, descending=True)), target=target)
    comparable = np.float64(x) if dtypes.is_float(x.dtype) else x
    ranks = np.unique(comparable, return_inverse=True)[1].reshape(shape)
    assert_same(f(x), tuple(np.int32(np.argsort(its, kind="stable")) for its in (ranks, -ranks)))
    assert ("go to" in f.lower(x).as_text("kernels")) <= (shape[-1] > 1024)


@on("cpu", "desktop")
@pytest.mark.parametrize(("size", "count"), [(1025, 256), (5000, 1), (50257, 50), (1500, 257)])
def test_the_top_of_a_long_row(target, size, count):
    x = _keys((2, size), np.float32)
    x[1] = -np.inf  # Which ties with the padding.
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    order = np.int32(np.argsort(-ranks, kind="stable")[:, :count])
    actual = staged.compile(lambda x: nn.top_k(x, count), target=target)(x)
    assert_same(actual, (np.take_along_axis(x, order, 1), order))
