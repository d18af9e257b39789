"""The files and command line that the vendor's compiler is given."""

import json
import re
import subprocess
from pathlib import Path

import pytest
import yaml

import qiln
from qiln import LLM
from qiln.cli import main
from qiln.errors import OptionError, PackageError, TargetError
from qiln.options import Options
from qiln.targets.qaic import sdk
from qiln.targets.qaic.foreign import compile_onnx, open_qpc
from tests.support.checkpoints import tiny_model
from tests.support.oracle import assert_logits_match, mean_kl, reference_logits
from tests.support.qaic import stand_in_sdk, using_sdk
from tests.targets.platforms import CARD, CHUNK, CTX_LEN, STAND_IN, random_ids

IDS = random_ids(12)
SIZES = {"ctx_len": CTX_LEN, "prefill_chunk": CHUNK}


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    """So that every test reaches the compiler."""
    monkeypatch.setenv("QILN_HOME", str(tmp_path / "cache"))


def without_folders(arguments):
    return [re.sub("=/.*/", "=", argument) for argument in arguments]


@pytest.mark.parametrize(
    ("version", "name", "hardware", "opset", "shapes", "more"),
    [
        ("1.20", "qaic-exec", "2.0", 13, "specializations.json", ["-compile-only"]),
        ("1.21", "qaic-exec", "ai100", 17, "specializations.json", ["-compile-only"]),
        ("1.21.6", "qaic-compile", "ai100", 17, "specializations.json", ["-compile-only"]),
        ("1.22", "qaic-compile", "ai100", 17, "specializations_named.json", []),
    ],
)
def test_each_generation_gets_its_own_command(
    version, name, hardware, opset, shapes, more, tiny_llama, llama_adapters, tmp_path
):
    with (
        stand_in_sdk(tmp_path, version) as stand_in,
        STAND_IN.open(tiny_llama, adapters=llama_adapters, devices=[2]) as llm,
    ):
        want = reference_logits(tiny_llama, IDS, llama_adapters["ends"])
        assert_logits_match(llm.logits(IDS, adapter="ends"), want)
        assert stand_in.runtime.PROGRAMS[0].device == (2 if version == "1.22" else None)
        assert not list(llm.package.folder.rglob("*.onnx*"))  # the program holds the weights
    assert without_folders(*stand_in.compiles) == [
        name,
        f"-m=model_opset{opset}.onnx",
        "-aic-hw",
        f"-aic-hw-version={hardware}",
        f"-network-specialization-config={shapes}",
        "-convert-to-fp16",
        "-retained-state",
        "-aic-num-cores=14",
        "-custom-IO-list-file=custom_io.yaml",
        *more,
        "-aic-binary-dir=qpcs",
    ]


def test_every_option_reaches_the_compiler_as_plain_text(qaic_sdk, tiny_llama, tmp_path):
    qaic_sdk.write_script("tools/qaic-util", "echo 'FW IMAGE_VARIANT: AIC200.1'")
    awkward = "a b; $(echo c) 'd'"
    extra = {"allow_mxint8_mdp_io": True, "sub_functions": False, "ols": 0, "stats-level": awkward}
    card = {"cores": 16, "mos": 2, "depth_first": True, "compiler_options": extra}
    folder = tmp_path / "a folder"
    qiln.compile(
        tiny_llama, folder, target="qaic", kv="mxint8", max_batch=4, devices=[3, 1], **SIZES, **card
    )
    (arguments,) = map(without_folders, qaic_sdk.compiles)
    assert {"-aic-hw-version=ai200", "-aic-num-cores=16"} < set(arguments)
    assert arguments[-7:] == [
        "-mxfp6-matmul",
        "-mos=2",
        "-aic-enable-depth-first",
        "-allow-mxint8-mdp-io",
        "-ols=0",
        f"-stats-level={awkward}",
        "-mdp-load-partition-config=mdp_ts_2.json",
    ]
    assert json.loads((folder / "specializations.json").read_text())["specializations"] == [
        {"batch_size": "1", "seq_len": "8", "ctx_len": "32", "full_batch_size": "4"},
        {"batch_size": "4", "seq_len": "1", "ctx_len": "32", "full_batch_size": "4"},
    ]
    precisions = yaml.safe_load((folder / "custom_io.yaml").read_text())
    assert [each["Precision"] for each in precisions] == ["mxint8"] * 8
    with LLM(folder) as llm:
        assert qaic_sdk.runtime.PROGRAMS[0].context.ids == [3, 1]
        # Next to no loss would mean that the compiler found no constant weights to compress.
        assert 1e-5 < mean_kl(reference_logits(tiny_llama, IDS), llm.logits(IDS)) < 0.03
        with pytest.raises(qiln.QilnError, match="mxint8 KV cannot be read"):
            llm.runner.read_kv(0, [0], 4)
    with pytest.raises(OptionError, match="sliced over 2 devices"):
        LLM(folder, devices=[0, 1, 2])


def test_other_device_ids_need_no_new_compile_but_another_number_does(qaic_sdk, tiny_gpt2):
    for devices, compiles in [([0, 1], 1), ([2, 3], 1), ([1], 2), ([3], 2)]:
        with STAND_IN.open(tiny_gpt2, devices=devices) as llm:
            assert qaic_sdk.runtime.PROGRAMS[-1].context.ids == devices
        assert len(qaic_sdk.compiles) == compiles
    with pytest.raises(OptionError, match="compiled for one device"):
        LLM(llm.package.folder, devices=[0, 1])


@pytest.mark.parametrize("version", ["1.20", "1.21.6", "1.22"])
def test_emit_only_leaves_a_script_for_another_machine(version, tiny_gpt2, tmp_path, capsys):
    flags = ["--target=qaic", "--emit-only", "--weights=exact", "--ctx-len=32", "--devices=0,1"]
    flags += ["--compiler-option=ols=$HOME 'x'", f"--out={tmp_path / 'here'}"]
    with using_sdk(tmp_path / "no sdk"):
        assert main(["compile", str(tiny_gpt2), *flags]) == 0
    assert "compile.sh" in capsys.readouterr().err
    folder = (tmp_path / "here").rename(tmp_path / "over there")
    with stand_in_sdk(tmp_path, version) as stand_in:
        with pytest.raises(TargetError, match=r"run its compile\.sh"):
            LLM(folder)
        subprocess.run([folder / "compile.sh"], check=True)
        assert "-ols=$HOME 'x'" in stand_in.compiles[0]
        with LLM(folder) as llm:
            assert_logits_match(llm.logits(IDS), reference_logits(tiny_gpt2, IDS))
        qiln.compile(tiny_gpt2, folder, target="qaic", emit_only=True, ctx_len=16)
        with pytest.raises(TargetError, match="not from this package"):
            LLM(folder)


def test_another_sdk_version_compiles_again(tiny_gpt2, tmp_path):
    for place, (version, compiles) in enumerate([("1.22", 1), ("1.22.4", 1), ("1.22", 0)]):
        with stand_in_sdk(tmp_path / str(place), version) as stand_in:
            qiln.compile(tiny_gpt2, target="qaic", **SIZES)
            assert len(stand_in.compiles) == compiles


def test_editing_a_file_that_an_option_names_compiles_again(tiny_gpt2, tmp_path):
    slicing = tmp_path / "slicing.json"
    layout = {
        "connections": [{"devices": [0, 1], "type": "p2p"}],
        "partitions": [
            {"name": "Partition0", "devices": [{"deviceId": n, "numCores": 14} for n in (0, 1)]}
        ],
    }
    options = {"compiler_options": {"mdp_load_partition_config": str(slicing)}, **SIZES}
    with stand_in_sdk(tmp_path / "sdk") as stand_in:
        for indent, compiles in ((1, 1), (2, 2), (2, 2)):
            slicing.write_text(json.dumps(layout, indent=indent))
            qiln.compile(tiny_gpt2, target="qaic", **options)
            assert len(stand_in.compiles) == compiles


@pytest.mark.parametrize("version", ["1.20", "1.22"])
def test_scores_far_below_zero_beat_the_mask(version, tmp_path):
    model = tiny_model("qwen2")
    for layer in model.model.layers:
        attention = layer.self_attn
        slowest = attention.head_dim // 2 - 1  # RoPE hardly turns this pair
        attention.q_proj.bias.data[slowest :: attention.head_dim] = 250
        attention.k_proj.bias.data[slowest :: attention.head_dim] = -250
    model.save_pretrained(folder := tmp_path / "model")
    with stand_in_sdk(tmp_path, version), STAND_IN.open(folder) as llm:
        assert (llm.logits(IDS).argmax(-1) == reference_logits(folder, IDS).argmax(-1)).all()


def test_a_missing_sdk_says_what_to_do(tiny_gpt2, tmp_path):
    with using_sdk(tmp_path / "nowhere"):
        with pytest.raises(TargetError, match=r"nowhere/exec.\nInstall the SDK.*--emit-only"):
            STAND_IN.open(tiny_gpt2)
        with pytest.raises(TargetError, match=r"cannot import qaicrt .*\nInstall the Cloud AI SDK"):
            sdk.import_runtime()


@pytest.mark.parametrize(
    ("script", "complaint"),
    [
        ("echo first; echo 'out of memory' >&2; exit 3", "status 3: out of memory"),
        ("echo first", "made no program"),
    ],
)
def test_a_failed_compile_keeps_its_log_and_no_package(
    script, complaint, qaic_sdk, tiny_gpt2, tmp_path
):
    qaic_sdk.write_script(qaic_sdk.compiler, script)
    with pytest.raises(TargetError, match=complaint) as failure:
        qiln.compile(tiny_gpt2, tmp_path / "package", target="qaic")
    log = Path(re.search(r"\S+\.log", str(failure.value))[0])
    assert "-aic-hw" in log.read_text() and "\nfirst\n" in log.read_text()
    log.unlink()
    assert not (tmp_path / "package").exists()


def test_a_foreign_graph_and_program_are_passed_through(qaic_sdk, tiny_llama, tmp_path):
    emitted = qiln.compile(tiny_llama, target="qaic", emit_only=True, max_batch=2, **SIZES)
    folder, options = tmp_path / "theirs", Options(weights="exact", max_batch=3, **SIZES)
    (folder / "qpcs").mkdir(parents=True)
    (folder / "qpcs" / "notes.txt").write_text("mine")
    graph, precisions = emitted / "model_opset17.onnx", emitted / "custom_io.yaml"
    program = compile_onnx(graph, folder, options, precisions)
    assert {f"-m={graph}", f"-custom-IO-list-file={precisions}"} < set(*qaic_sdk.compiles)
    assert sorted(each.name for each in program.iterdir()) == ["notes.txt", "programqpc.bin"]
    assert (program.parent / "specializations.json").is_file()
    with LLM.from_runner(*open_qpc(program)) as llm:
        assert (llm.ctx_len, llm.options.max_batch, llm.info.main.form) == (CTX_LEN, 3, "slots")
        assert_logits_match(llm.logits(IDS), reference_logits(tiny_llama, IDS))


def test_foreign_files_that_cannot_work_are_refused(qaic_sdk, tiny_llama, tmp_path):
    with pytest.raises(OptionError, match="is a Qiln export"):
        compile_onnx(qiln.export(tiny_llama), tmp_path / "out", Options())
    with pytest.raises(PackageError, match="cannot be read as ONNX"):
        compile_onnx(tiny_llama / "config.json", tmp_path / "out", Options())
    with pytest.raises(TargetError, match=r"has no programqpc\.bin"):
        open_qpc(tmp_path)
    assert not qaic_sdk.compiles


@pytest.mark.card
@pytest.mark.parametrize(
    "options",
    [
        {"weights": "mxfp6"},
        {"kv": "mxint8"},
        {"cores": 4, "mos": 2, "depth_first": True},
        {"devices": [0, 1]},
    ],
    ids=str,
)
def test_options_on_a_card(options, tiny_llama):
    if len(sdk.available_devices()) < len(options.get("devices", ())):
        pytest.skip("needs two devices")
    with CARD.open(tiny_llama, **options) as llm:
        assert mean_kl(reference_logits(tiny_llama, IDS), llm.logits(IDS)) < 0.03
