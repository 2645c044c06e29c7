"""The Hexagon section: multiply-adds for each packet. No time is measured."""

import re
from dataclasses import replace

import numpy as np

import staged
from benchmarks.contest import TOLERANCES
from staged import Target
from staged.target import HvxFloats

#: (rows, depth, columns), from the transformers.
_MATMULS = [(128, 384, 384), (128, 384, 1536), (128, 768, 768), (45, 384, 1536)]
#: (side, channels, features, window, stride), from ResNet-50.
_CONVS = [(56, 64, 64, 3, 1), (28, 128, 128, 3, 1), (28, 512, 128, 1, 1), (28, 256, 256, 3, 2)]
_PRECISIONS = ("float32", "float16")


def _normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def _layers():
    for rows, depth, columns in _MATMULS:
        operands = _normal(rows, depth), _normal(depth, columns)
        yield f"matmul {rows} x {depth} x {columns}", staged.numpy.matmul, *operands
    for side, channels, features, window, stride in _CONVS:

        def conv(x, w, stride=stride):
            return staged.nn.conv(x, w, stride=stride, padding=len(w) // 2, layout="NHWC")

        name = f"conv {window} x {window} / {stride}, {side} x {side} x {channels} to {features}"
        yield (
            name,
            conv,
            _normal(1, side, side, channels),
            _normal(window, window, channels, features),
        )


def _executed(function, x, w, precision):
    """By the emulator's counter, over every launch: narrowing and the guard are included."""
    target, frozen = replace(Target.hexagon(), floats=HvxFloats.SCALAR), staged.freeze(w)
    lowered = staged.compile(function, target=target, precision=precision).lower(x, frozen)
    (result, *_), packets = lowered._recipe.load()._runner([x, frozen]).call([x], [])
    expected = function(x, w)
    if not np.linalg.norm(result - expected) <= TOLERANCES[precision] * np.linalg.norm(expected):
        raise RuntimeError(f"the result is wrong in {precision}")
    return expected.size * (w.size // w.shape[-1]) / sum(map(sum, packets.values()))


def _counted(function, x, w, precision, hvx):
    """From the assembly of the inner loop, which must have no spill and no call."""
    f = staged.compile(function, target=Target.hexagon(hvx=hvx), precision=precision)
    text = f.lower(x, staged.freeze(w)).as_text("assembly")
    loops = re.findall(r"^\.LBB\w+:\n((?:(?!^\.LBB).)*?:endloop0)", text, re.DOTALL | re.MULTILINE)
    loop = max(loops, key=lambda loop: loop.count("vmpy"))
    if re.search(r"r29|r30|call", loop):
        raise RuntimeError(f"the inner loop uses the stack:\n{loop}")
    return 32 * loop.count("vmpy") / loop.count("{")


def hexagon(options):
    layers = list(_layers())
    executed = [
        {
            "Multiply-adds a packet, scalar, executed under QEMU": name,
            **{precision: _executed(*layer, precision) for precision in _PRECISIONS},
        }
        for name, *layer in layers
    ]
    counted = [
        {
            "Multiply-adds a packet, HVX inner loop, counted and not executed": name,
            **{
                f"{precision}, {hvx}": _counted(*layer, precision, hvx)
                for hvx in ("qfloat", "ieee")
                for precision in _PRECISIONS
            },
        }
        for name, *layer in layers
    ]
    return [executed, counted]
