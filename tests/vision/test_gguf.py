"""GGUF models with the mmproj files that llama.cpp's converter made of them."""

import io

import gguf
import numpy as np
import pytest

from qiln import LLM
from qiln.checkpoint.gguf.container import read_container
from qiln.checkpoint.gguf.mmproj.reading import PROJECTORS, with_mmproj
from qiln.checkpoint.gguf.reading import read_gguf
from tests.fixtures.make_mmproj_fixtures import LAST, MODELS, messages_for
from tests.support.gguf_files import (
    SEEING_ARCHIVE,
    archived,
    converted_pair,
    read_parts,
    write_gguf,
)
from tests.support.oracle import assert_logits_match


def assert_sees_as_the_original(path, name):
    want = np.load(io.BytesIO(archived(SEEING_ARCHIVE)[f"{name}.npy"]))
    with LLM(path, weights="exact", kv="float32", ctx_len=1024, threads=1) as llm:
        assert not llm.info.no_pictures
        assert_logits_match(llm.logits(messages_for(name))[-LAST:], want)


@pytest.mark.parametrize("name", MODELS)
def test_a_converted_pair_has_the_logits_of_its_original(tmp_path, name):
    assert_sees_as_the_original(converted_pair(name, tmp_path)[0], name)


def test_every_projector_type_has_a_converted_model(tmp_path):
    headers = (read_parts(converted_pair(name, tmp_path)[1])[0] for name in MODELS)
    kinds = {v[0] for each in headers for k, v in each.items() if k.endswith("projector_type")}
    assert kinds - {"gemma4ua"} == set(PROJECTORS)


def _swapped_mlps(metadata, tensors):
    swap = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
    return metadata, {".".join(swap.get(w, w) for w in k.split(".")): t for k, t in tensors.items()}


def _uncounted_layer(metadata, tensors):
    extra = {k.replace("blk.0", "blk.3"): t for k, t in tensors.items() if "blk.0" in k}
    return metadata, tensors | extra


def _from_mistrals_format(metadata, tensors):
    return metadata | {"clip.rope.freq_base": 1e4}, tensors


def _no_placeholder(metadata, tensors):
    tokens = metadata["tokenizer.ggml.tokens"][0]
    tokens[tokens.index("<image_soft_token>")] = "<unused>"
    return metadata, tensors


@pytest.mark.parametrize(
    ("name", "which", "change"),
    [
        ("qwen2_5_vl", 1, _swapped_mlps),
        ("lfm2_vl", 1, _uncounted_layer),
        ("mistral3", 1, _from_mistrals_format),
        ("gemma3", 0, _no_placeholder),
    ],
)
def test_files_that_were_converted_in_other_ways_read_alike(tmp_path, name, which, change):
    pair = converted_pair(name, tmp_path)
    write_gguf(pair[which], *change(*read_parts(pair[which])))
    assert_sees_as_the_original(pair[0], name)


@pytest.mark.parametrize("name", ["qwen2_5_vl", "mistral3"])
def test_packed_weights_stay_packed_and_are_rearranged_as_floats_are(tmp_path, name):
    model, mmproj = converted_pair(name, tmp_path)
    metadata, floats = read_parts(mmproj)
    kind, packed = gguf.GGMLQuantizationType.Q8_0, dict(floats)
    for key, values in floats.items():
        if values.ndim == 2 and values.shape[1] % 32 == 0:
            blocks = gguf.quantize(values.astype(np.float32), kind)
            packed[key], floats[key] = (blocks, kind), gguf.dequantize(blocks, kind)
    text = read_gguf([model])
    got, want = (
        with_mmproj(
            text, read_container([write_gguf(tmp_path / file, metadata, tensors)]), certain=True
        ).tensors
        for file, tensors in (("packed", packed), ("floats", floats))
    )
    for key in got.keys() - text.tensors.keys():
        shape = got[key].shape
        assert bool(got[key].packing) == (len(shape) == 2 and shape[1] % 32 == 0)
        assert np.array_equal(got[key].read(), want[key].read())
        if got[key].packing:
            rows = slice(shape[0] // 4, shape[0] - 9)
            assert np.array_equal(got[key].row_reader()(rows), want[key].read()[rows])
