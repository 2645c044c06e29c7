"""The onnx package's node cases. Those in passing_cases.txt pass, and the rest are refused."""

import random
import re

import pytest

from staged.errors import TracerError
from tests.harness import ROOT, TARGETS
from tests.onnx.onnx_cases import PASSING, cases, run_case


def _check(names, target, folder):
    passed = {name for name in names if run_case(cases()[name], TARGETS[target], folder) is None}
    assert passed == set(PASSING.read_text().split()) & set(names)


def test_a_seeded_sample(tmp_path):
    """One test, since making the cases takes longer than running these."""
    pinned = PASSING.read_text().split()
    assert set(pinned) <= set(cases())
    assert f"| Passed | {len(pinned):,} |" in (ROOT / "docs/onnx.md").read_text()
    names = random.Random(0).sample(sorted(cases()), 120)
    _check(names, "cpu", tmp_path)
    _check(names[:30], "vulkan", tmp_path)


@pytest.mark.long
@pytest.mark.parametrize("target", ["cpu", "vulkan", "opencl"])
def test_all(tmp_path, target):
    _check(cases(), target, tmp_path)


@pytest.mark.long
def test_all_with_varying_inputs(tmp_path):
    declined = []
    for name in PASSING.read_text().split():
        try:
            assert run_case(cases()[name], TARGETS["cpu"], tmp_path, varying=True) is None, name
        except TracerError:
            declined.append(name)
    may_decline = "resize|gathernd|scatternd|causal_conv|instancenorm|split_to_sequence"
    may_decline += "|_det_|_dft|_stft|unique.*axis"  # Sides and lengths that algorithms fix.
    assert [name for name in declined if not re.search(may_decline, name)] == []
