"""ResNet-50 v1.5, which strides in each block's 3 x 3 convolution."""

from __future__ import annotations

from typing import Any

import numpy as np

import staged.numpy as snp
from staged import nn
from staged.models.checkpoints import Tensors

CLASSES = 1000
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


def apply(params: Any, pixel_values: Any) -> Any:
    """Logits [N, 1000] for normalised images [N, 3, height, width]."""
    x = nn.relu(_conv_norm(params["stem"], pixel_values, stride=2))
    x = nn.max_pool(x, 3, stride=2, padding=1)
    for depth, stage in enumerate(params["stages"]):
        for position, block in enumerate(stage):
            x = _bottleneck(block, x, stride=2 if depth and not position else 1)
    head = params["classifier"]
    return snp.matmul(snp.mean(x, axis=(2, 3)), snp.transpose(head["weight"])) + head["bias"]


def example_inputs() -> tuple[Any, ...]:
    return (np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32),)


def read_params(tensor: Tensors) -> dict[str, Any]:
    def layer(prefix: str, inputs: int, outputs: int, window: int) -> dict[str, Any]:
        names = {
            "mean": "running_mean",
            "variance": "running_var",
            "scale": "weight",
            "bias": "bias",
        }
        return {
            "filters": tensor(f"{prefix}.convolution.weight", (outputs, inputs, window, window)),
            **{
                ours: tensor(f"{prefix}.normalization.{its}", (outputs,))
                for ours, its in names.items()
            },
        }

    stages, inputs = [], _STEM_CHANNELS
    for depth, (count, outputs) in enumerate(_STAGES):
        blocks, narrow = [], outputs // 4
        for position in range(count):
            prefix = f"resnet.encoder.stages.{depth}.layers.{position}"
            block = {
                "reduce": layer(f"{prefix}.layer.0", inputs, narrow, 1),
                "spatial": layer(f"{prefix}.layer.1", narrow, narrow, 3),
                "expand": layer(f"{prefix}.layer.2", narrow, outputs, 1),
            }
            if inputs != outputs:
                block["shortcut"] = layer(f"{prefix}.shortcut", inputs, outputs, 1)
            blocks.append(block)
            inputs = outputs
        stages.append(blocks)
    return {
        "stem": layer("resnet.embedder.embedder", 3, _STEM_CHANNELS, 7),
        "stages": stages,
        "classifier": {
            "weight": tensor("classifier.1.weight", (CLASSES, inputs)),
            "bias": tensor("classifier.1.bias", (CLASSES,)),
        },
    }
