"""Packed weights: picking from them, and their way through an export."""

import numpy as np
import onnx
import pytest

from qiln import tensor
from qiln.errors import PackageError
from qiln.graph import layout
from qiln.graph.fields import leaves
from qiln.graph.reader import read_graph
from qiln.graph.writer import data_file
from tests.graph.graphs import StockSession, graph_of, written
from tests.support.checkpoints import tiny_checkpoint
from tests.support.packed import SCHEMES, expanded, random_packed, with_packed_weights


def graph_with(folder, **sizes):
    return graph_of(tiny_checkpoint(folder / "checkpoint", num_hidden_layers=2, **sizes))


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    """Every scheme, at widths that fill no byte and no block."""
    plain = graph_with(tmp_path_factory.mktemp("packed"), intermediate_size=299)
    return with_packed_weights(plain, list(SCHEMES))


def weights_of(graph):
    return [leaf for op in graph.ops for _, leaf in leaves(op) if isinstance(leaf, tensor.Tensor)]


@pytest.mark.parametrize("scheme", ["Q4_K", "GPTQ"])
def test_picking_keeps_a_weight_packed(scheme):
    rng = np.random.default_rng(0)
    stack = tensor.packed("stack", (3, 10, 300), random_packed(scheme, (30, 300)).packing)
    rows, columns = rng.permutation(10)[:7], rng.permutation(300)
    one = tensor.transposed(tensor.take_matrix(tensor.transposed(stack), 2))
    picked = tensor.permute_columns(tensor.take_rows(one, rows), columns)
    assert picked.packing is not None
    assert np.array_equal(picked.read(), stack.read()[2][rows][:, columns])


def test_mxfp4_equals_transformers():
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    rng = np.random.default_rng(0)
    blocks = rng.integers(0, 256, (2, 5, 3, 16), np.uint8)
    exponents = rng.integers(100, 140, (2, 5, 3), np.uint8)
    want = convert_moe_packed_tensors(torch.tensor(blocks), torch.tensor(exponents))
    ours = tensor.mxfp4("experts", (2, 5, 96), lambda: blocks, lambda: exponents)
    assert np.array_equal(tensor.transposed(ours).read(), want.float().numpy())


def test_an_export_reads_back_packed_with_the_same_values(graph, tmp_path):
    before, after = weights_of(graph), weights_of(read_graph(written(graph, tmp_path)))
    assert sum(weight.packing is not None for weight in after) >= len(SCHEMES)
    for one, other in zip(before, after, strict=True):
        assert (one.packing is None) == (other.packing is None)
        assert np.array_equal(one.read(), other.read())


def test_stock_onnx_runtime_expands_the_same_values(graph, tmp_path_factory):
    paths = [written(each, tmp_path_factory.mktemp("onnx")) for each in (graph, expanded(graph))]
    onnx.checker.check_model(paths[0], full_check=True)
    got, want = (StockSession(path).step([(0, [3, 1, 4, 1, 5])], 5) for path in paths)
    assert np.isfinite(want).all()
    np.testing.assert_allclose(got, want, rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("scheme", "bits"), [("Q4_K", 4.5), ("Q6_K", 6.5625), ("MXFP4", 4.25), ("AWQ", 4.156)]
)
def test_an_export_is_about_as_large_as_its_source(scheme, bits, tmp_path):
    plain = graph_with(tmp_path, hidden_size=512, intermediate_size=512, head_dim=128)
    size = data_file(written(with_packed_weights(plain, [scheme]), tmp_path)).stat().st_size
    assert size < 1.15 * plain.info.parameters * bits / 8


@pytest.mark.parametrize("setting", ["shape", "levels", "spans", "types", "operands"])
def test_parts_that_disagree_are_refused(graph, tmp_path, setting):
    path = written(graph, tmp_path)
    model = onnx.load(path, load_external_data=False)
    call = next(node for node in model.graph.node if node.op_type.startswith("Unpack"))
    attribute = next(each for each in call.attribute if each.name == setting)
    if attribute.ints:
        attribute.ints[-1] //= 2
    elif attribute.floats:
        del attribute.floats[8:]
    else:
        attribute.strings[-1] = b"float32"
    metadata = {entry.key: entry for entry in model.metadata_props}
    metadata[layout.DIGEST_KEY].value = layout.digest(model, metadata[layout.INFO_KEY].value)
    path.write_bytes(model.SerializeToString())
    with pytest.raises(PackageError, match="is inconsistent"):
        read_graph(path)
