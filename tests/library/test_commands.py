"""pull, list, ps and rm, and the names that they take."""

import errno
import json
import shutil
from pathlib import Path

import huggingface_hub
import pytest

from qiln.checkpoint.hub import Hub
from qiln.cli import main
from qiln.errors import OptionError
from qiln.pipeline.library import from_url, full_name, name_hint
from qiln.store.manifest import read_manifest, sealed
from tests.support.files import contents
from tests.support.gguf_files import converted
from tests.support.serving import on_demand

EXACT = ["--weights", "exact"]


def listed(capsys):
    capsys.readouterr()
    assert main(["list", "--json"]) == 0
    return {row["name"]: row for row in map(json.loads, capsys.readouterr().out.splitlines())}


def bytes_in(folder):
    files = (path.stat() for path in folder.rglob("*") if path.is_file())
    return sum({file.st_ino: file.st_size for file in files}.values())


def test_pull_list_run_and_rm(hub, checkpoint, home, capsys):
    hub.publish("owner/Tiny", checkpoint)
    assert main(["pull", "https://huggingface.co/owner/Tiny/tree/main", *EXACT]) == 0
    row = listed(capsys)["owner/Tiny"]
    assert (row["weights"], row["file_bytes"]) == ("exact", bytes_in(checkpoint))
    packages = bytes_in(home / "packages")  # the weights are shared with a part, and count once
    assert packages * 0.99 < row["compiled_bytes"] < packages * 1.05
    hub.requests.clear()
    assert main(["run", "tiny", "Hi", "--max-tokens", "1", *EXACT]) == 0
    assert "tiny is owner/Tiny" in capsys.readouterr().err and not hub.requests
    assert main(["run", "owner/tinyy", "Hi"]) == 2
    assert "did you mean owner/Tiny?" in capsys.readouterr().err
    assert main(["rm", "tiny", "tinyy"]) == 2 and listed(capsys)
    assert main(["rm", "tiny"]) == 0 and not listed(capsys)
    assert not list(Hub().downloads().glob("models--*"))
    assert not bytes_in(home / "packages") + bytes_in(home / "parts") + bytes_in(home / "models")


def test_rm_leaves_what_qiln_did_not_make(hub, checkpoint, capsys):
    hub.publish("owner/m", checkpoint)
    theirs = huggingface_hub.hf_hub_download(
        "owner/m", "model.safetensors", cache_dir=Hub().downloads()
    )
    before = contents(checkpoint)
    for model in ("owner/m", str(checkpoint)):
        assert main(["pull", model, *EXACT]) == 0
    assert main(["rm", "m", str(checkpoint)]) == 0
    assert capsys.readouterr().err.count("stay, as they are") == 2 and not listed(capsys)
    assert contents(checkpoint) == before
    found = huggingface_hub.try_to_load_from_cache(
        "owner/m", "model.safetensors", Hub().downloads()
    )
    assert found == theirs
    assert bytes_in(next(Hub().downloads().glob("*/blobs"))) == len(before["model.safetensors"])


def test_rm_of_one_gguf_file_leaves_the_other(hub, tmp_path, capsys):
    (folder := tmp_path / "repository").mkdir()
    for family, kind in (("llama", "F32"), ("qwen2", "Q8_0")):
        converted(family, folder).rename(folder / f"m-{kind}.gguf")
    hub.publish("owner/m", folder)
    for kind in ("F32", "Q8_0"):
        assert main(["pull", f"hf.co/owner/m:{kind}", *EXACT]) == 0
    assert main(["rm", "m"]) == 2 and "could be" in capsys.readouterr().err
    assert main(["rm", "m:f32"]) == 0
    [row] = listed(capsys).values()
    assert row["file_bytes"] == (folder / "m-Q8_0.gguf").stat().st_size
    assert bytes_in(Hub().downloads()) < row["file_bytes"] + 1000


def test_rm_leaves_a_file_that_has_another_name(hub, tmp_path, capsys):
    (folder := tmp_path / "repository").mkdir()
    file = converted("llama", folder).rename(folder / "m-F32.gguf")
    hub.publish("owner/m", folder)
    for name in ("owner/m:F32", "owner/m:m-F32.gguf"):
        assert main(["pull", name, *EXACT]) == 0
    assert main(["rm", "owner/m:F32"]) == 0
    assert listed(capsys)["owner/m:m-F32.gguf"]["file_bytes"] == file.stat().st_size
    assert main(["rm", "m"]) == 0 and not list(Hub().downloads().glob("models--*"))


def test_a_hub_model_that_format_2_compiled_is_offered(hub, checkpoint, home, capsys):
    earlier = Path(__file__).parents[1] / "fixtures/format-2/embedder/cpu-q8"
    content = {**read_manifest(earlier, "package").content, "model": "owner/m"}
    folder = shutil.copytree(earlier, home / "packages" / content["key"])
    (folder / "qiln-package.json").write_text(sealed(content))
    assert not listed(capsys)  # the package alone could be of any revision
    hub.publish("owner/m", checkpoint)
    for file in checkpoint.iterdir():
        huggingface_hub.hf_hub_download("owner/m", file.name, cache_dir=Hub().downloads())
    assert listed(capsys)["owner/m"]["compiled_bytes"]
    hub.requests.clear()
    with on_demand(flags={"weights": "exact"}) as server:
        assert server.ollama.generate("m", "Hi", options={"num_predict": 2}).eval_count == 2
    assert not hub.requests
    assert main(["rm", "m"]) == 0 and not listed(capsys) and not folder.exists()


def test_folders_of_one_name_are_told_apart(checkpoint, tmp_path, capsys):
    for run in ("a", "b"):
        assert (
            main(["pull", str(shutil.copytree(checkpoint, tmp_path / run / "final")), *EXACT]) == 0
        )
    assert list(listed(capsys)) == ["a/final", "b/final"]
    assert main(["rm", "a/final"]) == 0
    assert listed(capsys)["final"]["compiled_bytes"]  # the two had one package


def test_ps_and_a_pull_over_http(hub, checkpoint, capsys):
    hub.publish("owner/m", checkpoint)
    with on_demand(flags={"weights": "exact"}, allow_pull=True, api_key="none") as server:
        assert server.http.post("/api/pull", json={"model": str(checkpoint)}).status_code == 400
        assert [step.status for step in server.ollama.pull("owner/m", stream=True)][-1] == "success"
        server.ollama.generate("m")
        assert main(["ps", "--port", str(server.port)]) == 2
        assert "--api-key" in capsys.readouterr().err
        assert main(["ps", "--port", str(server.port), "--api-key", "none"]) == 0
    name, *_, when = capsys.readouterr().out.splitlines()[1].split("  ")
    assert (name, when.strip()) == ("owner/m", "in 10 minutes")


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("https://huggingface.co/a/b", ("a/b", None)),
        ("huggingface.co/a/b/?library=transformers", ("a/b", None)),
        ("https://huggingface.co/a/b/tree/v1.0", ("a/b", "v1.0")),
        ("https://hf.co/a/b/resolve/main/q/b%20c.gguf?download=true", ("a/b:q/b c.gguf", None)),
        ("https://huggingface.co/a/b/blob/main/config.json", ("a/b", None)),
        ("hf.co/a/b:Q4_K_M", ("a/b:Q4_K_M", None)),
        ("https://example.com/a/b", ("https://example.com/a/b", None)),
    ],
)
def test_urls(given, meant):
    assert from_url(given) == meant


def test_short_names_and_suggestions():
    known = ["org/Model-1B", "org/Model-8B", "other/Model-8B", "llama3:8b", "llama3:latest"]
    meant = {"model-1b": known[0], "org/Model-1B:latest": known[0], "llama3": known[4]}
    assert {name: full_name(name, known) for name in meant} == meant
    assert full_name("llama3:70b", known) is full_name("else/Model-1B", known) is None
    with pytest.raises(OptionError, match="org/Model-8B or other/Model-8B"):
        full_name("Model-8B", known)
    assert name_hint("org/Modl-1B", known) == "; did you mean org/Model-1B?"
    assert name_hint("org/Gemma", known) == ""


@pytest.mark.parametrize(
    ("words", "hint"),
    [
        ("ls", "did you mean list?"),
        ("remove m", "did you mean rm?"),
        ("run m --temp 1", "did you mean --temperature?"),
        ("serve --max-model-len 1", "did you mean --ctx-len?"),
        ("serve --keepalive 1", "did you mean --keep-alive?"),
        ("serve --model m", "as the first argument"),
        ("serve --verbose", "see `qiln serve --help`"),
    ],
)
def test_a_wrong_word_gets_a_sensible_suggestion(words, hint, capsys):
    assert main(words.split()) == 2 and hint in capsys.readouterr().err


def test_a_pull_that_cannot_be_noted_fails(checkpoint, capsys, monkeypatch):
    def full(*given):
        raise OSError(errno.ENOSPC, "No space left on device")

    assert main(["pull", str(checkpoint), "--weights=exact"]) == 0
    monkeypatch.setattr("qiln.store.library.write_atomically", full)
    assert main(["pull", str(checkpoint), "--weights=int8"]) == 2
    assert "free some space" in capsys.readouterr().err
