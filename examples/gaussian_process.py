"""Fits a Gaussian process's length, height and noise by their likelihood, and then predicts."""

import numpy as np

import staged
import staged.numpy as snp
from staged.numpy.linalg import cholesky, solve_triangular

STEPS, NOISE = 40, 0.1


def covariance(logs, first, second):
    gaps = (first[:, None] - second) / snp.exp(logs[0])
    return snp.exp(2 * logs[1] - gaps**2 / 2)


def whitened(logs, x, values):
    """The factor of the observations' covariance, and `values` divided by it."""
    factor = cholesky(covariance(logs, x, x) + snp.exp(2 * logs[2]) * snp.eye(len(x)))
    return factor, solve_triangular(factor, values, lower=True)


def surprise(logs, x, y):
    factor, residuals = whitened(logs, x, y)
    return snp.mean(residuals**2 / 2 + snp.log(snp.diagonal(factor)))


@staged.compile
def run(x, y, queries):
    """The fitted length, height and noise, and the mean and the deviation at each query."""

    def step(_, logs):
        return logs - 0.4 * staged.grad(surprise)(logs, x, y)

    logs = staged.fori_loop(0, STEPS, step, snp.zeros(3))
    _, found = whitened(logs, x, snp.concatenate([y[:, None], covariance(logs, x, queries)], 1))
    residuals, weights = found[:, 0], found[:, 1:]
    return snp.exp(logs), residuals @ weights, snp.sqrt(snp.exp(2 * logs[1]) - (weights**2).sum(0))


def inputs():
    data = np.random.default_rng(0)
    x = np.float32(data.uniform(-6, 6, 256))
    return x, np.sin(x) + NOISE * data.standard_normal(x.shape, "f"), np.float32(range(-8, 9, 2))


if __name__ == "__main__":
    *_, queries = arrays = inputs()
    fitted, means, deviations = run(*arrays)
    print("length {:.2f}, height {:.2f}, noise {:.3f}".format(*fitted))
    for query, mean, deviation in zip(queries, means, deviations, strict=True):
        print(
            f"sin({query:2.0f}) = {np.sin(query):5.2f} is taken for {mean:5.2f} +- {deviation:.2f}"
        )
