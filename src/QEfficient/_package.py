"""A package as QEfficient's scripts see it: where it lies, and the files beside it."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from QEfficient._errors import MissingFileError
from QEfficient._sampler import SamplerSettings
from QEfficient._target import CompileSettings, PathLike
from qiln import progress
from qiln.checkpoint.files import read_json
from qiln.checkpoint.hub import Hub, open_repository
from qiln.checkpoint.layout import tokenizer_files
from qiln.checkpoint.source import is_gguf
from qiln.errors import CheckpointError, OptionError, PackageError, UnsupportedError
from qiln.info import VISION
from qiln.options import Options
from qiln.pipeline import stage_of
from qiln.store.artifacts import Package
from qiln.store.disk import write_atomically, writing_to
from qiln.store.manifest import as_package, read_manifest
from qiln.store.migrations.format_1 import current_qefficient_record
from qiln.targets.fixed.signature import specialisations
from qiln.targets.speculative import with_drafts
from qiln.tokenizer.tokenizer import Tokenizer, load_tokenizer

QPC_FOLDER = "qpcs"
SPECIALIZATIONS = "specializations.json"
VISION_FOLDER = "vision"  # beside a package, it stands for the tower's program in that package
RECORD = "qefficient.json"  # what the package's own manifest has no place for
EXPORT_AGAIN = (
    "export the model again with `python -m QEfficient.cloud.export --model_name NAME`, "
    "and compile that file"
)


@dataclass(frozen=True)
class Views:
    """What a package's program is wrapped in when it is opened."""

    draft_lengths: tuple[int, ...] = ()
    sampler: SamplerSettings | None = None
    last_window: bool = False


def find_package(qpc_path: PathLike) -> Path:
    """Takes what `compile` returned, or the folder that it was given."""
    folder = Path(qpc_path).expanduser()
    for candidate in (folder, folder / QPC_FOLDER):
        if stage_of(candidate) == "package" or (candidate / "programqpc.bin").is_file():
            return candidate
    raise MissingFileError(f"there is no compiled package in {folder}; give what compile returned")


def write_records(package: Package, options: Options, settings: CompileSettings) -> None:
    lengths = settings.draft_lengths
    if lengths and package.info.main.states:
        raise UnsupportedError(
            f"num_speculative_tokens is refused: {package.info.name} has recurrent state, which "
            "cannot go back after a rejected draft; leave it out"
        )
    shapes = with_drafts(specialisations(package.info.main, options), lengths)
    as_text = [{name: str(value) for name, value in shape.items()} for shape in shapes]
    record = {
        "package": package.key,
        "num_speculative_tokens": max(lengths, default=0),
        "draft_lengths": lengths,
        "sampler": settings.sampler and asdict(settings.sampler),
        "last_window": settings.last_window,
        "options_without_effect": settings.idle_options(options.target),
    }
    parent = package.folder.parent
    with writing_to(parent):
        write_atomically(
            parent / SPECIALIZATIONS, json.dumps({"specializations": as_text}, indent=1)
        )
        write_atomically(package.folder / RECORD, json.dumps(record, indent=1, default=str))


def write_vision_folder(package: Path) -> Path:
    folder = package.with_name(VISION_FOLDER)
    with writing_to(folder):
        folder.mkdir(exist_ok=True)
        write_atomically(folder / RECORD, json.dumps({"graph": VISION}))
    return folder


def is_vision_folder(path: Path) -> bool:
    return path.is_dir() and read_json(path / RECORD, optional=True) == {"graph": VISION}


def read_views(folder: Path, key: str) -> Views:
    record = read_json(folder / RECORD, optional=True)
    if record.get("package") != key:
        return Views()
    lengths = current_qefficient_record(record)["draft_lengths"]
    damaged = PackageError(f"{folder / RECORD} is damaged; compile the package again")
    if type(lengths) is not list or any(type(k) is not int or k < 0 for k in lengths):
        raise damaged
    try:
        sampler = SamplerSettings(**record["sampler"]) if record.get("sampler") else None
    except (TypeError, OptionError):
        raise damaged from None
    return Views(tuple(lengths), sampler, bool(record.get("last_window")))


def get_compilation_dims(qpc_path: PathLike) -> tuple[int, int]:
    """The prefill's batch size, and the context length."""
    folder = Path(qpc_path).expanduser().absolute()
    if stage_of(folder) == "package":
        package = as_package(read_manifest(folder, "package"))
        prefill = specialisations(package.info.main, package.options)[0]
        return prefill["batch_size"], prefill.get("ctx_len", prefill["seq_len"])
    path = folder.parent / SPECIALIZATIONS
    if not path.is_file():
        raise MissingFileError(f"there is no {path}; give the folder that compile returned")
    try:
        entries = [entry.get("symbols", entry) for entry in read_json(path)["specializations"]]
        symbols = min(entries, key=lambda x: (-int(x.get("seq_len", 1)), int(x["batch_size"])))
        return int(symbols["batch_size"]), int(symbols.get("ctx_len") or symbols["seq_len"])
    except (LookupError, TypeError, ValueError, AttributeError):
        raise PackageError(f"{path} gives no batch_size and ctx_len; compile again") from None


def tokenizer_of(model: PathLike, hub: Hub, package: Package) -> Tokenizer:
    """The named model's tokenizer, or failing that, the copy in the package."""
    try:
        repository = open_repository(model, hub)
        # A GGUF file's tokenizer went into the package. One that lies beside it may be another's.
        if is_gguf(repository) and (packed := load_tokenizer(package.folder)):
            return packed
        repository.fetch(files := tokenizer_files(repository.files))
        if files and (tokenizer := load_tokenizer(repository.folder)):
            return tokenizer
        raise CheckpointError(f"{model} has no tokenizer; name a model that has one")
    except CheckpointError as error:
        packed = load_tokenizer(package.folder)
        if packed is None:
            raise
        progress.notice(f"using the package's own tokenizer, as {error}")
        return packed
