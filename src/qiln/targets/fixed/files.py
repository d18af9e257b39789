"""Puts the ONNX files into a package, for the targets that load them as they are."""

from pathlib import Path

from qiln.info import GraphInfo
from qiln.store.artifacts import Package
from qiln.targets.base import Compilable, LinkPart


def link_graph(source: Compilable, link_part: LinkPart) -> dict[str, str]:
    """Returns the package's details."""
    # One key can stand for exports whose files have different names.
    link_part({"part": "onnx", "file": source.onnx_name}, source.write_onnx)
    return {"graph": source.onnx_name}


def graph_file(package: Package, graph: GraphInfo) -> Path:
    return package.folder / package.info.file_name(graph, package.details["graph"])
