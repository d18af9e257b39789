"""What all families share, with a recogniser that needs no model."""

import threading

import numpy as np
import pandas as pd
import pytest

from qiln import Sampling
from qiln.engine.requests.validated import ValidatedRequest
from qiln.errors import RequestError, UnsupportedError
from qiln.llm.transcribe.results import joined
from qiln.media.audio.reading import Recording
from qiln.prompt import Prompt
from tests.support.audio import RATE, encoded
from tests.support.fake_runner import fake_llm
from tests.support.listener import WORDS, spoken
from tests.support.serving import wait_until

LONG = [WORDS[n % 7] for n in range(40)]


def test_a_long_recording_has_every_word_once_and_at_its_time(llm, listener):
    (heard,) = llm.transcribe(spoken(*LONG), timestamps="word")
    assert (heard.text, heard.language, heard.duration) == (" ".join(LONG), "en", 40)
    assert [word.start for word in heard.words] == pytest.approx(np.arange(40) + 0.2, abs=0.01)
    assert len(listener.windows) > 9 and not llm.transcribe(spoken("one"))[0].words


def test_recordings_come_in_many_forms(llm, tmp_path):
    samples, path = spoken("one", "two"), tmp_path / "a.wav"
    path.write_bytes(encoded(samples))
    with open(path, "rb") as file:
        forms = [path, str(path), path.read_bytes(), file, samples, samples.tolist()]
        assert [each.text for each in llm.transcribe(forms)] == ["one two"] * 6
        for lone in (*forms[:3], *forms[4:], samples[None], pd.Series([str(path)], index=[5])):
            assert [each.text for each in llm.transcribe(lone)] == ["one two"]
    assert llm.transcribe([]) == []


def test_windows_of_one_file_and_of_many_run_together(llm, listener):
    together = threading.Barrier(3, timeout=30)
    listener.before_each = lambda window: together.wait()
    assert len(llm.transcribe([spoken(*LONG[:5]), spoken("one")])) == 2


def test_only_a_few_windows_are_read_ahead(llm, listener):
    recording, read = Recording(spoken(*LONG * 4)), []
    run = llm.transcriber.run([llm.transcriber.job(recording, llm.transcriber.settings())], llm)
    listener.before_each = lambda window: threading.Event().wait(0.01)
    for _, step in run:
        read.append(recording.seconds - getattr(step, "seconds", 160))
    assert max(read) < 50


def test_silence_never_reaches_the_model_nor_names_a_language(llm, listener):
    silent, late = llm.transcribe([np.zeros(9 * RATE), spoken(*[None] * 9, "one")])
    assert (silent.text, silent.segments, silent.language, silent.duration) == ("", (), None, 9)
    assert (late.text, late.language, len(listener.windows)) == ("one", "en", 1)
    assert late.segments[0].start == pytest.approx(9.2, abs=0.01)
    llm.transcribe(np.zeros(RATE), skip_silence=False)
    assert len(listener.windows) == 2


def test_a_bad_recording_is_named_before_anything_runs_or_fails_alone(llm, listener, tmp_path):
    (empty := tmp_path / "empty.mp3").touch()
    given = [spoken("one"), empty, b"not sound", spoken("two")]
    with pytest.raises(RequestError, match=r"empty\.mp3 is empty"):
        llm.transcribe(given)
    assert not listener.windows
    one, _, other, two = llm.transcribe(given, keep_errors=True)
    assert (one.text, two.text) == ("one", "two") and "recordings[2] is not audio" in str(other)


def test_a_cut_file_is_transcribed_with_a_notice(llm, capsys):
    (heard,) = llm.transcribe(encoded(spoken("one", "two", "three"))[: 4 * RATE + 100])
    assert heard.text == "one two" and "2.0 s of its 3.0 s" in heard.notice
    assert heard.notice in capsys.readouterr().err


def test_a_failure_cancels_the_other_windows(llm, listener):
    def before_each(window):
        if len(window.samples) == RATE:
            wait_until(lambda: llm.stats().running)
            raise RequestError("no good")
        endless = Sampling(ignore_eos=True)
        while True:
            window.run(ValidatedRequest(Prompt([1]), endless, None, window.intake))

    listener.before_each = before_each
    with pytest.raises(RequestError, match=r"recordings\[0\]: no good"):
        llm.transcribe([spoken("one"), spoken("one", "two")])
    wait_until(lambda: not any("qiln-window" in each.name for each in threading.enumerate()))


def test_wrong_settings_and_models_are_refused(llm, tiny_llama):
    for settings, complaint in (
        ({"langauge": "en"}, "did you mean language"),
        ({"language": "germna"}, "did you mean german"),
        ({"timestamps": True}, "'segment' or 'word' or None"),
        ({"temperature": -1}, "temperature"),
        ({"prompt": 3}, "must be a text"),
        ({"adapters": "missing"}, "missing"),
    ):
        with pytest.raises(ValueError, match=complaint):
            llm.transcribe(spoken("one"), **settings)
    for spelt in ("de", "DE", "de-AT", "German"):
        assert llm.transcribe(spoken("one"), language=spelt)[0].language == "de"
    with fake_llm(tiny_llama) as other, pytest.raises(UnsupportedError, match="whisper"):
        other.transcribe(spoken("one"))


def test_scripts_without_spaces_get_none():
    assert joined(["\u4f60\u597d\u3002", "", "\u518d\u89c1"]) == "\u4f60\u597d\u3002\u518d\u89c1"
    assert joined(["\uc548\ub155", "hello", "again"]) == "\uc548\ub155 hello again"
