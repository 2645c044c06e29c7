"""SSD on MobileNetV2, from pixels to the best 100 detections. It has only seeded weights."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import staged.numpy as snp
from staged import nn
from staged.models.checkpoints import Tensors
from staged.models.layers import read_conv_norm, read_pair
from staged.precision.scopes import named_scope
from staged.transforms.batching import vmap
from staged.transforms.control_flow import scan

num_labels = 90  # Named as in the networks that read it from `config.json`.
_DETECTIONS, _LEAST_SCORE, _MOST_OVERLAP = 100, 0.3, 0.6
#: The channels and the stride of each inverted residual block.
_BLOCKS = [
    (channels, stride if at == 0 else 1)
    for channels, count, stride in [
        (16, 1, 1), (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1),
    ]
    for at in range(count)
]  # fmt: skip
_TAPPED_BLOCK = 13  # The block whose expanded channels are the finest feature map.
_STEM, _TOP, _EXTRAS = 32, 1280, (512, 256, 256, 128)
_SCALES = (0.2, 0.35, 0.5, 0.65, 0.8, 0.95, 1.0)


def _conv_norm(layer: Any, x: Any, stride: int = 1) -> Any:
    groups = x.shape[1] // layer["filters"].shape[1]
    x = nn.conv(x, layer["filters"], stride=stride, padding="SAME", groups=groups)
    statistics = (layer[name] for name in ("mean", "variance", "scale", "bias"))
    return nn.batch_norm(x, *statistics, epsilon=1e-3)


def _feature_maps(params: Any, pixel_values: Any) -> list[Any]:
    maps, x = [], nn.relu6(_conv_norm(params["stem"], pixel_values, 2))
    for number, (block, (_, stride)) in enumerate(zip(params["blocks"], _BLOCKS, strict=True)):
        with named_scope(f"block{number}"):
            y = nn.relu6(_conv_norm(block["expand"], x)) if "expand" in block else x
            maps += [y] * (number == _TAPPED_BLOCK)
            y = _conv_norm(block["project"], nn.relu6(_conv_norm(block["spatial"], y, stride)))
            x = y + x if stride == 1 and y.shape == x.shape else y
    maps.append(nn.relu6(_conv_norm(params["top"], x)))
    for reduce, spatial in params["extras"]:
        maps.append(nn.relu6(_conv_norm(spatial, nn.relu6(_conv_norm(reduce, maps[-1])), 2)))
    return maps


def _anchor_sizes(level: int) -> list[tuple[float, float]]:
    scale = _SCALES[level]
    shapes = [(0.1, 1.0), (scale, 2.0), (scale, 0.5)]
    if level:
        between = math.sqrt(scale * _SCALES[level + 1])
        shapes = [*((scale, ratio) for ratio in (1, 2, 0.5, 3, 1 / 3)), (between, 1)]
    return [(size / math.sqrt(ratio), size * math.sqrt(ratio)) for size, ratio in shapes]


def _anchors(level: int, height: int, width: int) -> Any:
    """Each anchor of one feature map as (y, x, height, width), in fractions of the image."""
    rows, columns = ((snp.arange(size) + 0.5) / size for size in (height, width))
    sizes = np.array(_anchor_sizes(level), np.float32)
    parts = snp.broadcast_arrays(rows[:, None, None], columns[:, None], *sizes.T)
    return snp.stack(parts, -1).reshape(-1, 4)


def candidates(params: Any, pixel_values: Any) -> tuple[Any, Any]:
    """For every anchor, a box [N, anchors, 4] and each class's score [N, anchors, 90]."""
    maps = _feature_maps(params, pixel_values)

    def predicted(name: str, size: int) -> Any:
        pairs = zip(maps, params[name], strict=True)
        with named_scope(name):
            parts = [nn.conv(x, head["weight"], head["bias"], padding="SAME") for x, head in pairs]
        rows = [snp.moveaxis(x, 1, -1).reshape(x.shape[0], -1, size) for x in parts]
        return snp.concatenate(rows, 1)

    anchors = snp.concatenate([_anchors(level, *x.shape[2:]) for level, x in enumerate(maps)])
    offsets = predicted("boxes", 4)
    centres = offsets[..., :2] * 0.1 * anchors[:, 2:] + anchors[:, :2]
    halves = snp.exp(offsets[..., 2:] * 0.2) * (anchors[:, 2:] / 2)
    boxes = snp.clip(snp.concatenate([centres - halves, centres + halves], -1), 0, 1)
    return boxes, nn.sigmoid(predicted("classes", num_labels))


def _overlaps(box: Any, boxes: Any) -> Any:
    def area(low: Any, high: Any) -> Any:
        sides = snp.maximum(high - low, 0)
        return sides[..., 0] * sides[..., 1]

    shared = area(snp.maximum(box[:2], boxes[:, :2]), snp.minimum(box[2:], boxes[:, 2:]))
    union = area(box[:2], box[2:]) + area(boxes[:, :2], boxes[:, 2:]) - shared
    return shared > _MOST_OVERLAP * union


def _suppress_one(boxes: Any, scores: Any) -> tuple[Any, ...]:
    def pick(state: Any, _: None) -> Any:
        """Takes the best that is left, and strikes out what it overlaps in its class."""
        left, bests = state
        label = snp.argmax(bests)
        row, score = left[label], bests[label]
        anchor = snp.argmax(row)
        row = snp.where(_overlaps(boxes[anchor], boxes) | (snp.arange(row.size) == anchor), 0, row)
        state = left.at[label].set(row), bests.at[label].set(row.max())
        return state, (anchor, label, score)

    left = snp.transpose(snp.where(scores >= _LEAST_SCORE, scores, 0))
    _, (anchors, labels, best) = scan(pick, (left, left.max(1)), length=_DETECTIONS)
    found = best > 0
    return snp.where(found[:, None], boxes[anchors], 0), labels * found, best, found.sum()


def suppress(boxes: Any, scores: Any) -> tuple[Any, ...]:
    """Non-maximum suppression within each class, and the best 100 of what is left."""
    return tuple(vmap(_suppress_one)(boxes, scores))


def apply(params: Any, pixel_values: Any) -> tuple[Any, ...]:
    """The best detections in images [N, 3, height, width], the best first, and then zeros.

    The results are boxes [N, 100, 4] as (top, left, bottom, right) in fractions of the image,
    classes [N, 100], scores [N, 100] and the count [N].
    """
    return suppress(*candidates(params, pixel_values))


def shapes() -> tuple[str, ...]:
    return ("batch, _, height, width",)


def example_inputs() -> tuple[Any, ...]:
    return (np.random.default_rng(0).uniform(-1, 1, (1, 3, 300, 300)).astype(np.float32),)


def read_params(tensor: Tensors) -> dict[str, Any]:
    def layer(outputs: int, inputs: int, window: int) -> dict[str, Any]:
        found = read_conv_norm(tensor, "conv", "norm", outputs, inputs, window, window)
        # Makes up for what ReLU drops, so that the image still shows in the last layers.
        return {**found, "filters": found["filters"] * np.float32(1.2)}

    blocks, inputs, mapped = [], _STEM, []
    for number, (outputs, _) in enumerate(_BLOCKS):
        wide = inputs * 6 if number else inputs
        expand = {"expand": layer(wide, inputs, 1)} if number else {}
        blocks.append({**expand, "spatial": layer(wide, 1, 3), "project": layer(outputs, wide, 1)})
        mapped += [wide] * (number == _TAPPED_BLOCK)
        inputs = outputs
    mapped += [_TOP, *_EXTRAS]

    def heads(size: int, shift: float = 0) -> list[dict[str, Any]]:
        counts = [len(_anchor_sizes(level)) * size for level in range(len(mapped))]
        pairs = [read_pair(tensor, "head", n, c, 3, 3) for n, c in zip(counts, mapped, strict=True)]
        return [{**pair, "bias": pair["bias"] + np.float32(shift)} for pair in pairs]

    return {
        "stem": layer(_STEM, 3, 3),
        "blocks": blocks,
        "top": layer(_TOP, inputs, 1),
        "extras": [
            (layer(outputs // 2, channels, 1), layer(outputs, outputs // 2, 3))
            for channels, outputs in zip(mapped[1:], _EXTRAS, strict=False)
        ],
        "boxes": heads(4),
        # As in a trained detector, most anchors hold nothing.
        "classes": heads(num_labels, shift=-4),
    }
