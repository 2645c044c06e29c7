"""Layers in plain NumPy and float64, which share no code with staged."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


def matmul(x, w):
    return np.float64(x) @ np.float64(w)


def conv(x, w, stride, groups):
    """Channels last, padded by half a window."""
    window, _, depth, features = w.shape
    margin = (window // 2,) * 2
    padded = np.pad(np.float64(x), [(0, 0), margin, margin, (0, 0)])
    patches = sliding_window_view(padded, (window, window), (1, 2))[:, ::stride, ::stride]
    pixels = patches.shape[:3]
    patches = patches.reshape(*pixels, groups, depth, window, window)
    filters = np.float64(w).reshape(window, window, depth, groups, features // groups)
    return np.einsum("nyxgcij,ijcgf->nyxgf", patches, filters, optimize=True).reshape(*pixels, -1)


def softmax(x):
    weights = np.exp(np.float64(x) - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def attention(query, key, value, is_causal):
    """Each is [batch, length, heads, width]."""
    query, key, value = (np.float64(x).swapaxes(1, 2) for x in (query, key, value))
    scores = query @ key.swapaxes(2, 3) / np.sqrt(query.shape[-1])
    if is_causal:
        scores = np.where(np.tri(*scores.shape[2:], dtype=bool), scores, -np.inf)
    return (softmax(scores) @ value).swapaxes(1, 2)
