"""Whatever cannot be run as PEFT would run it is refused at load, by name."""

import dataclasses
import warnings

import numpy as np
import pytest

from qiln import LLM
from qiln.adapters import config as adapter_config
from qiln.adapters.reader import AdapterTensors, fetch_adapter, read_adapter
from qiln.errors import AdapterError
from tests.support.adapters import info_of, random_peft_model, tiny_adapter
from tests.support.checkpoints import tiny_checkpoint

QV = ["q_proj", "v_proj"]
A_NAME = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"


def changed(folder, config=(), tensors=()):
    """The adapter in memory, with some settings and tensors replaced; None removes a tensor."""
    saved = fetch_adapter(folder)
    merged = {**saved.tensors, **dict(tensors)}
    kept = {name: values for name, values in merged.items() if values is not None}
    return AdapterTensors({**saved.config, **dict(config)}, kept)


def test_every_setting_of_the_installed_peft_has_been_considered():
    from peft import LoraConfig

    known = adapter_config.HONOURED | adapter_config.HARMLESS | set(adapter_config.REFUSED)
    assert {field.name for field in dataclasses.fields(LoraConfig)} <= known


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"lora_bias": True}, "lora_bias"),
        ({"trainable_token_indices": [3, 4]}, "trainable_token_indices"),
        ({"alora_invocation_tokens": [3, 4]}, "activated LoRA"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"init_lora_weights": "olora"}, "olora"),
    ],
)
def test_features_that_are_lacking_or_that_an_export_cannot_hold(
    tiny_llama, llama_info, tmp_path, settings, named
):
    folder = tiny_adapter(tiny_llama, tmp_path, target_modules=QV, **settings)
    with pytest.raises(AdapterError, match=f"{named}.*merge_and_unload"):
        read_adapter(folder, llama_info)


@pytest.mark.parametrize("bias", ["all", "lora_only"])
def test_an_export_refuses_trained_biases(tiny_gpt2, tmp_path, bias):
    with pytest.raises(AdapterError, match="trained biases"):
        read_adapter(tiny_adapter(tiny_gpt2, tmp_path, bias=bias), info_of(tiny_gpt2))


def test_an_export_refuses_a_trained_bias_on_the_head_alone(tmp_path):
    base = tiny_checkpoint(tmp_path / "base", "phi", tokenizer=False)
    folder = tiny_adapter(base, tmp_path / "adapter", target_modules=["lm_head"])
    name = "base_model.model.lm_head.base_layer.bias"
    trained = changed(folder, tensors={name: fetch_adapter(folder).tensors[name] + 0.01})
    with pytest.raises(AdapterError, match="trained biases"):
        read_adapter(trained, info_of(base))


def test_learned_positions_are_not_adapted(tiny_gpt2, tmp_path):
    folder = tiny_adapter(tiny_gpt2, tmp_path, target_modules=["wpe"])
    with pytest.raises(AdapterError, match=r"transformer\.wpe"):
        read_adapter(folder, info_of(tiny_gpt2))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda model: model.resize_token_embeddings(304, mean_resizing=False), "added vocabulary"),
        (lambda model: model.get_input_embeddings().weight.data[7, 3].add_(1e-4), "differs"),
    ],
)
def test_an_export_refuses_a_changed_embedding_table(
    tiny_llama, llama_info, tmp_path, change, named
):
    model = random_peft_model(tiny_llama, target_modules=QV)
    change(model)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model.save_pretrained(tmp_path, save_embedding_layers=True)
    with pytest.raises(AdapterError, match=named):
        read_adapter(tmp_path, llama_info)


@pytest.mark.parametrize(
    ("other_model", "named"),
    [
        ({"hidden_size": 32}, "takes 32 values .* but this model's takes 64"),
        ({"num_key_value_heads": 4}, "v_proj takes 64 values and gives 64"),
        ({"num_hidden_layers": 3}, r"layers\.2\.self_attn\.q_proj, which this model lacks"),
        ({"num_hidden_layers": 1}, r"targets model\.layers\.1\.self_attn\.q_proj"),
    ],
)
def test_an_adapter_for_another_model_size(llama_info, tmp_path, other_model, named):
    other = tiny_checkpoint(tmp_path / "other", tokenizer=False, **other_model)
    with pytest.raises(AdapterError, match=named):
        read_adapter(tiny_adapter(other, tmp_path / "adapter", target_modules=QV), llama_info)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        *[({key: {"on": 1}}, key) for key in adapter_config.REFUSED],
        ({"peft_type": "IA3"}, "IA3"),
        ({"use_next_years_trick": True}, "use_next_years_trick"),
        ({"peft_version": "0.99.0", "twist": 2}, "twist"),
        ({"use_dora": True}, "disagree on DoRA"),
        ({"lora_bias": True}, "disagree on lora_bias"),
        ({"modules_to_save": ["lm_head"]}, "lm_head, but it has no weights"),
        ({"modules_to_save": ["mlp"]}, "gate_proj, but it has no weights"),
        ({"trainable_token_indices": [3]}, "names 1 tokens"),
        ({"trainable_token_indices": [-1]}, "trainable_token_indices must be"),
        ({"task_type": "SEQ_CLS"}, "no score.weight"),
        ({"r": 8}, "rank 8"),
        ({"r": 0}, "r must be"),
        ({"lora_alpha": float("nan")}, "lora_alpha must be"),
        ({"use_rslora": "false"}, "use_rslora must be"),
        ({"rank_pattern": {"(": 4}}, "rank_pattern must be a valid regular"),
        ({"layers_to_transform": "0"}, "layers_to_transform must be"),
        ({"layers_to_transform": [0]}, "does not target"),
        ({"target_modules": ["q_proj"]}, "v_proj, which its config does not target"),
        ({"target_modules": [*QV, "o_proj"]}, "o_proj, but it has no tensors"),
    ],
)
def test_bad_settings(qv_adapter, llama_info, config, named):
    with pytest.raises(AdapterError, match=named):
        read_adapter(changed(qv_adapter, config), llama_info)


@pytest.mark.parametrize(
    ("tensors", "named"),
    [
        ({A_NAME: None}, "only one of"),
        ({A_NAME: np.full((4, 64), np.nan, "float32")}, "NaN"),
        ({A_NAME: np.full((4, 64), -np.inf, "float16")}, "NaN or infinity"),
        ({A_NAME: np.zeros((4, 64), "int8")}, "int8"),
        ({A_NAME: np.zeros(0, "float32")}, "not a matrix"),
        ({A_NAME: [[0.0]]}, "is a list"),
        ({A_NAME.replace("A.", "A.other."): np.zeros((4, 64), "float32")}, "two lora_A"),
        ({"base_model.model.model.norm.weight": np.ones(64, "float32")}, r"model\.norm\.weight"),
        ({"q_proj.lora_magnitude_vector": np.ones(64, "float32")}, "DoRA"),
    ],
)
def test_bad_tensors(qv_adapter, llama_info, tensors, named):
    with pytest.raises(AdapterError, match=named):
        read_adapter(changed(qv_adapter, tensors=tensors), llama_info)


ENDLESS = r"(?:.|.|.)*(?<=\d\d\d)"


@pytest.mark.parametrize(
    "config",
    [
        {"target_modules": ENDLESS},
        {"exclude_modules": ENDLESS},
        {"rank_pattern": {ENDLESS: 4}},
        {"alpha_pattern": {ENDLESS: 4}},
        {"layers_pattern": ENDLESS, "layers_to_transform": [0, 1]},
    ],
)
def test_a_pattern_that_would_never_finish(qv_adapter, llama_info, monkeypatch, config):
    monkeypatch.setattr(adapter_config, "MATCH_SECONDS", 0.1)
    with pytest.raises(AdapterError, match="regular expressions in its config take over"):
        read_adapter(changed(qv_adapter, config), llama_info)


def test_a_pattern_too_large_to_compile(qv_adapter, llama_info):
    with pytest.raises(AdapterError, match="valid regular expression"):
        read_adapter(changed(qv_adapter, {"target_modules": "(a{999}){999}"}), llama_info)


def test_no_tensors(qv_adapter, llama_info):
    with pytest.raises(AdapterError, match="no LoRA tensors"):
        read_adapter(AdapterTensors(fetch_adapter(qv_adapter).config, {}), llama_info)


def test_names_that_match_nothing_never_give_the_base_model(tiny_llama, qv_adapter):
    saved = fetch_adapter(qv_adapter)
    renamed = {name.replace("layers", "blocks"): values for name, values in saved.tensors.items()}
    with LLM(tiny_llama, threads=1) as llm:
        with pytest.raises(AdapterError, match=r"model\.blocks\.0.*this model lacks"):
            llm.load_adapter("stray", AdapterTensors(saved.config, renamed))
        assert llm.adapters == ()
        with pytest.raises(AdapterError, match="stray"):
            llm.logits([1, 2], adapter="stray")
