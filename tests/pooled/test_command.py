"""`qiln embed`."""

import json
import subprocess

import numpy as np
import pandas as pd
import pytest
from openai.types import CreateEmbeddingResponse

from qiln import LLM
from qiln.cli import main
from tests.cluster.conftest import cluster  # noqa: F401
from tests.support.encoders import TEXTS, assert_close
from tests.support.serving import qiln_command

LONG = "the cat ran to a dog. " * 20


@pytest.fixture
def command(embedder, tmp_path):
    texts = tmp_path / "texts.txt"
    texts.write_text("\n".join([*TEXTS, LONG, "last"]), encoding="utf-8")
    flags = ["--prompts-file", texts, "--weights=exact", "--threads=1", "--prompt-name=query"]
    return ["embed", *map(str, [embedder[0], *flags])]


def test_a_run_carries_on_and_retries_what_was_too_long(command, embedder, tmp_path, capsys):
    output = tmp_path / "vectors.jsonl"
    command += ["--output", str(output)]
    assert main(command) == 2
    assert "line 5: the input has" in capsys.readouterr().err
    output.write_bytes(output.read_bytes()[:-30])
    assert main([*command, "--truncate"]) == 0
    assert "after the 4 results" in capsys.readouterr().err
    got = [json.loads(line)["embedding"] for line in output.read_text().splitlines()]
    assert_close(np.array(got), embedder[1].encode([*TEXTS, LONG, "last"], prompt_name="query"))
    assert main([*command, "--dimensions=4"]) == 2
    assert "not a result of these" in capsys.readouterr().err


def test_a_table_gets_a_column_of_vectors(command, embedder, tmp_path):
    frame = pd.DataFrame({"id": ["007", "008", "009"], "body": [TEXTS[0], LONG, TEXTS[1]]})
    frame.to_csv(source := tmp_path / "docs.csv", index=False)
    flags = [f"--prompts-file={source}", "--prompt-template={id}: {body}"]
    command += [*flags, f"--output={tmp_path / 'out.parquet'}"]
    assert main(command) == 2
    assert pd.read_parquet(tmp_path / "out.parquet").embedding.isna().tolist() == [0, 1, 0]
    assert main([*command, "--truncate"]) == 0
    got, texts = pd.read_parquet(tmp_path / "out.parquet"), frame.id + ": " + frame.body
    assert got[["id", "body"]].equals(frame) and got.embedding[0].dtype == np.float32
    assert_close(np.stack(got.embedding), embedder[1].encode(list(texts), prompt_name="query"))
    with LLM(embedder[0], weights="exact", threads=1) as llm:
        vectors = llm.embed(
            texts[::-1], pd.Series([np.nan] * 3), prompt_name="query", truncate=True
        )
    np.testing.assert_array_equal(vectors[::-1], np.stack(got.embedding))


def test_an_openai_batch_gets_its_own_format(command, embedder, tmp_path, capsys):
    body = {"model": "text-embedding-3-small", "input": list(TEXTS)}
    request = {"custom_id": "a", "method": "POST", "url": "/v1/embeddings", "body": body}
    (source := tmp_path / "batch.jsonl").write_text(json.dumps(request))
    assert main([*command, f"--prompts-file={source}"]) == 0
    body = json.loads(capsys.readouterr().out)["response"]["body"]
    got = [each.embedding for each in CreateEmbeddingResponse.model_validate(body).data]
    assert_close(np.array(got), embedder[1].encode(TEXTS, prompt_name="query"))


@pytest.mark.slow
def test_a_cluster_gives_the_same_bits(command, cluster, capsys):  # noqa: F811
    status = main(command)
    there = subprocess.run(
        qiln_command(*command, "--ray", cluster.address), capture_output=True, text=True
    )
    assert (there.returncode, there.stdout) == (status, capsys.readouterr().out), there.stderr
