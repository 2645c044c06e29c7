"""Hamiltonian Monte Carlo for the weights of a logistic regression, with four chains at once."""

import numpy as np

import staged
import staged.numpy as snp
from staged import nn, random

CHAINS, DRAWS, LEAPS, STEP = 4, 500, 16, 0.0125
TRUTH = np.float32([1.5, -1, 0.5, 0, 2, -0.5, 0.25, -1.5])


def energy(weights, features, labels):
    logits = features @ weights
    return snp.sum(nn.softplus(logits) - labels * logits) + snp.sum(weights**2) / 18


def chain(key, features, labels):
    def total(position, momentum):
        return energy(position, features, labels) + snp.sum(momentum**2) / 2

    def leap(_, state):
        position, momentum = state
        position = position + STEP / 2 * momentum
        momentum = momentum - STEP * staged.grad(energy)(position, features, labels)
        return position + STEP / 2 * momentum, momentum

    def draw(position, key):
        push, coin = random.split(key)
        start = position, random.normal(push, position.shape)
        end = staged.fori_loop(0, LEAPS, leap, start)
        is_accepted = snp.log(random.uniform(coin)) < total(*start) - total(*end)
        position = snp.where(is_accepted, end[0], position)
        return position, position

    return staged.scan(draw, snp.zeros(features.shape[1]), random.split(key, DRAWS))[1]


@staged.compile
def run(key, features, labels):
    """The mean and the deviation of each weight, after a fifth of the draws as a warm-up."""
    chains = staged.vmap(chain, (0, None, None))(random.split(key, CHAINS), features, labels)
    kept = chains[:, DRAWS // 5 :]
    return kept.mean((0, 1)), kept.std((0, 1))


def inputs():
    data = np.random.default_rng(0)
    features = data.standard_normal((500, len(TRUTH)), "f")
    labels = np.float32(data.logistic(size=len(features)) < features @ TRUTH)
    return random.PRNGKey(0), features, labels


if __name__ == "__main__":
    means, deviations = run(*inputs())
    for truth, mean, deviation in zip(TRUTH, means, deviations, strict=True):
        print(f"{truth:5.2f} is estimated as {mean:5.2f} +- {deviation:.2f}")
