"""The CPU runner on whole models: long contexts, KV formats, devices, and steps that are wrong."""

import os

import numpy as np
import pytest

from qiln import _native
from qiln.adapters.reader import read_adapter
from qiln.errors import AdapterError, CheckpointError, EngineError, OptionError, RequestError
from qiln.pipeline import recipe_for
from qiln.runner import Chunk
from qiln.targets.cpu import machine
from tests.cpu.native import every_isa
from tests.support.adapters import tiny_adapter
from tests.support.checkpoints import tiny_checkpoint
from tests.support.oracle import (
    assert_logits_differ,
    assert_logits_match,
    mean_kl,
    reference_logits,
)

TOKENS = np.random.default_rng(0).integers(0, 297, 300).tolist()
PAGES = [9, 2, 7, 0, 4, 1, 8, 3, 6, 5]
EXACT = {"weights": "exact", "kv": "float32"}


def logits_of(runner, chunk=300, adapter=0, tokens=TOKENS):
    pieces = [(tokens[start : start + chunk], start) for start in range(0, len(tokens), chunk)]
    return np.concatenate(
        [runner.step([Chunk(ids, start, PAGES, adapter, len(ids))]).logits for ids, start in pieces]
    )


@every_isa
def test_a_long_context_matches_transformers(odd_llama, open_runner, monkeypatch, isa):
    monkeypatch.setenv("QILN_ISA", isa)
    runner = open_runner(odd_llama, **EXACT)
    assert runner.instruction_set == isa
    assert_logits_match(logits_of(runner), reference_logits(odd_llama, TOKENS))


def test_a_window_that_spans_ranges_matches_transformers(tmp_path, open_runner):
    settings = {"sliding_window": 130, "max_position_embeddings": 512}
    folder = tiny_checkpoint(tmp_path / "model", "mistral", **settings)
    runner = open_runner(folder, **EXACT)
    whole = logits_of(runner)
    assert_logits_match(whole, reference_logits(folder, TOKENS))
    assert np.array_equal(whole, logits_of(runner, 1))


@pytest.mark.parametrize(
    ("weights", "kv"),
    [("exact", "float32"), ("int8", "float16"), ("mxfp6", "mxint8"), ("int4", "q8")],
)
def test_bits_depend_on_no_instruction_set_chunk_or_thread(
    odd_llama, open_runner, monkeypatch, weights, kv
):
    expected = logits_of(open_runner(odd_llama, weights=weights, kv=kv, threads=1))
    for turn, isa in enumerate(_native.instruction_sets() * 2):
        monkeypatch.setenv("QILN_ISA", isa)
        runner = open_runner(odd_llama, weights=weights, kv=kv, threads=1 + turn % 4)
        assert np.array_equal(logits_of(runner, [1, 7, 130][turn % 3]), expected), isa


@pytest.mark.parametrize("kv", ["float32", "float16", "mxint8", "q8"])
def test_what_a_page_held_before_never_shows(odd_llama, open_runner, kv):
    runner = open_runner(odd_llama, kv=kv)
    expected = logits_of(runner, 5, tokens=TOKENS[:45])
    for layer in range(2):
        runner.write_kv(layer, PAGES, *np.full((2, 2, 320, 38), np.nan, np.float32))
    assert np.array_equal(logits_of(runner, 5, tokens=TOKENS[:45]), expected)


def as_mxint8(values):
    blocks = np.pad(values, ((0, 0), (0, 0), (0, 26))).reshape(*values.shape[:2], 2, 32)
    step = 2.0 ** (np.floor(np.log2(np.abs(blocks).max(axis=-1, keepdims=True))) - 6)
    rounded = np.clip(np.round(blocks / step), -127, 127) * step
    return rounded.reshape(*values.shape[:2], 64)[..., :38]


@every_isa
@pytest.mark.parametrize(
    ("kv", "rounded"), [("float32", np.float32), ("float16", np.float16), ("mxint8", as_mxint8)]
)
def test_kv_is_rounded_as_its_format_says(odd_llama, open_runner, monkeypatch, isa, kv, rounded):
    monkeypatch.setenv("QILN_ISA", isa)
    runner, rng = open_runner(odd_llama, kv=kv), np.random.default_rng(0)
    sizes = 2.0 ** rng.integers(-26, 13, (2, 2, 70, 1))
    keys, values = (rng.standard_normal((2, 2, 70, 38)) * sizes).astype("f4")
    runner.write_kv(1, PAGES, keys, values)
    for got, written in zip(runner.read_kv(1, PAGES, 70), (keys, values), strict=True):
        assert np.array_equal(got, rounded(written))


def test_mxint8_takes_about_half_the_memory_of_float16(tiny_llama, open_runner):
    half, mx = (open_runner(tiny_llama, kv=kv, kv_memory=10**7) for kv in ("float16", "mxint8"))
    assert mx.limits.page_count / half.limits.page_count == pytest.approx(16 / 8.25, rel=0.01)


def test_two_devices_give_the_same_bits_from_half_the_weights_each(
    tmp_path, open_runner, monkeypatch
):
    cpus = machine.allowed_cpus()
    monkeypatch.setenv("QILN_DEVICES", f"{cpus[0]};{cpus[-1]}")
    folder = tiny_checkpoint(
        tmp_path / "model", hidden_size=128, intermediate_size=256, head_dim=32
    )
    one, two = open_runner(folder, threads=1), open_runner(folder, devices=[0, 1])
    assert np.array_equal(logits_of(two, 9, tokens=TOKENS[:99]), logits_of(one, tokens=TOKENS[:99]))
    assert two.model.device_bytes() == [one.model.device_bytes()[0] // 2] * 2
    assert machine.allowed_cpus() == cpus, "the caller stayed pinned"
    with pytest.raises(OptionError, match=r"no device 2; this machine has 0 \(CPUs .*; 1 \(CPUs"):
        open_runner(folder, devices=[0, 2])


def test_a_float32_adapter_stays_accurate_beside_quantised_weights(
    odd_llama, tmp_path, open_runner
):
    folder = tiny_adapter(odd_llama, tmp_path / "adapter", r=5)
    adapter = read_adapter(folder, recipe_for(odd_llama).model.info)
    runner = open_runner(odd_llama, weights="int8")
    adapted = logits_of(runner, adapter=runner.load_adapter(adapter))
    assert_logits_differ(adapted, logits_of(runner))
    base_error = mean_kl(reference_logits(odd_llama, TOKENS), logits_of(runner))
    assert mean_kl(reference_logits(odd_llama, TOKENS, folder), adapted) < 2 * base_error


@pytest.mark.parametrize(
    ("chunk", "error", "words"),
    [
        (Chunk([], 0, [0], wanted=0), RequestError, "too few"),
        (Chunk([300], 0, [0]), RequestError, "vocabulary"),
        (Chunk([-1], 0, [0]), RequestError, "vocabulary"),
        (Chunk([1], -1, [0]), RequestError, "position"),
        (Chunk([1], 32, [0]), RequestError, "too few KV pages"),
        (Chunk([1], 0, [10**6]), RequestError, "no such KV page"),
        (Chunk([1], 256, [0] * 9), RequestError, "ctx_len=256"),
        (Chunk([1], 0, [0], wanted=2), RequestError, "2 are wanted"),
        (Chunk([1], 0, [0], adapter=3), AdapterError, "id 3"),
    ],
)
def test_a_wrong_step_is_refused_and_harms_nothing(tiny_llama, open_runner, chunk, error, words):
    runner, sound = open_runner(tiny_llama), Chunk([5, 6], 0, [1])
    expected = runner.step([sound]).logits
    with pytest.raises(error, match=words):
        runner.step([sound, chunk])
    assert np.array_equal(runner.step([sound]).logits, expected)


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_forked_child_gets_an_error_instead_of_a_hang(tiny_llama, open_runner):
    runner = open_runner(tiny_llama, threads=2)
    runner.step([Chunk([5], 0, [0])])
    if (child := os.fork()) == 0:
        try:
            runner.step([Chunk([5], 0, [0])])
        except EngineError:
            runner.close()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def test_an_unknown_instruction_set_is_refused(tiny_llama, open_runner, monkeypatch):
    monkeypatch.setenv("QILN_ISA", "avx9")
    with pytest.raises(OptionError, match=r"QILN_ISA=avx9.*portable"):
        open_runner(tiny_llama)


def test_a_checkpoint_with_nan_weights_is_refused_by_name(tmp_path, open_runner):
    from safetensors.numpy import load_file, save_file

    file = tiny_checkpoint(tmp_path / "model") / "model.safetensors"
    tensors = {name: tensor.copy() for name, tensor in load_file(file).items()}
    tensors["model.layers.1.mlp.up_proj.weight"][3, 4] = np.nan
    save_file(tensors, file)
    with pytest.raises(CheckpointError, match=r"1\..*up.* holds NaN"):
        open_runner(file.parent)
