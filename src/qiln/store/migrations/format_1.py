"""From the exports and packages of format 1 to those of format 2."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from onnx import GraphProto

# Families did not yet state their own.
_RENAMES = (
    (".block_sparse_moe.", ".mlp."),
    (".w1.", ".gate_proj."),
    (".w3.", ".up_proj."),
    (".w2.", ".down_proj."),
    (".embed_out.", ".lm_head."),
)


def next_manifest(content: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """As Qiln 0.2 carried it over. The next step adds what that left out, with `completed`."""
    return {**content, "info": _with_renames(content["info"])}


def next_graph_info(info: dict[str, Any], graph: "GraphProto") -> dict[str, Any]:
    # The ONNX files of format 2 also call themselves version 1, and they state their windows.
    if not all("window" in layer for layer in info["kv"]):
        info = _with_windows(info, _graph_windows(graph))
    return _with_renames(info)


def completed(content: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """A manifest's info, with the windows and stop tokens that only its files tell."""
    from qiln.tokenizer.stop_tokens import stop_ids
    from qiln.tokenizer.tokenizer import load_tokenizer

    info = content["info"]
    if (windows := _stored_windows(content, folder)) is not None:
        info = _with_windows(info, windows)
    stops = stop_ids(info.get("stop_ids", ()), load_tokenizer(folder), info["vocab_size"])
    return {**info, "stop_ids": stops}


def current_qefficient_record(record: Mapping[str, Any]) -> dict[str, Any]:
    """A package's qefficient.json, which has no version. At first it held one length of draft."""
    longest = record.get("num_speculative_tokens")
    return {"draft_lengths": [longest] if longest else [], **record}


def _with_renames(info: dict[str, Any]) -> dict[str, Any]:
    return {"module_names": {"renames": _RENAMES}, **info}


def _with_windows(info: dict[str, Any], windows: list[int | None]) -> dict[str, Any]:
    if len(windows) != len(info["kv"]):
        raise ValueError("its attention layers are not those that it lists")
    return {**info, "kv": [{**info["kv"][n], "window": each} for n, each in enumerate(windows)]}


def _stored_windows(content: Mapping[str, Any], folder: Path) -> list[int | None] | None:
    """None for a card's program, which cannot be read, and which applies its windows itself."""
    listed = {file["name"] for file in content["files"]}
    if content.get("options", {}).get("target") == "cpu":
        ops = json.loads(_read(folder / "program.json"))["ops"]
        return [op["window"] for op in ops if op["is"] == "Attention"]
    name = content.get("onnx") or content["details"].get("graph")
    if name not in listed:
        return None
    from google.protobuf.message import DecodeError
    from onnx import ModelProto

    try:
        return _graph_windows(ModelProto.FromString(_read(folder / name)).graph)
    except DecodeError:
        raise ValueError(f"{name} is not an ONNX file") from None


def _graph_windows(graph: "GraphProto") -> list[int | None]:
    return [
        next((setting.i for setting in node.attribute if setting.name == "window"), None)
        for node in graph.node
        if node.domain == "qiln" and node.op_type.partition("_")[0] == "Attention"
    ]


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ValueError(f"{path.name} cannot be read ({error.strerror})") from error
