"""DETR: a ResNet-50, an encoder over its pixels, and a decoder of 100 object queries."""

from __future__ import annotations

from typing import Any

import numpy as np

import staged.numpy as snp
from staged import nn
from staged.models import resnet
from staged.models.checkpoints import Tensors
from staged.models.layers import read_pair
from staged.precision.scopes import named_scope

CLASSES = 91
_WIDTH, _HIDDEN, _HEADS, _LAYERS, _QUERIES = 256, 2048, 8, 6, 100


def _dense(layer: Any, x: Any) -> Any:
    return snp.matmul(x, snp.transpose(layer["weight"])) + layer["bias"]


def _norm(layer: Any, x: Any) -> Any:
    return nn.layer_norm(x, layer["weight"], layer["bias"])


def _positions(height: int, width: int) -> Any:
    """Sines and cosines of each pixel's row, and then of its column: [height * width, 256]."""
    periods = 10000 ** (np.arange(_WIDTH // 4) / (_WIDTH // 4))
    places = np.indices((height, width)).reshape(2, -1).T + 1
    angles = (places / (np.array([height, width]) + 1e-6) * 2 * np.pi)[..., None] / periods
    return np.stack([np.sin(angles), np.cos(angles)], -1).reshape(-1, _WIDTH).astype(np.float32)


def _attend(layer: Any, x: Any, *inputs: Any) -> Any:
    """`inputs` are what the queries, the keys and the values are made from."""
    q, k, v = (
        _dense(layer[name], y).reshape(*y.shape[:2], _HEADS, _WIDTH // _HEADS)
        for name, y in zip("qkv", inputs, strict=True)
    )
    attended = nn.dot_product_attention(q, k, v).reshape(x.shape)
    return _norm(layer["norm"], _dense(layer["out"], attended) + x)


@named_scope("mlp")
def _mlp(layer: Any, x: Any) -> Any:
    return _norm(layer["norm"], _dense(layer["down"], nn.relu(_dense(layer["up"], x))) + x)


def apply(params: Any, pixel_values: Any) -> tuple[Any, Any]:
    """For normalised images [N, 3, height, width]: logits [N, 100, 92], of which the last means
    no object, and boxes [N, 100, 4] as centre and size, in shares of the image."""
    with named_scope("backbone"):
        # The boxes magnify rounding in these stages: on photos it reached 1e-2 in float16.
        x = resnet.features(params["backbone"], pixel_values, exact_stages=2)
        x = nn.conv(x, params["projection"]["weight"], params["projection"]["bias"])
    count, _, height, width = x.shape
    memory, places = snp.moveaxis(x, 1, -1).reshape(count, -1, _WIDTH), _positions(height, width)
    for number, layer in enumerate(params["encoder"]):
        with named_scope(f"encoder/layer{number}"):
            placed = memory + places
            memory = _mlp(layer, _attend(layer["self"], memory, placed, placed, memory))

    x, keys = snp.zeros((count, _QUERIES, _WIDTH), memory.dtype), memory + places
    for number, layer in enumerate(params["decoder"]):
        with named_scope(f"decoder/layer{number}"):
            placed = x + params["queries"]
            x = _attend(layer["self"], x, placed, placed, x)
            x = _mlp(layer, _attend(layer["cross"], x, x + params["queries"], keys, memory))
    with named_scope("heads"):
        boxes = x = _norm(params["norm"], x)
        for layer in params["boxes"][:-1]:
            boxes = nn.relu(_dense(layer, boxes))
        return _dense(params["classes"], x), nn.sigmoid(_dense(params["boxes"][-1], boxes))


def example_inputs() -> tuple[Any, ...]:
    return (np.random.default_rng(0).standard_normal((1, 3, 480, 640), np.float32),)


def _backbone_names(depth: int, position: int, part: int | None) -> tuple[str, str]:
    root = "model.backbone.conv_encoder.model"
    if depth < 0:
        return f"{root}.conv1", f"{root}.bn1"
    at = f"{root}.layer{depth + 1}.{position}"
    if part is None:
        return f"{at}.downsample.0", f"{at}.downsample.1"
    return f"{at}.conv{part + 1}", f"{at}.bn{part + 1}"


def read_params(tensor: Tensors) -> dict[str, Any]:
    def attention(at: str) -> dict[str, Any]:
        parts = {n: read_pair(tensor, f"{at}.{n}_proj", _WIDTH, _WIDTH) for n in (*"qkv", "out")}
        return {**parts, "norm": read_pair(tensor, f"{at}_layer_norm", _WIDTH)}

    def layer(at: str, cross: bool) -> dict[str, Any]:
        return {
            "self": attention(f"{at}.self_attn"),
            **({"cross": attention(f"{at}.encoder_attn")} if cross else {}),
            "up": read_pair(tensor, f"{at}.fc1", _HIDDEN, _WIDTH),
            "down": read_pair(tensor, f"{at}.fc2", _WIDTH, _HIDDEN),
            "norm": read_pair(tensor, f"{at}.final_layer_norm", _WIDTH),
        }

    return {
        "backbone": resnet.read_features(tensor, _backbone_names),
        "projection": read_pair(tensor, "model.input_projection", _WIDTH, resnet.FEATURES, 1, 1),
        "encoder": [layer(f"model.encoder.layers.{n}", cross=False) for n in range(_LAYERS)],
        "decoder": [layer(f"model.decoder.layers.{n}", cross=True) for n in range(_LAYERS)],
        "queries": tensor("model.query_position_embeddings.weight", (_QUERIES, _WIDTH)),
        "norm": read_pair(tensor, "model.decoder.layernorm", _WIDTH),
        "classes": read_pair(tensor, "class_labels_classifier", CLASSES + 1, _WIDTH),
        "boxes": [
            read_pair(tensor, f"bbox_predictor.layers.{number}", size, _WIDTH)
            for number, size in enumerate((_WIDTH, _WIDTH, 4))
        ],
    }
