"""Whisper's log-mel features."""

import numpy as np
from numpy.typing import NDArray

from qiln.media.audio.mel import mel_power
from qiln.media.audio.reading import Samples

HOP = 160
_FFT = 400
_HANN = np.hanning(_FFT + 1)[:-1].astype(np.float32)
_LEAST_POWER = 1e-10
_DECADES = 8  # below the peak; whatever is quieter is raised to that


def log_mel(samples: Samples, filters: int = 80, frames: int = 3000) -> NDArray[np.float32]:
    """[frames, filters], of the samples followed by silence."""
    # Frames that hold only that silence need no FFT.
    heard = min(frames, (len(samples) + _FFT) // HOP + 2)
    padded = np.zeros(heard * HOP, np.float32)
    padded[: len(samples)] = samples[: len(padded)]
    power = np.zeros((frames, filters), np.float32)
    power[:heard] = centred_power(padded, filters)
    return scaled_logs(power)


def centred_power(samples: Samples, filters: int) -> NDArray[np.float32]:
    """A frame for each whole hop."""
    return mel_power(np.pad(samples, _FFT // 2, "reflect"), _HANN, HOP, filters)[:-1]


def scaled_logs(power: NDArray[np.float32]) -> NDArray[np.float32]:
    """It overwrites the power."""
    logs = np.log10(np.maximum(power, _LEAST_POWER, out=power), out=power)
    features: NDArray[np.float32] = (np.maximum(logs, logs.max() - _DECADES) + 4) / 4
    return features
