"""Finds the recordings that a command names, and where the transcript of each goes."""

import os
import shutil
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from tempfile import NamedTemporaryFile

from qiln.batch.compression import inner_suffix
from qiln.batch.formats import TABLES, output_format
from qiln.errors import OptionError, RequestError, StorageError
from qiln.progress import notice

_RECORDINGS = (
    ".wav .wave .w64 .flac .mp3 .mpga .ogg .oga .opus .m4a .m4b .mp4 .m4v .mov .3gp .aac .webm "
    ".weba .mka .mkv .aif .aiff .aifc .caf .amr .wma .wmv .au .avi .mpg .mpeg .wv .ac3"
)
SUFFIXES = {"text": ".txt", "srt": ".srt", "vtt": ".vtt", "json": ".json"}
_FORMATS = {suffix: format for format, suffix in SUFFIXES.items()}
_NOT_RECORDINGS = (*_FORMATS, ".jsonl", *(f".{table}" for table in TABLES))


@dataclass(frozen=True, eq=False)
class AudioFile:
    name: str  # as the user would write it
    path: str
    within: Path  # from the folder that was named


@dataclass(frozen=True)
class Destination:
    path: str | None  # None is standard output
    format: str
    files: Sequence[AudioFile]


def find_files(names: Sequence[str], opened: ExitStack) -> list[AudioFile]:
    found: dict[str, AudioFile] = {}
    for name in dict.fromkeys(names):
        for file in _in_folder(name) if os.path.isdir(name) else [_one_file(name, opened)]:
            found.setdefault(os.path.abspath(file.path), file)
    return list(found.values())


def destinations(
    files: Sequence[AudioFile], output: str | None, format: str | None
) -> list[Destination]:
    if output is not None and (output.endswith(os.sep) or os.path.isdir(output)):
        return _in_output_folder(files, output, format or "text")
    if output is not None:
        format = _format_of(output, format)
    if len(files) > 1 and format in ("srt", "vtt"):
        raise OptionError(
            f"subtitles are for one recording, and there are {len(files)}; "
            f"write a file for each, with --output FOLDER/ --format {format}"
        )
    return [Destination(output, format or "text", files)]


def _format_of(output: str, asked: str | None) -> str:
    suffix = inner_suffix(output)
    named = _FORMATS.get(suffix) or output_format(output)
    if suffix in _NOT_RECORDINGS or named in TABLES:
        if asked not in (None, named) and (asked, named) != ("json", "jsonl"):
            raise OptionError(f"--output {output} is not named as --format {asked}; leave that out")
        return named
    if asked is None:
        raise OptionError(
            f"end --output {output} with {', '.join(_NOT_RECORDINGS)}, or with / for a folder"
        )
    return asked


def _in_output_folder(files: Sequence[AudioFile], folder: str, format: str) -> list[Destination]:
    """talk.mp3 gives talk.srt; but beside talk.wav, it gives talk.mp3.srt."""

    def short(file: AudioFile) -> str:
        return str(file.within.with_suffix(SUFFIXES[format]))

    counts = Counter(short(file).casefold() for file in files)
    taken: dict[str, AudioFile] = {}
    planned = []
    for file in files:
        name = short(file)
        name = f"{file.within}{SUFFIXES[format]}" if counts[name.casefold()] > 1 else name
        if (other := taken.setdefault(name, file)) is not file:
            raise OptionError(
                f"{other.name} and {file.name} would both be written to {name}; "
                "name the folder that holds them both"
            )
        planned.append(Destination(os.path.join(folder, name), format, [file]))
    return planned


def _one_file(name: str, opened: ExitStack) -> AudioFile:
    """What comes through a pipe is copied, since it is read more than once."""
    within = Path("stdin" if name == "-" else os.path.basename(name) or "recording")
    if name != "-" and (os.path.isfile(name) or not os.path.exists(name)):
        return AudioFile(name, name, within)
    if name == "-" and sys.stdin.isatty():
        raise OptionError("- reads a recording from standard input, which is a terminal here")
    try:
        copy = opened.enter_context(NamedTemporaryFile(prefix="qiln-"))  # noqa: SIM115
        with open(0 if name == "-" else name, "rb", closefd=name != "-") as pipe:
            shutil.copyfileobj(pipe, copy)
        copy.flush()
    except OSError as error:
        raise StorageError(f"cannot copy {name}: {error.strerror}; give a file") from None
    return AudioFile("standard input" if name == "-" else name, copy.name, within)


def _in_folder(folder: str) -> list[AudioFile]:
    known, found, others = _RECORDINGS.split(), [], []
    for path in _walk(folder):
        if (suffix := os.path.splitext(path)[1].lower()) in known:
            found.append(AudioFile(path, path, Path(os.path.relpath(path, folder))))
        elif suffix not in _NOT_RECORDINGS:
            others.append(path)
    if not found:
        raise RequestError(f"{folder} holds no recording, such as a .wav or .mp3 file")
    if others:
        notice(f"passing over {len(others)} files not named as recordings, such as {others[0]}")
    return found


def _walk(folder: str) -> Iterator[str]:
    """In order, and without hidden files."""

    def refuse(error: OSError) -> None:
        raise RequestError(f"{error.filename} cannot be read ({error.strerror}); check it")

    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        paths = (os.path.join(parent, name) for name in sorted(names) if not name.startswith("."))
        yield from (path for path in paths if os.path.isfile(path) or not os.path.exists(path))
