"""Seeded inputs, and the error by which outputs are judged."""

import numpy as np


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def relative_error(found, expected):
    """In the L2 norm."""
    return float(np.linalg.norm(np.float64(found) - expected) / np.linalg.norm(expected))
