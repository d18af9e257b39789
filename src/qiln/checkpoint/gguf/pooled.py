"""Embedders and rerankers: the encoders, and the pooling that any architecture may state."""

import numpy as np
from numpy.typing import NDArray

from qiln.checkpoint.changes import reshaped
from qiln.checkpoint.gguf import common, gemma
from qiln.checkpoint.gguf.common import LAYER_EPS
from qiln.checkpoint.gguf.conversion import Config, Conversion
from qiln.errors import UnsupportedError
from qiln.tensor import Tensor

_POOLINGS = {1: "mean", 2: "cls", 3: "lasttoken"}
_NO_POOLING, _RANK = (0, -1, 2**32 - 1), 4
_LABELS = "classifier.output_labels"
_CLASSIFIER = {"architectures": ["ForSequenceClassification"]}
_IDENTITY = "torch.nn.modules.linear.Identity"

_BERT_NAMES = {
    "token_embd": "embeddings.word_embeddings",
    "position_embd": "embeddings.position_embeddings",
    "token_types": "embeddings.token_type_embeddings",
    "token_embd_norm": "embeddings.LayerNorm",
    "attn_q": "attention.self.query",
    "attn_k": "attention.self.key",
    "attn_v": "attention.self.value",
    "attn_output": "attention.output.dense",
    "attn_output_norm": "attention.output.LayerNorm",
    "ffn_up": "intermediate.dense",
    "ffn_down": "output.dense",
    "layer_output_norm": "output.LayerNorm",
    "cls": "pooler.dense",
    "cls.output": "classifier",
}
_DISTILBERT_NAMES = {
    **_BERT_NAMES,
    **{f"attn_{part}": f"attention.{part}_lin" for part in "qkv"},
    "attn_output": "attention.out_lin",
    "attn_output_norm": "sa_layer_norm",
    "ffn_up": "ffn.lin1",
    "ffn_down": "ffn.lin2",
    "layer_output_norm": "output_layer_norm",
    "cls": "pre_classifier",
}
_NOMIC_NAMES = {
    **_BERT_NAMES,
    "token_embd_norm": "emb_ln",
    "attn_qkv": "attn.Wqkv",
    "attn_output": "attn.out_proj",
    "attn_output_norm": "norm1",
    "ffn_gate": "mlp.fc12",
    "ffn_up": "mlp.fc11",
    "ffn_down": "mlp.fc2",
    "layer_output_norm": "norm2",
}


def bert(file: Conversion) -> Config:
    """RoBERTa and XLM-R are BERT here, as the converter cuts off their unused positions."""
    common.split_qkv(file)
    distilled = not file.has("token_types")
    config = _encoder(file, "distilbert" if distilled else "bert")
    config["max_position_embeddings"] = file.shape("position_embd")[0]
    if distilled:
        file.rename("transformer.layer", _DISTILBERT_NAMES)
        return {**config, "hidden_dim": config["intermediate_size"]}
    file.rename("encoder.layer", _BERT_NAMES)
    return config


def nomic_bert(file: Conversion) -> Config:
    config = {**_encoder(file, "nomic_bert"), "rope_parameters": common.rope(file, 1e3)}
    file.rename("encoder.layers", _NOMIC_NAMES)
    return config


def gemma_embedding(file: Conversion) -> Config:
    config = {**gemma.gemma3(file), "use_bidirectional_attention": True}
    return {**config, "sentence_transformers": _embedding(file, usual=1)}


def _encoder(file: Conversion, family: str) -> Config:
    file.require(common.KV_HEADS, file.size(common.HEADS))
    file.ignore("vocab_size", "rope.freq_base")
    common.head_dim(file)
    config = {
        "model_type": family,
        "vocab_size": file.shape("token_embd")[0],
        "hidden_size": file.size("embedding_length"),
        "intermediate_size": file.size("feed_forward_length"),
        "num_hidden_layers": file.layers,
        "num_attention_heads": file.size(common.HEADS),
        "max_position_embeddings": file.size("context_length"),
        "layer_norm_eps": file.get(LAYER_EPS, float),
    }
    if file.has("token_types"):
        file.change("token_types", reshaped(lambda shape: (1, *shape)[-2:]))  # one row is squeezed
        config["type_vocab_size"] = file.shape("token_types")[0]
    heads = [name for name in ("cls", "cls.output") if file.has(f"{name}.weight")]
    if not heads:
        file.ignore(_LABELS)
        return {**config, "sentence_transformers": _embedding(file, usual=1)}
    if len(heads) == 1:
        raise UnsupportedError(
            f"{file.path} lacks the pooler that its classifier was trained on, as the converter "
            "drops BERT's; use the model's safetensors release"
        )
    file.require("pooling_type", *_NO_POOLING, 2, _RANK)
    file.change("cls.output.weight", reshaped(lambda shape: (1, *shape)[-2:]))
    return config | _classifying(file, file.shape("cls.output.weight")[0])


def task_of(file: Conversion, config: Config) -> Config:
    """What makes an embedder or a reranker of a decoder."""
    is_encoder = "sentence_transformers" in config or "architectures" in config
    file.require("attention.causal", not is_encoder)
    kind = file.get("pooling_type", int, 0)
    if is_encoder or kind in _NO_POOLING:
        return {}
    if kind != _RANK:
        return {"sentence_transformers": _embedding(file, kind)}
    rows = file.take("cls.output.weight")
    if file.get(_LABELS, list, None) != ["yes", "no"] or rows.shape[:-1] != (2,):
        file.refuse(_LABELS)

    def yes_less_no() -> NDArray[np.float32]:
        values = rows.as_float32()
        return values[:1] - values[1:]

    file.put("score.weight", Tensor("", (1, rows.shape[1]), "float32", yes_less_no))
    pairs = {"message_form": "flat", "template_settings": {"chat_template": "rerank"}}
    return {**_CLASSIFIER, "num_labels": 1, "sentence_transformers": pairs}


def _classifying(file: Conversion, count: int) -> Config:
    labels = file.get(_LABELS, list, [])
    return {**_CLASSIFIER, "num_labels": count, "id2label": dict(enumerate(labels))}


def _embedding(file: Conversion, usual: int) -> Config:
    """llama.cpp and Ollama normalise, and only the latter's files can say otherwise."""
    kind = file.get("pooling_type", int, 0)
    if (pooling := _POOLINGS.get(usual if kind in _NO_POOLING else kind)) is None:
        file.refuse("pooling_type")
    steps: list[object] = []
    for number in (2, 3):
        file.ignore(f"dense_{number}_feat_in", f"dense_{number}_feat_out")
        if file.has(f"dense_{number}.weight"):
            path, weight = f"{number}_Dense", file.take(f"dense_{number}.weight")
            file.put(f"{path}.linear.weight", weight)
            plain = {"bias": False, "activation_function": _IDENTITY}
            steps.append({"path": path, "out_features": weight.shape[0], **plain})
    normalised = file.get("normalize_embeddings", bool, True)
    return {"pooling": pooling, "steps": steps + ["normalize"] * normalised}
