"""Text, pictures, recordings and labels on one server, with clients that leave at any moment."""

import base64
import io
import random
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.labels.conftest import encoder, teams  # noqa: F401
from tests.support.audio import bursts, encoded
from tests.support.recognisers import tiny_wav2vec2
from tests.support.serving import server_process, wait_until
from tests.vision.kits import picture, seeing_checkpoint

ROUND = 250  # requests


def requests_of(seed):
    """Each is a path, what to send there, and the field of the reply that must not vary."""
    text, file = f"Number {seed}: " + "la " * seed, io.BytesIO()
    picture(600 + seed, 400, seed).save(file, "JPEG")
    url = "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()
    shown = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}]
    cut = [{"type": "image_url", "image_url": {"url": url[:2023]}}]
    for model, content in (("talks", text), ("sees", text), ("sees", shown), ("sees", cut)):
        body = {"model": model, "messages": [{"role": "user", "content": content}]}
        body |= {"max_tokens": 12, "seed": seed, "temperature": 1, "logprobs": True}
        yield "/v1/chat/completions", {"json": body}, "error" if content is cut else "choices"
    sound = encoded(bursts(2 + seed, seed, 44100), rate=44100)
    for data, field in ((sound, "segments"), (sound[:30], "error")):
        form = {"model": "hears", "response_format": "verbose_json"}
        yield "/v1/audio/transcriptions", {"data": form, "files": {"file": ("a", data)}}, field
    yield "/classify", {"json": {"model": "labels", "input": [text, "late parcel"]}}, "data"


def answer(server, path, sent, field):
    return server.http.post(path, **sent).json()[field]


def abandon(server, path, sent, rng):
    request = server.http.build_request("POST", path, **sent)
    head = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
    data = f"POST {path} HTTP/1.1\r\n{head}\r\n".encode() + request.read()
    with socket.create_connection(("127.0.0.1", server.port), 60) as connection:
        connection.sendall(data[: rng.choice((None, None, rng.randrange(len(data))))])
        time.sleep(rng.random() ** 3 / 10)


@pytest.mark.slow
def test_replies_are_the_solo_ones_and_nothing_piles_up(tiny_llama, teams, tmp_path):  # noqa: F811
    models = {"talks": tiny_llama, "labels": teams}
    models["sees"] = seeing_checkpoint(tmp_path / "sees", "idefics3")
    models["hears"] = tiny_wav2vec2(tmp_path / "hears").folder
    config, log = tmp_path / "qiln.toml", tmp_path / "log"
    config.write_text("".join(f'[models.{k}]\nmodel = "{v}"\n' for k, v in models.items()))
    requests = [each for seed in range(4) for each in requests_of(seed)]

    def client(seed):
        rng = random.Random(seed)
        path, sent, field = requests[number := rng.randrange(len(requests))]
        if (chance := rng.random()) < 0.3:
            abandon(server, path, sent, rng)
        elif chance < 0.32:
            server.ollama.generate(rng.choice(("talks", "sees")), keep_alive=0)
        else:
            assert answer(server, path, sent, field) == solo[number]

    with server_process(log, "--config", config) as server, ThreadPoolExecutor(8) as clients:
        server.http.timeout = 400  # the first requests compile
        solo = [answer(server, *request) for request in requests]
        process, held = psutil.Process(server.process.pid), []
        for first in range(0, 5 * ROUND, ROUND):
            list(clients.map(client, range(first, first + ROUND)))
            assert [answer(server, *request) for request in requests[:7]] == solo[:7]
            wait_until(lambda: not any(server.metric("qiln_running", model=m) for m in models))
            held.append((process.memory_info().rss, process.num_threads(), process.num_fds()))
    growth = [last - second for second, last in zip(held[1], held[-1], strict=True)]
    assert growth[0] < 40 * 2**20 and growth[1] < 20 and growth[2] < 20, held
    assert "Traceback" not in log.read_text()
