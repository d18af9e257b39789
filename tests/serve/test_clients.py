"""What today's agents send, in their shapes, and what next month's might."""

import json
import re

import pytest
from openai.types.responses import Response

from qiln.serve import log, reply
from tests.support.fake_runner import FakeRunner, fake_llm
from tests.support.scripted import Reciter
from tests.support.serving import server_thread

ASK = [{"role": "user", "content": "Go"}]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.reasoning_content }}|{{ m.content }}\n{% endfor %}"
)
FIM = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|fim_pad|>"]
NOTHING = {"type": "object", "properties": {}}
CODEX_TOOLS = [
    {"type": "function", "name": "run", "parameters": NOTHING, "strict": False},
    {
        "type": "namespace",
        "name": "mcp__docs",
        "description": "The manual.",
        "tools": [
            {"type": "function", "name": "run", "parameters": NOTHING, "defer_loading": True}
        ],
    },
    {"type": "custom", "name": "patch", "format": {"type": "grammar", "definition": "start: X"}},
    {"type": "web_search", "external_web_access": False},
]
GENERATING = {
    "/v1/completions": {"prompt": "Go"},
    "/v1/chat/completions": {"messages": ASK},
    "/v1/responses": {"input": ASK},
    "/v1/messages": {"messages": ASK, "max_tokens": 99},
}


class Scripted:
    """Says what it is told to, and keeps the latest prompt."""

    def __init__(self, reciter, server):
        self._reciter, self.server = reciter, server
        submit = reciter.llm.submit_all

        def recording(*given, **options):
            started = submit(*given, **options)
            self.prompt = reciter.tokenizer.decode(started[0].prompt_ids, skip_special=False)
            return started

        reciter.llm.submit_all = recording

    def post(self, path, says="Fine", status=200, **fields):
        self._reciter.say(says)
        sent = self.server.http.post(
            path, json={**GENERATING.get(path, {}), "temperature": 0, **fields}
        )
        assert sent.status_code == status, sent.text
        if not fields.get("stream"):
            return sent.json()
        return [json.loads(data) for data in re.findall(r"^data: (\{.*)$", sent.text, re.M)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    reciter = Reciter(tmp_path_factory.mktemp("clients"), TEMPLATE, special=FIM)
    with server_thread(reciter.llm) as server:
        yield Scripted(reciter, server)


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def test_namespaces_and_custom_tools_work_both_ways(model, capsys, monkeypatch):
    monkeypatch.setattr(log, "_said", set())
    says, patch = call("mcp__docs__run") + call("run") + call("patch", input='a\n"b"'), 'a\n"b"'
    events = model.post("/v1/responses", says, tools=CODEX_TOOLS, stream=True)
    assert all(text in model.prompt for text in ("The manual.", "start: X"))
    assert "web_search" not in model.prompt and "'web_search'" in capsys.readouterr().err
    output = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert output == events[-1]["response"]["output"]
    inner, outer, custom = Response.model_validate(
        model.post("/v1/responses", says, tools=CODEX_TOOLS) | {"tools": []}
    ).output
    assert [(c.name, c.namespace) for c in (inner, outer)] == [("run", "mcp__docs"), ("run", None)]
    assert (custom.type, custom.input, output[2]["input"]) == ("custom_tool_call", patch, patch)
    assert [e["delta"] for e in events if "custom_tool_call_input.delta" in e["type"]] == [patch]

    results = [
        {"type": f"{item['type']}_output", "call_id": item["call_id"], "output": f"result{n}"}
        for n, item in enumerate(output)
    ]
    searched = {"type": "web_search_call", "status": "completed", "action": {"type": "search"}}
    model.post("/v1/responses", input=[*ASK, searched, *output, *results], tools=CODEX_TOOLS)
    history = model.prompt.partition("assistant:")[2]
    assert all(text in history for text in ("mcp__docs__run", json.dumps(patch), "result2"))


def test_a_tool_can_come_in_the_conversation_and_be_chosen(model):
    added = {"type": "additional_tools", "role": "developer", "tools": CODEX_TOOLS[2:]}
    choice = {"type": "custom", "name": "patch"}
    says = call("patch", input="x")
    answer = model.post("/v1/responses", says, input=[added, *ASK], tool_choice=choice)
    assert (answer["output"][0]["input"], answer["tool_choice"]) == ("x", choice)


def test_stored_items_can_be_named_and_a_response_counted(model):
    hints = {"reasoning": {"context": "all_turns"}, "text": {"verbosity": "low"}}
    output = model.post("/v1/responses", "<think>Hm</think>Yes", **hints)["output"]
    named = [{"type": "item_reference", "id": output[0]["id"]}, {"id": output[1]["id"]}]
    usage = model.post("/v1/responses", input=[*ASK, *named, *ASK])["usage"]
    assert "assistant: Hm|Yes" in model.prompt
    counted = model.server.client.responses.input_tokens.count(input=[*ASK, *output, *ASK])
    assert counted.input_tokens == usage["input_tokens"]
    model.post("/v1/responses", status=404, input=[{"type": "item_reference", "id": "msg_1"}])


def test_a_text_model_is_told_what_it_cannot_read_of_a_tools_result(model):
    asking = {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"}
    picture = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}
    result = {"type": "function_call_output", "call_id": "1", "output": [picture]}
    model.post("/v1/responses", input=[*ASK, asking, result])
    assert "A picture was left out" in model.prompt
    model.post("/v1/responses", status=400, input=[{"role": "user", "content": [picture]}])

    pdf = {"type": "document", "source": {"type": "base64", "data": "AAAA"}}
    note = {"type": "document", "source": {"type": "text", "data": "Plain words"}}
    parts = [pdf, note, {"type": "tool_reference", "tool_name": "Grep"}]
    said = [{"type": "tool_result", "tool_use_id": "1", "content": parts}]
    model.post("/v1/messages", messages=[{"role": "user", "content": said}])
    assert all(text in model.prompt for text in ("document was left out", "Plain words", "Grep"))
    model.post("/v1/messages", status=400, messages=[{"role": "user", "content": [pdf]}])


@pytest.mark.parametrize("path", GENERATING)
def test_a_new_field_is_logged_once_and_a_near_miss_is_refused(model, path, capsys, monkeypatch):
    monkeypatch.setattr(log, "_said", set())
    for _ in range(2):
        model.post(path, next_month={"x": 1}, use_beam_search=False)
    assert capsys.readouterr().err.count("'next_month'") == 1
    for name, meant in (("temprature", "temperature"), ("topP", "top_p"), ("steram", "stream")):
        assert f"mean {meant}?" in model.post(path, status=400, **{name: 1})["error"]["message"]
    assert "not supported" in model.post(path, status=400, max_new_tokens=5)["error"]["message"]


def test_claude_codes_requests_share_their_prefix(model):
    tools = [
        {
            "name": "Read",
            "input_schema": NOTHING,
            "defer_loading": True,
            "input_examples": [{"a": 7}],
        },
        {"type": "web_search_20250305", "name": "web_search"},
    ]

    def fields(stamp, messages):
        texts = (f"x-anthropic-billing-header: cc_version={stamp};", "Be an agent. " * 20)
        system = [{"type": "text", "text": text} for text in texts]
        thinking = {"type": "adaptive", "display": "omitted"}
        return {"system": system, "tools": tools, "thinking": thinking, "messages": messages}

    first = model.post("/v1/messages", "<think>Secret plan</think>Yes", **fields(1, ASK))
    assert "billing" not in model.prompt and r"{\"a\": 7}" in model.prompt
    assert first["content"][0]["thinking"] == ""
    hosted = {"type": "server_tool_use", "id": "1", "name": "web_search", "input": {}}
    later = fields(22, [*ASK, {"role": "assistant", "content": [hosted, *first["content"]]}, *ASK])
    start, *_, end, _ = model.post("/v1/messages", stream=True, **later)
    usage = start["message"]["usage"]
    assert "Secret plan|Yes" in model.prompt and usage == end["usage"] | {"output_tokens": 0}
    assert usage["cache_read_input_tokens"] > first["usage"]["input_tokens"] - 32 > 200
    counted = model.server.http.post("/v1/messages/count_tokens", json=later).json()
    assert counted["input_tokens"] == usage["input_tokens"] + usage["cache_read_input_tokens"]


def test_a_call_that_was_cut_short_is_taken_back(model):
    tools = [{"type": "function", "function": {"name": "f", "parameters": NOTHING}}]
    asked = {"messages": ASK, "tools": tools, "stream": True, "max_tokens": 55}
    chunks = model.post("/v1/chat/completions", call("f", text="x" * 99), **asked)
    calls = [c for chunk in chunks for c in chunk["choices"][0]["delta"].get("tool_calls", ())]
    sent = "".join(each["function"]["arguments"] for each in calls)
    assert sent.endswith("x")
    cut = {
        "role": "assistant",
        "tool_calls": [calls[0] | {"function": {"name": "f", "arguments": sent}}],
    }
    model.post("/v1/chat/completions", messages=[*ASK, cut, *ASK], tools=tools)
    assert json.dumps(sent) in model.prompt


@pytest.mark.parametrize(
    ("path", "beat"),
    [
        ("/v1/chat/completions", ": waiting"),
        ("/v1/responses", "event: response.in_progress"),
        ("/v1/messages", "event: ping"),
    ],
)
def test_a_stream_that_waits_is_never_silent(tiny_llama, monkeypatch, path, beat):
    monkeypatch.setattr(reply, "HEARTBEAT_SECONDS", 0.01)
    (runner := FakeRunner()).hold()
    with (
        server_thread(fake_llm(tiny_llama, runner)) as server,
        server.http.stream("POST", path, json=GENERATING[path] | {"stream": True}) as stream,
    ):
        lines = stream.iter_lines()
        assert all(beat in lines for _ in range(3))  # each search goes on from the last
        runner.allow()
        assert "error" not in "".join(lines).replace('"error":null', "")


def test_the_clients_read_a_stream_that_waited(tiny_llama, monkeypatch):
    monkeypatch.setattr(reply, "HEARTBEAT_SECONDS", 0.0001)
    with server_thread(fake_llm(tiny_llama)) as server:
        with server.anthropic.messages.stream(model="fake", messages=ASK, max_tokens=5) as events:
            assert events.get_final_message().usage.output_tokens == 5
        with server.client.responses.stream(model="fake", input=ASK, max_output_tokens=5) as events:
            assert list(events)[-1].response.usage.output_tokens == 5


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"structured_outputs": {"choice": ["red", "blue"]}}, "red|blue"),
        ({"structured_outputs": {"regex": "[0-9]{3}"}}, "[0-9]{3}"),
        ({"structured_outputs": {"json": {"type": "boolean"}}}, "true|false"),
        ({"guided_json": '{"type": "null"}'}, "null"),
    ],
)
def test_vllms_structured_outputs(model, fields, pattern):
    assert re.fullmatch(pattern, model.post("/v1/completions", **fields)["choices"][0]["text"])
    model.post("/v1/completions", status=400, structured_outputs={"grammar": "root ::= x"})


def test_a_suffix_fills_in_the_middle(model):
    answer = model.post("/v1/completions", "1<|fim_pad|>more", prompt="x = ", suffix="\ny")
    assert model.prompt.endswith("<|fim_prefix|>x = <|fim_suffix|>\ny<|fim_middle|>")
    assert answer["choices"][0]["text"] == "1"
