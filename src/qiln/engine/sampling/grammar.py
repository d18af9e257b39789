"""Structured output: which tokens keep a reply within a JSON schema or a regular expression."""

from __future__ import annotations

import json
import re
import threading
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache, partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from qiln.engine.sampling.token_table import TokenTable
from qiln.errors import RequestError, UnsupportedError
from qiln.runner import Floats
from qiln.wording import install_command

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

    from qiln.chat.conversation import Turn
    from qiln.chat.rules import Rules
    from qiln.chat.syntax import Syntax
    from qiln.engine.sampling.settings import Sampling
    from qiln.tokenizer.tokenizer import Tokenizer

MAX_GRAMMAR_BYTES = 64 * 1024
# A schema with this keyword, [opening, closing], governs only what lies between such tags.
BETWEEN_TAGS = "x-between-tags"
_COMPILED_GRAMMARS_KEPT = 32
_MAX_TOOL_GRAMMAR_BYTES = 4 * MAX_GRAMMAR_BYTES  # for all tools together, without their prose
# A schema's own `x-guidance` may change the layout, but not let an invalid reply through.
_JSON_STRICTNESS: Any = {"lenient": False, "coerce_one_of": False}


class Guide(Protocol):
    """What a sampler asks of anything that narrows its choice."""

    @property
    def finished(self) -> bool: ...

    def mask(self, logits: Floats) -> None: ...

    def accept(self, token: int) -> None: ...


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

    def copy(self) -> Constraint:
        return Constraint(self._matcher.deep_copy(), self._stop_ids)

    def allows(self, token: int) -> bool:
        return self._matcher.validate_tokens([token]) == 1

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
        self.stop_ids = [token for token in stop_ids if token < vocab_size]
        self._table: TokenTable | None = None
        self._vocabulary: LLTokenizer | None = None
        self._lock = threading.Lock()
        self._compiled = lru_cache(_COMPILED_GRAMMARS_KEPT)(self._compile)
        self.markers = lru_cache(self._markers)

    def start(
        self,
        json_schema: Mapping[str, Any] | str | None = None,
        regex: str | None = None,
        choices: Sequence[str] | None = None,
    ) -> Constraint:
        return self._start(*_source(json_schema, regex, choices))

    def for_turn(self, turn: Turn, sampling: Sampling) -> Constraint | None:
        """What governs the answer in a conversation. A request's choices share the work."""
        wanted = (sampling.json_schema, sampling.regex, sampling.choices)
        if wanted == (None, None, None) and not turn.enforces_calls:
            return None
        if not turn.grammar or any(
            a is not b for a, b in zip(wanted, turn.grammar[0], strict=True)
        ):
            turn.grammar[:] = wanted, self._for_turn(turn, wanted)
        constraint: Constraint = turn.grammar[1]
        return constraint

    def spell(self, text: str, syntax: Syntax) -> list[int]:
        """The tokens of one of a syntax's markers."""
        markers, ids = self.markers(syntax), []
        for piece in re.split(f"({'|'.join(map(re.escape, markers)) or '(?!)'})", text):
            if piece in markers:
                ids.append(markers[piece])
            elif piece:
                ids += self._spell_text(piece)
        return ids

    def _spell_text(self, text: str) -> list[int]:
        assert self._tokenizer is not None
        token = self._tokenizer.backend.token_to_id(text)
        return self._load_table()(text.encode()) if token is None else [token]

    def _markers(self, syntax: Syntax) -> dict[str, int]:
        """The special tokens that are part of a syntax."""
        special = self._tokenizer.special_ids if self._tokenizer else {}
        known = syntax.markers
        return {text: token for text, token in special.items() if text in known}

    def _for_turn(self, turn: Turn, wanted: tuple[Any, Any, Any]) -> Constraint:
        from qiln.chat.enforcement import answer_grammar
        from qiln.chat.rules import Rules

        self._load_vocabulary()
        new_rules, answer = partial(Rules, self.markers(turn.syntax), self.stop_ids), None
        if wanted != (None, None, None):
            kind, source = _source(*wanted)
            alone = self._start(kind, source)  # which refuses it in its own name
            if not turn.tools and not turn.syntax.answer_rule(new_rules(), ""):
                return alone
            answer = partial(_answer_rule, kind, source)
        return self._start("tools", answer_grammar(turn, new_rules, answer, self._problem_with))

    def _problem_with(self, grammar: str) -> str | None:
        if len(grammar) > _MAX_TOOL_GRAMMAR_BYTES:
            return f"its grammar is over the limit of {_MAX_TOOL_GRAMMAR_BYTES} bytes"
        try:
            self._compiled("tools", grammar)
        except RequestError as error:
            return str(error).partition(": ")[2]
        return None

    def _start(self, kind: str, source: str) -> Constraint:
        return Constraint(self._compiled(kind, source).deep_copy(), self.stop_ids)

    def _compile(self, kind: str, source: str) -> LLMatcher:
        vocabulary = self._load_vocabulary()
        from llguidance import LLMatcher, LLParserLimits

        try:
            grammar = _grammar(kind, source)
        except ValueError as error:
            raise RequestError(f"{kind} is invalid: {_one_line(str(error))}") from None
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=limits)
        # A warning means that part of a schema goes unenforced, as that of a loose tool may.
        warnings = [] if kind == "tools" else matcher.get_grammar_warnings()
        if problems := [matcher.get_error()] if matcher.is_error() else warnings:
            raise RequestError(f"{kind} cannot be enforced: {_one_line(problems[0])}")
        return matcher

    def _load_table(self) -> TokenTable:
        if self._tokenizer is None:
            raise RequestError("json_schema and regex need a tokenizer, and this model has none")
        with self._lock:
            if self._table is None:
                self._table = TokenTable(self._tokenizer, self._vocab_size, self.stop_ids)
            return self._table

    def _load_vocabulary(self) -> LLTokenizer:
        table = self._load_table()
        require_llguidance()
        from llguidance import LLTokenizer, TokenizerWrapper

        with self._lock:
            if self._vocabulary is None:
                self._vocabulary = LLTokenizer(TokenizerWrapper(table))
            return self._vocabulary


def require_llguidance() -> None:
    if find_spec("llguidance") is None:
        raise UnsupportedError(
            f"constraining a reply needs llguidance: {install_command('structured')}"
        )


def _source(
    json_schema: Mapping[str, Any] | str | None, regex: str | None, choices: Sequence[str] | None
) -> tuple[str, str]:
    if choices:
        kind = "choices"
        source = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in choices)
    elif json_schema is not None and regex is None:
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
    return kind, source


def _grammar(kind: str, source: str) -> str:
    from llguidance import LLMatcher

    from qiln.chat.rules import JSON_LAYOUT, Rules

    if kind == "tools":
        return LLMatcher.grammar_from_lark(source)
    if kind == "regex":
        return LLMatcher.grammar_from_regex(source)
    if kind == "json_schema" and BETWEEN_TAGS not in (schema := json.loads(source)):
        return LLMatcher.grammar_from_json_schema(schema, JSON_LAYOUT, _JSON_STRICTNESS)
    rules = Rules({}, ())
    return LLMatcher.grammar_from_lark(rules.grammar(_answer_rule(kind, source, rules)))


def _answer_rule(kind: str, source: str, rules: Rules) -> str:
    from qiln.chat.tools import Tool

    if kind != "json_schema":
        return rules.define(rules.regex(source or "(?:)") if kind == "regex" else source, "T{}")
    schema = json.loads(source)
    tags = schema.pop(BETWEEN_TAGS, None)
    value = rules.json(schema, Tool("", schema, strict=True))
    if tags is None:
        return value
    if not (isinstance(tags, list) and [type(tag) for tag in tags] == [str, str] and all(tags)):
        raise ValueError(f"{BETWEEN_TAGS} must be an opening and a closing tag")
    return f"({rules.through(tags[0])} GAP? {value} GAP? {json.dumps(tags[1])})* TEXT"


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
