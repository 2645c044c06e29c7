"""Results do not depend on the liberties that a driver takes."""

from dataclasses import replace

import numpy as np
import pytest

import staged
import staged.numpy as snp
from staged import Target
from staged.lower.backends import gpu
from staged.lower.numerics import formats
from tests.harness import assert_same, check, normal, on, relative_error, shaders
from tests.targets.imitation import imitate

pytestmark = pytest.mark.each_driver
HALVES = np.arange(2**16, dtype=np.uint16).view(np.float16)


@pytest.fixture(autouse=True)
def liberties(monkeypatch):
    imitate(monkeypatch)


def test_the_imitation_bites(monkeypatch):
    monkeypatch.setattr(gpu, "with_exact_quotients", lambda function: function)
    x, y = (np.arange(1, 200, dtype=np.float32) for _ in range(2))
    assert (staged.compile(snp.divide, target="vulkan")(x, y) != 1).any()
    monkeypatch.setattr(formats, "memory_dtype", lambda dtype, half: dtype)
    widen = staged.compile(
        lambda x: x.astype(snp.float32), target=Target.vulkan(float16_controls=False)
    )
    assert not widen(HALVES[:1024]).any()


@on("vulkan", "minimum")
def test_exact_quotients_and_roots_stay_exact(target):
    def f(x, y, ones):
        means = [ones[:n].mean().astype(snp.int32) for n in (41, 47, 55, 61)]
        return x / x, x * y / y, x * 7 / 7, snp.sqrt(x * x), (x * y) // y, means

    x = np.arange(1, 2001, dtype=np.float32)
    check(f, x, x[::-1].copy(), np.ones(61, np.float32), target=target)


@on("vulkan", "minimum")
@pytest.mark.parametrize("dtype", [np.uint32, np.int32, np.uint64, np.int64])
def test_an_integer_is_rounded_once(target, dtype):
    x = np.random.default_rng(0).integers(0, 2**64, 4000, np.uint64).view(dtype)
    check(lambda x: x.astype(snp.float32), x, target=target)


@on("vulkan", "minimum")
def test_a_count_of_nothing_is_a_zero_like_any_other(target):
    def f(x):
        count = (x[:0] > 0).sum()
        return x[:0].sum() / count, x / count, x * count

    check(f, np.float32([0, 1, -1, np.inf, np.nan]), target=target)


def test_other_quotients_are_within_an_ulp():
    x, y = (normal(9999, seed=n) * np.float32(2) ** np.linspace(-50, 50, 9999) for n in (1, 2))
    x, y = np.float32([*x, 3e38, 1, 0, 1, np.inf]), np.float32([*y[::-1], 2e38, 0, 0, np.inf, 2])
    check(snp.divide, x, y, target="vulkan", tolerance=2.0**-23)


@on("vulkan", "mobile", "minimum")
def test_every_float16_is_read_and_written_exactly(target):
    def f(halves, floats):
        return (
            halves.astype(snp.float32),
            floats.astype(snp.float16),
            (floats * 2).astype("float16"),
        )

    check(f, HALVES, np.float32(HALVES), target=target)


@on("vulkan", "desktop", "mobile")
def test_a_row_just_above_the_guard_s_floor_keeps_its_small_values(target):
    x, w = np.full((32, 256), 3e-5, np.float32), np.abs(normal(256, 32))
    x[:, 0] = 7e-5
    f = staged.compile(snp.matmul, target=target, precision="float16", on_overflow="raise")
    assert relative_error(f(x, staged.freeze(w)), x @ w) < 2e-3


def test_a_device_that_promises_exact_float16_uses_its_own_conversions(device):
    """A driver that promises less gets no modes, and only values that it cannot get wrong."""
    profile = replace(device.physical.profile, float16_controls=True)
    if not (profile.storage_16bit and profile.float16_arithmetic):
        pytest.skip("the device has no float16")
    f = staged.compile(
        lambda x: x.astype("float16") * 3, target=replace(Target.vulkan(), profile=profile)
    )
    x = np.float32(np.arange(-500, 500) / 8)
    assert_same(f(x), np.float16(x) * 3)
    usual = staged.compile(f.__wrapped__, target=Target.vulkan(float16_controls=False))
    assert len(shaders(f, x)[0].binary) < len(shaders(usual, x)[0].binary)
