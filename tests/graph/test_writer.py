"""The export as other tools see it: its interface, its files, and stock ONNX Runtime."""

import tracemalloc
from dataclasses import replace

import numpy as np
import onnx
import pytest

from qiln.adapters.reader import read_adapter
from qiln.errors import AdapterError
from qiln.graph import ops
from qiln.graph.fields import rewrite
from qiln.graph.writer import data_file
from qiln.lora import Adapter, LoraPair
from qiln.tensor import Tensor
from tests.graph.graphs import StockSession, baked, graph_of, written
from tests.models.stepping import IDS
from tests.support.adapters import tiny_adapter
from tests.support.checkpoints import tiny_checkpoint
from tests.support.oracle import assert_logits_differ, assert_logits_match, reference_logits

TOKENS = ("INT64", ["batch_size", "seq_len"])
PER_ROW = ("INT64", ["batch_size", 1])
CACHES = ["past_key.0", "past_value.0", "past_key.1", "past_value.1"]


def interface(values):
    types = {value.name: value.type.tensor_type for value in values}
    return [
        (name, (onnx.TensorProto.DataType.Name(kind.elem_type), _dims(kind)))
        for name, kind in types.items()
    ]


def _dims(kind):
    return [dim.dim_param or dim.dim_value for dim in kind.shape.dim]


def adapter_at(site, inputs=64, outputs=64):
    return Adapter("digest", {site: LoraPair(np.ones((2, inputs)), np.ones((outputs, 2)), 1.0)})


@pytest.mark.parametrize("adapted", [False, True])
@pytest.mark.parametrize("form", ["plain", "slots", "cacheless"])
def test_names_and_shapes_are_those_that_the_card_expects(tmp_path, tiny_llama, form, adapted):
    graph = graph_of(tiny_llama, form)
    path = written(baked(graph, {"a": adapter_at("layers.0.q")} if adapted else {}), tmp_path)
    onnx.checker.check_model(path, full_check=True)
    model = onnx.load(path, load_external_data=False)

    cache = ("FLOAT", ["full_batch_size" if form == "slots" else "batch_size", 2, "ctx_len", 16])
    caches = [] if form == "cacheless" else CACHES
    assert interface(model.graph.input) == [
        ("input_ids", TOKENS),
        ("attention_mask" if form == "cacheless" else "position_ids", TOKENS),
        *((name, cache) for name in caches),
        *([("batch_index", PER_ROW)] if form == "slots" else []),
        *([("lora_ids", PER_ROW)] if adapted else []),
    ]
    assert interface(model.graph.output) == [
        ("logits", ("FLOAT", ["batch_size", 1, 300])),
        *((f"{name}_RetainedState", cache) for name in caches),
    ]


def test_each_block_op_is_a_call_to_a_function_of_standard_ops(tmp_path, tiny_llama):
    graph = graph_of(tiny_llama)
    model = onnx.load(written(graph, tmp_path), load_external_data=False)
    calls = [node.op_type for node in model.graph.node if node.domain == "qiln"]
    assert [call.partition("_")[0] for call in calls] == [type(op).__name__ for op in graph.ops]
    assert {node.domain for function in model.functions for node in function.node} == {""}
    assert [function.name for function in model.functions].count("Attention") == 1
    assert calls.count("Attention") == 2


def test_weights_keep_their_type_are_aligned_and_are_stored_once(tmp_path):
    folder = tiny_checkpoint(tmp_path / "checkpoint", "gpt2", dtype="bfloat16")
    graph = graph_of(folder)
    weights = onnx.load(written(graph, tmp_path), load_external_data=False).graph.initializer
    places = [onnx.external_data_helper.ExternalDataInfo(weight) for weight in weights]
    assert {weight.data_type for weight in weights} == {onnx.TensorProto.BFLOAT16}
    assert {place.location for place in places} == {"model.onnx.data"}
    assert all(place.offset % (4096 if place.length >= 4096 else 64) == 0 for place in places)
    assert sum(place.length for place in places) == 2 * graph.info.parameters


def test_writing_twice_gives_the_same_bytes(tmp_path_factory, tiny_gpt2):
    one, other = (written(graph_of(tiny_gpt2), tmp_path_factory.mktemp("out")) for _ in range(2))
    assert one.read_bytes() == other.read_bytes()
    assert data_file(one).read_bytes() == data_file(other).read_bytes()


def test_writing_holds_one_weight_at_a_time(tmp_path):
    def copied_when_read(leaf):
        return replace(leaf, read=lambda: leaf.read().copy()) if isinstance(leaf, Tensor) else leaf

    graph = graph_of(tiny_checkpoint(tmp_path / "checkpoint", intermediate_size=16384))
    graph = replace(graph, ops=rewrite(graph.ops, copied_when_read))
    tracemalloc.start()
    try:
        path = written(graph, tmp_path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    largest = 16384 * 64 * 4
    assert largest < peak < 2 * largest < data_file(path).stat().st_size / 2


@pytest.mark.parametrize("form", ["plain", "slots"])
@pytest.mark.parametrize("family", ["llama", "gpt2", "mpt"])
def test_padding_and_idle_rows_leave_live_slots_alone_up_to_full_context(tmp_path, family, form):
    folder = tiny_checkpoint(tmp_path / "checkpoint", family)
    session = StockSession(written(graph_of(folder, form), tmp_path), slots=3, ctx_len=16)
    slots = {"batch_index": [[2], [0], [1]]} if form == "slots" else {}
    one, other, idle = IDS[:16], IDS[20:36], (0, [])
    want_one, want_other = reference_logits(folder, one), reference_logits(folder, other)

    got = session.step([(0, one[:8]), idle, (0, other[:3])], 8, **slots)
    assert_logits_match(got[[0, 2]], [want_one[7], want_other[2]])
    got = session.step([(8, one[8:13]), idle, idle], 8, **slots)
    assert_logits_match(got[0], want_one[12])
    for step in range(3):
        rows = [(13 + step, [one[13 + step]]), idle, (3 + step, [other[3 + step]])]
        got = session.step(rows, 1, **slots)
        assert_logits_match(got[[0, 2]], [want_one[13 + step], want_other[3 + step]])
    assert all(np.isfinite(cache).all() for cache in session.caches.values())


@pytest.mark.parametrize("family", ["gemma2", "opt", "mpt"])
def test_the_cacheless_form_takes_rows_padded_on_the_left(tmp_path, family):
    folder = tiny_checkpoint(tmp_path / "checkpoint", family)
    session = StockSession(written(graph_of(folder, "cacheless"), tmp_path))
    lengths = [20, 11, 1]
    got = session.run(
        input_ids=[[5] * (20 - length) + IDS[:length] for length in lengths],
        attention_mask=[[0] * (20 - length) + [1] * length for length in lengths],
    )
    assert_logits_match(got, reference_logits(folder, IDS[:20])[np.array(lengths) - 1])


def test_lora_ids_choose_among_adapters_of_unequal_rank_and_targets(tmp_path, tiny_gpt2):
    folders = [
        tiny_adapter(tiny_gpt2, tmp_path / "a", r=5, target_modules=["c_attn", "wte"]),
        tiny_adapter(tiny_gpt2, tmp_path / "b", r=8, target_modules=["c_attn", "c_fc", "lm_head"]),
    ]
    graph = graph_of(tiny_gpt2)
    adapters = {folder.name: read_adapter(folder, graph.info) for folder in folders}
    session = StockSession(written(baked(graph, adapters), tmp_path), slots=3)
    got = session.step([(0, IDS[:9])] * 3, 12, lora_ids=[[2], [0], [1]])
    want = [
        reference_logits(tiny_gpt2, IDS[:9], each)[-1] for each in (folders[1], None, folders[0])
    ]
    for row in range(3):
        assert_logits_differ(want[row], want[row - 1])
        assert_logits_match(got[row], want[row])


def test_only_the_sites_that_an_adapter_changes_get_a_bank(tiny_llama):
    graph = baked(graph_of(tiny_llama), {"a": adapter_at("layers.1.out")})
    linears = [op for op in graph.ops if isinstance(op, ops.Linear)]
    assert [op.projection.site for op in linears if op.projection.lora] == ["layers.1.out"]


@pytest.mark.parametrize("adapter", [adapter_at("layers.9.q"), adapter_at("layers.0.q", inputs=32)])
def test_an_adapter_for_another_model_is_not_baked_in(tiny_llama, adapter):
    with pytest.raises(AdapterError, match="'stray' does not fit this model at layers"):
        baked(graph_of(tiny_llama), {"stray": adapter})
