"""A missing extra is named before any weights are downloaded."""

# ruff: noqa: F811

import shlex
import shutil
import sys

import pytest

from qiln.cli import main
from tests.labels.conftest import tickets, write_csv
from tests.support.hub_fixtures import server as hub  # noqa: F401

TABLE = "--prompts-file rows.csv --prompt-template {Body}"


@pytest.mark.parametrize(
    ("extra", "module", "words"),
    [
        ("audio", "av", "transcribe owner/name talk.wav"),
        ("serve", "fastapi", "serve owner/name"),
        ("structured", "llguidance", "run owner/name Hi --regex a+"),
        ("structured", "llguidance", "chat owner/name --json-schema {}"),
        ("tables", "pyarrow", f"classify owner/name {TABLE} --output out.parquet"),
        ("onnxruntime", "onnxruntime", "run owner/name Hi --target onnxruntime"),
        ("torch", "torch", "run owner/name Hi --target torch"),
        ("torch", "peft", f"train owner/name {TABLE} --label-column Team --out out"),
        ("sentencepiece", "sentencepiece.sentencepiece_model_pb2", "run owner/name Hi"),
    ],
)
def test_the_command_installs_into_this_python(
    extra, module, words, hub, tiny_llama, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    write_csv(tmp_path / "rows.csv", tickets(40))
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    if extra == "sentencepiece":
        (folder / "tokenizer.json").rename(folder / "tokenizer.model")
    hub.publish("owner/name", folder)
    monkeypatch.setitem(sys.modules, module, None)
    for name in ("qiln.batch.tables.parquet", "qiln.training.lora"):  # which check on import
        monkeypatch.delitem(sys.modules, name, raising=False)
        monkeypatch.delattr(name, raising=False)
    assert main(words.split()) == 2
    command = shlex.split(capsys.readouterr().err.rpartition(": ")[2])
    assert command == [sys.executable, "-m", "pip", "install", f"qiln[{extra}]"]
    assert "model.safetensors" not in hub.downloads
