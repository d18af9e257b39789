"""Checks a prompt and its settings in the caller's thread, so the engine sees only sound ones."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from operator import index
from reprlib import repr as brief
from typing import TYPE_CHECKING, Any, Union

from qiln.engine.sampling.settings import MAX_STOP_STRINGS, Sampling
from qiln.engine.sampling.token_sets import LogitBias, StopTokens
from qiln.errors import RequestError
from qiln.info import PictureInfo, TokenRules
from qiln.options import DEFAULT_IMAGE_PIXELS
from qiln.prompt import Prompt, Span

if TYPE_CHECKING:
    from qiln.chat.conversation import Chat, Turn
    from qiln.engine.requests.reply_reader import ReplyReader
    from qiln.engine.sampling.grammar import Constraint, Grammars
    from qiln.engine.sampling.rules import Rulebook
    from qiln.tokenizer.tokenizer import Tokenizer

Messages = Sequence[Mapping[str, Any]]
PromptLike = Union[Prompt, str, Sequence[int], Messages, "Chat"]

# No real text packs this many characters into each token.
_MAX_CHARACTERS_PER_TOKEN = 256


class PromptTooLong(RequestError):
    """The prompt does not fit the context."""


class _ChatPrompt(Prompt):
    """A conversation's prompt, whose `turn` says what the reply may be."""

    def __init__(self, tokens: list[int], spans: Sequence[Span], turn: "Turn") -> None:
        super().__init__(tokens, spans, starts_reply=not turn.continued)
        self.turn = turn


@dataclass(frozen=True, eq=False, repr=False)
class Sight:
    """Whether a model takes pictures, and how."""

    pictures: PictureInfo | None = None
    most_pixels: int = DEFAULT_IMAGE_PIXELS
    why_not: str = ""


_BLIND = Sight()


class Intake:
    """For one vocabulary: the base model's, or an adapter's own."""

    def __init__(
        self,
        tokenizer: "Tokenizer | None",
        ctx_len: int,
        vocab_size: int,
        stop_ids: Sequence[int],
        sight: Sight = _BLIND,
        rules: TokenRules | None = None,
    ) -> None:
        self.rules = rules
        self.sight = sight
        self.tokenizer = tokenizer
        self.ctx_len = ctx_len
        self.vocab_size = vocab_size
        self.stop_ids = stop_ids

    @cached_property
    def _grammars(self) -> "Grammars":
        from qiln.engine.sampling.grammar import Grammars

        return Grammars(self.tokenizer, self.vocab_size, self.stop_ids)

    @cached_property
    def rulebook(self) -> "Rulebook | None":
        if self.rules is None:
            return None
        from qiln.engine.sampling.rules import Rulebook

        return Rulebook(self.rules, self.vocab_size)

    def with_context(self, ctx_len: int) -> "Intake":
        changed = copy(self)
        changed.ctx_len = ctx_len
        return changed

    def with_own_stop_strings(self, sampling: Sampling, prompt: Prompt) -> Sampling:
        """Adds the model's, unless they could cut a structured reply short."""
        if not (self.rules and self.rules.stop_strings and self.tokenizer) or sampling.ignore_eos:
            return sampling
        calls = isinstance(prompt, _ChatPrompt) and prompt.turn.enforces_calls
        if calls or sampling.is_structured:
            return sampling
        stops = dict.fromkeys((*sampling.stop, *self.rules.stop_strings))
        return replace(sampling, stop=[*stops][:MAX_STOP_STRINGS])

    def read_prompt(self, given: Any) -> Prompt:
        if isinstance(given, Prompt):
            return Prompt(
                self.read_ids(given.tokens), given.spans, given.starts_reply, given.source
            )
        if isinstance(given, str):
            return Prompt(self._checked(self.encode(given, add_special=True)))
        if hasattr(given, "tolist"):  # numpy or torch
            given = given.tolist()
        is_messages = isinstance(given, Sequence) and given and isinstance(given[0], Mapping)
        if is_messages or hasattr(given, "messages"):
            return self._conversation(given)
        return Prompt(self.read_ids(given))

    def read_ids(self, given: Any) -> list[int]:
        if hasattr(given, "tolist"):
            given = given.tolist()
        if isinstance(given, Sequence) and not isinstance(given, bytes | bytearray):
            self._check_length(given)
            with suppress(TypeError):
                if bool not in map(type, given):
                    return self._checked(list(map(index, given)))
        raise RequestError(
            f"a prompt is a text, a list of token ids or a list of messages, not {brief(given)}"
        )

    def check(self, prompt: Prompt, sampling: Sampling) -> None:
        """`prompt` comes from `read_prompt`."""
        if not isinstance(sampling, Sampling):
            raise RequestError(f"settings must be a Sampling(...), not {brief(sampling)}")
        if sampling.prompt_logprobs is not None and prompt.source and len(prompt.tokens) == 1:
            raise RequestError("an encoder does not score its input; leave prompt_logprobs out")
        if sampling.logit_bias:
            self._check_ids("logit_bias", LogitBias.parse(sampling.logit_bias).largest)
        self._check_ids("stop_token_ids", StopTokens.parse(sampling.stop_token_ids).largest)
        if isinstance(prompt, _ChatPrompt):
            self._grammars.for_turn(prompt.turn, sampling)
        self.constraint(sampling, prompt)
        if sampling.stop:
            self.tokenizer_for("a stop string")

    def encode(self, text: str, add_special: bool) -> list[int]:
        tokenizer = self.tokenizer_for("a text prompt")
        most = self.ctx_len
        if len(text) > most * _MAX_CHARACTERS_PER_TOKEN or tokenizer.far_exceeds(text, most):
            raise self._too_long(f"{len(text)} characters")
        ids = tokenizer.encode(text, add_special) if text else []
        self._check_length(ids)
        return ids

    def constraint(self, sampling: Sampling, prompt: Prompt) -> "Constraint | None":
        if isinstance(prompt, _ChatPrompt):
            return None  # its reader has one, which waits for the end of the reasoning
        if sampling.reasoning_budget is not None:
            raise RequestError("reasoning_budget needs a conversation, and this prompt is not one")
        if not sampling.is_structured:
            return None
        return self._grammars.start(sampling.json_schema, sampling.regex, sampling.choices)

    def reader(self, sampling: Sampling, prompt: Prompt) -> "ReplyReader | None":
        if not isinstance(prompt, _ChatPrompt) or self.tokenizer is None:
            return None
        from qiln.engine.requests.reply_reader import ReplyReader

        return ReplyReader(prompt.turn, prompt.continued, sampling, self.tokenizer, self._grammars)

    def special_stops(self, sampling: Sampling) -> list[int]:
        """Text leaves special tokens out, so a stop string that is one must stop at its id."""
        special = self.tokenizer.special_ids if self.tokenizer and sampling.stop else {}
        return [special[stop] for stop in sampling.stop if stop in special]

    def tokenizer_for(self, what: str) -> "Tokenizer":
        if self.tokenizer is None:
            raise RequestError(
                f"{what} needs a tokenizer, and this model has none; "
                "use token ids, or pass tokenizer="
            )
        return self.tokenizer

    def _checked(self, ids: list[int]) -> list[int]:
        if not ids:
            raise RequestError("the prompt is empty; give at least one token")
        self._check_ids("the prompt", min(ids), max(ids))
        return ids

    def _conversation(self, given: Any) -> Prompt:
        from qiln.chat.conversation import Chat, prepare_turn

        chat = given if isinstance(given, Chat) else Chat(given)
        tokenizer, sight = self.tokenizer_for("a conversation"), self.sight
        encode = partial(self.encode, add_special=False)
        if sight.pictures is None:
            turn = prepare_turn(chat, tokenizer)
            if turn.pictures:
                reason = sight.why_not or "it has no vision tower"
                raise RequestError(f"this model takes no pictures, as {reason}; send text alone")
            return _ChatPrompt(self._checked(encode(turn.prompt)), (), turn)
        from qiln.engine.requests.pictures import PictureReader

        reader = PictureReader(sight.pictures, tokenizer, sight.most_pixels, self.ctx_len)
        turn = prepare_turn(chat, tokenizer, reader.words)
        bos = tokenizer.special_tokens.get("bos_token")
        if sight.pictures.adds_bos and bos and not turn.prompt.startswith(bos):
            encode = partial(self.encode, add_special=True)
        ids, spans = reader.read(turn.prompt, turn.pictures, encode)
        self._check_length(ids)
        return _ChatPrompt(self._checked(ids), spans, turn)

    def _check_length(self, ids: Sequence[Any]) -> None:
        if len(ids) > self.ctx_len:
            raise self._too_long(f"{len(ids)} tokens")

    def _check_ids(self, what: str, *extremes: int) -> None:
        for token in extremes:
            if not 0 <= token < self.vocab_size:
                raise RequestError(
                    f"{what} has token id {brief(token)}; "
                    f"this model's run from 0 to {self.vocab_size - 1}"
                )

    def _too_long(self, size: str) -> PromptTooLong:
        return PromptTooLong(
            f"the prompt has {size}, but the context holds {self.ctx_len} tokens; "
            "shorten it, or raise ctx_len"
        )


def one_each(what: str, given: Any, count: int) -> Sequence[Any]:
    """A setting for each prompt, from a list of them or from one for all."""
    if not isinstance(given, list | tuple):
        return [given] * count
    if len(given) != count:
        raise RequestError(f"{count} prompts came with {len(given)} {what}; give one, or one each")
    return given


def list_prompts(prompts: Any) -> list[PromptLike]:
    """A lone text, list of token ids or conversation counts as one prompt."""
    if hasattr(prompts, "tolist"):
        prompts = prompts.tolist()
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]  # type: ignore[list-item]
    listed = list(prompts)
    if not listed or isinstance(listed[0], Prompt) or hasattr(listed[0], "messages"):
        return listed
    if isinstance(listed[0], Mapping) or not isinstance(listed[0], Iterable):
        return [listed]
    return listed
