"""Speech whose words are known, from espeak-ng, and the word error rate of a transcript."""

import io
import re
import subprocess
import wave
from importlib.resources import files
from itertools import cycle
from pathlib import Path

import numpy as np

from qiln.media.audio.reading import RATE, read_samples

_ACCENTS = ("en-us", "en-gb", "en-gb-x-rp", "en-us-nyc", "en-gb-scotland")
_VOICES = ("m1", "m3", "m7", "f2", "f4", "f5")
# Whisper writes these in digits or in letters, as it likes.
_NUMBERS = "zero one two three four five six seven eight nine ten eleven twelve"
_SAME = {str(number): word for number, word in enumerate(_NUMBERS.split())}


def say(text: str, voice: str = "en-us", speed: int = 160, pitch: int = 50) -> np.ndarray:
    command = ["espeak-ng", "--stdout", "-v", voice, "-s", str(speed), "-p", str(pitch)]
    spoken = subprocess.run(command, input=text.encode(), capture_output=True, check=True)
    return read_samples(spoken.stdout)


def talk(seconds: float, seed: int = 0) -> tuple[np.ndarray, str]:
    """Whole sentences, up to about that length, and their text.

    Every few sentences there is another voice, pace and loudness, and other noise at 15 to 35 dB
    below the speech. Most pauses are short, and one in ten lasts 2 to 8 seconds.
    """
    rng, parts, said = np.random.default_rng(seed), [], []
    prose = files("qiln.measure").joinpath("prose.txt").read_text()
    for number, sentence in enumerate(cycle(re.split(r"(?<=[.?!])\s+", prose.strip()))):
        if number % 4 == 0:
            voice = f"{rng.choice(_ACCENTS)}+{rng.choice(_VOICES)}"
            speed, pitch = int(rng.integers(140, 185)), int(rng.integers(35, 65))
            level, below = rng.uniform(0.03, 0.12), rng.uniform(15, 35)
        speech = say(sentence, voice, speed, pitch)
        pause = rng.uniform(2, 8) if rng.random() < 0.1 else rng.uniform(0, 0.6)
        part = np.pad(speech * (level / speech.std()), (0, int(pause * RATE)))
        if parts and sum(map(len, parts)) + len(part) > seconds * RATE:
            break
        parts.append(part + _noise(rng, len(part)) * level * 10 ** (-below / 20))
        said.append(sentence)
    return np.concatenate(parts).clip(-1, 1).astype(np.float32), " ".join(said)


def _noise(rng: np.random.Generator, count: int) -> np.ndarray:
    """Pink, as in a room."""
    hertz = np.fft.rfftfreq(count, 1 / RATE)
    noise = np.fft.irfft(np.fft.rfft(rng.normal(size=count)) / np.sqrt(hertz + 50), count)
    return noise / noise.std()


def write_wav(path: Path, samples: np.ndarray) -> None:
    content = io.BytesIO()
    with wave.open(content, "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes((samples * 32767).astype("<i2").tobytes())
    path.write_bytes(content.getvalue())


def words_of(text: str) -> list[str]:
    return [_SAME.get(word, word) for word in re.findall(r"\w+", text.lower().replace("'", ""))]


def word_error_rate(said: str, heard: str) -> float:
    """Substitutions, deletions and insertions over the words said. Case and marks do not count."""
    truth, guess = words_of(said), np.array(words_of(heard), str)
    places = np.arange(len(guess) + 1)
    row = places
    for word in truth:
        best = np.r_[row[0] + 1, np.minimum(row[1:] + 1, row[:-1] + (guess != word))]
        row = places + np.minimum.accumulate(best - places)
    return row[-1] / len(truth)
