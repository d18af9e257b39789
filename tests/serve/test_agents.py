"""The three protocols, through their makers' own clients."""

import asyncio
import json

import anthropic
import openai
import pydantic
import pytest
from openai.types.responses import Response

from qiln import Sampling
from tests.support.scripted import ANSWER, THOUGHT, WEATHER

ASK = [{"role": "user", "content": "Weather in Paris?"}]
CHAT_TOOLS = [{"type": "function", "function": {"name": "get_weather", "parameters": WEATHER}}]
RESPONSE_TOOLS = [
    {"type": "function", "name": "get_weather", "parameters": WEATHER, "strict": True}
]
MESSAGE_TOOLS = [{"name": "get_weather", "input_schema": WEATHER}]
GREEDY = {"extra_body": {"temperature": 0}}
MID_CALL = 8  # tokens, which end within the city's name
streaming = pytest.mark.parametrize("stream", [False, True])


def chat(server, stream, **fields):
    fields = {"model": "agent", "messages": ASK, "tools": CHAT_TOOLS, **GREEDY, **fields}
    if not stream:
        return server.client.chat.completions.create(**fields).choices[0]
    with server.client.chat.completions.stream(**fields) as events:
        return events.until_done().current_completion_snapshot.choices[0]


def respond(server, stream, **fields):
    fields = {"model": "agent", "input": ASK, "tools": RESPONSE_TOOLS, **GREEDY, **fields}
    if not stream:
        return server.client.responses.create(**fields)
    with server.client.responses.stream(**fields) as events:
        seen = list(events)
    assert [event.sequence_number for event in seen] == list(range(len(seen)))
    done = [event.item.id for event in seen if event.type == "response.output_item.done"]
    assert done == [item.id for item in seen[-1].response.output]
    return seen[-1].response


def message(server, stream, **fields):
    defaults = {"model": "agent", "messages": ASK, "tools": MESSAGE_TOOLS, "max_tokens": 50}
    fields = {**defaults, **GREEDY, **fields}
    if not stream:
        return server.anthropic.messages.create(**fields)
    with server.anthropic.messages.stream(**fields) as events:
        return events.get_final_message()


@streaming
def test_a_tool_loop_in_chat_completions(agent, stream):
    choice = chat(agent, stream)
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.reasoning_content) == ("tool_calls", THOUGHT)
    assert json.loads(call.function.arguments) == {"city": "Paris"} and not choice.message.content
    result = {"role": "tool", "tool_call_id": call.id, "content": "sun"}
    assert chat(agent, stream, messages=[*ASK, choice.message, result]).message.content == ANSWER


@streaming
def test_a_tool_loop_in_responses(agent, stream):
    first = respond(agent, stream)
    thought, call = first.output
    assert (thought.content[0].text, call.name) == (THOUGHT, "get_weather")
    assert json.loads(call.arguments) == {"city": "Paris"}
    stored = agent.http.get(f"/v1/responses/{first.id}").json()
    assert Response.model_validate(stored).output[1].call_id == call.call_id
    result = [{"type": "function_call_output", "call_id": call.call_id, "output": "sun"}]
    chained = respond(agent, stream, input=result, previous_response_id=first.id)
    resent = respond(agent, stream, input=[*ASK, *first.output, *result], store=False)
    assert chained.output_text == resent.output_text == ANSWER
    assert chained.usage.input_tokens == resent.usage.input_tokens
    assert chained.usage.input_tokens_details.cached_tokens > 0
    assert agent.http.get(f"/v1/responses/{resent.id}").status_code == 404


@streaming
def test_a_tool_loop_in_messages(agent, stream):
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    first = message(agent, stream, system=system)
    thought, call = first.content
    assert (first.stop_reason, thought.thinking) == ("tool_use", THOUGHT)
    assert (call.name, call.input) == ("get_weather", {"city": "Paris"})
    result = [{"type": "tool_result", "tool_use_id": call.id, "content": "sun"}]
    said = [{"role": "assistant", "content": first.content}, {"role": "user", "content": result}]
    second = message(agent, stream, messages=ASK + said)
    assert (second.stop_reason, second.content[0].text) == ("end_turn", ANSWER)
    count = agent.anthropic.messages.count_tokens(
        model="agent", messages=ASK + said, tools=MESSAGE_TOOLS
    )
    assert count.input_tokens == second.usage.input_tokens + second.usage.cache_read_input_tokens
    cut = message(agent, stream, messages=ASK + said, stop_sequences=["x", "nny i"])
    assert (cut.content[0].text, cut.stop_sequence) == ("It is su", "nny i")


@streaming
def test_a_truncated_call_is_not_returned(agent, stream):
    choice = chat(agent, stream, max_tokens=MID_CALL)
    sent = [call.function.arguments for call in choice.message.tool_calls or ()]
    assert (choice.finish_reason, sent) == ("length", ['{"city": "Pari'] if stream else [])
    response = respond(agent, stream, max_output_tokens=MID_CALL)
    assert (response.status, [item.type for item in response.output]) == (
        "incomplete",
        ["reasoning"],
    )
    cut = message(agent, stream, max_tokens=MID_CALL)
    assert (cut.stop_reason, [block.type for block in cut.content]) == ("max_tokens", ["thinking"])


def test_an_eager_tools_input_comes_as_it_is_written(agent):
    tools = [{**MESSAGE_TOOLS[0], "eager_input_streaming": True}]
    fields = {"model": "agent", "messages": ASK, "tools": tools, "max_tokens": MID_CALL, **GREEDY}
    with agent.anthropic.messages.stream(**fields) as events:
        sent = [event.partial_json for event in events if event.type == "input_json"]
    assert "".join(sent) == '{"city": "Pari'


def test_each_protocol_can_limit_reasoning(agent):
    assert not hasattr(chat(agent, False, reasoning_effort="none").message, "reasoning_content")
    assert [i.type for i in respond(agent, False, reasoning={"effort": "none"}).output] == [
        "function_call"
    ]
    limited = message(agent, False, thinking={"type": "enabled", "budget_tokens": 1})
    assert (limited.content[0].thinking, limited.stop_reason) == ("Look it", "tool_use")


@pytest.mark.parametrize("api", ["OpenAIResponsesModel", "OpenAIChatCompletionsModel"])
def test_the_agents_sdk_runs_a_tool_loop(agent, api, monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    import agents

    agents.set_tracing_disabled(True)
    asked = []

    @agents.function_tool
    def get_weather(city: str) -> str:
        asked.append(city)
        return "sun"

    async def run():
        http = openai.DefaultAsyncHttpxClient(trust_env=False)
        async with openai.AsyncOpenAI(
            base_url=f"{agent.url}/v1", api_key="sesame", http_client=http
        ) as client:
            model = getattr(agents, api)("agent", client)
            helper = agents.Agent("helper", instructions="Help.", tools=[get_weather], model=model)
            whole = await agents.Runner.run(helper, "Weather in Paris?")
            streamed = agents.Runner.run_streamed(helper, "Weather in Paris?")
            async for _ in streamed.stream_events():
                pass
            return whole.final_output, streamed.final_output

    assert asyncio.run(run()) == (ANSWER, ANSWER) and asked == ["Paris", "Paris"]


@streaming
def test_the_three_protocols_give_the_librarys_greedy_text(server, twin, stream):
    want = twin.chat(ASK, Sampling(max_tokens=20), "sql").text
    fields = {"model": "sql", "tools": []}
    assert chat(server, stream, max_tokens=20, **fields).message.content == want
    assert respond(server, stream, max_output_tokens=20, **fields).output_text == want
    assert message(server, stream, max_tokens=20, **fields).content[0].text == want


def test_structured_output_parses_in_both_clients(server):
    class Verdict(pydantic.BaseModel):
        sure: bool

    response = server.client.responses.parse(model="tiny", input="Hi", text_format=Verdict)
    parsed = server.anthropic.messages.parse(
        model="tiny", messages=ASK, max_tokens=50, output_format=Verdict
    )
    assert isinstance(response.output_parsed, Verdict) and isinstance(parsed.parsed_output, Verdict)


def test_each_protocol_has_its_own_errors(agent):
    long = [{"role": "user", "content": "x" * 3000}]
    with pytest.raises(openai.BadRequestError) as refusal:
        chat(agent, False, messages=long)
    assert refusal.value.code == "context_length_exceeded"
    with pytest.raises(openai.BadRequestError, match="fetches no URL"):
        respond(agent, False, input=[{"role": "user", "content": [{"type": "input_image"}]}])
    for fields, complaint in (
        ({"messages": long}, "prompt is too long"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "needs source"),
    ):
        with pytest.raises(anthropic.BadRequestError, match=complaint) as refusal:
            message(agent, False, **fields)
        assert refusal.value.body["type"] == "error"
    with pytest.raises(anthropic.AuthenticationError, match="x-api-key"):
        agent.anthropic.with_options(api_key="wrong").models.list()
    assert [model.display_name for model in agent.anthropic.models.list()] == ["agent"]
    assert "refused POST '/v1/messages' with 400" in agent.log.read_text()


def test_the_store_forgets_its_oldest_responses(agent):
    ids = [respond(agent, False).id for _ in range(15)]
    agent.client.responses.delete(ids[-1])
    assert agent.client.responses.retrieve(ids[-2]).id == ids[-2]
    for gone in (ids[0], ids[-1]):
        with pytest.raises(openai.NotFoundError) as refusal:
            respond(agent, False, previous_response_id=gone)
        assert refusal.value.code == "previous_response_not_found"


@streaming
def test_a_response_that_is_too_large_to_keep_says_so(agent, stream):
    assert respond(agent, stream).store is True
    large = respond(agent, stream, metadata={"note": "x" * 20_000})
    assert large.store is False
    with pytest.raises(openai.NotFoundError, match="too large"):
        respond(agent, False, previous_response_id=large.id)


def test_what_agents_send_to_chat_completions_is_taken(agent):
    part = {"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}
    messages = [{"role": "user", "content": [part]}, {"role": "assistant", "refusal": "No."}, *ASK]
    tools = [{"type": "function", "function": {"name": n, "strict": True}} for n in "ab"]
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "b"}}]}
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    reply = chat(agent, False, messages=messages, tools=tools, tool_choice=choice, stop=['"'])
    assert [call.function.name for call in reply.message.tool_calls] == ["b"]
    spelt = agent.http.post("/tokenize", json={"messages": messages}).json()["tokens"]
    assert (
        "assistant: No." in agent.http.post("/detokenize", json={"tokens": spelt}).json()["prompt"]
    )


def test_only_named_origins_may_call_from_a_browser(agent, server):
    def allowed(endpoint, origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST", "Authorization": ""}
        reply = endpoint.http.options("/v1/messages", headers=headers)
        return reply.headers.get("access-control-allow-origin")

    assert allowed(agent, "https://app.example") == "https://app.example"
    assert allowed(agent, "https://other.example") is allowed(server, "https://app.example") is None
