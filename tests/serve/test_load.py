"""Many clients at once, some of which leave."""

import asyncio
import json
import random

import psutil
import pytest

from qiln import Sampling
from tests.support.serving import events, request_bytes, wait_until

CLIENTS = 64
MODELS = {"tiny": None, "sql": "sql", "poems": "poems"}


def random_body(rng, most_tokens, stream):
    shared = list(range(rng.choice([0, 40, 70])))
    return {
        "model": rng.choice(list(MODELS)),
        "prompt": shared + rng.choices(range(297), k=rng.randint(1, 40)),
        "max_tokens": rng.randint(1, most_tokens),
        "temperature": rng.choice([0, 1]),
        "seed": rng.randrange(2**32),
        "logprobs": 0,
        "regex": rng.choice([None, None, None, f"[a-z]{{{rng.randint(1, 60)}}}"]),
        "stream": stream,
    }


async def ask(port, body, leave_after):
    """The reply's choices, or None if the client left after reading that many lines."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        writer.write(request_bytes(body))
        if leave_after is not None:
            await asyncio.sleep(0.002)
            for _ in range(leave_after if body["stream"] else 0):
                await reader.readline()
            return None
        head, _, text = (await reader.read()).decode().partition("\r\n\r\n")
        assert head.startswith("HTTP/1.1 200"), text
        return [
            reply["choices"][0]
            for reply in (events(text) if body["stream"] else [json.loads(text)])
        ]
    finally:
        writer.transport.abort()


def run_clients(server, rng, bodies):
    plans = [(body, rng.randrange(40) if rng.random() < 0.3 else None) for body in bodies]

    async def everybody():
        places = asyncio.Semaphore(CLIENTS)

        async def one(plan):
            async with places:
                return await ask(server.port, *plan)

        return await asyncio.gather(*map(one, plans))

    replies = asyncio.run(everybody())
    wait_until(server.is_idle, 20)
    return [(body, reply) for body, reply in zip(bodies, replies, strict=True) if reply]


def assert_as_if_alone(twin, body, choices):
    settings = {k: v for k, v in body.items() if k not in ("model", "prompt", "stream")}
    alone = twin.generate([body["prompt"]], Sampling(**settings), MODELS[body["model"]])[0]
    assert "".join(choice["text"] for choice in choices) == alone.text
    assert [x for choice in choices for x in choice["logprobs"]["token_logprobs"]] == alone.logprobs
    assert choices[-1]["finish_reason"] == alone.finish_reason


def test_concurrent_streams_with_disconnects_equal_their_solo_replies(server, twin):
    rng = random.Random(0)
    aborted = server.metric("qiln_completions_total", reason="aborted")
    finished = run_clients(server, rng, [random_body(rng, 100, True) for _ in range(3 * CLIENTS)])
    assert len(finished) > CLIENTS
    assert server.metric("qiln_completions_total", reason="aborted") > aborted
    for body, choices in finished:
        assert_as_if_alone(twin, body, choices)


@pytest.mark.slow
def test_memory_is_flat_over_thousands_of_requests(server, twin):
    rng, process, sizes = random.Random(1), psutil.Process(server.process.pid), []
    for _ in range(7):
        bodies = [random_body(rng, 24, rng.random() < 0.7) for _ in range(1000)]
        for body, choices in run_clients(server, rng, bodies)[::10]:
            assert_as_if_alone(twin, body, choices)
        sizes.append(process.memory_info().rss / 2**20)
    print("resident MiB after each 1,000 requests:", [round(size, 1) for size in sizes])
    assert sizes[-1] - sizes[1] < 4  # by the second round, the prefix cache has filled its pages
    assert process.num_fds() < CLIENTS
