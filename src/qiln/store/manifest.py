"""The manifest of an export, part or package: what it is, and the size and hash of each file."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from qiln.errors import CheckpointError, OptionError, PackageError
from qiln.info import ModelInfo
from qiln.options import Options
from qiln.store.artifacts import Export, Package
from qiln.store.cache import FORMAT_VERSION, Cache, Kind, StrPath
from qiln.store.digests import digest_of, file_digest
from qiln.store.disk import files_under, is_inner_path
from qiln.version import VERSION
from qiln.wording import first_line, size_text

T = TypeVar("T")

LARGEST_MANIFEST = 64 * 10**6


class FileRecord(msgspec.Struct, frozen=True):
    name: str
    size: int
    xxh128: str


@dataclass(eq=False, repr=False)
class Manifest:
    folder: Path
    kind: Kind
    key: str
    model: str
    files: tuple[FileRecord, ...]
    content: Mapping[str, Any]  # all of the JSON

    def field(self, name: str, kind: type[T]) -> T:
        try:
            return msgspec.convert(self.content.get(name), kind)
        except ValueError as error:
            raise _damaged(self.folder, self.kind, f"in its manifest, {name}: {error}") from error

    def verify(self, cache: Cache) -> None:
        for record in self.files:
            path = self.folder / record.name
            try:
                if not path.is_file():
                    fault = "is missing"
                elif (size := path.stat().st_size) != record.size:
                    fault = f"has {size} bytes instead of {record.size}"
                elif file_digest(path, cache.digests) != record.xxh128:
                    fault = "has been changed"
                else:
                    continue
            except OSError as error:
                fault = f"cannot be read ({error.strerror})"
            raise _damaged(self.folder, self.kind, f"{record.name} {fault}")


def manifest_name(kind: Kind) -> str:
    return f"qiln-{kind}.json"


def claim_name(kind: Kind) -> str:
    """The hidden list of the files that Qiln has put into a folder."""
    return f".qiln-{kind}.files"


def write_manifest(
    folder: Path, kind: Kind, key: str, model: str, fields: Mapping[str, Any], cache: Cache
) -> None:
    """Records every file that is in the folder now."""
    files = [
        {"name": name, "size": path.stat().st_size, "xxh128": file_digest(path, cache.digests)}
        for name, path in ((name, folder / name) for name in files_under(folder))
    ]
    head = {"format": f"qiln-{kind}", "version": FORMAT_VERSION, "made_by": VERSION}
    content = {**head, "key": key, "model": model, "files": files, **fields}
    (folder / manifest_name(kind)).write_text(sealed(content), encoding="utf-8")


def sealed(content: Mapping[str, Any]) -> str:
    """A manifest's text: one field a line, and last the checksum of all the others."""
    plain = json.loads(json.dumps(content))  # as a reader will see it
    plain["checksum"] = digest_of(plain)
    lines = (f" {json.dumps(name)}: {json.dumps(value)}" for name, value in plain.items())
    return "{\n" + ",\n".join(lines) + "\n}\n"


def read_manifest(folder: Path, kind: Kind) -> Manifest:
    """Checks the manifest itself, but not yet the files that it lists."""
    content = _read_json(folder, kind)
    version = content.get("version")
    if content.get("format") != f"qiln-{kind}" or type(version) is not int or version < 1:
        raise _damaged(folder, kind, "its manifest names no known format")
    if version > FORMAT_VERSION:
        raise PackageError(
            f"the {kind} in {folder} has format version {version}, which is newer than the "
            f"version {FORMAT_VERSION} that Qiln {VERSION} reads; upgrade Qiln, or make it again"
        )
    if content.pop("checksum", None) != digest_of(content):
        raise _damaged(folder, kind, "its manifest does not match its checksum")
    try:
        files = msgspec.convert(content.get("files"), tuple[FileRecord, ...])
        key, model = (msgspec.convert(content.get(name), str) for name in ("key", "model"))
    except ValueError as error:
        raise _damaged(folder, kind, f"in its manifest, {error}") from error
    if not (key.isascii() and key.replace("-", "").isalnum() and len(key) <= 64):
        raise _damaged(folder, kind, "its manifest has no valid key")
    if not all(is_inner_path(record.name) for record in files):
        raise _damaged(folder, kind, "its manifest lists a file outside its folder")
    return Manifest(folder, kind, key, model, files, content)


def read_export(path: StrPath) -> Export:
    """Takes the .onnx file or its folder, and checks every file."""
    path = Path(path).expanduser().absolute()
    is_file = path.is_file() or (path.suffix == ".onnx" and not path.is_dir())
    folder = path.parent if is_file else path
    described = (folder / manifest_name("export")).exists()
    if is_file and not described and not path.exists():
        raise PackageError(f"there is no file {path}")
    if is_file and not described:
        raise _foreign(path)
    manifest = read_manifest(folder, "export")
    if is_file and path.name != manifest.field("onnx", str):
        raise _foreign(path) if path.exists() else PackageError(f"there is no file {path}")
    manifest.verify(Cache())
    return as_export(manifest)


def read_package(path: StrPath) -> Package:
    """Takes the package's folder, and checks every file."""
    manifest = read_manifest(Path(path).expanduser().absolute(), "package")
    manifest.verify(Cache())
    return as_package(manifest)


def as_export(manifest: Manifest) -> Export:
    manifest = _current(manifest)
    onnx = manifest.field("onnx", str)
    if onnx not in (record.name for record in manifest.files):
        raise _damaged(manifest.folder, "export", "its manifest lists no ONNX file")
    folder = manifest.folder
    return Export(folder, folder / onnx, manifest.key, _info(manifest), _generation(manifest))


def as_package(manifest: Manifest) -> Package:
    manifest = _current(manifest)
    details, chosen = manifest.content.get("details"), manifest.content.get("options")
    if not isinstance(details, dict) or not isinstance(chosen, dict) or not chosen.get("target"):
        raise _damaged(manifest.folder, "package", "its manifest lacks the target or details")
    try:
        options = Options.parse(**chosen)
    except OptionError as error:
        raise _damaged(manifest.folder, "package", f"in its manifest, {error}") from error
    info = _info(manifest)
    return Package(manifest.folder, manifest.key, info, options, details, _generation(manifest))


def _current(manifest: Manifest) -> Manifest:
    if manifest.content["version"] == FORMAT_VERSION:
        return manifest
    from qiln.store.migrations import current_manifest

    try:
        return replace(manifest, content=current_manifest(manifest.content, manifest.folder))
    except (ValueError, RecursionError, CheckpointError) as error:
        raise _damaged(manifest.folder, manifest.kind, first_line(error)) from error


def _generation(manifest: Manifest) -> dict[str, float] | None:
    if manifest.content.get("generation_config") is None:
        return None
    return manifest.field("generation_config", dict[str, bool | int | float])


def _info(manifest: Manifest) -> ModelInfo:
    try:
        return read_info(manifest.content.get("info"))
    except ValueError as error:
        raise _damaged(manifest.folder, manifest.kind, f"in its manifest, info: {error}") from error


def read_info(described: Any) -> ModelInfo:
    """From the JSON of a manifest or an ONNX file. A ValueError names the damage."""
    info = msgspec.convert(described, ModelInfo)
    names = [graph.name for graph in info.graphs]
    # They go into the names of files.
    if not 0 < len(names) == len({name for name in names if re.fullmatch("[a-z_]{1,32}", name)}):
        raise ValueError("its graphs lack names of their own")
    sizes = [info.vocab_size, info.trained_context, info.max_context]
    for graph in info.graphs:
        sizes += [len(graph.outputs), *graph.outputs.values(), graph.length]
        sizes += [graph.rotary_axes, graph.merge]
        sizes += [size for name in graph.inputs for size in graph.entry_shape(name)]
        sizes += [size for shape in graph.kv for size in (shape.heads, *shape.widths)]
        sizes += [size for shape in graph.states for size in shape]
    if not all(size is None or 0 < size < 2**31 for size in sizes):
        raise ValueError("it holds an impossible size")
    return info


def _read_json(folder: Path, kind: Kind) -> dict[str, Any]:
    path = folder / manifest_name(kind)
    try:
        if not path.is_file():
            raise PackageError(f"{folder} is not a Qiln {kind}: it has no {path.name}")
        if path.stat().st_size > LARGEST_MANIFEST:
            raise ValueError(f"over {size_text(LARGEST_MANIFEST)}")
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise _damaged(folder, kind, f"{path.name} cannot be read ({first_line(error)})") from error
    if not isinstance(content, dict):
        raise _damaged(folder, kind, f"{path.name} holds no object")
    return content


class DamagedError(PackageError):
    """Keeps the fault apart from the advice, because the cache mends its own entries."""

    fault = ""


def _damaged(folder: Path, kind: Kind, fault: str) -> DamagedError:
    remedy = "export" if kind == "export" else "compile"
    error = DamagedError(f"the {kind} in {folder} is damaged: {fault}; copy or {remedy} it again")
    error.fault = fault
    return error


def _foreign(path: Path) -> PackageError:
    return PackageError(
        f"{path} is not a Qiln export: no {manifest_name('export')} beside it lists it. "
        "Export the model again with `qiln export MODEL --out FOLDER`"
    )
