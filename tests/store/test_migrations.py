"""What the migrations add to older formats, and the pruning of their exports."""

import json
import shutil
from pathlib import Path

import pytest

import qiln
from qiln.cli import main
from qiln.errors import PackageError
from qiln.graph.reader import read_onnx
from qiln.store.manifest import read_export, read_manifest, read_package, sealed
from qiln.store.migrations.format_1 import current_qefficient_record
from qiln.tokenizer.tokenizer import load_tokenizer
from tests.support.files import cut_in_half

FIXTURES = Path(__file__).parents[1] / "fixtures"


def reseal(path, change):
    content = json.loads(path.read_text())
    del content["checksum"]
    change(content)
    path.write_text(sealed(content))


def test_format_1_gains_its_windows():
    folder = FIXTURES / "format-1" / "window"
    export = read_export(folder / "export")
    recompiled = read_package(qiln.compile(export.folder, target="onnxruntime"))
    for each in (export, read_onnx(export.onnx), read_package(folder / "cpu-exact"), recompiled):
        assert [layer.window for layer in each.info.main.kv] == [4]


# Qiln 0.2 copied the gaps of a format 1 export into a package of format 2.
@pytest.mark.parametrize("version", [1, 2])
def test_format_1_gains_the_missing_stops(tmp_path, version):
    def forget_stops(content):
        content["info"]["stop_ids"], content["version"] = [7], version

    export, package = (
        shutil.copytree(FIXTURES / "format-1" / name, tmp_path / name)
        for name in ("export", "cpu-exact")
    )
    reseal(export / "qiln-export.json", forget_stops)
    reseal(package / "qiln-package.json", forget_stops)
    for each in (read_export(export), read_package(package), read_package(qiln.compile(export))):
        assert each.info.stop_ids == (7, load_tokenizer(export).eos_id)


@pytest.mark.parametrize("name", ["model.onnx", "tokenizer.json"])
@pytest.mark.parametrize("damage", [cut_in_half, Path.unlink])
def test_a_damaged_export_of_format_1_is_refused(tmp_path, name, damage):
    export = shutil.copytree(FIXTURES / "format-1" / "export", tmp_path / "export")
    damage(export / name)
    with pytest.raises(PackageError, match=f"is damaged: {name}"):
        read_export(export)


def test_a_record_with_one_length_of_draft():
    assert current_qefficient_record({"num_speculative_tokens": 3})["draft_lengths"] == [3]
    record = {"num_speculative_tokens": 3, "draft_lengths": [1, 3]}
    assert current_qefficient_record(record) == record


def test_prune_removes_only_exports_that_an_old_compile_may_have_left(checkpoint, home, capsys):
    def cached(fixture, kind, parent):
        key = read_manifest(FIXTURES / fixture, kind).key
        return shutil.copytree(FIXTURES / fixture, home / (parent + key))

    left = cached("format-2/export", "export", "exports/")
    kept = [
        cached("format-2/cpu-exact", "package", "packages/"),
        cached("format-2/export", "export", "QEFFAutoModelForCausalLM-"),
        cached("format-2/gguf/export", "export", "exports/"),  # never compiled
        qiln.export(checkpoint).parent,
        qiln.compile(checkpoint),
    ]
    capsys.readouterr()
    assert main(["cache", "prune", "--json"]) == 0
    listed, said = capsys.readouterr()
    assert [json.loads(line)["path"] for line in listed.splitlines()] == [str(left)]
    assert "cannot tell" in said and "--yes" in said and left.exists()
    assert main(["cache", "prune", "tiny", "--kind=package", "--yes"]) == 0
    assert left.exists()
    assert main(["cache", "prune", "--yes"]) == 0
    assert not left.exists() and all(folder.exists() for folder in kept)
