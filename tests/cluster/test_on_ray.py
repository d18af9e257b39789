"""In one module, so that Ray starts once and is gone before other tests run."""

import json
import os
import socket
import subprocess
import time
from dataclasses import replace
from pathlib import Path

import openai
import psutil
import pytest

from qiln import Sampling
from qiln.batch.entry import Entry
from qiln.batch.running import answer_in_order
from qiln.cli import main
from qiln.errors import CapacityError, CheckpointError, OptionError, RequestError
from qiln.serve.settings import ServerSettings
from tests.support.serving import events, qiln_command, server_process, wait_until
from tests.vision.kits import picture, seeing_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")
ASK = [{"role": "user", "content": "Hi"}]


def descendants(named=""):
    def title(process):
        try:
            return " ".join(process.cmdline())
        except psutil.Error:
            return ""

    return [child for child in psutil.Process().children(recursive=True) if named in title(child)]


def test_two_workers_give_every_row_once_though_one_is_killed(cluster, tiny_llama, adapter, alone):
    from qiln.cluster.batch import generate_dataset

    sampling = Sampling(max_tokens=150, temperature=1, ignore_eos=True, logprobs=0)
    rows = [
        {"id": i, "prompt": f"Row {i}", "seed": i, "adapter": "sql" if i % 3 else None}
        for i in range(480)
    ]
    dataset = cluster.ray.data.from_items(rows, override_num_blocks=1)
    results = generate_dataset(
        dataset, tiny_llama, sampling, workers=2, rows_per_block=16, adapters={"sql": adapter}
    )

    def workers_that_said(words):
        logs = cluster.logs.glob("worker-*.err")
        return [int(log.stem.split("-")[-1]) for log in logs if words in log.read_text()]

    got = []
    for block in results.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
        if not got:
            victim = psutil.Process(workers_that_said("compiling for")[0])
            victim.suspend()  # with blocks in hand, however long the other takes to start
            try:
                wait_until(lambda: len(workers_that_said("starting from")) == 2)
            finally:
                victim.kill()
        got += block.to_pylist()
    each = [replace(sampling, seed=row["seed"]) for row in rows]
    want = alone.generate([r["prompt"] for r in rows], each, [r["adapter"] for r in rows])
    got.sort(key=lambda row: row["id"])
    assert [{name: row[name] for name in rows[0]} for row in got] == rows
    for name in ("text", "token_ids", "logprobs", "finish_reason", "prompt_tokens"):
        assert [row[name] for row in got] == [getattr(result, name) for result in want]
    assert len(workers_that_said("starting from")) == 3  # Ray restarted it for those blocks
    assert len(workers_that_said("compiling for")) == 1


def test_a_bad_row_gets_an_error_and_costs_no_other(cluster, tiny_llama, alone):
    import pyarrow as pa

    from qiln.cluster.batch import generate_dataset

    blank = {"prompt": None, "messages": None, "adapter": None, "temperature": None}
    rows = [
        {"messages": ASK},
        {"prompt": [1, 2]},
        {"prompt": [1, 2], "adapter": "missing"},
        {"prompt": [1, 9999]},
        {"prompt": [1, 2], "temperature": -1.0},
        {},
    ]
    dataset = cluster.ray.data.from_arrow(pa.Table.from_pylist([blank | row for row in rows]))
    got = generate_dataset(
        dataset, tiny_llama, Sampling(max_tokens=5), threads=1, workers=1
    ).take_all()
    want = alone.generate([ASK, [1, 2]], Sampling(max_tokens=5))
    assert [(row["text"], row["error"]) for row in got[:2]] == [(r.text, None) for r in want]
    for row, complaint in zip(got[2:], ("missing", "9999", "temperature", "needs"), strict=True):
        assert row["text"] is None and complaint in row["error"]


def test_run_gives_the_same_lines_with_and_without_ray(
    cluster, tiny_llama, adapter, tmp_path, capsys
):
    lines = [{"prompt": f"Line {i}", "adapter": "sql" if i % 2 else None} for i in range(300)]
    lines[7], lines[9] = {"prompt": [9999]}, {"messages": ASK, "regex": "[0-9]{3}"}
    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text("\n".join(map(json.dumps, lines)))
    flags = ["--prompts-file", str(prompts), "--json", "--max-tokens", "6", "--threads", "1"]
    flags += ["--adapter", f"sql={adapter}"]
    status = main(["run", str(tiny_llama), *flags])
    on_ray = subprocess.run(
        qiln_command("run", tiny_llama.name, *flags, "--ray", cluster.address),
        cwd=tiny_llama.parent,
        capture_output=True,
        text=True,
    )

    def results(text):
        return [json.loads(line) | {"timings": 0, "cached_tokens": 0} for line in text.splitlines()]

    assert on_ray.returncode == status, on_ray.stderr
    assert results(on_ray.stdout) == results(capsys.readouterr().out)
    assert len(on_ray.stdout.splitlines()) == len(lines)


def test_a_model_that_cannot_load_is_one_plain_refusal(cluster, tmp_path):
    from qiln.cluster.prompts import answer_on_ray

    items = [Entry(1, "Hi", Sampling())]
    with pytest.raises(CheckpointError, match=r"config\.json"):
        list(answer_on_ray(cluster.address, answer_in_order, items, None, {"model": tmp_path}))


def test_finished_blocks_are_saved_behind_one_that_is_stuck(cluster, tiny_llama, tmp_path):
    from qiln.cluster.prompts import answer_on_ray

    def answer(llm, items, _, folder=tmp_path):
        """The first block waits for the two after it to be saved, and then its worker dies once."""
        while items[0].line == 0 and not (folder / "killed").exists():
            time.sleep(0.02)
        if items[0].line == 0 and not (folder / "died").exists():
            (folder / "died").touch()
            os._exit(1)
        return [(item, RequestError(item.prompt)) for item in items]

    def save_early(item, outcome):
        early.append(item.line)
        if len(early) == 172:
            (tmp_path / "killed").touch()

    items, early = [Entry(line, str(line), Sampling()) for line in range(300)], []
    arguments = {"model": tiny_llama, "threads": 1}
    got = list(answer_on_ray(cluster.address, answer, items, save_early, arguments))
    assert early == list(range(128, 300)) and (tmp_path / "died").exists()
    assert [(item.line, str(outcome)) for item, outcome in got] == [(n, str(n)) for n in range(300)]


def test_relative_paths_and_pictures_reach_the_workers(cluster, tmp_path, monkeypatch, capsys):
    model = seeing_checkpoint(tmp_path / "model", "idefics3")
    monkeypatch.chdir(tmp_path)  # which is not the workers' folder
    template = (model / "chat_template.jinja").read_text()
    Path("mine.jinja").write_text(template.replace("assistant:", "reply:"))
    Path("sample.txt").write_text("the sea is near and the stars are far\n" * 40)
    for seed in range(2):
        picture(40, 24, seed).save(f"{seed}.png")
    Path("cut.png").write_bytes(Path("0.png").read_bytes()[:99])
    Path("in.csv").write_text("file\n0.png\ncut.png\nabsent.png\n1.png\n")
    command = ["run", "model", "--prompts-file=in.csv", "--image-column=file", "--threads=1"]
    command += ["--prompt-template=What?", "--max-tokens=4", "--chat-template=mine.jinja"]
    command += ["--calibration=sample.txt", "--weights=q8", "--logprobs=0"]
    assert main([*command, "--output=here.csv"]) == 2
    on_ray = [*command, "--output=ray.csv", "--prefix-cache-dir=kv", "--ray", cluster.address]
    assert main(on_ray) == 2 and "2 answered, 2 failed" in capsys.readouterr().err.splitlines()[-1]
    assert Path("ray.csv").read_text() == Path("here.csv").read_text() and Path("kv").is_dir()
    assert "the picture cut.png cannot be read" in Path("ray.csv").read_text()


def test_replicas_serve_the_same_app(cluster, tiny_llama, adapter, alone, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["--ray", cluster.address, "--port", port, "--replicas", 2, "--api-key", "sesame"]
    flags += ["--drain-seconds", 120]  # a busy machine needs longer for the last stream
    flags += ["--adapter", f"sql={adapter}"]
    want = alone.chat(ASK, Sampling(max_tokens=20), "sql").text
    with server_process(tmp_path / "log", tiny_llama, *flags, key="sesame") as server:
        assert len(descendants("ServeReplica")) == 2
        fields = {"model": "sql", "messages": ASK, "max_tokens": 20, "temperature": 0}
        create = server.client.chat.completions.create
        for _ in range(4):
            assert create(**fields).choices[0].message.content == want
            chunks = create(**fields, stream=True)
            assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == want
        respond = {"model": "sql", "input": "Hi", "max_output_tokens": 1}
        first = server.client.responses.create(**respond)
        for _ in range(12):  # each goes to either replica
            server.client.responses.create(**respond, previous_response_id=first.id)
        assert server.http.get("/health", headers={"Host": "other.example"}).status_code == 403
        with pytest.raises(openai.BadRequestError):
            create(**fields, n=0)
        assert server.http.get("/v1/models", headers={"Authorization": ""}).status_code == 401
        assert server.http.get("/health").status_code == 200
        listening = [c.laddr.ip for p in descendants() for c in listeners(p)]
        assert set(listening) <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}

        long = {"prompt": "Hi", "n": 64, "max_tokens": 200, "ignore_eos": True, "stream": True}
        with server.http.stream("POST", "/v1/completions", json=long) as stream:
            server.process.terminate()
            chunks = events(stream.read().decode())
        assert sum(chunk["choices"][0]["finish_reason"] == "length" for chunk in chunks) == 64
        assert server.process.wait(60) == 0
    wait_until(lambda: not descendants("ServeReplica"))


def listeners(process):
    try:
        return [c for c in process.net_connections() if c.status == psutil.CONN_LISTEN]
    except psutil.Error:
        return []


def test_what_the_cluster_cannot_do_is_refused(cluster, tiny_llama, tmp_path):
    from qiln.cluster.replicas import build_app

    with pytest.raises(OptionError, match="only one replica"):
        build_app(tiny_llama, ServerSettings(adapter_dir=tmp_path))
    with pytest.raises(CapacityError, match="largest node has 2"):
        build_app(tiny_llama, threads=3)
    with pytest.raises(OptionError, match="1 or more"):
        build_app(tiny_llama, replicas=0)
