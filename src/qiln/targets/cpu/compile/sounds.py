"""The speech that compiling runs through a recogniser whose encoder begins with convolutions."""

from functools import partial
from importlib.resources import files

import msgspec
import numpy as np

from qiln.info import ENCODER, ModelInfo, SpeechInfo
from qiln.media.audio import parakeet, qwen3_asr, wav2vec2
from qiln.media.audio.rows import Inputs, in_rows
from qiln.prompt import GivenRows, Prompt, Source
from qiln.targets.cpu.compile import recordings
from qiln.tokenizer.tokenizer import Tokenizer

FILE = "sounds.npz"  # a byte for each sample: the signed square root of its share of the peak
_STEPS = 96  # of a transducer's decoder


def encoder_inputs(part: str, info: ModelInfo, speech: SpeechInfo) -> Inputs:
    """Of wav2vec2 or Parakeet. `part` is "calibration" or "held_out"."""
    rows = info.graph(ENCODER).length or info.trained_context
    if speech.family == "parakeet":
        # Standardising removes most of what sets its features apart from Whisper's.
        own = msgspec.convert(speech.settings, parakeet.Settings)
        features = recordings.features(part, own.filters)[0][: rows * own.frames]
        return in_rows(parakeet.standardized(features), own.frames)
    settings = msgspec.convert(speech.settings, wav2vec2.Settings)
    with files(__package__).joinpath(FILE).open("rb") as file, np.load(file) as stored:
        roots = stored[part][: (rows - settings.skip) * settings.hop].astype(np.float32)
    inputs = wav2vec2.encoder_inputs(roots * np.abs(roots) / 2**14, settings)
    assert inputs is not None
    return inputs


def transducer_steps(part: str, info: ModelInfo) -> list[Prompt]:
    """With frames and states of the usual size, scattered as tokens are."""
    random = np.random.RandomState(len(part))
    rows = random.uniform(-1, 1, (_STEPS, info.main.row_width)).astype(np.float32)
    return [GivenRows.of_token(int(random.randint(info.vocab_size)), row) for row in rows]


def chat(
    part: str, info: ModelInfo, speech: SpeechInfo, tokenizer: Tokenizer | None
) -> tuple[Prompt, list[Source], int]:
    """Qwen3-ASR's prompt with its reply, the encoder's inputs, and the length of the reply."""
    settings = msgspec.convert(speech.settings, qwen3_asr.Settings)
    features, text = recordings.features(part, settings.filters)
    tokenize = (
        partial(tokenizer.encode, add_special=False) if tokenizer else lambda x: [*x.encode()]
    )
    before, after = qwen3_asr.chat_around("", tokenize)
    reply = tokenize(f"language English<asr_text>{text}")
    before, after = ([token % info.vocab_size for token in x] for x in (before, after + reply))
    prompt = qwen3_asr.prompt_with(features, before, after, settings)
    return prompt, [span.source for span in prompt.spans if span.source], len(reply)
