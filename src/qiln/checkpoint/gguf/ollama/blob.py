"""A file's settings and tensors while they are being restated."""

from dataclasses import replace
from typing import Any

from qiln.checkpoint.gguf.container import Container
from qiln.tensor import Tensor

TOKENIZER = "tokenizer.ggml."


class Blob:
    """Settings are named without their architecture, and the tokenizer's without its prefix."""

    def __init__(self, container: Container) -> None:
        self.path, self.tensors = container.path, dict(container.tensors)
        self._rest = dict(container.metadata)
        self.architecture = str(self._rest.get("general.architecture"))
        self.settings = taken(self._rest, f"{self.architecture}.")
        self.tokenizer = taken(self._rest, TOKENIZER)
        self.template: str | None = None  # for a file that has none

    def move(self, old: str, new: str) -> None:
        if old in self.settings:
            self.settings.setdefault(new, self.settings.pop(old))

    def drop(self, key: str, *harmless: Any) -> None:
        """Another value stays, and is then refused by name."""
        if key in self.settings and (not harmless or self.settings[key] in harmless):
            del self.settings[key]

    def rename(self, names: dict[str, str]) -> None:
        self.tensors = renamed(self.tensors, names)

    def shape(self, ending: str) -> tuple[int, ...]:
        """Of the first tensor whose name ends so; empty if there is none."""
        return next((t.shape for name, t in self.tensors.items() if name.endswith(ending)), ())

    def container(self) -> Container:
        metadata = {
            **({"tokenizer.chat_template": self.template} if self.template else {}),
            **self._rest,
            "general.architecture": self.architecture,
            **{f"{self.architecture}.{key}": value for key, value in self.settings.items()},
            **{TOKENIZER + key: value for key, value in self.tokenizer.items()},
        }
        return Container(self.path, metadata, self.tensors)


def taken(source: dict[str, Any], prefix: str) -> dict[str, Any]:
    """Removes the entries that start so, and returns them without that start."""
    keys = [key for key in source if key.startswith(prefix)]
    return {key.removeprefix(prefix): source.pop(key) for key in keys}


def renamed(tensors: dict[str, Tensor], names: dict[str, str]) -> dict[str, Tensor]:
    """Replaces whole words of names. One that ends in $ must end the name."""

    def new_name(name: str) -> str:
        for old, new in names.items():
            pattern = f".{old[:-1]}.$" if old.endswith("$") else f".{old}."
            if pattern in (padded := f".{name}.$"):
                return padded.replace(pattern, f".{new}.", 1).strip(".$")
        return name

    result = {(name := new_name(key)): replace(t, name=name) for key, t in tensors.items()}
    return result if len(result) == len(tensors) else tensors  # a spare one is then refused
