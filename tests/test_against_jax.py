"""The vocabulary against JAX: compiled on each target, and outside a trace."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optree
import pytest

import staged
import staged.numpy as snp
from staged import nn
from staged.ir import dtypes
from tests.harness import assert_same, normal, on_both, small_integers

# In 64ths, so that sums which cancel are exact in any order.
X, Y = (np.round(normal(3, 4, 5, seed=seed) * 64) / 64 for seed in range(2))
I = small_integers(3, 4, 5, dtype=np.int32)  # noqa: E741

#: Written with functions alone, so that they also run on NumPy arrays.
FUNCTIONS = {
    "arithmetic": lambda m, x, y, i: [
        *(getattr(m, name)(x, y[0]) for name in ("add", "subtract", "multiply", "true_divide")),
        m.maximum(x, i), m.minimum(2, i), m.floor_divide(i, 3), m.mod(i, -3), m.divide(i, 2),
        m.negative(x), m.abs(i), m.square(x), m.reciprocal(x), m.floor(x), m.ceil(x),
        m.power(x, 3), m.power(i, 2), m.power(m.abs(x), y), m.power(2.0, x), m.clip(x, -0.5, 1),
    ],
    "transcendental": lambda m, x, y, i: [
        m.exp(x), m.expm1(x), m.log(x), m.log1p(x), m.tanh(x), m.sin(i), m.cos(x), m.sqrt(x),
    ],
    "logic": lambda m, x, y, i: [
        m.equal(i, 0), m.not_equal(i, 1), m.less(x, y), m.less_equal(i, 0), m.greater(x, i),
        m.greater_equal(i, 2), m.logical_and(i, x), m.logical_or(i, 0), m.logical_not(i),
        m.bitwise_and(i, 6), m.bitwise_or(i, 1), m.bitwise_xor(i, 3), m.invert(i),
        m.isnan(m.log(x)), m.isinf(m.divide(1, i)), m.isfinite(m.log(i)), m.where(i, x, -1),
    ],
    "creation": lambda m, x, y, i: [
        m.zeros((2, 3)), m.ones(4, m.int8), m.full((2, 2), 1.5), m.full((3, 5), x[0, 0]),
        m.zeros_like(i), m.ones_like(x, m.float16), m.full_like(x, 2), m.arange(5),
        m.arange(2, 20, 3), m.arange(4.0), m.arange(1, 0, -0.25), m.eye(3, 4, 1), m.tril(x),
        m.triu(i, 1), m.tril(x, -1), m.array([[1, 2], [3, 4]]), m.asarray([1, 2.5]),
        m.array([x[0, 0], y[0, 0]]), m.astype(x, m.int32), m.astype(i, float),
    ],
    "shapes": lambda m, x, y, i: [
        m.reshape(x, (-1, 6)), m.ravel(x), m.transpose(x), m.transpose(x, (1, -1, 0)),
        m.swapaxes(x, 0, -1), m.moveaxis(x, (0, 1), (2, 0)), m.expand_dims(x, (0, -1)),
        m.squeeze(x[:1, :, :1]), m.broadcast_to(x[:, :1], (2, 3, 4, 5)), m.stack([x, y], -1),
        m.concatenate([x, i, y[:, :0]], 1), m.concatenate([x, y], None), m.split(x, 2, 1),
        m.split(x, [1, 4], -1), m.flip(x), m.flip(x, 1), m.roll(x, 7), m.roll(x, (1, -2), (0, 2)),
        m.repeat(x, 2, 1), m.repeat(i, 2), m.pad(x, 1), m.pad(i, (1, 2), constant_values=7),
        m.take(x, m.abs(i[0, 0]) // 2, 1), m.take(x, i[0]),
    ],
    "reductions": lambda m, x, y, i: [
        *(
            getattr(m, name)(array, axis, keepdims=axis == 1)
            for name in ("sum", "max", "mean", "var", "argmin", "any")
            for array, axis in [(x, None), (x, 1), (i, -1)]
        ),
        m.prod(x, 0), m.min(i, (0, 2)), m.std(x, 2, ddof=1), m.all(i, 0),
        m.argmax(x, keepdims=True),
        m.sum(m.less(x, 0)), m.sum(m.astype(i, m.int8)), m.mean(m.astype(i, m.float16), 1),
    ],
    "products": lambda m, x, y, i: [
        m.matmul(x, m.swapaxes(y, 1, 2)), m.matmul(x, y[0, 0]), m.matmul(y[0, :, 0], x),
        m.matmul(x[:, None], m.swapaxes(y, 1, 2)), m.matmul(x[0, 0], y[0, 0]), m.dot(x, 2),
        m.matmul(i, m.transpose(i[0])), m.dot(x[0], m.swapaxes(y, 1, 2)),
        m.matmul(m.less(x, 0), m.less(y[0, 0], 0)), m.einsum("bij,bkj->bik", x, y),
        m.einsum("...j,kj", x, y[0]), m.einsum("abc,abc->", x, y), m.einsum("abc->ca", x),
        m.einsum("ab,cb,cd->da", x[0], y[0], y[1]), m.einsum("a,bc->bac", x[0, 0], y[0]),
    ],
    "empty": lambda m, x, y, i: [
        m.add(x[:0], 1), m.sum(x[:, :0], 1), m.prod(x[:0]), m.mean(x[:0], 0), m.pad(x[:0], 1),
        m.matmul(x[0, :, :0], y[0, :0]), m.max(x[:0], 1), m.all(i[:0]), m.reshape(x[:0], (5, 0)),
    ],
}  # fmt: skip

METHODS = {
    "operators": lambda m, x, y, i: [
        x + 1, 1 - x, 2 * x, 1 / x, i // 2, 7 % (i + 5), x**2, 2**x, -x, +x, abs(x), ~i, i & 1,
        1 | i, i ^ i, x < y, x >= 0, i == 1, x @ y.mT, X + x, np.float32(2) * x, X[0] @ y.mT,
    ],
    "methods": lambda m, x, y, i: [
        x.T, x.reshape(4, -1), x.reshape((60,)), x.transpose(2, 0, 1), x.flatten(), x.sum(0),
        x.mean(axis=-1, keepdims=True), x.astype(m.bfloat16), x.argmax(1), x.clip(0), list(x),
    ],
    "indexing": lambda m, x, y, i: [
        x[1], x[-1, 2], x[..., ::-1], x[None, 1:, None, ::2], x[:, -10:10], x[2:1], x[..., 4:0:-2],
        x[i[0, 0] % 3], x[:, i[0] % 4], x[1, :, i[0, 0]], x[i[0, 0] % 3, :, i[1, 0]],
        x[:, i[0, :, :1] % 4, i[1, 0]], x[:, 1, np.array([0, -1])], x[i[0, 0, 0] % 3, 2],
        x[np.array([7, -3]), None], x[i[0, 0] * 100], x[np.array([0, 2]), ..., None, 1],
    ],
}  # fmt: skip


def assert_matches(actual, expected):
    assert_same(actual, optree.tree_map(np.asarray, expected), tolerance=2e-6)


@on_both
@pytest.mark.parametrize("name", [*FUNCTIONS, *METHODS])
def test_numpy_compiled(target, name):
    case = {**FUNCTIONS, **METHODS}[name]
    actual = staged.compile(lambda *args: case(snp, *args), target=target)(X, Y, I)
    assert_matches(actual, case(jnp, *map(jnp.asarray, (X, Y, I))))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_numpy_outside_a_trace(name):
    assert_matches(FUNCTIONS[name](snp, X, Y, I), FUNCTIONS[name](jnp, X, Y, I))


def test_promotion():
    narrow = [dtype for dtype in dtypes.ALL if dtype.itemsize < 8]
    for left, right in itertools.product(narrow, [*narrow, True, 2, 2.5, np.float64(2.5)]):
        x = np.ones(2, left)
        y = np.ones(2, right) if isinstance(right, np.dtype) else right
        # JAX itself gives int32 here unless 64-bit types are enabled, which loses values.
        pair = {left, right} if isinstance(right, np.dtype) else set()
        mixed_signs = dtypes.UINT32 in pair and any(dtype.kind == "i" for dtype in pair)
        weak = float(y) if isinstance(y, np.float64) else y
        expected = np.int64 if mixed_signs else jax.eval_shape(jnp.add, x, weak).dtype
        assert snp.add(x, y).dtype == expected, (left, right)
        assert staged.compile(snp.add).trace(x, y).graph.outputs[0].type.dtype == expected


def test_64_bit_arrays_are_honoured():
    x, big = np.array([1 + 2.0**-40]), np.array([2**40 + 1])
    actual = staged.compile(lambda x, n, step: (x * 0.1 + step, n + 1, n / 1))(x, big, 0.1)
    assert_same(actual, (x * 0.1 + 0.1, big + 1, big / 1))


def _jax_pool(x, start, combine):
    return jax.lax.reduce_window(x, start, combine, (1, 1, 3, 3), (1, 1, 2, 2), "SAME")


def _jax_conv(x, filters, layout=("NCHW", "OIHW", "NCHW"), padding="SAME", **options):
    return jax.lax.conv_general_dilated(
        x, filters, (2, 1), padding, dimension_numbers=layout, **options
    )


def _attend(attention, q, k, mask):
    return [
        attention(q, k, k * 2, mask=mask),
        attention(q, q, q, bias=q[:, :1, :1, :5], scale=0.3, is_causal=True),
    ]


ACTIVATIONS = ["relu", "sigmoid", "silu", "gelu", "softmax", "log_softmax"]
IMAGES, FILTERS = normal(2, 6, 9, 8), normal(12, 6, 3, 2)
HEADS, KEYS, MASK = normal(2, 5, 4, 8), normal(2, 7, 2, 8), normal(2, 1, 5, 7) > -0.5
LAYERS = {
    "activations": (
        lambda x: [getattr(nn, name)(x) for name in ACTIVATIONS],
        lambda x: [getattr(jax.nn, name)(x) for name in ACTIVATIONS],
        [X * 4],
    ),
    "options": (
        lambda x: [nn.gelu(x, approximate=False), nn.softmax(x, 0), nn.softmax(x, (1, 2))],
        lambda x: [
            jax.nn.gelu(x, approximate=False),
            jax.nn.softmax(x, 0),
            jax.nn.softmax(x, (1, 2)),
        ],
        [X * 4],
    ),
    "norms": (
        lambda x, s: [
            nn.layer_norm(x, s, s),
            nn.rms_norm(x, s),
            nn.batch_norm(x, s, s * s, s, s, axis=-1),
        ],
        lambda x, s: [
            jax.nn.standardize(x, epsilon=1e-5) * s + s,
            x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * s,
            (x - s) * jax.lax.rsqrt(s * s + 1e-5) * s + s,
        ],
        [X, normal(5)],
    ),
    "conv": (
        lambda x, w: [
            nn.conv(x, w, stride=(2, 1), padding="SAME"),
            nn.conv(x, w[:, :2], stride=(2, 1), padding=[(0, 2), 1], dilation=2, groups=3),
            nn.conv(x[..., :6], snp.transpose(w, (2, 3, 1, 0)), stride=(2, 1), layout="NHWC"),
        ],
        lambda x, w: [
            _jax_conv(x, w),
            _jax_conv(
                x, w[:, :2], padding=[(0, 2), (1, 1)], rhs_dilation=(2, 2), feature_group_count=3
            ),
            _jax_conv(x[..., :6], w.transpose(2, 3, 1, 0), ("NHWC", "HWIO", "NHWC"), "VALID"),
        ],
        [IMAGES, FILTERS],
    ),
    "pooling": (
        lambda x: [pool(x, 3, stride=2, padding="SAME") for pool in (nn.max_pool, nn.avg_pool)],
        lambda x: [_jax_pool(x, -np.inf, jax.lax.max), _jax_pool(x, 0.0, jax.lax.add) / 9],
        [IMAGES],
    ),
    "attention": (
        partial(_attend, nn.dot_product_attention),
        partial(_attend, jax.nn.dot_product_attention),
        [HEADS, KEYS, MASK],
    ),
}


@on_both
@pytest.mark.parametrize("name", LAYERS)
def test_layers_compiled(target, name):
    ours, reference, args = LAYERS[name]
    assert_matches(staged.compile(ours, target=target)(*args), reference(*args))


@pytest.mark.parametrize("name", LAYERS)
def test_layers_outside_a_trace(name):
    ours, reference, args = LAYERS[name]
    assert_matches(ours(*args), reference(*args))
