"""Qwen3-ASR's decoding: a chat about a recording, whose reply names the language first."""

from dataclasses import replace

from qiln.engine.requests.intake import Intake
from qiln.engine.requests.validated import ValidatedRequest
from qiln.engine.sampling.settings import Sampling
from qiln.engine.sampling.timestamps import repeats_from
from qiln.errors import RequestError, UnsupportedError
from qiln.info import ModelInfo
from qiln.llm.transcribe.languages import NAMES, language_code
from qiln.llm.transcribe.recogniser import Window, speech_settings
from qiln.llm.transcribe.results import Segment
from qiln.llm.transcribe.settings import Settings
from qiln.media.audio import qwen3_asr
from qiln.media.audio.reading import RATE
from qiln.prompt import Prompt

_SPOKEN = "ar cs da de el en es fa fi fr hi hu id it ja ko mk ms nl pl pt ro ru sv th tr vi yue zh"
_LANGUAGES = {code: NAMES[code].title() for code in _SPOKEN.split()} | {"tl": "Filipino"}
_CODES = {name.lower(): code for code, name in _LANGUAGES.items()}
_TEXT_FOLLOWS = "<asr_text>"
_SECONDS = 30
# Of the context, for each second. Dense speech in a script of many tokens needs 20 for its text.
_ROWS, _TEXT_TOKENS = 13, 25
_OPENING_TOKENS = 16


class Recogniser:
    def __init__(self, info: ModelInfo, intake: Intake) -> None:
        self._name, self._settings = info.name, speech_settings(info, qwen3_asr.Settings)
        self._intake = intake
        usual = len(qwen3_asr.chat_around("", self._tokenize)[0])
        room = intake.ctx_len * 3 // 4 - usual - _OPENING_TOKENS  # the rest is for a prompt
        self.seconds = min(room // (_ROWS + _TEXT_TOKENS), _SECONDS)
        if self.seconds < 1:
            raise RequestError(f"ctx_len={intake.ctx_len} is too short to transcribe; leave it out")
        if len(marker := self._tokenize(_TEXT_FOLLOWS)) != 1:
            raise UnsupportedError(
                f"{info.name} has no token {_TEXT_FOLLOWS}; give it Qwen3-ASR's own tokenizer files"
            )
        self._marker = marker[0]

    def _tokenize(self, text: str) -> list[int]:
        return self._intake.tokenizer_for("transcribing").encode(text, add_special=False)

    def check(self, settings: Settings) -> Settings:
        settings.refuse(self._name, "task")
        if settings.timestamps == "word":
            raise RequestError(f"{self._name} cannot time words; use Whisper or Parakeet for that")
        room, hint = self._intake.ctx_len // 4, settings.prompt or ""
        if len(hint) > 64 * room or len(self._tokenize(hint)) > room:
            raise RequestError(f"the prompt may have {room} tokens; shorten it, or raise ctx_len")
        if settings.language in (None, "auto"):
            return replace(settings, language=None)
        code = language_code(str(settings.language), _LANGUAGES, self._name)
        return replace(settings, language=code)

    def transcribe(self, window: Window) -> list[Segment]:
        """Each window finds its own language, since a recording may change it."""
        settings, seconds = window.settings, len(window.samples) / RATE
        sampling = Sampling(
            temperature=settings.temperature or 0.0,
            seed=0,
            max_tokens=int(seconds * _TEXT_TOKENS) + _OPENING_TOKENS,
            logprobs=0,
        )
        request = ValidatedRequest(self._prompt(window), sampling, window.adapter, window.intake)
        result = window.run(request)
        tokens, tokenizer = result.token_ids, window.intake.tokenizer_for("transcribing")
        first = tokens.index(self._marker) + 1 if self._marker in tokens else 0
        kept = slice(first, repeats_from(tokens) if result.finish_reason == "length" else None)
        if not (text := tokenizer.decode(tokens[kept]).strip()):
            return []
        named = tokenizer.decode(tokens[: max(first - 1, 0)]).lower().removeprefix("language")
        window.found_language(_CODES.get(named.strip()))
        logprobs = tuple((result.logprobs or [])[kept])
        mean = sum(logprobs) / len(logprobs)
        heard = Segment(0.0, seconds, text, (), tuple(tokens[kept]), logprobs)
        return [replace(heard, temperature=settings.temperature or 0.0, avg_logprob=mean)]

    def _prompt(self, window: Window) -> Prompt:
        features = qwen3_asr.log_mel(window.samples, self._settings)
        before, after = qwen3_asr.chat_around(window.settings.prompt or "", self._tokenize)
        if language := window.settings.language:
            after += self._tokenize(f"language {_LANGUAGES[language]}{_TEXT_FOLLOWS}")
        return qwen3_asr.prompt_with(features, before, after, self._settings)
