"""A server that is given no model."""

import gc
import json
import queue
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
from starlette.testclient import TestClient

import qiln
import qiln.cli
from qiln.serve.app import create_app
from qiln.serve.models import pool
from qiln.serve.models.compiler import Compiler
from qiln.serve.models.description import Abilities
from tests.support import serving
from tests.support.adapters import tiny_adapter
from tests.support.files import edit_json
from tests.support.serving import wait_until

on_demand = partial(serving.on_demand, flags={"weights": "exact"})


def ask(server, model, **fields):
    body = {"model": model, "prompt": "Hi", "max_tokens": 8, "temperature": 0, **fields}
    answer = server.http.post("/v1/completions", json=body).json()
    return answer["choices"][0]["text"] if "choices" in answer else answer["error"]


def states(server):
    return {card["id"]: card["state"] for card in server.http.get("/v1/models").json()["data"]}


def size_of_one():
    with on_demand() as server:
        ask(server, "one")
        return server.ollama.ps().models[0].size


def test_a_model_comes_when_asked_for_and_goes_when_idle(pair, capsys):
    with on_demand() as server:
        assert states(server) == {"one": "unloaded", "two": "unloaded"}
        unloaded = server.http.get("/v1/models/one").json()
        assert unloaded["capabilities"] == ["generate", "chat", "tools"]
        with ThreadPoolExecutor(12) as clients:
            assert set(clients.map(partial(ask, server), ["one"] * 12)) == {pair["one"]}
        assert capsys.readouterr().err.count("loaded one in") == 1
        assert server.http.get("/v1/models/one").json() == {**unloaded, "state": "loaded"}
        assert server.metric("qiln_generated_tokens_total", model="one") > 0
        llm = weakref.ref(server.pool.loaded()[0].llm)
        server.ollama.generate("one", keep_alive="50ms")
        wait_until(lambda: states(server)["one"] == "unloaded")
        wait_until(lambda: gc.collect() is not None and llm() is None)
        assert ask(server, "one") == pair["one"]


def test_a_client_names_no_path_and_starts_no_download(pair, sources, tiny_gpt2, hub):
    hub.publish("owner/tiny", tiny_gpt2)
    with on_demand() as server:
        for name in (str(tiny_gpt2), str(sources / "one"), "owner/tiny", "hf.co/owner/tiny"):
            assert ask(server, name)["code"] == "model_not_found"
            assert server.http.post("/api/pull", json={"model": name}).status_code == 403
        assert "did you mean one?" in ask(server, "onee")["message"]
        assert "model is missing" in ask(server, None)["message"]
    assert hub.requests == []


def test_an_idle_model_makes_way_and_one_too_large_is_refused(pair):
    size = size_of_one()
    with on_demand(max_memory=size * 3 // 2) as server:
        for name, other in (("one", "two"), ("two", "one")):
            assert ask(server, name) == pair[name]
            assert states(server) == {name: "loaded", other: "unloaded"}
    with on_demand(max_memory=1000) as server:
        message = ask(server, "one")["message"]
        assert f"needs {qiln.wording.size_text(size)}" in message and "has 1.0 kB" in message
        assert server.http.get("/health").status_code == 200


def test_a_running_request_is_never_cut(pair, monkeypatch):
    monkeypatch.setattr(pool, "_PATIENCE_SECONDS", 0.05)
    with on_demand(max_memory=size_of_one() * 3 // 2) as server, ThreadPoolExecutor() as clients:
        ask(server, "one")
        llm, gate = server.pool.loaded()[0].llm, threading.Lock()
        llm.take_turns(gate)
        with gate:
            running = clients.submit(ask, server, "one")
            wait_until(lambda: llm.stats().waiting)
            waiting = clients.submit(ask, server, "two")
            wait_until(lambda: states(server) == {"one": "unloaded", "two": "loading"})
            later = clients.submit(ask, server, "one")
            wait_until(lambda: states(server)["one"] == "loading")
            assert not waiting.done() and llm.stats().error is None
        answers = [each.result() for each in (running, waiting, later)]
    assert answers == [pair["one"], pair["two"], pair["one"]]


def test_no_request_fails_while_models_come_and_go(pair, monkeypatch):
    monkeypatch.setattr(pool, "_PATIENCE_SECONDS", 0.01)
    names = ["one", "two", "two", "one", "one"] * 8
    with on_demand(max_memory=size_of_one() * 3 // 2, keep_alive=0) as server:
        with ThreadPoolExecutor(4) as clients:
            assert list(clients.map(partial(ask, server), names)) == [pair[n] for n in names]
        wait_until(lambda: not server.pool._all())


def test_another_process_compiles_while_loaded_models_answer(pair, sources, monkeypatch):
    qiln.cli.main(["cache", "remove", "two"])
    real, go = Compiler.compile, threading.Event()
    monkeypatch.setattr(Compiler, "compile", lambda *given: go.wait() and real(*given))
    monkeypatch.setattr("qiln.pipeline.packaging.Packager._compile", None)
    with on_demand() as server, ThreadPoolExecutor(20) as clients:
        waiting = [clients.submit(ask, server, "two") for _ in range(20)]  # more than its threads
        wait_until(lambda: states(server)["two"] == "loading")
        assert ask(server, "one") == pair["one"]
        go.set()
        assert {each.result() for each in waiting} == {pair["two"]}


def test_a_model_that_cannot_be_compiled_says_why(checkpoint):
    qiln.compile(checkpoint, weights="exact")
    edit_json(checkpoint / "config.json", model_type="unheard-of")
    with on_demand() as server:
        error = ask(server, "tiny")
        assert error["code"] == "model_not_loaded" and "unheard-of" in error["message"]
        assert states(server) == {"tiny": "unloaded"}


def test_a_package_outlives_its_folder_and_a_variant_is_not_taken_for_it(pair, checkpoint):
    qiln.compile(checkpoint, weights="exact")
    qiln.compile(checkpoint, weights="exact", config_overrides={"num_hidden_layers": 1})
    shutil.rmtree(checkpoint)
    with on_demand() as server:
        assert ask(server, "tiny") == pair["one"]


def test_a_model_stays_while_it_has_a_clients_adapter(pair, sources, tmp_path):
    tiny_adapter(sources / "one", tmp_path / "sql")
    with on_demand(adapter_dir=tmp_path, keep_alive=0) as server:
        body = {"lora_name": "sql", "lora_path": "sql", "model": "one"}
        assert server.http.post("/v1/load_lora_adapter", json=body).status_code == 200
        assert isinstance(tuned := ask(server, "sql"), str) and tuned != pair["one"]
        server.http.post("/v1/unload_lora_adapter", json={"lora_name": "sql"})
        wait_until(lambda: states(server) == {"one": "unloaded", "two": "unloaded"})


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--adapter a=b", "--adapter is about one model"),
        ("--served-model-name x", "--served-model-name is about one model"),
        ("m --keep-alive 1m", "--keep-alive is for models on demand"),
        ("--keep-alive soon", "a time such as 10m"),
        ("--ctx-len 0", "ctx_len"),
        ("--ray auto", "--ray serves one model"),
    ],
)
def test_flags_are_checked_at_the_start(flags, words, capsys, monkeypatch):
    monkeypatch.setattr("qiln.serve.process.bind", None)
    assert qiln.cli.main(["serve", "--port", "0", *flags.split()]) == 2
    assert words in capsys.readouterr().err


HI = [{"role": "user", "content": "Hi"}]
STREAMS = {
    "/v1/completions": ({"prompt": "Hi", "max_tokens": 3}, ": waiting", "[DONE]"),
    "/v1/chat/completions": ({"messages": HI, "max_tokens": 3}, ": waiting", "[DONE]"),
    "/v1/messages": ({"messages": HI, "max_tokens": 3}, "event: ping", "message_stop"),
    "/v1/responses": ({"input": HI, "max_output_tokens": 3}, "in_progress", "output_tokens"),
    "/api/chat": ({"messages": HI, "options": {"num_predict": 3}}, '"done":false', '"done":true'),
}


@pytest.fixture
def slow_loads(monkeypatch):
    """Each load waits for one item of this queue, and raises it if it is an error."""
    real, turns = pool.Pool._prepare, queue.Queue()

    def prepare(*given):
        if error := turns.get(timeout=30):
            raise error
        return real(*given)

    monkeypatch.setattr(pool.Pool, "_prepare", prepare)
    monkeypatch.setattr("qiln.serve.reply.HEARTBEAT_SECONDS", 0.01)
    return turns


def test_a_stream_that_waits_for_its_model_is_never_silent(pair, slow_loads):
    with on_demand() as server:
        for path, (body, beat, ending) in STREAMS.items():
            for error in (qiln.errors.QilnError("no luck"), None):
                asked = {**body, "model": "one", "stream": True}
                with server.http.stream("POST", path, json=asked, timeout=10) as stream:
                    lines = stream.iter_lines()
                    assert all(any(beat in line for line in lines) for _ in range(3))
                    slow_loads.put(error)
                    rest = "".join(lines)
                assert (
                    ("no luck" in rest) if error else (ending in rest and '"error":{' not in rest)
                )
            server.ollama.generate("one", keep_alive=0)
        with server.client.responses.stream(model="one", input=HI, max_output_tokens=3) as stream:
            events = [next(stream) for _ in range(3)]
            slow_loads.put(None)
            events += stream
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert [event.type for event in events].count("response.created") == 1
        assert events[0].response.id == events[-1].response.id


def test_a_model_that_is_pulled_again_answers_with_its_new_weights(pair, sources, checkpoint):
    qiln.compile(checkpoint, weights="exact")
    with on_demand() as server:
        assert ask(server, "tiny") == pair["one"]
        shutil.copytree(sources / "two", checkpoint, dirs_exist_ok=True)
        assert qiln.cli.main(["pull", str(checkpoint), "--weights", "exact"]) == 0
        wait_until(lambda: ask(server, "tiny") == pair["two"], 5)


def test_an_adapter_cannot_take_another_spelling_of_a_models_name(pair, sources, tmp_path):
    tiny_adapter(sources / "one", tmp_path / "sql")
    with on_demand(adapter_dir=tmp_path) as server:
        body = {"lora_name": "two:latest", "lora_path": "sql", "model": "one"}
        assert server.http.post("/v1/load_lora_adapter", json=body).status_code == 400
        assert ask(server, "two:latest") == pair["two"]


def test_a_missing_audio_decoder_is_named_at_the_start(pair, capsys, monkeypatch):
    monkeypatch.setattr("qiln.media.audio.reading.find_spec", lambda name: None)
    monkeypatch.setattr("qiln.serve.process.run_server", lambda *given: None)
    for task in ("generate", "transcribe"):
        able = Abilities((task,))
        monkeypatch.setattr("qiln.serve.models.listing.abilities", lambda *given, able=able: able)
        assert qiln.cli.main(["serve", "--port", "0"]) == 0
        assert ("qiln[audio]" in capsys.readouterr().err) == (task == "transcribe")


def test_a_folder_with_a_pulled_models_name_does_not_hide_it(
    pair, sources, hub, tmp_path, monkeypatch, capsys
):
    hub.publish("owner/tiny", sources / "one")
    assert qiln.cli.main(["pull", "owner/tiny", "--weights=exact"]) == 0
    shutil.copytree(sources / "two", tmp_path / "work/owner/tiny")
    (config := tmp_path / "qiln.toml").write_text('[models.mine]\nmodel = "owner/tiny"')
    monkeypatch.chdir(tmp_path / "work")
    with on_demand(config) as server:
        assert ask(server, "owner/tiny") == ask(server, "mine") == pair["one"]
    capsys.readouterr()
    assert qiln.cli.main(["run", "tiny", "Hi", "--raw", "--max-tokens=8", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["text"] == pair["one"]


def test_an_adapter_is_served_in_its_models_place(pair, sources, tmp_path, monkeypatch):
    adapter = tiny_adapter(sources / "one", tmp_path / "sql")
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(sources / "one"))
    with qiln.LLM(sources / "one", weights="exact", adapters={"sql": adapter}) as llm:
        wanted = llm.generate("Hi", qiln.Sampling(max_tokens=8), "sql")[0].text
    answers = []

    def serve(models, settings, listener):
        with TestClient(create_app(models), base_url="http://localhost") as http:
            answers.extend(ask(SimpleNamespace(http=http), name) for name in (None, str(adapter)))

    monkeypatch.setattr("qiln.serve.process.run_server", serve)
    assert qiln.cli.main(["serve", str(adapter), "--port=0", "--weights=exact"]) == 0
    assert answers == [wanted] * 2 and wanted != pair["one"]
