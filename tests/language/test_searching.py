"""`isin` beyond the sizes at which it compares every pair."""

import numpy as np
import pytest

import staged
import staged.numpy as snp
from tests.harness import assert_same, mostly_long, on_the_quicker_targets


@on_the_quicker_targets
@pytest.mark.parametrize("dtype", mostly_long(["float32", "int32", "uint8", "bool"], "float32"))
@pytest.mark.parametrize("count", mostly_long([257, 1500], 1500))
def test_isin_agrees_with_numpy(target, dtype, count):
    random = np.random.default_rng(count)
    element, tests = (random.integers(-2000, 2000, n).astype(dtype) for n in [(3, 200), (1, count)])
    if dtype == "float32":
        element[0, :5], tests[0, :3] = [np.nan, 0.0, -0.0, np.inf, -np.inf], [np.nan, -0.0, np.inf]
    f = staged.compile(lambda a, b: (snp.isin(a, b), snp.isin(b, a, invert=True)), target=target)
    assert_same(f(element, tests), (np.isin(element, tests), ~np.isin(tests, element)))


def test_isin_makes_no_table_of_pairs():
    x = np.arange(160_000, dtype=np.int32)
    graph = staged.compile(snp.isin).lower(x, x).graph
    assert max(var.type.size for node in graph.nodes for var in node.outputs) == x.size
