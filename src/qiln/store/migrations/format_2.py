"""From the exports and packages of format 2, which hold one graph, to those of format 3."""

from typing import Any


def next_info(info: dict[str, Any]) -> dict[str, Any]:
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
    graphs = [{"name": name, "inputs": inputs, "outputs": {result: width}, **graph}]
    return {**info, "graphs": graphs}
