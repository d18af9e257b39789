"""From the exports and packages of format 2, which hold one graph, to those of format 3."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qiln.store.migrations import format_1

if TYPE_CHECKING:
    from onnx import GraphProto


def next_manifest(content: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    # Only format 1 lacks this field, and so do the packages that 0.2 made from its exports.
    from_format_1 = content.get("generation_config") is None
    info = format_1.completed(content, folder) if from_format_1 else content["info"]
    return {**content, "info": _with_graphs(info)}


def next_graph_info(info: dict[str, Any], graph: "GraphProto") -> dict[str, Any]:
    return _with_graphs(info)


def _with_graphs(info: dict[str, Any]) -> dict[str, Any]:
    info, pooling = dict(info), info.get("pooling", {})
    graph: dict[str, Any] = {
        name: info.pop(name) for name in ("kv", "states", "whole_inputs", "form") if name in info
    }
    inputs = ["input_ids"]
    inputs += ["token_type_ids"] if pooling.get("token_types") else []
    inputs += ["pool_from"] if pooling.get("skips_prompt") else []
    if width := info.pop("pooled_width", 0):
        name, result = "encoder", "hidden" if pooling.get("kind") == "none" else "pooled"
    else:
        name, result, width = "decoder", "logits", info["vocab_size"]
    if any(site["module"].startswith(("roberta.", "mpnet.")) for site in info["sites"]):
        info["pooling"] = {**pooling, "counts_padding": True}
    graphs = [{"name": name, "inputs": inputs, "outputs": {result: width}, **graph}]
    return {**info, "graphs": graphs}
