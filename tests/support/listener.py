"""A recogniser without a model: each beep is a word, and its loudness says which."""

import sys
import threading
from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from qiln.info import SpeechInfo
from qiln.llm.transcribe.languages import language_code
from qiln.llm.transcribe.results import Word, segments_of
from tests.support.audio import RATE
from tests.support.fake_runner import fake_llm

WORDS = ["zero", "one", "two", "three", "four", "five", "end.", "<b>&-->", "=SUM(1)", "\u4f60"]
_TICK = RATE // 10


def spoken(*words):
    """A word lasts 0.6 s, and one begins 0.2 s into every second. None is a silent second."""
    samples = np.zeros((len(words), RATE), np.float32)
    beep = np.sin(2 * np.pi * 500 * np.arange(6 * _TICK) / RATE)
    for second, word in zip(samples, words, strict=True):
        if word is not None:
            second[2 * _TICK : 8 * _TICK] = beep * (WORDS.index(word) + 1) / 20
    return samples.ravel()


class Listener:
    seconds = 4.0

    def __init__(self):
        self.windows, self.before_each = [], lambda window: None
        self._lock = threading.Lock()

    def llm(self, folder):
        family = SimpleNamespace(Recogniser=lambda info, intake: self)
        sys.modules["qiln.llm.transcribe.families.beeps"] = family
        return fake_llm(folder, speech=SpeechInfo("beeps", {}))

    def check(self, settings):
        language = settings.language and language_code(settings.language, ["en", "de"], "beeps")
        return replace(settings, language=language)

    def transcribe(self, window):
        self.windows.append(window)
        self.before_each(window)
        window.found_language("en")
        loud = np.flatnonzero(np.abs(window.samples) > 0.02)
        words = []
        for beep in np.split(loud, np.flatnonzero(np.diff(loud) > _TICK) + 1) if len(loud) else ():
            text = WORDS[round(window.samples[beep].max() * 20) - 1]
            text = text.upper() if window.settings.task == "translate" else text
            words.append(Word(beep[0] / RATE, beep[-1] / RATE, text))
        return [replace(each, tokens=(70,), logprobs=(-0.5,)) for each in segments_of(words)]
