"""The comparison that every other test relies on."""

import numpy as np
import pytest

from tests.harness import assert_same


def test_a_large_value_does_not_hide_an_error_in_a_small_one():
    expected = np.float32([1e6, 1, 1e-3, np.inf, np.nan])
    assert_same(expected * np.float32(1 + 1e-6), expected, 1e-5)
    assert_same(expected + np.float32([0, 0, 1e-6, 0, 0]), expected, 1e-5, terms=1)
    for error, terms in (1e-6, 0), (1e-4, 1), (np.nan, 1), (np.inf, np.inf):
        with pytest.raises(AssertionError, match="1 of 5 differ"):
            assert_same(expected + np.float32([0, 0, error, 0, 0]), expected, 1e-5, terms)
