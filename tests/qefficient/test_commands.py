"""The four commands, and `export` and `compile` behind them."""

import inspect
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import QEfficient
from QEfficient import _target
from QEfficient.cloud import compile, execute, export, infer
from qiln.store.cache import Cache
from qiln.store.entries import list_entries
from qiln.store.manifest import read_export, read_package
from qiln.targets.cpu import machine
from tests.support.checkpoints import tiny_checkpoint
from tests.support.gguf_files import converted
from tests.support.qefficient import CONTEXT, PROMPTS, assert_generated, refused

SOURCE = {"local_model_dir": None, "cache_dir": None, "hf_token": None, "full_batch_size": None}
PROMPTING = {"prompt": None, "prompts_txt_file_path": None, "generation_len": None}
SEEING = {"image_path": None, "image_url": None, "img_size": None}
COMPILING = {
    "device_group": None,
    "batch_size": 1,
    "full_batch_size": None,
    "prompt_len": 32,
    "ctx_len": 128,
    "mxfp6": False,
    "mxint8": False,
    "mos": -1,
    "aic_enable_depth_first": False,
}
COMMANDS = {
    infer: (
        "model_name num_cores",
        {**SOURCE, **PROMPTING, **COMPILING, **SEEING, "verbose": False},
    ),
    export: ("model_name", SOURCE),
    compile: ("onnx_path qpc_path num_cores", {**COMPILING, "custom_io_file_path": None}),
    execute: ("model_name qpc_path", {**SOURCE, **PROMPTING, "device_group": None}),
}
LEAST = ["--model_name", "m", "--num_cores", "1"]


def run(module, *words):
    return module.COMMAND.run([str(word) for word in words])


@pytest.mark.parametrize("module", COMMANDS, ids=lambda module: module.__name__)
def test_every_flag_has_its_default_and_both_spellings(module):
    required, defaults = COMMANDS[module][0].split(), COMMANDS[module][1]
    least = [f"--{name}=7" for name in required]
    parsed = module.COMMAND.parse(least)
    assert {k: v for k, v in parsed.items() if k not in required} == {**defaults, "target": None}
    assert set(parsed) <= set(inspect.signature(module.main).parameters)
    for name, default in {**defaults, **dict.fromkeys(required)}.items():
        for flag in (f"--{name}", f"--{name.replace('_', '-')}"):
            given = module.COMMAND.parse([*least, flag] + ["5"] * (default is not False))
            assert given[name] in (True, 5, "5", [5], ["5"])
    for n, name in enumerate(required):
        with refused(ValueError, f"required: --{name}"):
            module.COMMAND.parse(least[:n] + least[n + 1 :])


def test_positional_orders():
    def order(function):
        parameters = inspect.signature(function).parameters.values()
        return " ".join(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD)

    assert order(infer.main) == (
        "model_name num_cores device_group prompt prompts_txt_file_path aic_enable_depth_first mos "
        "batch_size full_batch_size prompt_len ctx_len generation_len mxfp6 mxint8 local_model_dir "
        "cache_dir hf_token"
    )
    assert order(execute.main) == (
        "model_name qpc_path device_group local_model_dir prompt prompts_txt_file_path "
        "generation_len cache_dir hf_token full_batch_size"
    )
    assert order(export.main) == "model_name cache_dir hf_token local_model_dir full_batch_size"
    assert compile.main is QEfficient.compile
    assert order(compile.main) == (
        "onnx_path qpc_path num_cores device_group aic_enable_depth_first mos batch_size "
        "prompt_len ctx_len mxfp6 mxint8 custom_io_file_path full_batch_size"
    )
    converter = QEfficient.exporter.export_hf_to_cloud_ai_100.qualcomm_efficient_converter
    assert QEfficient.export is converter
    assert order(converter) == (
        "model_name model_kv local_model_dir tokenizer cache_dir onnx_dir_path hf_token seq_length "
        "kv form_factor full_batch_size"
    )


@pytest.mark.parametrize(
    ("words", "name", "value"),
    [
        (["--device_group", "[0,1]"], "device_group", [0, 1]),
        (["--device_group", "0, 1"], "device_group", [0, 1]),
        (["--device_group [0]"], "device_group", [0]),
        (["--mxfp6_matmul"], "mxfp6", True),
        (["--mxint8-kv-cache"], "mxint8", True),
        (["-v"], "verbose", True),
        (["--mos", "-1"], "mos", -1),
        (["--prompt", "a|b c"], "prompt", ["a", "b c"]),
        (["--allow-mxint8-mdp-io"], "allow_mxint8_mdp_io", True),
        (["--ols", "2", "--x=a b"], "ols", "2"),
    ],
)
def test_ways_of_writing_flags(words, name, value):
    assert infer.COMMAND.parse([*LEAST, *words])[name] == value


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["--enable_qnn"], "enable_qnn"),
        (["--trust-remote-code"], "trust_remote_code"),
        (["--device_group", "[a]"], "[0,1]"),
        (["--ctx_lenn", "8"], "did you mean --ctx_len"),
        (["--prompt", "My", "name"], "quotes"),
        (["--prompt", "a", "--batch_size", "2", "--full_batch_size", "2"], "batch_size must be 1"),
        (["--prompt", "a", "--generation_len", "0"], "generation_len"),
        (["--prompt", "a", "--prompt_len", "0"], "prompt_len"),
        ([], "--prompt or --prompts_txt_file_path"),
    ],
)
def test_refusals_come_before_any_work(capsys, words, named):
    assert run(infer, *LEAST, *words) == 2
    assert named in capsys.readouterr().err


def test_other_commands_pass_no_flags_on(capsys):
    assert run(export, "--model_name", "m", "--ols", "2") == 2
    assert "unknown flag --ols" in capsys.readouterr().err


def test_infer_as_a_program_needs_no_torch(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.delenv("QILN_TARGET")
    monkeypatch.setenv("QILN_QAIC_SDK", str(tmp_path / "absent"))
    monkeypatch.setenv("QEFF_HOME", str(tmp_path / "home"))
    flags = "--num_cores 4000 --device_group [9] --mxfp6 --mxint8 --mos 1 --aic_enable_depth_first"
    command = [sys.executable, "-X", "importtime", "-m", "QEfficient.cloud.infer", *flags.split()]
    command += ["--model_name", tiny_llama, "--prompt", "My name is|Hi", "--generation_len", "3"]
    done = subprocess.run(
        [*command, "--hf_token", "hf_hush", "-v"], capture_output=True, check=True
    )
    out, err = done.stdout.decode(), done.stderr.decode()
    assert out.count("Prompt : ") == 2 and "Performance Stats" in out
    assert err.count("using the cpu target") == 1
    assert "num_cores=4000 is lowered" in err and "devices [9]" in err
    assert "no effect on the cpu target: mos, aic_enable_depth_first" in err
    assert "'weights': 'mxfp6', 'kv': 'mxint8'" in err
    imported = {line.rpartition("|")[2].strip() for line in err.splitlines()}
    assert "numpy" in imported and not imported & {"torch", "transformers", "peft"}
    stored = [path.read_bytes() for path in (tmp_path / "home").rglob("*") if path.is_file()]
    assert stored and not any(b"hf_hush" in data for data in [*stored, done.stdout, done.stderr])


def test_infer_starts_at_the_latest_cached_stage(tmp_path, capsys):
    def said(**settings):
        infer.main(str(folder), 1, prompt="Hi", generation_len=1, **settings)
        return capsys.readouterr().err

    folder = tiny_checkpoint(tmp_path / "staged", seed=11)
    assert "starting from the checkpoint" in said()
    assert said() == "qiln: starting from the cached package of staged\n"
    assert said(ctx_len=64) == "qiln: starting from the cached package of staged\n"
    assert "starting from the cached export" in said(mxfp6=True)
    tiny_checkpoint(folder, seed=12)
    changed = said()
    assert "starting from the checkpoint" in changed and "reusing" not in changed


@pytest.mark.parametrize("batching", [{"batch_size": 2}, {"full_batch_size": 2}])
def test_infer_from_a_local_folder_and_a_file(tiny_llama, expected, tmp_path, batching):
    (tmp_path / "p.txt").write_text("\n".join(PROMPTS))
    info = infer.main(
        "not/on-the-hub",
        1,
        prompts_txt_file_path=tmp_path / "p.txt",
        prompt_len=4,
        ctx_len=CONTEXT,
        local_model_dir=tiny_llama,
        **batching,
    )
    assert_generated(info, expected(PROMPTS))
    assert info.batch_size == batching.get("batch_size", 1)


def test_export_then_compile_then_execute(tiny_llama, expected, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    repository = tmp_path / "hub" / "models--some--model"
    shutil.copytree(tiny_llama, repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    model = ["--model_name", "some/model", "--cache_dir", tmp_path / "hub", "--full_batch_size", 2]
    assert run(export, *model) == 0
    onnx = capsys.readouterr().out.strip()
    assert read_export(onnx).info.main.form == "slots"

    sizes = ["--num_cores", 1, "--full_batch_size", 2, "--prompt_len", 8, "--ctx_len", CONTEXT]
    assert run(compile, "--onnx_path", onnx, "--qpc_path", tmp_path, *sizes, "--mos", 2) == 0
    package = capsys.readouterr().out.strip()
    assert package == str(tmp_path / "qpcs")
    assert json.loads((tmp_path / "specializations.json").read_text())["specializations"] == [
        {"batch_size": "1", "seq_len": "8", "ctx_len": "32", "full_batch_size": "2"},
        {"batch_size": "2", "seq_len": "1", "ctx_len": "32", "full_batch_size": "2"},
    ]
    record = json.loads((tmp_path / "qpcs" / "qefficient.json").read_text())
    assert record["options_without_effect"] == {"mos": 2}
    options = read_package(package).options
    assert (options.weights, options.kv, options.threads) == ("exact", "float16", 1)

    assert (
        run(execute, *model, "--qpc_path", package, "--prompt", "a|b", "--generation_len", 2) == 0
    )
    said = capsys.readouterr()
    assert said.out.count("Completion :") == 2 and said.err == ""
    info = execute.main("not/on-the-hub", package, [0], tiny_llama, PROMPTS, None, 4)
    assert_generated(info, expected(PROMPTS, 4))
    execute.main("not/on-the-hub", package, prompt="Hi", generation_len=1)
    assert "the package's own tokenizer" in capsys.readouterr().err


def test_a_gguf_file_does_not_take_the_tokenizer_that_lies_beside_it(tiny_llama, tmp_path):
    gguf = converted("llama", tmp_path)
    _, onnx = QEfficient.export(str(gguf), tokenizer=tiny_llama)
    package = QEfficient.compile(onnx, tmp_path / "qpc", 1)

    def run():
        return execute.main(str(gguf), package, prompt="tata ea", generation_len=6).generated_texts

    alone, other = run(), json.loads((tiny_llama / "tokenizer.json").read_text())
    other["model"]["vocab"] = {text: 296 - n for text, n in other["model"]["vocab"].items()}
    (tmp_path / "tokenizer.json").write_text(json.dumps(other))
    assert run() == alone


def test_without_mxfp6_a_packed_checkpoint_stays_packed(tmp_path):
    onnx = Path(__file__).parents[1] / "fixtures/format-2/gguf/export/model.onnx"
    package = QEfficient.compile(onnx, tmp_path / "qpc", 1, mxfp6=False)
    assert read_package(package).options.weights == "checkpoint"


def test_compile_defaults_and_reuse(tiny_llama, tmp_path, capsys):
    _, onnx = QEfficient.export("unused", local_model_dir=tiny_llama)
    assert read_package(QEfficient.compile(onnx, tmp_path, 1)).options.weights == "mxfp6"
    capsys.readouterr()
    assert read_package(QEfficient.compile(onnx, tmp_path, 1, ctx_len=64)).options.ctx_len == 64
    assert "reusing the packed weights" in capsys.readouterr().err


def test_the_batching_mode_must_fit_the_export(tiny_llama, tmp_path):
    with refused(ValueError, "export again"):
        QEfficient.compile(export.main(str(tiny_llama)), tmp_path, 1, full_batch_size=2)
    with refused(TypeError, "give full_batch_size"):
        QEfficient.compile(export.main(str(tiny_llama), full_batch_size=2), tmp_path, 1)
    with refused(FileNotFoundError, "absent.onnx"):
        QEfficient.compile(tmp_path / "absent.onnx", tmp_path, 1)


def test_a_custom_io_file_sets_the_kv_precision(tiny_llama, tmp_path):
    def compile_with(*precisions, **flags):
        entries = [
            f" - IOName: past_key.{n}\r\n   Precision: {p}\r\n" for n, p in enumerate(precisions)
        ]
        text = "# Precision: none\n - IOName: logits\n   Precision: float\n" + "\n".join(entries)
        (tmp_path / "io.yaml").write_text(text, encoding="utf-8-sig")
        path = QEfficient.compile(
            onnx, tmp_path, 1, custom_io_file_path=tmp_path / "io.yaml", **flags
        )
        return read_package(path).options.kv

    onnx = export.main(str(tiny_llama))
    assert compile_with("mxint8", "mxint8") == "mxint8"
    assert compile_with("float16", "float16", mxint8=True) == "float16"
    for precisions in (["float16", "mxint8"], ["int3"], []):
        with refused(ValueError, "same Precision"):
            compile_with(*precisions)


def test_upstream_files_are_refused_on_the_cpu(tiny_llama, tmp_path, capsys):
    (tmp_path / "theirs.onnx").write_bytes(b"\x08\x07")
    with refused(Exception, "QEfficient.cloud.export"):
        QEfficient.compile(tmp_path / "theirs.onnx", tmp_path, 1)
    (tmp_path / "programqpc.bin").write_bytes(b"opaque")
    assert run(execute, "--model_name", tiny_llama, "--qpc_path", tmp_path, "--prompt", "a") == 2
    assert "QEfficient.cloud.export" in capsys.readouterr().err


def test_the_target_flag_wins_over_the_environment(tiny_llama, expected, qpc, capsys):
    info = infer.main(str(tiny_llama), 1, prompt="Hi", ctx_len=32, mxfp6=True, target="onnxruntime")
    assert_generated(info, expected(["Hi"]))
    assert "no effect on the onnxruntime target: mxfp6" in capsys.readouterr().err
    with refused(ValueError, "compiled for cpu"):
        execute.main(str(tiny_llama), qpc(), prompt="Hi", target="torch")


def test_qeff_home_is_the_cache_root(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setenv("QEFF_HOME", str(tmp_path))
    model = QEfficient.QEFFAutoModelForCausalLM.from_pretrained(tiny_llama)
    for path in (export.main(str(tiny_llama)), model.export()):
        assert Path(path).is_relative_to(tmp_path)
    package = model.compile(num_cores=1)
    with _target.qeff_home():
        assert {model.onnx_path.parent, package} < {entry.folder for entry in list_entries(Cache())}


@pytest.mark.parametrize(
    ("cores", "asked", "threads", "devices"),
    [(3, None, 3, None), (16, [1], 4, (1,)), (16, [0, 1], 8, (0, 1)), (1, [5, 1, 6], 2, (1, 0))],
)
def test_cores_and_devices_are_fitted_to_the_machine(monkeypatch, cores, asked, threads, devices):
    monkeypatch.setattr(machine, "list_devices", lambda: {0: (0, 1, 2, 3), 1: (4, 5, 6, 7)})
    monkeypatch.setattr(machine, "allowed_threads", lambda: 8)
    assert _target.fit_to_machine("cpu", cores, asked) == {"threads": threads, "devices": devices}
