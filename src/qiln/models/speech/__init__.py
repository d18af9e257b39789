"""Recognisers of speech whose encoders begin with strided convolutions, by their `model_type`."""

from collections.abc import Callable

from qiln.models.config import Config
from qiln.models.speech import parakeet, qwen3_asr, wav2vec2
from qiln.models.speech.spec import Hearing

RECOGNISERS: dict[str, Callable[[Config], Hearing]] = {
    "parakeet_ctc": parakeet.parakeet_ctc,
    "parakeet_tdt": parakeet.parakeet_tdt,
    "qwen3_asr": qwen3_asr.qwen3_asr,
    "wav2vec2": wav2vec2.wav2vec2,
}
