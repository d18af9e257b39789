"""Takes recordings through a recogniser. The windows of all of them share the batch."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing
from contextvars import copy_context
from dataclasses import dataclass, field, replace
from numbers import Real
from os import PathLike
from threading import Lock
from typing import Any
from weakref import WeakSet

from qiln.engine.generation import Generation
from qiln.engine.requests.intake import one_each
from qiln.engine.requests.request import LoadedAdapter
from qiln.errors import EngineError, QilnError, RequestError
from qiln.info import ModelInfo
from qiln.llm.requests import Requests
from qiln.llm.transcribe.recogniser import Window, recogniser_of
from qiln.llm.transcribe.results import Segment, Transcript, joined
from qiln.llm.transcribe.settings import Settings
from qiln.media.audio.pauses import cut_at_pauses, is_silent
from qiln.media.audio.reading import RATE, Recording
from qiln.progress import warn
from qiln.series import as_inputs, as_list

# How much is read ahead of the results. It bounds memory, however long a recording is.
_WINDOWS_AHEAD = 8
_SIGNAL_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class Progress:
    """One more window of a recording is done."""

    seconds: float  # where it ends
    segments: tuple[Segment, ...]
    language: str | None


@dataclass(frozen=True, eq=False)
class Job:
    """A recording whose settings have passed their checks."""

    recording: Recording
    settings: Settings
    adapter: LoadedAdapter | None = None
    done: Sequence[Progress] = ()  # its first windows, from an earlier run


# Jobs come in order: each one's windows, and then its transcript or its error.
Event = tuple[Job, Progress | Transcript | QilnError]


class Transcriber:
    def __init__(self, info: ModelInfo, requests: Requests, batch: int) -> None:
        self.recogniser = recogniser_of(info, requests.intake_for(None))
        self.requests, self.batch = requests, batch

    def settings(self, **given: Any) -> Settings:
        return self.recogniser.check(Settings.parse(given))

    def job(
        self,
        recording: Recording,
        settings: Settings,
        adapter: str | None = None,
        done: Sequence[Progress] = (),
    ) -> Job:
        return Job(recording, settings, self.requests.adapters.get(adapter), done)

    def transcribe(
        self, recordings: Any, adapters: Any, owner: object, keep_errors: bool, **given: Any
    ) -> list[Any]:
        settings, listed = self.settings(**given), _listed(recordings)
        names = one_each("adapters", as_list(adapters), len(listed))
        outcomes: list[Any] = [None] * len(listed)
        places: dict[Job, int] = {}
        for place, (each, adapter) in enumerate(zip(listed, names, strict=True)):
            try:
                name = None if isinstance(each, str | PathLike) else f"recordings[{place}]"
                recording = Recording(each, name)
                recording.check()
                places[self.job(recording, settings, adapter)] = place
            except RequestError as error:
                if not keep_errors:
                    raise
                outcomes[place] = error
        with closing(self.run(places, owner)) as run:
            for job, outcome in run:
                outcomes[places[job]] = outcome
                if isinstance(outcome, QilnError) and not keep_errors:
                    raise outcome
                if isinstance(outcome, Transcript) and outcome.notice:
                    warn(outcome.notice)
        return outcomes

    def run(self, jobs: Iterable[Job], owner: object) -> "Run":
        return Run(self, jobs, owner)


@dataclass(eq=False, repr=False)
class _Draft:
    """A job's transcript so far."""

    job: Job
    language: Future[str | None] = field(default_factory=Future)  # after its latest window
    segments: list[Segment] = field(default_factory=list)
    error: QilnError | None = None

    def outcome(self) -> Transcript | QilnError:
        recording, text = self.job.recording, joined(each.text for each in self.segments)
        return self.error or Transcript(
            text, self.language.result(), recording.seconds, tuple(self.segments), recording.damage
        )


@dataclass(eq=False, repr=False)
class _Started:
    """A window, or without `heard` the end of a recording."""

    draft: _Draft
    start: float = 0.0
    end: float = 0.0
    heard: Future[tuple[list[Segment], str | None]] | None = None  # with the language


class Run:
    """Jobs under way. One thread iterates, and reads the files; any thread may `cancel`."""

    def __init__(self, transcriber: Transcriber, jobs: Iterable[Job], owner: object) -> None:
        self._recogniser, self._requests = transcriber.recogniser, transcriber.requests
        self._batch, self._owner = transcriber.batch, owner
        self._client = object()  # the engine remembers it, so it must not keep the owner alive
        self._threads = ThreadPoolExecutor(self._batch, "qiln-window")
        self._generations: WeakSet[Generation] = WeakSet()
        self._lock, self._cancelled = Lock(), False
        self._events = self._run(jobs)

    def __iter__(self) -> Iterator[Event]:
        return self._events

    def cancel(self) -> None:
        with self._lock:
            self._cancelled = True
            for generation in list(self._generations):
                generation.cancel()

    def close(self) -> None:
        self._events.close()

    def _run(self, jobs: Iterable[Job]) -> Generator[Event, None, None]:
        ahead: deque[_Started] = deque()
        try:
            for job in jobs:
                with closing(self._start(_Draft(job))) as windows:
                    for started in windows:
                        ahead.append(started)
                        while ahead and self._must_collect(ahead):
                            yield from self._collect(ahead.popleft())
            while ahead:
                yield from self._collect(ahead.popleft())
        finally:
            self.cancel()
            self._threads.shutdown(wait=False)

    def _must_collect(self, ahead: deque[_Started]) -> bool:
        seconds = sum(each.end - each.start for each in ahead)
        full = seconds > (_WINDOWS_AHEAD - 1) * self._recogniser.seconds
        return full or len(ahead) > 4 * self._batch or not ahead[0].heard or ahead[0].heard.done()

    def _start(self, draft: _Draft) -> Generator[_Started, None, None]:
        job = draft.job
        intake = self._requests.intake_of(job.adapter)
        draft.language.set_result(job.done[-1].language if job.done else job.settings.language)
        draft.segments += (segment for each in job.done for segment in each.segments)
        try:
            with closing(job.recording.blocks()) as blocks:
                for first, samples in cut_at_pauses(blocks, self._recogniser.seconds):
                    if draft.error:
                        break
                    if job.done and first / RATE < job.done[-1].seconds:
                        continue
                    window = Window(
                        samples, job.settings, job.adapter, intake, self._submit, draft.language
                    )
                    draft.language = window.language_after
                    heard = self._threads.submit(copy_context().run, self._hear, window)
                    yield _Started(draft, first / RATE, (first + len(samples)) / RATE, heard)
        except RequestError as error:
            draft.error = error
        yield _Started(draft)

    def _hear(self, window: Window) -> tuple[list[Segment], str | None]:
        try:
            skips = self._cancelled or (window.settings.skip_silence and is_silent(window.samples))
            segments = [] if skips else self._recogniser.transcribe(window)
        finally:
            window.found_language(None)
        return segments, window.language_after.result()

    def _submit(self, request: Any, stream: bool) -> Generation:
        with self._lock:
            self._check_wanted()
            started = self._requests.submit(
                [request], self._owner, list[Generation](), stream, self._client
            )
            self._generations.add(started[0])
        return started[0]

    def _check_wanted(self) -> None:
        if self._cancelled:
            raise EngineError("the request was cancelled")

    def _collect(self, started: _Started) -> Iterator[Event]:
        draft, job = started.draft, started.draft.job
        # Neither `cancel` nor a Ctrl-C that lands on another thread ends a wait.
        while started.heard and wait([started.heard], _SIGNAL_POLL_SECONDS).not_done:
            self._check_wanted()
        self._check_wanted()
        if started.heard is None:
            yield job, draft.outcome()
            return
        try:
            segments, language = started.heard.result()
        except RequestError as error:
            draft.error = draft.error or RequestError(f"{job.recording.name}: {error}")
        if draft.error:
            return
        if job.settings.timestamps != "word":
            segments = [replace(each, words=()) for each in segments]
        new = tuple(each.moved(started.start, started.end) for each in segments if each.text)
        draft.segments += new
        yield job, Progress(started.end, new, language)


def _listed(recordings: Any) -> list[Any]:
    """A lone path, file or array of samples counts as one recording."""
    alone = isinstance(recordings, str | bytes | bytearray | memoryview | dict)
    if alone or hasattr(recordings, "read") or not isinstance(recordings, Iterable):
        return [recordings]
    dtype = getattr(recordings, "dtype", None)
    if dtype is not None and getattr(dtype, "kind", "f") in "fiu":  # torch's types have no kind
        return [recordings]
    listed = list(as_inputs("recordings", recordings))
    return [listed] if listed and isinstance(listed[0], Real) else listed
