"""Every release must open the exports and packages of the format versions before it."""

import json
from pathlib import Path

import numpy as np
import pytest

import qiln
from qiln.store.home import FORMAT_VERSION
from tests.support.oracle import assert_logits_match

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def released(request):
    folder = FIXTURES / f"format-{request.param}"
    return folder, json.loads((folder / "expected.json").read_text())


def check(llm, expected, weights):
    assert llm.tokenizer.encode(expected["prompt"]) == expected["ids"]
    want = np.array([expected["last_logits"][weights]], np.float32)
    assert_logits_match(llm.logits(expected["ids"])[-1:], want)
    if weights == "exact":
        sampling = qiln.Sampling(max_tokens=len(expected["greedy"]), ignore_eos=True)
        assert llm.generate([expected["prompt"]], sampling)[0].token_ids == expected["greedy"]


@pytest.mark.parametrize("weights", ["exact", "int8", "mxfp6", "int4"])
def test_a_released_package_runs(released, weights):
    folder, expected = released
    with qiln.LLM(folder / f"cpu-{weights}", threads=1) as llm:
        check(llm, expected, weights)


@pytest.mark.parametrize("target", ["cpu", "onnxruntime"])
def test_a_released_export_compiles(released, target):
    folder, expected = released
    with qiln.LLM(
        folder / "export", target=target, weights="exact", kv="float32", threads=1
    ) as llm:
        check(llm, expected, "exact")
