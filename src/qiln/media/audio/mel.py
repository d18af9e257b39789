"""Spectra on the mel scale, which most recognisers start from."""

from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from qiln.media.audio.reading import RATE, Samples

_FRAMES_AT_ONCE = 256  # which stay in the second-level cache
# Slaney's scale is linear up to 1 kHz, which is 15 mels, and logarithmic above.
_KNEE_HERTZ, _KNEE_MELS, _LOG_STEP = 1000.0, 15.0, np.log(6.4) / 27


@cache
def mel_filters(count: int, fft: int) -> NDArray[np.float32]:
    """[count, fft // 2 + 1]: Slaney's triangles of equal area, up to 8 kHz."""
    mels = np.linspace(0, _KNEE_MELS + np.log(RATE / 2 / _KNEE_HERTZ) / _LOG_STEP, count + 2)
    ratios = np.where(mels < _KNEE_MELS, mels / _KNEE_MELS, np.exp(_LOG_STEP * (mels - _KNEE_MELS)))
    corners = _KNEE_HERTZ * ratios[:, None]
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    hertz = np.fft.rfftfreq(fft, 1 / RATE)
    heights = np.minimum((hertz - left) / (peak - left), (right - hertz) / (right - peak))
    filters: NDArray[np.float32] = (heights.clip(0) * 2 / (right - left)).astype(np.float32)
    return filters


def power_spectrum(samples: Samples, window: Samples, hop: int) -> NDArray[np.float32]:
    """[frames, bins]. The window is as long as the FFT, and the samples are padded already."""
    frames = sliding_window_view(samples, len(window))[::hop]
    power = np.empty((len(frames), len(window) // 2 + 1), np.float32)
    for start in range(0, len(frames), _FRAMES_AT_ONCE):
        some = slice(start, start + _FRAMES_AT_ONCE)
        spectrum = np.fft.rfft(frames[some] * window)
        power[some] = np.square(spectrum.real) + np.square(spectrum.imag)
    return power


def mel_power(samples: Samples, window: Samples, hop: int, count: int) -> NDArray[np.float32]:
    """[frames, count]: `power_spectrum` through `mel_filters`."""
    bins = np.ascontiguousarray(power_spectrum(samples, window, hop).T)
    mels = np.zeros((count, bins.shape[1]), np.float32)
    # A bin is in two filters at most. BLAS would add zeros, on threads that the model needs.
    filters = mel_filters(count, len(window))
    for row, column in zip(*np.nonzero(filters), strict=True):
        mels[row] += filters[row, column] * bins[column]
    return mels.T
