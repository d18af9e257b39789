"""A model that clients may name, whether or not it is loaded."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Offer:
    name: str
    arguments: Mapping[str, Any] = field(default_factory=dict, repr=False)  # for `LLM`
    aliases: tuple[str, ...] = ()
    sampling: Mapping[str, Any] = field(default_factory=dict)  # for what a request leaves out
    system: str | None = None  # for a conversation that has no system message
    adapter: str | None = None  # one of its adapters, which is applied under the model's own name
    keep_alive: float | None = None  # seconds; None: the server's

    @property
    def adapters(self) -> tuple[str, ...]:
        """Those that clients may name."""
        return tuple(name for name in self.arguments.get("adapters", ()) if name != self.adapter)
