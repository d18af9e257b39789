"""Builds a tokenizer for checkpoints that have no tokenizer.json.

They have a SentencePiece model, a byte-level vocabulary with its merges, or BERT's word pieces.
"""

from collections.abc import Container, Iterable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from qiln.checkpoint.files import read_bytes, read_json
from qiln.checkpoint.layout import CONFIG
from qiln.errors import CheckpointError, UnsupportedError
from qiln.tokenizer.encoders import encoder_tokenizer, text_ends
from qiln.tokenizer.letters import has_letters, letter_tokenizer
from qiln.tokenizer.older_files import read_merged
from qiln.tokenizer.siglip import is_siglip
from qiln.wording import install_command

Config = dict[str, Any]

SPACE = "\u2581"  # how SentencePiece writes a space
_LONGEST_PIECE = 512  # the most that its trainer allows
_END_OF_TEXT = "<|endoftext|>"
QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_GPT2_CLASSES = ("GPT2Tokenizer", "CodeGenTokenizer", "GPTNeoXTokenizer")
_CONVERT_ADVICE = "save a tokenizer.json into the folder with AutoTokenizer's save_pretrained"


def convert(folder: Path, config: Config) -> tuple[Tokenizer, Config] | None:
    """Returns the tokenizer, and the config with the defaults of its kind filled in."""
    if (folder / "tokenizer.model").exists():
        return _from_sentencepiece(folder / "tokenizer.model", config)
    if is_siglip(config) and (folder / "spiece.model").exists():
        usual = {"add_bos_token": False, "add_eos_token": True, "pad_token": "</s>"}
        return _from_sentencepiece(folder / "spiece.model", usual | config)
    if (folder / "spm.model").exists():
        return _for_deberta(folder / "spm.model", config)
    if has_letters(folder, config):
        return letter_tokenizer(folder, config)
    if encoder := encoder_tokenizer(folder, config):
        return encoder
    if (folder / "vocab.json").exists() or (folder / "merges.txt").exists():
        return _from_merges(folder, config)
    return None


def add_bos_and_eos(backend: Tokenizer, config: Config, special: Mapping[str, str]) -> None:
    ends = {}
    for role in ("bos_token", "eos_token"):
        if config.get(f"add_{role}") and role in special:
            token = special[role]
            ends[role] = {"id": role, "ids": [backend.token_to_id(token)], "tokens": [token]}
    if ends:
        backend.post_processor = processors.TemplateProcessing(
            single=[part for part in ("bos_token", "$A", "eos_token") if part in (*ends, "$A")],
            special_tokens=list(ends.values()),
        )


def piece_decoder(prefix: bool) -> Any:
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if prefix else steps)


def merges_by_score(
    scored: Iterable[tuple[str, float]], known: Container[str]
) -> list[tuple[str, str]]:
    """SentencePiece joins whichever neighbours make the piece with the highest score."""
    return [
        (piece[:cut], piece[cut:])
        for piece, _ in sorted(scored, key=lambda pair: -pair[1])
        if len(piece) <= _LONGEST_PIECE
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in known and piece[cut:] in known
    ]


def _from_merges(folder: Path, config: Config) -> tuple[Tokenizer, Config]:
    family = str(read_json(folder / CONFIG, optional=True).get("model_type"))
    usual = "Qwen2Tokenizer" if family.startswith("qwen") else "GPT2Tokenizer"
    kind = (config.get("tokenizer_class") or usual).removesuffix("Fast")
    backend = Tokenizer(read_merged(folder))
    backend.decoder = decoders.ByteLevel()
    prefix = bool(config.get("add_prefix_space"))
    if kind == "Qwen2Tokenizer":
        words = pre_tokenizers.Split(Regex(QWEN_WORDS), "isolated")
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=prefix, use_regex=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
        roles = ("eos_token", "unk_token", "pad_token")
    elif kind in _GPT2_CLASSES:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=prefix)
        roles = ("eos_token", "unk_token", "bos_token")
    else:
        raise UnsupportedError(f"{folder} needs a {kind}, which Qiln lacks; {_CONVERT_ADVICE}")
    if kind in ("Qwen2Tokenizer", "GPTNeoXTokenizer"):
        backend.normalizer = normalizers.NFC()
    known = backend.token_to_id(_END_OF_TEXT) is not None
    return backend, {**dict.fromkeys(roles if known else (), _END_OF_TEXT), **config}


def _from_sentencepiece(path: Path, config: Config) -> tuple[Tokenizer, Config]:
    proto = _read_proto(path)
    trainer, pieces = proto.trainer_spec, proto.pieces
    prefix = config.get("add_prefix_space")
    prefix = proto.normalizer_spec.add_dummy_prefix if prefix is None else prefix

    backend = Tokenizer(_piece_model(proto, path))
    spec = proto.normalizer_spec
    backend.normalizer = piece_normalizer(spec.precompiled_charsmap, spec.remove_extra_whitespaces)
    # "legacy" also puts the dummy space after each special token, as SentencePiece users did.
    scheme = "never" if not prefix else "always" if config.get("legacy") else "first"
    backend.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, prepend_scheme=scheme, split=False)
    backend.decoder = piece_decoder(prefix)
    backend.add_tokens(
        [
            AddedToken(piece.piece, normalized=False, special=piece.type == piece.CONTROL)
            for piece in pieces
            if piece.type in (piece.CONTROL, piece.USER_DEFINED)
        ]
    )
    ids = {role: getattr(trainer, f"{role}_id") for role in ("bos", "eos", "unk", "pad")}
    usual = {f"{role}_token": pieces[i].piece for role, i in ids.items() if 0 <= i < len(pieces)}
    return backend, {"add_bos_token": True, **usual, **config}


def _for_deberta(path: Path, config: Config) -> tuple[Tokenizer, Config]:
    roles = {f"{role}_token": f"[{role.upper()}]" for role in ("cls", "sep", "unk", "pad", "mask")}
    backend, config = _from_sentencepiece(path, roles | config | {"add_bos_token": False})
    lower = [normalizers.Lowercase()] if config.get("do_lower_case") else []
    backend.normalizer = normalizers.Sequence([*lower, backend.normalizer])
    split = [pre_tokenizers.Punctuation("isolated")] if config.get("split_by_punct") else []
    backend.pre_tokenizer = pre_tokenizers.Sequence([*split, pre_tokenizers.Metaspace(SPACE)])
    backend.post_processor = processors.BertProcessing(*text_ends(backend, config))
    return backend, config


def _read_proto(path: Path) -> Any:
    try:
        from google.protobuf.message import DecodeError

        message = import_module("sentencepiece.sentencepiece_model_pb2").ModelProto
    except ImportError as error:
        raise UnsupportedError(
            f"this model has only a SentencePiece tokenizer: {install_command('sentencepiece')}"
        ) from error
    try:
        proto = message.FromString(read_bytes(path))
    except DecodeError:
        proto = message()
    # The settings follow the pieces, so a file that ends after a piece is sound but for them.
    if not proto.HasField("trainer_spec") or not 0 <= proto.trainer_spec.unk_id < len(proto.pieces):
        raise CheckpointError(f"{path} is damaged, or not a SentencePiece model; {_CONVERT_ADVICE}")
    return proto


def _piece_model(proto: Any, path: Path) -> Any:
    trainer = proto.trainer_spec
    scored = [(piece.piece, piece.score) for piece in proto.pieces]
    if trainer.model_type == trainer.UNIGRAM:
        return models.Unigram(scored, trainer.unk_id, trainer.byte_fallback)
    if trainer.model_type != trainer.BPE:
        raise UnsupportedError(f"{path} is neither a BPE nor a unigram model; {_CONVERT_ADVICE}")
    ids = {text: index for index, (text, _) in enumerate(scored)}
    ordinary = [(piece.piece, piece.score) for piece in proto.pieces if piece.type == piece.NORMAL]
    merges = merges_by_score(ordinary, ids)
    unknown = scored[trainer.unk_id][0]
    return models.BPE(
        ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=trainer.byte_fallback
    )


def piece_normalizer(table: bytes, trims: bool | None) -> Any:
    steps: list[Any] = []
    if table:
        steps.append(normalizers.Precompiled(table))
    if trims:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z| +(?= )"), ""))
    return normalizers.Sequence(steps)
