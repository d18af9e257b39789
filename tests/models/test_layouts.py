"""Checkpoints as they are really saved. Every tensor is used, or is named in a refusal."""

import logging
import shutil

import numpy as np
import pytest

from qiln.errors import CheckpointError
from tests.models.editing import edit_config, edit_tensors, read_config
from tests.models.stepping import IDS, assert_steps_match, open_model
from tests.support.checkpoints import tiny_checkpoint, tiny_model
from tests.support.oracle import assert_logits_differ, model_logits, reference_logits

EMBEDDING = "model.embed_tokens.weight"


def assert_runs_as(model, want, **options):
    with open_model(model, **options) as llm:
        assert_steps_match(llm, want)
        return llm.info


def assert_matches(folder):
    return assert_runs_as(folder, reference_logits(folder, IDS[:24]))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "mixtral"])
def test_half_precision_weights_match(tmp_path, family, dtype):
    assert assert_matches(tiny_checkpoint(tmp_path, family, dtype=dtype)).weight_type == dtype


def test_sharded_weights_match(tmp_path):
    model = tiny_model(head_dim=24)
    model.save_pretrained(tmp_path, max_shard_size="100kB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert assert_matches(tmp_path).parameters == model.num_parameters()


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "falcon"])
def test_a_config_that_leaves_out_every_default_matches(tmp_path, family):
    from transformers import AutoConfig

    folder = tiny_checkpoint(tmp_path, family)
    defaults, config = AutoConfig.for_model(family).to_dict(), read_config(folder)
    implied = [key for key in config if key != "model_type" and config[key] == defaults.get(key)]
    assert len(implied) > 5
    assert_matches(edit_config(folder, *implied))


@pytest.mark.parametrize(
    ("family", "prefix", "buffers"),
    [
        ("gpt2", "transformer.", ["h.0.attn.bias", "h.1.attn.masked_bias"]),
        ("opt", "model.", []),
        ("llama", "", ["model.layers.1.self_attn.rotary_emb.inv_freq"]),
        ("gpt_neox", "", ["gpt_neox.layers.0.attention.masked_bias"]),
        ("codegen", "", ["transformer.h.0.attn.causal_mask"]),
    ],
)
def test_old_key_prefixes_and_saved_buffers_change_nothing(tmp_path, family, prefix, buffers):
    def as_of_old(tensors):
        renamed = {key.removeprefix(prefix): value for key, value in tensors.items()}
        return renamed | dict.fromkeys(buffers, np.ones(4, np.float32))

    folder = tiny_checkpoint(tmp_path, family)
    want = reference_logits(folder, IDS[:24])
    assert_runs_as(edit_tensors(folder, as_of_old), want)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "gpt_neox"])
def test_weights_saved_under_their_names_in_memory_match(tmp_path, family):
    model = tiny_model(family)
    model.save_pretrained(tmp_path, save_original_format=False)
    assert_runs_as(tmp_path, model_logits(model, IDS[:24]))


@pytest.mark.parametrize("kept", [(EMBEDDING,), ("lm_head.weight",), (EMBEDDING, "lm_head.weight")])
def test_tied_weights_count_once_whichever_of_them_were_saved(tmp_path, kept):
    def keep(tensors):
        return dict.fromkeys(kept, tensors.pop(EMBEDDING)) | tensors

    model = tiny_model(tie_word_embeddings=True)
    model.save_pretrained(tmp_path)
    info = assert_runs_as(edit_tensors(tmp_path, keep), model_logits(model, IDS[:24]))
    assert info.parameters == model.num_parameters()


def test_a_head_of_its_own_is_used_even_if_the_config_says_tied(tmp_path, tiny_llama, caplog):
    folder = edit_config(shutil.copytree(tiny_llama, tmp_path / "m"), tie_word_embeddings=True)
    with caplog.at_level(logging.INFO, "qiln"):
        assert_runs_as(folder, reference_logits(tiny_llama, IDS[:24]))
    assert "lm_head.weight differs from the embedding" in caplog.text


def test_an_override_can_drop_layers(tmp_path):
    model = tiny_model("gemma2", num_hidden_layers=3)
    model.save_pretrained(tmp_path)
    whole = model_logits(model, IDS[:24])
    del model.model.layers[1:]
    want = model_logits(model, IDS[:24])
    assert_logits_differ(want, whole)
    assert_runs_as(tmp_path, want, config_overrides={"num_hidden_layers": 1})


def without(key):
    return lambda tensors: {name: value for name, value in tensors.items() if name != key}


def with_ones(key):
    return lambda tensors: {**tensors, key: np.ones(64, np.float32)}


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        (without("model.layers.1.mlp.up_proj.weight"), {}, "no tensor model.layers.1.mlp.up_proj"),
        (without("lm_head.weight"), {}, "no tensor lm_head.weight"),
        (with_ones("model.layers.0.self_attn.q_proj.bias"), {}, "no place for.*q_proj.bias"),
        (with_ones("score.weight"), {}, "no place for: score.weight"),
        (with_ones("norm.weight"), {}, "no place for: norm.weight"),
        (dict, {"num_hidden_layers": 1}, r"no place for: model.layers.1.* and 6 more"),
        (dict, {"mlp_bias": True}, "no tensor model.layers.0.mlp.gate_proj.bias"),
        (dict, {"vocab_size": 301}, r"embed_tokens.weight .*\[300, 64\].*\[301, 64\]"),
        (dict, {"num_key_value_heads": 4}, r"k_proj.weight .*\[32, 64\].*\[64, 64\]"),
    ],
)
def test_weights_that_do_not_fit_are_named(tmp_path, tiny_llama, change, settings, message):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    with pytest.raises(CheckpointError, match=message):
        open_model(edit_config(edit_tensors(folder, change), **settings))
