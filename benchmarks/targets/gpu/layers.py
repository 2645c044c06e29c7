"""Timed cases: single layers, with frozen weights."""

from functools import partial

import numpy as np

import staged
from benchmarks.lower.shapes import conv_flops
from benchmarks.support.arrays import normal
from benchmarks.targets.gpu import references
from benchmarks.targets.gpu.comparing import within


def _measure(trial, function, inputs, precision, expected, flops):
    def verify(label, found):
        trial.compare(label, found, expected, within(precision))

    trial.measure(function, inputs, precision, verify, flops)


def call(trial):
    """The cost of a submission."""
    x = normal(8)
    _measure(trial, lambda x: x + 1, (x,), "float32", x + 1, 0)


def softmax(trial, shape):
    """Bound by memory, so its profile shows the device's bandwidth, and its call the bus's."""
    x = normal(*shape)
    _measure(trial, staged.nn.softmax, (x,), "float32", references.softmax(x), 0)


def matmul(trial, sizes, precision):
    rows, depth, columns = sizes
    x, w = normal(1, rows, depth)[0], normal(depth, columns)
    inputs, flops = (x, staged.freeze(w)), 2 * rows * depth * columns
    _measure(trial, staged.numpy.matmul, inputs, precision, references.matmul(x, w), flops)


def conv(trial, batch, sizes, precision):
    side, channels, features, window, stride, groups = sizes
    x, w = normal(batch, side, side, channels), normal(window, window, channels // groups, features)
    layer = partial(
        staged.nn.conv, stride=stride, padding=window // 2, groups=groups, layout="NHWC"
    )
    expected, flops = references.conv(x, w, stride, groups), batch * conv_flops(*sizes)
    _measure(trial, layer, (x, staged.freeze(w)), precision, expected, flops)


def attention(trial, shape, is_causal, precision):
    operands = tuple(normal(3, *shape))
    layer = partial(staged.nn.dot_product_attention, is_causal=is_causal)
    flops = 4 * int(np.prod(shape)) * shape[1]  # Both products, with any masked half.
    _measure(trial, layer, operands, precision, references.attention(*operands, is_causal), flops)
