"""`qiln run --output` carries on only with the weights that wrote the earlier results."""

import shutil

import pytest

import qiln
from qiln.batch.settings import RunSettings
from qiln.cli import main, parse
from qiln.cli.flags import llm_arguments
from tests.support.adapters import tiny_adapter
from tests.support.files import edit_json, flip_a_bit


def key(*words):
    args = parse(["run", *map(str, words)])
    return RunSettings(llm_arguments(args), args.system).key()


@pytest.fixture
def model(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model")


@pytest.mark.parametrize("stage", [None, qiln.export, qiln.compile])
def test_the_key_follows_a_models_content_and_not_its_path(model, tmp_path, stage):
    def publish():
        if stage is None:
            return model
        stage(model, tmp_path / "out")
        return tmp_path / "out"

    before = key(publish())
    assert key(shutil.copytree(publish(), tmp_path / "copy")) == before
    flip_a_bit(model / "model.safetensors")
    assert key(publish()) != before


def test_the_key_covers_adapters_and_the_flags_that_change_results(model, tmp_path):
    adapter = tiny_adapter(model, tmp_path / "adapter")
    flags = ["--weights=int8", "--kv=mxint8", "--system=x", "--config-override=rope_theta=9"]
    keys = [key(model), *(key(model, flag) for flag in flags), key(model, f"--adapter=a={adapter}")]
    flip_a_bit(adapter / "adapter_model.safetensors")
    keys.append(key(model, f"--adapter=a={adapter}"))
    edit_json(adapter / "adapter_config.json", lora_alpha=1)
    keys.append(key(model, f"--adapter=a={adapter}"))
    assert len(set(keys)) == len(keys)
    assert key(model, "--threads=1", "--max-batch=2", "--ctx-len=99") == keys[0]


def test_a_run_does_not_carry_on_with_overwritten_weights(model, tmp_path, capsys):
    prompts, output = tmp_path / "prompts.txt", tmp_path / "out.jsonl"
    files = [f"--prompts-file={prompts}", f"--output={output}"]
    command = ["run", str(model), "--threads=1", "--max-tokens=2", *files]
    prompts.write_text("one\n")
    assert main(command) == main(command) == 0
    before = output.read_bytes()
    prompts.write_text("one\ntwo\n")
    flip_a_bit(model / "model.safetensors")
    assert main(command) == 2 and output.read_bytes() == before
    assert "not a result of these prompts and settings" in capsys.readouterr().err
