"""Named keys share nothing but the model."""

import re

import openai
import pytest

from qiln import LLM, Sampling, progress
from qiln.engine.batcher import Batcher
from qiln.engine.memory.manager import MemoryManager
from qiln.engine.requests.request import Request
from qiln.engine.source_runner import SourceRunner
from qiln.engine.tenant import Tenant, acting_for
from qiln.errors import OptionError
from qiln.prompt import Prompt
from qiln.serve.budget import Budget
from qiln.serve.errors import ApiError
from qiln.serve.log import stamped_log
from qiln.serve.responses.store import History, Store, StoredResponse
from qiln.serve.settings import ServerSettings
from tests.support.fake_runner import FakeRunner, fake_llm
from tests.support.serving import server_process, server_thread, wait_until

KEYS = {"alice": "key-a", "bob": "key-b"}
ASK = [{"role": "user", "content": "Hi there"}]
CONVERSATIONS = {
    "/v1/completions": {"prompt": "Hi there, all of you", "max_tokens": 1},
    "/v1/chat/completions": {"messages": ASK, "max_tokens": 1},
    "/v1/responses": {"input": ASK, "max_output_tokens": 1},
    "/v1/messages": {"messages": ASK, "max_tokens": 1},
}


@pytest.fixture(scope="module")
def keyed(tiny_llama):
    with server_thread(fake_llm(tiny_llama), api_keys=KEYS, api_key="plain") as endpoint:
        yield endpoint


def cached(server, path, key, body):
    reply = server.http.post(path, json=body, headers={"x-api-key": key})
    return int(re.search(r'"(?:cached_tokens|cache_read_input_tokens)":(\d+)', reply.text)[1])


@pytest.mark.parametrize("path", CONVERSATIONS)
def test_keys_and_salts_share_no_cached_prefix(keyed, path):
    keyed.llm.clear_prefix_cache()
    for key in ("key-a", "key-b", "plain"):
        for salt in ({}, {"cache_salt": "one"}, {"cache_salt": "two"}):
            body = CONVERSATIONS[path] | salt
            assert cached(keyed, path, key, body) == 0 < cached(keyed, path, key, body)
    assert keyed.http.post(path, json=CONVERSATIONS[path]).status_code == 401


def test_ollamas_routes_need_a_key_except_for_its_greeting(keyed):
    for route in ("tags", "ps", "version"):
        assert keyed.http.get(f"/api/{route}").status_code == 401
        assert keyed.http.get(f"/api/{route}", headers={"x-api-key": "key-a"}).status_code == 200
    for route in ("chat", "generate", "embed", "embeddings", "show", "pull", "delete"):
        reply = keyed.http.post(f"/api/{route}", json={"model": "fake"})
        assert reply.status_code == 401 and "API key" in reply.json()["error"]
    assert keyed.http.get("/").text == "Ollama is running" and keyed.http.head("/").is_success
    assert "<title>" in keyed.http.get("/", headers={"Accept": "text/html,*/*"}).text


@pytest.mark.parametrize(
    ("path", "body"), [("/api/chat", {"messages": ASK}), ("/api/generate", {"prompt": "Hi there"})]
)
def test_keys_share_no_cached_prefix_on_ollamas_routes(keyed, path, body):
    """They report no cached tokens, so OpenAI's route asks what they have left."""
    keyed.llm.clear_prefix_cache()
    body = {**body, "options": {"num_predict": 1}}
    assert keyed.http.post(path, json=body, headers={"Authorization": "Bearer key-a"}).is_success
    chat = "/v1/chat/completions"
    found = [cached(keyed, chat, key, CONVERSATIONS[chat]) for key in ("key-b", "plain", "key-a")]
    assert found[0] == found[1] == 0 < found[2]


def test_keys_share_no_pages_and_no_rows_in_memory_or_on_disk(seeing_model, tmp_path, monkeypatch):
    from base64 import b64encode
    from io import BytesIO

    from PIL import Image

    runs, run = [], SourceRunner._run
    monkeypatch.setattr(SourceRunner, "_run", lambda *given: runs.append(1) or run(*given))
    Image.new("RGB", (20, 20), "red").save(file := BytesIO(), "png")
    picture = {
        "type": "image_url",
        "image_url": f"data:;base64,{b64encode(file.getvalue()).decode()}",
    }
    content = [picture, {"type": "text", "text": "What is this? " * 5}]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 1}

    def reuses(server, key):
        runs.clear()
        return cached(server, "/v1/chat/completions", key, body) > 0, not runs

    for keys in (["key-a", "key-b"], ["plain"]):  # the second server finds the first one's files
        llm = LLM(seeing_model, weights="exact", threads=1, prefix_cache_dir=tmp_path)
        with server_thread(llm, api_keys=KEYS, api_key="plain") as server:
            assert [reuses(server, key) for key in keys] == [(False, False)] * len(keys)
            assert reuses(server, "key-a") == (True, True)


def test_a_response_is_its_keys_alone(keyed):
    alice, bob = (keyed.client.with_options(api_key=key).responses for key in KEYS.values())
    own = alice.create(input="Hi", max_output_tokens=1, stream=True)
    *_, own = (event.response.id for event in own if hasattr(event, "response"))
    for use in (bob.retrieve, bob.delete, lambda id: bob.create(previous_response_id=id)):
        with pytest.raises(openai.NotFoundError):
            use(own)
    assert alice.retrieve(own).id == own


def test_a_busy_key_pushes_out_only_its_own_responses():
    entry = StoredResponse(b"{}", History())
    store = Store(4 * entry.size)
    store.put("alice", "first", entry)
    assert all(store.put("bob", str(n), entry) for n in range(10))
    assert store.find("alice", "first", False) and not store.find("bob", "6", False)


def test_a_key_that_fills_the_queue_leaves_another_its_share():
    places = Budget(8, "completions")
    with acting_for(Tenant("alice")):
        places.take(8)
    with acting_for(Tenant("bob")):
        places.take(4)
    for name in KEYS:
        with acting_for(Tenant(name)), pytest.raises(ApiError, match="full"):
            places.take(1)


def test_keys_get_equal_shares_of_the_batch_however_many_requests_they_send():
    runner = FakeRunner(max_chunks=8, page_count=256)
    batcher = Batcher(runner, memory=MemoryManager(runner.limits, 64))

    def running_after(tenant, count):
        for number in range(count):
            request = Request(Prompt([number]), Sampling(max_tokens=60), ctx_len=64)
            request.tenant = tenant
            batcher.add(request)
        for _ in range(10):
            batcher.step()
        return [seq.tenant for seq in batcher.scheduler.running].count(tenant)

    assert [running_after("alice", 30), running_after("bob", 6), running_after("eve", 1)] == [
        8,
        4,
        1,
    ]


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [({"a b": "x"}, "a name"), ({"a": ""}, "api_keys.a is empty"), ({"a": "x", "b": "x"}, "same")],
)
def test_a_bad_key_is_refused_at_the_start(keys, complaint):
    with pytest.raises(OptionError, match=complaint):
        ServerSettings(api_keys=keys)


def test_log_lines_have_a_time_and_the_keys_name(keyed, capsys):
    with stamped_log():
        keyed.http.post("/v1/completions", json={}, headers={"x-api-key": "key-b"})
    log = capsys.readouterr().err
    assert re.search(r"^qiln: \d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\S+ \[bob\] refused", log, re.M)
    assert "key-b" not in log


def test_long_work_logs_its_progress_without_a_terminal(capsys, monkeypatch):
    assert list(progress.track("ab", "packing")) == ["a", "b"] and not capsys.readouterr().err
    monkeypatch.setattr(progress, "LINE_SECONDS", 0)
    list(progress.track("ab", "packing"))
    assert "packing: 1 of 2 after" in capsys.readouterr().err
    monkeypatch.setattr(progress, "LINE_SECONDS", 0.01)
    with progress.still("downloading"):
        wait_until(lambda: "still downloading after" in capsys.readouterr().err)


def test_keys_come_from_flags_and_from_the_config_file(tiny_llama, tmp_path):
    (config := tmp_path / "qiln.toml").write_text('[api_keys]\nalice = "key-a"\n')
    flags = ["--config", config, "--key", "bob=key=b", "--weights", "exact"]
    with server_process(tmp_path / "log", tiny_llama, *flags) as server:
        path, body = "/v1/completions", {"prompt": [5] * 40, "max_tokens": 1}
        assert [cached(server, path, key, body) for key in ("key-a", "key=b", "key-a")] == [
            0,
            0,
            32,
        ]
        assert server.http.get("/v1/models").status_code == 401
    assert re.findall(r"\[(\w+)\] cmpl", server.log.read_text()) == ["alice", "bob", "alice"]
