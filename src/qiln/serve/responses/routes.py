"""The routes."""

from functools import partial

from fastapi import APIRouter, Response

from qiln.chat.conversation import Chat
from qiln.serve.bodies import JsonObject, named_tool
from qiln.serve.conversations import read_in_turn
from qiln.serve.errors import ApiError
from qiln.serve.holding import uses_model, with_model
from qiln.serve.job import Job, Waiting
from qiln.serve.reply import Reply, encode
from qiln.serve.responses.bodies import Item, NamedTool, ResponseBody
from qiln.serve.responses.items import messages_of, resolved
from qiln.serve.responses.store import History, Store, StoredResponse
from qiln.serve.responses.tools import OfferedTool, function_name, offered_tools
from qiln.serve.responses.writer import ResponseEvents, ResponseWriter
from qiln.serve.route import json_response, json_router
from qiln.serve.sampling import read_sampling
from qiln.serve.service import ServedModel, Service


def response_routes(service: Service, store: Store) -> APIRouter:
    router = json_router(service)

    def read(
        body: ResponseBody, served: ServedModel
    ) -> tuple[Chat, History, list[OfferedTool], int]:
        """The last is how many of its bytes come from the store."""
        history = History()
        if body.previous_response_id is not None:
            history = store.get(body.previous_response_id, param="previous_response_id").history
        refers = any(item.type == "item_reference" for item in body.input)
        earlier, history = history.size, history.extended(messages_of(resolved(body.input, store)))
        if not history.messages:
            raise ApiError(400, "input is empty. Give a text, or a list of items.", param="input")
        opening = [{"role": "system", "content": body.instructions}] if body.instructions else []
        tools = offered_tools(body)
        chat = service.chat(
            [*opening, *history.messages],
            tools=[tool.function() for tool in tools],
            tool_choice=_tool_choice(body),
            parallel_tool_calls=body.parallel_tool_calls,
            template_kwargs=body.chat_template_kwargs,
            reasoning_effort=body.reasoning.effort,
        )
        return chat, history, tools, history.size if refers else earlier

    @router.post("/v1/responses/input_tokens")
    @uses_model(service, "generate")
    def count_tokens(body: ResponseBody, served: ServedModel) -> Response:
        chat, _, _, stored = read(body, served)

        def count() -> Response:
            tokens = len(served.chat_tokens(chat))
            return json_response({"object": "response.input_tokens", "input_tokens": tokens})

        return read_in_turn(service, served, chat, count, stored)

    @router.post("/v1/responses")
    def create_response(body: ResponseBody) -> Response:
        events = ResponseEvents(body)
        waiting = Waiting(events.in_progress, events.failure) if body.stream else None
        answer = partial(respond, body, events)
        return with_model(service, body.model, "generate", answer, waiting=waiting)

    def respond(body: ResponseBody, events: ResponseEvents, served: ServedModel) -> Response:
        wanted = body.text.format
        chat, history, tools, stored = read(body, served)
        body.store = body.store and history.size < service.settings.max_stored_bytes
        events.head["store"] = body.store
        sampling = read_sampling(
            body,
            served,
            max_tokens=body.max_output_tokens,
            json_schema={"type": "object"} if wanted.type == "json_object" else wanted.schema_,
            reasoning_budget=body.reasoning_budget,
        )

        def keep(response: JsonObject) -> None:
            if body.store:
                whole = history.extended(messages_of(map(Item.model_validate, response["output"])))
                entry = StoredResponse(encode(response).encode(), whole)
                response["store"] = store.keep(response["id"], entry)

        job = Job(served, [chat], sampling, body.stream)
        start = partial(Reply, service, job, ResponseWriter(events, job, tools, keep))
        return read_in_turn(service, served, chat, start, stored)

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
    if isinstance(choice, NamedTool):
        return _named(choice)
    allowed = {"mode": choice.mode, "tools": list(map(_named, choice.tools))}
    return {"type": "allowed_tools", "allowed_tools": allowed}


def _named(tool: NamedTool) -> JsonObject:
    return named_tool(function_name(tool.namespace, tool.name))
