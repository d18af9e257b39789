"""A checkpoint's tokenizer and chat template, without transformers."""

import copy
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from qiln.checkpoint.files import read_bytes, read_text
from qiln.checkpoint.layout import TOKEN_INDEX
from qiln.errors import CheckpointError, OptionError, QilnError, RequestError
from qiln.tokenizer.byte_tokens import byte_level_bytes, fallback_byte
from qiln.tokenizer.index import TokenIndex, build_index, read_index
from qiln.tokenizer.settings import (
    add_declared_tokens,
    given_templates,
    named_templates,
    read_settings,
    read_templates,
    special_tokens_in,
)
from qiln.tokenizer.siglip import drop_punctuation, is_siglip
from qiln.wording import first_line

Messages = Sequence[Mapping[str, Any]]

_MOST_TOKENS = 2**22  # saving a tokenizer takes time and memory for every id up to its largest
# Beyond these, loading the whole tokenizer is cheaper than going through the index.
_INDEXED_TEXTS = 4
_INDEXED_LENGTH = 2000
_COUNTED_LENGTH = 16384  # characters at a time
_TOKENS_PER_CUT = 256  # far more than cutting a text in two can add
_USUAL_TOKEN_LENGTH = 8  # characters, on the high side


class Tokenizer:
    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        special_tokens: Mapping[str, str] | None = None,
        templates: Mapping[str, str] | None = None,
    ) -> None:
        # Limits left over from training would silently cut prompts short.
        backend.no_truncation()
        backend.no_padding()
        self._backend = backend
        self._configure(special_tokens, templates)

    def _configure(
        self, special_tokens: Mapping[str, str] | None, templates: Mapping[str, str] | None
    ) -> None:
        self.special_tokens = dict(special_tokens or {})  # such as {"bos_token": "<s>"}
        self.templates = dict(templates or {})  # "default", and perhaps "tool_use"
        tokens = (self.special_tokens.get(f"{role}_token") for role in ("bos", "eos", "pad"))
        self.bos_id, self.eos_id, self.pad_id = (self._id_of(t) if t else None for t in tokens)

    @property
    def backend(self) -> tokenizers.Tokenizer:
        return self._backend

    @property
    def has_chat_template(self) -> bool:
        return "default" in self.templates

    @cached_property
    def special_ids(self) -> Mapping[str, int]:
        """The tokens that `decode` leaves out, by their text."""
        added = self.backend.get_added_tokens_decoder()
        return {token.content: token_id for token_id, token in added.items() if token.special}

    def encode(self, text: str, add_special: bool = True) -> list[int]:
        """Adds the tokenizer's BOS unless the text already begins with it."""
        with reported_as(RequestError, "the text cannot be tokenised; is it valid Unicode?"):
            backend = self._backend_for(text)
            # Unlike `encode`, this skips the offsets and lets other threads run.
            encoding = backend.encode_batch_fast([text], add_special_tokens=add_special)[0]
        ids: list[int] = encoding.ids
        if add_special and len(ids) > 1 and ids[0] == ids[1] and encoding.special_tokens_mask[0]:
            return ids[1:]
        return ids

    def far_exceeds(self, text: str, limit: int) -> bool:
        """True if the text surely has over `limit` tokens. It reads little more than that many."""
        if len(text) <= max(_COUNTED_LENGTH, limit * _USUAL_TOKEN_LENGTH):
            return False
        count = 0
        for start in range(0, len(text), _COUNTED_LENGTH):
            part = self.encode(text[start : start + _COUNTED_LENGTH], add_special=False)
            count += max(len(part) - _TOKENS_PER_CUT, 0)
            if count > limit:
                return True
        return False

    def decode(self, ids: Sequence[int], skip_special: bool = True) -> str:
        text: str = self.backend.decode(list(ids), skip_special_tokens=skip_special)
        return text

    @cached_property
    def is_byte_level(self) -> bool:
        return b'"ByteLevel"' in self._decoder_state

    def piece_of(self, token: int) -> str | None:
        """As the vocabulary spells it."""
        piece: str | None = self._vocabulary.id_to_token(token)
        return piece

    def bytes_of(self, token: int) -> bytes | None:
        """Empty for a token that `decode` leaves out, and None for one that is text, not bytes."""
        piece = self._vocabulary.id_to_token(token)
        if piece is None or piece in self.special_ids:
            return b""
        if self.is_byte_level:
            return byte_level_bytes(piece)
        return fallback_byte(piece) if b'"ByteFallback"' in self._decoder_state else None

    def render_chat(
        self,
        messages: Messages,
        tools: Messages | None = None,
        add_generation_prompt: bool = True,
        **variables: Any,
    ) -> str:
        """Further keywords, such as `enable_thinking`, are the template's variables."""
        from qiln.chat.template import render

        name = "tool_use" if tools and "tool_use" in self.templates else "default"
        if name not in self.templates:
            raise RequestError("this model has no chat template; give it a plain prompt instead")
        if tools and "tools" not in self.templates[name]:
            raise RequestError("this model's chat template has no place for tools; leave them out")
        variables["add_generation_prompt"] = add_generation_prompt
        return render(self.templates[name], messages, tools, {**self.special_tokens, **variables})

    def encode_chat(
        self,
        messages: Messages,
        tools: Messages | None = None,
        add_generation_prompt: bool = True,
        **variables: Any,
    ) -> list[int]:
        """The template alone writes the special tokens, as in transformers."""
        text = self.render_chat(messages, tools, add_generation_prompt, **variables)
        return self.encode(text, add_special=False)

    def with_template(self, template: str | os.PathLike[str]) -> "Tokenizer":
        """A copy whose only chat template is this Jinja text, or the one in this file."""
        changed = copy.copy(self)
        changed.templates = given_templates(template)
        return changed

    def as_files(self) -> dict[str, str]:
        """The whole tokenizer as two files, which transformers can load too."""
        if max(self.backend.get_vocab().values(), default=0) >= _MOST_TOKENS:
            raise CheckpointError(f"the tokenizer has ids beyond the limit of {_MOST_TOKENS}")
        config: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast"}
        config.update(sorted(self.special_tokens.items()))
        if self.templates:
            named = [{"name": k, "template": v} for k, v in sorted(self.templates.items())]
            alone = list(self.templates) == ["default"]
            config["chat_template"] = self.templates["default"] if alone else named
        settings = json.dumps(config, indent=1)
        return {"tokenizer.json": self.backend.to_str(), "tokenizer_config.json": settings}

    def save(self, folder: Path) -> None:
        files = self.as_files()
        if index := build_index(self.backend, files["tokenizer.json"]):
            files[TOKEN_INDEX] = index
        for name, text in files.items():
            (folder / name).write_bytes(text.encode())

    def _backend_for(self, text: str) -> tokenizers.Tokenizer:
        return self.backend

    @property
    def _vocabulary(self) -> Any:
        return self.backend

    @cached_property
    def _decoder_state(self) -> bytes:
        decoder = self._vocabulary.decoder
        return b"" if decoder is None else bytes(decoder.__getstate__())

    def _id_of(self, token: str) -> int | None:
        token_id: int | None = self._vocabulary.token_to_id(token)
        return token_id


class _IndexedTokenizer(Tokenizer):
    """Gives the same results, but loads the whole tokenizer only once there is more to do."""

    def __init__(
        self,
        index: TokenIndex,
        source: bytes,
        special_tokens: Mapping[str, str],
        templates: Mapping[str, str],
    ) -> None:
        self._index, self._source, self._texts_left = index, source, _INDEXED_TEXTS
        self._configure(special_tokens, templates)

    @cached_property
    def backend(self) -> tokenizers.Tokenizer:
        backend = tokenizers.Tokenizer.from_buffer(self._source)
        self._texts_left = -1
        return backend

    @cached_property
    def special_ids(self) -> Mapping[str, int]:
        return self._index.special

    def decode(self, ids: Sequence[int], skip_special: bool = True) -> str:
        if self._texts_left < 0:
            return super().decode(ids, skip_special)
        return self._index.decode(ids, skip_special)

    def _backend_for(self, text: str) -> tokenizers.Tokenizer:
        if self._texts_left <= 0 or len(text) > _INDEXED_LENGTH:
            return self.backend
        self._texts_left -= 1
        return self._index.tokenizer_for(text)

    @property
    def _vocabulary(self) -> Any:
        return self._index


def load_tokenizer(folder: str | os.PathLike[str]) -> Tokenizer | None:
    """Reads a checkpoint's, export's or package's tokenizer. None: the folder has none."""
    with reported_as(CheckpointError, f"the tokenizer in {folder} is damaged; fetch it again"):
        return _load(Path(folder))


def _load(folder: Path) -> Tokenizer | None:
    config = read_settings(folder)
    if (folder / TOKEN_INDEX).exists():
        source = read_bytes(folder / "tokenizer.json")
        if index := read_index(read_bytes(folder / TOKEN_INDEX), source):
            special, templates = special_tokens_in(config), read_templates(folder, config)
            return _IndexedTokenizer(index, source, special, templates)
    if (folder / "tokenizer.json").exists():
        backend = tokenizers.Tokenizer.from_str(read_text(folder / "tokenizer.json"))
        add_declared_tokens(backend, folder, config)
    else:
        from qiln.tokenizer import vocabularies

        converted = vocabularies.convert(folder, config)
        if converted is None:
            return None
        backend, config = converted
        add_declared_tokens(backend, folder, config)
        vocabularies.add_bos_and_eos(backend, config, special_tokens_in(config))
    if is_siglip(config):
        drop_punctuation(backend)
    tokenizer = Tokenizer(backend, special_tokens_in(config), read_templates(folder, config))
    backend.decode(backend.encode("").ids)  # some damage shows only in use
    return tokenizer


@contextmanager
def reported_as(kind: type[QilnError], message: str) -> Iterator[None]:
    """The library raises plain `Exception`, and `BaseException` when its Rust code panics."""
    try:
        yield
    except (QilnError, KeyboardInterrupt, SystemExit, MemoryError):
        raise
    except BaseException as error:
        raise kind(f"{message} ({first_line(error)})") from error


def wrap_tokenizer(tokenizer: Any) -> Tokenizer:
    """Takes a caller's transformers or tokenizers object, or a folder. It is left unchanged."""
    if isinstance(tokenizer, Tokenizer):
        return tokenizer
    if isinstance(tokenizer, str | os.PathLike):
        loaded = load_tokenizer(tokenizer)
        if loaded is None:
            raise OptionError(f"tokenizer={str(tokenizer)!r} is not a folder with tokenizer files")
        return loaded
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if isinstance(backend, tokenizers.Tokenizer):
        return Tokenizer(
            tokenizers.Tokenizer.from_str(backend.to_str()),
            special_tokens_in(getattr(tokenizer, "special_tokens_map", {})),
            named_templates(getattr(tokenizer, "chat_template", None)),
        )
    if hasattr(tokenizer, "save_pretrained"):  # one of transformers' pure Python tokenizers
        from tempfile import TemporaryDirectory

        with TemporaryDirectory() as folder:
            tokenizer.save_pretrained(folder)
            return wrap_tokenizer(folder)
    raise OptionError(
        f"tokenizer must come from transformers or tokenizers, not be a {type(tokenizer).__name__}"
    )
