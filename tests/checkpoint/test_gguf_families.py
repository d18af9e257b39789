import io
import json

import gguf
import numpy as np
import pytest

import qiln
from qiln.checkpoint.gguf.reading import ARCHITECTURES, read_gguf
from qiln.cli import main
from tests.fixtures.make_draft_fixtures import HEADS
from tests.fixtures.make_gguf_fixtures import MODELS
from tests.fixtures.make_mmproj_fixtures import MODELS as SEEING_MODELS
from tests.fixtures.make_pooled_gguf_fixtures import POOLED, T5
from tests.support.gguf_files import (
    DRAFT_ARCHIVE,
    POOLED_ARCHIVE,
    PROMPT,
    SCORED,
    archived,
    converted,
    converted_pair,
    read_parts,
    write_gguf,
)
from tests.support.oracle import TOLERANCE, logit_error


@pytest.mark.parametrize("name", MODELS)
def test_a_converted_model_has_the_logits_of_its_original(tmp_path, name):
    want = np.load(io.BytesIO(archived()[f"{name}.npy"]))
    with qiln.LLM(converted(name, tmp_path), weights="exact", kv="float32", ctx_len=64) as llm:
        assert logit_error(llm.logits(PROMPT)[SCORED], want) <= TOLERANCE


def test_every_architecture_has_a_converted_model(tmp_path):
    paths = [converted(name, tmp_path) for name in MODELS]
    paths += [converted_pair(name, tmp_path)[0] for name in SEEING_MODELS]
    paths += [converted(name, tmp_path, DRAFT_ARCHIVE) for name in HEADS]
    paths += [converted(name, tmp_path, POOLED_ARCHIVE) for name in (*POOLED, *T5)]
    files = (read_gguf([path]) for path in paths)
    assert {file.metadata["general.architecture"] for file in files} == set(ARCHITECTURES)


@pytest.mark.parametrize("name", ["llama-fused", "qwen3_5_moe", "gpt_oss", "granitehybrid", "gpt2"])
def test_packed_weights_are_rearranged_as_floats_are(tmp_path, name):
    metadata, floats = read_parts(converted(name, tmp_path))
    kind, packed = gguf.GGMLQuantizationType.Q4_1, dict(floats)
    for key, values in floats.items():
        if values.dtype == np.float16 and values.shape[-1] % 32 == 0:
            packed[key] = gguf.quantize(values.astype(np.float32), kind), kind
            floats[key] = gguf.dequantize(*packed[key])
    paths = [
        write_gguf(tmp_path / f"{n}.gguf", metadata, t) for n, t in enumerate((packed, floats))
    ]
    got, want = (read_gguf([path]).tensors for path in paths)
    for key, tensor in got.items():
        assert np.array_equal(tensor.read(), want[key].read()), key
        if key.endswith(("q_proj.weight", "out_proj.weight", "_linear.weight", "c_attn.weight")):
            assert (tensor.transpose_of or tensor).packing or tensor.shape[-1] % 32, key


def test_inspect_counts_the_layers_and_state_of_a_hybrid(tmp_path, capsys):
    assert main(["inspect", str(converted("lfm2", tmp_path)), "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert (facts["layers"], facts["state_bytes_per_sequence"]) == (2, 2 * 64 * 4)
