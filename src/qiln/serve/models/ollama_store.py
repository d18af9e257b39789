"""The models in Ollama's own store. They are read in place, and nothing there is ever written."""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from qiln.errors import QilnError
from qiln.progress import notice
from qiln.serve.models.offer import Offer
from qiln.serve.models.ollama_model import Details, OllamaModel
from qiln.serve.models.ollama_options import sampling_of
from qiln.store.cache import Cache

_T = TypeVar("_T")
_STORES = ("~/.ollama/models", "/usr/share/ollama/.ollama/models")  # a user's, and the service's
_DIGEST = re.compile(r"sha256[:-]([0-9a-f]{64})")
_LARGEST_TEXT = 2**22
_ADAPTER = "ollama adapter"


class _Layer(msgspec.Struct):
    digest: str
    kind: str = msgspec.field(name="mediaType")


class _Manifest(msgspec.Struct):
    config: _Layer
    layers: list[_Layer]


def ollama_offers() -> Iterator[Offer]:
    chosen = os.environ.get("OLLAMA_MODELS")
    stores = (os.path.expanduser(store) for store in ([chosen] if chosen else _STORES))
    if store := next((Path(store).absolute() for store in stores if os.path.isdir(store)), None):
        for path in sorted(store.glob("manifests/*/*/*/[!.]*")):
            with suppress(OSError):  # Ollama may remove it meanwhile
                blobs_changed = (store / "blobs").stat().st_mtime_ns
                if offer := _offer(path, path.stat().st_mtime, blobs_changed, Cache().root):
                    yield offer


@lru_cache(1024)
def _offer(path: Path, modified: float, *_: object) -> Offer | None:
    """Remembered, so that a model that cannot be offered is mentioned once."""
    host, owner, model, tag = path.parts[-4:]
    name = f"{host}/{owner}/{model}:{tag}"
    if host == "registry.ollama.ai":
        name = name.removeprefix(f"{host}/").removeprefix("library/")
    try:
        return _read(name, path, modified)
    except (OSError, ValueError, msgspec.DecodeError, QilnError) as error:
        notice(f"passing over Ollama's {name}: {error}")
        return None


def _read(name: str, path: Path, modified: float) -> Offer:
    def blob(layer: _Layer) -> Path:
        if not (digest := _DIGEST.fullmatch(layer.digest)):
            raise ValueError(f"{layer.digest[:100]!r} is not a digest")
        if not (file := path.parents[4] / "blobs" / f"sha256-{digest[1]}").is_file():
            raise ValueError(f"{file} is missing; pull it again with Ollama")
        return file

    def layers(kind: str) -> list[Path]:
        return [blob(layer) for layer in manifest.layers if layer.kind.endswith(f".{kind}")]

    def decoded(kind: str, form: type[_T]) -> _T:
        found = layers(kind)
        return msgspec.json.decode(_text(found[-1]), type=form) if found else form()

    manifest = msgspec.json.decode(text := _text(path), type=_Manifest)
    if not (models := layers("model")):
        raise ValueError("it has no GGUF file")
    model = OllamaModel(
        hashlib.sha256(text).hexdigest(),
        modified,
        msgspec.json.decode(_text(blob(manifest.config)), type=Details),
        models[-1],
        next(iter(layers("projector")), None),
        tuple(layers("adapter")),
    )
    params = decoded("params", dict[str, Any])
    arguments: dict[str, Any] = {"model": str(model.link)}
    if (context := msgspec.convert(params.get("num_ctx") or 0, int, strict=False)) > 0:
        arguments["ctx_len"] = context
    if model.adapters:
        arguments["adapters"] = {_ADAPTER: str(model.adapter_folder)}
    return Offer(
        name,
        arguments,
        optional=frozenset({"ctx_len"}),
        sampling=sampling_of(params),
        system=next((_text(file).decode() for file in layers("system")), None),
        examples=decoded("messages", list[dict[str, Any]]),
        adapter=_ADAPTER if model.adapters else None,
        ollama=model,
        source=str(model.link),
    )


def _text(path: Path) -> bytes:
    if path.stat().st_size > _LARGEST_TEXT:
        raise ValueError(f"{path} is too large for what it should hold")
    return path.read_bytes()
