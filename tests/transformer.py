"""A transformer block, written out as a user would, for staged or for JAX."""

import staged
from tests.harness import normal


def block_params(width, heads):
    shapes = dict.fromkeys("qkv", (width, heads, width // heads))
    shapes.update(out=(width, width), up=(width, 4 * width), down=(4 * width, width))
    params = {k: normal(*s, seed=ord(k[0])) * s[0] ** -0.5 for k, s in shapes.items()}
    return {**params, "bias": normal(4 * width), "scale": 1 + normal(width) / 10}


def block(params, x, np=staged.numpy, nn=staged.nn):
    def norm(x):
        deviation = np.sqrt(np.var(x, -1, keepdims=True) + 1e-5)
        return (x - np.mean(x, -1, keepdims=True)) / deviation * params["scale"]

    normed, length = norm(x), x.shape[1]
    q, k, v = (np.einsum("btc,chd->bhtd", normed, params[name]) for name in "qkv")
    scores = q @ k.swapaxes(-1, -2) / q.shape[-1] ** 0.5
    weights = nn.softmax(np.where(np.tril(np.ones((length, length), bool)), scores, -np.inf))
    x = x + (weights @ v).transpose(0, 2, 1, 3).reshape(x.shape) @ params["out"]
    return x + nn.gelu(norm(x) @ params["up"] + params["bias"]) @ params["down"]
