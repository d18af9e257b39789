import json
import os
import pickle
import subprocess
import sys

import pytest

import qiln
from qiln.cli import COMMANDS, build_parser, main, parse
from qiln.cli.flags import llm_arguments
from qiln.options import OPTION_NAMES
from qiln.progress import track
from qiln.store.manifest import read_export, read_package
from tests.support import store_fixtures
from tests.support.adapters import tiny_adapter
from tests.support.files import cut_in_half, edit_json, largest_file

checkpoint, home = store_fixtures.checkpoint, store_fixtures.home


@pytest.fixture
def cli(capsys):
    def run(*words):
        capsys.readouterr()
        status = main([str(word) for word in words])
        output = capsys.readouterr()
        assert status == 0, output.err
        return output.out.strip()

    return run


@pytest.fixture
def refusal(capsys):
    def run(*words):
        capsys.readouterr()
        assert main([*map(str, words), "--quiet"]) == 2
        output = capsys.readouterr()
        assert output.out == ""
        assert output.err.startswith("qiln: error: ")
        assert len(output.err.splitlines()) <= 2
        return output.err

    return run


@pytest.mark.parametrize("command", COMMANDS)
def test_help_explains_every_flag_and_gives_an_example(command, cli):
    parser = build_parser(command)
    assert [action.dest for action in parser._actions if not action.help] == []
    assert f"qiln {command}" in " ".join(parser.epilog.split())
    assert parser.format_help().startswith(f"usage: qiln {command} ")
    assert f"  {command} " in cli("--help")


def test_flags_carry_the_python_names():
    flags = {flag for action in build_parser("compile")._actions for flag in action.option_strings}
    given = set(OPTION_NAMES) - {"calibration_digest", "compiler_files_digest"}  # filled in
    assert {f"--{name.replace('_', '-')}" for name in given} <= flags
    line = (
        "run m --devices [0,1] hi --kv-memory 1.5GiB --no-continuous-batching --providers A,B "
        "--compiler-option x=1 --compiler-option y --adapter a=p=q --no-prefix-cache "
        "--config-override use_cache=False --speculate lookup --offline"
    )
    args = parse(line.split())
    assert args.prompt == "hi"
    assert pickle.loads(pickle.dumps(llm_arguments(args))) == {
        "model": "m",
        "devices": (0, 1),
        "kv_memory": 3 * 2**29,
        "continuous_batching": False,
        "providers": ("A", "B"),
        "compiler_options": [("x", "1"), ("y", True)],
        "adapters": {"a": "p=q"},
        "prefix_cache": False,
        "config_overrides": {"use_cache": False},
        "speculate": "lookup",
        "offline": True,
    }


@pytest.mark.parametrize("words", ["m -- --hi", "m --raw -- --hi", "--raw m -- --hi"])
def test_a_prompt_may_begin_with_a_dash(words):
    args = parse(["run", *words.split()])
    assert (args.model, args.prompt) == ("m", "--hi")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("complie m", "did you mean compile?"),
        ("compile m --ctx-length 8", "unknown option --ctx-length; did you mean --ctx-len?"),
        ("compile m --ctx_len=8", "did you mean --ctx-len?"),
        ("compile m --weights fp6", "mxfp6"),
        ("compile m --ctx-len 0", "ctx_len must be"),
        ("compile m --devices a", "such as 0,1"),
        ("compile m --kv-memory lots", "such as 500MB"),
        ("compile", "MODEL"),
        ("run m two words", "put quotes around"),
        ("export m --adapter folder", "--adapter"),
        ("export m --adapter a=x --adapter a=y", "names 'a' twice"),
        ("export m --continuous-batching --no-kv-cache", "needs the KV cache"),
        ("inspect ./nothing", "there is no folder"),
        ("cache remove", "--all"),
        ("cache remove nothing", "not in the cache"),
    ],
)
def test_slips_get_one_line(refusal, words, cause):
    assert cause in refusal(*words.split())


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_damaged_checkpoint_is_named_and_leaves_no_cache(checkpoint, refusal, home, name):
    cut_in_half(checkpoint / name)
    assert name.partition(".")[0] in refusal("run", checkpoint, "Hi")
    (checkpoint / name).unlink()
    assert name.partition(".")[0] in refusal("run", checkpoint, "Hi")
    assert name == "tokenizer.json" or not home.exists()


def test_a_damaged_or_newer_package_is_named(checkpoint, tmp_path, refusal):
    package = qiln.compile(checkpoint, tmp_path / "package")
    weights = largest_file(package)
    cut_in_half(weights)
    assert f"damaged: {weights.name} has" in refusal("run", package, "Hi")
    weights.unlink()
    assert f"{weights.name} is missing" in refusal("inspect", package)
    edit_json(package / "qiln-package.json", version=99)
    assert "format version 99, which is newer" in refusal("run", package, "Hi")
    (package / "qiln-package.json").unlink()
    assert "has no qiln-package.json" in refusal("run", package, "Hi")


def test_export_compile_inspect(checkpoint, tmp_path, cli):
    adapter = tiny_adapter(checkpoint, tmp_path / "adapter")
    onnx = cli("export", checkpoint, "-o", tmp_path / "e", "--adapter", f"sql={adapter}")
    assert [baked.name for baked in read_export(onnx).info.adapters] == ["sql"]
    package = cli("compile", onnx, "--weights", "int8", "--ctx-len", 40)
    assert read_package(package).options.weights == "int8"

    facts = [json.loads(cli("inspect", path, "--json")) for path in (checkpoint, onnx, package)]
    assert [each["kind"] for each in facts] == ["checkpoint", "export", "package"]
    for path, each in zip((checkpoint, onnx, package), facts, strict=True):
        assert each["spec"]["layers"][0]["attention"]["kv_heads"] == 2
        assert each["kv_bytes_per_token"]["float16"] == 2 * 2 * 2 * 32 * 2  # heads padded to 32
        assert each["kv_bytes_per_token"]["q8"] == 2 * 2 * (2 * 32 + 12)
        sizes = {name: os.path.getsize(f"{each['path']}/{name}") for name in each["files"]}
        assert each["files"] == sizes != {}
        assert "heads=4 kv_heads=2 head_dim=16" in cli("inspect", path)
    assert (facts[2]["adapters"], facts[2]["options"]["ctx_len"]) == (["sql"], 40)


def test_emit_only_needs_no_sdk(checkpoint, tmp_path, cli):
    cli(
        "compile",
        checkpoint,
        "--target",
        "qaic",
        "--emit-only",
        "--devices",
        "0,1",
        "-o",
        tmp_path / "q",
    )
    assert read_package(tmp_path / "q").options.devices == (0, 1)
    assert list((tmp_path / "q").rglob("specializations.json"))


def test_cache_lists_and_removes_only_its_own(checkpoint, tiny_gpt2, home, cli):
    def listed():
        rows = map(json.loads, cli("cache", "list", "--json").splitlines())
        return sorted((row["model"] or "?", row["kind"]) for row in rows)

    assert cli("cache") == ""
    assert cli("cache", "path") == str(home)
    package, export = qiln.compile(checkpoint), qiln.export(tiny_gpt2).parent
    mine = [export / "mine.txt", home / "packages" / "mine" / "a.txt", home / "notes" / "b.txt"]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("keep")
    assert "cpu q6" in cli("cache")
    cli("cache", "remove", "tiny", "--kind", "export")
    assert listed() == [("tiny", "package"), ("tiny", "part"), ("tiny-gpt2", "export")]
    cli("cache", "remove", package.name)
    cut_in_half(export / "qiln-export.json")
    assert listed() == [("?", "export"), ("tiny", "part")]
    cli("cache", "remove", "--all")
    assert listed() == []
    assert list(export.iterdir()) == mine[:1]
    assert all(path.exists() for path in mine)


def test_cache_knows_the_folders_of_the_compatible_classes(checkpoint, home, cli):
    onnx = qiln.export(checkpoint, home / f"QEFFAutoModelForCausalLM-{'0' * 16}")
    package = qiln.compile(onnx, onnx.parent / "qpc-1" / "qpcs")
    cli("cache", "remove", "tiny")
    assert not onnx.exists() and not package.exists()


def test_a_closed_pipe_is_no_error():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "qiln", "cache", "path"]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.parametrize("terminal", [True, False])
def test_bars_show_only_on_a_terminal(capsys, monkeypatch, terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    monkeypatch.setattr("qiln.progress.BAR_DELAY_SECONDS", 0)
    assert list(track("abc", "Packing")) == ["a", "b", "c"]
    assert ("Packing" in capsys.readouterr().err) == terminal


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_behind_standard_output_is_a_short_error():
    with open("/dev/full", "w") as full:
        command = [sys.executable, "-m", "qiln", "cache", "path"]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 2
    assert done.stderr.startswith("qiln: error: ") and done.stderr.count("\n") == 1
