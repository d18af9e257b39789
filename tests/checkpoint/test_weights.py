import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from qiln.checkpoint.memory import from_transformers
from qiln.checkpoint.source import Checkpoint
from qiln.checkpoint.weights import INDEX_FILE, read_safetensors
from qiln.errors import CheckpointError, UnsupportedError
from qiln.pipeline import recipe_for
from qiln.tokenizer.tokenizer import load_tokenizer
from tests.support.checkpoints import EOS, tiny_model, tiny_multimodal
from tests.support.files import cut_in_half, edit_json, read_weights


@pytest.fixture
def sharded(tmp_path):
    tiny_model().save_pretrained(tmp_path / "sharded", max_shard_size="100KB")
    return tmp_path / "sharded"


def assert_same(tensors, reference):
    assert tensors.keys() == reference.keys()
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(tensor.as_float32(), reference[name].float().numpy())


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_values_and_types_are_kept(tmp_path, dtype):
    values = {"a": torch.randn(3, 5), "b": torch.randn(7), "scalar": torch.tensor(2.5)}
    values = {name: value.to(getattr(torch, dtype)) for name, value in values.items()}
    save_file(values, tmp_path / "w.safetensors")
    tensors = read_safetensors(tmp_path / "w.safetensors")
    assert_same(tensors, values)
    assert (tensors["a"].dtype, tensors["a"].read().dtype.name) == (dtype, dtype)
    assert not tensors["a"].read().flags.writeable


def test_shards_read_like_one_file(sharded, tiny_llama):
    assert len(list(sharded.glob("*.safetensors"))) > 2
    assert_same(read_weights(sharded), load_file(tiny_llama / "model.safetensors"))


def test_faults_in_shards_are_named(sharded):
    index = json.loads((sharded / INDEX_FILE).read_text())["weight_map"]
    shard = sharded / max(index.values())
    edit_json(sharded / INDEX_FILE, weight_map={**index, "extra.weight": shard.name})
    with pytest.raises(CheckpointError, match=r"lacks extra\.weight"):
        read_weights(sharded)
    edit_json(sharded / INDEX_FILE, weight_map={**index, "x": "../other.safetensors"})
    with pytest.raises(CheckpointError, match="not in its folder"):
        read_weights(sharded)
    edit_json(sharded / INDEX_FILE, weight_map=index)
    cut_in_half(shard)
    with pytest.raises(CheckpointError, match=f"{shard.name} is damaged or cut short"):
        read_weights(sharded)
    shard.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\n")
    with pytest.raises(CheckpointError, match="git lfs pull"):
        read_weights(sharded)
    (sharded / INDEX_FILE).unlink()
    with pytest.raises(CheckpointError, match="has shards, but no"):
        read_weights(sharded)


def test_integer_weights_are_refused_and_saved_masks_are_not(tmp_path):
    path = tmp_path / "w.safetensors"
    save_file({"h.0.attn.bias": torch.ones(4, 4, dtype=torch.bool), "w": torch.ones(2)}, path)
    assert list(read_safetensors(path)) == ["w"]
    save_file({"q_proj.qweight": torch.ones(4, dtype=torch.int32)}, path)
    with pytest.raises(UnsupportedError, match=r"q_proj\.qweight .* int32.*quantization_config"):
        read_safetensors(path)


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_a_model_in_memory_reads_as_it_would_be_saved(tmp_path, family):
    model = tiny_model(family).to(torch.bfloat16)
    model.save_pretrained(tmp_path)
    checkpoint = from_transformers(model)
    assert_same(checkpoint.tensors, load_file(tmp_path / "model.safetensors"))
    before = checkpoint.digest()
    assert from_transformers(model).digest() == before
    next(model.parameters()).data[0, 0] += 1
    assert from_transformers(model).digest() != before


def test_a_head_untied_by_hand_is_kept():
    model = tiny_model("gpt2")
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight * 2)
    checkpoint = from_transformers(model)
    assert "lm_head.weight" in checkpoint.tensors
    assert checkpoint.config["tie_word_embeddings"] is False


@pytest.mark.parametrize(
    ("config", "generation", "want"),
    [
        ({"eos_token_id": 2}, {"eos_token_id": [7, 5, 7]}, (7, 5)),
        ({"eos_token_id": 0}, {}, (0,)),
        ({"eos_token_id": [2, 50256]}, {"eos_token_id": None}, (2,)),
        ({"eos_token_id": None}, {}, ()),
        ({"text_config": {"eos_token_id": EOS}}, {}, (EOS,)),
    ],
)
def test_stop_ids(tiny_llama, config, generation, want):
    assert Checkpoint("m", config, {}, generation, load_tokenizer(tiny_llama)).stop_ids(300) == want


def test_a_stop_id_that_is_text_is_refused():
    with pytest.raises(CheckpointError, match="eos_token_id"):
        Checkpoint("m", {"eos_token_id": "</s>"}, {}).stop_ids(300)


def test_overrides_reach_the_text_model_of_a_wrapper(tmp_path):
    folder = tiny_multimodal(tmp_path / "seeing", "gemma3")
    assert (
        len(recipe_for(folder, config_overrides={"num_hidden_layers": 1}).model.info.main.kv) == 1
    )
