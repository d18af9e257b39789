"""`qiln bench` and `qiln check`. Their timings are only checked to be there."""

import json

import numpy as np
import pytest
import torch

from qiln import LLM
from qiln.cli import main
from tests.support.oracle import mean_kl, reference_logits, reference_model

TEXT = "A kiln held a month of work.\nOne bad night could ruin it.\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_check_agrees_with_transformers(tiny_llama, tmp_path, capsys, encoding):
    file = tmp_path / "text.txt"
    file.write_text(TEXT, encoding=encoding, newline="\r\n")
    assert main(["check", str(tiny_llama), "--text", str(file), "--json"]) == 0
    rows = {row["weights"]: row for row in map(json.loads, capsys.readouterr().out.splitlines())}
    with LLM(tiny_llama, weights="int4") as llm:
        tokens = llm.tokenizer.encode(TEXT)
        logits, wanted = llm.logits(tokens), reference_logits(tiny_llama, tokens)
    ids = torch.tensor([tokens])
    loss = reference_model(tiny_llama)(ids, labels=ids).loss.item()
    assert rows["exact"]["perplexity"] == pytest.approx(np.exp(loss), rel=1e-2)
    assert rows["int4"]["kl"] == pytest.approx(mean_kl(wanted, logits), rel=1e-3)
    assert rows["int4"]["top1"] == (logits.argmax(1) == wanted.argmax(1)).mean()
    assert rows["exact"]["bytes"] > rows["int8"]["bytes"] > rows["mxfp6"]["bytes"]


def test_check_prints_a_table_for_the_built_in_text(tiny_gpt2, capsys):
    assert main(["check", str(tiny_gpt2), "--weights", "int8"]) == 0
    header, row = capsys.readouterr().out.splitlines()
    assert header.split() == ["weights", "kv", "size", "KL", "top-1", "perplexity"]
    assert row.startswith("int8")


def test_bench_reports_rates_bandwidth_and_ops(tiny_llama, capsys):
    assert main(["bench", str(tiny_llama), "--repeats", "1", "--profile", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (
        set(report["tokens_per_second"]) == set(report["profile"]) == {"prefill", "decode", "batch"}
    )
    assert {"attention", "row ops", "linear 64 -> 300"} <= set(report["profile"]["decode"])
    assert report["read_bytes_per_second"] > 0


def test_bench_runs_on_another_target(tiny_llama, capsys):
    arguments = ["--target", "onnxruntime", "--repeats", "1", "--max-tokens", "2"]
    assert main(["bench", str(tiny_llama), *arguments]) == 0
    assert "time to first token" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["bench", "--depth", "999"], "--ctx-len is 256"),
        (["bench", "--repeats", "0"], "at least 1"),
        (["bench", "--sequences", "17"], "--max-batch 17"),
        (["check", "--tokens", "1"], "at least 2"),
        (["check", "--text", "missing.txt"], "missing.txt"),
    ],
)
def test_bad_arguments_are_refused(tiny_llama, capsys, arguments, words):
    assert main([arguments[0], str(tiny_llama), *arguments[1:]]) == 2
    assert words in capsys.readouterr().err
