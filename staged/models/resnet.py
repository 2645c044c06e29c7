"""ResNet-50 v1.5, which strides in each block's 3 x 3 convolution."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

import staged.numpy as snp
from staged import nn
from staged.models.checkpoints import Tensors
from staged.models.layers import read_conv_norm, read_pair
from staged.precision.scopes import full_precision, named_scope

CLASSES, FEATURES = 1000, 2048
_STAGES = ((3, 256), (4, 512), (6, 1024), (3, 2048))  # Blocks, and their channels.
_STEM_CHANNELS = 64


def _conv_norm(layer: Any, x: Any, stride: int = 1) -> Any:
    x = nn.conv(x, layer["filters"], stride=stride, padding=layer["filters"].shape[-1] // 2)
    return nn.batch_norm(x, layer["mean"], layer["variance"], layer["scale"], layer["bias"])


def _bottleneck(block: Any, x: Any, stride: int) -> Any:
    shortcut = _conv_norm(block["shortcut"], x, stride) if "shortcut" in block else x
    x = nn.relu(_conv_norm(block["reduce"], x))
    x = nn.relu(_conv_norm(block["spatial"], x, stride))
    return nn.relu(snp.add(_conv_norm(block["expand"], x), shortcut))


def features(params: Any, pixel_values: Any, exact_stages: int = 0) -> Any:
    """The stem and the first `exact_stages` stages, if there are any, are never narrowed."""

    def precision(depth: int) -> AbstractContextManager[None]:
        return full_precision if depth < exact_stages else nullcontext()

    with named_scope("stem"), precision(0):
        x = nn.relu(_conv_norm(params["stem"], pixel_values, stride=2))
        x = nn.max_pool(x, 3, stride=2, padding=1)
    for depth, stage in enumerate(params["stages"]):
        for position, block in enumerate(stage):
            with named_scope(f"stage{depth}/block{position}"), precision(depth):
                x = _bottleneck(block, x, stride=2 if depth and not position else 1)
    return x


def apply(params: Any, pixel_values: Any) -> Any:
    """Logits [N, 1000] for normalised images [N, 3, height, width]."""
    pooled, head = snp.mean(features(params, pixel_values), axis=(2, 3)), params["classifier"]
    with named_scope("classifier"):
        return snp.matmul(pooled, snp.transpose(head["weight"])) + head["bias"]


def example_inputs() -> tuple[Any, ...]:
    return (np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32),)


def _names(depth: int, position: int, part: int | None) -> tuple[str, str]:
    at = f"resnet.encoder.stages.{depth}.layers.{position}"
    at = f"{at}.shortcut" if part is None else f"{at}.layer.{part}"
    at = "resnet.embedder.embedder" if depth < 0 else at
    return f"{at}.convolution", f"{at}.normalization"


def read_features(
    tensor: Tensors, names: Callable[[int, int, int | None], tuple[str, str]]
) -> dict[str, Any]:
    """`names` gives a convolution's and its norm's, by stage (-1 for the stem), block and part."""

    def layer(place: Any, inputs: int, outputs: int, window: int) -> dict[str, Any]:
        return read_conv_norm(tensor, *names(*place), outputs, inputs, window, window)

    stages, inputs = [], _STEM_CHANNELS
    for depth, (count, outputs) in enumerate(_STAGES):
        blocks, narrow = [], outputs // 4
        for position in range(count):
            block = {
                "reduce": layer((depth, position, 0), inputs, narrow, 1),
                "spatial": layer((depth, position, 1), narrow, narrow, 3),
                "expand": layer((depth, position, 2), narrow, outputs, 1),
            }
            if inputs != outputs:
                block["shortcut"] = layer((depth, position, None), inputs, outputs, 1)
            blocks.append(block)
            inputs = outputs
        stages.append(blocks)
    return {"stem": layer((-1, 0, 0), 3, _STEM_CHANNELS, 7), "stages": stages}


def read_params(tensor: Tensors) -> dict[str, Any]:
    params = read_features(tensor, _names)
    return {**params, "classifier": read_pair(tensor, "classifier.1", CLASSES, FEATURES)}
