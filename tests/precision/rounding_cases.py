"""Functions that float16 gets wrong with every value in range. Each gives itself and its inputs."""

import numpy as np

import staged.numpy as snp
from staged import nn


def _drawing():
    random = np.random.default_rng(0)
    return lambda *shape: random.standard_normal(shape, "f")


def folded_scaler():
    draw = _drawing()
    return lambda x, w: x @ w - 2000 * w.sum(0), (2000 + draw(64, 16), draw(16, 8))


def edges_of_a_bright_image():
    sobel = np.float32([[1, 0, -1], [2, 0, -2], [1, 0, -1]])
    image = 1000 + _drawing()(1, 1, 32, 32)
    return lambda x, w: nn.conv(x, w), (image, np.stack([sobel, sobel.T])[:, None])


def keys_with_an_offset():
    draw = _drawing()
    q, k, v = draw(16, 64), draw(128, 64), draw(128, 64)
    k[:, :4] += 1000
    return lambda q, k, v: nn.softmax(q @ k.T / 8) @ v, (q, k, v)


def attention_sink():
    s, v = np.zeros((4, 32768), "f"), 1 + _drawing()(32768, 16)
    s[:, 0], v[0] = 17.5, 0
    return lambda s, v: nn.softmax(s) @ v, (s, v)


def channels_of_mixed_scales():
    draw, s = _drawing(), np.float32([1] * 4 + [1e-8] * 4)[:, None, None]
    return lambda x, w: nn.conv(x * s, w, groups=8) / s, (draw(1, 8, 16, 16), draw(8, 1, 3, 3))


def log_mel():
    tone = np.sin(2 * np.pi * 440 / 16000 * np.arange(3200)).reshape(8, 400)
    x = (tone + 1e-4 * _drawing()(8, 400)) * np.hanning(400)
    a = 2 * np.pi * np.outer(np.arange(400), np.arange(200)) / 400
    arrays = tuple(map(np.float32, (x, np.cos(a), np.sin(a), np.repeat(np.eye(40), 5, 0))))
    return lambda x, c, s, m: snp.log(((x @ c) ** 2 + (x @ s) ** 2) @ m + 1e-10), arrays


def squared_distances():
    draw = _drawing()
    arrays = 30 + draw(32, 16), 30 + draw(32, 16)
    return lambda a, b: (a * a).sum(1)[:, None] + (b * b).sum(1) - 2 * a @ b.T, arrays


CASES = [
    folded_scaler,
    edges_of_a_bright_image,
    keys_with_an_offset,
    attention_sink,
    channels_of_mixed_scales,
    log_mel,
    squared_distances,
]
