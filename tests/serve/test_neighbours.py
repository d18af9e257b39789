"""One client does not hurt the others. These count work and memory; none of them times anything."""

import json
import re
import resource
import socket
import sys
import threading
from pathlib import Path

import psutil
import pytest

from tests.support.checkpoints import VOCAB
from tests.support.encoders import tiny_pooled
from tests.support.fake_runner import FakeRunner, fake_llm
from tests.support.serving import request_bytes, server_process, server_thread, wait_until

MIB = 2**20
ASK = {"role": "user", "content": "Hi"}
GROWING = {
    "choices": lambda size: (
        "/v1/completions",
        {
            "prompt": "Hi",
            "n": 2,
            "seed": 1,
            "logit_bias": dict.fromkeys(range(min(size, VOCAB)), 1),
        },
    ),
    "stop tokens": lambda size: (
        "/v1/completions",
        {"prompt": "Hi", "n": 2, "seed": 1, "stop_token_ids": [1] * size},
    ),
    "messages": lambda size: ("/v1/chat/completions", {"messages": [ASK] * size}),
}
UNREAD = {"prompt": "Hi", "n": 100, "max_tokens": 200, "logprobs": 20, "ignore_eos": True}


@pytest.mark.parametrize("kind", GROWING)
def test_the_event_loops_work_does_not_grow_with_a_request(tiny_llama, kind):
    calls = {}

    def count(frame, event, argument):
        if "qiln" in Path(frame.f_code.co_filename).parts[-4:]:
            calls[threading.current_thread()] = calls.get(threading.current_thread(), 0) + 1

    def work_for(size):
        calls.clear()
        path, body = GROWING[kind](size)
        assert server.http.post(path, json={**body, "max_tokens": 1}).status_code in (200, 400)
        return calls[server.thread]

    llm = fake_llm(tiny_llama)
    threading.setprofile(count)
    try:
        with server_thread(llm) as server:
            threading.setprofile(None)
            assert work_for(2000) < 2 * work_for(1)
    finally:
        threading.setprofile(None)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_memory_follows_the_body(tiny_llama, tmp_path):
    def peak():
        status = Path(f"/proc/{server.process.pid}/status").read_text()
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1])

    bodies = [
        ("/v1/completions", {"prompt": [1] * 1_000_000 + ["a"]}),
        ("/v1/completions", {"prompt": "a", "stop_token_ids": ["a"] * 500_000}),
        ("/v1/completions", {"prompt": [[]] * 600_000}),
        ("/v1/completions", {"prompt": "a", "logit_bias": {f"x{n}": "" for n in range(150_000)}}),
        ("/v1/completions", {f"{n}": 0 for n in range(180_000)}),
        ("/v1/chat/completions", {"messages": [1] * 1_000_000}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "ab " * 600_000}]}),
    ]
    words, cut = "cat " * 16_000, {"truncate": True}
    bodies += [
        ("/classify", {"input": ["a"] * 256, "prompt": words, **cut}),
        ("/classify", {"input": ["a"] * 2048, "prompt": " " * 60_000, **cut}),
    ]
    answered = [
        ("/v1/rerank", {"query": words, "documents": [words] * 2, **cut}),
        ("/v1/rerank", {"query": words, "documents": ["a"] * 32, **cut}),
    ]
    sizes = {"num_labels": 1, "max_position_embeddings": 256}
    reranker = tiny_pooled(tmp_path / "reranker", task="ForSequenceClassification", **sizes)
    flags = ["--ctx-len", 8192, "--weights", "exact"]
    with server_process(tmp_path / "log", tiny_llama, reranker, *flags) as server:
        server.http.post("/v1/chat/completions", json={"messages": [ASK], "max_tokens": 1})
        server.http.post("/v1/rerank", json={"query": "a", "documents": ["a", "b"]})
        cap = psutil.Process(server.process.pid).memory_info().data + 512 * MIB
        resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (cap, cap))
        Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")  # forgets the compiler's
        before, headers = peak(), {"Content-Type": "application/json"}
        for path, body in bodies + answered:
            content = json.dumps(body, separators=(",", ":"))
            assert len(content) <= 2 * MIB
            status = server.http.post(path, content=content, headers=headers).status_code
            assert status in ((200,) if (path, body) in answered else (400, 413))
            assert peak() - before < 100 * MIB, str(body)[:60]


def never_reading(server, body):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    connection.connect(("127.0.0.1", server.port))
    connection.sendall(request_bytes(body))
    return connection


def test_the_app_drops_a_stream_that_is_not_read(tiny_llama):
    llm = fake_llm(tiny_llama, FakeRunner(ctx_len=256, page_count=512))
    with (
        server_thread(llm, max_queue=96, client_timeout_seconds=0.3) as server,
        never_reading(server, {**UNREAD, "stream": True}),
    ):
        wait_until(lambda: llm.stats().steps)
        wait_until(
            lambda: server.http.post("/v1/completions", json={"prompt": "Hi"}).is_success, 30
        )
        wait_until(server.is_idle)
        assert llm.stats().generated_tokens < UNREAD["n"] * UNREAD["max_tokens"]


def test_the_command_closes_the_sockets_of_clients_that_stall(tiny_llama, tmp_path):
    def open_to(client):
        connections = psutil.Process(server.process.pid).net_connections()
        return any(c.raddr and c.raddr.port == client.getsockname()[1] for c in connections)

    with server_process(tmp_path / "log", tiny_llama, "--client-timeout-seconds", 0.5) as server:
        with never_reading(server, UNREAD) as unread:
            wait_until(lambda: "left its reply unread" in server.log.read_text())
            wait_until(lambda: not open_to(unread))
        request = request_bytes({"prompt": "Hi"})
        for part, answer in ((b"", b""), (request[:20], b""), (request[:-1], b"HTTP/1.1 408")):
            with socket.create_connection(("127.0.0.1", server.port), 60) as silent:
                silent.sendall(part)
                assert silent.recv(12) == answer
        assert server.http.post("/v1/completions", json={"prompt": "Hi"}).is_success
    assert "Traceback" not in server.log.read_text()


def test_large_bodies_have_a_budget_that_small_ones_pass(tiny_llama):
    large = {"prompt": "Hi", "user": "x" * 200_000}
    llm = fake_llm(tiny_llama)
    llm.runner.hold()
    with server_thread(llm, max_body_bytes=201_000) as server:
        clients = [server.open_request(**large) for _ in range(32)]
        wait_until(lambda: llm.stats().running + llm.stats().waiting == 32)
        assert server.http.post("/v1/completions", json=large).status_code == 429
        assert server.http.post("/tokenize", json={"prompt": "Hi"}).is_success
        for client in clients:
            client.close()
        llm.runner.allow()
        wait_until(lambda: server.http.post("/v1/completions", json=large).is_success)


def test_a_reply_holds_a_bounded_number_of_scores(tiny_llama):
    with server_thread(fake_llm(tiny_llama, FakeRunner(ctx_len=4096, page_count=1024))) as server:
        reply = server.http.post("/v1/completions", json={**UNREAD, "max_tokens": 4000})
        assert reply.status_code == 400 and "log-probabilities" in reply.text


def test_detokenising_is_bounded(agent):
    long = {"prompt": '\n{"name": "get_weather", "arguments": {"city": "P'}
    _, token = agent.http.post("/tokenize", json=long).json()["tokens"]
    reply = agent.http.post("/detokenize", json={"tokens": [token] * 300_000})
    assert reply.status_code == 400 and "fewer tokens" in reply.text
