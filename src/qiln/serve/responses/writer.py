"""A response, whole or as events."""

import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count

from qiln.engine.results import Piece, Result
from qiln.serve.blocks import Block, Blocks, Change
from qiln.serve.bodies import JsonObject
from qiln.serve.errors import TOO_LONG, ApiError
from qiln.serve.job import Job
from qiln.serve.reply import encode, named_event
from qiln.serve.responses.bodies import ResponseBody
from qiln.serve.responses.tools import OfferedTool, custom_input

_ECHOED = {
    *("instructions", "max_output_tokens", "metadata", "previous_response_id", "reasoning"),
    *("store", "truncation"),
}
_PREFIXES = {"reasoning": "rs", "content": "msg", "call": "fc"}
_STREAMS = {
    "reasoning": "reasoning_text",
    "content": "output_text",
    "call": "function_call_arguments",
}


class ResponseEvents:
    """What needs no model, so that a stream can begin while that loads."""

    def __init__(self, body: ResponseBody) -> None:
        self.id = f"resp_{uuid.uuid4().hex}"
        choice = body.tool_choice
        self.head = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": body.model,
            **body.model_dump(include=_ECHOED),
            "tools": [tool.model_dump(exclude_unset=True) for tool in body.tools],
            "tool_choice": choice
            if isinstance(choice, str)
            else choice.model_dump(exclude_unset=True),
            "text": {"format": body.text.format.model_dump(by_alias=True, exclude_unset=True)},
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "temperature": body.temperature,
            "top_p": body.top_p,
            "status": "in_progress",
            "output": [],
            "usage": None,
            "error": None,
            "incomplete_details": None,
        }
        self._sequence, self._is_created = count(), False

    def event(self, kind: str, **fields: object) -> str:
        return named_event(f"response.{kind}", {"sequence_number": next(self._sequence), **fields})

    def in_progress(self) -> str:
        """The first time, it is created too: clients take no event before that one."""
        kinds = ["in_progress"] if self._is_created else ["created", "in_progress"]
        self._is_created = True
        return "".join(self.event(kind, response=self.head) for kind in kinds)

    def failure(self, error: ApiError) -> str:
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        if error.code == TOO_LONG:  # agents then shorten the conversation
            code = TOO_LONG
        failed = {**self.head, "status": "failed", "error": {"code": code, "message": str(error)}}
        return self.event("failed", response=failed)


class ResponseWriter:
    def __init__(
        self,
        events: ResponseEvents,
        job: Job,
        tools: Sequence[OfferedTool],
        keep: Callable[[JsonObject], None],
    ) -> None:
        """`keep` gets the finished response, before the client does, and may correct `store`."""
        self.id, self._head, self._stream = events.id, events.head, events
        self._event, sampling = events.event, job.sampling
        self._head.update(
            model=job.served.name, temperature=sampling.temperature, top_p=sampling.top_p
        )
        self._tokenizer, self._keep = job.served.need_tokenizer(), keep
        self._tools = {each.function_name: each for each in tools}
        self._blocks = Blocks()
        self._index = -1

    def whole(self, prompts: Sequence[list[int]], ends: Sequence[Piece]) -> Iterable[str]:
        self._blocks.take_all(ends[0].parts)
        return [encode(self._finished(ends[0]))]

    def opening(self, prompts: Sequence[list[int]]) -> str:
        return self._stream.in_progress()

    def events(self, choice: int, piece: Piece) -> str:
        changes = self._blocks.follow(piece.parts)
        return "".join([event for change in changes for event in self._changed(*change)])

    def heartbeat(self) -> str:
        """Codex counts no comment as a sign of life."""
        return self._stream.in_progress()

    def closing(self, ends: Sequence[Piece]) -> str:
        status = "completed" if ends[0].finish_reason == "stop" else "incomplete"
        events = [e for change in self._blocks.close() for e in self._changed(*change, status)]
        return "".join([*events, self._event(status, response=self._finished(ends[0]))])

    def failure(self, error: ApiError) -> str:
        return self._stream.failure(error)

    def _changed(self, change: Change, block: Block, status: str = "completed") -> Iterator[str]:
        """A dropped call's item is never done, and the finished response lacks it."""
        self._index += change == "opened"
        is_call, stream = block.kind == "call", _STREAMS[block.kind]
        place = {"item_id": self._item_id(block), "output_index": self._index}
        if not is_call:
            place["content_index"] = 0
        scores: JsonObject = {"logprobs": []} if block.kind == "content" else {}
        is_custom = is_call and self._tools[block.name].is_custom
        if change == "grew" and not is_custom:
            yield self._event(f"{stream}.delta", **place, delta=block.pieces[-1], **scores)
        elif change == "opened":
            item = {**self._item(block, "in_progress"), **({} if is_call else {"content": []})}
            yield self._event("output_item.added", output_index=self._index, item=item)
            if not is_call:
                yield self._event("content_part.added", **place, part=_part(block))
        elif change == "closed":
            item = self._item(block, status)
            if is_custom:  # its text is known only once the JSON round it is whole
                yield self._event("custom_tool_call_input.delta", **place, delta=item["input"])
                yield self._event("custom_tool_call_input.done", **place, input=item["input"])
            elif is_call:
                yield self._event(
                    f"{stream}.done", **place, name=item["name"], arguments=block.text
                )
            else:
                yield self._event(f"{stream}.done", **place, text=block.text, **scores)
                yield self._event("content_part.done", **place, part=_part(block))
            yield self._event("output_item.done", output_index=self._index, item=item)

    def _finished(self, end: Piece) -> JsonObject:
        assert end.result is not None
        output = [self._item(block, "completed") for block in self._blocks.closed]
        response = {**self._head, "status": "completed", "output": output}
        if end.finish_reason != "stop":
            response.update(status="incomplete", incomplete_details={"reason": "max_output_tokens"})
            if output and "call_id" not in output[-1]:
                output[-1]["status"] = "incomplete"
        response["usage"] = self._usage(end.result)
        self._keep(response)
        return response

    def _item_id(self, block: Block) -> str:
        """It holds the response's, by which an `item_reference` finds it."""
        return f"{_PREFIXES[block.kind]}_{self.id.removeprefix('resp_')}{block.id}"

    def _item(self, block: Block, status: str) -> JsonObject:
        item = {"id": self._item_id(block), "status": status}
        if block.kind == "reasoning":
            return {"type": "reasoning", **item, "summary": [], "content": [_part(block)]}
        if block.kind == "content":
            return {"type": "message", **item, "role": "assistant", "content": [_part(block)]}
        offered = self._tools[block.name]
        item.update(call_id=f"call_{block.id}", name=offered.tool.name)
        if offered.namespace:
            item["namespace"] = offered.namespace
        if offered.is_custom:
            text = custom_input(block.call) if block.call else ""
            return {"type": "custom_tool_call", **item, "input": text}
        return {"type": "function_call", **item, "arguments": block.text}

    def _usage(self, result: Result) -> JsonObject:
        written = len(result.token_ids)
        thought = len(self._tokenizer.encode(result.reasoning, False)) if result.reasoning else 0
        return {
            "input_tokens": result.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": result.cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": written,
            "output_tokens_details": {"reasoning_tokens": min(thought, written)},
            "total_tokens": result.prompt_tokens + written,
        }


def _part(block: Block) -> JsonObject:
    part = {"type": _STREAMS[block.kind], "text": block.text}
    return {**part, "annotations": [], "logprobs": []} if block.kind == "content" else part
