"""A model whose steps are held puts the server in each state for as long as the test needs."""

import openai
import pytest

from qiln.errors import RequestError, TargetError
from tests.support.fake_runner import FakeRunner, fake_llm, noise
from tests.support.serving import server_thread, wait_until

LONG = {"prompt": list(range(60)), "max_tokens": 500, "temperature": 0}
ASK = {"model": "fake", "messages": [{"role": "user", "content": "Hi"}]}


def held_server(folder, **settings):
    runner = FakeRunner(ctx_len=600, page_count=600, max_chunks=1, max_tokens=4)
    runner.hold()
    return server_thread(fake_llm(folder, runner), **settings)


def advance(runner, steps):
    """From within one step to within a later one."""
    for _ in range(steps):
        runner.allow(1)
        runner.await_step()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stage", ["queued", "prefill", "decode"])
def test_a_client_that_leaves_frees_its_pages_within_a_few_steps(tiny_llama, stage, stream):
    with held_server(tiny_llama) as server:
        runner, stats = server.llm.runner, server.llm.stats
        clients = [server.open_request(**LONG, stream=stream)]
        runner.await_step()
        advance(runner, 20 if stage == "decode" else 3)
        assert (stats().generated_tokens > 0) == (stage == "decode")
        assert stats().free_pages < stats().total_pages
        if stage == "queued":
            clients.append(server.open_request(**LONG, stream=stream))
            wait_until(lambda: stats().waiting == 1)
        for gone, client in enumerate(reversed(clients), 1):
            client.close()
            wait_until(
                lambda n=gone: server.metric("qiln_completions_total", reason="aborted") == n
            )
            if gone < len(clients):
                advance(runner, 2)
                assert (stats().running, stats().waiting) == (1, 0)
        runner.allow(2)
        wait_until(server.is_idle, 20)


def test_a_full_queue_gets_429_until_there_is_room(tiny_llama):
    with held_server(tiny_llama, max_queue=2) as server:
        with server.open_request(**LONG, n=3):
            server.llm.runner.await_step()
            with pytest.raises(openai.RateLimitError) as refusal:
                server.client.chat.completions.create(**ASK)
            assert refusal.value.response.headers["Retry-After"] == "1"
            assert server.http.get("/health").status_code == 200
        wait_until(lambda: server.metric("qiln_completions_total", reason="aborted") == 3)
        server.llm.runner.allow()
        assert len(server.client.chat.completions.create(**ASK, n=3, max_tokens=1).choices) == 3
        assert server.metric("qiln_http_responses_total", status="429") == 1


def test_health_fails_while_the_engine_is_stuck(tiny_llama):
    with held_server(tiny_llama, stall_seconds=0.2) as server:
        assert server.http.get("/health").status_code == 200
        with server.open_request(**LONG):
            wait_until(lambda: server.http.get("/health").status_code == 503)
            assert "engine_stuck" in server.http.post("/v1/chat/completions", json=ASK).text
        server.llm.runner.allow()
        wait_until(lambda: server.http.get("/health").status_code == 200)


def test_a_dead_engine_fails_its_streams_and_the_health_check(tiny_llama):
    def model(history, adapter):
        if len(history) > 30:
            raise TargetError("the device is gone")
        return noise(history, adapter)

    with server_thread(fake_llm(tiny_llama, FakeRunner(model))) as server:
        stream = server.client.chat.completions.create(**ASK, stream=True)
        with pytest.raises(openai.APIError, match="the device is gone"):
            list(stream)
        for response in (
            server.http.get("/health"),
            server.http.post("/v1/chat/completions", json=ASK),
        ):
            assert response.status_code == 503 and "the device is gone" in response.text


@pytest.mark.parametrize("stream", [False, True])
def test_a_grammar_that_fails_midway_ends_only_its_own_request(tiny_llama, monkeypatch, stream):
    def fail(self, logits):
        raise RequestError("too complex")

    monkeypatch.setattr("qiln.engine.sampling.grammar.Constraint.mask", fail)
    with server_thread(fake_llm(tiny_llama)) as server:
        create = server.client.chat.completions.create
        with pytest.raises(openai.APIError, match="too complex"):
            list(create(**ASK, n=2, stream=stream, extra_body={"regex": "a"}))
        assert create(**ASK, max_tokens=2).usage.completion_tokens == 2
        wait_until(server.is_idle)


def test_a_fault_of_the_servers_own_is_a_counted_500_that_tells_nothing(tiny_llama, monkeypatch):
    monkeypatch.setattr("qiln.serve.completions.chat.read_chat", lambda *_: {}["private"])
    with server_thread(fake_llm(tiny_llama)) as server:
        response = server.http.post(
            "/v1/chat/completions", json=ASK, headers={"Connection": "close"}
        )
        assert (response.status_code, response.json()["error"]["type"]) == (500, "server_error")
        assert "private" not in response.text
        assert server.metric("qiln_http_responses_total", status="500") == 1
