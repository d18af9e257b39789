"""What can be said of a model without loading it."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from qiln.errors import QilnError
from qiln.info import ModelInfo
from qiln.llm.pooled import tasks_of
from qiln.pipeline import stage_of
from qiln.pipeline.library import Stored, file_bytes
from qiln.serve.models.offer import Offer
from qiln.serve.models.ollama_model import OllamaModel
from qiln.store.cache import Cache
from qiln.store.disk import read_or_empty, try_write
from qiln.store.library import Library, Record
from qiln.store.manifest import as_package, manifest_name, read_manifest
from qiln.tokenizer.infill import markers_among, markers_of
from qiln.tokenizer.settings import given_templates, read_settings, read_templates

if TYPE_CHECKING:
    from qiln.llm import LLM

_THINKING = ("<think>", "enable_thinking", "reasoning_effort", "reasoning_content", "[THINK]")


@dataclass(frozen=True)
class Abilities:
    tasks: tuple[str, ...] = ("generate", "chat")  # as `tasks_of`; a guess until it is compiled
    context: int | None = None
    width: int | None = None  # of an embedding
    tokenizer: bool = True
    template: bool = True
    thinks: bool = False
    sees: bool = False
    infills: bool = False

    @property
    def chats(self) -> bool:
        return "chat" in self.tasks and self.tokenizer and self.template

    @property
    def words(self) -> list[str]:
        """What clients are told."""
        extras = {"chat": self.chats, "tools": self.chats, "thinking": self.chats and self.thinks}
        extras |= {"pictures": self.sees, "insert": self.infills and "generate" in self.tasks}
        tasks = [task for task in self.tasks if task != "chat"]
        return tasks + [word for word, has in extras.items() if has]

    def with_templates(self, templates: Mapping[str, str]) -> "Abilities":
        thinks = any(word in text for text in templates.values() for word in _THINKING)
        return replace(self, template="default" in templates, thinks=thinks)


@dataclass(frozen=True)
class Summary:
    """Cheaper than `Abilities` for a model that was never compiled."""

    size: int = 0
    modified: float = 0.0
    digest: str = ""
    family: str = ""
    parameters: str = ""
    weights: str = ""


def stored(offer: Offer) -> Stored:
    return Stored(offer.name, Library().record(offer.source) or Record(offer.source))


def abilities(offer: Offer, llm: "LLM | None" = None, adapter: str | None = None) -> Abilities:
    if llm is not None:
        tokenizer = llm.tokenizer_for(adapter)
        tasks = tasks_of(llm.info, llm.pooler.requests.adapters.get(adapter))
        own = replace(_of_info(llm.info), context=llm.ctx_len, tokenizer=tokenizer is not None)
        own = replace(own, tasks=tasks, infills=markers_of(tokenizer) is not None)
        return own.with_templates(tokenizer.templates if tokenizer else {})
    found = Abilities()
    with suppress(QilnError, OSError):  # loading it will say what is wrong
        if package := _package_of(offer):
            found = package[0]
        elif offer.ollama:
            found = _of_header(offer.ollama)
        if template := offer.arguments.get("chat_template"):
            found = found.with_templates(given_templates(template))
    asked = offer.arguments.get("ctx_len")
    if asked and found.context and "generate" not in found.tasks:
        asked = min(asked, found.context)
    return replace(found, context=asked or found.context)


def summary(offer: Offer, llm: "LLM | None" = None) -> Summary:
    if model := offer.ollama:
        about = model.details.model_family, model.details.model_type, model.details.file_type
        return Summary(file_bytes(model.files), model.modified, model.digest, *about)
    with suppress(QilnError, OSError):
        if package := _package_of(offer, llm.package.folder if llm else None):
            return package[1]
    return Summary()


def _package_of(offer: Offer, folder: Path | None = None) -> tuple[Abilities, Summary] | None:
    if folder is None and stage_of(offer.arguments.get("model")) == "package":
        folder = Path(offer.arguments["model"]).expanduser()
    if folder is None and (entry := stored(offer).package):
        folder = entry.folder
    if folder is None:
        return None
    return _of_package(folder, (folder / manifest_name("package")).stat().st_mtime)


@lru_cache(256)
def _of_package(folder: Path, modified: float) -> tuple[Abilities, Summary]:
    manifest = read_manifest(folder, "package")
    package = as_package(manifest)
    vocabulary = folder / "tokenizer.json"  # searched, as loading it would stop every thread
    spelt = vocabulary.read_bytes() if vocabulary.exists() else b""
    markers = markers_among(lambda token: f'"{token}"'.encode() in spelt)
    able = replace(_of_info(package.info), tokenizer=bool(spelt), infills=markers is not None)
    count = package.info.parameters
    return able.with_templates(read_templates(folder, read_settings(folder))), Summary(
        sum(record.size for record in manifest.files),
        modified,
        package.key.replace("-", "").ljust(64, "0"),
        manifest.content.get("spec", {}).get("family", ""),
        f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.3g}M",
        package.options.weights or "",
    )


def _of_info(info: ModelInfo) -> Abilities:
    tasks = tasks_of(info, None)
    width = info.pooling.dimensions or info.main.width if "embed" in tasks else None
    return Abilities(tasks, info.trained_context, width, sees=info.pictures is not None)


def _of_header(model: OllamaModel) -> Abilities:
    """Noted in the cache, since a header holds the whole vocabulary."""
    from qiln.checkpoint.gguf.container import read_container

    note = Cache().digests / f"ollama-{model.digest[:32]}"
    with suppress(msgspec.DecodeError):
        return msgspec.json.decode(read_or_empty(note), type=Abilities)
    metadata: Mapping[str, Any] = read_container([model.model]).metadata
    family = metadata.get("general.architecture")
    context, template = metadata.get(f"{family}.context_length"), "tokenizer.chat_template"
    found = Abilities(
        ("embed",) if f"{family}.pooling_type" in metadata else ("generate", "chat"),
        context if isinstance(context, int) else None,
        sees=model.projector is not None,
        infills=markers_among(metadata.get("tokenizer.ggml.tokens", ()).__contains__) is not None,
    ).with_templates({"default": str(metadata[template])} if template in metadata else {})
    try_write(note, msgspec.json.encode(found).decode())
    return found
