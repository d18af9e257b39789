"""Results as JSON Lines, and an output file that a later run can carry on with."""

import fcntl
import json
import os
import shutil
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import MISSING, asdict, fields
from itertools import chain
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, BinaryIO

from xxhash import xxh3_64_hexdigest

from qiln.batch.prompts import BadLine, Entry
from qiln.engine.results import Result
from qiln.engine.sampling import Sampling
from qiln.errors import QilnError, StorageError

Item = Entry | BadLine
Outcome = Result | QilnError

_RECORD_START = b'{"line": '
# Digests in format 1 spell these out even at their defaults. Never add to them.
_FORMAT_1_FIELDS = frozenset({
    "line", "prompt", "sampling", "adapter", "raw", "id", "problem", "max_tokens", "temperature",
    "top_k", "top_p", "min_p", "seed", "stop", "stop_token_ids", "ignore_eos", "repetition_penalty",
    "presence_penalty", "frequency_penalty", "logit_bias", "logprobs", "top_logprobs",
    "prompt_logprobs", "json_schema", "regex",
})  # fmt: skip


def result_fields(result: Result) -> dict[str, Any]:
    named = {field.name: getattr(result, field.name) for field in fields(result)}
    return {**named, "timings": asdict(result.timings)}


def record(item: Item, outcome: Outcome) -> dict[str, Any]:
    label = {"line": item.line} if item.id is None else {"line": item.line, "id": item.id}
    if isinstance(outcome, QilnError):
        return {**label, "error": str(outcome)}
    return {**label, **result_fields(outcome)}


def json_line(value: dict[str, Any]) -> bytes:
    # A lone surrogate, in a caller's id, comes out as its JSON escape.
    return json.dumps(value, ensure_ascii=False).encode("utf-8", "backslashreplace") + b"\n"


class OutputFile:
    """Each record carries a digest of its request, so results of other work are never mixed in.

    Lines that failed before are tried again, and their new records take the old ones' places.
    """

    def __init__(self, path: str, settings: str) -> None:
        """`settings` is whatever else decides the results, such as the model."""
        self.kept = 0
        self._path = Path(path).resolve()
        self._settings = settings
        self._retries: deque[int] = deque()  # positions of the failed records
        self._patches: dict[int, bytes] = {}
        if self._path.exists() and not self._path.is_file():
            raise StorageError(f"{path} is not a regular file; use --json and a pipe instead")
        with self._storage_errors():
            self._file = self._open()

    def remaining(self, items: Iterable[Item]) -> Iterator[Item]:
        """Checks the file's records against the first items, and returns those left to run."""
        items, retries, size = iter(items), [], 0
        with self._storage_errors(), open(self._path, "rb") as old:
            for position, line in enumerate(old):
                if not line.endswith(b"\n") and _RECORD_START.startswith(
                    line[: len(_RECORD_START)]
                ):
                    self._file.truncate(size)  # a record that was cut off as it was written
                    break
                item, fields = next(items, None), _parse_record(line)
                if item is not None and "error" in fields and "request" in fields:
                    retries.append(item)
                    self._retries.append(position)
                elif item is not None and fields.get("request") == self._digest(item):
                    self.kept += 1
                else:
                    raise StorageError(
                        f"line {position + 1} of {self._path} is not a result of these prompts and "
                        "settings; choose another --output, or remove that file to start again"
                    )
                size += len(line)
        return chain(retries, items)

    def write(self, item: Item, outcome: Outcome) -> None:
        line = json_line({**record(item, outcome), "request": self._digest(item)})
        with self._storage_errors():
            if not self._retries:
                self._file.write(line)
                self._file.flush()
                return
            self._patches[self._retries.popleft()] = line
            if not self._retries:
                self._apply_patches()

    def close(self) -> None:
        with self._storage_errors():
            try:
                if self._patches:
                    self._apply_patches()
            finally:
                self._file.close()

    def _open(self) -> BinaryIO:
        file = open(self._path, "ab")  # noqa: SIM115
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise StorageError(f"another run is writing {self._path}; wait for it") from None
        return file

    def _apply_patches(self) -> None:
        patches, self._patches = self._patches, {}
        new = NamedTemporaryFile(dir=self._path.parent, prefix=".qiln-", delete=False)  # noqa: SIM115
        try:
            with new, open(self._path, "rb") as old:
                new.writelines(patches.get(position, line) for position, line in enumerate(old))
                new.flush()
                os.fsync(new.fileno())
            shutil.copymode(self._path, new.name)
            os.replace(new.name, self._path)
        finally:
            Path(new.name).unlink(missing_ok=True)
        replaced, self._file = self._file, self._open()
        replaced.close()

    def _digest(self, item: Item) -> str:
        return xxh3_64_hexdigest(f"({self._settings!a}, {_digest_text(item)})".encode())

    @contextmanager
    def _storage_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageError(
                f"cannot write {self._path}: {error.strerror}; mend that and run again to carry on"
            ) from error


def _digest_text(value: object) -> str:
    """As `ascii`, without later fields that are at their defaults, so older files still resume."""
    if not isinstance(value, Entry | BadLine | Sampling):
        return ascii(value)
    shown = []
    for field in fields(value):
        held, factory = getattr(value, field.name), field.default_factory
        default = field.default if factory is MISSING else factory()
        if field.name in _FORMAT_1_FIELDS or held != default:
            shown.append(f"{field.name}={_digest_text(held)}")
    return f"{type(value).__name__}({', '.join(shown)})"


def _parse_record(line: bytes) -> dict[str, Any]:
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError):
        return {}
    return fields if isinstance(fields, dict) and line.endswith(b"\n") else {}
