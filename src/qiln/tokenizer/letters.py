"""Builds the tokenizer of a wav2vec2 checkpoint, whose vocab.json lists letters."""

from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from qiln.checkpoint.files import read_json
from qiln.checkpoint.layout import CONFIG
from qiln.errors import UnsupportedError
from qiln.tokenizer.settings import special_tokens_in

_KINDS = "wav2vec2", "wav2vec2ctctokenizer", "wav2vec2tokenizer"
_SPACE = "word_delimiter_token"
_USUAL = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}


def has_letters(folder: Path, config: dict[str, Any]) -> bool:
    kind = config.get("tokenizer_class") or read_json(folder / CONFIG, optional=True).get(
        "model_type"
    )
    return str(kind).lower() in _KINDS and (folder / "vocab.json").exists()


def letter_tokenizer(folder: Path, config: dict[str, Any]) -> tuple[Tokenizer, dict[str, Any]]:
    """Returns the tokenizer, and the config with the defaults of its kind filled in."""
    ids, config = read_json(folder / "vocab.json"), {**_USUAL, **config}
    if any(isinstance(each, dict) for each in ids.values()):
        raise UnsupportedError(
            f"{folder} has a vocabulary for each of several languages; keep one in vocab.json"
        )
    if config.get("do_lower_case"):  # which transformers does to the decoded text
        ids = {x.lower() if len(x) == 1 and x.lower() not in ids else x: n for x, n in ids.items()}
    ids |= read_json(folder / "added_tokens.json", optional=True)
    ids |= {x["content"]: int(n) for n, x in config.get("added_tokens_decoder", {}).items()}
    named = special_tokens_in(config)
    space = named.pop(_SPACE, "|")
    backend = Tokenizer(models.WordLevel(ids, named.get("unk_token", "<unk>")))
    # The files call the space special, which would drop it from a text, and the others ordinary.
    backend.add_tokens([space] if space in ids else [])
    backend.add_special_tokens([token for token in named.values() if token in ids])
    backend.normalizer = normalizers.Replace(" ", space)
    backend.pre_tokenizer = pre_tokenizers.Split(Regex("."), "isolated")
    backend.decoder = decoders.Sequence([decoders.Replace(space, " "), decoders.Fuse()])
    return backend, {key: value for key, value in config.items() if key != _SPACE}
