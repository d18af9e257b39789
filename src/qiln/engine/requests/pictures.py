"""From a conversation's text and its pictures to tokens, and the spans that the tower fills."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from typing import TYPE_CHECKING, Any

from qiln.chat.pictures import STAND_IN
from qiln.errors import RequestError
from qiln.info import VISION, PictureInfo
from qiln.media.families import family_of
from qiln.media.tiles import Piece, Rows, Tile
from qiln.prompt import Source, Span

if TYPE_CHECKING:
    from qiln.tokenizer.tokenizer import Tokenizer


@dataclass(frozen=True)
class _Typed:
    word: str


class PictureReader:
    def __init__(
        self, info: PictureInfo, tokenizer: "Tokenizer", most_pixels: int, ctx_len: int
    ) -> None:
        self._info, self._tokenizer = info, tokenizer
        self._most_pixels, self._ctx_len = most_pixels, ctx_len
        self._family, self._settings = family_of(info)
        self._placeholder = tokenizer.piece_of(info.placeholder) or self._family.MARKER
        # The template's marker first.
        self.words = tuple(dict.fromkeys((self._family.MARKER, self._placeholder)))

    def read(
        self, text: str, pictures: Sequence[Any], encode: Callable[[str], list[int]]
    ) -> tuple[list[int], list[Span]]:
        """It is tokenised whole, since the text around a picture can join its neighbours."""
        written: list[str] = []
        meanings: list[Rows | _Typed] = []  # of the placeholders in `written`, in their order
        for piece in self._pieces(text, pictures):
            if isinstance(piece, Rows):
                written.append(self._placeholder * piece.count)
                meanings += [piece] * piece.count
            elif isinstance(piece, _Typed):
                written.append(self._placeholder)
                meanings.append(piece)
            else:
                written.append(piece)
            if len(meanings) > self._ctx_len:
                break  # too long, as encoding will say; the other pictures need not be decoded
        ids = encode("".join(written))
        if ids.count(self._info.placeholder) != len(meanings):
            raise RequestError(
                f"the tokenizer or chat template does not keep {self._placeholder} for pictures "
                "alone; use the model's own"
            )
        return self._with_spans(ids, iter(meanings))

    def _pieces(self, text: str, pictures: Sequence[Any]) -> Iterator[Piece | _Typed]:
        first, *rest = STAND_IN.split(text)
        yield first
        shown = set()
        for kind, number, after in zip(rest[::3], map(int, rest[1::3]), rest[2::3], strict=True):
            if kind == "Typed":
                yield _Typed(self.words[number])
            else:
                around = self._family.IN_TEXT if kind == "InText" else self._family.MARKER
                opening, _, closing = around.partition(self._family.MARKER)
                yield from (opening, *self._arranged(pictures, number), closing)
                shown.add(number)
            yield after
        if len(shown) < len(pictures):
            raise RequestError(
                "the chat template leaves a picture out; give it in a user's message"
            )

    def _arranged(self, pictures: Sequence[Any], number: int) -> Sequence[Piece]:
        from qiln.media.pictures import open_picture

        if self._info.guessed:
            raise RequestError(
                "this model came without a preprocessor_config.json, so it cannot scale a picture "
                "itself; give it its processor's output, or compile a checkpoint that has the file"
            )
        try:
            picture = open_picture(pictures[number])
            return self._family.arrange(picture, self._settings, self._most_pixels)
        except RequestError as error:
            if len(pictures) == 1:
                raise
            raise RequestError(f"picture {number + 1} of {len(pictures)}: {error}") from None

    def _with_spans(
        self, ids: list[int], meanings: Iterator[Rows | _Typed]
    ) -> tuple[list[int], list[Span]]:
        tokens: list[int] = []
        spans: list[Span] = []
        sources: dict[Tile, Source] = {}
        lag = 0  # of the text's rotary positions behind its places
        for token in ids:
            meaning = next(meanings) if token == self._info.placeholder else None
            if isinstance(meaning, _Typed):
                for part in meaning.word[:1], meaning.word[1:]:  # apart, so that it stays text
                    tokens += self._tokenizer.encode(part, add_special=False)
                continue
            if meaning is not None and not (spans and len(tokens) < spans[-1].end):
                start, end, tile = len(tokens), len(tokens) + meaning.count, meaning.tile
                positions = None
                if meaning.positions is not None:
                    positions = meaning.positions + start - lag
                    lag = end - int(positions.max()) - 1
                if tile not in sources:
                    sources[tile] = source_of(tile)
                two_way = self._info.two_way
                spans.append(
                    Span(start, end, sources[tile], positions, two_way, first_row=meaning.first)
                )
            tokens.append(token)
        return tokens, spans


def source_of(tile: Tile) -> Source:
    digest = sha256(repr(tile.pixels.shape).encode() + tile.pixels.tobytes()).hexdigest()
    return Source(VISION, tile.patches, digest, partial(tile.inputs, tile.pixels))
