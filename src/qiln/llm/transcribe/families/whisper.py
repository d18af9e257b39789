"""Whisper's decoding: the language, the text with its fallback, and the times."""

import math
import zlib
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np
from xxhash import xxh3_128_hexdigest

from qiln import _native
from qiln.engine.requests.intake import Intake
from qiln.engine.requests.taps import Taps
from qiln.engine.requests.validated import ValidatedRequest
from qiln.engine.sampling.settings import Sampling
from qiln.engine.sampling.timestamps import TimestampRules, Vocabulary
from qiln.errors import RequestError, UnsupportedError
from qiln.info import ENCODER, ModelInfo, TokenRules
from qiln.llm.transcribe.alignment import first_frames, timed_words
from qiln.llm.transcribe.languages import NAMES, language_code
from qiln.llm.transcribe.recogniser import Window, speech_settings
from qiln.llm.transcribe.results import Segment
from qiln.llm.transcribe.settings import Settings
from qiln.media.audio.pauses import is_silent
from qiln.media.audio.reading import RATE, Samples
from qiln.media.audio.whisper import HOP, log_mel
from qiln.progress import warn
from qiln.prompt import Prompt, Source
from qiln.runner import Floats

_STEP = 2 * HOP  # the samples of one timestamp, and of one row of the encoder
_HOTTER = (0.2, 0.4, 0.6, 0.8, 1.0)
_FAIR_CHANCE = 0.1  # of a language, against the likeliest
# OpenAI's thresholds.
_LEAST_LOGPROB = -1.0
_MOST_COMPRESSION = 2.4
_NO_SPEECH = 0.6
_FEW_TOKENS, _DOUBT, _SOME_DOUBT = 8, 1.5, 0.3
_SHORTEST_REST = RATE // 4
_MULTILINGUAL_TOKENS = 51865
_LEAST_CONTEXT = 16
_NO_TOKENS = Sampling(max_tokens=0)


@dataclass(frozen=True)
class _Config:
    """What generation_config.json leaves out, the tokenizer tells."""

    mels: int
    frames: int
    start: int
    languages: dict[str, int] = field(default_factory=dict)
    tasks: dict[str, int] = field(default_factory=dict)
    multilingual: bool | None = None
    no_timestamps: int | None = None
    previous: int | None = None
    max_initial_timestamp_index: int | None = None
    decoder_layers: int = 0


class Recogniser:
    def __init__(self, info: ModelInfo, intake: Intake) -> None:
        self.name, self.config = info.name, speech_settings(info, _Config)
        config, special = self.config, intake.tokenizer_for("transcribing").special_ids

        def token(given: int | None, name: str) -> int:
            if given is None and f"<|{name}|>" not in special:
                raise UnsupportedError(
                    f"{info.name} has no token <|{name}|>; give it Whisper's own tokenizer files"
                )
            return special[f"<|{name}|>"] if given is None else given

        def known(ids: tuple[int, ...]) -> np.typing.NDArray[np.intp]:
            return np.array([each for each in ids if 0 <= each < intake.vocab_size], np.intp)

        if intake.ctx_len < _LEAST_CONTEXT:
            raise RequestError(f"ctx_len={intake.ctx_len} is too short to transcribe; leave it out")
        self.seconds = config.frames * HOP / RATE
        self.no_timestamps = token(config.no_timestamps, "notimestamps")
        self.previous = token(config.previous, "startofprev")
        self.languages: dict[str, int] = {}
        self.tasks: dict[str, int] = {}
        many = config.multilingual
        if many or (many is None and info.vocab_size >= _MULTILINGUAL_TOKENS):
            spelt = {code: special.get(f"<|{code}|>") for code in NAMES}
            self.languages = config.languages or {c: t for c, t in spelt.items() if t is not None}
            self.tasks = {t: token(config.tasks.get(t), t) for t in ("transcribe", "translate")}
        rules, latest = info.token_rules or TokenRules(), config.max_initial_timestamp_index
        self.vocabulary = Vocabulary(
            end=min(info.stop_ids),
            first_timestamp=self.no_timestamps + 1,
            timestamps=config.frames // 2 + 1,
            latest_start=RATE // _STEP if latest is None else latest,
            suppressed=known(rules.suppress_tokens),
            not_first=known(rules.begin_suppress_tokens),
        )
        self._intake = intake
        self._is_pruned = config.mels == 128 and config.decoder_layers in (2, 4)

    def check(self, settings: Settings) -> Settings:
        if not self.languages:
            settings.refuse(f"{self.name}, which knows only English,", "task")
        elif settings.task == "translate" and self._is_pruned:
            _warn_once("turbo and distil models were not trained to translate; use a full one")
        if len(_hint(settings, self._intake)) > (room := _room_for_hint(self._intake)):
            _warn_once(f"only the last {room} tokens of a prompt are used")
        if settings.language in (None, "auto"):
            return replace(settings, language=None if self.languages else "en")
        assert settings.language is not None
        code = language_code(settings.language, self.languages or ["en"], self.name)
        return replace(settings, language=code)

    def transcribe(self, window: Window) -> list[Segment]:
        """The model may stop at a segment that it takes for unfinished. The rest is heard again."""
        segments, start, samples = list[Segment](), 0, window.samples
        while True:
            heard, used = _Pass(self, window, samples[start:]).segments()
            segments += (each.moved(start / RATE, len(samples) / RATE) for each in heard)
            start += used
            if len(samples) - start < _SHORTEST_REST:
                return segments
            if window.settings.skip_silence and is_silent(samples[start:]):
                return segments


@dataclass(frozen=True, eq=False)
class _Attempt:
    language: str
    tokens: list[int]  # without the end, and with only the first round of a loop
    logprobs: list[float]
    is_whole: bool  # it came to its end
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float

    @property
    def repeats(self) -> bool:
        return not self.is_whole or self.compression_ratio > _MOST_COMPRESSION

    @property
    def is_no_speech(self) -> bool:
        if self.no_speech_prob > _NO_SPEECH and (self.avg_logprob < _LEAST_LOGPROB or self.repeats):
            return True
        # OpenAI's rule lets a "Thank you." through. So a few words need more confidence.
        doubted = self.no_speech_prob > max(_DOUBT * math.exp(self.avg_logprob), _SOME_DOUBT)
        return doubted and len(self.tokens) <= _FEW_TOKENS


class _Pass:
    """One run of the encoder. Its rows are kept for as long as this is."""

    def __init__(self, model: Recogniser, window: Window, samples: Samples) -> None:
        self._model, self._window, self._samples = model, window, samples
        self._words, self._settings = model.vocabulary, window.settings
        self._tokenizer = window.intake.tokenizer_for("transcribing")
        config = model.config
        rows = log_mel(samples, config.mels, config.frames).reshape(config.frames // 2, -1)
        digest = xxh3_128_hexdigest(rows.data)
        self._source = Source(ENCODER, len(rows), digest, lambda: {"rows": rows})

    def segments(self) -> tuple[list[Segment], int]:
        """With how many of the samples they cover."""
        known = self._window.language()
        attempt = self._best_attempt([known] if known else self._likely_languages())
        has_words = any(map(str.isalnum, self._text(attempt.tokens)))
        if self._settings.skip_silence and (attempt.is_no_speech or not has_words):
            return [], len(self._samples)
        self._window.found_language(attempt.language)
        spans, used = self._spans(attempt)
        times = self._token_times(attempt) if self._settings.timestamps == "word" else []
        return [self._segment(attempt, times, *span) for span in spans], used

    def _request(
        self, tokens: list[int], sampling: Sampling, taps: Taps, rules: TimestampRules | None = None
    ) -> ValidatedRequest:
        window, prompt = self._window, Prompt(tokens, source=self._source)
        return ValidatedRequest(
            prompt, sampling, window.adapter, window.intake, taps=taps, guide=rules
        )

    def _likely_languages(self) -> list[str]:
        """The likeliest, and the next if that has a fair chance too."""
        taps, codes = Taps(logits_at=0), list(self._model.languages)
        self._window.run(self._request([self._model.config.start], _NO_TOKENS, taps))
        assert taps.logits is not None
        logits = taps.logits[list(self._model.languages.values())]
        order = np.argsort(-logits, kind="stable")[:2]
        likely = [codes[n] for n in order if logits[n] - logits[order[0]] > math.log(_FAIR_CHANCE)]
        if len(likely) == 1 and self._no_speech(taps.logits) <= _NO_SPEECH:
            self._window.found_language(
                likely[0]
            )  # later windows need not wait for this one's text
        return likely

    def _no_speech(self, logits: Floats) -> float:
        return math.exp(logits[self._model.no_timestamps - 1] - _native.log_sum_exp(logits))

    def _prefix(self, language: str) -> list[int]:
        model, intake = self._model, self._window.intake
        hint = _hint(self._settings, intake)[-_room_for_hint(intake) :]
        prefix = [*([model.previous, *hint] if hint else []), model.config.start]
        if model.languages:
            prefix += model.languages[language], model.tasks[self._settings.task]
        return prefix if self._settings.timestamps else [*prefix, model.no_timestamps]

    def _best_attempt(self, languages: list[str]) -> _Attempt:
        """An accent can pass for another language, so the next one is tried before any heat."""
        tries = [(languages[0], self._settings.temperature or 0.0)]
        if self._settings.temperature is None:
            tries += [(each, 0.0) for each in languages[1:]]
            tries += [(languages[0], each) for each in _HOTTER]
        failed = []
        for language, temperature in tries:
            attempt = self._attempt(language, temperature)
            is_good = not attempt.repeats and attempt.avg_logprob >= _LEAST_LOGPROB
            if is_good or attempt.is_no_speech:
                return attempt
            failed.append(attempt)
        return max(failed, key=lambda each: (not each.repeats, each.avg_logprob))

    def _attempt(self, language: str, temperature: float) -> _Attempt:
        prefix = self._prefix(language)
        rules = TimestampRules(self._words, self._settings.timestamps is not None)
        taps = Taps(logits_at=prefix.index(self._model.config.start))
        # With a seed, a recording has the same transcript in every run.
        sampling = Sampling(temperature=temperature, seed=round(temperature * 1000))
        result = self._window.run(self._request(prefix, sampling, taps, rules))
        assert taps.logits is not None
        tokens = result.token_ids[: rules.loops_from]
        text = self._text(result.token_ids).encode()
        return _Attempt(
            language,
            tokens,
            rules.logprobs[: len(tokens)],
            result.stop_token is not None and rules.loops_from is None,
            temperature,
            sum(rules.logprobs) / len(rules.logprobs),
            len(text) / len(zlib.compress(text)),
            self._no_speech(taps.logits),
        )

    def _spans(self, attempt: _Attempt) -> tuple[list[tuple[range, int, int]], int]:
        """Each segment's places in the tokens and its bounds in samples; and the samples used."""
        whole, first = len(self._samples), self._words.first_timestamp
        spans, opened, start, end = [], 0, 0, 0
        for place, token in enumerate(attempt.tokens):
            if token >= first:
                time = (token - first) * _STEP
                if place > opened:
                    spans.append((range(opened, place), start, end := time))
                opened, start = place + 1, time
        closed = bool(spans) and spans[-1][0].stop == len(attempt.tokens) - 1
        if end >= _SHORTEST_REST and not (closed and attempt.is_whole):
            whole = min(end, whole)
        elif opened < len(attempt.tokens):
            spans.append((range(opened, len(attempt.tokens)), start, whole))
        # Whatever starts after the sound has ended is made up.
        return [span for span in spans if span[1] < whole or span is spans[0]], whole

    def _token_times(self, attempt: _Attempt) -> list[float]:
        """When each token begins, and then when the last one ends."""
        if not attempt.tokens:
            return [0.0]
        taps, prefix = Taps(alignment=True), self._prefix(attempt.language)
        self._window.run(self._request(prefix + attempt.tokens, _NO_TOKENS, taps))
        assert taps.weights is not None
        frames = max(-(-len(self._samples) // HOP) // 2, 1)
        # The position that holds a token attends to the sound of the next.
        arrivals = first_frames(taps.weights[len(prefix) :, :, :frames])
        return [0.0, *(frame * _STEP / RATE for frame in arrivals)]

    def _segment(
        self, attempt: _Attempt, times: list[float], places: range, start: int, end: int
    ) -> Segment:
        tokens = attempt.tokens[places.start : places.stop]
        logprobs = attempt.logprobs[places.start : places.stop]
        times = times[places.start : places.stop + 1]
        return Segment(
            start / RATE,
            end / RATE,
            self._text(tokens),
            timed_words(tokens, times, logprobs, self._tokenizer) if times else (),
            tuple(tokens),
            tuple(logprobs),
            attempt.temperature,
            attempt.avg_logprob,
            attempt.compression_ratio,
            attempt.no_speech_prob,
        )

    def _text(self, tokens: list[int]) -> str:
        return self._tokenizer.decode([each for each in tokens if each < self._words.end]).strip()


def _hint(settings: Settings, intake: Intake) -> list[int]:
    """The prompt's tokens. Nothing in it becomes a special one."""
    if settings.prompt is None:
        return []
    text = settings.prompt[-_room_for_hint(intake) * 64 :].replace("<|", "< |")
    return intake.tokenizer_for("a prompt").encode(f" {text}", add_special=False)


def _room_for_hint(intake: Intake) -> int:
    return intake.ctx_len // 2 - 1


@cache
def _warn_once(text: str) -> None:
    warn(text)
