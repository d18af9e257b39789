"""One output's journal. Recordings count by their content, and are saved a window at a time."""

import os
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import msgspec

from qiln.batch.entry import Entry
from qiln.batch.keys import Keys
from qiln.batch.paths import beside
from qiln.batch.record_file import RecordFile
from qiln.batch.records import json_line, parse_record
from qiln.batch.saved import storage_errors
from qiln.batch.speech.files import AudioFile
from qiln.batch.speech.writing import Format
from qiln.batch.whole_output import WholeOutput
from qiln.engine.sampling.settings import Sampling
from qiln.errors import QilnError
from qiln.llm.transcribe.results import Transcript
from qiln.llm.transcribe.transcriber import Progress
from qiln.store.cache import Cache
from qiln.store.digests import file_digest

_NO_SAMPLING = Sampling()


class Journal:
    def __init__(self, path: str, files: Sequence[AudioFile], format: Format, keys: Keys) -> None:
        self._path, self._keys = Path(path).resolve(), keys
        self._items = {file: _item(line, file) for line, file in enumerate(files, 1)}
        self._has_results = False
        with ExitStack() as opened, storage_errors(self._path):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._output = opened.enter_context(closing(WholeOutput(path, format.write)))
            left = self._output.remaining(lambda: iter(self._items.values()), [keys])
            self.left = [files[item.line - 1] for item in left]
            self._windows = opened.enter_context(closing(RecordFile(beside(self._path, "windows"))))
            opened.callback(self._windows.remove_if_empty)
            self._offsets: dict[str, list[int]] = {}
            for offset, line in self._windows.lines():
                self._offsets.setdefault(parse_record(line).get("request", ""), []).append(offset)
            self._waiting, self._has_results = len(self.left), len(self.left) < len(files)
            self.close = opened.pop_all().close

    def saved_windows(self, file: AudioFile) -> list[Progress]:
        """What an earlier run had done of it, from the start and without a gap."""
        done: list[Progress] = []
        for offset in self._offsets.get(self._key(file), ()):
            record = parse_record(self._windows.read(offset))
            with suppress(msgspec.ValidationError, KeyError):
                if record["after"] == (done[-1].seconds if done else 0):
                    done.append(msgspec.convert(record["window"], Progress))
        return done

    def save_window(self, file: AudioFile, after: float, window: Progress) -> None:
        line = {"line": self._items[file].line, "request": self._key(file)}
        with storage_errors(self._path):
            self._windows.append(json_line({**line, "after": after, "window": window}))

    def save(self, file: AudioFile, outcome: Transcript | QilnError) -> None:
        self._output.write(self._items[file], outcome)
        self._waiting -= 1
        self._has_results |= isinstance(outcome, Transcript)

    def finish_if_done(self) -> None:
        """Where every recording failed, nothing is written."""
        if self._waiting:
            return
        if self._has_results:
            self._output.finish()
            with storage_errors(self._path):
                self._windows.clear()
        self.close()

    def _key(self, file: AudioFile) -> str:
        return str(self._keys.of(self._items[file]))


def _item(line: int, file: AudioFile) -> Entry:
    try:
        content = file_digest(Path(os.path.expanduser(file.path)), Cache().digests)
    except OSError:
        content = ""  # it will fail, and say why
    return Entry(line, content, _NO_SAMPLING, id=file.name)
