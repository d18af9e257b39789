"""Folders, the hub's cache and memory all give the same adapter."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from qiln.adapters.reader import AdapterTensors, fetch_adapter, read_adapter
from qiln.checkpoint.hub import Hub
from qiln.errors import AdapterError
from tests.support.adapters import random_peft_model


@pytest.fixture
def digest(qv_adapter, llama_info):
    return read_adapter(qv_adapter, llama_info).digest


@pytest.fixture
def copy(qv_adapter, tmp_path):
    return shutil.copytree(qv_adapter, tmp_path / "adapter")


def test_a_live_peft_model(tiny_llama, llama_info, digest):
    from peft import get_peft_model_state_dict

    model = random_peft_model(tiny_llama, target_modules=["q_proj", "v_proj"])
    config = model.peft_config["default"]
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
    for tensors in (get_peft_model_state_dict(model), trainable):
        assert read_adapter(AdapterTensors(config, tensors), llama_info).digest == digest


def test_a_hub_id(qv_adapter, llama_info, digest, tmp_path):
    repository, commit = tmp_path / "models--someone--adapter", "a" * 40
    shutil.copytree(qv_adapter, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    hub = Hub(cache_dir=tmp_path, offline=True)
    assert read_adapter("someone/adapter", llama_info, hub=hub).digest == digest
    with pytest.raises(AdapterError, match="someone/other"):
        read_adapter("someone/other", llama_info, hub=hub)


def test_the_weights_file_stands_for_its_folder(qv_adapter, llama_info, digest):
    assert read_adapter(qv_adapter / "adapter_model.safetensors", llama_info).digest == digest


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_by_a_windows_editor(copy, llama_info, digest, encoding):
    config = copy / "adapter_config.json"
    config.write_text(config.read_text(), encoding=encoding, newline="\r\n")
    assert read_adapter(copy, llama_info).digest == digest


def test_the_digest_follows_values_and_scale_alone(qv_adapter, llama_info, digest):
    saved = fetch_adapter(qv_adapter)

    def digest_with(config, tensors):
        return read_adapter(AdapterTensors({**saved.config, **config}, tensors), llama_info).digest

    assert digest_with({"lora_dropout": 0.3}, dict(reversed(saved.tensors.items()))) == digest
    assert digest_with({"lora_alpha": 9}, saved.tensors) != digest
    for name, values in saved.tensors.items():
        nudged = values.copy()
        nudged[-1, -1] = np.nextafter(nudged[-1, -1], np.float32(9))
        assert digest_with({}, {**saved.tensors, name: nudged}) != digest


def test_overwriting_the_file_does_not_reach_an_adapter_that_was_read(copy, llama_info):
    pair = next(iter(read_adapter(copy, llama_info).pairs.values()))
    before = pair.a.copy()
    weights = copy / "adapter_model.safetensors"
    with weights.open("r+b") as file:
        file.write(bytes(weights.stat().st_size))
    np.testing.assert_array_equal(pair.a, before)


def test_layers_that_were_cut_from_the_model(qv_adapter, llama_info, capsys):
    first_layer = tuple(site for site in llama_info.sites if ".1." not in site.module)
    adapter = read_adapter(
        qv_adapter, replace(llama_info, sites=first_layer), drop_missing_layers=True
    )
    assert len(adapter.pairs) == 2
    assert capsys.readouterr().err.count("Leaving out") == 1


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (lambda f: (f / "adapter_config.json").unlink(), "no adapter_config.json"),
        (lambda f: (f / "adapter_config.json").write_text("{"), "not valid JSON"),
        (lambda f: (f / "adapter_config.json").write_text("[]"), "JSON object"),
        (lambda f: (f / "adapter_config.json").write_text(" " * 2**21), "limit"),
        (lambda f: (f / "adapter_model.safetensors").write_bytes(b"short"), "adapter_model"),
        (lambda f: (f / "adapter_model.safetensors").rename(f / "adapter_model.bin"), "pickle"),
        (shutil.rmtree, "adapter"),
    ],
)
def test_a_damaged_folder(copy, llama_info, damage, named):
    damage(copy)
    with pytest.raises(AdapterError, match=named):
        read_adapter(copy, llama_info)


def test_a_training_run_points_to_its_checkpoint(copy, llama_info):
    with pytest.raises(AdapterError, match=f"try {copy}"):
        read_adapter(copy.parent, llama_info)


def test_neither_torch_nor_peft_is_imported(tiny_llama, qv_adapter):
    script = (
        "import json, sys; from qiln import LLM\n"
        "LLM(sys.argv[1], threads=1).load_adapter('a', sys.argv[2])\n"
        "print(json.dumps(list(sys.modules)))"
    )
    output = subprocess.check_output([sys.executable, "-c", script, tiny_llama, qv_adapter])
    assert not {"torch", "peft", "transformers"} & set(json.loads(output))
