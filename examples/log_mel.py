"""The log-mel spectrogram that speech models read: 80 bands for each 10 ms of 16 kHz audio."""

import numpy as np

import staged
import staged.numpy as snp

RATE, WINDOW, HOP, BANDS = 16000, 400, 160, 80

#: In hertz, evenly spaced in mels. A band rises from one to the next, and falls to a third.
EDGES = 700 * np.expm1(np.linspace(0, np.log1p(RATE / 2 / 700), BANDS + 2))
FILTERS = np.float32(
    [np.interp(np.fft.rfftfreq(WINDOW, 1 / RATE), EDGES, peak) for peak in np.eye(BANDS + 2)[1:-1]]
).T


@staged.compile
def run(audio):
    """From [samples] to [frames, bands], in bels."""
    starts = HOP * snp.arange(audio.shape[0] // HOP)
    frames = snp.pad(audio, WINDOW // 2, "reflect")[starts[:, None] + snp.arange(WINDOW)]
    spectrum = snp.fft.rfft(frames * snp.hanning(WINDOW + 1)[:-1])
    return snp.log10(snp.maximum(snp.abs(spectrum) ** 2 @ FILTERS, 1e-10))


def inputs():
    """Thirty seconds of a tone that rises from 0 to 6 kHz, in faint noise."""
    seconds = np.arange(30 * RATE) / RATE
    noise = np.random.default_rng(0).standard_normal(seconds.shape)
    return (np.float32(np.sin(2 * np.pi * 100 * seconds**2) + 0.01 * noise),)


if __name__ == "__main__":
    loudest = EDGES[1:-1][run(*inputs()).argmax(1)]
    for second in range(5, 30, 5):
        print(f"At {second:2} s the loudest band is at {loudest[second * RATE // HOP]:4.0f} Hz")
