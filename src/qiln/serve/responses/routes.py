"""The routes, and the way from a response's items to a conversation."""

from collections.abc import Iterable
from functools import partial

from fastapi import APIRouter, Response

from qiln.serve.bodies import JsonObject, function_tool, named_tool, tool_call
from qiln.serve.content import joined
from qiln.serve.conversations import read_in_turn
from qiln.serve.errors import ApiError
from qiln.serve.holding import uses_model
from qiln.serve.job import Job
from qiln.serve.reply import Reply, encode
from qiln.serve.responses.bodies import Item, NamedFunction, ResponseBody
from qiln.serve.responses.store import History, Store, Stored
from qiln.serve.responses.writer import ResponseWriter
from qiln.serve.route import json_router
from qiln.serve.sampling import read_sampling
from qiln.serve.service import ServedModel, Service


def response_routes(service: Service, store: Store) -> APIRouter:
    router = json_router(service)

    @router.post("/v1/responses")
    @uses_model(service, "generate")
    def create_response(body: ResponseBody, served: ServedModel) -> Response:
        wanted = body.text.format
        history = History()
        if body.previous_response_id is not None:
            history = store.get(body.previous_response_id, param="previous_response_id").history
        earlier, history = history.size, history.extended(_messages(body.input))
        body.store = body.store and history.size < service.settings.max_stored_bytes
        if not history.messages:
            raise ApiError(400, "input is empty. Give a text, or a list of items.", param="input")
        opening = [{"role": "system", "content": body.instructions}] if body.instructions else []
        chat = service.chat(
            [*opening, *history.messages],
            tools=[
                function_tool(t.name, t.description, t.parameters, t.strict) for t in body.tools
            ],
            tool_choice=_tool_choice(body),
            parallel_tool_calls=body.parallel_tool_calls,
            template_kwargs=body.chat_template_kwargs,
            reasoning_effort=body.reasoning.effort,
        )
        sampling = read_sampling(
            body,
            served,
            max_tokens=body.max_output_tokens,
            json_schema={"type": "object"} if wanted.type == "json_object" else wanted.schema_,
            reasoning_budget=body.reasoning_budget,
        )

        def keep(response: JsonObject) -> None:
            if body.store:
                whole = history.extended(_messages(map(Item.model_validate, response["output"])))
                entry = Stored(encode(response).encode(), whole)
                response["store"] = store.keep(response["id"], entry)

        job = Job(served, [chat], sampling, body.stream)
        start = partial(Reply, service, job, ResponseWriter(body, job, keep))
        return read_in_turn(service, served, chat, start, earlier)

    @router.get("/v1/responses/{response_id}")
    def get_response(response_id: str) -> Response:
        return Response(store.get(response_id).response, media_type="application/json")

    @router.delete("/v1/responses/{response_id}")
    def delete_response(response_id: str) -> JsonObject:
        store.get(response_id, remove=True)
        return {"id": response_id, "object": "response.deleted", "deleted": True}

    return router


def _tool_choice(body: ResponseBody) -> str | JsonObject:
    choice = body.tool_choice
    if isinstance(choice, str):
        return choice
    if isinstance(choice, NamedFunction):
        return named_tool(choice.name)
    allowed = {"mode": choice.mode, "tools": [named_tool(tool.name) for tool in choice.tools]}
    return {"type": "allowed_tools", "allowed_tools": allowed}


def _messages(items: Iterable[Item]) -> list[JsonObject]:
    """Reasoning, text and calls in a row are one turn of the assistant's."""
    messages: list[JsonObject] = []
    for item in items:
        if item.type == "function_call_output":
            messages.append({"role": "tool", "content": item.output, "tool_call_id": item.call_id})
            continue
        if item.type == "message" and item.role != "assistant":
            messages.append({"role": item.role, "content": item.content})
            continue
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        turn = messages[-1]
        if item.type == "function_call":
            call = tool_call(item.call_id, item.name, item.arguments)
            turn.setdefault("tool_calls", []).append(call)
        elif text := item.content or item.summary:
            key = "content" if item.type == "message" else "reasoning_content"
            if item.type != "message" and not isinstance(text, str):
                raise ApiError(400, "Reasoning takes no picture.", param="input")
            turn[key] = joined([turn[key], text]) if turn.get(key) else text
    return messages
