"""Concurrent streaming clients against `qiln serve`, the same load in process, and llama-server.

python -m benchmarks.serving [--llama-cpp FOLDER --gguf FILE]
"""

import argparse
import asyncio
import json
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import median

import numpy as np
import psutil

from qiln import LLM, Sampling

WORDS = (1000, 20_000)  # ids of ordinary tokens


@dataclass
class Round:
    rate: float
    first_tokens: list[float]
    gaps: list[float]


async def closed_loop(ask, prompts, new_tokens):
    """Each client sends its next prompt when its last reply ends. `ask` gives arrival times."""

    async def client(own):
        return [(time.perf_counter(), await ask(prompt)) for prompt in own]

    start = time.perf_counter()
    replies = [reply for own in await asyncio.gather(*map(client, prompts)) for reply in own]
    return Round(
        len(replies) * new_tokens / (time.perf_counter() - start),
        [arrivals[0] - sent for sent, arrivals in replies],
        [later - earlier for _, arrivals in replies for earlier, later in pairwise(arrivals)],
    )


def in_process(llm, prompts, new_tokens):
    """The best case: one call, and no streaming, with as many at a time as there are clients."""
    everything = [prompt for own in prompts for prompt in own]
    start = time.perf_counter()
    results = llm.generate(everything, Sampling(max_tokens=new_tokens, ignore_eos=True))
    return Round(sum(len(r.token_ids) for r in results) / (time.perf_counter() - start), [], [])


class Recorder(asyncio.Protocol):
    """Only notes what came when: the client shares the cores with the server."""

    def __init__(self):
        self.received, self.ended = [], asyncio.Event()

    def data_received(self, data):
        self.received.append((time.perf_counter(), data))

    def connection_lost(self, error):
        self.ended.set()

    def events(self):
        unfinished = b""
        for at, data in self.received:
            *lines, unfinished = (unfinished + data).split(b"\n")
            yield from ((at, json.loads(line[6:])) for line in lines if line.startswith(b"data: {"))


def over_http(port, prompts, new_tokens):
    async def ask(prompt):
        fields = {"max_tokens": new_tokens, "temperature": 0, "ignore_eos": True, "stream": True}
        body = json.dumps({"prompt": prompt, "stream_options": {"include_usage": True}, **fields})
        connect = asyncio.get_running_loop().create_connection
        transport, recorder = await connect(Recorder, "127.0.0.1", port)
        transport.write(
            "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        await recorder.ended.wait()
        events = list(recorder.events())
        if not events or events[-1][1]["usage"]["completion_tokens"] != new_tokens:
            raise SystemExit(f"the server on port {port} gave a short reply: {events[-1:]}")
        return [at for at, event in events if event["choices"] and event["choices"][0]["text"]]

    return asyncio.run(closed_loop(ask, prompts, new_tokens))


def is_healthy(port):
    try:
        with socket.create_connection(("127.0.0.1", port)) as connection:
            connection.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
            return b" 200 " in connection.recv(64)
    except OSError:
        return False


@contextmanager
def server(*command):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryFile("w+") as log:
        words = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
        process = subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            while not is_healthy(port):
                if process.poll() is not None:
                    log.seek(0)
                    raise SystemExit(f"{words[0]} failed:\n{log.read()[-2000:]}")
                time.sleep(0.1)
            yield port, psutil.Process(process.pid)
        finally:
            process.terminate()
            process.wait()


def loop_seconds(process):
    """CPU time of the main thread, which runs the event loop."""
    main = next(thread for thread in process.threads() if thread.id == process.pid)
    return main.user_time + main.system_time


def report(rounds):
    base = [each.rate for each in rounds["qiln in process"]]
    print(f"{'':22}{'tokens/s':>9}{'ratio':>7}{'first token, ms':>20}{'gap, ms':>16}")
    print(f"{'':38}{'p50':>12}{'p99':>8}{'p50':>8}{'p99':>8}")
    for name, own in rounds.items():
        ratio = median(each.rate / other for each, other in zip(own, base, strict=True))
        line = f"{name:22}{median(each.rate for each in own):9.1f}{ratio:7.2f}"
        if own[0].gaps:
            first = 1e3 * np.percentile([x for each in own for x in each.first_tokens], [50, 99])
            gap = 1e3 * np.percentile([x for each in own for x in each.gaps], [50, 99])
            line += f"{first[0]:12.0f}{first[1]:8.0f}{gap[0]:8.1f}{gap[1]:8.1f}"
        print(line)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    add("--weights", default="q6")
    add("--threads", type=int, default=2)
    add("--clients", type=int, default=8)
    add("--requests", type=int, default=2, help="of each client, in each round")
    add("--prompt-tokens", type=int, default=32)
    add("--new-tokens", type=int, default=64)
    add("--rounds", type=int, default=3)
    add("--llama-cpp", type=Path, help="llama.cpp's source, with a Release build in build/")
    add("--gguf", type=Path, help="the same model, for llama-server")
    add("--llama-flags", default="-fa on --kv-unified", help="default: the fastest that we found")
    args = parser.parse_args()
    if (args.llama_cpp is None) != (args.gguf is None):
        parser.error("--llama-cpp and --gguf go together")

    with ExitStack() as stack:
        options = {"weights": args.weights, "threads": args.threads, "max_batch": args.clients}
        llm = stack.enter_context(LLM(args.model, **options))
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
        port, process = stack.enter_context(
            server(sys.executable, "-m", "qiln", "serve", args.model, *flags)
        )
        contenders = {"qiln in process": (in_process, llm), "qiln serve": (over_http, port)}
        if args.gguf:
            command = [args.llama_cpp / "build" / "bin" / "llama-server", "-m", args.gguf]
            command += ["-t", args.threads, "-np", args.clients, *args.llama_flags.split()]
            command += ["-c", args.clients * (args.prompt_tokens + args.new_tokens + 256)]
            # No two prompts are alike, so saving their KV would only cost it time.
            command += ["--cache-ram", 0, "--offline", "--no-webui"]
            contenders["llama-server"] = (over_http, stack.enter_context(server(*command))[0])

        rng = np.random.default_rng(0)

        def prompts(requests):
            return rng.integers(*WORDS, (args.clients, requests, args.prompt_tokens)).tolist()

        for measure, target in contenders.values():
            measure(target, prompts(1), 4)
        rounds, spent = {name: [] for name in contenders}, loop_seconds(process)
        for _ in range(args.rounds):  # in turns, so that a busy spell of the host hits them alike
            work = prompts(args.requests)
            for name, (measure, target) in contenders.items():
                rounds[name].append(measure(target, work, args.new_tokens))
        spent = loop_seconds(process) - spent

    shape = f"{args.prompt_tokens} + {args.new_tokens} tokens"
    print(f"{args.model}, {args.weights}, {args.threads} threads, {args.clients} clients, {shape}")
    report(rounds)
    tokens = args.rounds * args.clients * args.requests * args.new_tokens
    print(f"qiln serve's event loop: {1e6 * spent / tokens:.0f} microseconds of CPU for each token")


if __name__ == "__main__":
    main()
