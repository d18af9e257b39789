"""A graph's named tensors, as ONNX declares them and the fixed-shape targets bind them."""

from typing import NamedTuple

from qiln.info import ENCODER, GraphForm, GraphInfo, ModelInfo

Shape = tuple[str | int, ...]  # a text is a symbol, which a fixed-shape target gives a value

_EACH_TOKEN = "batch_size", "seq_len"
_EACH_ROW = "batch_size", 1


class TensorType(NamedTuple):
    dtype: str
    shape: Shape


def cache_names(layer: int) -> tuple[str, str]:
    return f"past_key.{layer}", f"past_value.{layer}"


def state_name(index: int) -> str:
    return f"past_state.{index}"


def cross_names(layer: int, form: GraphForm) -> tuple[str, str]:
    """A graph that has a cache retains these too, so a source is handed over only once."""
    past = "" if form == "cacheless" else "past_"
    return f"{past}key_cross.{layer}", f"{past}value_cross.{layer}"


def is_cross(name: str) -> bool:
    return "_cross." in name


def input_tensors(info: ModelInfo, graph: GraphInfo) -> dict[str, TensorType]:
    cached = graph.form != "cacheless"
    tensors = {"input_ids": TensorType("int64", _EACH_TOKEN)} if "input_ids" in graph.inputs else {}
    tensors["position_ids" if cached else "attention_mask"] = TensorType("int64", _EACH_TOKEN)
    slots = "full_batch_size" if graph.form == "slots" else "batch_size"
    for layer, kv in enumerate(graph.kv if cached else ()):
        for cache_name, width in zip(cache_names(layer), kv.widths, strict=True):
            tensors[cache_name] = TensorType("float32", (slots, kv.heads, "ctx_len", width))
    for index, shape in enumerate(graph.states if cached else ()):
        tensors[state_name(index)] = TensorType("float32", (slots, *shape))
    for layer, kv in enumerate(graph.cross):
        length = info.graph(ENCODER).length or ("ctx_len" if cached else "seq_len")
        cache = TensorType("float32", (slots, kv.heads, length, kv.head_dim))
        tensors |= dict.fromkeys(cross_names(layer, graph.form), cache)
    if graph.cross:
        tensors["source_length"] = TensorType("int64", _EACH_ROW)
    for name in graph.inputs:
        dtype = "float32" if name in ("rows", "table_weights") else "int64"
        each = _EACH_ROW if name == "pool_from" else _EACH_TOKEN
        tensors[name] = TensorType(dtype, (*each, *graph.entry_shape(name)))
    if graph.form == "slots":
        tensors["batch_index"] = TensorType("int64", _EACH_ROW)
    if info.adapters:
        tensors["lora_ids"] = TensorType("int64", _EACH_ROW)
    return tensors


def output_shape(graph: GraphInfo, width: int, length: int | None = None) -> Shape:
    """All of a graph's outputs have the rows that its result has. Logits are the last token's.

    With a fixed `length` of input, the number of merged rows is known.
    """
    if graph.result == "pooled":
        return "batch_size", width
    if graph.merge > 1:
        return "batch_size", length // graph.merge if length else "merged_len", width
    return *(_EACH_ROW if graph.generates else _EACH_TOKEN), width
