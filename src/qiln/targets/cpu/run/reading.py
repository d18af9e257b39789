"""Finds how this machine reads weights fastest. It changes no result, and is measured once."""

import numpy as np
from numpy.typing import NDArray

from qiln import _native
from qiln.store.cache import Cache
from qiln.store.digests import digest_of
from qiln.store.disk import read_or_empty, try_write
from qiln.targets.cpu import machine

Reading = tuple[int, int]  # the streams that a thread reads side by side, and its lookahead in all

WAYS = ((1, 4096), (1, 8192), (2, 3072), (2, 8192), (4, 4096), (4, 8192), (8, 8192), (16, 16384))
LEAST_BYTES, MOST_BYTES = 2**27, 2**29  # fewer might stay in a processor's cache
PART_BYTES = 2**22  # for each thread, in one trial
ROUNDS = 9
LEAST_GAIN = 1.05  # over the usual way: a smaller one may be noise


def fastest_reading(isa: str, weights: NDArray[np.uint8], threads: int) -> Reading:
    usual = _native.usual_reading(isa)
    if len(weights) < LEAST_BYTES:
        return usual
    ways = list(dict.fromkeys([usual, *WAYS]))
    note = Cache().digests / f"reading-{digest_of([machine.processor(), isa, threads, ways])}"
    if (known := read_or_empty(note)) in map(str, range(len(ways))):
        return ways[int(known)]
    best = _measure(isa, weights[:MOST_BYTES], threads, ways)
    try_write(note, str(best))
    return ways[best]


def _measure(isa: str, weights: NDArray[np.uint8], threads: int, ways: list[Reading]) -> int:
    """The ways take turns, and are compared within each round, since a machine's load changes."""
    part = min(PART_BYTES * threads, len(weights) // 4)
    warming = ways[:1] * (len(weights) // part)  # so that no trial pays for mapping its part
    seconds = _native.time_readings(isa, weights, threads, part, warming + ways * ROUNDS)
    rounds = np.reshape(seconds[len(warming) :], (ROUNDS, len(ways)))
    gains = np.sort(rounds[:, :1] / rounds, axis=0)[ROUNDS // 3]  # what most rounds reach
    return int(gains.argmax()) if gains.max() >= LEAST_GAIN else 0
