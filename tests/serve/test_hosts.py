"""A server on loopback answers only to its own names. Every request here goes to 127.0.0.1."""

import socket

import pytest

from qiln.cli import main
from qiln.errors import OptionError
from qiln.progress import logger
from qiln.serve.hosts import names_for
from qiln.serve.process import announce
from qiln.serve.settings import ServerSettings
from tests.support.fake_runner import fake_llm
from tests.support.serving import server_thread

OWN = ["localhost", "LOCALHOST.:8000", "127.0.0.1:1", "[::1]:8000", "[::1]", "app.localhost"]
OWN += [socket.gethostname(), "host.docker.internal:8000"]
OTHER = ["other.example", "localhost.other.example", "127.0.0.1.other.example:80", "xlocalhost"]


def status(server, host, path="/v1/models"):
    return server.http.get(path, headers={"Host": host}).status_code


def test_other_names_are_refused_on_every_route(server):
    assert {status(server, host) for host in OWN} == {200}
    paths = ("/", "/v1/models", "/health", "/metrics", "/page/models")
    assert {status(server, host, path) for host in OTHER for path in paths} == {403}
    reply = server.http.post("/v1/completions", json={"prompt": "a"}, headers={"Host": OTHER[0]})
    assert reply.status_code == 403 and "--allow-host" in reply.text


@pytest.mark.parametrize(("stated", "others"), [("LLM.example", 403), ("*", 200)])
def test_stated_names_work(tiny_llama, stated, others):
    with server_thread(fake_llm(tiny_llama), allowed_hosts=[stated]) as server:
        assert status(server, "llm.example:443") == status(server, "localhost") == 200
        assert status(server, "other.example") == others


def test_an_open_address_takes_any_name_unless_some_are_stated():
    assert [list(names_for(host, ())) for host in ("127.0.0.1", "::1")] == [[], []]
    assert [list(names_for(host, ())) for host in ("0.0.0.0", "::")] == [["*"], ["*"]]
    assert names_for("0.0.0.0", ["a.example"]) == ["a.example"]
    assert names_for("localhost", ()) == ["localhost"]
    with pytest.raises(OptionError, match="with no port"):
        ServerSettings(allowed_hosts="https://a.example")


def test_quiet_keeps_warnings_on_access_and_accuracy(tiny_llama, capsys):
    flags = ["--quiet", "--weights", "exact", "--ctx-len", "8192", "--max-tokens", "1"]
    level = logger.level
    try:
        assert main(["run", str(tiny_llama), "Hi", *flags]) == 0
        logger.setLevel("WARNING")
        announce("tiny", "0.0.0.0", 8000, ServerSettings())
    finally:
        logger.setLevel(level)
    context, access = capsys.readouterr().err.splitlines()
    assert "was trained for" in context and "--api-key" in access
