import os
import signal
import socket

import psutil
import pytest

from qiln.cli import main
from qiln.errors import OptionError
from qiln.serve.process import bind, run_server
from qiln.serve.settings import ServerSettings
from tests.support.serving import events, server_process, wait_until

SECRET = {"prompt": "my secret\nplan", "max_tokens": 3, "ignore_eos": True}
LONG = {"prompt": "Hi", "n": 128, "max_tokens": 200, "ignore_eos": True, "stream": True}


def test_it_listens_on_loopback_only(server):
    connections = psutil.Process(server.process.pid).net_connections()
    assert [c.laddr.ip for c in connections if c.status == psutil.CONN_LISTEN] == ["127.0.0.1"]


def test_a_request_is_counted_and_logged_without_its_prompt(server):
    names = ("generated_tokens_total", "first_token_seconds_count", "token_gap_seconds_count")
    wait_until(server.is_idle)
    before = [server.metric(f"qiln_{name}") for name in names]
    reply = server.http.post("/v1/completions", json=SECRET).json()
    wait_until(lambda: reply["id"] in server.log.read_text())
    after = [server.metric(f"qiln_{name}") for name in names]
    assert [new - old for old, new in zip(before, after, strict=True)] == [3, 1, 1]
    assert "secret" not in server.log.read_text()


def test_the_api_key_guards_all_but_health_and_metrics(tiny_llama, tmp_path):
    env = {**os.environ, "QILN_API_KEY": "sesame"}
    with server_process(
        tmp_path / "log", tiny_llama, "--log-prompts", key="sesame", env=env
    ) as server:
        for wrong in (b"", b"Bearer", b"Bearer sesam", b"Basic sesame", b"Bearer \xe9"):
            headers = {"Authorization": wrong}
            for path in ("/v1/models", "/openapi.json", "/health/../v1/models"):
                assert server.http.get(path, headers=headers).status_code == 401
            refusal = server.http.post("/v1/completions", json=SECRET, headers=headers)
            assert refusal.json()["error"]["code"] == "invalid_api_key"
            for path in ("/health", "/metrics"):
                assert server.http.get(path, headers=headers).status_code == 200
        assert [model.id for model in server.client.models.list()] == [str(tiny_llama)]
        assert server.http.post("/v1/completions", json=SECRET).status_code == 200
    assert "my secret\\nplan" in server.log.read_text() and "sesame" not in server.log.read_text()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_lets_running_and_queued_requests_finish(tiny_llama, tmp_path, number):
    with server_process(tmp_path / "log", tiny_llama) as server:
        with server.http.stream("POST", "/v1/completions", json=LONG) as stream:
            assert server.metric("qiln_waiting") > 0
            server.process.send_signal(number)
            chunks = events(stream.read().decode())
        assert server.process.wait(60) == 0
    assert sum(chunk["choices"][0]["finish_reason"] == "length" for chunk in chunks) == LONG["n"]
    assert "Traceback" not in server.log.read_text()


def test_draining_has_a_deadline(tiny_llama, tmp_path):
    with server_process(
        tmp_path / "log", tiny_llama, "--drain-seconds", 0, "--max-batch", 1
    ) as server:
        with server.http.stream("POST", "/v1/completions", json=LONG) as stream:
            server.process.terminate()
            assert "shutting down" in events(stream.read().decode())[-1]["error"]["message"]
        assert server.process.wait(60) == 0
    assert "Traceback" not in server.log.read_text()


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--api-key", ""], "api_key is empty"),
        (["--adapter-dir", "missing"], "adapter_dir must be a folder"),
        (["--max-queue", "-1"], "max_queue"),
        (["--stall-seconds", "nan"], "stall_seconds"),
        (["--port", "70000"], "65535"),
        (["--replicas", "2"], "--ray"),
        ([], "cannot listen"),
    ],
)
def test_bad_flags_are_refused_before_the_model_loads(tmp_path, capsys, flags, complaint):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", str(tmp_path), "--port", str(taken.getsockname()[1]), *flags]) == 2
    assert complaint in capsys.readouterr().err


def test_a_port_taken_while_the_model_loads_is_refused(twin):
    with bind("127.0.0.1", 0) as ours, bind(*ours.getsockname()) as theirs:
        theirs.listen()
        with pytest.raises(OptionError, match="cannot listen"):
            run_server(twin, ServerSettings(), ours)


def test_missing_libraries_are_named_with_their_extra(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("qiln.cli.commands.serve.find_spec", lambda name: None)
    assert main(["serve", str(tmp_path)]) == 2
    assert "qiln[serve]" in capsys.readouterr().err
