"""The reader gives back what was written, and refuses everything else."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

from qiln.errors import PackageError, UnsupportedError
from qiln.graph import layout, ops
from qiln.graph.fields import leaves
from qiln.graph.reader import read_graph
from qiln.graph.verify import verify
from qiln.graph.writer import data_file
from qiln.lora import Adapter, LoraPair
from qiln.models import FAMILIES
from qiln.tensor import Tensor
from tests.graph.graphs import baked, graph_of, written
from tests.support.checkpoints import tiny_checkpoint
from tests.support.files import cut_in_half


def weights_of(graph):
    return [leaf for _, leaf in leaves(graph.ops) if isinstance(leaf, Tensor)]


def assert_same(got, want):
    assert got == want
    for one, other in zip(weights_of(got), weights_of(want), strict=True):
        assert one.read().dtype == other.read().dtype
        np.testing.assert_array_equal(one.as_float32(), other.as_float32())


def adapter_everywhere(graph):
    rng = np.random.default_rng(0)
    pairs = {
        site.name: LoraPair(rng.random((2, site.shape[1])), rng.random((site.shape[0], 2)), 0.3)
        for site in graph.info.sites
    }
    return Adapter("digest", pairs)


@pytest.mark.parametrize(("index", "family"), list(enumerate(FAMILIES)))
def test_every_family_passes_the_checker_and_reads_back_equal(tmp_path, index, family):
    dtype = ("bfloat16", "float32", "float16")[index % 3]
    form = ("plain", "slots", "cacheless")[index // 3 % 3]
    graph = graph_of(tiny_checkpoint(tmp_path / "checkpoint", family, dtype=dtype), form)
    if index % 2 == 0:
        graph = baked(graph, {"tuned": adapter_everywhere(graph)})
    path = written(graph, tmp_path)
    onnx.checker.check_model(path, full_check=True)
    assert_same(read_graph(path), graph)


@pytest.fixture
def path(tmp_path, tiny_llama):
    return written(graph_of(tiny_llama), tmp_path)


def edit(path, change):
    model = onnx.load(path, load_external_data=False)
    change(model)
    path.write_bytes(model.SerializeToString())


def set_entry(entries, key, value):
    next(entry for entry in entries if entry.key == key).value = value


def test_weights_are_mapped_and_not_copied(path):
    weight = weights_of(read_graph(path))[0]
    with data_file(path).open("r+b") as data:
        data.write(np.float32(123).tobytes())
    assert weight.read()[0, 0] == 123
    assert not weight.read().flags.writeable


def test_an_export_saved_again_as_one_file_reads_the_same(path):
    onnx.save(onnx.load(path), path.with_name("whole.onnx"))
    assert_same(read_graph(path.with_name("whole.onnx")), read_graph(path))


def test_a_file_from_another_exporter_is_refused_with_the_way_to_export_again(path):
    edit(path, lambda model: model.ClearField("metadata_props"))
    with pytest.raises(UnsupportedError, match=r"not an export of Qiln.*qiln export"):
        read_graph(path)


def change_a_body(model):
    next(
        node for each in model.functions for node in each.node if node.op_type == "Add"
    ).op_type = "Sub"


def move_weights(location):
    return lambda model: set_entry(model.graph.initializer[0].external_data, "location", location)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (change_a_body, "has been changed"),
        (lambda model: model.graph.node.pop(9), "has been changed"),
        (lambda model: set_entry(model.metadata_props, layout.FORMAT_KEY, "99"), "another release"),
        (lambda model: model.graph.initializer.pop(), "'head.weight' is missing"),
        (lambda model: model.graph.initializer[-1].dims.reverse(), r"shape \[64, 300\]"),
        (move_weights("../model.onnx.data"), "not in its folder"),
        (move_weights("gone.data"), "gone.data cannot be read"),
    ],
)
def test_an_edited_export_is_refused(path, change, message):
    edit(path, change)
    with pytest.raises(PackageError, match=message):
        read_graph(path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (cut_in_half, "is damaged"),
        (lambda path: path.write_bytes(b""), "not an ONNX file"),
        (lambda path: path.unlink(), "model.onnx cannot be read"),
        (lambda path: cut_in_half(data_file(path)), "cut short"),
        (lambda path: data_file(path).write_bytes(b""), "model.onnx.data is empty"),
    ],
)
def test_a_damaged_export_is_refused(path, damage, message):
    damage(path)
    with pytest.raises(PackageError, match=message):
        read_graph(path)


@pytest.mark.parametrize(
    ("kind", "fields", "message"),
    [
        (ops.Norm, {"x": "nowhere"}, "not defined"),
        (ops.Norm, {"size": 48}, "size that does not fit"),
        (ops.Rope, {"head_dim": 8}, "does not fit"),
        (ops.Attention, {"layer": 1}, "out of order"),
        (ops.Attention, {"heads": 8}, "does not fit its inputs"),
        (ops.Attention, {"window": 0}, "empty window"),
        (ops.Attention, {"alibi": ops.Alibi((0.5,))}, "slope for each head"),
        (ops.AddResidual, {"branch": "layers.0.k"}, "different widths"),
        (ops.Embed, {"site": "head"}, "does not fit its site"),
    ],
)
def test_the_verifier_names_an_op_that_does_not_fit(tiny_llama, kind, fields, message):
    graph = graph_of(tiny_llama)
    first = next(op for op in graph.ops if isinstance(op, kind))
    changed = tuple(replace(op, **fields) if op is first else op for op in graph.ops)
    with pytest.raises(ValueError, match=f"{kind.__name__} '{first.out}' .*{message}"):
        verify(replace(graph, ops=changed))
