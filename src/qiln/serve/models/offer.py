"""A model that clients may name, whether or not it is loaded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from qiln.serve.models.ollama_model import OllamaModel


@dataclass(frozen=True)
class Offer:
    name: str
    arguments: Mapping[str, Any] = field(default_factory=dict, repr=False)  # for `LLM`
    optional: frozenset[str] = frozenset()  # the arguments that it goes without if they do not suit
    aliases: tuple[str, ...] = ()
    sampling: Mapping[str, Any] = field(default_factory=dict)  # for what a request leaves out
    system: str | None = None  # for a conversation that has no system message
    examples: Sequence[Mapping[str, Any]] = ()  # messages that open every conversation
    adapter: str | None = None  # one of its adapters, which is applied under the model's own name
    keep_alive: float | None = None  # seconds; None: the server's
    ollama: OllamaModel | None = None
    source: str = ""  # as the library knows it
    key: str = field(default="", compare=False)  # of the latest recipe compiled from `source`

    @property
    def adapters(self) -> tuple[str, ...]:
        """Those that clients may name."""
        return tuple(name for name in self.arguments.get("adapters", ()) if name != self.adapter)

    def given(self, arguments: Mapping[str, Any]) -> "Offer":
        """With arguments that are meant for just this model."""
        merged = {**self.arguments, **arguments}
        if adapters := {**self.arguments.get("adapters", {}), **arguments.get("adapters", {})}:
            merged["adapters"] = adapters
        return replace(self, arguments=merged, optional=self.optional - arguments.keys())

    def sharing(self, flags: Mapping[str, Any]) -> "Offer":
        """With arguments that are meant for every model."""
        fixed = self.arguments.keys() - self.optional
        taken = {name: value for name, value in flags.items() if name not in fixed}
        arguments = {**self.arguments, **taken}
        return replace(self, arguments=arguments, optional=self.optional.union(taken))
