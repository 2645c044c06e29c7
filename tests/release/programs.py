"""The functions from which each release's policy and export were made."""

import numpy as np

import staged

_random = np.random.default_rng(0)
WEIGHTS = {name: _random.integers(-2, 3, (8, 8)).astype(np.float32) for name in "abcd"}
FILTERS, X = np.ones((4, 1, 1, 2), np.float32), np.arange(32, dtype=np.float32).reshape(4, 8) % 5


def network(w, x):
    """Its second product overflows float16, so the guard adds that site to the policy."""
    with staged.named_scope("encoder"):
        large = (x @ w["a"]) * 1e6
        x = (large @ w["b"]) * 1e-6
        with staged.named_scope("mlp"):
            x = x @ w["c"]
    return staged.nn.conv((x @ w["d"])[None, None], FILTERS)


def site_dtypes(policy):
    report = staged.precision_report(network, WEIGHTS, X, precision=policy)
    return {site.name: site.dtype for site in report.sites}


def export(folder):
    """As "model", for `caller.c`: an input, a donated total, two outputs and a file of weights."""

    def step(w, x, total):
        y = x @ w
        return y, y.argmax(1), total + y.sum(0)

    f = staged.compile(step, precision="float16", donate_argnums=2)
    return staged.export(f, staged.freeze(WEIGHTS["a"]), X, X[0], path=folder)
