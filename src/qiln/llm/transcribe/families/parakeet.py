"""Parakeet's decoding: by CTC, or by a transducer that chooses each token with its duration."""

import numpy as np

from qiln import _native
from qiln.engine.requests.intake import Intake
from qiln.engine.requests.pooled import PooledInput, PooledSource
from qiln.errors import RequestError
from qiln.info import ENCODER, ModelInfo
from qiln.llm.transcribe import frames
from qiln.llm.transcribe.recogniser import Window, speech_settings
from qiln.llm.transcribe.results import Segment
from qiln.llm.transcribe.settings import Settings
from qiln.media.audio import parakeet
from qiln.media.audio.reading import RATE
from qiln.prompt import GivenRows, Source
from qiln.runner import Floats


class Recogniser:
    def __init__(self, info: ModelInfo, intake: Intake) -> None:
        self._info, self._settings = info, speech_settings(info, parakeet.Settings)
        self._frame = self._settings.frames * parakeet.HOP / RATE
        self.seconds = (info.graph(ENCODER).length or intake.ctx_len) * self._frame
        if self.seconds < 1:
            raise RequestError(f"ctx_len={intake.ctx_len} is too short to transcribe; leave it out")

    def check(self, settings: Settings) -> Settings:
        return frames.check_unsteered(settings, self._info.name)

    def transcribe(self, window: Window) -> list[Segment]:
        inputs = parakeet.encoder_inputs(window.samples, self._settings)
        if inputs is None:
            return []
        if self._settings.durations:
            source = PooledSource(Source.of_rows(inputs), window.adapter, np.asarray)
            tokens = self._transduce(window, frames.rows_of(window, source))
        else:
            scores = frames.ctc_scores(window, self._info.main, inputs)
            tokens = frames.ctc_tokens(scores, self._settings.blank)
        return frames.timed_segments(window, tokens, self._frame)

    def _transduce(self, window: Window, encoded: Floats) -> list[frames.TimedToken]:
        """graph/assemble/transducer.py says what a step takes and gives."""
        settings, graph, vocabulary = self._settings, self._info.main, self._info.vocab_size
        state = np.zeros(graph.row_width - encoded.shape[1], np.float32)
        tokens, last, frame, written = [], settings.blank, 0, 0
        while frame < len(encoded):
            row = np.hstack([encoded[frame], state])
            step = PooledInput(GivenRows.of_token(last, row), graph.width, window.adapter)
            scores, skips, after = np.split(frames.rows_of(window, step), [vocabulary, -len(state)])
            token, skip = int(scores.argmax()), settings.durations[skips.argmax()]
            if token != settings.blank:
                logprob = float(scores[token]) - _native.log_sum_exp(scores)
                tokens.append(frames.TimedToken(token, frame, frame + max(skip, 1), logprob))
                last, state, written = token, after, written + 1
            if skip or token == settings.blank or written == settings.most_symbols:
                frame, written = frame + max(skip, 1), 0
        return tokens
