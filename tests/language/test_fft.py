"""Fourier transforms of every kind of length, against NumPy's in float64."""

import numpy as np
import pytest
from hypothesis import strategies as st

import staged
import staged.numpy as snp
from staged.errors import DTypeError, ShapeError, TracerError
from tests.harness import given_on_target, has_float64, normal, on, relative_error
from tests.language.test_complex import waves
from tests.varying import check_varying, compilations

on_targets = on(
    "cpu",
    "vulkan",
    long=["desktop", "mobile", "minimum", "hexagon", "baseline", "avx2", "neon-tiles"],
)


def error(found, wanted):
    assert found.shape == wanted.shape
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


@on_targets
@pytest.mark.parametrize(
    "shape",
    [(1,), (2,), (3, 7), (17, 400), (33, 143), (2, 1009), (9, 2048), (4096,), (3, 6000), (4099,)],
)
def test_lengths(target, shape):
    z = waves(*shape)
    f = staged.compile(
        lambda z: (snp.fft.fft(z), snp.fft.irfft(snp.fft.rfft(z.real), shape[-1])), target=target
    )
    spectrum, back = f(z)
    assert spectrum.dtype == np.complex64 and back.dtype == np.float32
    assert error(spectrum, np.fft.fft(np.complex128(z))) < 5e-7 and error(back, z.real) < 1e-6


@on("cpu", "vulkan", long=["desktop", "avx2"])
@given_on_target(
    st.lists(st.integers(1, 40), min_size=1, max_size=3),
    st.integers(2, 300),
    st.integers(0, 2),
    st.sampled_from(["fft", "ifft", "rfft", "irfft"]),
    share=0.4,
)
def test_any_axis_and_any_padding(target, shape, length, axis, name):
    x, axis = (normal if name == "rfft" else waves)(*shape), axis % len(shape)
    found = staged.compile(lambda x: getattr(snp.fft, name)(x, length, axis), target=target)(x)
    assert (
        error(found, getattr(np.fft, name)(x.astype(np.result_type(x, np.float64)), length, axis))
        < 1e-6
    )


@on("cpu", "vulkan")
def test_float64(target):
    if has_float64(target):
        z = waves(37, 1000, dtype=np.complex128)
        assert error(staged.compile(snp.fft.fft2, target=target)(z), np.fft.fft2(z)) < 1e-14


@pytest.mark.long
@pytest.mark.parametrize("length", [1 << 23, 1_000_003])
def test_millions(length):
    z = waves(length)
    assert error(staged.compile(snp.fft.fft)(z), np.fft.fft(np.complex128(z))) < 1e-6


def test_the_work_grows_as_n_log_n():
    def work(length):
        kernels = staged.compile(snp.fft.fft).lower(waves(length))._forms.lowering.launches
        return sum(fused.kernel.work for fused in kernels)

    assert work(100_003) < 20 * work(10_007)


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_a_precision_leaves_it_in_float32(precision):
    x = 1e5 * normal(8, 400)
    f = staged.compile(lambda x: abs(snp.fft.rfft(x)), precision=precision)
    assert relative_error(f(x), abs(np.fft.rfft(np.float64(x)))) < 1e-6


@on("cpu", "vulkan")
def test_the_number_of_lines_may_vary(target):
    calls = [(normal(rows, width),) for rows, width in ((40, 60), (1, 7), (17, 64), (3, 90))]
    f = check_varying(
        lambda x: snp.fft.rfft(x, 64),
        ("n<=40, m<=90",),
        calls,
        target=target,
        tolerance=1e-5,
        terms=30,
    )
    assert compilations(f) == 1


def test_a_length_that_varies_is_compiled_for_each_or_refused():
    f = staged.compile(snp.fft.fft, shapes="auto")
    for length in 4, 6, 9:
        assert error(f(waves(length)), np.fft.fft(waves(length))) < 1e-6
    with pytest.raises(TracerError, match="n"):
        staged.compile(snp.fft.fft, shapes=("n<=9",))(waves(4))


def test_numpy_traces_and_mistakes_are_named():
    assert error(staged.compile(np.fft.rfft)(normal(10)), np.fft.rfft(normal(10))) < 1e-6
    with pytest.raises(DTypeError, match="real signal"):
        snp.fft.rfft(waves(4))
    with pytest.raises(ShapeError, match="length of 0"):
        snp.fft.irfft(waves(1))
