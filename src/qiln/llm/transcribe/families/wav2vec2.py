"""wav2vec2's decoding: the likeliest letter of each frame."""

from qiln.engine.requests.intake import Intake
from qiln.errors import RequestError
from qiln.info import ModelInfo
from qiln.llm.transcribe import frames
from qiln.llm.transcribe.recogniser import Window, speech_settings
from qiln.llm.transcribe.results import Segment
from qiln.llm.transcribe.settings import Settings
from qiln.media.audio import wav2vec2
from qiln.media.audio.reading import RATE


class Recogniser:
    def __init__(self, info: ModelInfo, intake: Intake) -> None:
        self._info, self._settings = info, speech_settings(info, wav2vec2.Settings)
        self._frame = self._settings.hop / RATE
        self.seconds = (intake.ctx_len - self._settings.skip) * self._frame
        if self.seconds < 1:
            raise RequestError(f"ctx_len={intake.ctx_len} is too short to transcribe; leave it out")

    def check(self, settings: Settings) -> Settings:
        return frames.check_unsteered(settings, self._info.name)

    def transcribe(self, window: Window) -> list[Segment]:
        inputs = wav2vec2.encoder_inputs(window.samples, self._settings)
        if inputs is None:
            return []
        scores = frames.ctc_scores(window, self._info.main, inputs)
        tokens = frames.ctc_tokens(scores, self._settings.blank)
        return frames.timed_segments(window, tokens, self._frame)
