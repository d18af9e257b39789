"""Builds the tokenizer of a BERT or RoBERTa checkpoint that has no tokenizer.json."""

from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from qiln.checkpoint.files import read_json
from qiln.checkpoint.layout import CONFIG
from qiln.errors import UnsupportedError
from qiln.tokenizer.older_files import read_merged, read_word_pieces

Config = dict[str, Any]

_ROLES = ("cls_token", "sep_token", "unk_token", "pad_token", "mask_token")
_BERT_TOKENS = ("[CLS]", "[SEP]", "[UNK]", "[PAD]", "[MASK]")
_ROBERTA_TOKENS = ("<s>", "</s>", "<unk>", "<pad>", "<mask>")


def encoder_tokenizer(folder: Path, config: Config) -> tuple[Tokenizer, Config] | None:
    """Returns the tokenizer, and the config with the defaults of its kind filled in."""
    family = str(read_json(folder / CONFIG, optional=True).get("model_type"))
    kind = str(config.get("tokenizer_class") or f"{family}Tokenizer").removesuffix("Fast").lower()
    if kind == "robertatokenizer" and (folder / "vocab.json").exists():
        config = {**dict(zip(_ROLES, _ROBERTA_TOKENS, strict=True)), **config}
        return _byte_level(folder, config), config
    if not (folder / "vocab.txt").exists():
        return None
    if kind not in ("berttokenizer", "distilberttokenizer", "nomic_berttokenizer"):
        raise UnsupportedError(
            f"{folder} needs a {config.get('tokenizer_class') or family + ' tokenizer'}, which "
            "Qiln lacks; save a tokenizer.json into the folder with AutoTokenizer's save_pretrained"
        )
    config = {**dict(zip(_ROLES, _BERT_TOKENS, strict=True)), **config}
    return _word_pieces(folder, config), config


def _word_pieces(folder: Path, config: Config) -> Tokenizer:
    older = read_json(folder / "added_tokens.json", optional=True)
    ids = read_word_pieces(folder, len(config.get("added_tokens_decoder") or older))
    backend = Tokenizer(models.WordPiece(ids, unk_token=_text(config["unk_token"])))
    normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=config.get("tokenize_chinese_chars", True),
        strip_accents=config.get("strip_accents"),
        lowercase=config.get("do_lower_case", True),
    )
    as_bert(backend, config, normalizer)
    return backend


def as_bert(backend: Tokenizer, config: Config, normalizer: normalizers.Normalizer) -> None:
    backend.normalizer = normalizer
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    backend.post_processor = processors.BertProcessing(*text_ends(backend, config))


def _byte_level(folder: Path, config: Config) -> Tokenizer:
    backend = Tokenizer(read_merged(folder))
    prefix = bool(config.get("add_prefix_space"))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=prefix)
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.RobertaProcessing(*text_ends(backend, config))
    return backend


def text_ends(backend: Tokenizer, config: Config) -> list[Any]:
    texts = (_text(config[role]) for role in ("sep_token", "cls_token"))
    return [(text, backend.token_to_id(text)) for text in texts]


def _text(token: Any) -> str:
    return str(token["content"] if isinstance(token, dict) else token)
