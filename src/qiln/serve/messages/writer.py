"""A message, whole or as events.

Anthropic's clients complete unfinished JSON, which would turn a truncated call into another call.
So, as on its own servers, a tool's input is sent once it is whole, unless the tool asks otherwise.
"""

import uuid
from base64 import b64decode, b64encode
from collections.abc import Iterable, Iterator, Sequence

from qiln.engine.results import Piece, Result
from qiln.serve.blocks import Block, Blocks, Change
from qiln.serve.bodies import JsonObject
from qiln.serve.errors import ApiError
from qiln.serve.messages.bodies import MessageBody
from qiln.serve.reply import encode, named_event
from qiln.serve.service import ServedModel

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_SIGNATURE = "qiln"  # clients drop thinking that has none


def thinking_in(signature: str) -> str:
    """Thinking that is not displayed travels in the signature, so that the next turn has it."""
    try:
        maker, sealed = signature.split(":")
        return b64decode(sealed).decode() if maker == _SIGNATURE else ""
    except ValueError:
        return ""


class MessageWriter:
    def __init__(self, body: MessageBody, served: ServedModel) -> None:
        self.id = f"msg_{uuid.uuid4().hex}"
        self._head = {"id": self.id, "type": "message", "role": "assistant", "model": served.name}
        self._stops, self._tokenizer = body.stop_sequences, served.need_tokenizer()
        self._eager = {tool.name for tool in body.tools if tool.eager_input_streaming}
        self._hides_thinking = body.thinking is not None and body.thinking.display == "omitted"
        self._blocks = Blocks()
        self._index = -1
        self._prompt_tokens = 0
        self._started = False

    def whole(self, prompts: Sequence[list[int]], ends: Sequence[Piece]) -> Iterable[str]:
        self._blocks.take_all(ends[0].parts)
        content = [self._content(block, whole=True) for block in self._blocks.closed]
        ending, usage = self._ending(ends[0])
        return [encode({**self._head, "content": content, **ending, "usage": usage})]

    def opening(self, prompts: Sequence[list[int]]) -> str:
        self._prompt_tokens = len(prompts[0])
        return ""

    def events(self, choice: int, piece: Piece) -> str:
        start = "" if self._started else self._start(piece)
        return start + self._events(self._blocks.follow(piece.parts))

    @staticmethod
    def heartbeat() -> str:
        return named_event("ping", {})

    def closing(self, ends: Sequence[Piece]) -> str:
        ending, usage = self._ending(ends[0])
        last = named_event("message_delta", {"delta": ending, "usage": usage})
        return self._events(self._blocks.close()) + last + named_event("message_stop", {})

    @staticmethod
    def failure(error: ApiError) -> str:
        return named_event("error", error.anthropic_body())

    def _start(self, piece: Piece) -> str:
        """It waits for the first piece, as clients take the prompt's counts from here."""
        self._started = True
        unknown = {"stop_reason": None, "stop_sequence": None}
        usage = _usage(self._prompt_tokens, piece.cached_tokens, 0)
        message: JsonObject = {**self._head, "content": [], **unknown, "usage": usage}
        return named_event("message_start", {"message": message})

    def _events(self, changes: Iterable[tuple[Change, Block]]) -> str:
        return "".join([event for change in changes for event in self._changed(*change)])

    def _changed(self, change: Change, block: Block) -> Iterator[str]:
        held = block.kind == "call" and block.name not in self._eager
        if held and change != "closed":
            return
        if held or change == "opened":
            self._index += 1
            yield self._event("start", content_block=self._content(block, whole=False))
        kind, key = _DELTAS[block.kind]
        if not (block.kind == "reasoning" and self._hides_thinking):
            for text in block.pieces if held else block.pieces[-1:] if change == "grew" else ():
                yield self._event("delta", delta={"type": kind, key: text})
        if change == "closed" and block.kind == "reasoning":
            signed = {"type": "signature_delta", "signature": self._signature(block)}
            yield self._event("delta", delta=signed)
        if change in ("closed", "dropped"):
            yield self._event("stop")

    def _event(self, kind: str, **fields: object) -> str:
        return named_event(f"content_block_{kind}", {"index": self._index, **fields})

    def _content(self, block: Block, whole: bool) -> JsonObject:
        text = block.text if whole else ""
        if block.kind == "call":
            given = block.call.arguments if whole and block.call else {}
            return {
                "type": "tool_use",
                "id": f"toolu_{block.id}",
                "name": block.name,
                "input": given,
            }
        if block.kind == "content":
            return {"type": "text", "text": text}
        shown = "" if self._hides_thinking else text
        signature = self._signature(block) if whole else ""
        return {"type": "thinking", "thinking": shown, "signature": signature}

    def _signature(self, block: Block) -> str:
        if not self._hides_thinking:
            return _SIGNATURE
        return f"{_SIGNATURE}:{b64encode(block.text.encode()).decode()}"

    def _ending(self, end: Piece) -> tuple[JsonObject, JsonObject]:
        result = end.result
        assert result is not None
        reason, sequence = "max_tokens", None
        if result.finish_reason == "stop":
            sequence = None if result.tool_calls else self._stop_sequence(result)
            reason = (
                "tool_use" if result.tool_calls else "stop_sequence" if sequence else "end_turn"
            )
        usage = _usage(result.prompt_tokens, result.cached_tokens, len(result.token_ids))
        return {"stop_reason": reason, "stop_sequence": sequence}, usage

    def _stop_sequence(self, result: Result) -> str | None:
        """It is in the tokens, though not in the text."""
        if not self._stops:
            return None
        if result.stop_token is None:
            rest = self._tokenizer.decode(result.token_ids)[len(result.text) :]
        else:
            rest = self._tokenizer.decode([result.stop_token], skip_special=False)
            return rest if rest in self._stops else None
        return min((stop for stop in self._stops if stop in rest), key=rest.find, default=None)


def _usage(prompt: int, cached: int, written: int) -> JsonObject:
    return {
        "input_tokens": prompt - cached,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": written,
    }
