"""A damaged adapter is refused, or else read into pairs that fit the model."""

import math
import shutil

import numpy as np
import pytest

from qiln.adapters.reader import AdapterTensors, fetch_adapter, read_adapter
from qiln.errors import AdapterError
from tests.support.adapters import info_of, tiny_adapter
from tests.support.checkpoints import tiny_checkpoint
from tests.support.fuzz import fuzz, mutate_bytes, mutate_json


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzz-adapter")
    base = tiny_checkpoint(folder / "base", "mixtral", tokenizer=False)
    adapter = tiny_adapter(
        base,
        folder / "adapter",
        target_modules=["q_proj", "lm_head"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
        rank_pattern={"q_proj": 2},
        alpha_pattern={"lm_head": 3},
    )
    return adapter, info_of(base)


def read_and_check(source, info, rng):
    adapter = read_adapter(source, info, drop_missing_layers=rng.random() < 0.3)
    by_name = {site.name: site for site in info.sites}
    assert adapter.pairs
    for name, pair in adapter.pairs.items():
        outputs = sum(stop - start for start, stop in by_name[name].rows)
        assert (pair.b.shape, pair.a.shape[1]) == ((outputs, len(pair.a)), by_name[name].inputs)
        assert math.isfinite(pair.scale) and np.isfinite(pair.a).all() and np.isfinite(pair.b).all()


def test_settings(sample):
    saved, info = fetch_adapter(sample[0]), sample[1]

    def attempt(rng):
        read_and_check(AdapterTensors(mutate_json(rng, saved.config), saved.tensors), info, rng)

    assert all(fuzz(attempt, rounds=400, refusals=(AdapterError,)))


def test_tensor_names_and_shapes(sample):
    saved, info = fetch_adapter(sample[0]), sample[1]

    def attempt(rng):
        tensors = dict(saved.tensors)
        name = rng.choice(sorted(tensors))
        values = tensors.pop(name)
        if rng.random() < 0.5:
            name = mutate_bytes(rng, name.encode()).decode(errors="replace")
        odd = [values.T, values[:0], values[1:], values[0], values[None], values.astype(">f4")]
        odd += [values.astype(kind) for kind in ("f2", "f8", "i4", "c8", "?", "O")]
        tensors[name] = rng.choice([values, *odd])
        read_and_check(AdapterTensors(saved.config, tensors), info, rng)

    assert all(fuzz(attempt, rounds=300, refusals=(AdapterError,)))


def test_files(sample, tmp_path):
    folder = shutil.copytree(sample[0], tmp_path / "adapter")
    originals = {path: path.read_bytes() for path in sorted(folder.glob("adapter_*"))}

    def attempt(rng):
        damaged = rng.choice(list(originals))
        for path, data in originals.items():
            path.unlink()
            path.write_bytes(mutate_bytes(rng, data, within=4000) if path == damaged else data)
        read_and_check(folder, sample[1], rng)

    assert all(fuzz(attempt, rounds=200, refusals=(AdapterError,)))
