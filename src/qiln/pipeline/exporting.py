"""The export stage: finds the export of a recipe, writes it, or goes round it."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from qiln.errors import PackageError, StorageError
from qiln.info import ModelInfo
from qiln.pipeline.lookup import find_intact
from qiln.pipeline.recipe import Recipe
from qiln.pipeline.sources import ONNX_NAME, CheckpointSource, ExportSource, PackageSource
from qiln.progress import notice
from qiln.store.artifacts import Export
from qiln.store.manifest import Manifest, as_export, read_manifest, write_manifest


class Origin(Protocol):
    """Names a package's source, and opens it only if there is something to compile."""

    def key(self) -> str: ...

    def key_without_download(self) -> str | None: ...

    def info(self) -> ModelInfo:
        """Known before anything is written, so that bad options are refused early."""

    def source(self) -> PackageSource:
        """The caller holds the lock that the key names."""


@dataclass(eq=False, repr=False)
class FinishedExport:
    finished: Export

    def key(self) -> str:
        return self.finished.key

    def key_without_download(self) -> str:
        return self.finished.key

    def info(self) -> ModelInfo:
        return self.finished.info

    def source(self) -> PackageSource:
        notice(f"starting from the export of {self.finished.info.name}")
        return ExportSource(self.finished)


class Exporter:
    """As an origin, it compiles by way of the export, and so leaves one behind."""

    def __init__(self, recipe: Recipe, out: Path | None = None, onnx_name: str = ONNX_NAME) -> None:
        self._recipe, self._cache = recipe, recipe.cache
        self._out, self._onnx_name = out, onnx_name
        self._key: str | None = None

    def obtain(self) -> Export:
        if export := self._find(self.key()):
            return export
        from qiln.store.entries import sweep_staging

        sweep_staging(self._cache)
        with self._cache.lock(self.key()):
            return self._export()

    def key(self) -> str:
        if self._key is None:
            known = self.key_without_download()
            self._key = known if known and self._intact(known) else self._recipe.key
        return self._key

    def key_without_download(self) -> str | None:
        return self._recipe.key_without_download()

    def info(self) -> ModelInfo:
        with suppress(PackageError):
            return as_export(read_manifest(self._folder(self.key()), "export")).info
        return self._recipe.model.info

    def source(self) -> PackageSource:
        return ExportSource(self._export())

    def _existing(self) -> Export | None:
        """None: the checkpoint has to be read."""
        export = self._find(self.key(), report=True)
        if export is None and self.key() != self._recipe.key:
            raise PackageError(
                f"the export of {self._recipe.name} has just been removed; try again"
            )
        return export

    def _export(self) -> Export:
        from qiln.store.publish import publish_at, publish_in_cache

        if export := self._existing():
            return export
        key = self.key()
        self._refuse_to_displace(key)
        notice(f"starting from the checkpoint: exporting {self._recipe.model.info.name}")
        if self._out is None:
            return as_export(publish_in_cache(self._cache, "export", key, self._fill))
        return as_export(publish_at(self._out, self._cache, "export", self._fill))

    def _refuse_to_displace(self, key: str) -> None:
        """Whoever asks for b.onnx does not expect another export's a.onnx to go."""
        with suppress(PackageError):
            earlier = as_export(read_manifest(self._folder(key), "export"))
            if (
                earlier.key != key
                and earlier.onnx.name != self._onnx_name
                and earlier.onnx.exists()
            ):
                raise StorageError(
                    f"{earlier.onnx} is there already, and a folder holds one export; "
                    "choose another folder, or give that name to replace it"
                )

    def _folder(self, key: str) -> Path:
        return self._out or self._cache.shelf("export") / key

    def _intact(self, key: str, report: bool = False) -> Manifest | None:
        manifest = find_intact(self._folder(key), "export", key, self._cache, report=report)
        return manifest if manifest and manifest.content.get("onnx") == self._onnx_name else None

    def _find(self, key: str, report: bool = False) -> Export | None:
        manifest = self._intact(key, report)
        if manifest is None:
            return None
        notice(f"starting from the cached export of {manifest.model}")
        return as_export(manifest)

    def _fill(self, folder: Path) -> None:
        source = CheckpointSource(self._recipe, self._onnx_name)
        source.write_tokenizer(folder)
        source.write_onnx(folder)
        source.refuse_if_changed()
        fields = {"onnx": self._onnx_name, **source.manifest_fields()}
        write_manifest(folder, "export", source.key, self._recipe.name, fields, self._cache)


class LatestStage(Exporter):
    """The export, if someone has asked for one, and else the checkpoint. It writes no export."""

    def source(self) -> PackageSource:
        if export := self._existing():
            return ExportSource(export)
        notice(f"starting from the checkpoint of {self._recipe.model.info.name}")
        return CheckpointSource(self._recipe)
