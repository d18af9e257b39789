"""Qwen3-ASR's input: Whisper's features, a second at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from qiln.media.audio import whisper
from qiln.media.audio.reading import Samples
from qiln.media.audio.rows import Inputs, in_rows
from qiln.prompt import Prompt, Source, Span

_SECOND, _STEPS, _ROWS = 100, 8, 13  # frames in a second and in a row; rows in a second


@dataclass(frozen=True)
class Settings:
    filters: int
    block_seconds: int  # that attend to each other
    least_samples: int  # a shorter recording is followed by silence
    placeholder: int  # the token whose place a row takes


def log_mel(samples: Samples, settings: Settings) -> NDArray[np.float32]:
    """[frames, filters]."""
    missing = max(settings.least_samples, 2 * whisper.HOP, len(samples)) - len(samples)
    return whisper.scaled_logs(
        whisper.centred_power(np.pad(samples, (0, missing)), settings.filters)
    )


def prompt_with(
    features: NDArray[np.float32], before: list[int], after: list[int], settings: Settings
) -> Prompt:
    """Features are [frames, filters]. Each block of them is a span, and an input of the encoder."""
    size = settings.block_seconds * _SECOND
    sources = [
        Source.of_rows(_block(features[x : x + size])) for x in range(0, len(features), size)
    ]
    edges = list(accumulate((each.length for each in sources), initial=len(before)))
    spans = [Span(*each) for each in zip(edges, edges[1:], sources, strict=False)]
    tokens = [*before, *[settings.placeholder] * (edges[-1] - edges[0]), *after]
    return Prompt(tokens, spans, starts_reply=True)


def _block(features: NDArray[np.float32]) -> Inputs:
    """The padding that ends each second keeps its convolutions from the next one's."""
    whole, rest = divmod(len(features), _SECOND)
    count = whole * _ROWS + -(-rest // _STEPS)
    padded = np.pad(features, ((0, -rest % _SECOND), (0, 0)))
    seconds = [in_rows(each, _STEPS) for each in np.split(padded, len(padded) // _SECOND)]
    inputs = {name: np.concatenate([x[name] for x in seconds])[:count] for name in seconds[0]}
    inputs["table_rows"] = np.arange(count)[:, None] % _ROWS
    inputs["table_weights"] = np.ones((count, 1), np.float32)
    return inputs


def chat_around(hint: str, tokenize: Callable[[str], list[int]]) -> tuple[list[int], list[int]]:
    """The tokens before the rows and after them, up to the reply. The hint makes no special one."""
    system = f"<|im_start|>system\n{hint.replace('<|', '< |')}<|im_end|>\n"
    before = f"{system}<|im_start|>user\n<|audio_start|>"
    return tokenize(before), tokenize("<|audio_end|><|im_end|>\n<|im_start|>assistant\n")
