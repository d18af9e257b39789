"""Puts a query and a document into a chat template, as sentence-transformers' CrossEncoder does."""

import json
from functools import lru_cache
from itertools import takewhile
from typing import Any

from qiln.chat.template import render
from qiln.errors import RequestError
from qiln.info import PoolingInfo
from qiln.tokenizer.tokenizer import Tokenizer

Parts = str | tuple[str, str]

_ROLES = "query", "document"
_SIGNS_OF_PARTS = "content[0]", ".type", "'type'", '"type"', "message.content["


class PairTemplate:
    def __init__(self, tokenizer: Tokenizer, pooling: PoolingInfo) -> None:
        self._tokenizer, settings = tokenizer, json.loads(pooling.template_settings or "{}")
        name = settings.pop("chat_template", "default")
        self.source: str = tokenizer.templates.get(name, "")
        self._variables = {**tokenizer.special_tokens, "add_generation_prompt": False, **settings}
        guessed = any(sign in self.source for sign in _SIGNS_OF_PARTS)
        self._in_parts = {"flat": False, "structured": True}.get(pooling.message_form, guessed)
        self.ending = lru_cache(2)(self._ending)

    def carries_pairs(self) -> bool:
        """An ordinary chat template may drop these roles, or refuse them."""
        try:
            return len({self._text(pair, "") for pair in (("a", "b"), ("c", "b"), ("a", "c"))}) == 3
        except RequestError:
            return False

    def names_the_roles(self) -> bool:
        return all(f"'{role}'" in self.source.replace('"', "'") for role in _ROLES)

    def carries(self, prompt: str) -> bool:
        return self._text(_ROLES, prompt) != self._text(_ROLES, "")

    def ids(self, parts: Parts, prompt: str) -> list[int]:
        return self._tokenizer.encode(self._text(parts, prompt), add_special=False)

    def _ending(self, prompt: str, is_pair: bool) -> list[int]:
        """The tokens after any text. The score is read at their end, so truncation keeps them."""
        one, other = (self.ids((x, x) if is_pair else x, prompt) for x in ("0", "1 2 3 4"))
        from_end = zip(reversed(one), reversed(other), strict=False)
        count = sum(1 for _ in takewhile(lambda both: both[0] == both[1], from_end))
        return one[len(one) - count :] if count < min(len(one), len(other)) else []

    def _text(self, parts: Parts, prompt: str) -> str:
        turns = [("user", parts)] if isinstance(parts, str) else zip(_ROLES, parts, strict=True)
        messages: list[dict[str, Any]] = [
            {"role": role, "content": [{"type": "text", "text": text}] if self._in_parts else text}
            for role, text in (*[("system", prompt)] * bool(prompt), *turns)
        ]
        return render(self.source, messages, None, self._variables)
