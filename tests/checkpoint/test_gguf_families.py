import io

import numpy as np
import pytest

import qiln
from qiln.checkpoint.gguf.reading import ARCHITECTURES, read_gguf
from tests.fixtures.make_gguf_fixtures import MODELS
from tests.support.gguf_files import PROMPT, SCORED, archived, converted
from tests.support.oracle import TOLERANCE, logit_error


@pytest.mark.parametrize("name", MODELS)
def test_a_converted_model_has_the_logits_of_its_original(tmp_path, name):
    want = np.load(io.BytesIO(archived()[f"{name}.npy"]))
    with qiln.LLM(converted(name, tmp_path), weights="exact", kv="float32", ctx_len=64) as llm:
        assert logit_error(llm.logits(PROMPT)[SCORED], want) <= TOLERANCE


def test_every_architecture_has_a_converted_model(tmp_path):
    files = (read_gguf([converted(name, tmp_path)]) for name in MODELS)
    assert {file.metadata["general.architecture"] for file in files} == set(ARCHITECTURES)
