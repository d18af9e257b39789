"""The way to read weights is measured once, and changes no result."""

import numpy as np

from qiln import _native
from qiln.runner import Chunk
from qiln.store.cache import using_cache
from qiln.targets.cpu.run import reading
from tests.cpu.native import ISAS


def test_a_clear_winner_is_chosen_and_remembered(tmp_path, monkeypatch):
    weights, timed, real = np.zeros(2**20, np.uint8), [], _native.time_readings
    usual = _native.usual_reading(ISAS[0])

    def time_readings(isa, weights, threads, part, ways):
        timed.append(real(isa, weights, threads, part, ways))
        return [(0.8 if threads == 1 else 0.98) if way == (2, 8192) else 1.0 for way in ways]

    monkeypatch.setattr(_native, "time_readings", time_readings)
    with using_cache(tmp_path):
        assert reading.fastest_reading(ISAS[0], weights, 1) == usual and not timed
        monkeypatch.setattr(reading, "LEAST_BYTES", 0)
        for _ in range(2):
            assert reading.fastest_reading(ISAS[0], weights, 1) == (2, 8192)
            assert reading.fastest_reading(ISAS[0], weights, 2) == usual
    assert len(timed) == 2 and min(timed[0]) > 0


def test_every_way_gives_the_same_bits(tiny_llama, open_runner):
    found = set()
    for way in reading.WAYS:
        runner = open_runner(tiny_llama, weights="q6", threads=1)
        runner.model.set_reading(*way)
        found.add(runner.step([Chunk([5, 60], 0, [0], wanted=2)]).logits.tobytes())
    assert len(found) == 1
