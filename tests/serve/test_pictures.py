"""Pictures in each protocol, through the real clients, against transformers."""

import base64
import io
import json
import random
import re
import resource
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image

from qiln import LLM
from qiln.tokenizer.tokenizer import load_tokenizer
from tests.support.checkpoints import VOCAB
from tests.support.serving import server_process, server_thread, wait_until
from tests.vision.kits import asking, picture, reference_inputs, reference_reply

MIB = 2**20
WIDE, TALL = picture(90, 50), picture(40, 70)
GREEDY = {"model": "eyes", "extra_body": {"temperature": 0, "ignore_eos": True}}
CHAT, COUNT = "/v1/chat/completions", "/v1/messages/count_tokens"


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def encoded(given):
    return base64.b64encode(given if isinstance(given, bytes) else saved(given)).decode()


def chat_part(given):
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded(given)}"}}


def response_part(given):
    return {"type": "input_image", "image_url": chat_part(given)["image_url"]["url"]}


def message_part(given):
    source = {"type": "base64", "media_type": "image/png", "data": encoded(given)}
    return {"type": "image", "source": source}


def user(spell, *parts):
    content = [{"type": "text", "text": p} if type(p) is str else spell(p) for p in parts]
    return [{"role": "user", "content": content}]


def post(server, *parts, **fields):
    messages = [{"role": "user", "content": list(parts)}]
    return server.http.post(CHAT, json={"messages": messages, "max_tokens": 1, **fields})


def chat(server, messages):
    reply = server.client.chat.completions.create(messages=messages, max_tokens=12, **GREEDY)
    return reply.choices[0].message.content, reply.usage.prompt_tokens


def respond(server, items, **fields):
    return server.client.responses.create(input=items, max_output_tokens=12, **GREEDY, **fields)


def message(server, messages):
    reply = server.anthropic.messages.create(messages=messages, max_tokens=12, **GREEDY)
    return reply.content[0].text, reply.usage.input_tokens + reply.usage.cache_read_input_tokens


def test_each_protocol_answers_and_counts_as_transformers(seeing, seeing_model):
    parts = ("Is", WIDE, "like", TALL, "?")
    ids = reference_inputs(seeing_model, asking(*parts))["input_ids"][0].tolist()
    tokens = reference_reply(seeing_model, asking(*parts), 12, banned=VOCAB)
    text = load_tokenizer(seeing_model).decode(tokens)
    assert chat(seeing, user(chat_part, *parts)) == (text, len(ids))
    assert message(seeing, user(message_part, *parts)) == (text, len(ids))
    assert respond(seeing, user(response_part, *parts)).output_text == text
    assert chat(seeing, user(chat_part, "Is", picture(90, 50, 1), "like", TALL, "?"))[0] != text
    for special in (False, True):
        body = {"messages": user(chat_part, *parts), "add_special_tokens": special}
        assert seeing.http.post("/tokenize", json=body).json()["tokens"] == ids
    many = (WIDE,) * 30  # beyond the context
    count = seeing.anthropic.messages.count_tokens(model="eyes", messages=user(message_part, *many))
    assert count.input_tokens == reference_inputs(seeing_model, asking(*many))["input_ids"].numel()
    assert count.input_tokens > 1024
    assert "data:..." in seeing.log.read_text() and encoded(WIDE) not in seeing.log.read_text()


def test_a_stored_response_keeps_its_pictures(seeing):
    asked = user(response_part, WIDE, "What?")
    first = respond(seeing, asked)
    more = user(response_part, TALL, "And this?")
    chained = respond(seeing, more, previous_response_id=first.id)
    resent = respond(seeing, [*asked, *first.output, *more])
    assert chained.output_text == resent.output_text != respond(seeing, more).output_text
    assert chained.usage.input_tokens == resent.usage.input_tokens
    assert chained.usage.input_tokens_details.cached_tokens > 0


def test_a_tool_result_can_be_a_picture(seeing):
    ask, function = {"role": "user", "content": "Look"}, {"name": "shot", "arguments": "{}"}

    def in_chat(image):
        called = {"role": "assistant", "tool_calls": [{"id": "1", "function": function}]}
        result = {"role": "tool", "tool_call_id": "1", "content": [chat_part(image)]}
        return chat(seeing, [ask, called, result])

    want = in_chat(WIDE)
    assert want[0] != in_chat(picture(90, 50, 1))[0]
    output = {"type": "function_call_output", "call_id": "1", "output": [response_part(WIDE)]}
    reply = respond(seeing, [ask, {"type": "function_call", "call_id": "1", **function}, output])
    assert (reply.output_text, reply.usage.input_tokens) == want
    use = {"type": "tool_use", "id": "1", "name": "shot", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [message_part(WIDE)]}
    turns = [ask, {"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    assert message(seeing, turns) == want


def test_no_path_is_opened_and_no_url_fetched(seeing, tmp_path):
    WIDE.save(path := tmp_path / "secret.png")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/a.png"
        for name in (str(path), path.as_uri(), url):
            parts = [{"type": "image", key: name} for key in ("image", "path", "url", "source")]
            parts += [
                {"type": "image", "source": {"type": "url", "url": name}},
                {"type": "image_url", "image_url": {"url": name}},
                {"type": "input_image", "image_url": name},
                {"type": "input_image", "file_id": name},
            ]
            for part in parts:
                said = [{"role": "user", "content": [part]}]
                result = {"type": "tool_result", "tool_use_id": "1", "content": [part]}
                output = {"type": "function_call_output", "call_id": "1", "output": [part]}
                for route, body in (
                    *((each, {"messages": said}) for each in (CHAT, COUNT, "/tokenize")),
                    (COUNT, {"messages": [{"role": "user", "content": [result]}]}),
                    *(("/v1/responses", {"input": items}) for items in (said, [output])),
                ):
                    reply = seeing.http.post(route, json=body)
                    assert reply.status_code == 400
                    assert re.search("opens no file|needs source|not supported", reply.text)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_bad_pictures_are_refused_by_name(seeing, server, tiny_llama):
    scan = saved(WIDE, "JPEG", progressive=True)
    for parts, complaint in (
        ([WIDE, b"%PDF-1.4"], "picture 2 of 2: the picture is not a file of JPEG"),
        ([saved(WIDE)[:200]], "cannot be read"),
        ([Image.new("1", (9000, 9000))], "9000 by 9000 pixels"),
        ([Image.new("1", (1, 70_000))], "a side of over 65,535"),
        ([saved(Image.new("1", (8900, 8900)))] * 5, "320,000,000 pixels in all"),
        ([scan[:-2] + scan[scan.rindex(b"\xff\xda") : -2] * 1000], "over 1000 scans"),
        ([saved(WIDE)] * 101, "101 pictures"),
        ([saved(WIDE)] * 40, "context_length_exceeded"),
    ):
        reply = post(seeing, *map(chat_part, parts))
        assert reply.status_code == 400 and complaint in reply.text
    video = {"type": "video_url", "video_url": {"url": "data:video/mp4;base64,AAAA"}}
    assert "reads no video" in post(seeing, video).text
    assert "no vision tower" in post(seeing, chat_part(WIDE), model=str(tiny_llama)).text
    assert "No model here takes pictures" in post(server, chat_part(bytes(2 * MIB))).text
    assert post(seeing, chat_part(WIDE)).status_code == 200


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"])
def test_a_damaged_file_is_no_server_error(seeing, kind):
    whole, draw = saved(picture(24, 16), kind), random.Random(0)
    for _ in range(25):
        data = bytearray(whole)
        for _ in range(3):
            data[draw.randrange(min(len(data), 400))] = draw.randrange(256)
        assert post(seeing, chat_part(bytes(data))).status_code in (200, 400)


def test_a_phones_photo_fits_and_text_gets_no_more_room(seeing):
    noise = np.random.default_rng(0).integers(0, 256, (3000, 4000, 3), np.uint8)
    photo = saved(Image.fromarray(noise), "JPEG", quality=92)
    assert len(photo) > 10 * 10**6
    body = json.dumps({"messages": user(message_part, photo)}).replace("+", "\\u002B")
    headers = {"Content-Type": "application/json"}
    assert seeing.http.post(COUNT, content=body, headers=headers).status_code == 200
    assert post(seeing, chat_part(photo)).status_code == 200
    for text in ("a " * 2 * MIB, "data:;base64," + "A" * 3 * MIB):
        assert post(seeing, chat_part(WIDE), {"type": "text", "text": text}).status_code == 413
    assert post(seeing, chat_part(bytes(26 * MIB))).status_code == 413


def test_the_pictures_that_requests_hold_are_bounded(seeing_model, monkeypatch):
    monkeypatch.setattr("qiln.serve.service.MOST_PICTURES_HELD", 3)
    llm = LLM(seeing_model, weights="exact", kv="float32", threads=1)
    gate, two = threading.Lock(), [chat_part(WIDE)] * 2
    llm.take_turns(gate)
    with server_thread(llm) as server, ThreadPoolExecutor(1) as pool:
        with gate:
            first = pool.submit(post, server, *two)
            wait_until(lambda: llm.stats().waiting + llm.stats().running)
            assert post(server, *two).status_code == 429
        assert first.result().is_success
        wait_until(lambda: post(server, *two).is_success)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_the_largest_pictures_at_once_fit_a_cap_on_memory(seeing_model, tmp_path):
    parts = [chat_part(Image.new(mode, (8900, 8900))) for mode in ("RGBA", "I;16", "1")]
    with server_process(tmp_path / "log", seeing_model, "--weights", "exact") as server:
        assert post(server, chat_part(WIDE)).is_success
        process = psutil.Process(server.process.pid)
        before, cap = process.memory_info().rss, process.memory_info().data + 1024 * MIB
        resource.prlimit(process.pid, resource.RLIMIT_DATA, (cap, cap))
        with ThreadPoolExecutor(4) as pool:
            replies = list(pool.map(lambda part: post(server, part), [parts[0], *parts]))
        assert [reply.status_code for reply in replies] == [200] * 4
        status = Path(f"/proc/{process.pid}/status").read_text()
        grown = 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1]) - before
        print(f"the peak grew by {grown / MIB:.0f} MiB")
        assert grown < 750 * MIB
