"""What SigLIP's tokenizer class does to a text, which its files hold in part or not at all."""

from collections.abc import Mapping
from typing import Any

from tokenizers import Regex, Tokenizer, normalizers


def is_siglip(config: Mapping[str, Any]) -> bool:
    return config.get("tokenizer_class") == "SiglipTokenizer"


def drop_punctuation(backend: Tokenizer) -> None:
    steps: list[Any] = [
        normalizers.Replace(Regex(r"[!-/:-@\[-`{-~]"), ""),
        normalizers.Replace(Regex(r"\s+"), " "),
        normalizers.Strip(),
    ]
    backend.normalizer = normalizers.Sequence([*steps, *filter(None, [backend.normalizer])])
