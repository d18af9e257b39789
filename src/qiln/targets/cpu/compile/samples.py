"""What compiling runs through a model: passages, and a picture or speech if it takes those."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from qiln.errors import OptionError, QilnError
from qiln.info import VISION, ModelInfo, PictureInfo, SpeechInfo
from qiln.media.families import Family, family_of
from qiln.media.tiles import Piece, Rows, Tile
from qiln.prompt import GivenRows, Prompt, Source, Span
from qiln.targets.cpu.compile import drawings, passages, recordings, sounds
from qiln.tokenizer.opening import opening_ids, with_opening
from qiln.tokenizer.tokenizer import Tokenizer

MOST_PATCHES = 768  # or else one tile, of a tower whose inputs have one size
CALIBRATION_PATCHES = 384  # of those; more take longer, and make a tower no more exact
ANSWER_TOKENS = 96


@dataclass(frozen=True)
class Samples:
    texts: list[Prompt]
    tiles: list[Source] = field(default_factory=list)  # the tower's or the encoder's inputs
    chat: Prompt | None = None  # about the tiles, if the main graph takes their rows
    answer_tokens: int = 0  # at the chat's end

    @property
    def prompts(self) -> list[Prompt]:
        return [*self.texts, self.chat] if self.chat else self.texts


def for_calibration(info: ModelInfo, tokenizer: Tokenizer | None, text: str | None) -> Samples:
    if info.speech and not info.generates:
        if text is not None:
            raise OptionError(f"{info.name} reads no text to calibrate on; leave calibration out")
        return _of_speech(info, info.speech, "calibration")
    texts = list(map(Prompt, passages.passages(info, tokenizer, text)))
    if info.speech and not info.source:
        chat, blocks, _ = sounds.chat("calibration", info, info.speech, tokenizer)
        return Samples([*texts, chat], blocks)
    if info.source is not None:
        return _with_sources(info, tokenizer, texts, "calibration")
    if info.pictures is None:
        return Samples(texts)
    tiles = _tiles(_arranged(drawings.FOR_CALIBRATION, info, info.pictures))
    merge, share = info.graph(VISION).merge, CALIBRATION_PATCHES // len(tiles)
    return Samples(texts, [_thinned(tile, share, merge) for tile in tiles])


def held_out(info: ModelInfo, tokenizer: Tokenizer | None) -> Samples:
    if info.speech and not info.generates:
        return _of_speech(info, info.speech, "held_out")
    texts = list(map(Prompt, passages.held_out(info, tokenizer)))
    if info.speech and not info.source:
        heard, blocks, reply = sounds.chat("held_out", info, info.speech, tokenizer)
        return Samples(texts, blocks, heard, reply)
    if info.source is not None:
        return _with_sources(info, tokenizer, texts, "held_out")
    if info.pictures is None:
        return Samples(texts)
    drawing, (family, _) = drawings.HELD_OUT, family_of(info.pictures)
    pieces = _arranged(drawing, info, info.pictures)
    sources = {
        tile: Source(VISION, tile.patches, "", partial(tile.inputs, tile.pixels))
        for tile in _tiles(pieces)
    }
    if not (info.generates and tokenizer):
        return Samples(texts, list(sources.values()))
    before, after = _around_picture(tokenizer, family, drawings.QUESTION)
    opening = with_opening(opening_ids(tokenizer), tokenizer.encode(before, add_special=False))
    asked = _prompt(opening, [*pieces, after], sources, info.pictures, tokenizer)
    answer = tokenizer.encode(drawing.answer, add_special=False)[:ANSWER_TOKENS]
    tokens = [token % info.vocab_size for token in (*asked.tokens, *answer)]
    chat = replace(asked, tokens=tokens) if len(tokens) <= info.trained_context else None
    return Samples(texts, list(sources.values()), chat, len(answer))


def _of_speech(info: ModelInfo, speech: SpeechInfo, part: str) -> Samples:
    inputs = sounds.encoder_inputs(part, info, speech)
    if len(info.graphs) == 1:
        return Samples([GivenRows.of(inputs)])
    return Samples(sounds.transducer_steps(part, info), [Source.of_rows(inputs)])


def _with_sources(
    info: ModelInfo, tokenizer: Tokenizer | None, texts: list[Prompt], part: str
) -> Samples:
    assert info.source is not None
    if info.speech is None:  # the decoder repeats what the encoder has read
        start = info.source.start
        prompts = [Prompt([*start, *x.tokens[:-1]], source=Source.of_text(x.tokens)) for x in texts]
    else:
        prompts = [recordings.spoken(part, info, info.speech, tokenizer)]
        if part == "calibration" or tokenizer is None:  # one recording has few words
            prompts += [replace(text, source=prompts[0].source) for text in texts]
    return Samples(prompts, list(dict.fromkeys(each.source for each in prompts if each.source)))


def _around_picture(tokenizer: Tokenizer, family: Family, question: str) -> tuple[str, str]:
    text = family.IN_TEXT + question
    with suppress(QilnError):
        # Some templates print the date, and a package must not depend on it.
        chat = tokenizer.render_chat([{"role": "user", "content": text}], strftime_now=lambda _: "")
        text = chat if text in chat else text
    before, _, after = text.partition(family.MARKER)
    return before, after


def _prompt(
    opening: list[int],
    pieces: Sequence[Piece],
    sources: dict[Tile, Source],
    info: PictureInfo,
    tokenizer: Tokenizer,
) -> Prompt:
    tokens, spans, lag = list(opening), [], 0  # of the text's rotary positions behind its places
    for piece in pieces:
        if isinstance(piece, str):
            tokens += tokenizer.encode(piece, add_special=False)
            continue
        start, end, positions = len(tokens), len(tokens) + piece.count, None
        if piece.positions is not None:
            positions = piece.positions + start - lag
            lag = end - int(positions.max()) - 1
        source = sources[piece.tile]
        spans.append(Span(start, end, source, positions, info.two_way, first_row=piece.first))
        tokens += [info.placeholder] * piece.count
    return Prompt(tokens, spans)


def _arranged(drawing: drawings.Drawing, info: ModelInfo, pictures: PictureInfo) -> Sequence[Piece]:
    (family, settings), picture = family_of(pictures), drawing.draw()
    pixels = min(MOST_PATCHES, info.graph(VISION).length or MOST_PATCHES) * pictures.patch_pixels
    pieces = family.arrange(picture, settings, pixels or drawings.SIDE**2)
    too_many = not pixels and sum(tile.patches for tile in _tiles(pieces)) > MOST_PATCHES
    return family.arrange(picture, settings, 1) if too_many else pieces


def _tiles(pieces: Sequence[Piece]) -> list[Tile]:
    return list(dict.fromkeys(each.tile for each in pieces if isinstance(each, Rows)))


def _thinned(tile: Tile, most: int, merge: int) -> Source:
    """A scattering of the runs that make one row each. The first may hold a class token."""
    others = 1 + np.random.RandomState(0).permutation(tile.patches // merge - 1)
    runs = np.sort([0, *others[: max(most // merge - 1, 0)]])
    patches = np.add.outer(runs * merge, np.arange(merge)).ravel()
    inputs = {name: values[patches] for name, values in tile.inputs(tile.pixels).items()}
    return Source(VISION, len(patches), "", lambda: inputs)
