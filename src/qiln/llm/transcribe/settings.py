"""What a caller can ask of a transcription."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from reprlib import repr as brief
from typing import Any, Literal

from qiln.engine.sampling.settings import Sampling
from qiln.errors import RequestError
from qiln.wording import suggestion

_CHOICES: dict[str, tuple[Any, ...]] = {
    "task": ("transcribe", "translate"),
    "timestamps": ("segment", "word", None),
    "skip_silence": (True, False),
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    language: str | None = None  # None: found from the first speech
    task: Literal["transcribe", "translate"] = "transcribe"  # translation is into English
    prompt: str | None = None  # names and spellings to expect
    timestamps: Literal["segment", "word"] | None = "segment"
    temperature: float | None = None  # None: greedy, and hotter for a window that fails
    skip_silence: bool = True

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            value = getattr(self, name)
            if not any(value is c or (isinstance(value, str) and value == c) for c in choices):
                listed = " or ".join(map(repr, choices))
                raise RequestError(f"{name} is {listed}, not {brief(value)}")
        for name in ("language", "prompt"):
            if not isinstance(value := getattr(self, name), str | None):
                raise RequestError(f"{name} must be a text, not {brief(value)}")
            self.__dict__[name] = (value or "").strip() or None
        if self.temperature is not None:
            self.__dict__["temperature"] = Sampling(temperature=self.temperature).temperature

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "Settings":
        known = [field.name for field in fields(cls)]
        for name in given:
            if name not in known:
                raise RequestError(f"unknown setting {brief(name)}{suggestion(name, known)}")
        return cls(**given)

    def refuse(self, model: str, *names: str) -> None:
        """Raises if any of these settings is not its default."""
        for name in names:
            if (value := getattr(self, name)) != getattr(Settings, name):
                raise RequestError(f"{model} cannot honour {name}={brief(value)}; leave it out")
