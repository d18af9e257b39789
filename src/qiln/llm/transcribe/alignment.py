"""The times of words, from where a decoder's cross-attention looks as it writes them."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from qiln.llm.transcribe.results import Word, is_unspaced
from qiln.runner import Floats
from qiln.tokenizer.tokenizer import Tokenizer

_MEDIAN_WIDTH = 7
_OPENING = "\"'\u201c\u00a1\u00bf([{-\u00ab\u300c"


def first_frames(weights: Floats) -> list[int]:
    """For weights of [tokens, heads, frames]: the frame at which each token's attention arrives."""
    total = np.zeros((len(weights), weights.shape[2]))
    for head in weights.transpose(1, 0, 2):
        spread = head.std(axis=0)
        total += _median_filtered((head - head.mean(axis=0)) / np.where(spread > 0, spread, 1))
    return _warp(-total / weights.shape[1])


def timed_words(
    tokens: Sequence[int], times: Sequence[float], logprobs: Sequence[float], tokenizer: Tokenizer
) -> tuple[Word, ...]:
    """Token i lasts from times[i] to times[i + 1]. Punctuation belongs to its word."""
    starts, texts, first = list[int](), list[str](), 0
    for place in range(len(tokens)):
        piece = tokenizer.decode(tokens[first : place + 1])
        if piece.endswith("\ufffd") and place + 1 < len(tokens) and place - first < 8:
            continue  # a character goes on in the next token
        if not texts or starts_word(texts[-1], piece):
            starts.append(first)
            texts.append("")
        texts[-1] += piece
        first = place + 1
    return tuple(
        Word(times[a], times[b], text.strip(), sum(map(math.exp, logprobs[a:b])) / (b - a))
        for a, b, text in zip(starts, [*starts[1:], len(tokens)], texts, strict=False)
        if text.strip()
    )


def starts_word(before: str, piece: str) -> bool:
    if not before.strip().strip(_OPENING) or not piece:
        return False
    unspaced = is_unspaced(piece[0]) or is_unspaced(before[-1])
    return piece[0].isspace() or (unspaced and (piece[0].isalnum() or piece[0] == "\u300c"))


def _median_filtered(rows: Floats) -> Floats:
    half, width = _MEDIAN_WIDTH // 2, rows.shape[1]
    if width <= half:
        return rows
    padded = np.pad(rows, ((0, 0), (half, half)), "reflect")
    values = [padded[:, shift : shift + width] for shift in range(_MEDIAN_WIDTH)]
    for _ in range(half + 1):  # passes of a bubble sort, which is many times faster than np.median
        largest = values.pop()
        for place, each in enumerate(values):
            values[place], largest = np.minimum(each, largest), np.maximum(each, largest)
    return largest


def _warp(costs: NDArray[np.float64]) -> list[int]:
    """Dynamic time warping: the column at which the cheapest path enters each row."""
    sums = costs.cumsum(axis=1)
    entering = np.full_like(costs, np.inf)  # to enter there, less the row's sum up to there
    entering[0, 0] = 0
    reaching = np.empty_like(costs)
    for row in range(len(costs)):
        if row:
            above = reaching[row - 1]
            entering[row] = np.minimum(above, np.r_[np.inf, above[:-1]]) - sums[row] + costs[row]
        reaching[row] = sums[row] + np.minimum.accumulate(entering[row])
    columns, column = [], costs.shape[1] - 1
    for row in reversed(range(len(costs))):
        column = int(entering[row, : column + 1].argmin())
        columns.append(column)
        if row and column and reaching[row - 1, column - 1] < reaching[row - 1, column]:
            column -= 1
    return columns[::-1]
