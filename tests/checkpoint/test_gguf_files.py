"""Finding GGUF files, and what happens when they are not what they should be."""

import struct
import subprocess
import sys
import tracemalloc

import gguf
import numpy as np
import pytest
import torch

import qiln
from qiln.checkpoint.gguf.choosing import chosen_files
from qiln.checkpoint.gguf.reading import read_gguf
from qiln.checkpoint.hub import Hub
from qiln.errors import CheckpointError, UnsupportedError
from qiln.pipeline import content_key
from tests.fixtures.make_gguf_fixtures import YARN, coarsen
from tests.support.checkpoints import tiny_model
from tests.support.gguf_files import PROMPT, converted, read_parts, write_gguf
from tests.support.oracle import TOLERANCE, logit_error, model_logits

EXACT = {"weights": "exact", "kv": "float32", "ctx_len": 64}
OFFERED = (
    "README.md",
    "m-7b.Q4_K_M.gguf",
    "m-7b-Q4_K.gguf",
    "m-7b-UD-Q4_K_XL.gguf",
    "m-7b-IQ4_XS.gguf",
    "m-7b-f16.gguf",
    "m-7b-bf16.gguf",
    "mmproj-m-7b-f16.gguf",
    "Q8_0/m-7b-Q8_0-00001-of-00002.gguf",
    "Q8_0/m-7b-Q8_0-00002-of-00002.gguf",
)


@pytest.fixture
def parts(tmp_path):
    return read_parts(converted("llama", tmp_path))


def logits_of(model, **options):
    with qiln.LLM(model, **EXACT, **options) as llm:
        return llm.logits(PROMPT)


@pytest.mark.parametrize(
    ("selection", "places"),
    [
        ("Q4_K_M", [1]),
        ("q4_k", [2]),
        ("Q4_K_XL", [3]),
        ("F16", [5]),
        ("Q8_0", [8, 9]),
        (OFFERED[9], [8, 9]),
    ],
)
def test_a_selection_names_one_model(selection, places):
    assert chosen_files(OFFERED, selection, "o/m") == [OFFERED[place] for place in places]


@pytest.mark.parametrize("selection", [None, "Q4_XS", "K_M", "Q5_K_M"])
def test_any_other_selection_gets_the_choices(selection):
    with pytest.raises(CheckpointError, match=r"write o/m:CHOICE, with one of .*Q4_K_M"):
        chosen_files(OFFERED, selection, "o/m")


@pytest.mark.parametrize(
    "sidecar",
    ["dflash-m-Q8_0", "eagle3-m-Q8_0", "mtp-m-Q8_0", "MTP/m-MTP-Q8_0", "m-f16.imatrix", "._m-Q8_0"],
)
def test_a_sidecar_is_never_taken_for_the_model(sidecar):
    offered = ["m-Q4_K_M.gguf", f"{sidecar}.gguf"]
    assert chosen_files(offered, None, "o/m") == offered[:1]
    assert chosen_files(offered, offered[1], "o/m") == offered[1:]
    with pytest.raises(CheckpointError, match=r"no GGUF file for Q8_0; .* one of Q4_K_M$"):
        chosen_files(offered, "Q8_0", "o/m")


@pytest.mark.parametrize("name", ["m-imatrix-Q4_K_M", "m-MTP-Q4_K_M", "Eagle3-7B-Q4_K_M"])
def test_no_model_is_hidden_for_its_name(name):
    offered = [f"{name}.gguf", "imatrix.gguf", "mmproj-Q4_K_M.gguf"]
    assert (
        chosen_files(offered, "Q4_K_M", "o/m") == chosen_files(offered, None, "o/m") == offered[:1]
    )


@pytest.mark.parametrize("kind", ["yarn", "linear", "none"])
def test_attn_factor_multiplies_the_scale_of_rope(tmp_path, kind):
    """As in llama.cpp, it comes on top of YaRN's own."""
    metadata, tensors = read_parts(converted("qwen2", tmp_path))
    metadata |= {"qwen2.rope.scaling.type": kind, "qwen2.rope.scaling.attn_factor": 1.5}
    rope = {**YARN, "rope_type": kind} if kind != "none" else {"rope_theta": YARN["rope_theta"]}
    coarsen(model := tiny_model("qwen2", rope_parameters=rope))
    without = model_logits(model, PROMPT)
    model.model.rotary_emb.attention_scaling *= 1.5
    got = logits_of(write_gguf(tmp_path / "m.gguf", metadata, tensors))
    assert logit_error(got, model_logits(model, PROMPT)) <= TOLERANCE < logit_error(got, without)


@pytest.mark.parametrize("kind", ["Q4_0", "Q5_1", "Q8_0"])
def test_a_quantised_file_has_the_logits_of_its_expanded_weights(tmp_path, kind):
    """Qwen 3 has no permutations, so the library's names and arithmetic give the reference."""
    metadata, tensors = read_parts(converted("qwen3", tmp_path))
    kind, model, rng = (
        gguf.GGMLQuantizationType[kind],
        tiny_model("qwen3"),
        np.random.default_rng(0),
    )
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 2)
    for key, weight in model.state_dict().items():
        name = names.get_name(key, try_suffixes=(".weight",))
        values = tensors[name].astype(np.float32)
        if values.ndim == 2:
            values *= rng.uniform(0.5, 1.5, values.shape).astype(np.float32)
            tensors[name] = gguf.quantize(values, kind), kind
            values = gguf.dequantize(*tensors[name])
        weight.copy_(torch.from_numpy(values))
    path = write_gguf(tmp_path / "quantised.gguf", metadata, tensors)
    assert logit_error(logits_of(path), model_logits(model, PROMPT)) <= TOLERANCE
    exported, halves = qiln.export(path).parent / "model.onnx.data", tmp_path / "qwen3.gguf"
    assert exported.stat().st_size < 0.8 * halves.stat().st_size


def test_split_files_and_files_without_a_suffix_run(tmp_path, parts):
    whole = (tmp_path / "llama.gguf").rename(tmp_path / "sha256-0123")
    write_gguf(tmp_path / "m-F16.gguf", *parts, split_max_tensors=15)
    first, second, third = sorted(tmp_path.glob("*.gguf"))
    want = logits_of(whole)
    for name in (first, second, tmp_path, f"{tmp_path}:f16"):
        assert np.array_equal(logits_of(name), want)
    second.write_bytes(third.read_bytes())
    with pytest.raises(CheckpointError, match=f"{second.name} does not hold the part"):
        qiln.export(first)
    third.unlink()
    with pytest.raises(CheckpointError, match=f"incomplete: it lacks {third.name}"):
        qiln.export(first)
    with pytest.raises(CheckpointError, match="original names"):
        qiln.export(first.rename(tmp_path / "alone.gguf"))


def test_only_the_chosen_file_is_downloaded_and_it_starts_warm(server, tmp_path, parts):
    folder = tmp_path / "repository"
    (folder / "Q8_0").mkdir(parents=True)
    write_gguf(folder / "Q8_0" / "m-Q8_0.gguf", *parts, split_max_tensors=25)
    for name in ("m-Q4_K_M.gguf", "imatrix.gguf", "config.json"):
        (folder / name).write_text("unwanted")
    server.publish("owner/m", folder)
    with pytest.raises(CheckpointError, match="write owner/m:CHOICE, with one of Q8_0, Q4_K_M"):
        qiln.export("owner/m")
    package = qiln.compile("owner/m:q8_0")
    assert server.downloads == [f"Q8_0/m-Q8_0-0000{n}-of-00002.gguf" for n in (1, 2)]
    assert content_key("owner/m:q8_0", Hub()) != content_key("owner/m:Q4_K_M", Hub())
    server.requests.clear()
    script = "import qiln, sys; print(qiln.compile('owner/m:q8_0'), *sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, check=True, text=True
    )
    found, *modules = done.stdout.split()
    assert found == str(package) and server.requests == []
    assert not {"gguf", "huggingface_hub", "qiln.models", "ml_dtypes"} & set(modules)


@pytest.mark.parametrize(
    ("changes", "kind", "words"),
    [
        ({"general.architecture": "rwkv7"}, UnsupportedError, "architecture 'rwkv7'"),
        ({"general.type": "adapter"}, UnsupportedError, "of the type 'adapter'"),
        ({"llama.attention.novel": 3}, UnsupportedError, r"llama\.attention\.novel = 3"),
        ({"llama.attention.causal": False}, UnsupportedError, "causal = False"),
        ({"llama.block_count": 1}, CheckpointError, r"no place for: model\.layers\.1"),
        ({"llama.block_count": 2**30}, CheckpointError, "block_count"),
        ({"llama.feed_forward_length": 64}, CheckpointError, "GGUF header calls for"),
        ({"llama.embedding_length": "wide"}, CheckpointError, "embedding_length = 'wide'"),
    ],
)
def test_settings_that_do_not_fit_are_named(tmp_path, parts, changes, kind, words):
    metadata, tensors = parts
    with pytest.raises(kind, match=words):
        qiln.export(write_gguf(tmp_path / "changed.gguf", {**metadata, **changes}, tensors))


def test_an_unknown_tensor_is_named_and_draft_layers_are_left_out(tmp_path, parts, capsys):
    metadata, tensors = parts
    tensors["blk.2.nextn.enorm.weight"] = tensors["output_norm.weight"]
    with pytest.raises(UnsupportedError, match=r"blk\.2\.nextn"):
        qiln.export(write_gguf(tmp_path / "a.gguf", metadata, tensors))
    metadata.update({"llama.block_count": 3, "llama.nextn_predict_layers": 1})
    drafting = write_gguf(tmp_path / "b.gguf", metadata, tensors)
    assert np.array_equal(logits_of(drafting), logits_of(tmp_path / "llama.gguf"))
    assert "passing over 1 tensors" in capsys.readouterr().err


def test_a_file_that_is_cut_short_anywhere_is_refused(tmp_path):
    data = converted("llama", tmp_path).read_bytes()
    for length in (0, 3, 20, 30, 500, 2000, 5000, len(data) // 2, len(data) - 40):
        (path := tmp_path / f"{length}.gguf").write_bytes(data[:length])
        with pytest.raises(CheckpointError, match=r"cut short|not a GGUF file"):
            qiln.export(path)


@pytest.mark.parametrize(
    "rest",
    [
        struct.pack("<QQ", 2**60, 0),
        struct.pack("<QQQ", 0, 1, 2**29),  # a name as long as the file
        struct.pack("<QQQsIIQ", 0, 1, 1, b"k", 9, 8, 2**26),  # that many empty texts
        struct.pack("<QQQsIIQ", 0, 1, 1, b"k", 9, 0, 2**62),
        struct.pack("<QQQsI", 1, 0, 1, b"t", 2**26),  # that many dimensions
    ],
    ids=["tensors", "name", "texts", "numbers", "dimensions"],
)
def test_a_false_length_in_a_large_file_takes_little_memory(tmp_path, rest):
    with (path := tmp_path / "false.gguf").open("wb") as file:
        file.write(b"GGUF\3\0\0\0" + rest)
        file.truncate(2**30)
    tracemalloc.start()
    try:
        with pytest.raises(CheckpointError, match="damaged") as refusal:
            read_gguf([path])
        assert tracemalloc.get_traced_memory()[1] < 10**6
    finally:
        tracemalloc.stop()
    assert len(str(refusal.value)) < len(str(path)) + 200
