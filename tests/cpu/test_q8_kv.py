"""Integer attention over q8 pages, and keys with a few huge dimensions."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import qiln
from qiln.runner import Chunk
from tests.support.checkpoints import tiny_checkpoint
from tests.support.oracle import mean_kl, reference_logits

TOKENS = np.random.default_rng(0).integers(0, 297, 250).tolist()
SIZES = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}


def logits_of(runner):
    return runner.step([Chunk(TOKENS, 0, range(8), wanted=len(TOKENS))]).logits


@pytest.fixture(scope="module")
def biased_qwen(tmp_path_factory):
    """A key bias of 200 on the slowest pair of RoPE, as Qwen2 has."""
    folder = tmp_path_factory.mktemp("biased") / "qwen"
    rope = {"rope_type": "default", "rope_theta": 1e6}
    file = tiny_checkpoint(folder, "qwen2", rope_parameters=rope, **SIZES) / "model.safetensors"
    tensors = {name: tensor.copy() for name, tensor in load_file(file).items()}
    for layer in range(2):
        tensors[f"model.layers.{layer}.self_attn.k_proj.bias"][[31, 63]] = 200
    save_file(tensors, file)
    return folder


def test_q8_stays_exact_beside_a_huge_key_bias(biased_qwen, open_runner, capsys):
    got = logits_of(open_runner(biased_qwen, weights="exact", kv="q8"))
    assert mean_kl(reference_logits(biased_qwen, TOKENS), got) < 0.002
    assert "kv=" not in capsys.readouterr().err


def test_mxint8_says_that_it_cannot_hold_such_keys(biased_qwen, tiny_llama, open_runner, capsys):
    logits_of(open_runner(tiny_llama, weights="exact", kv="mxint8"))
    assert "kv=q8" not in capsys.readouterr().err
    got = logits_of(open_runner(biased_qwen, weights="exact", kv="mxint8"))
    assert mean_kl(reference_logits(biased_qwen, TOKENS), got) > 0.002
    assert capsys.readouterr().err.count("kv=q8") == 1


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"head_dim": 38}),
        ("gemma2", {}),
        ("mpt", {}),
        ("mistral", {"sliding_window": 130}),
    ],
)
def test_q8_is_close_to_transformers(tmp_path, open_runner, family, config):
    folder = tiny_checkpoint(tmp_path / "model", family, **config)
    got = logits_of(open_runner(folder, weights="exact", kv="q8"))
    assert mean_kl(reference_logits(folder, TOKENS), got) < 0.001


def test_q8_is_the_default_only_where_it_was_measured_to_be_harmless(tmp_path):
    mild = tiny_checkpoint(tmp_path / "mild", "llama", **SIZES)
    harsh = tiny_checkpoint(tmp_path / "harsh", "llama", **SIZES)
    for folder, gain in (mild, 0.25), (harsh, 4):
        file = folder / "model.safetensors"
        tensors = load_file(file)
        save_file({k: v * gain if "k_proj" in k else v for k, v in tensors.items()}, file)

    def kv_of(model, **options):
        with qiln.LLM(model, threads=1, **options) as llm:
            return llm.options.kv

    # The package that is made first serves the others.
    assert kv_of(mild, weights="q8", kv="float32") == "float32"
    assert kv_of(mild, weights="q8") == "q8"
    assert kv_of(qiln.compile(mild, tmp_path / "package", weights="q8")) == "q8"
    assert kv_of(tmp_path / "package", kv="float16") == "float16"
    assert kv_of(harsh, weights="q8") == "float16"
    assert kv_of(harsh, weights="q8", kv="q8") == "q8"
    assert kv_of(mild, weights="exact") == "float16"


def test_q8_reads_back_within_half_a_step(odd_llama, open_runner):
    runner = open_runner(odd_llama, kv="q8")
    keys, values = np.random.default_rng(0).uniform(-1, 1, (2, 2, 70, 38)).astype("f4")
    keys[..., 5] += 1000
    runner.write_kv(1, [2, 0, 1], keys, values)
    got_keys, got_values = runner.read_kv(1, [2, 0, 1], 70)
    assert np.abs(got_keys - keys).max() < 1.01 / 127
    assert np.abs(got_values - values).max() < 0.501 / 127
