"""Convolutions, and the padding that they share with pools."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import staged.numpy as snp
from staged import nn
from staged.frontend import Array, maximum, minimum
from staged.onnx._codes import integer_operands, real, rescaled
from staged.onnx._table import choice, op

_SAME = {"NOTSET": False, "VALID": False, "SAME_UPPER": True, "SAME_LOWER": True}


def spans(window: Sequence[int], dilations: Sequence[int] | None) -> list[int]:
    gaps = dilations or [1] * len(window)
    return [(size - 1) * gap + 1 for size, gap in zip(window, gaps, strict=True)]


def _halves(total: int, auto_pad: str) -> tuple[int, int]:
    less, more = total // 2, total - total // 2
    return (less, more) if auto_pad == "SAME_UPPER" else (more, less)


def padding(
    space: Sequence[int], spans: Sequence[int], strides: Sequence[int], pads: Any, auto_pad: str
) -> list[tuple[int, int]]:
    """(before, after) for each spatial axis."""
    if choice("auto_pad", auto_pad, _SAME):
        sides = zip(space, spans, strides, strict=True)
        return [
            _halves(maximum((n - 1) // step * step + span - n, 0), auto_pad)
            for n, span, step in sides
        ]
    pads = pads if pads and auto_pad == "NOTSET" else [0] * 2 * len(space)
    return list(zip(pads[: len(space)], pads[len(space) :], strict=True))


def conv(
    x: Array,
    filters: Array,
    bias: Array = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Array:
    strides = strides or [1] * (x.ndim - 2)
    widths = padding(x.shape[2:], spans(filters.shape[2:], dilations), strides, pads, auto_pad)
    return nn.conv(
        x, filters, bias, stride=strides, padding=widths, dilation=dilations or 1, groups=group
    )


@op("Conv", multiplies=True, takes_codes=True, passes_to=conv)
def _conv_of_codes(x: Any, filters: Any, bias: Array = None, **options: Any) -> Array:
    _, *filter_shape = real(filters).shape
    rank = 1 + len(filter_shape)
    if not (found := integer_operands(x, filters, ((), (-rank,)), math.prod(filter_shape))):
        return conv(real(x), real(filters), bias, **options)
    y = rescaled(conv(*found[:2], **options), found[2], per_channel(found[3], rank))
    return y if bias is None else snp.add(y, per_channel(bias, rank))


@op("ConvTranspose", multiplies=True)
def _conv_transpose(
    x: Array,
    filters: Array,
    bias: Array = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
    output_padding: Any = None,
    output_shape: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Array:
    space, reach = x.shape[2:], spans(filters.shape[2:], dilations)
    strides, extras = strides or [1] * len(space), output_padding or [0] * len(space)
    sides = list(zip(space, strides, reach, extras, strict=True))
    if not output_shape and choice("auto_pad", auto_pad, _SAME):
        output_shape = [size * step for size, step, _, _ in sides]
    if output_shape:
        full = [(size - 1) * step + span + extra for size, step, span, extra in sides]
        totals = [n - wanted for n, wanted in zip(full, output_shape[-len(space) :], strict=True)]
        # A result that is to be longer than the full one grows at its end.
        widths = [_halves(maximum(total, 0), auto_pad) for total in totals]
        extras = [extra - minimum(total, 0) for extra, total in zip(extras, totals, strict=True)]
    else:
        widths = padding(space, reach, strides, pads, auto_pad)
    return nn.conv_transpose(
        x,
        filters,
        bias,
        stride=strides,
        padding=widths,
        output_padding=extras,
        dilation=dilations or 1,
        groups=group,
    )


def per_channel(values: Array, rank: int, axis: int = 1) -> Array:
    """`values` as a scalar if there is one, or else shaped to broadcast along `axis` of `rank`."""
    return snp.reshape(
        values, (-1,) + (1,) * (rank - 1 - range(rank)[axis]) if values.size != 1 else ()
    )
