"""Every public function, as expressions that mean the same in staged and in JAX.

`m` is the numpy namespace and `nn` the other. `x` and `y` are matrices of a drawn shape and dtype,
`z` has an axis of 3 before those two, and `i` is an int32 matrix of values from -4 to 4. `image` is
[2, 4, height, width] and `w` is [6, 2, 3, 2], in the dtype of `x`.
"""

import math
import types

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import staged


def _each(template, names):
    return [template.format(name) for name in names.split()]


def _listed(text):
    return [part.strip() for line in text.splitlines() for part in line.split(";") if part.strip()]


TABLE = {
    "exponentials": [
        *_each("m.{}(x)", "exp exp2 expm1 log log2 log10 log1p sqrt sinh cosh tanh asinh atanh"),
        "m.acosh(m.add(x, 1))",
    ],
    "angles": _each("m.{}(x)", "sin cos tan asin acos atan deg2rad rad2deg"),
    "rounding": _each(
        "m.{}(x)",
        "floor ceil trunc round rint sign abs negative positive square reciprocal nan_to_num real "
        "imag",
    ),
    "binary": [
        *_each("m.{}(x, y[:1])", "add subtract multiply divide maximum minimum atan2 copysign"),
        *_each("m.{}(x, y)", "hypot logaddexp mod floor_divide"),
        *_listed("""
            m.pow(m.abs(x), m.abs(y)); m.pow(x, 3); m.pow(2.0, x); m.maximum(x, i); m.minimum(2, x)
            m.divide(x, 2); m.floor_divide(i, 3); m.mod(i, -3); m.clip(x, 1, 2); m.clip(x, y, 3)
        """),
    ],
    "activations": [
        *_each("nn.{}(x)", "relu relu6 leaky_relu hard_tanh hard_sigmoid hard_silu silu sigmoid"),
        *_each("nn.{}(x)", "gelu elu celu selu softplus log_sigmoid soft_sign mish erf tanh"),
        *_listed("nn.gelu(x, approximate=False); nn.glu(m.hstack([x, y]))"),
    ],
    "logic": [
        *_each("m.{}(x, y)", "equal not_equal less less_equal greater greater_equal isclose"),
        *_each("m.{}(x, i)", "logical_and logical_or logical_xor greater array_equal allclose"),
        *_each("m.{}(x, y)", "bitwise_and bitwise_or bitwise_xor nextafter"),
        *_each("m.{}(x)", "logical_not invert isnan isinf isfinite signbit"),
        *_listed("""
            m.left_shift(x, 2); m.right_shift(x, 1); m.isin(x, y[:1]); m.where(i, x, 1)
            m.where(i > 0, x, y); m.pow(i, m.abs(i)); nn.one_hot(i, 3); m.astype(x, m.float16)
            m.astype(x, m.int32); m.shape(x)[0] + m.ndim(x) + m.size(z) + i
        """),
    ],
    "creation": _listed("""
        m.zeros(x.shape); m.ones(4, m.int8); m.full((2, *x.shape), x); m.full((2, 2), 1.5)
        m.zeros_like(i); m.ones_like(x); m.ones_like(x, m.float16); m.full_like(x, 2); m.arange(5)
        m.arange(1, len(x) + 4, 2); m.arange(1, 0, -0.25); m.eye(*x.shape, 1); m.identity(len(x))
        m.tri(*x.shape); m.array([x, y]); m.array([[1, 2], [3, 4]]); m.asarray([1, 2.5])
        m.asarray(i, m.result_type(x, i)); m.linspace(x, y, 4, axis=1)
        m.meshgrid(x.ravel(), y.ravel()[:2])
    """),
    "shapes": _listed("""
        m.reshape(z, (3, -1)); m.ravel(z); m.transpose(z); m.transpose(z, (1, -1, 0))
        m.swapaxes(z, 0, -1); m.moveaxis(z, (0, 1), (2, 0)); m.expand_dims(x, (0, -1))
        m.squeeze(z[:1]); m.broadcast_to(x[:, :1], (2, *x.shape)); m.matrix_transpose(z); m.flip(z)
        m.flip(x, 1); m.broadcast_arrays(x, y[:1]); m.atleast_1d(x[0, 0]); m.atleast_2d(x[0])
        m.roll(z, 7); m.roll(z, (1, -2), (0, 2)); m.diagonal(x, 1); m.diag(x.ravel()[:9], -1)
        m.tril(z, -1); m.triu(x, 1)
    """),
    "joining": _listed("""
        m.stack([x, y], -1); m.concatenate([x, i, y[:, :0]], 1); m.concatenate([x, y], None)
        m.hstack([x, y]); m.vstack([x, y]); m.append(x, y); m.split(z, 3); m.split(x, [1], 1)
        m.array_split(x, 2); m.unstack(z); m.tile(x, (2, 1, 2)); m.repeat(z, 2, 1); m.repeat(x, 2)
        m.repeat(x, np.arange(len(x)) + 1, 0); m.diff(x, axis=0, prepend=y[:1])
    """),
    "padding": [
        *_each("m.pad(x, (1, 3), '{}')", "constant edge reflect symmetric wrap mean maximum"),
        *_listed("m.pad(x, 1, constant_values=y[0, 0]); m.pad(z, 1, constant_values=(1, 2))"),
    ],
    "reductions": [
        *_each("m.{}(x)", "sum max mean argmin any"),
        *_each("m.{}(z, 1, keepdims=True)", "sum min mean argmax all"),
        *_listed("""
            m.prod(z, 0); m.min(z, (0, 2)); m.sum(x, where=i > 0); m.count_nonzero(x, 0); m.trace(x)
            m.max(x, 1, initial=0, where=i > 0); m.cumsum(x); m.cumprod(z, 0)
            m.cumulative_sum(x, axis=1, include_initial=True); m.cumulative_prod(z, axis=0)
        """),
    ],
    "statistics": _listed("""
        m.var(z, 0); m.var(x, correction=1); m.std(z, (0, 2), ddof=1); m.linalg.norm(x)
        m.linalg.norm(x, 1, 0); m.linalg.norm(x, np.inf); m.linalg.vector_norm(z, axis=0)
        m.linalg.matrix_norm(z); nn.softmax(x); nn.softmax(z, (0, 2)); nn.log_softmax(x, 0)
        nn.logsumexp(x); nn.softmax(x, where=i > 0)
    """),
    "products": _listed("""
        m.matmul(x, y.T); m.matmul(z, y[0]); m.matmul(y[:, 0], z); m.matmul(z[:, None], z.mT)
        m.matmul(x[0], y[0]); m.dot(x, z.mT); m.dot(x, 2); m.tensordot(x, y, (0, 0)); m.inner(x, y)
        m.outer(x, y[:1]); m.kron(x, y[:2, :2]); m.vecdot(x, y); m.vdot(x, y)
        m.einsum('bij,bkj->bik', z, z); m.einsum('...j,kj', z, y); m.einsum('abc->ca', z)
        m.einsum('ab,cb,cd->da', x, y, x); m.einsum('aa->a', x[:2, :2]); m.einsum('ab,ab', x, y)
    """),
    "sorting": _listed("""
        m.sort(x, 0); m.argsort(x, None); m.argsort(i, descending=True); nn.top_k(y, 2)
        m.searchsorted(m.sort(i.ravel()), i, 'right'); m.searchsorted(m.sort(x[0]), y)
    """),
    "reading": _listed("""
        m.take(z, i % 3, 0); m.take(x, i % max(x.size, 1)); m.take_along_axis(z, i[None] % 3, 0)
        m.dynamic_slice(x, i[0, [0, -1]], (1, 1)); m.dynamic_index_in_dim(x, i[0, 0], 1)
        m.dynamic_slice_in_dim(z, i[0, 0], 2); m.at(z)[i % 3].get()
    """),
    "writing": _listed("""
        m.at(x)[1:, ::2].set(y[0, 0]); m.at(x)[i[:, 0]].add(y); m.at(x)[i, i[::-1]].max(y)
        m.at(x)[:, i[0]].min(y); m.at(z)[i[0, 0] % 3].set(y); m.at(x)[..., -1].multiply(y[:, 0])
        m.at(x)[None, 0].add(1); m.dynamic_update_slice(x, y[:1, :2], i[0, [0, -1]])
        m.dynamic_update_slice_in_dim(x, y[:, :1], i[0, 0], 1)
    """),
    "indexing": _listed("""
        z[1]; z[-1, 0]; z[..., ::-1]; z[None, 1:, None, ::2]; z[:, -10:10]; z[2:1]; z[..., 4:0:-2]
        z[i[0] % 3]; z[:, i % len(x)]; z[i[0] % 3, :, i[0] % x.shape[1]]; z[i[0, 0] % 3, 0]
        z[:, 0, np.array([0, -1])]; z[np.array([0, 2]), ..., None, 0]; x.at[0].add(y[0])
    """),
    "operators": _listed("""
        x + 1; 1 - x; 2 * x; 1 / x; i // 2; 7 % (i + 5); x**2; 2.0**x; -x; +x; abs(x); ~i; i & 1
        1 | i; i ^ i; x < y; x >= 0; i == 1; x @ y.mT; np.float32(2) * x; z.T; z.reshape(3, -1)
        np.ones(x.shape, np.float32) + x; z.transpose(2, 0, 1); z.flatten(); z.sum(0); x.clip(0)
        x.mean(axis=-1, keepdims=True); x.astype(m.bfloat16); z.argmax(0); list(z)
    """),
    "convolution": _listed("""
        nn.conv(image, w, stride=(2, 1), padding=[(1, 0), (2, 1)], dilation=(1, 2), groups=2)
        nn.conv(image[:, :2], w, padding='SAME'); nn.conv(image[:, :2, 0], w[:, :, 0], stride=2)
        nn.conv(image[None, :, :, :3], w[..., None], padding='SAME')
        nn.conv(image, w[:4, :1], padding='SAME', groups=4)
        nn.conv(m.moveaxis(image[:, :2], 1, 3), m.transpose(w, (2, 3, 1, 0)), layout='NHWC')
        nn.conv_transpose(image, w[:4], stride=2, padding='SAME')
    """),
    "layers": _listed("""
        nn.max_pool(image, 3, stride=2, padding='SAME'); nn.avg_pool(image, 2, stride=3)
        nn.resize(x, (4, 7), 'nearest'); nn.resize(x, (4, 7), 'bilinear')
        nn.layer_norm(z, x[0], y[0], axis=0); nn.rms_norm(z, x[0]); nn.group_norm(image, 2)
        nn.batch_norm(z, x[0], m.abs(y[0]), x[-1], y[-1], axis=-1)
        nn.dot_product_attention(image[:, :, :2], image[:, 1:, :1], image[:, :3, 1:2])
        nn.dot_product_attention(z, z, z, mask=z[:, 0, 0] > 0, scale=0.3)
        nn.dot_product_attention(z, z, z, bias=z[:, :1, 0], is_causal=True)
    """),
}
#: Written with operators and indices, which are NumPy's own outside a trace.
TRACED_ONLY = {"indexing", "operators"}


def differs_by_design(expression, x):
    if not np.isfinite(x).all():  # JAX multiplies by weights of 0, which spreads NaN.
        return "linspace" in expression or "bilinear" in expression
    # As in NumPy, an empty axis has no mean to pad with, and no first element.
    parts = [] if x.size else ["'mean'", "m.take(x", "z[-1, 0]", "z[:, 0", "None, 0]"]
    parts += {
        "bool": ["'mean'", "divide"],  # Division by False gives NaN or 0, as in NumPy.
        "uint32": ["(x, i", "[x, i"],  # With int32 it gives int64, and loses nothing.
        "float16": ["attention"],  # JAX has none on a CPU.
        "float64": ["attention"],  # JAX's softmax there is in float32.
    }.get(x.dtype.name, [])
    if x.dtype.kind in "iu":  # The array API widens small integers, and JAX does not.
        parts.append("cumulative_prod")
    return any(part in expression for part in parts)


def _floats_only(function):
    def checked(x, *args, **kwargs):
        if not jnp.issubdtype(x.dtype, jnp.floating):
            raise TypeError("this reference takes floats")
        return function(x, *args, **kwargs)

    return checked


def _conv(x, w, stride=1, padding="VALID", dilation=1, groups=1, layout=None):
    stride, dilation = (np.broadcast_to(n, x.ndim - 2).tolist() for n in (stride, dilation))
    numbers = layout and (layout, "HWIO", layout)
    return lax.conv_general_dilated(x, w, stride, padding, None, dilation, numbers, groups)


def _conv_transpose(x, w, stride, padding):
    grown = jnp.zeros((len(x), w.shape[1], *(stride * n for n in x.shape[2:])), x.dtype)
    return jax.vjp(lambda y: _conv(y, w, stride, padding), grown)[1](x)[0]


def _pooled(x, start, combine, window, stride, padding="VALID"):
    sizes = (1, 1, window, window), (1, 1, stride, stride)
    return lax.reduce_window(x, np.array(start, x.dtype), combine, *sizes, padding)


def _pad(x, widths, *mode, **options):
    """JAX's own derivative for a fill is the whole sum less the inner one, which cancels."""
    if not isinstance(fill := options.get("constant_values"), jax.Array):
        return jnp.pad(x, widths, *mode, **options)
    return jnp.where(jnp.pad(jnp.ones(x.shape, bool), widths), jnp.pad(x, widths), fill)


def _standardized(x, axis):
    return jax.nn.standardize(x, axis, epsilon=1e-5, algorithm="stable")


_LAYERS = {
    "erf": lax.erf,
    "conv": _conv,
    "conv_transpose": _conv_transpose,
    "max_pool": lambda x, *args, **kwargs: _pooled(x, -math.inf, lax.max, *args, **kwargs),
    "avg_pool": lambda x, window, stride: _pooled(x, 0, lax.add, window, stride) / window**2,
    "resize": jax.image.resize,
    "layer_norm": lambda x, scale, bias, axis: _standardized(x, axis) * scale + bias,
    "rms_norm": lambda x, scale: x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * scale,
    "group_norm": lambda x, n: _standardized(x.reshape(len(x), n, -1), -1).reshape(x.shape),
    "batch_norm": lambda x, mean, var, scale, bias, axis: (
        (x - mean) * lax.rsqrt(var + 1e-5) * scale + bias
    ),
}
_DYNAMIC = {name: getattr(lax, name) for name in dir(lax) if name.startswith("dynamic_")}
OURS = {"m": staged.numpy, "nn": staged.nn}
JAX = {
    "m": types.SimpleNamespace(**{**vars(jnp), **_DYNAMIC, "pad": _pad}, at=lambda x: x.at),
    "nn": types.SimpleNamespace(
        **{n: _floats_only(f) for n, f in {**vars(jax.nn), **_LAYERS}.items() if n != "one_hot"},
        one_hot=jax.nn.one_hot,
        top_k=lambda x, k: tuple(lax.top_k(x, k)),
    ),
}


def evaluate(expression, spaces, arrays):
    return eval(expression, {"np": np, **spaces, **arrays})
