"""Every public function, as expressions that mean the same in staged and in JAX.

`m` is the numpy namespace, `la` its linear algebra, `r` random numbers, `t` the transforms and `nn`
the layers. `x` and `y` are matrices of a drawn shape and dtype, `z` has an axis of 3 before those
two, and `i` is an int32 matrix of values from -4 to 4. `image` is [2, 4, height, width] and `w` is
[6, 2, 3, 2], in the dtype of `x`. So is `s`, two 5 x 5 matrices with well-spaced eigenvalues.
"""

import math
import types

import jax
import jax.numpy as jnp
import jax.scipy.linalg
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
    "modes": [
        *_each("m.take(x, i, 0, mode='{}')", "wrap clip fill"),
        *_each("m.take_along_axis(x, i, 0, mode='{}')", "clip fill"),
        *_each("m.at(z)[i[0], :, i[-1]].get(mode='{}')", "clip fill"),
        *_each("m.at(x)[i[:, 0]].add(y, mode='{}')", "clip drop"),
        *_listed("""
            m.take(z, i, 1, mode='fill', fill_value=1); m.at(z)[:, i, None].get(mode='fill')
            m.at(z)[5, i[0]].get(mode='fill', fill_value=0); m.at(z)[7].set(y, mode='clip')
            nn.segment_sum(x, i[:, 0], 3); nn.segment_sum(x.ravel(), i.ravel(), 2, mode='clip')
        """),
    ],
    "sets": _listed("""
        m.nonzero(x > 0, size=9); m.nonzero(i, size=60, fill_value=(-1, 7)); m.argwhere(i, size=3)
        m.flatnonzero(x, size=4); m.unique(x, size=20); m.unique(i, True, True, True, size=12)
        m.unique(i[:, [0, -1]] > 0, False, True, True, 0, size=4, fill_value=False)
        m.bincount(i.ravel(), length=3); m.bincount(i[0], x[0], length=6)
    """),
    "quantiles": [
        *_each("m.quantile(x, 0.3, 1, method='{}')", "linear lower higher midpoint nearest"),
        *_listed("""
            m.median(z, (0, 2)); m.quantile(z, m.array([0.140625, 0.90625]), 1, keepdims=True)
            m.percentile(x, 37); m.nanmedian(x, 0); m.nanquantile(z, 0.3); m.nanpercentile(x, 71, 1)
        """),
    ],
    "skipping": [
        *_each("m.nan{}(z, 0)", "sum prod mean var std max min argmax argmin cumsum cumprod"),
        *_each("m.nan{}(x, 1, keepdims=True, where=i != 0)", "sum mean var"),
    ],
    "signals": [
        *_each("m.convolve(x.ravel(), w.ravel()[:4], '{}')", "full same valid"),
        *_each("m.correlate(w.ravel()[:4], s.ravel(), '{}')", "full same valid"),
        *_listed("""
            m.convolve(w[0, 0, 0], s.ravel(), 'same'); m.hanning(7); m.hamming(4)
            m.interp(y, m.sort(w.ravel()), w.ravel()[::-1]); m.interp(y, m.arange(5), s[0, 0], 1, 0)
            m.interp(y, m.linspace(-1, 1, 5), s[0, 0], 'extrapolate', 'extrapolate')
            m.interp(y, m.linspace(0, 1.484375, 5, dtype=m.sin(y).dtype), s[0, 0], period=1.25)
        """),
    ],
    "complex": [
        *_each("m.{}(y + 1j * y[::-1, ::-1])", "abs angle conj real imag exp log sqrt tanh"),
        *_listed("""
            y * (1 + 2j) / (y[:1] - 1j); (y + 2j) @ (y.T * 1j - 1); m.iscomplexobj(y * 1j) + i
            m.var(y * (1 + 1j), 0); m.astype(y, m.complex64).imag; m.vdot(y * 1j, y + 1j)
        """),
    ],
    "fourier": [
        *_each("m.fft.{}(y, 12)", "fft ifft rfft irfft hfft ihfft"),
        *_each("m.fft.{}(s)", "fft2 ifft2 rfft2 irfft2 fftn ifftn rfftn irfftn"),
        *_listed("""
            m.fft.fft(m.add(y, 1j), 17, 0, 'ortho'); m.fft.irfft(m.add(y, 1j), 7, norm='forward')
            m.fft.fftn(y, (4, 3), (1, 0)); m.fft.fftshift(x); m.fft.ifftshift(z, (0, 2))
            m.fft.fftfreq(6, 0.5); m.fft.rfftfreq(7)
        """),
    ],
    "solving": _listed("""
        la.solve(s, w[:5, 0, :, 0]); la.solve(s[0], s); la.solve(s, s[0, 0]); la.inv(s); la.det(s)
        la.det(s[:, :3, :3]); tuple(la.slogdet(-s)); la.solve_triangular(s, s.mT, lower=True)
        la.solve_triangular(s[0], s[1, 0], 'C'); la.cho_solve((s, True), s)
        la.solve_triangular(s, s, 1, True, True)
    """),
    "decompositions": _listed("""
        la.cholesky(s); la.cholesky(s, upper=True); tuple(la.qr(s[..., :3])); la.qr(s[:, :3], 'r')
        tuple(la.qr(s, 'complete')); la.eigvalsh(s); projectors(la.eigh(s)[1]); la.svdvals(s[0, :2])
        projectors(la.svd(s[..., :4], False)[0]); projectors(la.svd(s)[2].mT); la.norm(s[0], 2)
        la.matrix_norm(s, ord='nuc')
    """),
    "random": [
        *_each("r.{}(r.PRNGKey(i[0, 0]), x.shape)", "bits uniform normal gumbel exponential"),
        *_listed("""
            r.split(r.PRNGKey(3), 3); r.fold_in(r.PRNGKey(-3), i[0, 0]); r.bits(r.key(2**31), (3,))
            r.uniform(r.key(1), y.shape, float, y, 9); r.bernoulli(r.key(2), m.abs(y))
            r.truncated_normal(r.key(3), -1, m.abs(y)); r.randint(r.key(4), i.shape, i, 70)
            r.categorical(r.key(5), y); r.permutation(r.key(6), x)
            r.choice(r.key(7), y, (4,), axis=1)
        """),
    ],
    "transforms": _listed("""
        t.switch(i[0, 0], [m.sin, m.cos, m.exp], y); t.associative_scan(m.add, s, True, 1)
        t.jacfwd(lambda v: m.sin(v) * v[0])(w[0, 0]); t.jacrev(lambda v: v @ v.T)(w[0, 0])
        t.hessian(lambda v: m.cos(v @ v))(w[0, 0, 0])
        t.checkpoint(lambda v: m.multiply(m.tanh(v), y))(y)
        doubled_forwards(t, m)(y); doubled_backwards(t, m, y)
    """),
}
#: Written with operators and indices, which are NumPy's own outside a trace.
TRACED_ONLY = {"indexing", "operators", "complex"}


def projectors(vectors):
    """Each column times its own conjugate, in which its sign cancels."""
    return vectors[..., None] * vectors.conj().mT[..., None, :, :]


def doubled_forwards(t, m):
    """The sine, with twice its derivative, so that a rule which is ignored shows."""
    f = t.custom_jvp(m.sin)
    f.defjvps(lambda tangent, _, x: 2 * m.cos(x) * tangent)
    return f


def doubled_backwards(t, m, y):
    f = t.custom_vjp(m.sin)
    f.defvjp(lambda x: (m.sin(x), x), lambda x, cotangent: (2 * m.cos(x) * cotangent,))
    return t.grad(lambda x: f(x).sum())(y)


def differs_by_design(expression, x):
    # JAX multiplies by weights of 0, which spreads NaN.
    parts = [] if np.isfinite(x).all() else ["linspace", "bilinear"]
    # As in NumPy, an empty axis has no mean to pad with, and no first element.
    parts += [] if x.size else ["'mean'", "m.take(x", "z[-1, 0]", "z[:, 0", "None, 0]"]
    # JAX ignores `fill_value` for an empty array, and loses an axis of it.
    parts += [] if x.size else ["m.take(z, i, 1, mode", "fill_value=(-1", "m.unique(i[:, "]
    parts += ["r."] * (x.itemsize == 8)  # JAX's 64-bit mode has other seeds and default dtypes.
    parts += [
        "la.solve",
        "la.inv",
        "det(",
        "la.ch",
        "la.qr",
        "la.eig",
        "la.svd",
        "la.norm(s",
        "'nuc'",
        "m.fft.r",
        "m.fft.ih",
    ] * (x.dtype.itemsize == 2 and x.dtype.kind in "fV")  # JAX has these only in 32 and 64 bits.
    parts += {
        # Division by False gives NaN or 0, as in NumPy. JAX adds no bools, unless there are none.
        "bool": ["'mean'", "divide", "bincount(i[0], x"],
        "uint32": [
            "(x, i",
            "[x, i",
            "(y, m.arange",
        ],  # With int32 it gives int64, and loses nothing.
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
OURS = {
    "m": staged.numpy,
    "la": staged.numpy.linalg,
    "nn": staged.nn,
    "r": staged.random,
    "t": staged,
}
JAX = {
    "la": types.SimpleNamespace(**{**vars(jax.scipy.linalg), **vars(jnp.linalg)}),
    "r": jax.random,
    "t": types.SimpleNamespace(
        **vars(jax), switch=lax.switch, associative_scan=lax.associative_scan
    ),
    "m": types.SimpleNamespace(**{**vars(jnp), **_DYNAMIC, "pad": _pad}, at=lambda x: x.at),
    "nn": types.SimpleNamespace(
        **{n: _floats_only(f) for n, f in {**vars(jax.nn), **_LAYERS}.items() if n != "one_hot"},
        one_hot=jax.nn.one_hot,
        segment_sum=jax.ops.segment_sum,
        top_k=lambda x, k: tuple(lax.top_k(x, k)),
    ),
}


def evaluate(expression, spaces, arrays):
    helpers = {f.__name__: f for f in (projectors, doubled_forwards, doubled_backwards)}
    return eval(expression, {"np": np, **helpers, **spaces, **arrays})
