"""Builds the tokenizer that a GGUF file's metadata describes."""

from collections.abc import Mapping
from reprlib import repr as brief
from typing import Any

import tokenizers
from gguf import TokenType
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers

from qiln.errors import CheckpointError, QilnError, UnsupportedError
from qiln.tokenizer import vocabularies
from qiln.tokenizer.splittings import SPLITTINGS
from qiln.tokenizer.tokenizer import Tokenizer, reported_as
from qiln.tokenizer.vocabularies import SPACE

_ADVICE = "convert the model again with a recent llama.cpp, or pass its own tokenizer="
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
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
        backend, bos = _backend(stated, kinds, name)
        # Phi-3's added tokens take the white space after them, which GGUF has no way to say.
        greedy = metadata.get("general.architecture") == "phi3" and stated["model"] == "llama"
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
    return {
        name.removeprefix(key).removeprefix(".") or "default": text
        for name, text in metadata.items()
        if f"{name}.".startswith(f"{key}.") and isinstance(text, str) and text
    }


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
