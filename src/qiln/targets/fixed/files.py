"""Puts the exported graph into a package, for the targets that load it as it is."""

import shutil
from pathlib import Path

from qiln.store.artifacts import Export
from qiln.targets.base import LinkPart


def link_graph(export: Export, link_part: LinkPart) -> dict[str, str]:
    """Returns the package's details."""

    def copy(folder: Path) -> None:
        from qiln.graph.writer import data_file

        # Copies, since ONNX's checker refuses an export whose data files have other hard links.
        for file in (export.onnx, data_file(export.onnx)):
            shutil.copyfile(file, folder / file.name)

    # One export key can stand for files of several names.
    link_part({"part": "onnx", "file": export.onnx.name}, copy)
    return {"graph": export.onnx.name}
