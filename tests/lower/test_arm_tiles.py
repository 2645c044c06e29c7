"""Arm's tiles for narrow floats: read from the assembly, and executed under the emulator."""

import re

import numpy as np
import pytest

import staged
import staged.numpy as snp
from staged import Target, nn
from tests.harness import TARGETS, assert_same, check, interpreted, normal, small_integers
from tests.tools.test_export import run_bare

_TILES = [
    ("neon", "float16", "fmla"),
    ("neon", "bfloat16", "fmla"),
    ("neon-fp16fml", "float16", "fmlal2?"),
    ("neon-bf16", "bfloat16", "bfdot"),
]
each_tile = pytest.mark.parametrize(("features", "precision", "instruction"), _TILES)


def _products(w, x):
    """Ragged edges, an odd depth, a gathered image, and a right operand that is not frozen."""
    image = x.reshape(1, 6, 9, 10)
    return (
        x @ w,
        x[:1] @ w[:, :13],
        x[:, :59] @ w[:59],
        nn.conv(image, w[:20, :54].reshape(20, 6, 3, 3), padding=1, stride=2),
        snp.tile(x[:, :8], (30, 1)) @ x[:8, :7],
    )


@each_tile
def test_they_give_exact_sums_under_the_emulator(tmp_path, features, precision, instruction):
    w, x = staged.freeze(small_integers(60, 70)), small_integers(9, 60)
    target = Target.cpu(features=features, system="linux")
    f = staged.compile(_products, target=target, precision=precision)
    assert re.search(rf"\b{instruction}\s+v\d+\.4s", f.lower(w, x).as_text("assembly"))
    actual = run_bare(target, staged.export(f, w, x, path=tmp_path / "model.o"), x, tmp_path)
    assert_same(actual, interpreted(_products, w, x))


@each_tile
def test_sums_are_float32_and_float16_keeps_subnormals(tmp_path, features, precision, instruction):
    def product(w, x):
        return (x @ w,)

    w, x = staged.freeze(normal(600, 16) * 300), normal(3, 600)
    x[1] *= 1e-6
    target = Target.cpu(features=features, system="linux")
    f = staged.compile(product, target=target, precision=precision, on_overflow="ignore")
    (actual,) = run_bare(target, staged.export(f, w, x, path=tmp_path / "model.o"), x, tmp_path)
    left, right = (np.asarray(its).astype(precision).astype(float) for its in (x, w))
    assert (abs(actual - left @ right) <= 3e-7 * (abs(left) @ abs(right))).all()


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_every_pair_instruction_of_this_processor(precision):
    w, x = staged.freeze(small_integers(60, 70)), small_integers(9, 60)
    check(_products, w, x, target=TARGETS["cpu"], precision=precision)


@each_tile
@pytest.mark.parametrize("shapes", [None, (None, "n<=512, _")])
def test_no_tile_spills_or_spreads_an_operand(features, precision, instruction, shapes):
    target = Target.cpu(features=features, system="linux")
    f = staged.compile(lambda w, x: x @ w, target=target, precision=precision, shapes=shapes)
    text = f.lower(staged.freeze(normal(512, 256)), normal(96, 512)).as_text("assembly")
    blocks = re.split(r"(?m)^\.LBB|^\s+(?:b|b\.\w+|cbn?z)\s", text)
    tiles = [x for x in blocks if len(re.findall(rf"\b{instruction}\s", x)) >= 96]
    assert tiles and not any(re.search(r"\b[qd]\d+, \[sp|\bdup\b", tile) for tile in tiles)
