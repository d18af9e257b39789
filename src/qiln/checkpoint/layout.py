"""The names of a checkpoint's small files. Only these, and the weights, are ever downloaded."""

import os
import re
from collections.abc import Collection
from typing import TypeGuard

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
GENERATION = "generation_config"  # a translator finds that file's settings under this key
# A multimodal checkpoint's settings for pictures. The config gets them under IMAGE_PROCESSOR.
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
IMAGE_PROCESSOR = "image_processor"
FEATURE_EXTRACTOR = "feature_extractor"  # likewise, processor_config.json's settings for sound
# Where GPTQ's, AWQ's and modelopt's own tools keep their settings, which config.json may lack.
QUANTISATION_FILES = ("quantize_config.json", "quant_config.json", "hf_quant_config.json")
HEAD_FILE = "qiln-head.json"  # marks a classifier that `qiln train` fitted to an embedder
NAMED_TEMPLATES = "additional_chat_templates"
TOKEN_INDEX = "tokenizer.index"
# What an export or package keeps of its tokenizer.
SAVED_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", TOKEN_INDEX)
# What an export or package keeps of generation_config.json.
SAMPLING_SETTINGS = (
    "do_sample",
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)

_TOKENIZER_SETTINGS = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
)
_PIECE_MODELS = ("tokenizer.model", "spiece.model", "spm.model")
_OLDER_VOCABULARIES = (*_PIECE_MODELS, "vocab.json", "merges.txt", "vocab.txt")
_POOLING = re.compile(
    r"(modules|sentence_[\w-]+_config|config_sentence_transformers|\d+_Pooling/config)\.json"
)
_OF_A_MODULE = re.compile(r"\d+_\w+/(config\.json|model\.safetensors)")


def tokenizer_files(offered: Collection[str]) -> list[str]:
    vocabulary = ("tokenizer.json",) if "tokenizer.json" in offered else _OLDER_VOCABULARIES
    names = [name for name in (*vocabulary, *_TOKENIZER_SETTINGS) if name in offered]
    templates = (f for f in offered if f.startswith(f"{NAMED_TEMPLATES}/") and f.endswith(".jinja"))
    return names + sorted(templates)


def pooling_files(offered: Collection[str]) -> list[str]:
    """What sentence-transformers keeps beside a model: its settings, and its further modules."""
    modules = filter(_OF_A_MODULE.fullmatch, offered) if "modules.json" in offered else ()
    return sorted({*filter(_POOLING.fullmatch, offered), *modules})


def is_head(source: object) -> "TypeGuard[str | os.PathLike[str]]":
    is_path = isinstance(source, str | os.PathLike) and bool(os.fspath(source))
    return is_path and os.path.isfile(os.path.join(os.path.expanduser(str(source)), HEAD_FILE))
