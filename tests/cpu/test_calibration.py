"""Calibration as a part of compiling, against transformers and PEFT."""

import shutil
from functools import partial

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import qiln
from qiln import LLM
from qiln.cli import main
from qiln.errors import CheckpointError, OptionError
from qiln.measure.quality import builtin_text
from qiln.targets.cpu.compile import passages
from qiln.targets.cpu.program import WEIGHTS_FILE
from tests.support.adapters import tiny_adapter
from tests.support.checkpoints import tiny_checkpoint
from tests.support.oracle import mean_kl, reference_logits
from tests.support.quantised import gptq, requantised

IDS = [n * 37 % 290 for n in range(100)]


def divergence(model, **options):
    with LLM(model, **options) as llm:
        return mean_kl(reference_logits(model, IDS), llm.logits(IDS))


def typical_error(model, weights):
    """The median over positions, because rounding may tip a near tie between experts."""
    with LLM(model, weights=weights) as llm:
        return np.median(np.linalg.norm(llm.logits(IDS) - reference_logits(model, IDS), axis=1))


def packed_bytes(model, **options):
    with LLM(model, **options) as llm:
        record = repr(llm.package.details).encode()
        return (llm.package.folder / WEIGHTS_FILE).read_bytes() + record


def edited(model, folder, edit):
    shutil.copytree(model, folder)
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def test_each_bit_lowers_the_error_and_q6_beats_mxfp6(odd_llama):
    formats = "q8", "q6", "q5", "q4", "q3", "mxfp6", "int4"
    kl = {w: divergence(odd_llama, weights=w) for w in formats}
    assert 2 * kl["q4"] < kl["q3"] < 5 * kl["q4"]
    assert 2 * kl["q8"] < kl["q6"] < kl["q5"] < kl["q4"] / 2 < kl["int4"]
    assert kl["q6"] < kl["mxfp6"]


@pytest.mark.parametrize("family", ["gemma4_text", "nemotron_h", "qwen3_5_text", "gpt_oss", "opt"])
def test_recurrent_layers_windows_and_tables_are_calibrated(family, tmp_path):
    model = tiny_checkpoint(tmp_path / family, family)
    assert typical_error(model, "q8") < typical_error(model, "mxfp6") / 2


def test_a_quantised_checkpoint_can_be_rotated(tiny_llama, tmp_path):
    model, expanded = (shutil.copytree(tiny_llama, tmp_path / name) for name in ("gptq", "floats"))
    settings = {"bits": 4, "group_size": 32, "desc_act": True, "sym": False}
    requantised(model, expanded, {"quant_method": "gptq", **settings}, partial(gptq, **settings))
    with LLM(model, weights="q8") as llm:
        assert mean_kl(reference_logits(expanded, IDS), llm.logits(IDS)) < divergence(expanded) / 2


def test_loud_channels_do_no_harm(odd_llama, tmp_path):
    def amplify(tensors):
        for name, values in tensors.items():
            if name.endswith("layernorm.weight"):
                values[:6] *= 64
            elif name.split(".")[-2] in ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"):
                values[:, :6] /= 64

    loud = edited(odd_llama, tmp_path / "loud", amplify)
    assert divergence(loud, weights="mxfp6") > 3 * divergence(odd_llama, weights="mxfp6")
    assert divergence(loud, weights="q6") < 1.3 * divergence(odd_llama, weights="q6")


def test_an_expert_that_calibration_never_reaches_is_sound(tmp_path, monkeypatch):
    def amplify(tensors):
        for name, values in tensors.items():
            if name.endswith("w3.weight"):
                values[:6] *= 64
            elif name.endswith("w2.weight"):
                values[:, :6] /= 64

    plain = tiny_checkpoint(tmp_path / "plain", "mixtral", num_local_experts=8)
    model = edited(plain, tmp_path / "loud", amplify)
    reached = typical_error(plain, "q6")
    monkeypatch.setattr(passages, "COUNT", 1)
    monkeypatch.setattr(passages, "LENGTH", 1)
    monkeypatch.setattr(passages, "builtin_passages", lambda *_: ["a"])
    assert typical_error(model, "q6") < 1.5 * reached


def test_a_live_adapter_adds_no_error(odd_llama, tmp_path):
    adapter = tiny_adapter(odd_llama, tmp_path / "adapter")
    wanted = reference_logits(odd_llama, IDS, adapter)
    with LLM(odd_llama, weights="q6") as llm:
        llm.load_adapter("a", adapter)
        with_it, without = (mean_kl(wanted, llm.logits(IDS, adapter=a)) for a in ("a", None))
    assert with_it < 2 * divergence(odd_llama, weights="q6") < without / 10


def test_every_machine_makes_the_same_package(tiny_gpt2, tmp_path, monkeypatch):
    usual = packed_bytes(tiny_gpt2, weights="q5")
    monkeypatch.setenv("QILN_ISA", "portable")
    monkeypatch.setenv("QILN_HOME", str(tmp_path))
    monkeypatch.setattr("qiln.targets.cpu.machine.allowed_threads", lambda: 3)
    assert packed_bytes(tiny_gpt2, weights="q5") == usual


def test_a_model_without_a_tokenizer_is_calibrated_on_fixed_ids(tmp_path):
    model = tiny_checkpoint(tmp_path / "bare", tokenizer=False)
    assert divergence(model, weights="q6") < divergence(model, weights="mxfp6")
    (tmp_path / "text").write_text(builtin_text())
    with pytest.raises(OptionError, match="no tokenizer"):
        LLM(model, weights="q6", calibration=tmp_path / "text")


def test_the_content_of_a_calibration_file_is_in_the_key(tiny_llama, tmp_path):
    file, made = tmp_path / "text", [packed_bytes(tiny_llama, weights="q6")]
    for text in (builtin_text(), builtin_text().upper(), builtin_text()):
        file.write_text(text)
        made.append(packed_bytes(tiny_llama, weights="q6", calibration=file))
    assert len(set(made)) == 3 and made[1] == made[3]
    out = tmp_path / "package"
    flags = ["--weights=q6", f"--calibration={file}", f"--out={out}"]
    assert main(["compile", str(tiny_llama), *flags]) == 0
    file.unlink()
    assert packed_bytes(out) == made[1]


@pytest.mark.parametrize(
    ("content", "weights", "words"),
    [
        (None, "q6", "cannot be read"),
        (b"\xff\x00\xfe", "q6", "not UTF-8"),
        (b"Too short.", "q6", "at least 256"),
        (b"", "q6", "has 0 tokens"),
        (b"text", "int8", "calibration is for q8"),
    ],
)
def test_a_bad_calibration_is_refused(tiny_llama, tmp_path, content, weights, words):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(OptionError, match=words):
        qiln.compile(tiny_llama, weights=weights, calibration=tmp_path / "text")


def test_a_damaged_weight_is_named(tiny_llama, tmp_path):
    def damage(tensors):
        tensors["model.layers.0.mlp.up_proj.weight"][3, 3] = np.nan

    with pytest.raises(CheckpointError, match=r"layers\.0.*up.*NaN"):
        LLM(edited(tiny_llama, tmp_path / "damaged", damage), weights="q6")
