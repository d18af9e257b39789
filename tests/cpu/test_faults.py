"""A value that is not finite stays where it arose, and a rewritten package is noticed."""

import os
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import qiln
from qiln.errors import PackageError
from qiln.options import CHOICES
from qiln.runner import Chunk
from tests.cpu.native import every_isa
from tests.support.checkpoints import tiny_checkpoint

BAD, AT = 7, 45
CLEAN = np.random.default_rng(0).integers(10, 297, 150).tolist()
TOKENS = [*CLEAN[:AT], BAD, *CLEAN[AT + 1 :]]
PAGES = [3, 1, 4, 0, 2]


def overflowing(folder, side, family="llama", **config):
    """Only the token BAD has the first column, and that overflows its key or value."""
    file = tiny_checkpoint(folder, family, **config) / "model.safetensors"
    tensors = {name: tensor.copy() for name, tensor in load_file(file).items()}
    table = tensors["model.embed_tokens.weight"]
    table[:, 0], table[BAD, 0] = 0, 1
    tensors["model.layers.0.input_layernorm.weight"][0] = 1e33
    for name in "qkv":
        tensors[f"model.layers.0.self_attn.{name}_proj.weight"][:, 0] = 1e6 * (name == side)
    save_file(tensors, file)
    return folder


def run(runner, tokens, size):
    rows, non_finite = [], []
    for start in range(0, len(tokens), size):
        piece = tokens[start : start + size]
        result = runner.step([Chunk(piece, start, PAGES, wanted=len(piece))])
        rows.append(result.logits)
        non_finite += result.first_non_finite
    return np.concatenate(rows), [first for first in non_finite if first is not None]


@every_isa
@pytest.mark.parametrize("kv", CHOICES["kv"])
@pytest.mark.parametrize("side", "kv")
def test_an_overflow_spoils_no_earlier_position(tmp_path, open_runner, monkeypatch, isa, kv, side):
    monkeypatch.setenv("QILN_ISA", isa)
    runner = open_runner(overflowing(tmp_path / "model", side), weights="exact", kv=kv)
    clean, none = run(runner, CLEAN[:70], 70)
    assert not none and np.isfinite(clean).all()
    for size in (1, 7, 70):
        logits, non_finite = run(runner, TOKENS[:70], size)
        assert np.array_equal(logits[:AT], clean[:AT]) and non_finite[0] == AT
        assert (logits[AT:].view(np.uint32) == np.float32("nan").view(np.uint32)).all()


@pytest.mark.parametrize("kv", ["float16", "mxint8", "q8"])
def test_an_overflow_leaves_with_the_window_whatever_the_chunk(tmp_path, open_runner, kv):
    folder = overflowing(tmp_path / "model", "v", "mistral", sliding_window=8)
    runner = open_runner(folder, weights="exact", kv=kv)
    alone = run(runner, TOKENS, 1)[0]
    assert np.isnan(alone[AT]).all() and np.isfinite(alone[-1]).all()
    for size in (5, 150):
        assert np.array_equal(run(runner, TOKENS, size)[0].view("u4"), alone.view("u4"))


@pytest.fixture
def packages(tiny_llama, tmp_path):
    other = tiny_checkpoint(tmp_path / "other-model", seed=1)
    return qiln.compile(tiny_llama, tmp_path / "one"), qiln.compile(other, tmp_path / "other")


def overwrite(package, other):
    for file in other.iterdir():
        (package / file.name).chmod(0o644)
        (package / file.name).write_bytes(file.read_bytes())


def overwrite_unseen(package, other):
    before = (package / "weights.bin").stat()
    overwrite(package, other)
    os.utime(package / "weights.bin", ns=(before.st_atime_ns, before.st_mtime_ns))


def truncate(package, _):
    os.truncate(package / "weights.bin", 100)


@pytest.mark.parametrize("change", [overwrite, overwrite_unseen, truncate])
def test_a_package_that_is_rewritten_under_a_model_is_named(packages, change):
    with qiln.LLM(packages[0]) as llm:
        llm.logits(CLEAN)
        change(*packages)
        with pytest.raises(qiln.QilnError, match=r"one/weights\.bin was changed"):
            llm.logits(CLEAN)


def test_a_package_that_is_touched_linked_or_replaced_keeps_its_answers(packages, tmp_path):
    one, other = packages
    with qiln.LLM(one) as llm:
        expected = llm.logits(CLEAN)
        for change in (
            lambda: os.utime(one / "weights.bin"),
            lambda: os.link(one / "weights.bin", tmp_path / "link"),
            lambda: (shutil.rmtree(one), other.rename(one)),
        ):
            change()
            assert np.array_equal(llm.logits(CLEAN), expected)


def test_a_truncation_in_the_middle_of_a_step_is_an_error_and_no_crash(packages, open_runner):
    class Truncating(list):
        def __iter__(self):  # the native step reads the pages after the file has been checked
            truncate(*packages)
            return super().__iter__()

    runner = open_runner(packages[0])
    with pytest.raises(PackageError, match=r"weights\.bin was changed"):
        runner.step([Chunk([5], 0, Truncating([0]))])
