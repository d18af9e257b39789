"""The routes, and the way from Anthropic's blocks to a conversation."""

from collections.abc import Iterator
from functools import partial
from itertools import groupby

from fastapi import APIRouter, Response

from qiln.chat.conversation import Chat
from qiln.chat.values import to_json
from qiln.serve.bodies import JsonObject, function_tool, named_tool, tool_call
from qiln.serve.content import joined
from qiln.serve.conversations import read_in_turn
from qiln.serve.errors import ApiError
from qiln.serve.holding import uses_model
from qiln.serve.job import Job, Waiting
from qiln.serve.messages.bodies import ContentBlock, CountBody, CustomTool, MessageBody
from qiln.serve.messages.writer import MessageWriter, thinking_in
from qiln.serve.reply import Reply
from qiln.serve.route import json_response, json_router
from qiln.serve.sampling import read_sampling
from qiln.serve.service import ServedModel, Service


def message_routes(service: Service) -> APIRouter:
    router = json_router(service)

    @router.post("/v1/messages")
    @uses_model(service, "generate", Waiting(MessageWriter.heartbeat, MessageWriter.failure))
    def create_message(body: MessageBody, served: ServedModel) -> Response:
        wanted = body.output_config.format or body.output_format
        sampling = read_sampling(
            body,
            served,
            max_tokens=body.max_tokens,
            stop=body.stop_sequences,
            json_schema=wanted and wanted.schema_,
            reasoning_budget=body.thinking and body.thinking.budget_tokens,
        )
        chat = _chat(service, body)
        job = Job(served, [chat], sampling, body.stream)
        start = partial(Reply, service, job, MessageWriter(body, served))
        return read_in_turn(service, served, chat, start)

    @router.post("/v1/messages/count_tokens")
    @uses_model(service, "generate")
    def count_tokens(body: CountBody, served: ServedModel) -> Response:
        chat = _chat(service, body)

        def count() -> Response:
            return json_response({"input_tokens": len(served.chat_tokens(chat))})

        return read_in_turn(service, served, chat, count)

    return router


def _chat(service: Service, body: CountBody) -> Chat:
    messages: list[JsonObject] = [{"role": "system", "content": body.system}] if body.system else []
    for role, run in groupby(body.messages, lambda message: message.role):  # a run is one turn
        messages += _turns(role, [block for message in run for block in message.content])
    choice, variables = body.tool_choice, body.chat_template_kwargs
    if body.thinking:
        variables = {"enable_thinking": body.thinking.type != "disabled", **variables}
    mode = "required" if choice.type == "any" else choice.type
    single = choice.disable_parallel_tool_use
    return service.chat(
        messages,
        tools=list(map(_function, body.tools)),
        tool_choice=mode if choice.name is None else named_tool(choice.name),
        parallel_tool_calls=None if single is None else not single,
        template_kwargs=variables,
        reasoning_effort=body.output_config.effort,
        continue_final_message=messages[-1]["role"] == "assistant",
    )


def _function(tool: CustomTool) -> JsonObject:
    examples = [f"Example input: {to_json(each)}" for each in tool.input_examples]
    description = "\n".join(filter(None, [tool.description, *examples])) or tool.description
    return function_tool(tool.name, description, tool.input_schema, tool.strict)


def _turns(role: str, blocks: list[ContentBlock]) -> Iterator[JsonObject]:
    def of(kind: str, home: str = role) -> list[ContentBlock]:
        found = [block for block in blocks if block.type == kind]
        if found and role != home:
            raise ApiError(400, f"A {kind} block belongs to the {home}.", param="messages")
        return found

    said = [b.text if b.type == "text" else b.source for b in blocks if b.type in ("text", "image")]
    turn: JsonObject = {"role": role, "content": joined(said)}
    if thinking := "\n".join(
        b.thinking or thinking_in(b.signature) for b in of("thinking", "assistant")
    ):
        turn["reasoning_content"] = thinking
    if calls := of("tool_use", "assistant"):
        turn["tool_calls"] = [tool_call(block.id, block.name, block.input) for block in calls]
    for result in (results := of("tool_result", "user")):
        content = result.content
        if result.is_error:
            content = f"Error: {content}" if type(content) is str else joined(["Error:", content])
        yield {"role": "tool", "content": content, "tool_call_id": result.tool_use_id}
    if turn["content"] or not results:
        yield turn
