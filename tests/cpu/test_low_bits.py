"""GGUF's smallest types stay small on the CPU, against the `gguf` package's own arithmetic."""

import io
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind

from qiln import _native
from qiln.checkpoint.gguf.container import read_container
from qiln.errors import CheckpointError
from qiln.targets.cpu.compile.weights_file import WeightsFile
from qiln.tensor import Part, packed
from tests.cpu.native import ISAS, every_isa, pack, product
from tests.cpu.test_block_formats import assert_close, whole_numbers
from tests.support.gguf_files import random_blocks, write_gguf

SHAPE = 40, 512
FORMATS = {
    "TQ1_0": "ternary",
    "TQ2_0": "ternary",
    "Q2_K": "q2_k",
    "Q3_K": "q3_k",
    "IQ1_S": "iq1",
    "IQ1_M": "iq1",
    "IQ2_XXS": "iq2",
    "IQ2_XS": "iq2",
    "IQ2_S": "iq2",
    "IQ3_XXS": "iq3_xxs",
    "IQ3_S": "iq3_s",
    "IQ4_NL": "iq4_nl",
    "IQ4_XS": "iq4_xs",
}
every_type = pytest.mark.parametrize("name", FORMATS)


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    """For each type, a tensor and its values."""
    blocks = {name: (random_blocks(Kind[name], SHAPE), Kind[name]) for name in FORMATS}
    path = tmp_path_factory.mktemp("low") / "w.gguf"
    tensors = read_container([write_gguf(path, {"general.architecture": "llama"}, blocks)]).tensors
    return {name: (tensors[name], gguf.dequantize(*blocks[name])) for name in FORMATS}


def written(*tensors, terms=1):
    """A weights file's bytes, and each tensor's fields."""
    with ThreadPoolExecutor(1) as workers, io.BytesIO() as out:
        file = WeightsFile(out, workers)
        fields = [file.add_own_values(tensor, terms) for tensor in tensors]
        file.flush()
        return np.frombuffer(out.getvalue(), np.uint8).copy(), *fields


def multiplied(x, data, fields, isa):
    start = len(pack(np.zeros(SHAPE, "f4"), "float32"))  # of `data`, in the program
    matrix = {**fields, "offset": start + fields["offset"]}
    if book := fields.get("codebook"):
        matrix["codebook"] = {"offset": start + book.offset, "size": book.size}
    return product(x, data, matrix, SHAPE, isa)


@every_type
def test_values_are_exact_in_at_most_a_quarter_more_than_the_file(weights, name):
    tensor, want = weights[name]
    data, fields = written(tensor)
    assert fields["format"] == FORMATS[name]
    got, book = np.empty(SHAPE, np.float32), fields.get("codebook")
    _native.unpack(data[fields["offset"] :], fields["format"], got, book and data[: book.size])
    assert np.array_equal(got, want)
    span, size = gguf.GGML_QUANT_SIZES[Kind[name]]
    assert _native.packed_size(fields["format"], 32, 256) <= 1.25 * 32 * 256 // span * size


@every_isa
@every_type
def test_products_have_the_same_bits_in_any_batch_and_instruction_set(weights, name, isa):
    (tensor, values), rng = weights[name], np.random.default_rng(0)
    x = whole_numbers(rng, 9, SHAPE[1])
    x[:, 4::32] = x[:, 5::32] = 0  # beside the 127, so that no block is scaled down
    data, fields = written(tensor)
    assert_close(multiplied(x, data, fields, isa), x, values)
    x = rng.standard_normal(x.shape, "f4")
    x[1], x[2] = 1, np.sign(values[0])  # sums as large as they get
    want = multiplied(x, data, fields, "portable")
    for rows in (1, 2, 3, 9):
        assert np.array_equal(multiplied(x[:rows], data, fields, isa), want[:rows])


@pytest.mark.parametrize("name", ["TQ2_0", "Q2_K", "Q3_K", "IQ1_S", "IQ3_XXS", "IQ3_S"])
def test_a_head_keeps_its_format_with_finer_activations(weights, name):
    tensor, values = weights[name]
    x = np.random.default_rng(0).standard_normal((3, SHAPE[1]), "f4")
    data, fields = written(tensor, terms=2)
    assert fields["format"] == FORMATS[name]
    exact = x.astype("f8") @ values.T
    assert np.abs(multiplied(x, data, fields, ISAS[0]) - exact).max() < 1e-4 * np.abs(exact).max()


def test_matrices_share_a_codebook(weights):
    _, first, second = written(*[weights["IQ2_XS"][0]] * 2)
    assert first["codebook"] == second["codebook"] and first["offset"] != second["offset"]


def test_codes_that_lie_on_no_grid_get_no_codebook(weights, monkeypatch):
    notices = []
    monkeypatch.setattr("qiln.targets.cpu.compile.weights_file.warn", notices.append)
    codes = np.random.default_rng(0).integers(0, 6, SHAPE, np.uint8)
    packing = replace(weights["IQ2_S"][0].packing, codes=Part("uint8", 1, codes.__getitem__))
    assert written(packed("w", SHAPE, packing))[1] is None
    assert "rounded again" in notices[0]


@pytest.mark.parametrize("name", ["Q2_K", "IQ2_S"])
def test_factors_that_the_type_cannot_have_are_refused(weights, name):
    packing = weights[name][0].packing
    scale, factor = packing.scales
    wrong = replace(factor, read=lambda rows: factor.read(rows) + 16)
    with pytest.raises(CheckpointError, match="damaged"):
        written(packed("w", SHAPE, replace(packing, scales=(scale, wrong))))


@pytest.mark.parametrize("bit", [1, 8])
def test_codes_whose_parity_the_type_cannot_have_are_refused(weights, bit):
    packing = weights["IQ3_XXS"][0].packing
    codes = packing.codes.read(slice(None)).copy()
    codes[39, 511] ^= bit
    with pytest.raises(CheckpointError, match="damaged"):
        written(packed("w", SHAPE, replace(packing, codes=Part("uint8", 1, codes.__getitem__))))


def test_a_damaged_codebook_is_refused(weights):
    data, fields = written(weights["IQ1_S"][0])
    x, book = np.ones((1, SHAPE[1]), "f4"), fields["codebook"]
    for wrong in (None, type(book)(0, book.size - 4), type(book)(len(data) - 64, book.size)):
        with pytest.raises(ValueError, match="a codebook"):
            multiplied(x, data, {**fields, "codebook": wrong}, "portable")
    data[64] |= 8
    with pytest.raises(ValueError, match="cannot look up"):
        multiplied(x, data, fields, "portable")
    data[:64:16] = 100
    with pytest.raises(ValueError, match="cannot multiply"):
        multiplied(x, data, fields, "portable")
