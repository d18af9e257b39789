"""A damaged head is refused, or else gives probabilities of its labels."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load, save

import qiln
from qiln.adapters.head import WEIGHTS_FILE
from qiln.checkpoint.layout import HEAD_FILE
from tests.labels.conftest import encoder, teams  # noqa: F401
from tests.support.fuzz import fuzz, mutate_bytes, mutate_json


@pytest.mark.parametrize(("use", "rounds"), [("adapter", 100), ("model", 12)])
def test_a_changed_head(encoder, teams, tmp_path, use, rounds):  # noqa: F811
    folder = shutil.copytree(teams, tmp_path / "head")
    settings, weights = ((folder / name).read_bytes() for name in (HEAD_FILE, WEIGHTS_FILE))

    def damage(rng):
        files, how = {HEAD_FILE: settings, WEIGHTS_FILE: weights}, rng.random()
        if how < 0.4:
            files[HEAD_FILE] = json.dumps(mutate_json(rng, json.loads(settings))).encode()
        elif how < 0.8:
            arrays = load(weights)
            values = arrays.pop(name := rng.choice(sorted(arrays)))
            odd = [values.T, values[:0], values[..., 1:], values[None], values * np.nan]
            odd += [values[0], values.astype("f2"), values.astype("i4"), values + np.inf]
            files[WEIGHTS_FILE] = save({**arrays, name: np.array(rng.choice(odd), order="C")})
        else:
            name = rng.choice(list(files))
            files[name] = mutate_bytes(rng, files[name], within=300)
        for name, data in files.items():
            (folder / name).unlink()
            (folder / name).write_bytes(data)

    def attempt(rng):
        damage(rng)
        if use == "model":
            with qiln.LLM(folder, threads=1, offline=True) as alone:
                (result,) = alone.classify(["late parcel"])
        else:
            llm.load_adapter("head", folder)
            try:
                (result,) = llm.classify(["late parcel"], "head")
            finally:
                llm.unload_adapter("head")
        assert isinstance(result.label, str) and sum(result.probs) == pytest.approx(1, abs=1e-3)

    with qiln.LLM(encoder, threads=1) as llm:
        assert all(fuzz(attempt, rounds=rounds))
