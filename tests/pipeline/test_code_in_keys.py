"""Two builds with one version number share no work, and a warm start reads no source file."""

import shutil
from pathlib import Path

import pytest

import qiln
from qiln.store import code


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Acts as a new process of a build, which begins as a copy of a few of this one's files."""
    real = code.PACKAGE

    def of_build(name):
        folder = tmp_path / name
        if not folder.exists():
            shutil.copytree(real / "targets", folder / "targets")
            shutil.copytree(real / "cli", folder / "cli")
            (folder / "_native.so").write_bytes(b"kernels")
        monkeypatch.setattr(code, "PACKAGE", folder)
        monkeypatch.setattr(code, "_found", {})
        return folder

    return of_build


@pytest.mark.parametrize("file", ["targets/cpu/compile/calibration.txt", "_native.so"])
def test_other_code_makes_its_own_export_and_package(checkpoint, start, file):
    def made():
        export = qiln.export(checkpoint)
        return {export, *(qiln.compile(each, weights="exact") for each in (checkpoint, export))}

    changed = start("one") / file
    first = made()
    start("one")
    changed.write_bytes(changed.read_bytes().swapcase())
    assert not made() & first


def test_the_same_code_elsewhere_shares_the_cache_whatever_its_front_ends(checkpoint, start):
    start("one")
    package = qiln.compile(checkpoint, weights="exact")
    (start("other") / "cli" / "flags.py").write_text("")
    assert qiln.compile(checkpoint, weights="exact") == package


def test_a_second_start_reads_no_code(home, start, monkeypatch):
    start("one")
    digest = code.code_digest(home)
    start("one")
    monkeypatch.setattr(Path, "read_bytes", lambda path: pytest.fail(f"read {path}"))
    assert code.code_digest(home) == digest
