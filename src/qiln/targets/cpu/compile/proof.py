"""Measures how far packed weights are from the float model, on samples that calibration lacks."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from qiln import _native
from qiln.info import ModelInfo
from qiln.prompt import Prompt
from qiln.runner import Chunk, Floats
from qiln.targets.cpu.compile.samples import Samples
from qiln.targets.cpu.compile.trial import TileRows, Trial, chunk_of

# A transcript is wrong wherever one token is, so it has half the room that a reply has.
# A few frames, at which CTC is torn between two letters, hold nearly all of its KL. So the doubt
# about a short recording's mean is as large as the mean, and its limit leaves room for that.
# A classifier's limit is that of a close call's probability moving by about 0.02.
LIMITS = {
    "kl": 0.02,
    "frame_kl": 0.05,
    "transcript_kl": 0.01,
    "close_call_kl": 0.001,
    "cosine_distance": 0.002,
}
KV_LIMIT = 0.0004  # the KL that q8 KV may add, to be the default
KV_PASSAGES = 2
MOST_LOGITS = 2**25  # with a large vocabulary, only the last rows of each passage are scored
WORST = 100.0  # counts for a row that is not finite
_RIVALS = 3  # the labels that may be in a close call
_ROWS_AT_ONCE = 4  # so that they stay in the processor's cache


@dataclass(frozen=True)
class Error:
    measure: str  # a key of LIMITS
    mean: float
    standard_error: float

    @property
    def too_large(self) -> bool:
        """A few rows can hold most of it, as when experts change places. So doubt counts too."""
        return self.mean + 2 * self.standard_error > LIMITS[self.measure]


@dataclass(frozen=True)
class Errors:
    """None where there is nothing to measure."""

    text: Error | None
    picture: Error | None
    exact_picture: Error | None  # with the float tower's rows, so this is the decoder's part
    both_halves: Error | None = None  # of an encoder-decoder, whose `text` has the float encoder
    samples: tuple[str, str] = ("text", "pictures")  # what `text` and `picture` are measured on

    @property
    def figures(self) -> dict[str, dict[str, Any]]:
        """As the package records them."""
        found = dict(zip(self.samples, (self.both_halves or self.text, self.picture), strict=True))
        return {sample: asdict(error) for sample, error in found.items() if error}

    @property
    def blame_main(self) -> bool:
        if self.text and self.both_halves and self.both_halves.too_large:
            return 2 * self.text.mean > self.both_halves.mean
        return any(each.too_large for each in (self.text, self.exact_picture) if each)

    @property
    def blame_tower(self) -> bool:
        whole = self.picture or self.both_halves
        return bool(whole and whole.too_large) and not self.blame_main


class Proof:
    """Making one runs the float model. It then measures any number of packed ones."""

    def __init__(self, floats: Trial, samples: Samples) -> None:
        self._info, self._samples = floats.info, samples
        self._rows = floats.see(samples.tiles)
        self._chunks = [self._chunk(prompt, self._rows) for prompt in samples.prompts]
        self._wanted = floats.step(self._info.main, self._chunks)
        self.q8_kv_error = self._q8_kv_error(floats)

    def measure(self, packed: Trial) -> Errors:
        info, errors = self._info, self._measure(packed)
        if info.speech is None:
            return errors
        if info.source or len(info.graphs) == 1:
            return replace(errors, samples=("speech", ""))
        return replace(errors, samples=("text" if info.generates else "decoding", "speech"))

    def _q8_kv_error(self, floats: Trial) -> Error | None:
        """In the float model, where no other rounding blurs it. None if it does not apply."""
        info = self._info
        if not (info.generates and info.main.kv) or info.source:
            return None
        count = min(KV_PASSAGES, len(self._samples.texts))
        found = replace(floats, kv="q8").step(info.main, self._chunks[:count])
        return _error("kl", _token_kl, self._wanted[:count], found)

    def _measure(self, packed: Trial) -> Errors:
        samples, count, wanted = self._samples, len(self._samples.texts), self._wanted
        rows, measure = packed.see(samples.tiles), _measure_of(self._info)
        again = [self._chunk(x, rows) for x in samples.prompts if x.source or x is samples.chat]
        found = packed.step(self._info.main, self._chunks + again)
        text = _error(*measure, wanted[:count], found[:count])
        if self._info.source:
            return Errors(text, None, None, _error(*measure, wanted, found[count:]))
        if not again:
            tower = (cast(list[Floats], [*each.values()]) for each in (self._rows, rows))
            return Errors(text, _error("cosine_distance", _cosine_distance, *tower), None)
        exact_picture, picture = (_error(*measure, wanted[-1:], [each]) for each in found[-2:])
        return Errors(text, picture, exact_picture)

    def _chunk(self, prompt: Prompt, rows: TileRows) -> Chunk:
        main = self._info.main
        scored = self._samples.answer_tokens if prompt.spans else len(prompt.tokens) - main.skip
        most = max(MOST_LOGITS // main.width // len(self._samples.prompts), 1)
        return chunk_of(prompt, rows, 1 if main.result == "pooled" else min(scored, most))


Doubles = NDArray[np.float64]
ByRow = Callable[[Floats, Floats], Doubles]


def _measure_of(info: ModelInfo) -> tuple[str, ByRow]:
    if info.speech and info.source:
        return "transcript_kl", _token_kl
    if info.generates:
        return "kl", _token_kl
    if info.speech and len(info.graphs) == 1:
        return "frame_kl", _token_kl
    if info.pooling.labels:
        return "close_call_kl", _close_call_kl
    return "cosine_distance", _cosine_distance


def _token_kl(wanted: Floats, found: Floats) -> Doubles:
    """In float32, since a vocabulary's exponentials in float64 cost as much as the model."""
    a, b = (x - _log_sums(x) for x in (wanted, found))
    rows: Doubles = (np.exp(a) * (a - b)).sum(axis=1, dtype=np.float64)
    return rows


def _log_sums(logits: Floats) -> Floats:
    sums = [_native.log_sum_exp(row) if np.isfinite(row).all() else math.nan for row in logits]
    return np.array(sums, np.float32)[:, None]


def _close_call_kl(wanted: Floats, found: Floats) -> Doubles:
    """The KL if two choices had been level, since a sure answer hides any error of its logits.

    It is the worse of two readings: a softmax, between any two of the likeliest labels, or a
    sigmoid for each label.
    """
    errors = found.astype(np.float64) - wanted
    likeliest = np.take_along_axis(errors, np.argsort(-wanted, kind="stable")[:, :_RIVALS], axis=1)
    between, each = (np.log(np.cosh(x / 2)) for x in (np.ptp(likeliest, axis=1), errors))
    worse: Doubles = np.maximum(between, each.mean(axis=1))
    return worse


def _cosine_distance(wanted: Floats, found: Floats) -> Doubles:
    a, b = wanted.astype(np.float64), found.astype(np.float64)
    a, b = (x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1e-30) for x in (a, b))
    distances: Doubles = ((a - b) ** 2).sum(axis=1) / 2
    return distances


def _error(
    measure: str, by_row: ByRow, wanted: Sequence[Floats], found: Sequence[Floats]
) -> Error | None:
    """Leaves out the rows on which the float model itself is not finite."""
    values: list[float] = []
    for a, b in zip(wanted, found, strict=True):
        for first in range(0, len(a), _ROWS_AT_ONCE):
            rows = slice(first, first + _ROWS_AT_ONCE)
            with np.errstate(all="ignore"):
                errors = np.fmin(by_row(a[rows], b[rows]), WORST)
            values += errors[np.isfinite(a[rows]).all(axis=1)].tolist()
    if not values:
        return None
    # Rounded, so that the last bits of a machine's logarithms do not reach the package.
    mean, spread = float(np.mean(values)), float(np.std(values)) / math.sqrt(len(values))
    return Error(measure, round(max(mean, 0.0), 6), round(spread, 6))
