"""Every release must carry on the `--output` files of the formats before it, and redo nothing."""

import csv
import json
import shutil
from pathlib import Path

from qiln.cli import main
from tests.store.test_released_formats import every


@every("run", "*/run")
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


@every("run", "*/table")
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


def run_again(run, root):
    verb, model, *flags = json.loads((run / "command.json").read_text())
    assert main([verb, str(root / model), *flags, "--threads=1"]) == 0


@every("run", "*/outputs/*")
def test_only_the_new_row_of_a_released_output_is_run(run, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(run, tmp_path / "run"))
    (output,) = Path().glob("output.*")
    journal = Path(f".{output}.results")
    old_output, old_results = output.read_bytes(), journal.read_bytes().splitlines()
    run_again(run, run.parents[1])
    assert journal.read_bytes().splitlines()[:-1] == old_results
    assert output.read_bytes().startswith(old_output) and output.read_bytes() != old_output


@every("run", "*/windows")
def test_a_released_transcript_goes_on_from_its_last_window(run, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(run, tmp_path / "run"))
    windows = Path(".output.csv.windows")
    saved = json.loads(windows.read_bytes())
    saved["window"]["segments"][0]["text"] = "kept"  # which hearing it again would not give
    windows.write_text(json.dumps(saved) + "\n")
    run_again(run, run.parent)
    with open("output.csv", newline="", encoding="utf-8") as file:
        (row,) = csv.DictReader(file)
    assert row["text"].startswith("kept") and row["text"] != "kept" and row["duration"] == "3.0"
