"""The same interface on the qaic target, against the stand-in for the vendor's SDK."""

import json
from pathlib import Path

import numpy as np
import pytest

import QEfficient
import qiln
from QEfficient import _target
from QEfficient.cloud import execute, infer
from QEfficient.generation.cloud_infer import QAICInferenceSession
from QEfficient.generation.text_generation_inference import TextGeneration, get_compilation_dims
from QEfficient.utils.device_utils import get_available_device_id
from tests.support.qaic import stand_in_sdk
from tests.support.qefficient import CHUNK, CONTEXT, PROMPTS, assert_generated, refused

SIZES = {"prompt_len": CHUNK, "ctx_len": CONTEXT, "mxfp6": False}


@pytest.fixture
def sdk(tmp_path, monkeypatch):
    monkeypatch.delenv("QILN_TARGET")
    with stand_in_sdk(tmp_path) as installed:
        yield installed


def test_an_installed_compiler_chooses_the_target_and_is_announced_once(sdk, capsys):
    _target._announced.cache_clear()
    assert [_target.choose_target(), _target.choose_target()] == ["qaic", "qaic"]
    assert capsys.readouterr().err.count("using the qaic target") == 1
    assert get_available_device_id() == [0]


def test_infer_hands_the_cards_flags_to_the_compiler(sdk, tiny_llama, capsys):
    flags = "--num_cores 14 --device_group [1,2] --mxfp6 --mxint8 --mos 2 --aic_enable_depth_first"
    words = [*flags.split(), "--allow_mxint8_mdp_io", "--prompt", "Hi", "--generation_len", "2"]
    assert infer.COMMAND.run(["--model_name", str(tiny_llama), *words]) == 0
    (argv,) = sdk.compiles
    wanted = {"-aic-num-cores=14", "-mxfp6-matmul", "-mos=2", "-aic-enable-depth-first"}
    assert wanted | {"-allow-mxint8-mdp-io"} <= set(argv)
    assert any(word.startswith("-mdp-load-partition-config=") for word in argv)
    said = capsys.readouterr()
    assert "Completion :" in said.out and "no effect" not in said.err


def test_a_package_by_engine_and_by_hand(sdk, tiny_llama, tokenizer, expected, tmp_path):
    _, onnx = QEfficient.export(str(tiny_llama), full_batch_size=2)
    path = QEfficient.compile(onnx, tmp_path / "q", 14, full_batch_size=2, **SIZES)
    assert (Path(path) / "programqpc.bin").is_file()
    assert json.loads((tmp_path / "q" / "specializations.json").read_text())["specializations"]
    session = QAICInferenceSession(path, [3], enable_debug_logs=True)
    assert session.bindings[session.binding_index_map["past_key.0"]].type == np.float16
    generator = TextGeneration(tokenizer, path, session=session, write_io_dir=tmp_path / "io")
    assert_generated(generator.generate(PROMPTS), expected(PROMPTS))
    assert (tmp_path / "io" / "decode" / "batch_index.raw").is_file()
    for slot in (0, 1):
        generator.run_prefill(PROMPTS[slot + 1], 6, decode_batch_id=slot)
    generator.run_decode(generator.prepare_decode_inputs(), 6)
    assert_generated(generator, expected(PROMPTS[1:3], 6))
    with refused(ValueError, "on devices"):
        TextGeneration(tokenizer, path, device_id=[0], session=session)


def test_another_tools_graph_and_program_are_passed_through(sdk, tiny_llama, expected, tmp_path):
    settings = {"target": "qaic", "weights": "exact", "ctx_len": CONTEXT, "emit_only": True}
    theirs = qiln.compile(tiny_llama, tmp_path / "theirs", **settings) / "model_opset17.onnx"
    path = QEfficient.compile(theirs, tmp_path / "q", 14, batch_size=2, **SIZES)
    assert f"-m={theirs}" in sdk.compiles[0]
    assert not list(Path(path).glob("qiln-*")) and get_compilation_dims(path) == (2, CONTEXT)
    assert_generated(execute.main(str(tiny_llama), path, prompt=PROMPTS), expected(PROMPTS))


def test_another_tools_graph_gets_the_checks_of_its_form(sdk, tiny_llama, tmp_path):
    def theirs(name, **form):
        export = qiln.export(tiny_llama, **form)
        folder = qiln.compile(export, tmp_path / name, target="qaic", ctx_len=8, emit_only=True)
        return folder / "model_opset17.onnx"

    path = QEfficient.compile(theirs("window", kv_cache=False), tmp_path / "q", 14, **SIZES)
    assert QAICInferenceSession(path).allowed_shapes[0][0] == (8, [1, CHUNK])
    with refused(TypeError, "give full_batch_size"):
        QEfficient.compile(theirs("slots", continuous_batching=True), tmp_path / "q", 14)


@pytest.mark.parametrize(
    ("compiled", "given", "message"),
    [([0], [0, 1], "compiled for one device"), ([0, 1], [2], "sliced over 2 devices")],
)
def test_a_wrong_number_of_devices_is_refused(sdk, tiny_llama, tmp_path, compiled, given, message):
    path = QEfficient.compile(QEfficient.export(str(tiny_llama))[1], tmp_path / "q", 14, compiled)
    with refused(ValueError, message):
        QAICInferenceSession(path, given)
