"""One table of functions, whose values, derivatives and batching are each compared with JAX's.

An entry takes the namespaces, two float arrays of one drawn shape, and an integer array.
"""

import inspect
import types

import jax
import numpy as np
import optree
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import staged
from tests.harness import assert_same, on_both

lax = jax.lax
OURS = staged.numpy, staged.nn
_DYNAMIC = {n: getattr(lax, n) for n in dir(lax) if n.startswith("dynamic_")}
JAX = (
    types.SimpleNamespace(**{**vars(jax.numpy), **_DYNAMIC}, at=lambda x: x.at),
    types.SimpleNamespace(**vars(jax.nn), erf=lax.erf, top_k=lax.top_k, resize=jax.image.resize),
)


def _unary(names, space=0):
    return lambda *a: [getattr(a[space], name)(a[2]) for name in names.split()]


def _binary(names):
    return lambda m, nn, x, y, i: [getattr(m, name)(x, y[0]) for name in names.split()]


TABLE = {
    "exponentials": _unary("exp exp2 expm1 log log2 log10 log1p sqrt sinh cosh tanh asinh atanh"),
    "acosh": lambda m, nn, x, y, i: [m.acosh(m.abs(x) + 1.1), m.acosh(y - 9) == 0],
    "angles": _unary("sin cos tan asin acos atan deg2rad rad2deg"),
    "rounding": _unary(
        "floor ceil trunc round sign abs negative square reciprocal nan_to_num real imag"
    ),
    "binary": _binary(
        "add subtract multiply divide maximum minimum atan2 copysign hypot logaddexp pow mod"
    ),
    "activations": _unary(
        "relu relu6 leaky_relu hard_tanh hard_sigmoid hard_silu silu sigmoid gelu elu celu selu "
        "softplus log_sigmoid soft_sign mish erf logsumexp", 1,
    ),
    "integers": lambda m, nn, x, y, i: [
        m.left_shift(i, 2), m.right_shift(i, 1), m.pow(i, m.abs(i)), m.logical_xor(i, x), m.sign(i),
        m.isin(i, i[:1, :1]), m.count_nonzero(i, 0), nn.one_hot(i, 3), m.isclose(x, y),
        m.cumsum(i, 0), m.array_equal(i, i), m.allclose(x, y),
    ],
    "views": lambda m, nn, x, y, i: [
        x[::-2, 1:], m.tile(x, (2, 1, 2)), m.roll(x, 1, 0), m.hstack([x, y]), m.vstack([x, y]),
        m.unstack(x, axis=1), m.array_split(x, 2), m.diagonal(x, 1), m.trace(x),
        m.diag(x.ravel(), -1), m.meshgrid(x.ravel(), y.ravel()[:2]), m.triu(x),
        m.broadcast_arrays(x, y[:1]), m.append(x, y),
        m.where(i > 0, x, y.sum()), m.diff(x, axis=0, prepend=1), m.linspace(x, y, 4, axis=1),
    ],
    "padding": lambda m, nn, x, y, i: [
        *(m.pad(x, (1, 3), mode) for mode in ("edge", "reflect", "symmetric", "wrap", "mean")),
        m.pad(x, 1, constant_values=y[0, 0]), m.pad(x, 1, constant_values=(1, 2)),
    ],
    "reductions": lambda m, nn, x, y, i: [
        x.sum(0), x.prod(1), x.max(0), x.min(), x.var(1), m.sum(x, where=i > 0), m.cumsum(x),
        m.cumprod(x, 1), m.max(x, 1, initial=0, where=i > 0), m.linalg.norm(x), nn.softmax(x),
        m.linalg.norm(x, 1, 0), m.linalg.norm(x, np.inf), nn.log_softmax(x, 0),
    ],
    "products": lambda m, nn, x, y, i: [
        x @ y.T, m.tensordot(x, y, (0, 0)), m.outer(x, y[:1]), m.kron(x, y[:2, :2]), m.inner(x, y),
        m.vecdot(x, y), m.vdot(x, y), m.einsum("ab,cb,cd,ed->ae", x, y, x, y),
        m.einsum("aa->a", x @ y.T),
    ],
    "sorting": lambda m, nn, x, y, i: [
        m.sort(x, 0), m.argsort(x, None), m.argsort(i, descending=True), nn.top_k(y, 1)[0],
        m.searchsorted(m.sort(i.ravel()), i, "right"), m.searchsorted(m.sort(x[0]), y),
    ],
    "reading": lambda m, nn, x, y, i: [
        x[i % len(x)], x[i % len(x), i[0] % x.shape[1]], m.take_along_axis(x, i % len(x), 0),
        m.dynamic_slice(x, i[0, [0, -1]], (1, 1)), m.dynamic_index_in_dim(x, i[0, 0], 1),
    ],
    "writing": lambda m, nn, x, y, i: [
        m.at(x)[1:, ::2].set(y[0, 0]), m.at(x)[i[:, 0]].add(y), m.at(x)[i, i[::-1]].max(y),
        m.at(x)[:, i[0]].min(y), m.at(x)[i[0, 0]].set(y[0]), m.at(x)[..., -1].multiply(y[:, 0]),
        m.at(x)[None, 0].add(1), m.dynamic_update_slice(x, y[:1, :2], i[0, [0, -1]]),
    ],
    "logic": lambda m, nn, x, y, i: [
        m.equal(i, 0), m.not_equal(x, x), m.less(x, y), m.less_equal(i, 0), m.greater(x, i),
        m.greater_equal(i, 2), m.logical_and(i, x), m.logical_or(i, 0), m.logical_not(i),
        m.bitwise_and(i, 6), m.bitwise_or(i, 1), m.bitwise_xor(i, 3), m.invert(i), m.isnan(x),
        m.isinf(x), m.isfinite(x), m.signbit(y), m.floor_divide(x, 0.75), m.rint(x), m.all(i, 0),
        m.any(i), m.nextafter(y, 9), m.astype(y, m.int8), m.shape(x)[0] + m.ndim(x) + m.size(i) + i,
    ],
    "creation": lambda m, nn, x, y, i: [
        m.zeros(x.shape), m.ones(4, m.int8), m.full((2, *x.shape), x), m.zeros_like(i), m.tri(3, 4),
        m.ones_like(x), m.full_like(x, 2), m.arange(1, len(x) + 4, 2), m.eye(*x.shape, 1),
        m.identity(len(x)), m.array([x, y]), m.asarray(i, m.result_type(x, i)), m.positive(x),
    ],
    "rearranging": lambda m, nn, x, y, i: [
        m.reshape(x, (-1, 1)), m.ravel(x), m.transpose(x), m.swapaxes(x, 0, 1), m.flip(x, 1),
        m.moveaxis(x, 0, 1), m.expand_dims(x, 1), m.squeeze(x[:1]),
        m.broadcast_to(x, (2, *x.shape)),
        m.stack([x, y], 1), m.concatenate([x, y]), m.split(x, [1], 1), m.matrix_transpose(x),
        m.repeat(x, 2, 1), m.repeat(x, np.arange(len(x)) + 1, 0), m.tril(x), m.clip(x, 1, y + 3),
        m.atleast_1d(x[0, 0]), m.atleast_2d(x[0]), m.take(x, i % len(x), 0),
    ],
    "statistics": lambda m, nn, x, y, i: [
        m.prod(x, 0), m.min(x, 1), m.mean(x, 0), m.var(x, correction=1), m.std(x), m.argmax(x, 0),
        m.argmin(x), m.cumulative_sum(x, axis=1, include_initial=True), m.matmul(x, y[0]),
        m.cumulative_prod(x, axis=0), m.dot(x.T, y), nn.glu(m.hstack([x, y])), nn.tanh(x),
    ],
    "slicing": lambda m, nn, x, y, i: [
        m.dynamic_slice_in_dim(x, i[0, 0], 2, 1),
        m.dynamic_update_slice_in_dim(x, y[:, :1], i[0, 0], 1),
    ],
    "resizing": lambda m, nn, x, y, i: [
        nn.resize(x, (4, 7), method) for method in ("nearest", "bilinear")
    ],
}  # fmt: skip
#: The entries that take an array with no elements.
TAKES_EMPTY = {"exponentials", "angles", "rounding", "integers", "logic"}
SHAPES = st.sampled_from([(3, 5), (2, 17), (1, 2), (5, 3)])
few = settings(max_examples=max(settings.default.max_examples // 10, 1))


def arrays(shape, seed):
    """Distinct, and off the round numbers where derivatives jump."""
    random, size = np.random.default_rng(seed), int(np.prod(shape))
    values = np.float32(random.permutation(np.linspace(-1.93, 2.17, 2 * size))).reshape(2, *shape)
    return *values, random.integers(-4, 5, shape).astype(np.int32)


def compare(transformed, args, target):
    actual = staged.compile(lambda *a: transformed(staged, OURS, *a), target=target)(*args)
    expected = jax.jit(lambda *a: transformed(jax, JAX, *a))(*args)
    assert_same(
        optree.tree_leaves(actual), list(map(np.asarray, optree.tree_leaves(expected))), 1e-5
    )


@on_both
@pytest.mark.parametrize("name", TABLE)
@few
@given(SHAPES, st.integers(0, 99), st.sampled_from(["special", "plain", "empty"]))
def test_values(target, name, shape, seed, kind):
    x, y, i = arrays((0, 3) if kind == "empty" and name in TAKES_EMPTY else shape, seed)
    if kind == "special" and name in (
        "exponentials",
        "angles",
        "rounding",
        "binary",
        "sorting",
        "logic",
    ):
        x.flat[:4] = [np.nan, np.inf, -np.inf, 0][: x.size]
    compare(lambda t, spaces, *a: TABLE[name](*spaces, *a), (x, y, i), target)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "float16", "bfloat16"])
@pytest.mark.parametrize("name", ["rounding", "rearranging", "sorting", "reading"])
def test_values_in_other_dtypes(name, dtype):
    x, y, i = arrays((3, 5), 0)
    x, y = (np.round(np.abs(a) * 4 + 1).astype(dtype) for a in (x, y))
    compare(lambda t, spaces, *a: TABLE[name](*spaces, *a), (x, y, i), "cpu")


def test_the_table_calls_every_function():
    called = set()

    class Watched:
        def __init__(self, module):
            self._module = module

        def __getattr__(self, name):
            called.add(value := getattr(self._module, name))
            return value

    spaces = list(map(Watched, OURS))
    staged.compile(lambda *a: [f(*spaces, *a) for f in TABLE.values()]).trace(*arrays((3, 5), 0))
    public = {name: getattr(module, name) for module in OURS for name in module.__all__}
    ours = {n: f for n, f in public.items() if inspect.isfunction(f) and "staged" in f.__module__}
    # These take no float matrix, or JAX spells them differently. They have tests of their own.
    assert {name for name, function in ours.items() if function not in called} == {
        "can_cast", "from_dlpack", "isdtype", "avg_pool", "max_pool", "conv", "conv_transpose",
        "batch_norm", "group_norm", "layer_norm", "rms_norm", "dot_product_attention",
    }  # fmt: skip


def test_functions_outside_the_table():
    snp, (x, _, _) = staged.numpy, arrays((2, 6, 5), 0)
    assert snp.can_cast("int8", "float16") and not snp.can_cast("float32", "int64")
    assert snp.isdtype("bfloat16", "real floating") and not snp.isdtype("bool", ("numeric",))
    assert_same(snp.from_dlpack(x), x)
    expected = jax.nn.standardize(x.reshape(2, 3, 10), epsilon=1e-5).reshape(x.shape) * x[0, :, :1]
    assert_same(staged.compile(lambda x: staged.nn.group_norm(x, 3, x[0, :, 0]))(x), expected, 1e-5)


def _floats(name, spaces, i):
    def f(x, y):
        leaves = optree.tree_leaves(TABLE[name](*spaces, x, y, i))
        return [leaf for leaf in leaves if leaf.dtype == np.float32]

    return f


def _derivatives(f, t, x, y):
    """Each result by itself, as one NaN would spread through a sum of them."""
    results, tangents = t.jvp(f, (x, y), (y, x * x))
    pulled = [t.vjp(lambda *a, k=k: f(*a)[k], x, y)[1](r * r + 1) for k, r in enumerate(results)]
    return tangents, pulled


@pytest.mark.parametrize("name", sorted(set(TABLE) - {"integers", "logic"}))
@few
@given(SHAPES, st.integers(0, 99))
def test_derivatives(name, shape, seed):
    x, y, i = arrays(shape, seed)
    if name in ("exponentials", "angles", "binary"):  # Within every function's domain.
        x = np.abs(x) / 3 + 0.05
    if name == "writing":  # JAX differentiates a replacement only within range.
        i = np.abs(i) % min(shape)
    compare(
        lambda t, spaces, x, y, i: _derivatives(_floats(name, spaces, i), t, x, y), (x, y, i), "cpu"
    )


@pytest.mark.parametrize("name", TABLE)
@few
@given(
    SHAPES,
    st.integers(0, 99),
    st.sampled_from([(0, 0, 0), (None, 0, None), (0, None, 0), (None, None, 0)]),
)
def test_batching(name, shape, seed, axes):
    args = [
        a[0] if axis is None else a for a, axis in zip(arrays((3, *shape), seed), axes, strict=True)
    ]
    compare(
        lambda t, spaces, *a: t.vmap(lambda *b: TABLE[name](*spaces, *b), axes)(*a), args, "cpu"
    )


def _layers(t, x, w):
    options = {"stride": (2, 1), "padding": [(1, 0), (2, 1)], "dilation": (1, 2), "groups": 2}
    if t is staged:
        nn = staged.nn
        pools = [nn.max_pool(x, 3, stride=2, padding="SAME"), nn.avg_pool(x, 2, stride=3)]
        return [
            nn.conv(x, w, **options),
            nn.conv_transpose(x, w[:4], stride=2, padding="SAME"),
            *pools,
        ]
    conv = lax.conv_general_dilated
    grown = jax.numpy.zeros((len(x), 2, 2 * x.shape[2], 2 * x.shape[3]))
    return [
        conv(x, w, (2, 1), options["padding"], rhs_dilation=(1, 2), feature_group_count=2),
        jax.vjp(lambda y: conv(y, w[:4], (2, 2), "SAME"), grown)[1](x)[0],
        lax.reduce_window(x, -np.inf, lax.max, (1, 1, 3, 3), (1, 1, 2, 2), "SAME"),
        lax.reduce_window(x, 0.0, lax.add, (1, 1, 2, 2), (1, 1, 3, 3), "VALID") / 4,
    ]


@on_both
def test_derivatives_and_batching_of_convolution_and_pooling(target):
    def transformed(t, spaces, x, w):
        results, pull = t.vjp(lambda x, w: _layers(t, x, w), x[0], w[0])
        pushed = t.jvp(lambda x, w: _layers(t, x, w), (x[0], w[0]), (x[1], w[1]))
        mapped = [
            t.vmap(lambda *a: _layers(t, *a), (0, axis))(x, v) for axis, v in ((0, w), (None, w[0]))
        ]
        return pushed, pull(results), mapped

    compare(transformed, (arrays((2, 2, 4, 7, 6), 0)[0], arrays((2, 6, 2, 3, 2), 1)[0]), target)
