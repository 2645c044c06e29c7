"""Runs the bundled models' own code under JAX, by swapping the namespaces that it names."""

import contextlib
import types
from unittest import mock

import jax
import jax.numpy as jnp
from jax import lax

from staged.models import bert, detr, gpt2, layers, resnet, ssd


def _conv(x, filters, bias=None, *, stride=1, padding=0, groups=1):
    padding = padding if isinstance(padding, str) else [(padding, padding)] * 2
    y = lax.conv_general_dilated(x, filters, (stride,) * 2, padding, feature_group_count=groups)
    return y if bias is None else y + bias[:, None, None]


def _batch_norm(x, *statistics, epsilon=1e-5):
    mean, variance, scale, bias = (each[:, None, None] for each in statistics)
    return (x - mean) * (lax.rsqrt(variance + epsilon) * scale) + bias


def _max_pool(x, window, *, stride, padding):
    sizes = (1, 1, window, window), (1, 1, stride, stride), [(0, 0)] * 2 + [(padding,) * 2] * 2
    return lax.reduce_window(x, -jnp.inf, lax.max, *sizes)


def _layer_norm(x, scale, bias, *, epsilon=1e-5):
    centred = x - x.mean(-1, keepdims=True)
    return centred * lax.rsqrt((centred * centred).mean(-1, keepdims=True) + epsilon) * scale + bias


nn = types.SimpleNamespace(
    **vars(jax.nn), conv=_conv, batch_norm=_batch_norm, max_pool=_max_pool, layer_norm=_layer_norm
)


@contextlib.contextmanager
def models_under_jax():
    with contextlib.ExitStack() as stack:
        for module in (bert, detr, gpt2, layers, resnet, ssd):
            for name, its in {"snp": jnp, "nn": nn, "scan": lax.scan, "vmap": jax.vmap}.items():
                if hasattr(module, name):
                    stack.enter_context(mock.patch.object(module, name, its))
        yield
