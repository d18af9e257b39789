"""Parakeet's log-mel features."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from qiln.media.audio.mel import mel_power
from qiln.media.audio.reading import Samples
from qiln.media.audio.rows import Inputs, in_rows

HOP = 160
_FFT = 512
_HANN = np.pad(np.hanning(400), 56).astype(np.float32)


@dataclass(frozen=True)
class Settings:
    filters: int
    frames: int  # of one row
    preemphasis: float
    blank: int
    durations: tuple[int, ...] = ()  # that a transducer chooses among
    most_symbols: int = 1  # that it may write at one frame


def log_mel(samples: Samples, settings: Settings) -> NDArray[np.float32]:
    """[frames, filters]. Each filter is standardised over the samples."""
    emphasised = samples.copy()
    emphasised[1:] -= np.float32(settings.preemphasis) * samples[:-1]
    power = mel_power(np.pad(emphasised, _FFT // 2), _HANN, HOP, settings.filters)
    return standardized(np.log(power[: len(samples) // HOP] + np.float32(2**-24)))


def standardized(logs: NDArray[np.float32]) -> NDArray[np.float32]:
    mean, deviation = logs.mean(0, np.float64), logs.std(0, np.float64, ddof=1)
    return np.asarray((logs - mean) / (deviation + 1e-5), np.float32)


def encoder_inputs(samples: Samples, settings: Settings) -> Inputs | None:
    """None if they are too few to have a deviation."""
    return in_rows(log_mel(samples, settings), settings.frames) if len(samples) >= 2 * HOP else None
