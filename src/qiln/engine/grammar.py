"""Structured output: which tokens keep a reply within a JSON schema or a regular expression."""

from __future__ import annotations

import json
import threading
from collections.abc import Iterable, Mapping
from copy import copy
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from qiln.errors import RequestError, UnsupportedError
from qiln.runner import Floats

if TYPE_CHECKING:
    from llguidance import JsonCompileOptions, LLMatcher, LLTokenizer

    from qiln.checkpoint.tokenizer import Tokenizer

MAX_GRAMMAR_BYTES = 64 * 1024
# A schema with this keyword, [opening, closing], governs only what lies between such tags.
BETWEEN_TAGS = "x-between-tags"
_COMPILED_GRAMMARS_KEPT = 32
_END_TOKEN = "<|end of grammar|>"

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

    def __init__(self, matcher: LLMatcher, end_token: int, stop_ids: list[int]) -> None:
        self._matcher = matcher
        self._end_token = end_token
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
        allowed = np.unpackbits(bits, bitorder="little").view(np.bool_)
        allowed[self._end_token] = False
        allowed = allowed[: len(logits)]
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
        matcher = self._compiled(kind, source).deep_copy()
        return Constraint(matcher, self._load_vocabulary().eos_token, self._stop_ids)

    def _compile(self, kind: str, source: str) -> LLMatcher:
        vocabulary = self._load_vocabulary()
        from llguidance import LLMatcher, LLParserLimits

        if kind == "regex":
            grammar = LLMatcher.grammar_from_regex(source)
        else:
            try:
                grammar = self._json_grammar(json.loads(source))
            except ValueError as error:
                raise RequestError(f"json_schema is invalid: {_one_line(str(error))}") from None
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=limits)
        # A warning means that part of the schema would go unenforced.
        problems = [matcher.get_error()] if matcher.is_error() else matcher.get_grammar_warnings()
        if problems:
            raise RequestError(f"{kind} cannot be enforced: {_one_line(problems[0])}")
        return matcher

    def _json_grammar(self, schema: dict[str, Any]) -> str:
        from llguidance import LLMatcher

        tags = schema.pop(BETWEEN_TAGS, None)
        if tags is None:
            return LLMatcher.grammar_from_json_schema(schema, _JSON_LAYOUT, _JSON_STRICTNESS)
        if not (isinstance(tags, list) and [type(tag) for tag in tags] == [str, str] and all(tags)):
            raise ValueError(f"{BETWEEN_TAGS} must be an opening and a closing tag")
        assert self._tokenizer is not None
        # To llguidance, a token such as <think> is not text, and must be allowed by its id.
        markers = {
            token.content: token_id
            for token_id, token in self._tokenizer.backend.get_added_tokens_decoder().items()
            if not token.special and self._load_vocabulary().is_special_token(token_id)
        }
        return _tagged_grammar(schema, tags[0], tags[1], markers)

    def _load_vocabulary(self) -> LLTokenizer:
        with self._lock:
            if self._vocabulary is None:
                self._vocabulary = _build_vocabulary(self._tokenizer, self._vocab_size)
            return self._vocabulary


def _build_vocabulary(tokenizer: Tokenizer | None, vocab_size: int) -> LLTokenizer:
    if tokenizer is None:
        raise RequestError("json_schema and regex need a tokenizer, and this model has none")
    try:
        from llguidance import LLTokenizer
    except ImportError:
        raise UnsupportedError(
            "json_schema and regex need llguidance: pip install 'qiln[structured]'"
        ) from None
    # llguidance insists on an end token. It gets one of its own, since a model may have none, or
    # one that is also ordinary text; `Constraint` deals with the real ones.
    backend = copy(tokenizer.backend)
    backend.no_padding()
    backend.no_truncation()
    backend.add_special_tokens([_END_TOKEN])
    size = max(vocab_size, max(backend.get_vocab().values()) + 1)
    try:
        return LLTokenizer(
            backend.to_str(), n_vocab=size, eos_token=backend.token_to_id(_END_TOKEN)
        )
    except ValueError as error:
        raise UnsupportedError(
            f"json_schema and regex cannot work with this tokenizer: {_one_line(str(error))}"
        ) from None


def _tagged_grammar(
    schema: dict[str, Any], opening: str, closing: str, markers: Mapping[str, int]
) -> str:
    """Free text, in which every opening tag is followed by valid JSON and the closing tag."""
    strict = {**schema, "x-guidance": {**_JSON_LAYOUT, **_JSON_STRICTNESS}}
    opens, closes, parts = ["spelt_opening"], [json.dumps(closing)], ["tagged"]
    if opening in markers:
        opens.append(f"TEXT <[{markers[opening]}]>")
    if closing in markers:
        closes.append(f"<[{markers[closing]}]>")
    if others := [str(token) for text, token in markers.items() if text != opening]:
        parts.append(f"TEXT <[{','.join(others)}]>")
    return "\n".join(
        [
            f"start: ({' | '.join(parts)})* TEXT",
            f"tagged: ({' | '.join(opens)}) SPACE? value SPACE? ({' | '.join(closes)})",
            f"spelt_opening[lazy]: TEXT {json.dumps(opening)}",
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
