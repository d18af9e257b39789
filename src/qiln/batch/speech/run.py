"""One run over recordings. The model is loaded only if something is left for it to do."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import chain
from typing import Any, Protocol

from qiln.batch.keys import Keys
from qiln.batch.settings import RunSettings
from qiln.batch.speech.files import AudioFile, Destination
from qiln.batch.speech.saving import Journal
from qiln.batch.speech.writing import Format
from qiln.errors import QilnError, RequestError, StorageError
from qiln.llm.model import LLM
from qiln.llm.transcribe.results import Transcript
from qiln.llm.transcribe.settings import Settings
from qiln.llm.transcribe.transcriber import Job, Progress
from qiln.media.audio.reading import Recording
from qiln.store.digests import digest_of


class Watcher(Protocol):
    def expect(self, lengths: Mapping[AudioFile, float | None]) -> None:
        """The seconds of each file that can be read, where its header has them."""

    def begin(self) -> None:
        """The model is loaded."""

    def advance(self, file: AudioFile, window: Progress) -> None: ...

    def end(self, file: AudioFile, outcome: Transcript | QilnError | None) -> None:
        """None stands for a transcript that an earlier run saved."""


@dataclass(eq=False)
class _Running:
    file: AudioFile
    journal: Journal | None
    saved_until: float = 0.0


class SpeechRun:
    def __init__(
        self,
        llm_arguments: Mapping[str, Any],
        settings: Settings,
        adapter: str | None,
        format: Format,
        watcher: Watcher,
    ) -> None:
        self._arguments, self._settings, self._adapter = llm_arguments, settings, adapter
        self._format, self._watcher = format, watcher
        self._running: dict[Job, _Running] = {}
        self._opened = ExitStack()

    def run(self, destinations: Sequence[Destination]) -> None:
        with self._opened:
            jobs = self._jobs(destinations)
            if (first := next(jobs, None)) is None:
                return
            self._watcher.begin()
            with closing(self._llm.transcriber.run(chain([first], jobs), self._llm)) as run:
                for job, step in run:
                    running = self._running[job]
                    if not isinstance(step, Progress):
                        self._end(self._running.pop(job), step)
                        continue
                    if running.journal and step.seconds > running.saved_until:
                        running.journal.save_window(running.file, running.saved_until, step)
                        running.saved_until = step.seconds
                    self._watcher.advance(running.file, step)

    @cached_property
    def _llm(self) -> LLM:
        return self._opened.enter_context(LLM(**self._arguments))

    @cached_property
    def _checked_settings(self) -> Settings:
        return self._llm.transcriber.recogniser.check(self._settings)

    @cached_property
    def _keys(self) -> Keys:
        model = RunSettings(self._arguments).key()
        return Keys(digest_of(["transcribe", model, self._adapter, asdict(self._settings)]))

    def _jobs(self, destinations: Sequence[Destination]) -> Iterator[Job]:
        """Outputs are opened as their turn comes, since there can be thousands."""
        opened = {file: _opened(file) for each in destinations for file in each.files}
        self._watcher.expect(
            {file: each.expected for file, each in opened.items() if isinstance(each, Recording)}
        )
        for destination in destinations:
            try:
                journal = self._journal(destination)
            except StorageError as error:
                if len(destinations) == 1:
                    raise
                self._watcher.end(destination.files[0], error)
                continue
            left = set(journal.left if journal else destination.files)
            for file in destination.files:
                recording, running = opened.pop(file), _Running(file, journal)
                if file not in left:
                    self._watcher.end(file, None)
                elif isinstance(recording, QilnError):
                    self._end(running, recording)
                else:
                    done = journal.saved_windows(file) if journal else []
                    running.saved_until = done[-1].seconds if done else 0.0
                    settings = self._checked_settings
                    job = self._llm.transcriber.job(recording, settings, self._adapter, done)
                    self._running[job] = running
                    yield job
            if journal and not left:
                journal.finish_if_done()

    def _journal(self, destination: Destination) -> Journal | None:
        if destination.path is None:
            return None
        journal = Journal(destination.path, destination.files, self._format, self._keys)
        self._opened.callback(journal.close)
        return journal

    def _end(self, running: _Running, outcome: Transcript | QilnError) -> None:
        if running.journal:
            running.journal.save(running.file, outcome)
            running.journal.finish_if_done()
        self._watcher.end(running.file, outcome)


def _opened(file: AudioFile) -> Recording | RequestError:
    try:
        recording = Recording(file.path, file.name)
        recording.check()
    except RequestError as error:
        return error
    return recording
