"""The audio routes, with OpenAI's own client."""

import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from qiln.engine.tenant import current_tenant
from qiln.media.audio import decoding
from qiln.media.audio.decoding import Decoder
from tests.support.audio import RATE, encoded
from tests.support.fake_runner import fake_llm
from tests.support.listener import WORDS, Listener, spoken
from tests.support.serving import server_thread, wait_until

SAID = [WORDS[n % 7] for n in range(12)]
TALK = ("talk.wav", encoded(spoken(*SAID)))
PATH = "/v1/audio/transcriptions"


@pytest.fixture(scope="module")
def shared(tiny_llama):
    listener = Listener()
    limits = {"max_audio_seconds": 100, "max_audio_bytes": 4_000_000}
    origins = ["https://friend.example"]
    with server_thread(listener.llm(tiny_llama), allowed_origins=origins, **limits) as server:
        server.listener = listener
        yield server


@pytest.fixture
def server(shared):
    shared.listener.windows.clear()
    shared.listener.before_each = lambda window: None
    shared.transcribe = lambda file=TALK, model="fake", **fields: (
        shared.client.audio.transcriptions.create(file=file, model=model, **fields)
    )
    return shared


def test_every_response_format(server):
    plain = server.transcribe(include=["logprobs"])
    assert (plain.text, plain.usage.seconds) == (" ".join(SAID), 12)
    assert plain.logprobs[0].logprob == -0.5
    assert server.transcribe(response_format="text", model="whisper-1") == f"{plain.text}\n"
    assert server.transcribe(response_format="srt").startswith("1\n00:00:00,200 --> ")
    assert server.transcribe(response_format="vtt").startswith("WEBVTT\n\n00:00:00.200 --> ")
    full = server.transcribe(response_format="verbose_json", timestamp_granularities=["word"])
    type(full).model_validate(full.model_dump())
    assert (full.language, full.duration) == ("english", 12)
    assert [(word.word, round(word.start, 1)) for word in full.words][-1] == ("four", 11.2)
    assert "".join(segment.text for segment in full.segments) == f" {plain.text}"


@pytest.mark.parametrize("format", ["json", "text", "srt", "vtt", "verbose_json"])
def test_a_stream_adds_up_to_the_whole(server, format):
    whole = server.transcribe(response_format=format)
    *deltas, done = server.transcribe(response_format=format, stream=True)
    assert {each.type for each in deltas} == {"transcript.text.delta"} and len(deltas) >= 3
    assert done.type == "transcript.text.done"
    assert "".join(each.delta for each in deltas) == done.text
    assert done.text.strip() == getattr(whole, "text", whole).strip()


@pytest.mark.filterwarnings("ignore:deprecated")
def test_fields_reach_the_recogniser(server):
    translated = server.client.audio.translations.create(file=TALK, model="fake", temperature=0)
    assert translated.text == " ".join(SAID).upper()
    assert server.listener.windows[0].settings.temperature is None
    server.transcribe(
        language="de", prompt="Hi.", temperature=0.5, extra_body={"keywords": ["Qiln"]}
    )
    settings = server.listener.windows[-1].settings
    assert (settings.language, settings.prompt, settings.temperature) == ("de", "Hi. Qiln", 0.5)


def test_a_cut_file_is_answered_with_a_notice(server):
    cut = ("\u00e9.wav", TALK[1][: 4 * RATE + 100])
    assert "2.0 s of its 12.0 s" in server.transcribe(cut).notice
    reply = server.http.post(PATH, files={"file": cut}, data={"response_format": "text"})
    assert reply.text == "zero one\n" and "cut short" in reply.headers["qiln-notice"]


def test_refusals_name_their_cause(server):
    silence = [None] * 101
    endless = encoded(spoken(*silence), "matroska", "flac", live="1")
    for fields, status, complaint in (
        ({"file": ("empty.wav", b"")}, 400, "'empty.wav' is empty"),
        ({"file": ("notes.mp3", b"Dear diary")}, 400, "'notes.mp3' is not audio"),
        ({"file": ("a.wav", encoded(spoken(*silence)))}, 413, "limit of 1:40"),
        ({"file": ("a.mka", endless)}, 413, "limit of 1:40"),
        ({"file": ("a.wav", bytes(4_000_001))}, 413, "limit of 4000000 bytes"),
        ({"model": "other"}, 404, "no model 'other'"),
        ({"language": "xx"}, 400, "does not know the language"),
        ({"response_format": "diarized_json"}, 400, "response_format must be"),
        ({"timestamp_granularities": ["word"]}, 400, "verbose_json"),
        ({"temperature": "nan"}, 400, "temperature"),
        ({"chunking_strategy": {"type": "server_vad"}}, 400, "cut at their pauses"),
        ({"extra_body": {"langauge": "en"}}, 400, "did you mean language"),
    ):
        with pytest.raises(openai.APIStatusError, match=complaint) as refusal:
            server.transcribe(**fields)
        assert refusal.value.status_code == status
    with pytest.raises(openai.APIError, match="limit of 1:40"):
        list(server.transcribe(("a.mka", endless), stream=True))
    form = {"content-type": "multipart/form-data; boundary=x"}
    start = b'--x\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
    assert server.http.post(PATH, json={}).status_code == 415
    assert server.http.post(PATH, files={"audio": TALK}).status_code == 400
    assert server.http.post(PATH, content=b"nonsense", headers=form).status_code == 400
    unsized = iter([start, *[bytes(2**20)] * 4])
    assert server.http.post(PATH, content=unsized, headers=form).status_code == 413


def test_a_recording_is_heard_for_its_key(tiny_llama):
    listener, names = Listener(), set()
    listener.before_each = lambda window: names.add(current_tenant().name)
    with server_thread(listener.llm(tiny_llama), api_keys={"alice": "a"}) as server:
        assert server.http.post(PATH, files={"file": TALK}).status_code == 401
        server.http.post(PATH, files={"file": TALK}, headers={"x-api-key": "a"})
    assert names == {"alice"}


def test_a_server_that_cannot_hear_says_so(tiny_llama):
    with server_thread(fake_llm(tiny_llama)) as deaf:
        assert "No model here recognises speech" in deaf.http.post(PATH, files={"file": TALK}).text


def test_only_allowed_pages_may_post(server):
    for origin, status in (("https://other.example", 403), ("https://friend.example", 200)):
        reply = server.http.post(PATH, files={"file": TALK}, headers={"Origin": origin})
        assert reply.status_code == status


def test_a_long_recording_and_a_stalled_upload_hold_up_nobody(server):
    go_on = threading.Event()
    server.listener.before_each = lambda window: window.settings.prompt and go_on.wait(30)
    long = ("long.wav", encoded(spoken(*SAID * 8)))
    with (
        ThreadPoolExecutor(1) as pool,
        socket.create_connection(("127.0.0.1", server.port)) as slow,
    ):
        slow.sendall(
            f"POST {PATH} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99999\r\n"
            "Content-Type: multipart/form-data; boundary=x\r\n\r\n--x\r\n".encode()
        )
        held = pool.submit(server.transcribe, long, prompt="held")
        wait_until(lambda: server.listener.windows)
        assert server.transcribe().text == " ".join(SAID) and not held.done()
        go_on.set()
        assert held.result().text == " ".join(SAID * 8)


def test_a_file_stays_open_while_it_is_decoded(server, monkeypatch):
    blocks, left, closed = Decoder.blocks, threading.Event(), []

    def slow_blocks(decoder, size):
        if size > RATE:  # and so not the check of its start
            left.wait(30)
            time.sleep(0.3)  # for the server to notice
            closed.append(files[-1].closed)
        yield from blocks(decoder, size)

    files, head_of = [], decoding._head_of
    monkeypatch.setattr(decoding, "_head_of", lambda file: files.append(file) or head_of(file))
    monkeypatch.setattr(Decoder, "blocks", slow_blocks)
    with server.transcribe(("a.wav", encoded(spoken("zero"))), stream=True):
        wait_until(lambda: len(files) == 2)
    left.set()
    assert wait_until(lambda: closed) == [False]
    wait_until(lambda: files[-1].closed)


def test_a_client_that_leaves_ends_its_work(server):
    first, go_on = threading.Lock(), threading.Event()

    def before_each(window):
        if window.samples[:RATE].max() > 0.06 or not first.acquire(blocking=False):
            go_on.wait(120)  # longer than `wait_until` does

    server.listener.before_each = before_each
    long = ("long.wav", encoded(spoken("zero", *["two"] * 90)))
    with server.transcribe(long, stream=True) as stream:
        assert next(stream).delta.startswith("zero")
        wait_until(lambda: len(server.listener.windows) > 1)
    try:
        wait_until(lambda: not any("qiln-recording" in t.name for t in threading.enumerate()))
    finally:
        go_on.set()
    assert len(server.listener.windows) < 12
