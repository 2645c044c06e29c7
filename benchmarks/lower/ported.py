"""What programs that come from JAX spend their time on, beside `jax.jit` and NumPy."""

import builtins
import types
from pathlib import Path

import numpy as np

import staged
from benchmarks.support.arrays import normal
from benchmarks.support.contest import Contender, contest

_EXAMPLES = Path(__file__).parents[2] / "examples"
#: Chains part ways at the first coin that rounds differently, so only their statistics agree.
_EXAMPLE_TOLERANCES = {"sampler": 5e-2, "log_mel": 1e-4, "gaussian_process": 1e-2}


def _library(engine):
    """staged, or JAX under staged's names."""
    if engine == "staged":
        return staged
    if engine == "numpy":
        return types.SimpleNamespace(numpy=np, compile=lambda f: f)
    import jax
    import jax.scipy.linalg

    def names(*modules, **more):
        return types.SimpleNamespace(**{k: v for x in modules for k, v in vars(x).items()} | more)

    def conv(x, w, stride, padding, layout):
        widths, numbers = [(padding,) * 2] * 2, (layout, "HWIO", layout)
        return jax.lax.conv_general_dilated(x, w, (stride,) * 2, widths, None, None, numbers)

    def conv_transpose(x, w, stride, padding, layout):
        widths, numbers = [(len(w) - 1 - padding,) * 2] * 2, (layout, "HWIO", layout)
        return jax.lax.conv_transpose(x, w, (stride,) * 2, widths, None, numbers, True)

    numpy = names(jax.numpy, linalg=names(jax.scipy.linalg, jax.numpy.linalg))
    layers = names(jax.nn, top_k=jax.lax.top_k, conv=conv, conv_transpose=conv_transpose)
    return names(jax.lax, jax, compile=jax.jit, numpy=numpy, nn=layers)


def _top_k(shape, count):
    return lambda s, x: tuple(s.nn.top_k(x, count)), lambda: [normal(*shape)]


def _strided_gradient(side, channels, features, window):
    def gradient(s, x, w, t):
        options = {"stride": 2, "padding": window // 2, "layout": "NHWC"}
        return s.grad(lambda x: (s.nn.conv(x, w, **options) * t).sum())(x)

    shapes = (
        (8, side, side, channels),
        (window, window, channels, features),
        (8, side // 2, side // 2, features),
    )
    return gradient, lambda: [normal(*shape) for shape in shapes]


def _transposed(side, channels, features, window):
    def layer(s, x, w):
        return s.nn.conv_transpose(x, w, stride=2, padding=1, layout="NHWC")

    return layer, lambda: [
        normal(4, side, side, channels),
        normal(window, window, features, channels),
    ]


def _concatenate(shape_of, axis):
    return lambda s, *parts: s.numpy.concatenate(parts, axis), lambda: [
        normal(*shape_of(at)) + at for at in range(200)
    ]


def _lstm_gradient(steps, width):
    def loss(s, weights, xs):
        def step(state, x):
            gates = x @ weights[0] + state[0] @ weights[1] + weights[2]
            forget, keep, show, new = s.numpy.split(gates, 4, -1)
            cell = s.nn.sigmoid(forget) * state[1] + s.nn.sigmoid(keep) * s.numpy.tanh(new)
            hidden = s.nn.sigmoid(show) * s.numpy.tanh(cell)
            return (hidden, cell), hidden

        return (s.scan(step, (s.numpy.zeros((1, width)),) * 2, xs)[1] ** 2).sum()

    def arrays():
        w = normal(2, width, 4 * width) / width**0.5
        return [(w[0], w[1], normal(4 * width)), normal(steps, 1, width)]

    return lambda s, *given: s.grad(lambda *x: loss(s, *x))(*given), arrays


def _fir(samples, taps):
    return lambda s, x, h: s.numpy.convolve(x, h, "same"), lambda: [normal(samples), normal(taps)]


def _reflect(shape, widths):
    return lambda s, x: s.numpy.pad(x, widths, "reflect"), lambda: [normal(*shape)]


def _sort(*shape):
    return lambda s, x: s.numpy.sort(x), lambda: [normal(*shape)]


def _fourier(name, *shape):
    def arrays():
        return [normal(*shape) if name == "rfft" else normal(*shape, 2).view(np.complex64)[..., 0]]

    return lambda s, x: getattr(s.numpy.fft, name)(x), arrays


def _factor(name, *shape):
    def arrays():
        a = normal(*shape, shape[-1])
        return [a @ a.mT / shape[-1] + np.eye(shape[-1], dtype="f")]

    return lambda s, a: getattr(s.numpy.linalg, name)(a), arrays


#: Each is a function of the library and some arrays, and what makes those.
BESIDE_JAX = {
    "top_k, 50 of 50,257": _top_k((50257,), 50),
    "top_k, 10 of 64 x 32,000": _top_k((64, 32000), 10),
    "top_k, 5 of 1,000 x 1,000": _top_k((1000, 1000), 5),
    "Input gradient, 3 x 3 by 2, 8 x 56 x 56 x 64": _strided_gradient(56, 64, 128, 3),
    "Input gradient, 7 x 7 by 2, 8 x 64 x 64 x 3": _strided_gradient(64, 3, 64, 7),
    "Transposed convolution, 3 x 3 by 2": _transposed(32, 64, 32, 3),
    "Transposed convolution, 4 x 4 by 2": _transposed(32, 64, 32, 4),
    "Concatenating 200 of 64 x 64 by rows": _concatenate(lambda at: (64, 64), 0),
    "Concatenating 200 of 256 x 16 to 48 by columns": _concatenate(
        lambda at: (256, 16 + at % 3 * 16), 1
    ),
    "Concatenating 200 vectors of 100 to 5,075": _concatenate(lambda at: (100 + 25 * at,), 0),
    "LSTM's gradient, 100 steps of 128": _lstm_gradient(100, 128),
    "LSTM's gradient, 200 steps of 32": _lstm_gradient(200, 32),
    "FIR filter, 101 taps on 160,000": _fir(160_000, 101),
    "FIR filter, 9 taps on 1,000,000": _fir(1_000_000, 9),
    "Reflect padding, 8 x 3 x 224 x 224 by 3": _reflect(
        (8, 3, 224, 224), [(0, 0), (0, 0), (3, 3), (3, 3)]
    ),
    "Reflect padding, 1 x 128 x 128 x 64 by 1": _reflect(
        (1, 128, 128, 64), [(0, 0), (1, 1), (1, 1), (0, 0)]
    ),
    "Reflect padding, 256 x 256 x 3 by 4": _reflect((256, 256, 3), [(4, 4), (4, 4), (0, 0)]),
    "Reflect padding, 16 x 16,000 by 200": _reflect((16, 16_000), [(0, 0), (200, 200)]),
    "Reflect padding, 480,000 by 200": _reflect((480_000,), 200),
    "sort, 1,000,000": _sort(1_000_000),
    "fft, 1,024": _fourier("fft", 1024),
    "fft, 65,536": _fourier("fft", 65536),
    "fft, 256 x 1,024": _fourier("fft", 256, 1024),
    "fft, 64 x 1,009": _fourier("fft", 64, 1009),
    "rfft, 1,000 x 400": _fourier("rfft", 1000, 400),
    "fft2, 512 x 512": _fourier("fft2", 512, 512),
    "cholesky, 32": _factor("cholesky", 32),
    "cholesky, 128": _factor("cholesky", 128),
    "cholesky, 512": _factor("cholesky", 512),
    "cholesky, 2,000": _factor("cholesky", 2000),
    "cholesky, 1,000 of 8": _factor("cholesky", 1000, 8),
    "inv, 256": _factor("inv", 256),
    "qr, 256": _factor("qr", 256),
    "eigvalsh, 256": _factor("eigvalsh", 256),
    "svdvals, 256": _factor("svdvals", 256),
}
BESIDE_NUMPY = {
    "sort, 1,000": _sort(1000),
    "sort, 10,000": _sort(10_000),
    "sort, 100,000": _sort(100_000),
    "sort, 1,000,000": _sort(1_000_000),
    "sort, 1,000 x 1,000": _sort(1000, 1000),
    "sort, 10,000 x 32": _sort(10_000, 32),
}


def _runner(engine, function, arrays):
    """JAX gets its arguments on its device, and waits for its results."""
    if engine != "jax":
        return lambda: lambda: function(*arrays)
    import jax

    arrays = jax.device_put(arrays)
    return lambda: lambda: jax.block_until_ready(function(*arrays))


def operation(engine, name):
    library, (function, arrays) = _library(engine), (BESIDE_JAX | BESIDE_NUMPY)[name]
    return _runner(engine, library.compile(lambda *given: function(library, *given)), arrays())


def example(engine, name):
    """The example's own text, with nothing changed but what its imports give."""
    library = _library(engine)

    def importing(module, *args):
        if not module.startswith("staged") or engine == "staged":
            return __import__(module, *args)
        return library.numpy.linalg if module.endswith("linalg") else library

    names = {"__name__": name, "__builtins__": vars(builtins) | {"__import__": importing}}
    exec((_EXAMPLES / f"{name}.py").read_text(), names)
    return _runner(engine, names["run"], names["inputs"]())


def _rows(options, build, title, peer, tolerances):
    for name, tolerance in tolerances.items():
        contenders = {
            e: Contender(build, (e, name), options.threads, tolerance) for e in (peer, "staged")
        }
        theirs, ours = contest(contenders, options.rounds).values()
        label = {"jax": "jax.jit", "numpy": "NumPy"}[peer]
        times = {"staged, µs": ours.seconds * 1e6, f"{label}, µs": theirs.seconds * 1e6}
        yield {title: name, **times, "Ratio": ours.over(theirs), "First call, s": ours.cold_start}


def ported(options):
    return [
        list(_rows(options, operation, "Operation", "jax", dict.fromkeys(BESIDE_JAX, 5e-5))),
        list(_rows(options, operation, "Operation", "numpy", dict.fromkeys(BESIDE_NUMPY, 5e-5))),
        list(_rows(options, example, "Example", "jax", _EXAMPLE_TOLERANCES)),
    ]
