"""Servers for tests, always on loopback: the real command, or the app in a thread."""

import json
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager

import anthropic
import httpx
import ollama
import openai
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

from qiln.serve.app import create_app
from qiln.serve.models.catalogue import Catalogue
from qiln.serve.models.config import read_config
from qiln.serve.models.pool import Pool
from qiln.serve.process import bind
from qiln.serve.settings import ServerSettings


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value


class Endpoint:
    def __init__(self, port, key="none"):
        self.port, self.url = port, f"http://127.0.0.1:{port}"
        self.http = httpx.Client(
            base_url=self.url,
            headers={"Authorization": f"Bearer {key}"},
            timeout=60,
            trust_env=False,
        )
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=key,
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )
        self.anthropic = anthropic.Anthropic(
            base_url=self.url,
            api_key=key,
            max_retries=0,
            http_client=anthropic.DefaultHttpxClient(trust_env=False),
        )
        self.ollama = ollama.Client(self.url, headers={"x-api-key": key}, trust_env=False)

    def metric(self, name, **labels):
        for family in text_string_to_metric_families(self.http.get("/metrics").text):
            for sample in family.samples:
                if sample.name == name and sample.labels == labels:
                    return sample.value
        return 0

    def is_idle(self):
        busy = self.metric("qiln_running") + self.metric("qiln_waiting")
        return not busy and self.metric("qiln_free_pages") == self.metric("qiln_total_pages") > 0

    def open_request(self, **body):
        """A completion whose socket the test closes when it likes."""
        connection = socket.create_connection(("127.0.0.1", self.port), 60)
        connection.sendall(request_bytes(body))
        return connection

    def close(self):
        self.http.close()
        self.client.close()
        self.anthropic.close()
        self.ollama.close()


def request_bytes(body):
    content = json.dumps(body)
    return (
        "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(content)}\r\n\r\n{content}"
    ).encode()


def events(text):
    """The payloads of a stream, which must have ended properly."""
    *payloads, last = re.findall(r"^data: (.*)$", text, re.MULTILINE)
    assert last == "[DONE]"
    return [json.loads(payload) for payload in payloads]


def qiln_command(*arguments):
    return [sys.executable, "-m", "qiln", *map(str, arguments)]


@contextmanager
def server_process(log, *arguments, key="none", env=None):
    with open(log, "w") as stream:
        command = qiln_command("serve", "--port", 0, "--threads", 1, *arguments)
        process = subprocess.Popen(command, stdout=stream, stderr=stream, env=env)

    def announced():
        assert process.poll() is None, log.read_text()
        return re.search(r"serving .* at http://127\.0\.0\.1:(\d+)/v1", log.read_text())

    try:
        endpoint = Endpoint(int(wait_until(announced, 110)[1]), key)
        endpoint.process, endpoint.log = process, log
        yield endpoint
        endpoint.close()
    finally:
        process.terminate()
        try:
            process.wait(60)
        finally:
            process.kill()


@contextmanager
def app_thread(app, grace_seconds=5):
    """Gives the port and the thread."""
    with bind("127.0.0.1", 0) as listener:
        config = uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=grace_seconds)
        server = uvicorn.Server(config)
        listener.listen()
        thread = threading.Thread(target=server.run, args=([listener],))
        port = listener.getsockname()[1]
        thread.start()
        try:
            yield port, thread
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def server_thread(llm, **settings):
    """For a model whose steps the test must hold or script. Closes `llm` at the end."""
    with llm, app_thread(create_app(llm, ServerSettings(**settings))) as (port, thread):
        endpoint = Endpoint(port)
        endpoint.llm, endpoint.thread = llm, thread
        try:
            yield endpoint
        finally:
            if getattr(llm.runner, "gate", None):
                llm.runner.allow()
            endpoint.close()


@contextmanager
def on_demand(config=None, flags=None, **settings):
    """The app in a thread, over the models of this test's QILN_HOME."""
    settings = ServerSettings(**settings)
    catalogue = Catalogue(config and read_config(config), {"threads": 1, **(flags or {})})
    with (
        closing(Pool(settings, catalogue=catalogue)) as pool,
        app_thread(create_app(pool, settings)) as (port, _),
        closing(Endpoint(port)) as endpoint,
    ):
        endpoint.pool = pool
        yield endpoint
