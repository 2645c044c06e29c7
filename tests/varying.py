"""Runs one function at many sizes, and compares each result with that at fixed shapes."""

import numpy as np
import optree
import pytest

import staged
from staged.errors import StagedError
from staged.ir import dtypes
from tests.harness import assert_same, interpreted

_MARGIN = 256


def poison(dtype):
    return (
        np.nan if dtypes.is_inexact(dtype) else np.iinfo(dtype).max if dtype.kind != "b" else True
    )


def amid_poison(x):
    """A copy of `x` that has NaN before and after it in memory."""
    block = np.full(x.size + 2 * _MARGIN, poison(x.dtype), x.dtype)
    inside = block[_MARGIN : _MARGIN + x.size].reshape(x.shape)
    inside[...] = x
    return inside


def _arrays(function, tree):
    return optree.tree_map(lambda x: function(x) if isinstance(x, np.ndarray) else x, tree)


def check_varying(function, shapes, calls, *, tolerance=0.0, terms=0.0, precision=None, **options):
    """Each of `calls` gives what it gives at fixed shapes, or raises the same error.

    The first call is the largest. Before each of the others it is repeated on NaN, which leaves
    that in all the working memory beyond the real sizes. Returns the compiled function.
    """
    f = staged.compile(function, shapes=shapes, precision=precision, **options)
    spoilt = None
    for args in calls:
        try:
            expected = interpreted(function, *args, precision=precision)
        except StagedError as error:
            with pytest.raises(type(error)):
                f(*args)
            continue
        if spoilt is None:
            spoilt = _arrays(lambda x: x * np.nan if x.dtype.kind in "fc" else x, args)
        else:
            f(*spoilt)
        actual = optree.tree_map(np.asarray, f(*_arrays(amid_poison, args)))
        assert_same(actual, expected, tolerance, terms)
    return f


def compilations(f):
    return f.cache_info().misses + f.cache_info().disk_hits
