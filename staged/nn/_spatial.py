"""Convolution and pooling, over any number of spatial axes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import staged.numpy as snp
from staged.errors import ArgumentError, ShapeError
from staged.ir import dtypes
from staged.ir.dtypes import Shape
from staged.ir.sizes import ceil_div, maximum
from staged.ir.tracing import Array, bind, name_arguments, type_of
from staged.nn._norms import per_channel
from staged.ops import contractions, views
from staged.ops.calls import composite
from staged.ops.operands import as_integer, as_sizes, promote, widened

_CHANNELS_FIRST = {"NCW": 3, "NCHW": 4, "NCDHW": 5}
_CHANNELS_LAST = {"NWC": 3, "NHWC": 4, "NDHWC": 5}


def _channel_axis(x: Array, layout: str | None) -> int:
    ranks = {**_CHANNELS_FIRST, **_CHANNELS_LAST}
    if layout is not None and (not isinstance(layout, str) or layout not in ranks):
        raise ArgumentError(f"unknown layout {layout!r}", f"The layouts are {', '.join(ranks)}.")
    if x.ndim < 3 or (layout is not None and x.ndim != ranks[layout]):
        raise ShapeError(
            f"{type_of(x)} does not have the layout {layout or 'NCW, NCHW or NCDHW'}",
            "The input needs a batch axis, a channel axis and its spatial axes.",
        )
    return x.ndim - 1 if layout in _CHANNELS_LAST else 1


def _per_axis(value: Any, count: int, name: str) -> Shape:
    sizes = as_sizes(value, name)
    if len(sizes) not in (1, count) or any(size < 1 for size in sizes):
        raise ArgumentError(f"{name}={value!r} is invalid", f"Give 1 or {count} positive integers.")
    return sizes * (count // len(sizes))


def _padding(padding: Any, space: Shape, spans: Sequence[int], strides: Shape) -> list[Shape]:
    """(before, after) for each spatial axis."""
    if not isinstance(padding, str):
        each = padding if isinstance(padding, Sequence) else [padding] * len(space)
        pairs = [as_sizes(pair, "padding") for pair in each]
        if len(pairs) == len(space) and all(
            len(p) in (1, 2) and p[0] >= 0 and p[-1] >= 0 for p in pairs
        ):
            return [(pair[0], pair[-1]) for pair in pairs]
    elif padding.upper() == "VALID":
        return [(0, 0)] * len(space)
    elif padding.upper() == "SAME":
        sides = zip(space, spans, strides, strict=True)
        totals = [maximum((ceil_div(n, step) - 1) * step + span - n, 0) for n, span, step in sides]
        return [(total // 2, total - total // 2) for total in totals]
    raise ArgumentError(
        f"padding={padding!r} is invalid",
        f"Give 'SAME', 'VALID', a width, or {len(space)} widths or (before, after) pairs.",
    )


def _channels_last(*given: Array, layout: str | None) -> tuple[Array, Array, int]:
    """The input and the filters as the primitive takes them, and the user's channel axis."""
    x, filters = given
    channel = _channel_axis(x, layout)
    if channel == 1 and filters.ndim == x.ndim:
        x, filters = snp.moveaxis(x, 1, -1), snp.moveaxis(filters, (1, 0), (-2, -1))
    return x, filters, channel


def _steps(filters: Array, stride: Any, dilation: Any) -> tuple[Shape, Shape, list[int]]:
    """For each spatial axis of channels-last filters: the stride, dilation and dilated size."""
    window = filters.shape[:-2]
    strides = _per_axis(stride, len(window), "stride")
    dilations = _per_axis(dilation, len(window), "dilation")
    return strides, dilations, [(n - 1) * gap + 1 for n, gap in zip(window, dilations, strict=True)]


def _finished(y: Array, dtype: Any, channel: int, bias: Array | None) -> Array:
    y = snp.moveaxis(snp.astype(y, dtype), -1, channel)
    return y if bias is None else snp.add(y, per_channel(bias, y, channel, "bias"))


def conv(
    x: Array,
    filters: Array,
    bias: Array | None = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    layout: str | None = None,
) -> Array:
    """Slides filters over `x` without flipping them, as in every deep-learning library.

    Channels first (the default, "NCHW"):
        x: [N, C, *space]. filters: [features, C / groups, *window].
    Channels last ("NHWC"):
        x: [N, *space, C]. filters: [*window, C / groups, features].

    bias: [features].
    stride, dilation: one step, or one for each spatial axis.
    padding: "SAME", "VALID", one width, or a width or a (before, after) pair for each spatial
        axis. It is zeros. "SAME" gives `ceil(size / stride)` results, with any odd zero at the end.
    layout: "NCW", "NCHW" or "NCDHW" (the default, by rank), or "NWC", "NHWC" or "NDHWC".

    The result has the layout of `x`, with the features as its channels. float16 and bfloat16
    accumulate in float32.
    """
    given, groups = promote(x, filters), as_integer(groups, "groups")
    x, filters, channel = _channels_last(*given, layout=layout)
    if (
        filters.ndim != x.ndim
        or groups < 1
        or x.shape[-1] != filters.shape[-2] * groups
        or filters.shape[-1] % groups
    ):
        channels = given[0].shape[channel]
        form = (
            "[features, C / groups, *window]" if channel == 1 else "[*window, C / groups, features]"
        )
        error = ShapeError(
            f"conv cannot apply the filters {type_of(given[1])} to {type_of(given[0])}",
            f"The filters must be {form}, with C = {channels} and groups = {groups}, "
            "which must divide the features too.",
        )
        raise name_arguments(error, given)

    strides, dilations, spans = _steps(filters, stride, dilation)
    x = snp.pad(x, [(0, 0), *_padding(padding, x.shape[1:-1], spans, strides), (0, 0)])
    params = {"strides": strides, "dilations": dilations, "groups": groups, "members": 1}
    y = bind(contractions.conv, x, filters, **params)
    return _finished(y, x.dtype, channel, bias)


def conv_transpose(
    x: Array,
    filters: Array,
    bias: Array | None = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    layout: str | None = None,
) -> Array:
    """The transpose of `conv` with the same filters and options, as in PyTorch.

    So the filters are [C, features / groups, *window], or with channels last [*window, features /
    groups, C], and `padding` crops the result. `output_padding` lengthens the end of each spatial
    axis. With padding="SAME", each axis is multiplied by its stride.
    """
    given, groups = promote(x, filters), as_integer(groups, "groups")
    x, filters, channel = _channels_last(*given, layout=layout)
    if (
        filters.ndim != x.ndim
        or groups < 1
        or x.shape[-1] != filters.shape[-1]
        or x.shape[-1] % groups
    ):
        raise ShapeError(
            f"conv_transpose cannot apply the filters {type_of(given[1])} "
            f"to {type_of(given[0])} in {groups} groups",
            "The filters are those of the convolution that has this input as its result.",
        )
    strides, dilations, spans = _steps(filters, stride, dilation)
    grown = tuple(size * step for size, step in zip(x.shape[1:], strides, strict=False))
    widths = _padding(padding, grown, spans, strides)
    extras = _padding(output_padding, grown, spans, strides)
    is_same = isinstance(padding, str) and padding.upper() == "SAME"
    full = tuple(
        (size + sum(pair) if is_same else size - step + span) + extra
        for size, step, span, pair, (_, extra) in zip(
            grown, strides, spans, widths, extras, strict=True
        )
    )
    if any(size <= sum(pair) for size, pair in zip(full, widths, strict=True)) or 0 in grown:
        raise ShapeError(
            f"conv_transpose of {type_of(given[0])} with padding={padding} leaves nothing"
        )
    y = contractions.conv_adjoint(snp, x, filters, full, strides, dilations, groups)
    kept = (slice(before, n - after) for n, (before, after) in zip(full, widths, strict=True))
    return _finished(y[:, *kept], x.dtype, channel, bias)


def _windows(
    x: Array, window: Any, stride: Any, padding: Any, layout: str | None, fill: Any
) -> tuple[Array, Shape]:
    """The windows of `x`, and the axes that run within each."""
    channel = _channel_axis(x, layout)
    axes = tuple(axis for axis in range(1, x.ndim) if axis != channel)
    sizes = _per_axis(window, len(axes), "window")
    strides = sizes if stride is None else _per_axis(stride, len(axes), "stride")
    widths = [(0, 0), *_padding(padding, tuple(x.shape[axis] for axis in axes), sizes, strides)]
    widths.insert(channel, (0, 0))
    padded = snp.pad(x, widths, constant_values=fill)
    within = tuple(range(x.ndim, x.ndim + len(axes)))
    return bind(views.windows, padded, axes=axes, window=sizes, strides=strides), within


@composite
def max_pool(
    x: Array, window: Any, *, stride: Any = None, padding: Any = 0, layout: str | None = None
) -> Array:
    """The largest value in each window of each channel. Padding never wins.

    `window` and `stride` are one size or one for each spatial axis, and `stride` defaults to the
    window. `padding` and `layout` are as in `conv`. Equal largest values share the gradient.
    """
    x = snp.asarray(x)
    return snp.max(*_windows(x, window, stride, padding, layout, dtypes.extremes(x.dtype)[0]))


@composite
def avg_pool(
    x: Array, window: Any, *, stride: Any = None, padding: Any = 0, layout: str | None = None
) -> Array:
    """The mean of each window of each channel, as a float. Padding counts, as zeros.

    The options are those of `max_pool`.
    """
    x, dtype = widened(x)
    return snp.astype(snp.mean(*_windows(x, window, stride, padding, layout, 0)), dtype)
