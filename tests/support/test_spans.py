"""Which bytes are taken when, against a table of every byte at every step."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from staged.support.spans import Occupancy

STEPS, BYTES = 21, 40


def ranges(size):
    return st.lists(st.integers(0, size), min_size=2, max_size=2, unique=True).map(sorted)


@given(st.lists(st.tuples(ranges(STEPS), ranges(BYTES)), max_size=30))
def test_occupancy(requests):
    occupancy, table = Occupancy(STEPS), np.zeros((STEPS, BYTES), bool)
    for life, span in requests:
        found = {byte for taken in occupancy.taken(range(*life)) for byte in range(*taken)}
        assert found == set(np.flatnonzero(table[slice(*life)].any(0)))
        occupancy.take(range(*life), *span)
        table[slice(*life), slice(*span)] = True
