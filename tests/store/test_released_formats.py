"""Every release must open the exports, packages and output files of the formats before it."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import qiln
from qiln.cli import main
from tests.fixtures import make_format_fixtures
from tests.support.oracle import assert_logits_match

FIXTURES = Path(__file__).parents[1] / "fixtures"


def every(name, *patterns):
    found = [path for pattern in patterns for path in sorted(FIXTURES.glob(f"format-*/{pattern}"))]
    assert found
    return pytest.mark.parametrize(name, found, ids=lambda path: str(path.relative_to(FIXTURES)))


def check(llm, folder, weights):
    expected = json.loads((folder / "expected.json").read_text())
    adapter = "baked" if folder.name == "adapter" else None
    want = np.array([expected["last_logits"][weights]], np.float32)
    if folder.name == "embedder":
        return assert_logits_match(llm.embed([expected["prompt"]]), want)
    if "ids" not in expected:  # a classifier
        return assert_logits_match(llm.classify([expected["prompt"]])[0].logits[None], want)
    if isinstance(expected["prompt"], str):
        assert llm.tokenizer.encode(expected["prompt"]) == expected["ids"]
    assert_logits_match(llm.logits(expected["ids"], adapter)[-1:], want)
    if weights == "exact":
        sampling = qiln.Sampling(max_tokens=len(expected["greedy"]), ignore_eos=True)
        (result,) = llm.generate([expected["prompt"]], sampling, [adapter])
        assert result.token_ids == expected["greedy"]


@every("package", "**/cpu-*", "onnxruntime", "torch")
def test_a_released_package_runs(package):
    with qiln.LLM(package, threads=1) as llm:
        check(llm, package.parent, package.name.partition("-")[2] or "exact")


@every("export", "**/export")
@pytest.mark.parametrize("target", ["cpu", "onnxruntime", "torch"])
def test_a_released_export_compiles(export, target):
    with qiln.LLM(export, target=target, weights="exact", kv="float32", threads=1) as llm:
        check(llm, export.parent, "exact")


@every("run", "run")
def test_a_released_output_file_is_carried_on(run, tmp_path):
    output = Path(shutil.copy(run / "output.jsonl", tmp_path))
    old = output.read_bytes().splitlines()
    assert "error" in json.loads(old[1])
    files = [f"--prompts-file={run / 'prompts.jsonl'}", f"--output={output}"]
    assert main(["run", str(run.parent / "export"), "--max-tokens=4", "--ctx-len=64", *files]) == 0
    new = output.read_bytes().splitlines()
    assert [new[kept] for kept in (0, 2, 3)] == [old[kept] for kept in (0, 2, 3)]
    records = [json.loads(line) for line in new]
    assert [record["line"] for record in records if "text" in record] == [1, 2, 3, 4, 5, 6]


@every("run", "table")
def test_a_released_table_is_carried_on_from_its_journal(run, tmp_path):
    folder = shutil.copytree(run, tmp_path / "table")
    output, journal = folder / "output.csv", folder / ".output.csv.results"
    kept = journal.read_bytes().splitlines()[0]  # its timings would not come out the same again
    old = list(csv.DictReader(output.read_text().splitlines(keepends=True)))
    assert old[1]["error"]
    files = [f"--prompts-file={folder / 'rows.csv'}", f"--output={output}"]
    assert main(["run", str(run.parent / "export"), "--max-tokens=4", "--ctx-len=96", *files]) == 0
    new = list(csv.DictReader(output.read_text().splitlines(keepends=True)))
    assert new[0] == old[0] and new[1]["finish_reason"] and not new[1]["error"]
    assert journal.read_bytes().splitlines()[0] == kept


def test_making_fixtures_leaves_those_of_a_release_alone():
    with pytest.raises(SystemExit, match="never made again"):
        make_format_fixtures.main(FIXTURES / "format-1")
