"""Trains a model of English to predict the next character, in float32 and then in float16.

The text is Python's own reference manual. The step is one compiled function, with `grad` and Adam
inside it, and its state stays on the device. float16 needs no loss scaling.
"""

from pydoc_data.topics import topics

import numpy as np

import staged
import staged.numpy as snp
from staged import nn

CONTEXT, WIDTH, HIDDEN, BATCH, STEPS = 8, 16, 256, 128, 3000
alphabet, text = np.unique(list(" ".join(" ".join(topics.values()).split())), return_inverse=True)
windows = np.lib.stride_tricks.sliding_window_view(np.int32(text), CONTEXT + 1)


def loss(params, batch):
    x = params["embedding"][batch[:, :-1]].reshape(BATCH, -1)
    for name in "first", "second":
        x = nn.relu(x @ params[name] + params[f"{name} bias"])
    return -snp.take_along_axis(nn.log_softmax(x @ params["out"]), batch[:, -1:]).mean()


def step(state, batch, number):
    params, means, squares = state
    value, gradients = staged.value_and_grad(loss)(params, batch)
    means = {name: 0.9 * means[name] + 0.1 * gradients[name] for name in params}
    squares = {name: 0.99 * squares[name] + 0.01 * gradients[name] ** 2 for name in params}
    rate = 3e-3 * (1 - number / STEPS)
    moves = {name: means[name] / (snp.sqrt(squares[name]) + 1e-8) for name in params}
    return ({name: params[name] - rate * moves[name] for name in params}, means, squares), value


def train(precision):
    random, compiled = (
        np.random.default_rng(0),
        staged.compile(step, precision=precision, donate_argnums=0),
    )
    shapes = {
        "embedding": (len(alphabet), WIDTH),
        "first": (CONTEXT * WIDTH, HIDDEN),
        "second": (HIDDEN, HIDDEN),
        "out": (HIDDEN, len(alphabet)),
    }
    params = {name: random.standard_normal(x, "f") / x[0] ** 0.5 for name, x in shapes.items()}
    params |= {f"{name} bias": np.zeros(HIDDEN, "f") for name in ("first", "second")}
    zeros = {name: np.zeros_like(x) for name, x in params.items()}
    state, losses = (params, zeros, zeros), []
    for number in range(STEPS):
        state, value = compiled(state, windows[random.integers(len(windows), size=BATCH)], number)
        losses.append(value)
    return np.reshape(losses, (6, -1)).mean(1), compiled.policy


(wide, _), (narrow, policy) = train("float32"), train("float16")
print("steps  float32  float16")
for part, pair in enumerate(zip(wide, narrow, strict=True), 1):
    print(f"{part * STEPS // 6:5}  {pair[0]:7.4f}  {pair[1]:7.4f}")
print(policy)
