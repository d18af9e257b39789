"""Half a download is never run as if it were whole."""

import json

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind
from safetensors.numpy import save_file

import qiln
from qiln.checkpoint.gguf.container import read_container
from qiln.checkpoint.weights import read_safetensors
from qiln.errors import CheckpointError
from qiln.tokenizer.tokenizer import load_tokenizer
from tests.support.gguf_files import random_blocks, write_gguf
from tests.support.sentencepiece import train_sentencepiece

TABLE = np.random.default_rng(0).normal(size=(1000, 256)).astype(np.float32)


def blank_end(path, share):
    data = path.read_bytes()
    count = int(share * len(data))
    path.write_bytes(data[:-count] + bytes(count))
    return path


def test_weights_whose_last_quarter_is_zeros(checkpoint):
    blank_end(checkpoint / "model.safetensors", 0.25)
    with pytest.raises(CheckpointError, match=r"model\.safetensors ends in .* of zeros"):
        qiln.LLM(checkpoint)


def test_a_download_that_stopped_near_its_end(tmp_path):
    save_file({"w": TABLE}, tmp_path / "w.safetensors")
    tensors = {"w": (random_blocks(Kind.Q8_0, (200, 512)), Kind.Q8_0)}
    gguf = write_gguf(tmp_path / "w.gguf", {"general.architecture": "llama"}, tensors)
    with pytest.raises(CheckpointError, match="unfinished download"):
        read_safetensors(blank_end(tmp_path / "w.safetensors", 0.0105))
    with pytest.raises(CheckpointError, match="unfinished download"):
        read_container([blank_end(gguf, 0.0525)])


@pytest.mark.parametrize(
    "tensors",
    [
        {"lm_head.weight": np.pad(TABLE, ((0, 64), (0, 0)))},
        {"q.lora_A.weight": TABLE, "q.lora_B.weight": np.zeros_like(TABLE)},
    ],
)
def test_spare_rows_and_untrained_factors_are_whole(tmp_path, tensors):
    save_file(tensors, tmp_path / "w.safetensors")
    assert read_safetensors(tmp_path / "w.safetensors").keys() == tensors.keys()


@pytest.mark.parametrize("kind", ["GPT2Tokenizer", "RobertaTokenizer"])
@pytest.mark.parametrize("kept", ["", "#version: 0.2\n", "#version: 0.2\na b\n", "a b\nab c"])
def test_merges_that_are_cut_short(tmp_path, kind, kept):
    tokens = ["<s>", "</s>", "a", "b", "c", "ab", "abc", "ca"]
    (tmp_path / "vocab.json").write_text(json.dumps({t: n for n, t in enumerate(tokens)}))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": kind}))
    (tmp_path / "merges.txt").write_text("#version: 0.2\na b\nab c\nc a")
    assert load_tokenizer(tmp_path).encode("abcca", add_special=False) == [6, 7]
    (tmp_path / "merges.txt").write_text(kept)
    with pytest.raises(CheckpointError, match=r"merges\.txt is cut short"):
        load_tokenizer(tmp_path)


def test_word_pieces_that_are_cut_short(tmp_path):
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{n}" for n in range(4000))]
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bert", "vocab_size": 4096}))
    (tmp_path / "vocab.txt").write_text("\n".join(pieces))
    assert load_tokenizer(tmp_path).encode("w3999") == [2, 4004, 3]
    for kept in ("\n".join(pieces[:3000]) + "\n", "\n".join(pieces[:3900])):
        (tmp_path / "vocab.txt").write_text(kept)
        with pytest.raises(CheckpointError, match=r"vocab\.txt is cut short"):
            load_tokenizer(tmp_path)


def test_a_sentencepiece_model_that_ends_after_a_piece(tmp_path):
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    train_sentencepiece(tmp_path)
    path = tmp_path / "tokenizer.model"
    pieces = ModelProto.FromString(path.read_bytes()).pieces
    path.write_bytes(ModelProto(pieces=pieces[:-9]).SerializeToString())
    with pytest.raises(CheckpointError, match=r"tokenizer\.model is damaged"):
        load_tokenizer(tmp_path)
