"""Cuts a recording into windows at its pauses, and tells silence from sound.

Windows that end in a pause need nothing from each other, so those of one file can share a batch.
"""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from qiln.media.audio.mel import power_spectrum
from qiln.media.audio.reading import RATE, Samples

_FRAME = 320  # 20 ms, with bins of 50 Hz
_HANN = np.hanning(_FRAME + 1)[:-1].astype(np.float32)
_BAND_EDGES = [4, 12, 20, 30, 42, 58, 80]  # in bins: 200 Hz to 4 kHz, where speech is
_FLOOR = 1e-9

_EARLIEST_CUT = 0.6  # of the longest window
_PAUSE_FRAMES = 7, 15, 31  # a pause scores by its quietness over each of these lengths
_DECIBELS_A_SECOND = 0.8  # the cost of cutting early, which makes more windows

_INAUDIBLE = 1e-4  # three steps of a 16-bit sample
_SYLLABLE_FRAMES = 10
_STEADY_DECIBELS = 4.5  # noise stays within this; speech as loud as the noise does not


def cut_at_pauses(blocks: Iterable[Samples], seconds: float) -> Iterator[tuple[int, Samples]]:
    """Windows of at most that length, each after the number of its first sample."""
    longest, start = int(seconds * RATE), 0
    held = np.empty(0, np.float32)
    for block in blocks:
        held = np.concatenate([held, block])
        while len(held) > longest:
            end = _best_cut(held[:longest])
            yield start, held[:end].copy()
            start, held = start + end, held[end:]
    if len(held):
        yield start, held


def is_silent(samples: Samples) -> bool:
    """Nothing can be heard, or only steady noise or hum: no band rises and falls as speech does."""
    if np.ptp(samples) < 2 * _INAUDIBLE:
        return True
    if len(samples) < 2 * RATE:  # one word can be that steady
        return False
    levels = _decibels(_smoothed(_bands(samples), _SYLLABLE_FRAMES))
    return bool((levels.max(axis=0) - np.percentile(levels, 5, axis=0)).max() < _STEADY_DECIBELS)


def _best_cut(samples: Samples) -> int:
    first = int(len(samples) * _EARLIEST_CUT) // _FRAME * _FRAME
    if len(samples) - first < _FRAME:
        return len(samples)
    power = _bands(samples[first:]).sum(axis=1)
    power += power.mean() * 1e-3  # below this, a pause wins by its length and not by its depth
    loudness = np.zeros(len(power))
    for length in _PAUSE_FRAMES:
        around = np.pad(power, length // 2, "mean")
        loudness += _decibels(_smoothed(around, length)) / len(_PAUSE_FRAMES)
    lateness = np.arange(len(power)) * (_FRAME / RATE)
    return first + int(np.argmin(loudness - _DECIBELS_A_SECOND * lateness)) * _FRAME + _FRAME


def _bands(samples: Samples) -> NDArray[np.float32]:
    """[frames, bands] of power."""
    power = power_spectrum(samples, _HANN, _FRAME)
    return np.add.reduceat(power, _BAND_EDGES, axis=1)[:, :-1]


def _smoothed(power: NDArray[np.float32], length: int) -> NDArray[np.float32]:
    means: NDArray[np.float32] = sliding_window_view(power, length, axis=0).mean(axis=-1)
    return means


def _decibels(power: NDArray[np.float32]) -> NDArray[np.float32]:
    levels: NDArray[np.float32] = 10 * np.log10(power + _FLOOR)
    return levels
