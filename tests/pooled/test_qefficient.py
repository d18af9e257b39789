"""`QEFFAutoModel` and `QEFFAutoModelForSequenceClassification`, against transformers."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from transformers import AutoModel, AutoModelForSequenceClassification

from QEfficient import QEFFAutoModel, QEFFAutoModelForSequenceClassification
from tests.support.encoders import TEXTS, assert_close, reference_scores, tokenised


def summed(last_hidden_states, attention_mask):
    return (last_hidden_states * attention_mask[..., None]).sum(1)


@pytest.mark.parametrize(
    ("pooling", "target"),
    [(None, "cpu"), (None, "torch"), (None, "onnxruntime"), ("avg", "cpu"), (summed, "cpu")],
)
def test_embeddings(embedder, pooling, target):
    folder, inputs = embedder[0], tokenised(embedder[0], TEXTS)
    with torch.no_grad():
        states = AutoModel.from_pretrained(folder)(**inputs)[0]
    mask, length = inputs["attention_mask"], states.shape[1]
    model = QEFFAutoModel.from_pretrained(folder, pooling=pooling)
    with pytest.raises(TypeError, match="compile"):
        model.generate(inputs)
    model.compile(seq_len=[8, 48, 64], batch_size=2, num_cores=1, target=target)
    got = model.generate(inputs)["output"]
    if pooling is None:
        assert got.shape == (4, 48, 32)
        assert_close(got[:, :length], (states * mask[..., None]).numpy())
        return
    want = summed(states, mask) / (1 if pooling is summed else mask.sum(1, keepdim=True))
    assert_close(got, want.numpy())
    assert_close(model.generate(inputs, runtime_ai100=False).detach().numpy(), want.numpy())


def test_a_classifier_in_memory_and_its_export(classifier):
    loaded = AutoModelForSequenceClassification.from_pretrained(classifier)
    loaded.config.architectures = None
    model, inputs = QEFFAutoModelForSequenceClassification(loaded), tokenised(classifier, TEXTS)
    model.compile(seq_len=64, num_cores=1, target="cpu")
    want = reference_scores(classifier, TEXTS)
    assert_close(model.generate(inputs)["logits"].numpy(), want)
    assert model.model.config.id2label[2] == "high"
    feeds = {name: np.asarray(inputs[name]) for name in ("input_ids", "attention_mask")}
    assert_close(onnxruntime.InferenceSession(model.onnx_path).run(["logits"], feeds)[0], want)


@pytest.mark.parametrize("target", ["cpu", "onnxruntime"])
def test_a_pairs_token_types_count(classifier, target):
    folder, pairs = classifier, [("the sky", "is blue"), ("what is it", "a cat")]
    inputs = tokenised(folder, pairs)
    untyped = {name: inputs[name] for name in ("input_ids", "attention_mask")}
    oracle = AutoModelForSequenceClassification.from_pretrained(folder).requires_grad_(False)
    want, states = oracle(**inputs).logits.numpy(), oracle.base_model(**inputs)[0].numpy()
    assert not np.allclose(want, oracle(**untyped).logits, atol=1e-3)
    sizes = {"seq_len": 64, "num_cores": 1, "target": target}
    model = QEFFAutoModelForSequenceClassification.from_pretrained(folder)
    package = model.compile(**sizes)
    assert_close(model.generate(inputs)["logits"].numpy(), want)
    assert model.config.model_type == "bert" and (package.parent / "qconfig.json").is_file()
    for pooling in (None, "cls"):
        embedder = QEFFAutoModel.from_pretrained(folder, pooling)
        embedder.compile(**sizes)
        got = embedder.generate(inputs)["output"]
        assert_close(got if pooling else got[:, 0], states[:, 0])
    other = QEFFAutoModelForSequenceClassification.from_pretrained(folder)
    other.compile(model.onnx_path, **sizes)
    with pytest.raises(TypeError, match="takes no token_type_ids"):
        other.generate(inputs)


def test_no_constant_is_the_index_that_a_card_skips(bare):
    """QEfficient's helpers turn that number into 0 before they hand a file to ONNX Runtime."""
    model = onnx.load(QEFFAutoModel.from_pretrained(bare).export())
    nodes = [node for graph in (model.graph, *model.functions) for node in graph.node]
    constants = [each.t for node in nodes for each in node.attribute if each.HasField("t")]
    assert constants
    assert not any((onnx.numpy_helper.to_array(each) == 2**31 - 1).any() for each in constants)


def test_refusals(bare):
    with pytest.raises(ValueError, match="pooling must be"):
        QEFFAutoModel.from_pretrained(bare, pooling=lambda states: states)
    with pytest.raises(TypeError, match="no classifier"):
        QEFFAutoModelForSequenceClassification.from_pretrained(bare)
