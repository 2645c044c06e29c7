"""DETR: a ResNet, an encoder over its pixels, and a decoder of object queries."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

import staged.numpy as snp
from staged import nn
from staged.models.checkpoints import Checkpoint, Layout, Tensors
from staged.models.config import Config
from staged.models.layers import ACTIVATIONS, dense, norm, read_pair
from staged.models.resnet import ResNet, timm_names, transformers_names
from staged.precision.scopes import named_scope

#: The blocks in each stage of timm's ResNets.
_DEPTHS = {"resnet50": (3, 4, 6, 3), "resnet101": (3, 4, 23, 3), "resnet152": (3, 8, 36, 3)}


def _positions(height: int, width: int, size: int) -> Any:
    """Sines and cosines of each pixel's row, and then of its column: [height * width, size]."""
    periods = (10000 ** (np.arange(size // 4) / (size // 4))).astype(np.float32)

    def along(length: int) -> Any:
        angles = ((snp.arange(length) + 1) * (2 * np.pi / (length + 1e-6)))[:, None] / periods
        return snp.stack([snp.sin(angles), snp.cos(angles)], -1).reshape(length, size // 2)

    halves = snp.broadcast_arrays(along(height)[:, None], along(width))
    return snp.concatenate(halves, -1).reshape(height * width, size)


def _attend(layer: Any, heads: int, x: Any, *inputs: Any) -> Any:
    """Attention added to `x`, and a norm. The queries, keys and values are made from `inputs`."""
    q, k, v = (
        dense(layer[name], y).reshape(*y.shape[:2], heads, y.shape[2] // heads)
        for name, y in zip("qkv", inputs, strict=True)
    )
    attended = nn.dot_product_attention(q, k, v).reshape(x.shape)
    return norm(layer["norm"], dense(layer["out"], attended) + x)


def _backbone(config: Config) -> tuple[ResNet, bool]:
    """The ResNet that `config` describes, and whether it is timm's."""
    own = config.section("backbone_config")
    kind = own.choice("model_type", "timm_backbone", ("timm_backbone", "resnet"))
    is_timm = config.get("use_timm_backbone", kind == "timm_backbone")
    if is_timm:
        # Since transformers 5, timm's backbones have a section of their own too.
        named, options = (own, own) if own.values else (config, config.section("backbone_kwargs"))
        if (stride := options.values.get("output_stride")) not in (None, 32):
            raise options.refusal("output_stride", stride, "32: dilation is not supported")
        channels = options.get("in_chans", named.get("num_channels", 3))
        resnet = ResNet(channels, depths=_DEPTHS[named.choice("backbone", "resnet50", _DEPTHS)])
    else:
        resnet, options = ResNet().with_features(own), own
    last, stages = len(resnet.depths), options.values.get("out_indices")
    if stages is not None and not (isinstance(stages, list) and stages[-1:] in ([last], [-1])):
        raise options.refusal(
            "out_indices", stages, f"a list that ends with the last stage, {last}"
        )
    return resnet, is_timm


@dataclass(frozen=True)
class Detr:
    """A DETR. But for `resnet`, the fields are the keys of `config.json`."""

    resnet: ResNet = field(default_factory=ResNet)
    use_timm_backbone: bool = True
    d_model: int = 256
    encoder_layers: int = 6
    decoder_layers: int = 6
    encoder_attention_heads: int = 8
    decoder_attention_heads: int = 8
    encoder_ffn_dim: int = 2048
    decoder_ffn_dim: int = 2048
    activation_function: str = "relu"
    num_queries: int = 100
    num_labels: int = 91

    LAYOUT = Layout(
        landmark="query_position_embeddings.weight",
        base="model.",
        unneeded=r"(bbox_attention|mask_head)\.|.*\.num_batches_tracked$",
    )

    def configured(self, checkpoint: Checkpoint) -> Detr:
        config = checkpoint.config
        config.require(model_type="detr", position_embedding_type="sine", dilation=False)
        config.choice("activation_function", self.activation_function, ACTIVATIONS)
        network: Detr = config.applied_to(
            self, d_model="hidden_size", encoder_attention_heads="num_attention_heads"
        )
        for heads in ("encoder_attention_heads", "decoder_attention_heads"):
            config.check_heads(network, heads, "d_model")
        if network.d_model % 4:
            raise config.refusal("d_model", network.d_model, "a multiple of 4")
        # transformers saves no count for its default of two classes.
        rows = checkpoint.rows("class_labels_classifier.weight")
        count = config.get("num_labels", rows - 1 if rows else self.num_labels)
        resnet, is_timm = _backbone(config)
        return replace(network, resnet=resnet, use_timm_backbone=is_timm, num_labels=count)

    @named_scope("mlp")
    def _mlp(self, layer: Any, x: Any) -> Any:
        hidden = ACTIVATIONS[self.activation_function](dense(layer["up"], x))
        return norm(layer["norm"], dense(layer["down"], hidden) + x)

    def apply(self, params: Any, pixel_values: Any) -> tuple[Any, Any]:
        """Logits [N, queries, classes + 1] and boxes [N, queries, 4], for normalised NCHW images.

        The last class means no object. A box is its centre and size, as fractions of the image.
        """
        with named_scope("backbone"):
            # The first stages stay float32: in float16, the boxes' error on photos reached 1e-2.
            x = self.resnet.features(params["backbone"], pixel_values, exact_stages=2)
            x = nn.conv(x, params["projection"]["weight"], params["projection"]["bias"])
        count, size, height, width = x.shape
        memory = snp.moveaxis(x, 1, -1).reshape(count, -1, size)
        places, heads = _positions(height, width, size), self.encoder_attention_heads
        for number, layer in enumerate(params["encoder"]):
            with named_scope(f"encoder/layer{number}"):
                placed = memory + places
                memory = _attend(layer["self"], heads, memory, placed, placed, memory)
                memory = self._mlp(layer, memory)

        x, keys = snp.zeros((count, self.num_queries, size), memory.dtype), memory + places
        heads = self.decoder_attention_heads
        for number, layer in enumerate(params["decoder"]):
            with named_scope(f"decoder/layer{number}"):
                placed = x + params["queries"]
                x = _attend(layer["self"], heads, x, placed, placed, x)
                x = _attend(layer["cross"], heads, x, x + params["queries"], keys, memory)
                x = self._mlp(layer, x)
        with named_scope("heads"):
            boxes = x = norm(params["norm"], x)
            for layer in params["boxes"][:-1]:
                boxes = nn.relu(dense(layer, boxes))
            return dense(params["classes"], x), nn.sigmoid(dense(params["boxes"][-1], boxes))

    def shapes(self) -> tuple[str, ...]:
        return self.resnet.shapes()

    def example_inputs(self) -> tuple[Any, ...]:
        shape = 1, self.resnet.num_channels, 480, 640
        return (np.random.default_rng(0).standard_normal(shape, np.float32),)

    def read_params(self, tensor: Tensors) -> dict[str, Any]:
        width = self.d_model

        def in_backbone(name: str, shape: tuple[int, ...]) -> Any:
            return tensor(f"backbone.conv_encoder.model.{name}", shape)

        def attention(at: str) -> dict[str, Any]:
            parts = {n: read_pair(tensor, f"{at}.{n}_proj", width, width) for n in (*"qkv", "out")}
            return {**parts, "norm": read_pair(tensor, f"{at}_layer_norm", width)}

        def layer(at: str, inner: int, cross: bool) -> dict[str, Any]:
            return {
                "self": attention(f"{at}.self_attn"),
                **({"cross": attention(f"{at}.encoder_attn")} if cross else {}),
                "up": read_pair(tensor, f"{at}.fc1", inner, width),
                "down": read_pair(tensor, f"{at}.fc2", width, inner),
                "norm": read_pair(tensor, f"{at}.final_layer_norm", width),
            }

        names = timm_names if self.use_timm_backbone else transformers_names
        features = self.resnet.hidden_sizes[-1]
        return {
            "backbone": self.resnet.read_features(in_backbone, names),
            "projection": read_pair(tensor, "input_projection", width, features, 1, 1),
            "encoder": [
                layer(f"encoder.layers.{number}", self.encoder_ffn_dim, cross=False)
                for number in range(self.encoder_layers)
            ],
            "decoder": [
                layer(f"decoder.layers.{number}", self.decoder_ffn_dim, cross=True)
                for number in range(self.decoder_layers)
            ],
            "queries": tensor("query_position_embeddings.weight", (self.num_queries, width)),
            "norm": read_pair(tensor, "decoder.layernorm", width),
            "classes": read_pair(tensor, "class_labels_classifier", self.num_labels + 1, width),
            "boxes": [
                read_pair(tensor, f"bbox_predictor.layers.{number}", size, width)
                for number, size in enumerate((width, width, 4))
            ],
        }
