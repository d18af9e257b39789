import json

import openai
import pytest

from qiln.engine.sampling.grammar import MAX_GRAMMAR_BYTES
from qiln.serve.settings import ServerSettings
from tests.support.checkpoints import CONTEXT, VOCAB
from tests.support.fake_runner import fake_llm
from tests.support.serving import events, server_thread

JSON = {"Content-Type": "application/json"}
ASK = [{"role": "user", "content": "Hi"}]
TOOL = {"type": "function", "function": {"name": "f"}}
HUGE_SCHEMA = {"name": "big", "schema": {"title": "x" * MAX_GRAMMAR_BYTES}}

BAD_COMPLETIONS = [
    ({"prompt": ""}, "empty"),
    ({"prompt": []}, "empty"),
    ({"prompt": ["fine", ""]}, "empty"),
    ({"prompt": [1, VOCAB]}, f"token id {VOCAB}"),
    ({"prompt": [[1], [-1]]}, "token id -1"),
    ({"prompt": [1, "a"]}, "prompt: must be"),
    ({"prompt": [1] * (CONTEXT + 1)}, f"{CONTEXT + 1} tokens"),
    ({"prompt": "\ud800"}, "not valid JSON"),
    ({"logit_bias": {str(VOCAB): 1}}, f"token id {VOCAB}"),
    ({"logit_bias": {"word": 1}}, "logit_bias"),
    ({"temperature": float("nan")}, "temperature"),
    ({"top_p": float("inf")}, "top_p"),
    ({"max_tokens": -1}, "max_tokens"),
    ({"max_tokens": True}, "max_tokens"),
    ({"n": 0}, "n:"),
    ({"prompt": ["a"] * 3, "n": 128}, "384 completions"),
    ({"suffix": "end"}, "suffix"),
    ({"best_of": 3}, "best_of"),
    ({"use_beam_search": True}, "use_beam_search is not supported"),
    ({"regex": "(", "stream": True}, "regex"),
    ({"regex": "a+", "stop": "a"}, "cut a structured reply"),
    ({"regex": "a", "response_format": {"type": "json_object"}}, "combined"),
    ({"response_format": {"type": "json_schema"}}, "json_schema"),
    ({"response_format": {"type": "json_schema", "json_schema": HUGE_SCHEMA}}, "limit"),
]
BAD_CHATS = [
    ({"messages": []}, "messages"),
    (
        {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
        "must come in image_url, a data: URL",
    ),
    ({"reasoning_effort": "utmost"}, "reasoning_effort: must be one of"),
    ({"modalities": ["audio"]}, "modalities"),
    ({"chat_template_kwargs": {"token": "part of bos_token"}}, "not a variable"),
    ({"chat_template_kwargs": {"messages": []}}, "not a variable"),
    ({"top_logprobs": 2}, "needs logprobs"),
    ({"max_tokens": 1, "max_completion_tokens": 2}, "differ"),
    ({"tool_choice": "required"}, "not in tools"),
    ({"tools": [TOOL, TOOL]}, "same name"),
    ({"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "g"}}}, "not in"),
]


def post(server, path, body):
    return server.http.post(path, content=json.dumps(body), headers=JSON)


def assert_refused(response, status, complaint):
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert response.status_code == status and complaint in error["message"]


@pytest.mark.parametrize(("fields", "complaint"), BAD_COMPLETIONS)
def test_a_bad_completion_is_refused_by_name(server, fields, complaint):
    assert_refused(post(server, "/v1/completions", {"prompt": "Hi", **fields}), 400, complaint)


@pytest.mark.parametrize(("fields", "complaint"), BAD_CHATS)
def test_a_bad_chat_is_refused_by_name(server, fields, complaint):
    assert_refused(
        post(server, "/v1/chat/completions", {"messages": ASK, **fields}), 400, complaint
    )


def test_bad_requests_leave_a_running_stream_unchanged(tiny_llama):
    healthy = {"prompt": "Hi", "max_tokens": 40, "seed": 1}
    with server_thread(fake_llm(tiny_llama)) as server:
        want = post(server, "/v1/completions", healthy).json()["choices"][0]["text"]
        server.llm.runner.hold()
        with server.http.stream(
            "POST", "/v1/completions", json=healthy | {"stream": True}
        ) as stream:
            for fields, _ in BAD_COMPLETIONS:
                server.llm.runner.allow(1)
                assert (
                    post(server, "/v1/completions", {"prompt": "Hi", **fields}).status_code == 400
                )
            assert server.llm.stats().running == 1
            server.llm.runner.allow()
            chunks = events(stream.read().decode())
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == want


def test_the_client_raises_its_own_errors(server):
    with pytest.raises(openai.NotFoundError) as refusal:
        server.client.chat.completions.create(model="gpt-4", messages=ASK)
    assert (refusal.value.code, refusal.value.param) == ("model_not_found", "model")
    with pytest.raises(openai.BadRequestError) as refusal:
        server.client.chat.completions.create(model="tiny", messages=ASK, n=0, stream=True)
    assert (refusal.value.type, refusal.value.param) == ("invalid_request_error", "n")


@pytest.mark.parametrize("body", [b"{", b"[]", b"", b"\xff\xfe\x00", b"[" * 100_000], ids=len)
def test_a_body_that_is_no_json_object_is_refused(server, body):
    assert_refused(server.http.post("/v1/completions", content=body, headers=JSON), 400, "body")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_saved_on_windows_reads_like_a_clean_one(server, encoding):
    body = '{\r\n"prompt": "café", "echo": true, "max_tokens": 0}\r\n'.encode(encoding)
    reply = server.http.post("/v1/completions", content=body, headers=JSON)
    assert reply.json()["choices"][0]["text"] == "café"


def test_other_mistakes_have_the_same_shape(server):
    assert_refused(server.http.post("/v1/completions", data={"a": "b"}), 415, "Content-Type")
    assert_refused(server.http.get("/v1/completions"), 405, "Method")
    assert_refused(server.http.post("/v1/images", json={}), 404, "Not Found")


def test_a_large_body_is_refused_with_or_without_a_length(server):
    limit = ServerSettings().max_body_bytes
    fits = b'{"prompt": "Hi"}'.ljust(limit)
    assert server.http.post("/v1/completions", content=fits, headers=JSON).status_code == 200
    for body in (fits + b" ", iter([fits, b" "])):
        assert_refused(
            server.http.post("/v1/completions", content=body, headers=JSON), 413, str(limit)
        )
