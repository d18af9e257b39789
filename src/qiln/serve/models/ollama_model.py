"""The files of a model in Ollama's store, and the links by which Qiln reads them in place."""

import json
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec

from qiln.errors import UnsupportedError
from qiln.pipeline.library import LINKS
from qiln.store.cache import Cache
from qiln.store.digests import digest_of
from qiln.store.disk import write_atomically, writing_to


class Details(msgspec.Struct, frozen=True):
    model_family: str = ""
    model_type: str = ""  # its size, such as 3.2B
    file_type: str = ""


@dataclass(frozen=True)
class OllamaModel:
    digest: str
    modified: float
    details: Details
    model: Path
    projector: Path | None
    adapters: tuple[Path, ...]

    @property
    def files(self) -> list[Path]:
        return [self.model, *filter(None, [self.projector]), *self.adapters]

    @property
    def link(self) -> Path:
        """Blobs have no names, and a model finds its mmproj file by name."""
        name = f"ollama-{digest_of([str(self.model), str(self.projector)])[:12]}"
        return Cache().root / LINKS / name / f"{name}.gguf"

    @property
    def adapter_folder(self) -> Path:
        return self.link.with_name(f"adapter-{self.adapters[0].name[-12:]}")

    def prepare(self) -> None:
        """Makes the links, and gives the adapter PEFT's form."""
        if len(self.adapters) > 1:
            raise UnsupportedError("it has several adapters; merge them into one")
        link = self.link
        with writing_to(link.parent):
            link.parent.mkdir(parents=True, exist_ok=True)
            for name, blob in ((link.name, self.model), (f"mmproj-{link.name}", self.projector)):
                if blob:
                    with suppress(FileExistsError):
                        link.with_name(name).symlink_to(blob)
            if self.adapters and not (self.adapter_folder / "adapter_config.json").exists():
                _convert_adapter(self.adapters[0], self.model, self.adapter_folder)

    def unlink(self) -> None:
        """Undoes `prepare`."""
        if self.link.parent.is_dir():
            with writing_to(self.link.parent):
                shutil.rmtree(self.link.parent)  # which follows no link


def _convert_adapter(adapter: Path, base: Path, folder: Path) -> None:
    from safetensors.numpy import save_file

    from qiln.checkpoint.gguf.lora import read_lora

    config, tensors = read_lora(adapter, base)
    folder.mkdir(exist_ok=True)
    with Cache().lock(folder.name), writing_to(folder):
        if not (folder / "adapter_config.json").exists():
            save_file(tensors, folder / "adapter_model.safetensors")
            write_atomically(folder / "adapter_config.json", json.dumps(config))
