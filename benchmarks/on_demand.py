"""Models on demand: the wait for one, the memory that it leaves, churn, and streams in a compile.

python -m benchmarks.on_demand [--loads 200] [--home FOLDER]
"""

import argparse
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import pairwise, product
from pathlib import Path
from statistics import median

import httpx
import psutil

QUESTION = [{"role": "user", "content": "Why is the sky blue?"}]
MANY_WORDS = " ".join(map("".join, product("abcdefghijklmn", repeat=3)))
STORY = {"prompt": "Once upon a time", "temperature": 0, "ignore_eos": True, "stream": True}


class Server:
    def __init__(self, process, log, port):
        self.process, self.log = psutil.Process(process.pid), log
        self.http = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=900, trust_env=False)

    def post(self, route, **body):
        return self.http.post(route, json=body).raise_for_status().json()

    def arrivals(self, route, **body):
        with self.http.stream("POST", route, json=body) as reply:
            for line in reply.raise_for_status().iter_lines():
                if '"error"' in line:
                    raise RuntimeError(line)
                if line:
                    yield time.perf_counter()

    def unload_all(self):
        while models := self.http.get("/api/ps").json()["models"]:
            for model in models:
                self.post("/api/generate", model=model["name"], keep_alive=0)
        time.sleep(1.5)  # for it to hand the memory back

    def loads(self):
        return len(re.findall(r" loaded \S+ in ", self.log.read_text()))

    def holdings(self):
        process = self.process
        mapped = sum("/packages/" in each.path for each in process.memory_maps())
        sizes = {"MB": round(process.memory_info().rss / 1e6), "files": process.num_fds()}
        return {**sizes, "threads": process.num_threads(), "mapped packages": mapped}


def qiln(*words):
    return [sys.executable, "-m", "qiln", *map(str, words)]


@contextmanager
def serving(folder, *flags):
    log = Path(folder) / "log"
    with log.open("w") as stream:
        process = subprocess.Popen(qiln("serve", "--port", 0, *flags), stderr=stream)
    try:
        while not (port := re.search(r":(\d+)/v1", log.read_text())):
            assert process.poll() is None, log.read_text()
            time.sleep(0.05)
        yield Server(process, log, port[1])
    finally:
        process.terminate()
        process.wait()


def first_answers(server, model, rounds):
    idle, waits, work = server.holdings()["MB"], [], []
    for _ in range(rounds):
        began, cpu = time.perf_counter(), sum(server.process.cpu_times()[:2])
        body = {"model": model, "messages": QUESTION, "options": {"num_predict": 1}}
        waits.append(min(server.arrivals("/api/chat", **body)) - began)
        work.append(sum(server.process.cpu_times()[:2]) - cpu)
        loaded, size = (
            server.holdings()["MB"],
            server.http.get("/api/ps").json()["models"][0]["size"],
        )
        server.unload_all()
    print(f"first token while unloaded: {waits[0]:.2f} s at first, then {median(waits[1:]):.2f} s")
    print(f"  of processor time: {work[0]:.2f} s, then {median(work[1:]):.2f} s")
    print(f"memory: {idle} MB idle, {loaded} MB loaded, {server.holdings()['MB']} MB unloaded")
    return size


def churn(server, writers, embedder, loads):
    """Four clients use three protocols, and leave some streams unread."""

    def client(seed, until):
        choose, outcomes = random.Random(seed).choice, Counter()
        while server.loads() < until:
            model, kind = choose(writers), choose(["chat", "format", "message", "leave", "embed"])
            short = {"model": model, "messages": QUESTION, "max_tokens": 2}
            try:
                if kind == "chat":
                    server.post("/tokenize", model=model, prompt=MANY_WORDS)
                    list(server.arrivals("/v1/chat/completions", **short, stream=True))
                elif kind == "format":
                    own = {"format": "json", "options": {"num_predict": 2}, "keep_alive": 0}
                    list(server.arrivals("/api/generate", model=model, prompt="Hi", **own))
                elif kind == "message":
                    server.post("/v1/messages", **short)
                elif kind == "leave":
                    next(server.arrivals("/v1/completions", model=model, max_tokens=99, **STORY))
                else:
                    server.post("/api/embed", model=embedder, input=["a", "b"], keep_alive=0)
                outcomes["answered"] += 1
            except (httpx.HTTPError, RuntimeError) as error:
                outcomes[f"FAILED: {error}"] += 1
        return outcomes

    for until in (loads // 4, loads // 2, loads):
        with ThreadPoolExecutor(4) as clients:
            outcomes = sum(clients.map(client, range(until, until + 4), [until] * 4), Counter())
        server.unload_all()
        print(f"after {server.loads()} loads: {dict(outcomes)}, {server.holdings()}")


def beside_a_compile(server, model, other):
    def report(label, streams):
        gaps = [later - earlier for times in streams for earlier, later in pairwise(times)]
        print(
            f"{label}: {len(gaps) / sum(gaps):.1f} tokens/s, longest gap {max(gaps) * 1e3:.0f} ms"
        )

    def stream():
        return list(server.arrivals("/v1/completions", model=model, max_tokens=100, **STORY))[:-1]

    stream()
    report("a stream alone", [stream(), stream()])
    subprocess.run(qiln("cache", "remove", other, "-q"), check=True)
    with ThreadPoolExecutor(1) as clients:
        began, streams = time.perf_counter(), []
        waiting = clients.submit(server.post, "/api/generate", model=other)
        while not waiting.done():
            streams.append(stream())
        waiting.result()
    report(f"beside a compile and load of {time.perf_counter() - began:.0f} s", streams)
    server.unload_all()
    print(f"unloaded again: {server.holdings()}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--other", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--embedder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--weights", help="default: as compiling chooses")
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--loads", type=int, default=200)
    parser.add_argument("--home", help="a cache to keep between runs (default: a new one)")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(QILN_HOME=args.home or folder, OLLAMA_MODELS=f"{folder}/none")
        weights = ["--weights", args.weights] if args.weights else []
        model, other, embedder = (
            subprocess.check_output(qiln("pull", each, "-q", *weights), text=True).strip()
            for each in (args.model, args.other, args.embedder)
        )
        with serving(folder) as server:
            size = first_answers(server, model, args.rounds)
            beside_a_compile(server, model, other)
        # With room for little more than the largest, the models push each other out.
        with serving(folder, "--max-memory", size * 5 // 4) as server:
            print(f"a new server: {server.holdings()}")
            churn(server, [model, other], embedder, args.loads)


if __name__ == "__main__":
    main()
