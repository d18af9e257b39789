"""The speech that compiling runs through Whisper: two short log-mel spectra, with their words."""

from importlib.resources import files

import numpy as np

from qiln.info import ENCODER, ModelInfo, SpeechInfo
from qiln.prompt import Prompt, Source
from qiln.tokenizer.tokenizer import Tokenizer

FILE = "recordings.npz"
LEVELS = 16  # that are stored for each unit of a feature


def spoken(part: str, info: ModelInfo, speech: SpeechInfo, tokenizer: Tokenizer | None) -> Prompt:
    """`part` is "calibration" or "held_out". The prompt holds the transcript."""
    with files(__package__).joinpath(FILE).open("rb") as file, np.load(file) as stored:
        levels, text = stored[part], str(stored[f"{part}_text"])
    settings = speech.settings
    frames, mels, known = settings["frames"], settings["mels"], levels.shape[1]
    nearest = (2 * np.arange(mels) + 1) * known // (2 * mels)
    window = np.full((frames, mels), levels.min(), np.float32)
    window[: len(levels)] = levels[:frames, nearest]
    rows = window.reshape(frames // 2, 2 * mels) / LEVELS
    opening = settings["languages"].get("en"), settings.get("tasks", {}).get("transcribe")
    words = tokenizer.encode(f" {text}", add_special=False) if tokenizer else []
    given = settings["start"], *opening, settings.get("no_timestamps"), *words
    tokens = [token % info.vocab_size for token in given if isinstance(token, int)]
    source = Source(ENCODER, len(rows), part, lambda: {"rows": rows})
    return Prompt(tokens[: info.trained_context], source=source)
