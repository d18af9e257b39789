"""Whisper's rules and its fallback, on logits that the tests choose."""

import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers
from transformers import GenerationConfig, WhisperTimeStampLogitsProcessor
from transformers.models.whisper import generation_whisper

from qiln.engine.requests.intake import Intake
from qiln.engine.sampling.timestamps import TimestampRules, Vocabulary
from qiln.errors import RequestError
from qiln.info import ModelInfo, SpeechInfo
from qiln.llm.transcribe.alignment import first_frames, timed_words
from qiln.llm.transcribe.transcriber import Transcriber
from qiln.tokenizer.tokenizer import Tokenizer
from tests.support.audio import bursts

SPECIAL = "endoftext startoftranscript en de translate transcribe startofprev nospeech notimestamps"
END, START, ENGLISH, GERMAN, _, TRANSCRIBE, PREVIOUS, NO_SPEECH, NO_TIMES, ZERO = range(256, 266)
VOCAB = ZERO + 1501


@pytest.fixture(scope="module")
def tokenizer():
    """A token for each byte, and then Whisper's special ones."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Backend(models.BPE({letter: token for token, letter in enumerate(letters)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([f"<|{name}|>" for name in SPECIAL.split()])
    return Tokenizer(backend)


class Scripted:
    """In place of the engine. Each attempt takes the next reply: texts, and seconds between."""

    def __init__(self, tokenizer, *replies, multilingual=True, english=-30):
        self._english = english
        self.replies, self.attempts, self.sources = list(replies), [], set()
        self.intake = Intake(tokenizer, 448, VOCAB, [END])
        self.adapters = SimpleNamespace(get=lambda name: None)
        settings = {"mels": 80, "frames": 3000, "start": START, "multilingual": multilingual}
        info = ModelInfo("m", VOCAB, 448, 448, (), (), 1, "float32", stop_ids=(END,))
        info = SimpleNamespace(**vars(info) | {"speech": SpeechInfo("whisper", settings)})
        self._transcriber, self._lock = Transcriber(info, self, 4), threading.Lock()

    def transcribe(self, seconds=20, **settings):
        return self._transcriber.transcribe(bursts(seconds), None, self, False, **settings)[0]

    def intake_for(self, adapter):
        return self.intake

    intake_of = intake_for

    def submit(self, requests, *_):
        with self._lock:
            result = self._run(*requests)
        return [type("Done", (), {"result": lambda _: result, "cancel": lambda _: None})()]

    def _run(self, request):
        self.sources.add(request.prompt.source.digest)
        request.taps.logits = logits = np.full(VOCAB, -30, np.float32)
        logits[GERMAN], logits[ENGLISH] = 0, self._english
        if request.guide is None:
            return SimpleNamespace(finish_reason="length")
        self.attempts.append(request)
        reply = self.replies.pop(0) if len(self.replies) > 1 else self.replies[0]
        logits[NO_SPEECH] = np.log(reply.no_speech / (1 - reply.no_speech))
        rules, room = request.guide, 448 - len(request.prompt.tokens)
        for token in [*self._tokens(reply.parts), END][:room]:
            row = np.full(VOCAB, -30, np.float32)
            row[token] = 0
            rules.mask(row)
            assert row[token] == 0, "the rules forbid this reply"
            row[START] = np.log(1 / reply.confidence - 1)
            rules.accept(token)
            if rules.finished:
                break
        ids, stop = [t for t in rules.tokens if t != END], END if token == END else None
        return SimpleNamespace(finish_reason="stop", token_ids=ids, stop_token=stop)

    def _tokens(self, parts):
        for part in parts:
            is_text = isinstance(part, str)
            yield from self.intake.tokenizer.encode(part) if is_text else [ZERO + round(part * 50)]


def reply(*parts, confidence=0.9, no_speech=0.01):
    return SimpleNamespace(parts=parts, confidence=confidence, no_speech=no_speech)


def spans(heard):
    return [(each.start, each.end, each.text) for each in heard.segments]


def test_timestamp_rules_match_transformers():
    rng, none = np.random.default_rng(0), np.empty(0, np.intp)
    config = GenerationConfig(
        no_timestamps_token_id=NO_TIMES, eos_token_id=END, max_initial_timestamp_index=50
    )
    oracle, times = WhisperTimeStampLogitsProcessor(config, begin_index=1), 0
    for _ in range(20):
        rules = TimestampRules(Vocabulary(END, ZERO, 1501, 50, none, none), timed=True)
        while len(rules.tokens) < 15 and END not in rules.tokens:
            row = rng.normal(0, 2, VOCAB).astype(np.float32)
            row[END + 1 : ZERO] = -np.inf
            row[ZERO:] -= rng.uniform(2, 5) + np.linspace(0, 3, 1501)
            row[END] -= 8
            expected = oracle(torch.tensor([[START, *rules.tokens]]), torch.tensor(row[None]))[0]
            rules.mask(row)
            assert np.array_equal(row, expected)
            rules.accept(int(row.argmax()))
            assert abs(rules.logprobs[-1] - expected.log_softmax(0).max()) < 1e-4
        times += sum(token >= ZERO for token in rules.tokens)
    assert 50 < times < 250


@pytest.mark.parametrize(("tokens", "frames"), [(1, 5), (12, 3), (9, 60), (30, 25)])
def test_alignment_matches_transformers(tokens, frames):
    weights = np.random.default_rng(tokens).random((tokens, 3, frames), np.float32)
    given = torch.tensor(weights).transpose(0, 1)
    given = (given - given.mean(1, keepdim=True)) / given.std(1, False, keepdim=True)
    costs = -generation_whisper._median_filter(given.nan_to_num(), 7).mean(0).double().numpy()
    rows, columns = generation_whisper._dynamic_time_warping(costs)
    assert first_frames(weights) == columns[np.diff(rows, prepend=-1) > 0].tolist()


def test_words_keep_their_marks_and_whole_characters(tokenizer):
    tokens = tokenizer.encode(' He said "d\u00e9j\u00e0-vu", twice. \u4f60\u597d\u3002')
    words = timed_words(tokens, range(len(tokens) + 1), [0] * len(tokens), tokenizer)
    expected = ["He", "said", '"d\u00e9j\u00e0-vu",', "twice.", "\u4f60", "\u597d\u3002"]
    assert [word.text for word in words] == expected
    assert (words[1].start, words[1].end, words[-1].end) == (3, 8, len(tokens))


def test_the_prefix_has_the_prompt_the_language_and_the_task(tokenizer):
    model = Scripted(tokenizer, reply("Hallo"))
    heard = model.transcribe(70, prompt="x" * 300 + "<|en|>", timestamps=None)
    assert (heard.language, heard.text) == ("de", "Hallo Hallo Hallo")
    for attempt in model.attempts:
        first, *hint = attempt.prompt.tokens[:-4]
        assert attempt.prompt.tokens[-4:] == [START, GERMAN, TRANSCRIBE, NO_TIMES]
        assert first == PREVIOUS and len(hint) == 223 and max(hint) < END


def test_an_english_model_gets_no_language_and_refuses_others(tokenizer):
    model = Scripted(tokenizer, reply(0, "Hi", 1), multilingual=False)
    assert model.transcribe().language == "en" and model.attempts[0].prompt.tokens == [START]
    for settings in ({"language": "de"}, {"task": "translate"}):
        with pytest.raises(RequestError, match=r"language 'de'|only English"):
            model.transcribe(**settings)


def test_an_unfinished_segment_is_heard_again_from_its_start(tokenizer):
    model = Scripted(tokenizer, reply(0, "One", 4, 4, "Two", 9, 9, "Thr"), reply(0.5, "Three", 30))
    assert spans(model.transcribe()) == [(0, 4, "One"), (4, 9, "Two"), (9.5, 20, "Three")]
    assert len(model.sources) == 2


def test_a_failed_window_is_tried_hotter_on_the_same_source(tokenizer):
    replies = reply(0, "ha" * 300), reply(0, "Unsure", 5, confidence=0.2), reply(0, "Good", 5)
    model = Scripted(tokenizer, *replies)
    (segment,) = model.transcribe().segments
    assert (segment.text, segment.temperature, len(model.sources)) == ("Good", 0.4, 1)
    assert len(model.attempts[0].guide.tokens) <= 48
    assert all(each.sampling.seed is not None for each in model.attempts)
    fixed = Scripted(tokenizer, *replies[1:])
    assert fixed.transcribe(temperature=0).text == "Unsure"


def test_a_doubtful_language_gives_way_to_the_next_if_its_text_fails(tokenizer):
    for english, expected in ((-1, "en"), (-5, "de")):
        replies = reply(0, "Unsinn und Quatsch", 5, confidence=0.2), reply(0, "Sense", 5)
        model = Scripted(tokenizer, *replies, english=english)
        heard = model.transcribe(40)
        assert (heard.language, heard.text) == (expected, "Sense Sense")
        assert model.attempts[-1].prompt.tokens[1] == {"en": ENGLISH, "de": GERMAN}[expected]


def test_a_loop_never_fills_a_transcript(tokenizer):
    model = Scripted(tokenizer, reply(0, "So", " it goes" * 50))
    assert model.transcribe().text == "So it goes" and len(model.attempts) == 6
    timed = [part for n in range(30) for part in (n / 2, " Thanks.", n / 2 + 0.5)]
    model = Scripted(tokenizer, reply(*timed), reply(0, "Bye", 1))
    assert model.transcribe(temperature=0).text == "Thanks. Bye"


def test_what_the_model_takes_for_no_speech_gives_no_text(tokenizer):
    for made_up in (
        reply(0, "A long and unsure sentence", 2, confidence=0.3, no_speech=0.7),
        reply(0, "you", 2, confidence=0.5, no_speech=0.9),
        reply(0, "again " * 70, no_speech=0.7),
        reply(0, "...", 2),
    ):
        heard = Scripted(tokenizer, made_up).transcribe()
        assert heard.text == ""
        assert Scripted(tokenizer, made_up).transcribe(skip_silence=False).text
    assert Scripted(tokenizer, reply(0, "Yes", 1, confidence=0.5, no_speech=0.4)).transcribe().text
