"""Trains a small network to tell a disc from the ring around it, with `grad` inside `compile`."""

import numpy as np

import staged
import staged.numpy as snp
from staged import nn


def logits(params, x):
    return snp.tanh(x @ params["w1"] + params["b1"]) @ params["w2"]


def loss(params, x, labels):
    return -snp.mean(snp.take_along_axis(nn.log_softmax(logits(params, x)), labels[:, None]))


@staged.compile(donate_argnums=0)
def step(params, x, labels):
    value, gradients = staged.value_and_grad(loss)(params, x, labels)
    return {name: params[name] - 0.5 * gradients[name] for name in params}, value


random = np.random.default_rng(0)
labels, angles = random.integers(0, 2, 256), random.uniform(0, 2 * np.pi, 256)
radii = random.uniform(0, 0.8, 256) + 1.2 * labels
x = np.float32([radii * np.cos(angles), radii * np.sin(angles)]).T
shapes = {"w1": (2, 16), "b1": (16,), "w2": (16, 2)}
params = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}

for number in range(401):
    params, value = step(params, x, labels)
    if number % 100 == 0:
        print(f"step {number:3}  loss {value:.4f}")
print(f"accuracy {np.mean(staged.compile(logits)(params, x).argmax(1) == labels):.0%}")
