"""A short request's time to first token, and /health's latency, beside clients that ask too much.

python -m benchmarks.neighbours [--model MODEL] [--only NAME ...]

It starts a server of its own on loopback. Each neighbour comes a fixed number of times.
"""

import argparse
import json
import socket
import sys
import threading
import time
from contextlib import ExitStack, suppress
from statistics import median

import numpy as np

from benchmarks.serving import WORDS, server

RNG = np.random.default_rng(0)
PAUSE = 0.02  # seconds between two probes


def request(body):
    content = json.dumps(body, separators=(",", ":")).encode()
    head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
    head += f"Content-Type: application/json\r\nContent-Length: {len(content)}\r\n\r\n"
    return head.encode() + content


def tokens(count):
    return RNG.integers(*WORDS, count).tolist()


def wait_for(port, message, sign):
    """Seconds until the reply holds `sign`, and its status."""
    start, reply = time.perf_counter(), b""
    with socket.create_connection(("127.0.0.1", port), 120) as connection:
        connection.sendall(message)
        while sign not in reply and (part := connection.recv(65536)):
            reply += part
    return time.perf_counter() - start, int(reply[9:12])


def first_token(port):
    body = {"prompt": tokens(4), "max_tokens": 1, "stream": True, "return_token_ids": True}
    return wait_for(port, request(body), b"data:")


def health(port):
    return wait_for(port, b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n", b"}")


def neighbours(args):
    """For each, its requests, and whether it reads the replies."""
    biased = {"prompt": "Hi", "n": 128, "seed": 1, "max_tokens": 1}
    biased["logit_bias"] = dict.fromkeys(range(49_000), 1)
    many = {"prompt": "Hi", "n": 88, "logprobs": 20, "ignore_eos": True, "stream": True}
    return {
        "alone": ([], True),
        "bias": ([biased], True),
        "bad-list": ([{"prompt": [1] * 1_000_000 + ["a"]}] * 3, True),
        "too-long": ([{"prompt": "word " * 400_000}] * 12, True),
        "unread": ([{**many, "max_tokens": 1000}] * 3, False),
        "long-prefill": ([{"prompt": tokens(args.long_tokens), "max_tokens": 1}], True),
    }


def beside(port, bodies, reads, seconds):
    """Probes until the neighbours have their answers, or for `seconds`; then they hang up."""
    messages, firsts, checks, done = list(map(request, bodies)), [], [], threading.Event()

    def neighbour(connection, message):
        with suppress(OSError):
            connection.sendall(message)
            while reads and connection.recv(65536):
                pass

    def probe(ask, into):
        while not (into and done.is_set()):
            into.append(ask(port))
            time.sleep(PAUSE)

    with ExitStack() as stack:
        clients = []
        for message in messages:
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            stack.callback(hang_up, connection)
            clients.append(threading.Thread(target=neighbour, args=(connection, message)))
        probes = [
            threading.Thread(target=probe, args=pair)
            for pair in ((first_token, firsts), (health, checks))
        ]
        for thread in clients + probes:
            thread.start()
        deadline = time.monotonic() + seconds
        for client in clients:
            client.join(max(deadline - time.monotonic(), 0))
        if not (reads and clients):
            time.sleep(max(deadline - time.monotonic(), 0))
        done.set()
        for thread in probes:
            thread.join()
    return firsts, checks


def hang_up(connection):
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    add("--threads", type=int, default=2)
    add("--long-tokens", type=int, default=20_000)
    add("--seconds", type=float, default=6, help="the most that each neighbour stays")
    add("--only", nargs="+", default=[], metavar="NAME")
    args = parser.parse_args()
    flags = ["--threads", args.threads, "--ctx-len", args.long_tokens + 32]
    with server(sys.executable, "-m", "qiln", "serve", args.model, *flags) as (port, process):
        for _ in range(6):
            first_token(port)
        print(f"{'':14}{'first token, ms':>22}{'times alone':>14}{'/health, ms':>12}{'MB':>6}")
        print(f"{'beside':14}{'count':>6}{'p50':>8}{'max':>8}{'p50':>7}{'max':>7}{'max':>12}")
        for name, (bodies, reads) in neighbours(args).items():
            if bodies and args.only and name not in args.only:
                continue
            firsts, checks = beside(port, bodies, reads, args.seconds if bodies else 1.5)
            times = [1e3 * seconds for seconds, _ in firsts]
            if not bodies:
                alone = median(times)
            refused = sum(status != 200 for _, status in firsts + checks)
            print(
                f"{name:14}{len(times):6}{median(times):8.0f}{max(times):8.0f}"
                f"{median(times) / alone:7.1f}{max(times) / alone:7.1f}"
                f"{1e3 * max(checks)[0]:12.0f}{process.memory_info().rss / 1e6:6.0f}"
                + (f"  {refused} refused" if refused else ""),
                flush=True,
            )
            first_token(port)  # by when the engine has let the neighbours go


if __name__ == "__main__":
    main()
