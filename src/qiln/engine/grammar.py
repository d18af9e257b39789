"""Structured output: which tokens keep a reply within a JSON schema or a regular expression."""

from __future__ import annotations

import json
import threading
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from qiln.errors import RequestError, UnsupportedError
from qiln.runner import Floats
from qiln.tokenizer.spelling import Spelling

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer
    from llguidance._lib import JsonCompileOptions

    from qiln.tokenizer.tokenizer import Tokenizer

MAX_GRAMMAR_BYTES = 64 * 1024
# A schema with this keyword, [opening, closing], governs only what lies between such tags.
BETWEEN_TAGS = "x-between-tags"
_COMPILED_GRAMMARS_KEPT = 32
_SAMPLE = "Unquestionably, {a: 12}"

# Given free white space, small models pad a reply until they run out of tokens.
_JSON_LAYOUT: JsonCompileOptions = {
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
}
# A schema's own `x-guidance` may change the layout, but not let an invalid reply through.
_JSON_STRICTNESS: JsonCompileOptions = {"lenient": False, "coerce_one_of": False}


class Constraint:
    """One reply's place in its grammar. A RequestError from here ends that reply alone."""

    def __init__(self, matcher: LLMatcher, stop_ids: list[int]) -> None:
        self._matcher = matcher
        self._stop_ids = stop_ids
        self._saw_stop_token = False

    @property
    def finished(self) -> bool:
        """The reply is complete, and nothing can follow it."""
        return self._saw_stop_token or self._matcher.is_stopped()

    def mask(self, logits: Floats) -> None:
        """Sets the logit of every token that cannot come next to -inf."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        allowed = np.unpackbits(bits, count=len(logits), bitorder="little").view(np.bool_)
        allowed[self._stop_ids] = self._matcher.is_accepting()
        if not allowed.any():
            raise RequestError("this model has no token that continues the schema or regex")
        np.putmask(logits, ~allowed, -np.inf)

    def accept(self, token: int) -> None:
        if token in self._stop_ids:
            self._saw_stop_token = True
        else:
            self._matcher.consume_token(token)
            self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = _one_line(self._matcher.get_error())
            raise RequestError(f"the schema or regex cannot be followed: {reason}; simplify it")


class Grammars:
    """Compiles grammars for one vocabulary. Costs nothing until used; threads may share it."""

    def __init__(
        self, tokenizer: Tokenizer | None, vocab_size: int, stop_ids: Iterable[int]
    ) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._stop_ids = [token for token in stop_ids if token < vocab_size]
        self._vocabulary: LLTokenizer | None = None
        self._lock = threading.Lock()
        self._compiled = lru_cache(_COMPILED_GRAMMARS_KEPT)(self._compile)

    def start(
        self, json_schema: Mapping[str, Any] | str | None = None, regex: str | None = None
    ) -> Constraint:
        if json_schema is not None and regex is None:
            kind, source = "json_schema", _schema_text(json_schema)
        elif json_schema is None and isinstance(regex, str):
            kind, source = "regex", regex
        else:
            raise RequestError("give either json_schema, or regex as a string, but not both")
        try:
            size = len(source.encode())
        except UnicodeEncodeError:
            raise RequestError(f"{kind} holds a lone surrogate; give valid Unicode") from None
        if size > MAX_GRAMMAR_BYTES:
            raise RequestError(f"{kind} takes {size} bytes; the limit is {MAX_GRAMMAR_BYTES}")
        return Constraint(self._compiled(kind, source).deep_copy(), self._stop_ids)

    def _compile(self, kind: str, source: str) -> LLMatcher:
        vocabulary = self._load_vocabulary()
        from llguidance import LLMatcher, LLParserLimits

        if kind == "regex":
            grammar = LLMatcher.grammar_from_regex(source)
        else:
            try:
                grammar = _json_grammar(json.loads(source))
            except ValueError as error:
                raise RequestError(f"json_schema is invalid: {_one_line(str(error))}") from None
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=limits)
        # A warning means that part of the schema would go unenforced.
        problems = [matcher.get_error()] if matcher.is_error() else matcher.get_grammar_warnings()
        if problems:
            raise RequestError(f"{kind} cannot be enforced: {_one_line(problems[0])}")
        return matcher

    def _load_vocabulary(self) -> LLTokenizer:
        if self._tokenizer is None:
            raise RequestError("json_schema and regex need a tokenizer, and this model has none")
        try:
            from llguidance import LLTokenizer, TokenizerWrapper
        except ImportError:
            raise UnsupportedError(
                "json_schema and regex need llguidance: pip install 'qiln[structured]'"
            ) from None
        with self._lock:
            if self._vocabulary is None:
                table = _TokenTable(self._tokenizer, self._vocab_size, self._stop_ids)
                self._vocabulary = LLTokenizer(TokenizerWrapper(table))
            return self._vocabulary


class _TokenTable:
    """A vocabulary as llguidance takes it.

    Its own reader of tokenizer.json denies that a token such as <think> is text, and fails on
    a grammar that spells out a special token.
    """

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, stop_ids: list[int]) -> None:
        self._backend = tokenizer.backend
        spelling = Spelling(tokenizer)
        sample = self._encode(_SAMPLE)
        if (
            b"".join(map(spelling.raw, sample)).strip()
            != self._backend.decode(sample).strip().encode()
        ):
            raise UnsupportedError(
                "json_schema and regex need a byte-level or SentencePiece tokenizer"
            )
        texts = [b"" if spelling.is_special(t) else spelling.raw(t) for t in range(vocab_size)]
        for token in stop_ids:
            texts[token] = b""
        # llguidance insists on an end token. It gets one past the vocabulary, since a model may
        # have none or several; `Constraint` deals with the real ones.
        texts.append(b"")
        self.eos_token_id, self.bos_token_id = vocab_size, None
        self.special_token_ids = [token for token, text in enumerate(texts) if not text]
        self.tokens = [text or b"<[%d]>" % token for token, text in enumerate(texts)]
        self._texts = {token: text for token, text in enumerate(texts) if text}
        self._ids = {text: token for token, text in self._texts.items()}
        self._longest = max(map(len, self._ids))

    def __call__(self, text: bytes) -> list[int]:
        """Tokens that spell exactly this text: the tokenizer's own, unless it changes the text."""
        ids = self._encode(text.decode())
        if (
            all(token in self._texts for token in ids)
            and b"".join(map(self._texts.__getitem__, ids)) == text
        ):
            return ids
        ids, start = [], 0
        while start < len(text):
            ends = range(min(start + self._longest, len(text)), start, -1)
            end = next((end for end in ends if text[start:end] in self._ids), None)
            if end is None:
                break
            ids.append(self._ids[text[start:end]])
            start = end
        return ids

    def _encode(self, text: str) -> list[int]:
        ids: list[int] = self._backend.encode(text, add_special_tokens=False).ids
        return ids


def _json_grammar(schema: dict[str, Any]) -> str:
    from llguidance import LLMatcher

    tags = schema.pop(BETWEEN_TAGS, None)
    if tags is None:
        return LLMatcher.grammar_from_json_schema(schema, _JSON_LAYOUT, _JSON_STRICTNESS)
    if not (isinstance(tags, list) and [type(tag) for tag in tags] == [str, str] and all(tags)):
        raise ValueError(f"{BETWEEN_TAGS} must be an opening and a closing tag")
    strict = {**schema, "x-guidance": {**_JSON_LAYOUT, **_JSON_STRICTNESS}}
    return "\n".join(
        [
            f"start: (opened SPACE? value SPACE? {json.dumps(tags[1])})* TEXT",
            f"opened[lazy]: TEXT {json.dumps(tags[0])}",
            f"value: %json {json.dumps(strict)}",
            "TEXT: /(?s:.*)/",
            r"SPACE: /[ \n]/",
        ]
    )


def _schema_text(schema: Mapping[str, Any] | str) -> str:
    try:
        parsed = json.loads(schema) if isinstance(schema, str) else schema
        if not isinstance(parsed, Mapping):
            raise TypeError(f"got {type(parsed).__name__}")
        return json.dumps(dict(parsed), ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"json_schema must be a JSON object: {error}") from None


def _one_line(message: str) -> str:
    return " ".join(message.split())[:300].rstrip(".")
