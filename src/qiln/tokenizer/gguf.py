"""Builds the tokenizer that a GGUF file's metadata describes."""

import re
from collections.abc import Mapping
from reprlib import repr as brief
from typing import Any

import tokenizers
from gguf import TokenType
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from qiln.errors import CheckpointError, QilnError, UnsupportedError
from qiln.tokenizer import vocabularies
from qiln.tokenizer.encoders import as_bert
from qiln.tokenizer.splittings import SPLITTINGS
from qiln.tokenizer.tokenizer import Tokenizer, reported_as
from qiln.tokenizer.vocabularies import SPACE

_ADVICE = "convert the model again with a recent llama.cpp, or pass its own tokenizer="
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_WORD_PIECE_ROLES = {
    "cls": ("cls", "bos"),
    "sep": ("seperator", "eos"),  # as the format spells it
    "unk": ("unknown",),
    "pad": ("padding",),
    "mask": ("mask",),
}
_ENCODERS = ("bert", "nomic-bert")
_SENTINELS = 100
_ADDED = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)


def gguf_tokenizer(metadata: Mapping[str, Any], name: str) -> Tokenizer | None:
    """None: the file has no tokenizer."""
    prefix = "tokenizer.ggml."
    stated = {k.removeprefix(prefix): v for k, v in metadata.items() if k.startswith(prefix)}
    if stated.get("model", "none") in ("none", "no_vocab"):
        return None
    with reported_as(CheckpointError, f"the tokenizer in {name} is damaged; fetch it again"):
        tokens = stated["tokens"]
        kinds = stated.get("token_type") or [TokenType.NORMAL] * len(tokens)
        ids = {role: stated.get(f"{key}_token_id", -1) for role, key in _ROLES.items()}
        special = {f"{role}_token": tokens[i] for role, i in ids.items() if 0 <= i < len(tokens)}
        ends = ids["bos"], ids["eos"]  # older files leave these as ordinary tokens
        kinds = [TokenType.CONTROL if i in ends else kind for i, kind in enumerate(kinds)]
        architecture = metadata.get("general.architecture")
        if stated["model"] == "bert":
            return _word_pieces(stated, kinds)
        if architecture == "t5":
            tokens, kinds = _with_sentinels(tokens, kinds)
            stated |= {"tokens": tokens, "add_eos_token": True}
        backend, bos = _backend(stated, kinds, name)
        # Phi-3's added tokens take the white space after them, which GGUF has no way to say.
        greedy = architecture == "phi3" and stated["model"] == "llama"
        backend.add_tokens(
            [
                AddedToken(
                    token,
                    normalized=False,
                    special=kind != TokenType.USER_DEFINED,
                    rstrip=greedy and token not in ("<unk>", "<s>", "<|endoftext|>"),
                )
                for token, kind in zip(tokens, kinds, strict=True)
                if kind in _ADDED
            ]
        )
        vocabularies.add_bos_and_eos(backend, {"add_bos_token": bos, **stated}, special)
        if architecture in _ENCODERS:  # RoBERTa's way with a pair
            around = ((tokens[ids[role]], ids[role]) for role in ("eos", "bos"))
            backend.post_processor = processors.RobertaProcessing(next(around), next(around))
        backend.decode(backend.encode("").ids)  # some damage shows only in use
        templates = _templates(metadata)
        if stated.get("add_bos_token", bos) and "bos_token" in special:
            templates = {name: _with_bos(text, special) for name, text in templates.items()}
        return Tokenizer(backend, special, templates)


def _backend(
    stated: dict[str, Any], kinds: list[int], name: str
) -> tuple[tokenizers.Tokenizer, bool]:
    """Also returns whether this kind of tokenizer adds BOS, where the file does not say."""
    count = len(kinds)
    while count and kinds[count - 1] == TokenType.UNUSED:  # rows that only pad the embedding
        count -= 1
    if stated["model"] == "t5":
        return _unigram(stated, kinds[:count]), False
    ids = {token: i for i, token in reversed(list(enumerate(stated["tokens"][:count])))}
    for key in ("precompiled_charsmap", "remove_extra_whitespaces", "normalizer.lowercase"):
        if stated.get(key):
            raise UnsupportedError(f"{name} has tokenizer.ggml.{key}; pass its own tokenizer=")
    if stated["model"] in ("llama", "gemma4") or stated.get("pre") == "gemma4":
        return _with_byte_fallback(stated, ids, kinds), True
    if stated["model"] != "gpt2":
        raise UnsupportedError(
            f"{name} has a tokenizer of the kind {brief(stated['model'])}, which Qiln lacks; "
            "pass its own tokenizer="
        )
    if (splitting := SPLITTINGS.get(stated.get("pre", ""))) is None:
        raise UnsupportedError(
            f"{name} has the pre-tokenizer {brief(stated.get('pre'))}, which Qiln does not know, "
            f"and a guess could give other tokens; {_ADVICE}"
        )
    model = models.BPE(ids, _merges(stated), ignore_merges=splitting.whole_words)
    backend = tokenizers.Tokenizer(model)
    if stated.get("normalizer.nfc", splitting.nfc):
        backend.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend, splitting.bos


def _word_pieces(stated: dict[str, Any], kinds: list[int]) -> Tokenizer:
    """The converter marks the starts of words, where BERT marks their other pieces."""

    def original(token: str, kind: int) -> str:
        if token.startswith(SPACE):
            return token[1:]
        is_special = kind in _ADDED or (len(token) > 2 and token[0] + token[-1] == "[]")
        return token if is_special else f"##{token}"

    tokens = [original(*each) for each in zip(stated["tokens"], kinds, strict=True)]
    ids = {token: i for i, token in reversed(list(enumerate(tokens)))}
    special = {}
    for role, keys in _WORD_PIECE_ROLES.items():
        stored = (tokens[stated[f"{key}_token_id"]] for key in keys if f"{key}_token_id" in stated)
        usual = f"[{role.upper()}]"
        if token := usual if usual in ids else next(stored, None):
            special[f"{role}_token"] = token
    backend = tokenizers.Tokenizer(models.WordPiece(ids, unk_token=special["unk_token"]))
    # Older files do not say, but a vocabulary without capitals was made from text without them.
    lower = stated.get("normalizer.lowercase", not {"A", "##A"} <= ids.keys())
    accents = stated.get("normalizer.strip_accents")
    as_bert(backend, special, normalizers.BertNormalizer(lowercase=lower, strip_accents=accents))
    added = {token: kind for token, kind in zip(tokens, kinds, strict=True) if kind in _ADDED}
    added |= dict.fromkeys(special.values(), TokenType.CONTROL)
    for token, kind in added.items():
        is_word = kind == TokenType.USER_DEFINED
        backend.add_tokens([AddedToken(token, normalized=is_word, special=not is_word)])
    return Tokenizer(backend, special, {})


def _unigram(stated: dict[str, Any], kinds: list[int]) -> tokenizers.Tokenizer:
    scored = list(zip(stated["tokens"], stated["scores"], strict=True))[: len(kinds)]
    unknown = stated.get("unknown_token_id") or kinds.index(TokenType.UNKNOWN)
    backend = tokenizers.Tokenizer(models.Unigram(scored, unknown, TokenType.BYTE in kinds))
    table = bytes(byte % 256 for byte in stated.get("precompiled_charsmap", ()))
    backend.normalizer = vocabularies.piece_normalizer(
        table, stated.get("remove_extra_whitespaces")
    )
    prefix = stated.get("add_space_prefix", True)
    scheme = "always" if prefix else "never"
    backend.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, prepend_scheme=scheme)
    backend.decoder = vocabularies.piece_decoder(prefix)
    return backend


def _with_sentinels(tokens: list[str], kinds: list[int]) -> tuple[list[str], list[int]]:
    """The converter takes T5's for padding. They follow the pieces, the last one first."""
    first = kinds.index(TokenType.UNUSED) if TokenType.UNUSED in kinds else len(kinds)
    end = first + _SENTINELS
    if kinds[first:end] != [TokenType.UNUSED] * _SENTINELS:
        return tokens, kinds
    sentinels = [f"<extra_id_{number}>" for number in reversed(range(_SENTINELS))]
    controls = [TokenType.CONTROL] * _SENTINELS
    return [*tokens[:first], *sentinels, *tokens[end:]], [*kinds[:first], *controls, *kinds[end:]]


def _with_byte_fallback(
    stated: dict[str, Any], ids: dict[str, int], kinds: list[int]
) -> tokenizers.Tokenizer:
    if "merges" in stated:
        merges = _merges(stated)
    else:
        scores = stated.get("scores") or [0] * len(kinds)
        scored = zip(stated["tokens"], scores, kinds, strict=True)
        merges = vocabularies.merges_by_score(
            [(token, score) for token, score, kind in scored if kind == TokenType.NORMAL], ids
        )
    unknown = "<unk>" if "<unk>" in ids else None
    model = models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    backend = tokenizers.Tokenizer(model)
    prefix = stated.get("add_space_prefix", stated["model"] == "llama")
    spaces = [normalizers.Prepend(SPACE)] if prefix else []
    backend.normalizer = normalizers.Sequence([*spaces, normalizers.Replace(" ", SPACE)])
    backend.decoder = vocabularies.piece_decoder(prefix)
    return backend


def _merges(stated: dict[str, Any]) -> list[tuple[str, str]]:
    cuts = ((merge, merge.index(" ", 1)) for merge in stated.get("merges", ()))
    return [(merge[:cut], merge[cut + 1 :]) for merge, cut in cuts]


def _templates(metadata: Mapping[str, Any]) -> dict[str, str]:
    key = "tokenizer.chat_template"
    templates = {
        name.removeprefix(key).removeprefix(".") or "default": text
        for name, text in metadata.items()
        if f"{name}.".startswith(f"{key}.") and isinstance(text, str) and text
    }
    if "{document}" in templates.get("rerank", ""):  # it is not Jinja, but has two blanks
        pieces = re.split(r"\{(query|document)\}", templates["rerank"])
        parts = (
            f"(messages | selectattr('role', 'eq', {piece!r}) | first).content"
            if n % 2
            else repr(piece)
            for n, piece in enumerate(pieces)
        )
        templates["rerank"] = "{{ " + " ~ ".join(parts) + " }}"
    return templates


def _with_bos(template: str, special: Mapping[str, str]) -> str:
    """llama.cpp begins a chat with BOS as it does any prompt, so a template may leave that out."""
    from qiln.chat.template import render

    bos, variables = special["bos_token"], {**special, "add_generation_prompt": True}
    try:
        writes = bos in render(template, [{"role": "user", "content": "Hi"}], None, variables)
    except QilnError:
        writes = "bos_token" in template or bos in template
    # The empty comment takes the line end with it, and the template still starts a line.
    return template if writes else "{{ bos_token }}{# #}\n" + template
