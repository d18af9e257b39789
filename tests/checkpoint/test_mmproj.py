"""Finding a GGUF model's mmproj file, and going on without one that cannot be used."""

import subprocess
import sys

import numpy as np
import pytest

import qiln
from qiln.checkpoint.gguf.pairing import Pairing, mmproj_for
from qiln.errors import QilnError
from tests.support.gguf_files import PROMPT, converted_pair, read_parts, write_gguf
from tests.vision.kits import asking, picture

QUESTION = asking(picture(50, 30), "What is it?")
EXACT = {"weights": "exact", "ctx_len": 256, "threads": 1}


@pytest.mark.parametrize(
    ("model", "others", "want"),
    [
        ("m-4B-Q4_K_M", "m-4B-IQ2_XXS mmproj-m-4B-Q8_0 mmproj-m-4B-f16", "mmproj-m-4B-f16"),
        ("m-UD-Q4_K_XL", "m-BF16 mmproj-F32 mmproj-F16 mmproj-BF16", "mmproj-BF16"),
        ("m.i1-Q4_0", "m.mmproj-Q4_0 m.mmproj-Q8_0 n.Q4_0 n.mmproj-f16", "m.mmproj-Q8_0"),
        ("m-4b-it-q4_0", "mmproj-model-f16-4B", "mmproj-model-f16-4B"),
        ("Q8_0/m-Q8_0-00001-of-00002", "m-Q4_0 mmproj-F16", "mmproj-F16"),
        ("a/m", "a/mmproj-F16 b/n b/mmproj-BF16", "a/mmproj-F16"),
        ("m-4B", "m-4B-Thinking mmproj-m-4B-Thinking", None),
        ("m-4B-Thinking", "m-4B mmproj-m-4B", None),
        ("m", "n mmproj-o", None),
        ("m", "._mmproj-m", None),
        ("m", "n mmproj-F16", "mmproj-F16?"),
        ("m-Thinking", "mmproj-m-Instruct", "mmproj-m-Instruct?"),
    ],
)
def test_which_file_goes_with_a_model(model, others, want):
    offered = [f"{name}.gguf" for name in (model, *others.split())]
    pairing = want and Pairing(f"{want.rstrip('?')}.gguf", certain=not want.endswith("?"))
    assert mmproj_for(offered[0], offered, published=False) == pairing


def test_a_repository_of_one_model_vouches_for_its_mmproj():
    offered = ["tuned-Q4_0.gguf", "mmproj-base-f16.gguf"]
    assert mmproj_for(offered[0], offered, published=True) == Pairing(offered[1], certain=True)


def reason(model):
    with qiln.LLM(model, **EXACT) as llm:
        assert bool(llm.info.pictures) != bool(llm.info.no_pictures)
        return llm.info.no_pictures


def test_among_several_models_a_nameless_file_needs_the_same_name_in_its_header(tmp_path):
    model, mmproj = converted_pair("idefics3", tmp_path)
    metadata, tensors = read_parts(mmproj)
    mmproj.unlink()
    nameless = tmp_path / "mmproj-F16.gguf"
    write_gguf(nameless, {**metadata, "general.name": "Another"}, tensors)
    assert not reason(tmp_path) and not reason(model)
    (tmp_path / "another.gguf").write_bytes(model.read_bytes())
    assert "mmproj-F16.gguf may belong to another model" in reason(model)
    write_gguf(nameless, metadata, tensors)
    assert not reason(f"{tmp_path}:idefics3")


def _spoiled(metadata=None, tensors=None):
    def spoil(path):
        own, arrays = read_parts(path)
        arrays = {**arrays, **(tensors or {})}
        write_gguf(path, own | (metadata or {}), {k: t for k, t in arrays.items() if t is not None})

    return spoil


def _of(name):
    return lambda path: converted_pair(name, path.parent)[1].replace(path)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-900]), "cut short"),
        (_of("qwen3_vl"), "belongs to another model: it is for qwen3vl"),
        (_spoiled({}, {"mm.model.fc.weight": np.ones((96, 192), "f2")}), "96 wide, not 64"),
        (_spoiled({"clip.projector_type": "resampler"}), "projector type 'resampler'"),
        (_spoiled({"clip.vision.novel": 3}), r"clip\.vision\.novel = 3"),
        (_spoiled({"clip.vision.patch_size": 5}), "patch_size = 5"),
        (_spoiled({}, {"v.novel.weight": np.ones(4, "f4")}), r"novel\.weight"),
        (_spoiled({}, {"v.pre_ln.weight": np.ones(48, "f4")}), "no place for"),
        (_spoiled({}, {"v.blk.1.attn_k.bias": None}), r"no tensor .*1\.self_attn\.k_proj\.bias"),
        (_spoiled({}, {"v.post_ln.bias": np.full(48, np.nan, "f4")}), "not finite"),
    ],
)
def test_a_file_that_cannot_be_used_leaves_text_as_it_was(tmp_path, spoil, words):
    model, mmproj = converted_pair("idefics3", tmp_path)
    with qiln.LLM(model, **EXACT) as llm:
        want = llm.logits(PROMPT)
    spoil(mmproj)
    with qiln.LLM(model, **EXACT) as llm:
        assert np.array_equal(llm.logits(PROMPT), want)
        with pytest.raises(QilnError, match=f"{mmproj.name}.*{words}"):
            llm.logits(QUESTION)


@pytest.fixture
def published(server, tmp_path):
    (folder := tmp_path / "repository").mkdir()
    converted_pair("idefics3", folder)[1].rename(folder / "mmproj-F16.gguf")
    (folder / "mmproj-Q8_0.gguf").write_text("unwanted")
    server.publish("owner/m", folder)


def test_one_file_is_downloaded_and_the_pair_starts_warm(server, published):
    package = qiln.compile("owner/m", weights="exact", ctx_len=256)
    assert server.downloads == ["idefics3.gguf", "mmproj-F16.gguf"]
    server.requests.clear()
    script = "import qiln, sys; p = qiln.compile('owner/m', weights='exact', ctx_len=256)"
    command = [sys.executable, "-c", f"{script}; print(p, *sys.modules)"]
    found, *modules = subprocess.check_output(command, text=True).split()
    assert found == str(package) and server.requests == []
    assert not {"gguf", "huggingface_hub", "qiln.models", "PIL"} & set(modules)


def test_offline_a_model_does_without_it_until_it_can_be_had(published, tmp_path, monkeypatch):
    from qiln.checkpoint.hub import locate

    locate("owner/m", ["idefics3.gguf"])
    with monkeypatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        assert reason("owner/m") == "mmproj-F16.gguf could not be downloaded"
    assert not reason("owner/m")
