"""The lowered graph in float16, its data files, and proof that the stand-in is strict."""

import shutil
from dataclasses import replace

import numpy as np
import onnx
import onnx.inliner
import onnxruntime
import pytest

import qiln
from qiln.errors import UnsupportedError
from qiln.graph import ops
from qiln.graph.dialect import Dialect
from qiln.pipeline import recipe_for
from qiln.targets.qaic import lowering
from qiln.targets.qaic.custom_ops import NORM_DOMAIN
from qiln.targets.qaic.refusals import require_lowerable
from tests.support.checkpoints import tiny_checkpoint, tiny_model
from tests.support.oracle import logit_error, reference_logits
from tests.support.qaic.graph_rules import Refusal, check_graph, emulate_device
from tests.targets.platforms import FLOAT16_TOLERANCE, random_ids


def lowered(graph, folder, ctx_len=32):
    return lowering.write_lowered(graph, ctx_len, folder, [17])[17]


def in_float16(model):
    """Every float32 tensor and cast becomes float16, as the vendor's compiler makes them."""
    model = onnx.inliner.inline_local_functions(model)
    tensors = list(model.graph.initializer)
    for node in model.graph.node:
        for each in node.attribute:
            if each.name == "value_float":
                value = onnx.numpy_helper.from_array(np.array(each.f, np.float16))
                each.CopyFrom(onnx.helper.make_attribute("value", value))
            elif each.name == "to" and each.i == onnx.TensorProto.FLOAT:
                each.i = onnx.TensorProto.FLOAT16
            elif each.HasField("t"):
                tensors.append(each.t)
    for tensor in tensors:
        if tensor.data_type == onnx.TensorProto.FLOAT:
            narrow = onnx.numpy_helper.to_array(tensor).astype(np.float16)
            tensor.CopyFrom(onnx.numpy_helper.from_array(narrow, tensor.name))
    for value in [*model.graph.input, *model.graph.output]:
        if value.type.tensor_type.elem_type == onnx.TensorProto.FLOAT:
            value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    return model


@pytest.mark.parametrize(
    ("family", "config"), [("llama", {}), ("falcon", {"alibi": True})], ids=["rope", "alibi"]
)
def test_float16_holds_far_positions_and_a_row_of_padding(family, config, tmp_path):
    """Past 2,048, float16 cannot tell one position from the next."""
    from onnx.reference import ReferenceEvaluator

    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 4096}
    folder = tiny_checkpoint(tmp_path / "model", family, tokenizer=False, **sizes, **config)
    ids, path = random_ids(2100), lowered(recipe_for(folder).model.graph(), tmp_path, ctx_len=2104)
    model = onnx.load(path)
    emulate_device(model, mxfp6=False)
    wide = onnxruntime.InferenceSession(model.SerializeToString())
    shapes = {x.name: (1, x.shape[1], 2104, x.shape[3]) for x in wide.get_inputs()[2:]}
    caches = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    _, *filled = wide.run(None, {"input_ids": [ids], "position_ids": [range(2100)], **caches})

    last = {"input_ids": np.array([ids[-1:], [0]]), "position_ids": np.array([[2099], [-1]])}
    caches = {
        name: x.astype(np.float16).repeat(2, 0) for name, x in zip(shapes, filled, strict=True)
    }
    with np.errstate(invalid="ignore"):  # the rows that the device skips
        logits, *states = ReferenceEvaluator(in_float16(model)).run(None, last | caches)
    assert logits.dtype == np.float16
    assert logit_error(logits[0], reference_logits(folder, ids)[-1:]) < FLOAT16_TOLERANCE
    assert all(np.isfinite(each).all() for each in (logits, *states))


@pytest.mark.parametrize("family", ["gemma2", "gemma3_text", "gemma4_text"])
def test_a_residual_beyond_float16_gives_the_right_logits(family, tmp_path, monkeypatch):
    import torch
    from onnx.reference import ReferenceEvaluator
    from onnx.reference.op_run import OpRun

    class CustomRMSNorm(OpRun):
        """Its squares are not float16, or no model's first token could be run."""

        op_domain = NORM_DOMAIN

        def _run(self, x, gain, epsilon):
            wide = x.astype(np.float32)
            return (
                (wide / np.sqrt((wide**2).mean(-1, keepdims=True) + epsilon) * gain).astype(
                    x.dtype
                ),
            )

    def on_the_card():
        model = onnx.load(lowered(recipe_for(folder).model.graph(), tmp_path))
        emulate_device(model, mxfp6=False)
        model.functions.remove(next(f for f in model.functions if f.name == "CustomRMSNorm"))
        sizes = {x.name: x.type.tensor_type.shape.dim for x in model.graph.input[2:]}
        feed = {
            name: np.zeros((1, dims[1].dim_value, 32, dims[3].dim_value), np.float16)
            for name, dims in sizes.items()
        }
        feed |= {"input_ids": np.array([ids]), "position_ids": np.array([range(len(ids))])}
        with np.errstate(all="ignore"):
            return ReferenceEvaluator(in_float16(model), new_ops=[CustomRMSNorm]).run(None, feed)[
                0
            ][0]

    model, ids, folder = tiny_model(family), random_ids(12), tmp_path / "model"
    with torch.no_grad():
        for layer in model.model.layers[-2:]:
            layer.post_attention_layernorm.weight *= 16000
            layer.post_feedforward_layernorm.weight *= 16000
            if family == "gemma4_text":  # the one matrix that reads the residual with no norm
                layer.per_layer_input_gate.weight /= 1000
        inputs = model(torch.tensor([ids]), output_hidden_states=True).hidden_states
    assert max(each.abs().max() for each in inputs) > 65504
    model.save_pretrained(folder)
    assert logit_error(on_the_card(), reference_logits(folder, ids)[-1:]) < FLOAT16_TOLERANCE
    monkeypatch.setattr(lowering, "with_headroom", lambda graph: graph)
    assert not np.isfinite(on_the_card()).all()


@pytest.fixture
def graph_with_a_huge_weight(tiny_llama):
    graph = recipe_for(tiny_llama, continuous_batching=True).model.graph()
    embed, *rest = graph.ops
    huge = replace(embed.table, read=lambda: np.full(embed.table.shape, -1e9, np.float32))
    return replace(graph, ops=(replace(embed, table=huge, scale=1e6), *rest))


def test_constants_are_clipped_and_data_files_split(
    graph_with_a_huge_weight, tmp_path, monkeypatch
):
    monkeypatch.setattr(lowering, "DATA_FILE_BYTES", 100_000)
    model = check_graph(lowered(graph_with_a_huge_weight, tmp_path), opset=17)
    assert onnx.numpy_helper.to_array(model.graph.initializer[0]).max() == -65504
    sizes = [each.stat().st_size for each in tmp_path.glob("model_*.onnx.data")]
    assert len(sizes) > 2 and max(sizes) < 100_000 + 4096


@pytest.mark.parametrize(
    ("hook", "complaint"),
    [("literal", "overflows float16"), ("cache_write", "ScatterND")],
)
def test_the_stand_in_refuses_a_graph_that_is_not_fully_lowered(
    hook, complaint, graph_with_a_huge_weight, tmp_path, monkeypatch
):
    monkeypatch.setattr(lowering.CardDialect, hook, getattr(Dialect, hook))
    with pytest.raises(Refusal, match=complaint):
        check_graph(lowered(graph_with_a_huge_weight, tmp_path), opset=17)


def test_what_cannot_be_lowered_is_refused_by_name(graph_with_a_huge_weight, tmp_path, monkeypatch):
    graph = graph_with_a_huge_weight
    novel = type("Novel", (ops.Op,), {})("x")
    with pytest.raises(UnsupportedError, match="op Novel, which the qaic target lacks"):
        require_lowerable(replace(graph, ops=(novel,)))
    monkeypatch.setattr(lowering.CardDialect, "cos_sin", Dialect.cos_sin)
    with pytest.raises(UnsupportedError, match="ONNX's Cos"):
        lowered(graph, tmp_path)


def test_the_stand_in_refuses_a_plain_export(tiny_llama, tmp_path):
    folder = shutil.copytree(qiln.export(tiny_llama).parent, tmp_path / "export")
    with pytest.raises(Refusal):
        check_graph(folder / "model.onnx", opset=17)
