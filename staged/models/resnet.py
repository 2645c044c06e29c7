"""ResNets of bottleneck blocks. ResNet-50 v1.5 strides in each block's 3 x 3 convolution."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import staged.numpy as snp
from staged import nn
from staged.models.checkpoints import Checkpoint, Layout, Tensors
from staged.models.config import Config
from staged.models.layers import ACTIVATIONS, dense, read_conv_norm, read_pair
from staged.precision.scopes import full_precision, named_scope

#: Gives a checkpoint's names for a convolution and its norm, from the stage, the block and the
#: part. The stem is stage -1, and a shortcut is part None.
Names = Callable[[int, int, int | None], tuple[str, str]]


def _conv_norm(layer: Any, x: Any, stride: int = 1) -> Any:
    x = nn.conv(x, layer["filters"], stride=stride, padding=layer["filters"].shape[-1] // 2)
    return nn.batch_norm(x, layer["mean"], layer["variance"], layer["scale"], layer["bias"])


def example_inputs(channels: int = 3) -> tuple[Any, ...]:
    return (np.random.default_rng(0).standard_normal((1, channels, 224, 224), np.float32),)


def transformers_names(depth: int, position: int, part: int | None) -> tuple[str, str]:
    at = f"encoder.stages.{depth}.layers.{position}"
    at = f"{at}.shortcut" if part is None else f"{at}.layer.{part}"
    at = "embedder.embedder" if depth < 0 else at
    return f"{at}.convolution", f"{at}.normalization"


def timm_names(depth: int, position: int, part: int | None) -> tuple[str, str]:
    if depth < 0:
        return "conv1", "bn1"
    at = f"layer{depth + 1}.{position}"
    if part is None:
        return f"{at}.downsample.0", f"{at}.downsample.1"
    return f"{at}.conv{part + 1}", f"{at}.bn{part + 1}"


@dataclass(frozen=True)
class ResNet:
    """A ResNet. The fields are the keys of `config.json`, with ResNet-50's values."""

    num_channels: int = 3
    embedding_size: int = 64
    depths: tuple[int, ...] = (3, 4, 6, 3)
    hidden_sizes: tuple[int, ...] = (256, 512, 1024, 2048)
    hidden_act: str = "relu"
    downsample_in_first_stage: bool = False
    downsample_in_bottleneck: bool = False
    num_labels: int = 1000

    LAYOUT = Layout(
        landmark="embedder.embedder.convolution.weight",
        base="resnet.",
        unneeded=r".*\.num_batches_tracked$",
    )

    def configured(self, checkpoint: Checkpoint) -> ResNet:
        # transformers saves no count for its default of two classes.
        stored = checkpoint.rows("classifier.1.weight") or len(checkpoint.config.labels())
        count = checkpoint.config.get("num_labels", stored or self.num_labels)
        return replace(self.with_features(checkpoint.config), num_labels=count)

    def with_features(self, config: Config) -> ResNet:
        """A copy with the settings that `features` follows."""
        config.require(model_type="resnet", layer_type="bottleneck")
        config.choice("hidden_act", self.hidden_act, ACTIVATIONS)
        network: ResNet = config.applied_to(self)
        if len(network.depths) != len(network.hidden_sizes):
            raise config.refusal("depths", network.depths, "as long as hidden_sizes")
        return network

    def _stride(self, depth: int, position: int) -> int:
        return 2 if (depth or self.downsample_in_first_stage) and not position else 1

    def _bottleneck(self, block: Any, x: Any, stride: int) -> Any:
        first, second = (stride, 1) if self.downsample_in_bottleneck else (1, stride)
        shortcut = _conv_norm(block["shortcut"], x, stride) if "shortcut" in block else x
        # In transformers, these two are ReLUs whatever `hidden_act` is.
        x = nn.relu(_conv_norm(block["reduce"], x, first))
        x = nn.relu(_conv_norm(block["spatial"], x, second))
        return ACTIVATIONS[self.hidden_act](snp.add(_conv_norm(block["expand"], x), shortcut))

    def features(self, params: Any, pixel_values: Any, exact_stages: int = 0) -> Any:
        """The last stage's feature map.

        If `exact_stages` is positive, the stem and that many stages are never narrowed.
        """

        def precision(depth: int) -> AbstractContextManager[None]:
            return full_precision if depth < exact_stages else nullcontext()

        with named_scope("stem"), precision(0):
            x = ACTIVATIONS[self.hidden_act](_conv_norm(params["stem"], pixel_values, stride=2))
            x = nn.max_pool(x, 3, stride=2, padding=1)
        for depth, stage in enumerate(params["stages"]):
            for position, block in enumerate(stage):
                with named_scope(f"stage{depth}/block{position}"), precision(depth):
                    x = self._bottleneck(block, x, self._stride(depth, position))
        return x

    def apply(self, params: Any, pixel_values: Any) -> Any:
        """Logits [N, classes] for normalised images [N, channels, height, width]."""
        pooled = snp.mean(self.features(params, pixel_values), axis=(2, 3))
        with named_scope("classifier"):
            return dense(params["classifier"], pooled)

    def shapes(self) -> tuple[str, ...]:
        return ("batch, _, height, width",)

    def example_inputs(self) -> tuple[Any, ...]:
        return example_inputs(self.num_channels)

    def read_features(self, tensor: Tensors, names: Names) -> dict[str, Any]:
        """The weights for `features`."""

        def layer(place: Any, inputs: int, outputs: int, window: int) -> dict[str, Any]:
            return read_conv_norm(tensor, *names(*place), outputs, inputs, window, window)

        stages, inputs = [], self.embedding_size
        for depth, (count, outputs) in enumerate(zip(self.depths, self.hidden_sizes, strict=True)):
            blocks, narrow = [], outputs // 4
            for position in range(count):
                block = {
                    "reduce": layer((depth, position, 0), inputs, narrow, 1),
                    "spatial": layer((depth, position, 1), narrow, narrow, 3),
                    "expand": layer((depth, position, 2), narrow, outputs, 1),
                }
                if inputs != outputs or self._stride(depth, position) > 1:
                    block["shortcut"] = layer((depth, position, None), inputs, outputs, 1)
                blocks.append(block)
                inputs = outputs
            stages.append(blocks)
        stem = layer((-1, 0, 0), self.num_channels, self.embedding_size, 7)
        return {"stem": stem, "stages": stages}

    def read_params(self, tensor: Tensors) -> dict[str, Any]:
        params = self.read_features(tensor, transformers_names)
        classifier = read_pair(tensor, "classifier.1", self.num_labels, self.hidden_sizes[-1])
        return {**params, "classifier": classifier}
