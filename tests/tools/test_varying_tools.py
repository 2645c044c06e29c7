"""The stage objects and the tools, on a function whose sizes vary."""

import pytest

import staged
import staged.numpy as snp
from staged.errors import ShapeError
from tests.harness import assert_same, normal, small_integers

SHAPES = "rows<=9, _", None


def test_the_stages_serve_every_size_within_the_bounds():
    w = small_integers(4, 3)
    lowered = staged.compile(snp.matmul, shapes=SHAPES).lower(small_integers(2, 4), w)
    assert "float32[rows,3]" in lowered.as_text("kernels")
    compiled = lowered.compile()
    for x in small_integers(1, 4), small_integers(9, 4):
        assert_same(compiled(x, w), x @ w)
    with pytest.raises(ShapeError, match="size 10, past the bound rows<=9"):
        compiled(small_integers(10, 4), w)


def test_the_report_and_calibration_are_those_of_fixed_shapes():
    samples = [(normal(rows, 4), normal(4, 3)) for rows in (1, 9)]
    fixed, varying = (staged.compile(snp.matmul, shapes=its) for its in (None, SHAPES))
    reports = [repr(staged.precision_report(f, *samples[1])) for f in (fixed, varying)]
    policies = [staged.calibrate(f, samples, tolerance=1e-6) for f in (fixed, varying)]
    assert reports[0] == reports[1] and policies[0] == policies[1] and policies[0].sites
