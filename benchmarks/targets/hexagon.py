"""The Hexagon section: multiply-adds for each packet. No time is measured."""

import re
from dataclasses import replace

import numpy as np

import staged
from benchmarks.support.arrays import normal, relative_error
from benchmarks.support.contest import TOLERANCES
from staged import Target
from staged.targets.target import HvxFloats

#: (rows, depth, columns), from the transformers.
_MATMULS = [(128, 384, 384), (128, 384, 1536), (128, 768, 768), (45, 384, 1536)]
#: (side, channels, features, window, stride), from ResNet-50.
_CONVS = [(56, 64, 64, 3, 1), (28, 128, 128, 3, 1), (28, 512, 128, 1, 1), (28, 256, 256, 3, 2)]
_PRECISIONS = ("float32", "float16")


def _layers():
    for rows, depth, columns in _MATMULS:
        operands = normal(rows, depth), normal(depth, columns)
        yield f"matmul {rows} x {depth} x {columns}", staged.numpy.matmul, *operands
    for side, channels, features, window, stride in _CONVS:

        def conv(x, w, stride=stride):
            return staged.nn.conv(x, w, stride=stride, padding=len(w) // 2, layout="NHWC")

        name = f"conv {window} x {window} / {stride}, {side} x {side} x {channels} to {features}"
        yield (
            name,
            conv,
            normal(1, side, side, channels),
            normal(window, window, channels, features),
        )


def _executed(function, x, w, precision):
    """By the emulator's counter, over every launch: narrowing and the guard are included."""
    target, frozen = replace(Target.hexagon(), floats=HvxFloats.SCALAR), staged.freeze(w)
    lowered = staged.compile(function, target=target, precision=precision).lower(x, frozen)
    (result, *_), packets = lowered._compilation.load()._runner([x, frozen]).call([x], [])
    expected = function(x, w)
    if not relative_error(result, expected) <= TOLERANCES.get(precision, 0):
        raise RuntimeError(f"the result is wrong in {precision}")
    return expected.size * (w.size // w.shape[-1]) / sum(map(sum, packets.values()))


def _on_codes(function, x, w):
    """The layer as a quantised file has it: uint8 less a zero point, by int8, into exact sums."""
    random = np.random.default_rng(0)
    x, w = random.integers(0, 256, x.shape, np.uint8), random.integers(-127, 128, w.shape, np.int8)
    return _executed(
        lambda x, w: function(x.astype(np.int32) - 130, w.astype(np.int32)), x, w, None
    )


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
    quantised = [
        {
            "Multiply-adds a packet, integer HVX, executed under QEMU": name,
            "From codes to sums": _on_codes(*layer),
            "int8, with its float arithmetic scalar": _executed(*layer, "int8"),
        }
        for name, *layer in layers
    ]
    return [executed, counted, quantised]
