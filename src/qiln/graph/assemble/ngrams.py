"""Assembles the look-up of hashed n-grams."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count, takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qiln.errors import CheckpointError
from qiln.graph import ops
from qiln.graph.assemble.parts import Layer
from qiln.graph.weights import derived
from qiln.models.spec import NgramSpec
from qiln.tensor import DIGITS, Tensor, from_digits, take_rows

_SHARD_ROWS = 2**20  # the CPU target takes no matrix as long as a whole table


def embed_ngrams(block: Layer, spec: NgramSpec) -> str:
    parts, length, module = block.parts, spec.length, f"{block.module}.ple_embedding"

    def constants(name: str, size: int) -> tuple[int, ...]:
        return from_digits(parts.weights.take(f"{module}.{name}", (size, DIGITS)))

    multipliers = constants("layer_multipliers", length)
    sizes = constants("ngram_heads_vocab_sizes", spec.heads)
    offsets = constants("ngram_heads_offsets", spec.heads)
    shards = tuple(
        ops.Shard(replace(table, name=block.name(f"table.{index}.weight")))
        for index, table in enumerate(_shards(block, f"{module}.ngram_embedding", spec))
    )
    rows = sum(shard.table.shape[0] for shard in shards)
    inside = all(0 < size <= rows - offset for size, offset in zip(sizes, offsets, strict=True))
    if not inside or not all(0 < x * (parts.spec.vocab_size - 1) < 2**63 for x in multipliers):
        raise CheckpointError(
            f"the constants of {module} do not fit its table of {rows} rows or the vocabulary; "
            "the checkpoint is incomplete or damaged"
        )
    # A convolution whose column n has one tap, n tokens back, remembers the latest tokens.
    x = parts.add(ops.TokenNumber(block.name("token")))
    x = parts.add(ops.Repeat(block.name("tokens"), x, length))
    delays = np.eye(length, dtype=np.float32)[::-1].copy()
    taps = Tensor(block.name("latest.weight"), delays.shape, "float32", delays.copy)
    x = parts.add(ops.Convolve(block.name("latest"), x, taps, len(parts.states)))
    op = ops.EmbedNgrams(block.name("rows"), x, shards, spec.separator, multipliers, sizes, offsets)
    return parts.add(op)


def dilated_taps(block: Layer, spec: NgramSpec, channels: int) -> Tensor:
    """The stored taps lie an n-gram's length apart, so zeros go between them."""
    stored = block.tensor("convolved", "conv1d.weight", channels, 1, spec.kernel)
    shape = channels, (spec.kernel - 1) * spec.length + 1

    def spread(values: NDArray[Any]) -> NDArray[Any]:
        taps = np.zeros(shape, values.dtype)
        taps[:, :: spec.length] = values[:, 0]
        return taps

    return derived(stored, shape, spread)


def _shards(block: Layer, module: str, spec: NgramSpec) -> Iterator[Tensor]:
    weights = block.parts.weights
    keys = list(takewhile(weights.find, (f"{module}.shard_{index}.weight" for index in count())))
    for key in keys or [f"{module}.weight"]:
        found = weights.find(key)
        rows = found.shape[0] if found and found.shape else 0
        table = weights.take(key, (rows, spec.width // spec.heads))
        for start in range(0, rows, _SHARD_ROWS):
            yield take_rows(table, np.arange(start, min(start + _SHARD_ROWS, rows)))
