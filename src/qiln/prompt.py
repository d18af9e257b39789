"""A prompt: tokens, and the spans of them that are more than plain text."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from qiln.errors import RequestError
from qiln.info import ENCODER, Input
from qiln.inputs import whole_number
from qiln.runner import BASE_MODEL, Chunk, Floats, SourceKv

_MAX_POSITION = 2**29


@dataclass(frozen=True, eq=False, repr=False)
class Source:
    """One run of another graph of the model. It makes a span's rows, or an encoder's memory."""

    graph: str
    length: int  # in that graph's tokens
    digest: str  # of all that decides its inputs
    inputs: Callable[[], Mapping[Input, NDArray[Any]]]  # called only when the graph is to run
    tokens: Sequence[int] = ()  # for an encoder that reads text

    @classmethod
    def of_text(cls, tokens: Sequence[int]) -> "Source":
        from hashlib import sha256

        digest = sha256(np.array(tokens, np.int64).data).hexdigest()
        return cls(ENCODER, len(tokens), digest, dict, list(tokens))

    @classmethod
    def of_rows(cls, inputs: Mapping[Input, NDArray[Any]]) -> "Source":
        """For an encoder whose rows are at hand."""
        from xxhash import xxh3_128_hexdigest

        digests = [xxh3_128_hexdigest(np.ascontiguousarray(x).data) for x in inputs.values()]
        return cls(ENCODER, len(inputs["rows"]), "".join(digests), lambda: inputs)

    def chunk(self, wanted: int, adapter: int = BASE_MODEL) -> Chunk:
        return Chunk(self.tokens or [0] * self.length, 0, [], adapter, wanted, inputs=self.inputs())


Made = Floats | SourceKv  # of a source: a span's rows, or an encoder's memory


@dataclass(frozen=True, eq=False, repr=False)
class Span:
    """The tokens from `start` up to `end`."""

    start: int
    end: int
    source: Source | None = None  # its rows take the place of the tokens' embeddings
    # What RoPE turns each token by. The text after the span goes on from the highest, plus one.
    # It is [tokens], or [tokens, axes] where RoPE has several.
    positions: Any = None
    two_way: bool = False  # each token sees the whole span, so no chunk may end inside it
    token_type: int = 0
    pooled: bool = True  # if not, it is left out of a mean or a maximum
    first_row: int = 0  # of the source's, which several spans may share out

    def __post_init__(self) -> None:
        start = whole_number("a span's start", self.start, RequestError, 0)
        count = whole_number("a span's end", self.end, RequestError, start + 1) - start
        whole_number("a span's token_type", self.token_type, RequestError, 0, 1)
        if self.positions is not None:
            positions = np.array(self.positions)  # a copy, so that the digest stays true
            if positions.ndim not in (1, 2) or len(positions) != count:
                raise RequestError(
                    f"a span of {count} tokens has {positions.size} positions; give one for each"
                )
            for extreme in (positions.min(), positions.max()):
                whole_number("a span's position", extreme.item(), RequestError, 0, _MAX_POSITION)
            object.__setattr__(self, "positions", positions)

    @property
    def inputs(self) -> list[Input]:
        """Those that a graph must declare, to take this span."""
        needs: dict[Input, bool] = {
            "rows": self.source is not None,
            "row_mask": self.source is not None,
            "rotary_positions": self.positions is not None,
            "visible_until": self.two_way,
            "token_type_ids": self.token_type != 0,
            "pool_from": not self.pooled,
        }
        return [name for name, needed in needs.items() if needed]


@dataclass(frozen=True, eq=False, repr=False)
class Prompt:
    tokens: Sequence[int]
    spans: Sequence[Span] = ()  # in order, and none overlapping another
    # It ends where a reply begins, and is not a text to be continued. SentencePiece puts a space
    # before the first word of a text, which is no part of a reply.
    starts_reply: bool = False
    source: Source | None = None  # what an encoder-decoder attends across to

    def __post_init__(self) -> None:
        spans = tuple(self.spans)
        object.__setattr__(self, "spans", spans)
        if not spans:
            return
        for before, after in pairwise(spans):
            if after.start < before.end:
                raise RequestError(
                    f"the span from token {after.start} begins before the previous one ends; "
                    "give spans in order, and without overlaps"
                )
        if spans[-1].end > len(self.tokens):
            raise RequestError(
                f"a span ends at token {spans[-1].end}, but the prompt has {len(self.tokens)}"
            )
        if sum(span.end - span.start for span in spans if not span.pooled) != self._pool_from:
            raise RequestError("only a prompt's first tokens can be left out of the pooling")

    @property
    def is_plain(self) -> bool:
        """Whether it is nothing but tokens."""
        return not self.spans and self.source is None

    @property
    def text_ids(self) -> Sequence[int]:
        """The tokens of the caller's text, which an encoder reads if there is one."""
        return (self.source.tokens if self.source else ()) or self.tokens

    @property
    def continued(self) -> Sequence[int]:
        """The tokens whose text the output goes on from."""
        return () if self.starts_reply else self.tokens

    def key(self, start: int, end: int) -> list[str]:
        """What these tokens' prefix key has besides them: a digest of each span that starts here.

        A key goes on from the one before it, so the span counts for all later tokens too. The
        source counts from the first.
        """
        return [digest for first, digest in self._digests if start <= first < end]

    def two_way_span_cut_by(self, end: int) -> Span | None:
        """The span, if any, that forbids a chunk to end there."""
        for span in self.spans:
            if span.two_way and span.start < end < span.end:
                return span
        return None

    @cached_property
    def longest_two_way(self) -> int:
        """The most tokens that must run in one chunk."""
        return max((span.end - span.start for span in self.spans if span.two_way), default=1)

    def complete(self, chunk: Chunk, made: Mapping[Source, Made]) -> Chunk:
        """Gives a chunk of its tokens all else that it needs."""
        inputs = self.inputs(chunk.start, chunk.start + len(chunk.tokens), made)
        source = cast(SourceKv, made[self.source]) if self.source else None
        return replace(chunk, inputs=inputs, source=source)

    def inputs(
        self, start: int, end: int, made: Mapping[Source, Made]
    ) -> dict[Input, NDArray[Any]]:
        """`Chunk.inputs` for these positions, which may lie past the prompt's end."""
        inputs: dict[Input, NDArray[Any]] = {}
        if self._pool_from:
            inputs["pool_from"] = np.array([self._pool_from])
        own = np.arange(start, end)
        for span in self.spans:
            if span.start >= end:
                break
            if span.positions is not None:
                usual = np.multiply.outer(own, np.ones_like(span.positions[0]))
                turns = inputs.setdefault("rotary_positions", usual)
                after = slice(max(span.end - start, 0), None)
                turns[after].T[:] = own[after] - span.end + span.positions.max() + 1
            if span.end <= start:
                continue
            first, last = max(span.start, start), min(span.end, end)
            here = slice(first - start, last - start)
            of_span = slice(first - span.start, last - span.start)
            if span.source is not None:
                rows = cast(Floats, made[span.source])[span.first_row :]
                if "rows" not in inputs:
                    inputs["rows"] = np.zeros((len(own), rows.shape[1]), np.float32)
                    inputs["row_mask"] = np.zeros_like(own)
                inputs["rows"][here], inputs["row_mask"][here] = rows[of_span], 1
            if span.positions is not None:
                inputs["rotary_positions"][here] = span.positions[of_span]
            if span.two_way:
                inputs.setdefault("visible_until", own.copy())[here] = span.end - 1
            if span.token_type:
                inputs.setdefault("token_type_ids", np.zeros_like(own))[here] = span.token_type
        return inputs

    @cached_property
    def _pool_from(self) -> int:
        return max((span.end for span in self.spans if not span.pooled), default=0)

    @cached_property
    def _digests(self) -> list[tuple[int, str]]:
        digests = [(0, f"source {self.source.digest}")] if self.source else []
        if not self.spans:
            return digests
        from hashlib import sha256  # which takes milliseconds to load

        for span in self.spans:
            # A two-way span's first page depends on the tokens of its later pages.
            seen = list(self.tokens[span.start : span.end]) if span.two_way else None
            source = span.source and (span.source.graph, span.source.digest, span.first_row)
            positions = None if span.positions is None else span.positions.tolist()
            facts = span.start, span.end, source, positions, seen, span.token_type, span.pooled
            digests.append((span.start, sha256(repr(facts).encode()).hexdigest()))
        return digests


@dataclass(frozen=True, eq=False, repr=False)
class GivenRows(Prompt):
    """For a graph that takes whole inputs and caches nothing, with rows that the caller has."""

    given: Mapping[Input, NDArray[Any]] = field(default_factory=dict)

    @classmethod
    def of(cls, given: Mapping[Input, NDArray[Any]]) -> "GivenRows":
        return cls([0] * len(given["rows"]), given=given)

    @classmethod
    def of_token(cls, token: int, row: Floats) -> "GivenRows":
        return cls([token], given={"rows": row[None], "row_mask": np.ones(1)})

    @property
    def is_plain(self) -> bool:
        return False

    def inputs(self, start: int, end: int, made: object) -> dict[Input, NDArray[Any]]:
        return {name: values[start:end] for name, values in self.given.items()}
