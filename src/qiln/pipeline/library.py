"""The models that this machine has pulled or compiled: their names, their sizes, their removal."""

import os
import re
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from qiln.checkpoint.gguf.choosing import chosen_files
from qiln.checkpoint.hub import Hub, as_downloaded, is_local, repository_root, split_selection
from qiln.errors import CheckpointError, OptionError
from qiln.store.cache import Cache
from qiln.store.disk import writing_to
from qiln.store.entries import Entry, disk_use, list_entries, remove_entry, unrecorded
from qiln.store.library import Library, Record
from qiln.wording import suggestion

LINKS = "links"  # the cache's folder for the models of another program's store
_HUB_URL = re.compile(
    r"(?:hf://|(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/)(?P<id>[\w.-]+(?:/[\w.-]+)?)"
    r"(?:(?P<choice>:[^/?#]+)|/(?:tree|blob|resolve)/(?P<revision>[^/?#]+)(?:/(?P<file>[^?#]*))?)?"
    r"/?(?:[?#].*)?",
    re.ASCII,
)
_WEIGHTS = (".safetensors", ".gguf")


@dataclass(eq=False, repr=False)
class Stored:
    name: str
    record: Record

    @property
    def is_local(self) -> bool:
        return os.path.isabs(self.record.source)

    @property
    def hub(self) -> Hub:
        return Hub(revision=self.record.revision, cache_dir=self.record.cache_dir)

    @cached_property
    def files(self) -> list[Path]:
        """Those of its source that are still on this machine."""
        source, choice = split_selection(self.record.source)
        if self.is_local and (whole := Path(self.record.source)).exists():
            return [path for path in whole.glob("*") if path.is_file()] or [whole]
        with suppress(CheckpointError, OptionError):
            if self.is_local:
                folder, names = Path(source), [path.name for path in Path(source).glob("*.gguf")]
            elif snapshot := as_downloaded(source, self.hub):
                folder, names = snapshot.folder, list(snapshot.files)
            else:
                return []
            if any(name.endswith(_WEIGHTS) for name in names):
                chosen = chosen_files(names, choice, source) if choice else names
                return [folder / name for name in chosen]
        return []

    @cached_property
    def entries(self) -> list[Entry]:
        """What was compiled from it, the latest last."""
        cache = Library().cache
        keys = self.record.keys
        earlier = sorted(unrecorded(cache).get(self.record.source, set()).difference(keys))
        # Their exports stay, as nothing tells whether the user has a use for the ONNX files.
        found = [e for key in earlier for e in list_entries(cache, key) if e.kind != "export"]
        return found + self._recorded

    @cached_property
    def _recorded(self) -> list[Entry]:
        return [entry for key in self.record.keys for entry in list_entries(Cache(), key)]

    @property
    def package(self) -> Entry | None:
        """The latest; of one recipe's, that for the CPU in the format that it is served in."""

        def rank(entry: Entry) -> tuple[int, bool, bool]:
            content = entry.manifest.content if entry.manifest else {}
            options, chosen = content.get("options", {}), content.get("details", {}).get("chosen")
            asked = None if chosen else options.get("weights")
            place = self.record.keys.index(entry.key.partition("-")[0])
            return place, options.get("target") == "cpu", asked == self.record.weights

        # An unrecorded one may be a variant, such as another revision.
        packages = (each for each in self._recorded if each.kind == "package" and each.manifest)
        own = (each for each in packages if each.key.startswith(self.record.keys))
        return max(own, key=rank, default=None)

    @property
    def stand_in(self) -> str | None:
        """What to load for a hub id that a folder or file in the working directory would hide."""
        if self.is_local or not is_local(self.record.source):
            return None
        if package := self.package:
            return str(package.folder)
        if snapshot := as_downloaded(self.record.source, self.hub):
            return ":".join(filter(None, [str(snapshot.folder), snapshot.selection]))
        return None

    @property
    def compiled_bytes(self) -> int:
        return disk_use(self.entries)


def _records(library: Library) -> list[Record]:
    records = {name: Record(name) for name in unrecorded(library.cache)}
    return list((records | {record.source: record for record in library.records()}).values())


def stored_models() -> list[Stored]:
    """A folder or file goes by the end of its path: as much of it as tells it from the others."""
    library = Library()
    links = os.path.join(library.cache.root, LINKS, "")
    found = (Stored(r.source, r) for r in _records(library) if not r.source.startswith(links))
    models = [model for model in found if model.files or model.package]
    unnamed, depth = [model for model in models if model.is_local], 0
    while unnamed:
        depth += 1
        for model in unnamed:
            model.name = str(Path(*Path(model.record.source).parts[-depth:]))
        counts = Counter(model.name for model in models)
        unnamed = [m for m in unnamed if counts[m.name] > 1 and m.name != m.record.source]
    return sorted(models, key=lambda model: model.name.lower())


def file_bytes(files: Collection[Path]) -> int:
    sizes = {}
    for path in files:
        with suppress(OSError):
            status = path.stat()
            sizes[status.st_ino] = status.st_size
    return sum(sizes.values())


def from_url(name: str) -> tuple[str, str | None]:
    """The hub id and the revision of a hub URL. Any other name stays as it is."""
    url = _HUB_URL.fullmatch(name.strip())
    if url is None or url["id"].partition("/")[0] in ("datasets", "spaces"):
        return name, None
    file, revision = unquote(url["file"] or ""), unquote(url["revision"] or "main")
    choice = f":{file}" if file.endswith(".gguf") else url["choice"] or ""
    return url["id"] + choice, None if revision == "main" else revision


def full_name(name: str, known: Collection[str]) -> str | None:
    """The one that is meant. Its owner, its tag and its capitals may be left out."""
    if name in known:
        return name
    hub_id, revision = from_url(name)
    wanted = (name if revision else hub_id).lower()

    def whole(full: str) -> list[str]:
        return [full, full.removesuffix(":latest"), f"{full}:latest"]

    def short(full: str) -> list[str]:
        model, colon, tag = full.partition(":")
        return whole(model.rstrip("/").rpartition("/")[2] + colon + tag)

    def untagged(full: str) -> list[str]:
        model = full.partition(":")[0]
        return [model, model.rpartition("/")[2], model.rpartition("/")[2].removesuffix(".gguf")]

    for spellings in (whole, short, untagged):
        meant = [full for full in known if wanted in spellings(full.lower())]
        if len(meant) > 1:
            raise OptionError(f"{name!r} could be {' or '.join(meant)}; give the whole name")
        if meant:
            return meant[0]
    return None


def name_hint(name: str, known: Collection[str]) -> str:
    """As `suggestion`. Owners are not compared, or any two models of one would be near."""

    def bare(full: str) -> str:
        return full.removesuffix(":latest").rstrip("/").rpartition("/")[2].lower()

    by_bare = {bare(full): full for full in known}
    wanted = bare(name[:200])
    holding = [each for each in by_bare if len(wanted) > 3 and wanted in each]
    hint = suggestion(wanted, holding, 0) or suggestion(wanted, by_bare, 0.75)
    near = hint.removeprefix("; did you mean ").removesuffix("?")
    return hint and f"; did you mean {by_bare[near]}?"


def stored_as(name: str) -> Stored | None:
    """The model that a short name stands for."""
    models = {model.name: model for model in stored_models()}
    full = full_name(name, models)
    # With an owner and no tag, it is a hub id in its own right.
    return None if full is None or ("/" in name and full != name) else models[full]


def remove_model(model: Stored) -> tuple[int, list[Path]]:
    """Returns the bytes that it frees, and the files of its source that stay."""
    library = Library()
    others = [record for record in _records(library) if record.source != model.record.source]
    shared = tuple(key for record in others for key in record.keys)
    entries = [entry for entry in model.entries if not entry.key.startswith(shared)]
    files, freed = model.files, disk_use(entries)
    for entry in entries:
        remove_entry(library.cache, entry)
    if not model.is_local:
        hub_id = split_selection(model.record.source)[0]
        is_shared = any(split_selection(record.source)[0] == hub_id for record in others)
        root = repository_root(hub_id, model.hub).absolute()
        going = library.downloads(root)
        if is_shared:
            going &= {path.absolute() for path in files if path.suffix == ".gguf"}
        # Another name, or a path into the snapshot, may stand for the same files.
        going -= {path.absolute() for each in others for path in Stored("", each).files}
        freed += _remove_downloads(library, root, going)
    library.forget(model.record.source)
    return freed, [path for path in files if path.exists()]


def _remove_downloads(library: Library, root: Path, only: set[Path]) -> int:
    """Other programs share that cache, so only files that Qiln fetched go, and empty folders."""
    fetched = {path for path in library.downloads(root) if path.is_relative_to(root / "snapshots")}
    going = fetched & only
    if not going:
        return 0
    with writing_to(root):
        staying = [p for p in root.glob("snapshots/**/*") if p.is_file() and p not in going]
        blobs = {path.resolve() for path in going} - {path.resolve() for path in staying}
        blobs = {blob for blob in blobs if blob.is_relative_to(root.resolve())}
        freed = file_bytes(blobs)
        for path in (*going, *blobs):
            path.unlink(missing_ok=True)
        if not staying:  # the client's notes on those files
            for path in (*root.glob("refs/*"), *root.glob("trees/*.json")):
                if path.is_file():
                    path.unlink()
        for folder, _, _ in os.walk(root, topdown=False):
            with suppress(OSError):
                os.rmdir(folder)
    library.set_downloads(root, fetched - going)
    return freed
