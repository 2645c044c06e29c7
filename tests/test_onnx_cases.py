"""The onnx package's node cases. Each passes or is refused by name."""

import random

import pytest

from tests.harness import TARGETS
from tests.onnx_cases import cases, run_case


def test_a_seeded_sample(tmp_path):
    """One test, since making the cases takes longer than running these."""
    names = random.Random(0).sample(sorted(cases()), 120)
    for target, chosen in ("cpu", names), ("vulkan", names[:30]):
        refusals = [run_case(cases()[name], TARGETS[target], tmp_path) for name in chosen]
        assert refusals.count(None) >= 0.7 * len(chosen)


@pytest.mark.long
@pytest.mark.parametrize("target", ["cpu", "vulkan"])
def test_all(tmp_path, target):
    refusals = [run_case(case, TARGETS[target], tmp_path) for case in cases().values()]
    assert refusals.count(None) >= 1500
