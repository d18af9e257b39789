"""Puts the exported graphs into a package, for the targets that load them as they are."""

import shutil
from pathlib import Path

from qiln.info import GraphInfo
from qiln.store.artifacts import Export, Package
from qiln.targets.base import LinkPart


def link_graph(export: Export, link_part: LinkPart) -> dict[str, str]:
    """Returns the package's details."""

    def copy(folder: Path) -> None:
        from qiln.graph.writer import data_file

        # Copies, since ONNX's checker refuses an export whose data files have other hard links.
        names = (export.info.file_name(graph, export.onnx.name) for graph in export.info.graphs)
        for file in (*map(export.onnx.with_name, names), data_file(export.onnx)):
            shutil.copyfile(file, folder / file.name)

    # One export key can stand for files of several names.
    link_part({"part": "onnx", "file": export.onnx.name}, copy)
    return {"graph": export.onnx.name}


def graph_file(package: Package, graph: GraphInfo) -> Path:
    return package.folder / package.info.file_name(graph, package.details["graph"])
