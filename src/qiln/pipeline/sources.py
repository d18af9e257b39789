"""What a package is compiled from: an export, or else the checkpoint itself."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import msgspec

from qiln.checkpoint.layout import SAVED_TOKENIZER_FILES
from qiln.info import ModelInfo
from qiln.pipeline.recipe import Recipe
from qiln.store.artifacts import Export
from qiln.store.manifest import read_manifest
from qiln.targets.base import Compilable

if TYPE_CHECKING:
    from qiln.graph.ops import BlockModel

ONNX_NAME = "model.onnx"


class PackageSource(Compilable, Protocol):
    """Besides what a target asks for, what every package holds."""

    @property
    def key(self) -> str: ...

    def write_tokenizer(self, folder: Path) -> None: ...

    def manifest_fields(self) -> Mapping[str, Any]: ...

    def refuse_if_changed(self) -> None:
        """Called before anything that was made from it is published."""


@dataclass(eq=False, repr=False)
class ExportSource:
    export: Export

    @property
    def key(self) -> str:
        return self.export.key

    @property
    def info(self) -> ModelInfo:
        return self.export.info

    @property
    def onnx_name(self) -> str:
        return self.export.onnx.name

    def block_model(self) -> "BlockModel":
        from qiln.graph.reader import read_onnx

        return read_onnx(self.export.onnx)

    def write_onnx(self, folder: Path) -> None:
        import shutil

        from qiln.graph.writer import data_file

        # Copies, since ONNX's checker refuses an export whose data files have other hard links.
        names = (self.info.file_name(graph, self.onnx_name) for graph in self.info.graphs)
        for name in (*names, data_file(self.export.onnx).name):
            shutil.copyfile(self.export.folder / name, folder / name)

    def write_tokenizer(self, folder: Path) -> None:
        for name in SAVED_TOKENIZER_FILES:
            if (self.export.folder / name).exists():
                (folder / name).write_bytes((self.export.folder / name).read_bytes())

    def manifest_fields(self) -> Mapping[str, Any]:
        spec = read_manifest(self.export.folder, "export").content.get("spec", {})
        return _fields(spec, self.export.generation_config, self.info)

    def refuse_if_changed(self) -> None:
        """Qiln replaces an export's files, and never writes into them."""


@dataclass(eq=False, repr=False)
class CheckpointSource:
    recipe: Recipe
    onnx_name: str = ONNX_NAME

    @property
    def key(self) -> str:
        return self.recipe.key

    @property
    def info(self) -> ModelInfo:
        return self.recipe.model.info

    def block_model(self) -> "BlockModel":
        """As its export would read back, whoever assembled each graph."""
        from qiln.graph.fields import with_float32_settings
        from qiln.graph.ops import BlockModel

        graphs = self.recipe.model.graphs()
        rounded = {graph.declared.name: with_float32_settings(graph.ops) for graph in graphs}
        return BlockModel(self.info, rounded)

    def write_onnx(self, folder: Path) -> None:
        from qiln.graph.writer import write_onnx

        write_onnx(self.recipe.model, folder / self.onnx_name)

    def write_tokenizer(self, folder: Path) -> None:
        if (tokenizer := self.recipe.checkpoint.tokenizer) is not None:
            tokenizer.save(folder)

    def manifest_fields(self) -> Mapping[str, Any]:
        from qiln.pipeline.summary import summarise

        checkpoint = self.recipe.checkpoint
        return _fields(summarise(checkpoint), checkpoint.sampling(), self.info)

    def refuse_if_changed(self) -> None:
        self.recipe.refuse_if_changed()


def _fields(spec: Any, sampling: Mapping[str, Any] | None, info: ModelInfo) -> dict[str, Any]:
    return {"spec": spec, "generation_config": sampling, "info": msgspec.to_builtins(info)}
