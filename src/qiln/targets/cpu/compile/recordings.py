"""The speech that compiling runs through Whisper: two short log-mel spectra, with their words."""

from importlib.resources import files

import numpy as np

from qiln.info import ENCODER, ModelInfo, SpeechInfo
from qiln.prompt import Prompt, Source
from qiln.runner import Floats
from qiln.tokenizer.tokenizer import Tokenizer

FILE = "recordings.npz"
LEVELS = 16  # that are stored for each unit of a feature


def features(part: str, mels: int) -> tuple[Floats, str]:
    """[frames, mels], and their words."""
    with files(__package__).joinpath(FILE).open("rb") as file, np.load(file) as stored:
        levels, text = stored[part], str(stored[f"{part}_text"])
    nearest = (2 * np.arange(mels) + 1) * levels.shape[1] // (2 * mels)
    return np.ascontiguousarray(levels[:, nearest] / LEVELS, np.float32), text


def spoken(part: str, info: ModelInfo, speech: SpeechInfo, tokenizer: Tokenizer | None) -> Prompt:
    """`part` is "calibration" or "held_out". The prompt holds the transcript."""
    settings = speech.settings
    frames, mels = settings["frames"], settings["mels"]
    heard, text = features(part, mels)
    window = np.full((frames, mels), heard.min(), np.float32)
    window[: len(heard)] = heard[:frames]
    rows = window.reshape(frames // 2, 2 * mels)
    opening = settings["languages"].get("en"), settings.get("tasks", {}).get("transcribe")
    words = tokenizer.encode(f" {text}", add_special=False) if tokenizer else []
    given = settings["start"], *opening, settings.get("no_timestamps"), *words
    tokens = [token % info.vocab_size for token in given if isinstance(token, int)]
    source = Source(ENCODER, len(rows), part, lambda: {"rows": rows})
    return Prompt(tokens[: info.trained_context], source=source)
