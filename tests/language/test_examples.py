"""The examples that JAX's users would write, against SciPy and NumPy in float64."""

import runpy

import numpy as np
import pytest
import scipy.optimize
import scipy.signal

from tests.harness import ROOT, assert_same


@pytest.fixture
def example(capsys):
    def run(name):
        names = runpy.run_path(str(ROOT / f"examples/{name}.py"), run_name="__main__")
        assert capsys.readouterr().out.count("\n") >= 5
        return names, names["inputs"](), names["run"](*names["inputs"]())

    return run


def test_the_sampler_agrees_with_laplaces_approximation(example):
    _, (_, features, labels), (means, deviations) = example("sampler")

    def energy(w):
        return np.sum(np.logaddexp(0, features @ w) - labels * (features @ w)) + w @ w / 18

    mode = scipy.optimize.minimize(energy, np.zeros(len(means))).x
    odds = 1 / (1 + np.exp(-features @ mode))
    widths = (
        np.diag(np.linalg.inv(features.T * odds * (1 - odds) @ features + np.eye(len(mode)) / 9))
        ** 0.5
    )
    assert (abs(means - mode) < 0.5 * widths).all()
    np.testing.assert_allclose(deviations, widths, rtol=0.15)


def test_the_spectrogram_is_scipys(example):
    names, (audio,), found = example("log_mel")
    stft = scipy.signal.ShortTimeFFT(scipy.signal.get_window("hann", 400), 160, 16000)
    power = stft.spectrogram(np.float64(audio), p0=0, p1=len(found), padding="even")
    assert_same(found, np.float32(np.log10(power.T @ names["FILTERS"])), 1e-3, terms=1)


def test_the_gaussian_process_finds_the_noise_and_predicts_as_numpy_does(example):
    _, (x, y, queries), ((length, height, noise), means, deviations) = example("gaussian_process")

    def covariance(first, second):
        return height**2 * np.exp(-((np.float64(first)[:, None] - second) ** 2) / (2 * length**2))

    weights = np.linalg.solve(covariance(x, x) + noise**2 * np.eye(len(x)), covariance(x, queries))
    assert abs(noise - 0.1) < 0.01
    np.testing.assert_allclose(means, y @ weights, atol=1e-3)
    spread = height**2 - (weights * covariance(x, queries)).sum(0)
    np.testing.assert_allclose(deviations, spread**0.5, atol=1e-3)
