"""Compiling a checkpoint writes no export, and gives the package that its export would."""

import shutil
import subprocess
import sys
from functools import partial

import pytest

import qiln
from qiln.errors import CheckpointError
from qiln.store.cache import Cache, using_cache
from qiln.store.entries import disk_use, list_entries
from tests.support.adapters import tiny_adapter
from tests.support.checkpoints import tiny_checkpoint
from tests.support.files import contents, flip_a_bit
from tests.support.gguf_files import converted
from tests.support.quantised import gptq, requantised
from tests.support.two_graphs import with_tower


def assert_both_ways_agree(model, tmp_path, adapters=None, **options):
    direct = qiln.compile(model, adapters=adapters, **options)
    assert not Cache().shelf("export").exists()
    with using_cache(tmp_path / "another home"):  # or the two would share their packed weights
        by_export = qiln.compile(qiln.export(model, adapters=adapters), **options)
    assert contents(direct) == contents(by_export)


@pytest.mark.parametrize("weights", ["exact", None])
@pytest.mark.parametrize("family", ["llama", "gpt2", "phi3", "mixtral"])
def test_a_float_checkpoint(tmp_path, family, weights):
    folder = tiny_checkpoint(tmp_path / family, family, dtype="bfloat16")
    assert_both_ways_agree(folder, tmp_path, weights=weights)


@pytest.mark.parametrize("weights", ["exact", None, "q6"])
def test_a_gptq_checkpoint(checkpoint, tmp_path, weights):
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True}
    expanded = shutil.copytree(checkpoint, tmp_path / "expanded")
    requantised(checkpoint, expanded, settings, partial(gptq, desc_act=True))
    assert_both_ways_agree(checkpoint, tmp_path, weights=weights)


def test_a_gguf_file(tmp_path):
    assert_both_ways_agree(converted("llama", tmp_path), tmp_path)


@pytest.mark.parametrize("options", [{"weights": "exact"}, {}, {"target": "onnxruntime"}], ids=str)
def test_two_graphs(checkpoint, tmp_path, options):
    with with_tower():
        assert_both_ways_agree(checkpoint, tmp_path, **options)


def test_the_cpu_compiles_without_onnx(checkpoint):
    script = f"import sys, qiln; qiln.compile({str(checkpoint)!r}); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "qiln.graph.ops" in modules and not {"onnx", "onnx_ir"} & set(modules)


def test_baked_adapters(checkpoint, tmp_path):
    assert_both_ways_agree(checkpoint, tmp_path, {"a": tiny_adapter(checkpoint, tmp_path / "a")})


@pytest.mark.parametrize("target", ["cpu", "onnxruntime"])
def test_a_first_run_leaves_little_but_the_package(checkpoint, home, target):
    with qiln.LLM(checkpoint, target=target, threads=1) as llm:
        package = [entry for entry in list_entries(Cache()) if entry.folder == llm.package.folder]
    sizes = {path.stat().st_ino: path.stat().st_size for path in home.rglob("*") if path.is_file()}
    assert sum(sizes.values()) <= 1.2 * disk_use(package)


def test_weights_replaced_during_a_compile_are_not_cached(checkpoint, monkeypatch):
    from qiln.targets.cpu.compile import packing

    def pack_then_change(*args, pack=packing.compile_model):
        pack(*args)
        flip_a_bit(checkpoint / "model.safetensors")

    monkeypatch.setattr(packing, "compile_model", pack_then_change)
    with pytest.raises(CheckpointError, match="changed while"):
        qiln.compile(checkpoint)
    assert list_entries(Cache()) == []
