"""The sizes of the single layers that are timed."""

import math

#: (rows, depth, columns), from the transformers.
MATMULS = [
    (128, 768, 768), (128, 768, 3072), (128, 3072, 768), (45, 384, 1536), (64, 768, 50257),
    (300, 256, 2048),
]  # fmt: skip
#: (side, channels, features, window, stride, groups), from ResNet-50 and MobileNetV2.
CONVS = [
    (224, 3, 64, 7, 2, 1), (56, 64, 256, 1, 1, 1), (56, 64, 64, 3, 1, 1), (28, 128, 128, 3, 1, 1),
    (28, 256, 256, 3, 2, 1), (14, 256, 256, 3, 1, 1), (7, 512, 512, 3, 1, 1),
    (7, 2048, 512, 1, 1, 1), (75, 144, 144, 3, 1, 144),
]  # fmt: skip


def conv_title(side, channels, features, window, stride, groups):
    kind = "depthwise" if groups > 1 else "conv"
    return f"{kind} {window} x {window} / {stride}, {channels} to {features}, on {side} x {side}"


def conv_flops(side, channels, features, window, stride, groups):
    return 2 * math.ceil(side / stride) ** 2 * channels // groups * features * window**2
