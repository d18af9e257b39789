"""One line of a prompts file, once it has been read."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from qiln.chat import Chat
from qiln.chat.conversation import templated
from qiln.engine.sampling import Sampling
from qiln.errors import RequestError


@dataclass(frozen=True)
class Entry:
    line: int
    prompt: str | list[Any]  # a text, token ids or messages
    sampling: Sampling
    adapter: str | None = None
    raw: bool = False  # a text goes to the model as it is, without the chat template
    id: Any = None  # the caller's own label, given back with the result
    chat: Mapping[str, Any] = field(default_factory=dict)  # fields of `Chat` besides its messages

    def as_prompt(self, system: str | None, has_template: bool) -> Any:
        prompt = templated(self.prompt, self.raw, system, has_template)
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], dict):
            return Chat(prompt, **self.chat)
        if self.chat and prompt:
            raise RequestError(f"{min(self.chat)} needs a chat template, and a prompt not raw")
        return prompt


@dataclass(frozen=True)
class BadLine:
    line: int
    problem: str
    id: Any = None
