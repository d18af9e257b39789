"""wav2vec2's input: the samples themselves, cut into rows."""

from dataclasses import dataclass

import numpy as np

from qiln.media.audio.reading import Samples
from qiln.media.audio.rows import Inputs, in_rows


@dataclass(frozen=True)
class Settings:
    hop: int  # samples from one frame to the next
    reach: int  # the samples that make one frame
    skip: int  # the rows that an input has beyond its frames
    normalize: bool
    blank: int

    def rows_for(self, samples: int) -> int:
        return (samples - self.reach) // self.hop + 1 + self.skip


def standardized(samples: Samples) -> Samples:
    mean, variance = samples.mean(dtype=np.float64), samples.var(dtype=np.float64)
    return np.asarray((samples - mean) / np.sqrt(variance + 1e-7), np.float32)


def encoder_inputs(samples: Samples, settings: Settings) -> Inputs | None:
    """None if they are too few for a frame."""
    if len(samples) < settings.reach:
        return None
    return as_rows(standardized(samples) if settings.normalize else samples, settings)


def as_rows(values: Samples, settings: Settings) -> Inputs:
    return in_rows(values[:, None], settings.hop, settings.rows_for(len(values)))
