"""Scalar arithmetic, where drivers' compilers differ most: accuracy, NaN, rounding and integers."""

import math

import numpy as np

import staged.numpy as snp
from benchmarks.support.arrays import normal
from benchmarks.targets.gpu.comparing import exactly, in_ulp, leniently, within
from staged import nn

_SPECIAL = np.float32([np.nan, np.inf, -np.inf, 0, -0.0, 1, -1, 2, -2.5, 0.5, 1e30, -1e30, 1e-30])
_UNARY = "exp expm1 log log1p sqrt sin cos tan tanh sinh arcsin arctan arcsinh reciprocal"
#: Each has a staged function, and NumPy's to run in float64.
_FUNCTIONS = {name: (getattr(snp, name), getattr(np, name)) for name in _UNARY.split()} | {
    "erf": (nn.erf, np.vectorize(math.erf)),
    "sigmoid": (nn.sigmoid, lambda x: 1 / (1 + np.exp(-x))),
}
_BINARY = "divide", "power", "arctan2"


def _pairs(values):
    return tuple(grid.ravel() for grid in np.meshgrid(values, values))


def _functions(trial, x, pair, judge):
    for name, (ours, numpys) in _FUNCTIONS.items():
        trial.check(name, ours, x, expected=numpys(np.float64(x)), judge=judge)
    for name in _BINARY:
        expected = getattr(np, name)(*np.float64(pair))
        trial.check(name, getattr(snp, name), *pair, expected=expected, judge=judge)


def first(trial):
    """If this fails, nothing else can work."""
    trial.check("x + 1", lambda x: x + 1, np.arange(1001, dtype=np.float32))


def transcendentals(trial):
    x = np.concatenate([normal(4001) * np.float32(scale) for scale in (1e-6, 0.3, 3, 30, 1e6)])
    base, exponent = normal(2, 4001) * 3
    _functions(trial, x, (np.abs(base), exponent), in_ulp)


def special_values(trial):
    x, y = _pairs(_SPECIAL)
    _functions(trial, _SPECIAL, (x, y), trial.for_special_values(in_ulp))
    exact = {
        "x * 0, x - x": lambda x, y: (x * 0, x - x),
        "add, multiply": lambda x, y: (x + y, x * y),
        "maximum, minimum": lambda x, y: (snp.maximum(x, y), snp.minimum(x, y)),
        "comparisons": lambda x, y: (x < y, x >= y, x == y, x != y, snp.isnan(x), snp.isinf(x)),
        "sign of zero": lambda x, y: snp.signbit(snp.where(snp.isnan(x), 1, -x)),
        "rounding": lambda x, y: (snp.floor(x), snp.ceil(x), snp.rint(x), snp.trunc(x)),
        "saturating casts": lambda x, y: [snp.astype(x, t) for t in (np.int32, np.uint8, np.int64)],
    }
    for label, function in exact.items():
        trial.check(label, function, x, y, judge=trial.for_special_values(exactly))
    subnormals = np.float32([1e-40, -3e-39, 1e-45])
    trial.check("subnormals", lambda x: x + x, subnormals, judge=leniently(exactly))
    whole = np.arange(1, 2001, dtype=np.float32)
    trial.check(
        "exact quotients", lambda x, y: (x / x, x * y / y, snp.sqrt(x * x)), whole, whole[::-1]
    )
    # Fused, x * x - y would keep the bits that the product rounds away.
    x = normal(1001)
    trial.check("no fused multiply-add", lambda x, y: x * x - y, x, x * x)


def float16(trial):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    is_subnormal = (halves != 0) & (np.abs(halves) < np.finfo(np.float16).tiny)
    groups = {
        "normal": (halves[np.isfinite(halves) & ~is_subnormal], exactly),
        "subnormal": (halves[is_subnormal], exactly),
        "NaN and infinity": (halves[~np.isfinite(halves)], trial.for_special_values(exactly)),
    }

    def narrow(x):
        return x.astype(np.float16), x.astype(np.float16).astype(np.float32)

    for label, (values, judge) in groups.items():
        trial.check(f"widening, {label}", lambda x: x.astype(np.float32), values, judge=judge)
        ties = np.float32(values) + np.float32(np.spacing(values)) / 2
        x = np.concatenate([np.float32(values), ties, *(np.nextafter(ties, e) for e in (0, 1e9))])
        trial.check(f"narrowing, {label}", narrow, x, judge=judge)
    x, y = np.float16(np.abs(normal(2, 1003)) + 1)
    trial.check("each op rounds", lambda x, y: x * y + x, x, y)
    trial.check("a sum is in float32", snp.sum, np.ones(5000, np.float16), expected=5000)


def integers(trial):
    for dtype in np.int32, np.uint32, np.int64, np.uint64, np.int8, np.uint16:
        info = np.iinfo(dtype)
        edges = [info.min, info.min + 1, info.max, info.max // 3, 0, 1, 2, 7, -1, -2, -7]
        drawn = np.random.default_rng(0).integers(info.min, info.max, 12, dtype)
        x, y = _pairs(np.append(np.array([n for n in edges if n >= info.min], dtype), drawn))
        groups = {
            "division": lambda x, y: (x // y, x % y, x // 7, x % 7),
            "wrapping and order": lambda x, y: (x + y, x * y, x >> (y & 7), x << (y & 7), x < y),
        }
        for label, function in groups.items():
            trial.check(f"{info.dtype} {label}", function, x, y)
    x = np.int32([-(2**31), -5, -1, 0, 3, 2**31 - 1])
    trial.check("sign extension", lambda x: (x.astype(np.int64) < 2, x.astype(np.int64) << 20), x)


def float64(trial):
    x = np.abs(np.float64(normal(1001))) + 1 / 3
    trial.check("add, multiply", lambda x: x * x + x, x)
    for name in ("exp", "log", "sin", "sqrt"):
        function, expected = getattr(snp, name), getattr(np, name)(x)
        trial.check(name, function, x, expected=expected, judge=within("float32"))
