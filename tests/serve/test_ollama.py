"""Ollama's API, through its own Python client."""

import base64
import io
import json

import numpy as np
import ollama
import pytest
from PIL import Image

from qiln import LLM, Sampling
from tests.support.encoders import tiny_pooled
from tests.support.fake_runner import fake_llm
from tests.support.scripted import ANSWER, THOUGHT, WEATHER, Reciter
from tests.support.serving import server_thread

HI = [{"role": "user", "content": "Hi"}]
GREEDY = {"temperature": 0, "num_predict": 6}
SIX = Sampling(max_tokens=6)


def get_weather(city: str) -> str:
    """The weather in a city."""


def test_chat_whole_and_streamed(server, twin):
    options = {"seed": 3, "temperature": 1.5, "top_k": 9, "repeat_penalty": 1.2, "num_predict": 9}
    settings = {"seed": 3, "temperature": 1.5, "top_k": 9, "top_p": 0.9, "repetition_penalty": 1.2}
    want = twin.chat(HI, Sampling(max_tokens=9, **settings), "sql")
    options |= {"num_gpu": 0, "num_ctx": 8192, "of_next_year": 1}
    whole = server.ollama.chat("sql:latest", HI, options=options, keep_alive="-1s")
    *parts, last = server.ollama.chat("sql", HI, options=options, stream=True)
    assert whole.message.content == "".join(part.message.content for part in parts) == want.text
    assert whole.model == "sql:latest" and not any(part.done for part in parts)
    for end in (whole, last):
        counts = end.done, end.done_reason, end.prompt_eval_count, end.eval_count
        assert counts == (True, want.finish_reason, want.prompt_tokens, len(want.token_ids))
        assert end.total_duration > end.eval_duration > 0


def test_generate(server, twin):
    def generate(prompt, **fields):
        return server.ollama.generate("tiny", prompt, options=GREEDY, **fields)

    assert generate("Hi", raw=True).response == twin.generate("Hi", SIX)[0].text
    messages = [{"role": "system", "content": "Shout."}, *HI]
    first, want = generate("Hi", system="Shout."), twin.chat(messages, SIX)
    assert first.response == want.text
    assert first.context == twin.tokenize(messages) + want.token_ids
    second = generate("Hi", context=first.context)
    prompt = second.context[: second.prompt_eval_count]
    assert prompt[: len(first.context)] == first.context and len(prompt) > len(first.context)
    assert second.response == twin.generate([prompt], SIX)[0].text
    assert generate("").done_reason == "load"
    assert generate("", keep_alive=0).done_reason == "unload" and server.ollama.ps().models


@pytest.mark.parametrize("stream", [False, True])
def test_thinking_a_call_and_its_result(agent, stream):
    def chat(messages):
        reply = agent.ollama.chat("agent", messages, tools=[get_weather], think=True, stream=stream)
        return [part.message for part in (reply if stream else [reply])]

    said = chat(HI)
    assert "".join(message.thinking or "" for message in said).strip() == THOUGHT
    [asking] = [message for message in said if message.tool_calls]
    [call] = asking.tool_calls
    assert (call.function.name, call.function.arguments) == ("get_weather", {"city": "Paris"})
    result = {"role": "tool", "content": "Sunny", "tool_name": "get_weather"}
    assert "".join(message.content for message in chat([*HI, asking, result])) == ANSWER


def test_formats(server):
    schema = {**WEATHER, "properties": {"city": {"enum": ["Oslo", "Rome"]}}}
    reply = server.ollama.chat("tiny", HI, format=schema)
    assert json.loads(reply.message.content)["city"] in ("Oslo", "Rome")
    assert server.ollama.generate("tiny", "Hi", format="json", options=GREEDY).response[0] == "{"


def test_a_long_conversation_loses_its_oldest_turns_unless_told_not_to(server, twin):
    system = {"role": "system", "content": "Shout."}
    turns = [{"role": r, "content": f"{n} " * 9} for n in range(60) for r in ("user", "assistant")]
    body = {"model": "tiny", "messages": [system, *turns, *HI], "options": GREEDY, "stream": False}
    reply = server.http.post("/api/chat", json=body).json()
    shorter = ([system, *turns[start:], *HI] for start in range(2, len(turns), 2))
    kept = next(each for each in shorter if len(twin.tokenize(each)) <= twin.ctx_len * 3 // 4)
    assert reply["prompt_eval_count"] == len(twin.tokenize(kept))
    assert reply["message"]["content"] == twin.chat(kept, SIX).text
    assert "left out the oldest" in server.log.read_text()
    assert server.http.post("/api/chat", json={**body, "truncate": False}).status_code == 400


def test_pictures_may_be_larger_than_a_text(seeing):
    file = io.BytesIO()
    noise = np.random.default_rng(0).integers(0, 256, (800, 800, 3), np.uint8)
    Image.fromarray(noise).save(file, "PNG", compress_level=0)
    reply = seeing.ollama.chat("eyes", [{**HI[0], "images": [file.getvalue()]}], options=GREEDY)
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "Hi"}]
    want = seeing.client.chat.completions.create(
        model="eyes", messages=[{"role": "user", "content": parts}], temperature=0, max_tokens=6
    )
    assert len(url) > 2 * 2**20 and reply.prompt_eval_count == want.usage.prompt_tokens
    assert reply.message.content == want.choices[0].message.content


def test_embeddings(tmp_path):
    folder = tiny_pooled(tmp_path / "embedder")
    with server_thread(LLM(folder, weights="exact", threads=1)) as server:
        texts = ["One", "two " * 1000]
        want = server.llm.embed(texts, truncate=True)
        for width in (None, 4):
            got, cut = server.ollama.embed("embedder", texts, dimensions=width), want[:, :width]
            assert np.allclose(
                got.embeddings, cut / np.linalg.norm(cut, axis=1)[:, None], atol=1e-6
            )
        assert np.array_equal(server.ollama.embeddings("embedder", "One").embedding, want[0])
        assert server.ollama.show("embedder").capabilities == ["embedding"]
        with pytest.raises(ollama.ResponseError, match="tokens"):
            server.ollama.embed("embedder", texts, truncate=False)


def test_an_option_that_has_no_effect_is_logged_once(tiny_llama, monkeypatch):
    monkeypatch.setattr("qiln.serve.log._said", set())
    monkeypatch.setattr("qiln.serve.log.notice", (said := []).append)
    with server_thread(fake_llm(tiny_llama)) as server:
        applied = {"num_ctx": server.llm.ctx_len, "repeat_last_n": 0}
        server.ollama.generate("fake", "Hi", options=GREEDY | applied)
        assert not said
        for _ in range(2):
            server.ollama.chat("fake", HI, options=GREEDY | {"num_ctx": 16, "repeat_last_n": 64})
            server.ollama.embed("fake", options={"num_ctx": 16})
    assert ["num_ctx" in line for line in said] == [False, True, True]
    assert "repeat_last_n" in said[0]


def test_filling_in_the_middle(tmp_path):
    markers = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
    reciter = Reciter(tmp_path, "{{ messages[0].content }}", special=markers)
    with server_thread(reciter.say("b"), served_model_name="coder") as server:
        reply = server.ollama.generate("coder", "a", suffix="c", options=GREEDY)
        prompt = reciter.tokenizer.encode("{}a{}c{}".format(*markers))
        assert (reply.response, reply.prompt_eval_count) == ("b", len(prompt))
        shown = server.ollama.show("coder")
        assert ".Suffix" in shown.template and "insert" in shown.capabilities


def test_what_clients_read_about_models(server, twin):
    assert {"tiny:latest", "sql:latest"} <= {each.model for each in server.ollama.list().models}
    shown = server.http.post("/api/show", json={"name": "tiny"}).json()
    assert shown["model_info"]["llama.context_length"] == twin.ctx_len
    assert shown["parameters"].split() == ["num_ctx", str(twin.ctx_len)]
    assert ".Suffix" not in shown["template"]
    assert all(map(str.isdecimal, server.http.get("/api/version").json()["version"].split(".")))
    assert server.ollama.pull("tiny:latest").status == "success"


def test_any_content_type_is_json_except_from_a_web_page(server):
    body = json.dumps({"model": "tiny", "prompt": "Hi", "options": GREEDY})
    form = {"Content-Type": "application/x-www-form-urlencoded"}  # as `curl -d` sends it
    reply = server.http.post("/api/generate", content=body, headers=form)
    assert reply.headers["content-type"] == "application/x-ndjson"
    assert [json.loads(line)["done"] for line in reply.text.splitlines()][-2:] == [False, True]
    from_page = {**form, "Origin": "https://example.com"}
    assert server.http.post("/api/generate", content=body, headers=from_page).status_code == 415


@pytest.mark.parametrize(
    ("route", "body", "status", "words"),
    [
        ("chat", {"model": "tinyy", "messages": HI}, 404, "did you mean tiny?"),
        ("chat", {"messages": HI, "options": {"top_p": 7}}, 400, "options.top_p"),
        ("chat", {"messages": HI, "keep_alive": "soon"}, 400, "keep_alive"),
        ("chat", {"messages": [{**HI[0], "images": ["/a/file.png"]}]}, 400, "picture"),
        ("generate", {"prompt": "a", "template": "{{ .System }}"}, 400, "Send raw"),
        ("generate", {"prompt": "a", "suffix": "b"}, 400, "filling in the middle"),
        ("embed", {"input": "a"}, 400, "cannot embed"),
        ("pull", {"model": "owner/name"}, 403, "--allow-pull"),
        ("create", {"model": "x"}, 403, "--config"),
    ],
)
def test_refusals(server, route, body, status, words):
    reply = server.http.post(f"/api/{route}", json=body)
    assert reply.status_code == status and words in reply.json()["error"]
