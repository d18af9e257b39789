"""Whole models whose checkpoints are packed, from the checkpoint to the logits."""

import json
from dataclasses import replace
from itertools import cycle

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind

from qiln import LLM, export
from qiln.checkpoint.gguf.container import read_container
from qiln.checkpoint.weights import float_tensors
from qiln.errors import CheckpointError
from qiln.targets.cpu.program import PROGRAM_FILE
from qiln.tensor import Part, packed
from tests.support.checkpoints import tiny_checkpoint
from tests.support.gguf_files import random_blocks, write_gguf
from tests.support.packed import SCHEMES, random_packed

TOKENS = list(range(3, 73))


@pytest.fixture
def packed_model(tmp_path, monkeypatch):
    """A tiny checkpoint whose matrices are read as random packed ones, in these schemes in turn."""

    def make(family, schemes, change=lambda packing: packing, **config):
        def read(*arguments):
            tensors = float_tensors(*arguments)
            matrices = [key for key in sorted(tensors) if len(tensors[key].shape) == 2]
            for index, key in enumerate(matrices):
                shape = tensors[key].shape
                packing = random_packed(schemes[index % len(schemes)], shape, seed=index).packing
                tensors[key] = packed(key, shape, change(packing))
            return tensors

        monkeypatch.setattr("qiln.checkpoint.source.float_tensors", read)
        # The cache knows a checkpoint by its files, so no other test may have the same ones.
        return tiny_checkpoint(tmp_path / family, family, seed=7919, **config)

    return make


def logits_and_formats(folder, **options):
    with LLM(folder, **options) as llm:
        file = llm.package.folder / PROGRAM_FILE
        matrices = json.loads(file.read_text())["matrices"] if file.exists() else []
        return llm.logits(TOKENS), {matrix["format"] for matrix in matrices}


def distance(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def test_a_model_of_low_bit_types_keeps_them_through_its_export(packed_model, tmp_path):
    names = enumerate(cycle(["IQ2_XS", "IQ1_M", "Q2_K", "IQ3_XXS", "IQ3_S", "IQ4_XS"]))

    def from_gguf(packing):
        (index, name), (rows, columns) = next(names), packing.codes.read(slice(None)).shape
        pool = random_blocks(Kind[name], (16, columns), limit=0.5)
        tensors = {"w": (pool[np.random.default_rng(index).integers(0, 16, rows)], Kind[name])}
        path = write_gguf(tmp_path / f"{index}.gguf", {"general.architecture": "llama"}, tensors)
        return read_container([path]).tensors["w"].packing

    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 64}
    folder = export(packed_model("llama", ["Q4_0"], from_gguf, **sizes))
    exact, _ = logits_and_formats(folder, weights="exact", kv="float32")
    own, formats = logits_and_formats(folder, weights="checkpoint")
    assert formats >= {"iq1", "iq2", "q2_k", "iq3_xxs", "iq3_s", "iq4_xs"}
    assert distance(own, exact) < 0.1


def test_the_default_keeps_every_scheme_and_other_formats_can_be_chosen(packed_model):
    folder = packed_model("llama", list(SCHEMES), hidden_size=256, intermediate_size=300)
    exact, _ = logits_and_formats(folder, weights="exact", kv="float32")
    own, formats = logits_and_formats(folder)
    assert formats >= {"q4_0", "q4_1", "q4_k", "q5_k", "q6_k", "mxfp4", "zero32", "zero128"}
    assert distance(own, exact) < 0.1
    again, formats = logits_and_formats(folder, weights="int4")
    assert formats == {"int4", "int8"} and distance(again, exact) > 2 * distance(own, exact)
    for target in ("onnxruntime", "torch"):
        assert distance(logits_and_formats(folder, target=target)[0], exact) < 1e-3


def test_experts_with_orders_of_their_own_have_the_same_bits_alone_and_in_a_batch(packed_model):
    folder = packed_model("mixtral", ["GPTQ"], hidden_size=128, intermediate_size=160)
    exact, _ = logits_and_formats(folder, weights="exact", kv="float32")
    together, _ = logits_and_formats(folder)
    alone, _ = logits_and_formats(folder, prefill_chunk=1, max_batch=1)
    assert np.array_equal(alone, together)
    # A near tie in a router can go either way, and then moves a whole row.
    assert np.median([distance(*rows) for rows in zip(together, exact, strict=True)]) < 0.05


def test_a_scale_that_is_not_finite_is_reported(packed_model):
    def spoil(packing):
        (scales,) = packing.scales
        nan = Part("float16", scales.span, lambda rows: scales.read(rows) * np.float16("nan"))
        return replace(packing, scales=(nan,))

    with pytest.raises(CheckpointError, match="holds NaN"):
        LLM(packed_model("llama", ["Q4_0"], spoil))


def test_a_float_checkpoints_own_values_are_exact(odd_llama):
    with LLM(odd_llama, weights="checkpoint") as llm:
        assert llm.options.weights == "exact"
