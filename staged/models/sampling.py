"""Picks a token from its logits."""

from __future__ import annotations

import math
from numbers import Integral, Real
from typing import Any

import numpy as np

from staged.errors import ArgumentError, ModelError


def is_integer(value: Any, least: int) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least


class Sampler:
    """Applies the temperature, `top_k` and `top_p` in that order, as transformers does."""

    def __init__(self, temperature: Any, top_k: Any, top_p: Any, seed: Any) -> None:
        if not (isinstance(temperature, Real) and 0 <= float(temperature) < math.inf):
            raise ArgumentError(f"temperature={temperature!r} is not a number from 0 up")
        if not (top_k is None or is_integer(top_k, 1)):
            raise ArgumentError(f"top_k={top_k!r} is not a positive integer")
        if not (top_p is None or (isinstance(top_p, Real) and 0 < float(top_p) <= 1)):
            raise ArgumentError(f"top_p={top_p!r} is not a number above 0, and at most 1")
        if not (seed is None or is_integer(seed, 0)):
            raise ArgumentError(f"seed={seed!r} is not an integer from 0 up")
        self._temperature, self._top_k, self._top_p = float(temperature), top_k, float(top_p or 1)
        self._random = np.random.default_rng(seed) if temperature else None

    def __call__(self, logits: Any) -> int:
        likeliest = int(logits.argmax())  # That is the first NaN, if there is one.
        if not math.isfinite(logits[likeliest]):
            raise ModelError(
                f"the model gave the logit {logits[likeliest]}",
                "Check that its weights are finite.",
            )
        if self._random is None:
            return likeliest
        ids = np.arange(len(logits))
        if self._top_k is not None and self._top_k < len(logits):
            ids = np.argpartition(-logits, self._top_k - 1)[: self._top_k]
        with np.errstate(over="ignore", under="ignore"):
            odds = np.exp((logits[ids].astype(np.float64) - logits[likeliest]) / self._temperature)
        if self._top_p < 1:
            total = odds.sum()
            # Tokens below this floor cannot add up to what is cut, so they need no sorting.
            (order,) = np.nonzero(odds >= (1 - self._top_p) * total / len(odds))
            order = order[np.argsort(-odds[order], kind="stable")]
            order = order[: np.searchsorted(odds[order].cumsum(), self._top_p * total) + 1]
            ids, odds = ids[order], odds[order]
        return int(self._random.choice(ids, p=odds / odds.sum()))
