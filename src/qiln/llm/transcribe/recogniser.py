"""The seam between transcription and a family of models: one window in, its segments out."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, Protocol, TypeVar

import msgspec

from qiln.engine.generation import Generation
from qiln.engine.requests.intake import Intake
from qiln.engine.requests.request import LoadedAdapter
from qiln.engine.results import Result
from qiln.errors import EngineError, PackageError, UnsupportedError
from qiln.info import ModelInfo
from qiln.llm.transcribe.results import Segment
from qiln.llm.transcribe.settings import Settings
from qiln.media.audio.reading import Samples

T = TypeVar("T")


@dataclass(eq=False, repr=False)
class Window:
    """A stretch of a recording, and the way to the engine for it."""

    samples: Samples
    settings: Settings
    adapter: LoadedAdapter | None
    intake: Intake  # the adapter's, if it has its own tokenizer
    submit: Callable[[Any, bool], Generation]  # a checked request, and whether to stream it
    language_before: Future[str | None]
    language_after: Future[str | None] = field(default_factory=Future)

    def run(self, request: Any) -> Result:
        return self.result_of(self.submit(request, False))

    def result_of(self, generation: Generation) -> Result:
        result = generation.result()
        if result.finish_reason == "cancelled":
            raise EngineError("the request was cancelled")
        return result

    def language(self) -> str | None:
        """The one that was asked for, or has been found. It waits for the earlier windows."""
        if language := self.language_before.result():
            self.found_language(language)
        return self.language_after.result() if self.language_after.done() else None

    def found_language(self, language: str | None) -> None:
        """For the recording's later windows, which may be waiting. The first call counts."""
        if not self.language_after.done():
            self.language_after.set_result(self.language_before.result() or language)


class Recogniser(Protocol):
    """The class of that name in a module of `families`, made with (ModelInfo, Intake)."""

    seconds: float  # of the longest window

    def check(self, settings: Settings) -> Settings:
        """Refuses what the model cannot do, and gives the language as its code."""

    def transcribe(self, window: Window) -> list[Segment]:
        """With times from the window's start. Many windows run at once, each on a thread."""


def recogniser_of(info: ModelInfo, intake: Intake) -> Recogniser:
    if info.speech is None:
        raise UnsupportedError(
            f"{info.name} does not recognise speech; try a model such as openai/whisper-base"
        )
    family = info.speech.family
    try:
        if not family.isidentifier():
            raise ModuleNotFoundError("that is no name")
        kind = import_module(f"{__package__}.families.{family}").Recogniser
    except (ModuleNotFoundError, AttributeError) as error:
        raise PackageError(
            f"this release cannot recognise speech as {family!r} ({error}); compile again"
        ) from error
    recogniser: Recogniser = kind(info, intake)
    return recogniser


def speech_settings(info: ModelInfo, kind: type[T]) -> T:
    """A family's own settings, checked against its dataclass."""
    assert info.speech is not None
    try:
        return msgspec.convert(info.speech.settings, kind)
    except ValueError as error:
        raise PackageError(
            f"{info.name} has speech settings that cannot be used ({error}); compile again"
        ) from error
