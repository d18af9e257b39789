"""Tokenises texts and pairs of texts as sentence-transformers and transformers do."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import pairwise
from reprlib import repr as brief
from typing import TYPE_CHECKING, Any

import tokenizers
from tokenizers import normalizers

from qiln.engine.requests.intake import Intake, PromptTooLong
from qiln.errors import RequestError, UnsupportedError
from qiln.info import ModelInfo, PoolingInfo
from qiln.prompt import Prompt, Span
from qiln.series import as_inputs
from qiln.tokenizer.tokenizer import reported_as

if TYPE_CHECKING:
    from qiln.llm.pair_template import PairTemplate

Text = str | tuple[str, str] | Sequence[int] | Prompt

_MOST_CHARACTERS = 256  # for each token of the context: no more of a text than that is read
_MOST_REPEATED = 2**18  # characters of prompts and queries that are tokenised in one call
_USUAL_PADDING = 1  # of RoBERTa and MPNet


def list_texts(texts: Any, name: str = "texts") -> list[Text]:
    """A lone text or list of token ids counts as one."""
    texts = as_inputs(name, texts)
    if isinstance(texts, str | bytes | dict) or not isinstance(texts, Iterable):
        return [texts]  # type: ignore[list-item]
    listed = list(texts)
    return [listed] if listed and all(type(each) is int for each in listed) else listed


class TextReader:
    def __init__(self, intake: Intake, info: ModelInfo, pooling: PoolingInfo) -> None:
        self._intake, self._info, self._pooling = intake, info, pooling
        self.limit = intake.ctx_len  # in tokens
        self._side = "left" if pooling.cuts_start else "right"
        self._lower: TextReader | None = None

    def within(self, longest: int | None) -> "TextReader":
        """One with a lower limit. It must copy the tokenizer, so the latest is kept."""
        if longest is None or longest >= self._intake.ctx_len:
            return self
        if (lower := self._lower) is None or lower._intake.ctx_len != longest:
            intake = self._intake.with_context(longest)
            lower = self._lower = TextReader(intake, self._info, self._pooling)
        return lower

    def read(self, texts: list[Any], prompt: str, truncate: bool, pairs: bool) -> Iterator[Prompt]:
        """Raises at the first text that is at fault, after yielding those before it."""
        given = [self._prompted(text, prompt) for text in texts]
        self._require_room(prompt)
        encodings: Iterable[Any] = [None] * len(given)
        # A long prompt or query would be read again with each text, and all held at once.
        if None not in given and len(given) > 1 and _repeated(given, prompt) <= _MOST_REPEATED:
            with suppress(RequestError):  # one by one, the text at fault is found
                encodings = self._encode(self.backend, given)
        skipped, first_of = self._skipped(prompt), lru_cache(1)(self._first)
        for text, parts, encoding in zip(texts, given, encodings, strict=True):
            if isinstance(text, Prompt):
                yield Prompt(self._given_ids(text.tokens, prompt, truncate), text.spans)
                continue
            if parts is None:
                yield Prompt(self._given_ids(text, prompt, truncate))
                continue
            if not pairs and not isinstance(parts, str):
                raise RequestError("embed takes single texts; for pairs, use rerank or classify")
            if truncate and not isinstance(parts, str):
                if encoding is None or len(encoding) > self._intake.ctx_len:
                    encoding = self._cut_pair(*first_of(parts[0]), parts[1])
            elif encoding is None:
                (encoding,) = self._encode(self.backend, [parts])
            if not truncate:
                self._require_fit(len(encoding), text)
            elif len(encoding) > self._intake.ctx_len:
                (encoding,) = self._encode(self._cutting, [parts])
            ids, types = self.checked(encoding.ids), encoding.type_ids
            if skipped >= len(ids):
                raise RequestError("nothing is left to pool after the prompt; give a longer text")
            second = types.index(1) if self._pooling.token_types and 1 in types else len(ids)
            yield Prompt(ids, _spans(skipped, min(second, len(ids)), len(ids)))

    def read_messages(
        self, texts: list[Any], prompt: str, truncate: bool, template: "PairTemplate"
    ) -> Iterator[Prompt]:
        """As `read`, for a model whose chat template holds its texts and its prompt."""
        self._require_room(prompt)
        for text in texts:
            if (parts := self._prompted(text, "")) is None:
                yield from self.read([text], prompt, truncate, True)
                continue
            ids = template.ids(parts, prompt)
            if not truncate:
                self._require_fit(len(ids), text)
            elif len(ids) > self.limit:
                ending = template.ending(prompt, not isinstance(parts, str))
                if len(template.ids(("", ""), prompt)) >= self.limit:
                    raise PromptTooLong("the template leaves no room for a text; raise ctx_len")
                ids = ids[self._kept(self.limit)][: self.limit - len(ending)] + ending
            yield Prompt(self.checked(ids))

    def _require_room(self, prompt: str) -> None:
        """Truncation would otherwise drop every text whole, and give them all one result."""
        limit = self._intake.ctx_len
        if prompt and (
            len(prompt) > limit * _MOST_CHARACTERS
            or len(self._encode(self.backend, [prompt])[0]) > limit
        ):
            raise PromptTooLong(
                f"the prompt alone is longer than the {limit} tokens that {self._info.name} "
                "takes, and leaves no room for a text; shorten it"
            )

    def _first(self, text: str) -> tuple[Any, int]:
        """The start of a pair's first text, and its whole length."""
        (encoding,) = self._encode(self.backend, [text], add_special=False)
        length = len(encoding)
        _keep(encoding, self._intake.ctx_len + 1, self._side)
        return encoding, length

    def _cut_pair(self, first: Any, first_length: int, text: str) -> Any:
        """The library joins each piece that it cuts from one text to each from the other.

        That is quadratic, so it gets only their starts, of which the longer is still the longer.
        """
        (second,) = self._encode(self.backend, [("", text)], add_special=False)
        _keep(second, self._intake.ctx_len + (len(second) >= first_length), self._side)
        with reported_as(RequestError, "ctx_len leaves no room for a text; raise it"):
            return self._cutting.post_process(first, second)

    def _prompted(self, text: Any, prompt: str) -> str | tuple[str, str] | None:
        most = self._kept(self._intake.ctx_len * _MOST_CHARACTERS)
        match text:
            case str():
                return prompt + text[most]
            case [str(first), str(second)]:
                return prompt + first[most], second[most]
        return None

    def _given_ids(self, ids: Any, prompt: str, truncate: bool) -> list[int]:
        ids = ids.tolist() if hasattr(ids, "tolist") else ids
        if not isinstance(ids, list | tuple) or not all(type(token) is int for token in ids):
            raise RequestError(f"expected a text, a pair of texts or token ids, not {brief(ids)}")
        if prompt:
            raise RequestError("token ids cannot take a prompt; give texts, or pass prompt=''")
        if not truncate:
            self._require_fit(len(ids), "")
        return self.checked(ids[self._kept(self._intake.ctx_len)])

    def _kept(self, count: int) -> slice:
        return slice(-count, None) if self._pooling.cuts_start else slice(count)

    def checked(self, ids: Sequence[int]) -> list[int]:
        checked = self._intake.read_ids(ids)
        while len(checked) > 1 and checked[-1] == self._pooling.pad_id:
            checked.pop()
        if self._info.pooling.counts_padding:
            self._refuse_padding(checked)
        return self._padded(self._ended(checked))

    def _refuse_padding(self, ids: list[int]) -> None:
        tokenizer = self._intake.tokenizer
        padding = (
            _USUAL_PADDING if tokenizer is None or tokenizer.pad_id is None else tokenizer.pad_id
        )
        if padding in ids:
            raise RequestError(
                f"the text holds the padding token (id {padding}), which this older export of "
                f"{self._info.name} would misread; export or compile the checkpoint again"
            )

    def _ended(self, ids: list[int]) -> list[int]:
        """CLIP is causal, so what follows the token that it pools can be left out."""
        if self._pooling.ends_at is None:
            return ids
        end = max(ids) if self._pooling.ends_at == "largest" else self._pooling.ends_at
        if end not in ids:
            raise RequestError(f"{self._info.name} pools a text at the token {end}; end it in that")
        return ids[: ids.index(end) + 1]

    def _padded(self, ids: list[int]) -> list[int]:
        length = self._pooling.padded_to or len(ids)
        if len(ids) >= length:
            return ids
        if length > self._intake.ctx_len:
            raise RequestError(
                f"{self._info.name} pads every text to {length} tokens; use ctx_len={length}"
            )
        padding = self._intake.tokenizer_for("padding a text").pad_id
        if padding is None:
            raise RequestError(
                f"the tokenizer has no pad_token, with which {self._info.name} fills a text to "
                f"{length} tokens; name it in tokenizer_config.json"
            )
        return ids + [padding] * (length - len(ids))

    def _require_fit(self, count: int, text: str | Sequence[str]) -> None:
        limit = self._intake.ctx_len
        characters = len(text) if isinstance(text, str) else max(map(len, text))
        unread = characters > limit * _MOST_CHARACTERS
        if count > limit or unread:
            size = f"{characters} characters" if unread else f"{count} tokens"
            larger = ", raise ctx_len" if limit < self._info.trained_context else ""
            raise PromptTooLong(
                f"the input has {size}, but {self._info.name} takes {limit} tokens; "
                f"shorten it{larger}, or ask for truncation (truncate)"
            )

    def _skipped(self, prompt: str) -> int:
        if not prompt or not self._pooling.skips_prompt or self._pooling.kind == "last":
            return 0
        if self._pooling.kind == "first":
            raise UnsupportedError(
                f"{self._info.name} would pool the first token after the prompt (cls pooling "
                "without include_prompt), which is not supported; pass prompt=''"
            )
        ids = self._encode(self.backend, [prompt])[0].ids
        special = self._intake.tokenizer_for("a prompt").special_ids.values()
        return len(ids) - (bool(ids) and ids[-1] in special)

    @staticmethod
    def _encode(
        backend: tokenizers.Tokenizer, given: list[Any], add_special: bool = True
    ) -> list[Any]:
        with reported_as(RequestError, "the text cannot be tokenised; is it valid Unicode?"):
            return list(backend.encode_batch_fast(given, add_special_tokens=add_special))

    @cached_property
    def backend(self) -> tokenizers.Tokenizer:
        backend = self._intake.tokenizer_for("a text").backend
        if self._pooling.lower_case:
            backend = _copy(backend)
            steps = [normalizers.Lowercase(), *filter(None, [backend.normalizer])]
            backend.normalizer = normalizers.Sequence(steps)
        return backend

    @cached_property
    def _cutting(self) -> tokenizers.Tokenizer:
        """Drops one end of a text, or of the longer of two, and keeps the special tokens."""
        backend = _copy(self.backend)
        with reported_as(RequestError, "ctx_len leaves no room for a text; raise it"):
            backend.enable_truncation(self._intake.ctx_len, direction=self._side)
        return backend


def _spans(skipped: int, second: int, length: int) -> list[Span]:
    """Pooling leaves out the first `skipped` tokens, and a pair's second text is at `second`."""
    return [
        Span(start, end, token_type=int(start >= second), pooled=start >= skipped)
        for start, end in pairwise(sorted({0, skipped, second, length}))
        if not skipped <= start < second
    ]


def _repeated(given: list[Any], prompt: str) -> int:
    return sum(len(prompt) if isinstance(parts, str) else len(parts[0]) for parts in given)


def _keep(encoding: Any, count: int, side: str) -> None:
    """An encoding holds on to what its last cut took off, so that is a single token."""
    encoding.truncate(count + 1, direction=side)
    encoding.truncate(count, direction=side)


def _copy(backend: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    return tokenizers.Tokenizer.from_str(backend.to_str())
