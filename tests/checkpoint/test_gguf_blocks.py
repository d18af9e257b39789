"""Block types, against the `gguf` package's own arithmetic."""

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind

from qiln.checkpoint.changes import joined
from qiln.checkpoint.gguf.container import read_container
from qiln.errors import UnsupportedError
from tests.support.gguf_files import random_blocks, write_gguf

KEPT = "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4"
LOOKED_UP = "IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S TQ1_0 TQ2_0 NVFP4"


def stored(tmp_path, shape, *names):
    blocks = [
        (random_blocks(Kind[name], shape, seed), Kind[name]) for seed, name in enumerate(names)
    ]
    tensors = {str(place): pair for place, pair in enumerate(blocks)}
    path = write_gguf(tmp_path / "w.gguf", {"general.architecture": "llama"}, tensors)
    return list(read_container([path]).tensors.values()), [gguf.dequantize(*b) for b in blocks]


@pytest.mark.parametrize("name", KEPT.split())
def test_values_are_kept_as_they_are(tmp_path, name):
    (tensor,), (want,) = stored(tmp_path, (2, 5, 512), name)
    assert np.array_equal(tensor.read(), want)
    assert np.array_equal(tensor.packing.expand(slice(3, 7)), want.reshape(10, -1)[3:7])
    assert tensor.packing.bits == int(next(filter(str.isdigit, name)))


@pytest.mark.parametrize("name", LOOKED_UP.split())
def test_rarer_types_keep_their_values_too(tmp_path, name):
    (tensor,), (want,) = stored(tmp_path, (5, 512), name)
    assert np.array_equal(tensor.read(), want)
    assert np.array_equal(tensor.packing.expand(slice(2, 4)), want[2:4])
    assert tensor.packing.bits <= 4


def test_one_bit_weights_are_their_scale_or_its_negative(tmp_path):
    """The `gguf` package has no arithmetic for them. This is ggml's dequantize_row_q1_0."""
    blocks = np.random.default_rng(0).integers(0, 256, (10, 18), np.uint8)
    scales = np.linspace(-1, 2, 10, dtype=np.float16)[:, None]
    blocks[:, :2] = scales.view(np.uint8)
    tensors = {"w": (blocks.reshape(5, -1), Kind.Q1_0)}
    path = write_gguf(tmp_path / "w.gguf", {"general.architecture": "llama"}, tensors)
    want = np.where(np.unpackbits(blocks[:, 2:], axis=1, bitorder="little"), scales, -scales)
    assert np.array_equal(read_container([path]).tensors["w"].read(), want.reshape(5, 256))


@pytest.mark.parametrize("second", ["Q4_K", "Q6_K"])
def test_joined_matrices_stay_packed_if_they_are_alike(tmp_path, second):
    tensors, values = stored(tmp_path, (5, 256), "Q4_K", second)
    both, want = joined(*tensors), np.concatenate(values)
    assert np.array_equal(both.read(), want)
    if second == "Q4_K":
        for rows in (slice(1, 3), slice(4, 7), slice(6, 10)):
            assert np.array_equal(both.packing.expand(rows), want[rows])


def test_a_type_without_a_reader_is_named(tmp_path):
    tensors = {"w": (np.zeros((1, 292), np.uint8), Kind.Q8_K)}
    with pytest.raises(UnsupportedError, match="w has the type Q8_K"):
        read_container([write_gguf(tmp_path / "w.gguf", {"general.architecture": "x"}, tensors)])
