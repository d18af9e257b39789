"""What is refused from config.json alone, and settings too fine to see in logits."""

import re
from pathlib import Path

import pytest

from qiln.errors import CheckpointError, UnsupportedError
from qiln.models import FAMILIES, WRAPPERS, translate
from qiln.models.encoder_decoders import ENCODER_DECODERS
from qiln.models.parts import ACTIVATIONS

CUSTOM = {"AutoModelForCausalLM": "modeling_custom.CustomForCausalLM"}
LINEAR = {"rope_type": "linear", "factor": 2}


def spec_of(family, **settings):
    return translate({"model_type": family, **settings}).spec


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("mamba", {}, "'mamba' is not supported; the families are bart, .*codegen"),
        ("lama", {}, "nearest supported family is 'llama'"),
        ("gemma3n", {}, "nearest supported family is 'gemma3'"),
        ("RefinedWebModel", {"auto_map": CUSTOM}, "remote code; .*family is 'falcon'"),
        ("llama", {"auto_map": CUSTOM}, "remote code.*CustomForCausalLM"),
        ("phi3", {"auto_map": CUSTOM}, "remote code"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "awq.*; Qiln reads gptq"),
        ("llama", {"quantization": {"bits": 4}}, "already quantised"),
        ("llama", {"architectures": ["LlamaForTokenClassification"]}, "architectures"),
        ("llama", {"is_causal": False}, "is_causal = false"),
        ("llama", {"hidden_act": "mish"}, "hidden_act = 'mish'.*supported: silu"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("qwen2", {"rope_scaling": {"type": "mrope"}}, "rope_scaling.type = 'mrope'"),
        ("llama", {"rope_parameters": {**LINEAR, "alpha": 2}}, "rope_parameters.alpha = 2"),
        ("llama", {"rope_scaling": LINEAR, "rope_parameters": {"rope_theta": 5e5}}, "undo rope_th"),
        ("qwen3", {"layer_types": ["linear_attention"] * 32}, "layer_types"),
        ("gemma", {"hidden_activation": "silu"}, "hidden_activation"),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3_text", {"rope_scaling": {"type": "linear", "factor": 8}}, '"rope_type"'),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gpt2", {"pruned_heads": {"0": [1]}}, "pruned_heads"),
        ("mpt", {"attn_config": {"qk_ln": True}}, "attn_config.qk_ln = true"),
        ("mpt", {"attn_config": {"alibi": False}}, "attn_config.alibi = false"),
        ("mpt", {"attn_config": {"alibi_bias_max": 16}}, "alibi_bias_max = 16.*must be 8"),
        ("mpt", {"attn_config": {"prefix_lm": True}}, "prefix_lm"),
        ("mpt", {"logit_scale": "inv_sqrt_d_model"}, "logit_scale"),
        ("mpt", {"no_bias": False}, "no_bias"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(family, settings, message):
    with pytest.raises(UnsupportedError, match=message) as refusal:
        spec_of(family, **settings)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        (None, {}, "model_type = null"),
        ("llama", {"hidden_size": "4096"}, "hidden_size = '4096'.*whole number"),
        ("llama", {"num_hidden_layers": 10**9}, "num_hidden_layers.*from 1 to 1024"),
        ("llama", {"num_key_value_heads": 5}, "num_key_value_heads = 5.*divisor of the 32 heads"),
        ("llama", {"rms_norm_eps": float("nan")}, "rms_norm_eps = nan"),
        ("llama", {"tie_word_embeddings": "false"}, "true or false"),
        ("llama", {"head_dim": 15}, "rotate 15 of a head's 15 columns"),
        ("llama", {"rope_scaling": {"type": "linear"}}, "rope_scaling.factor = null"),
        ("phi3", {"rope_scaling": {"type": "su", "short_factor": [1]}}, "list of 48 positive"),
        ("gpt2", {"n_embd": 100}, "n_embd = 100.*multiple of the 12 heads"),
        ("mixtral", {"num_experts_per_tok": 9}, "from 1 to 8"),
        ("gemma2", {"layer_types": ["full_attention"]}, "each of the 26 layers"),
        ("qwen2", {"layer_types": ["sliding_attention"] * 32}, "use_sliding_window"),
        ("falcon", {"new_decoder_architecture": True, "parallel_attn": False}, "parallel_attn"),
    ],
)
def test_a_value_that_no_model_can_have_is_named(family, settings, message):
    with pytest.raises(CheckpointError, match=message):
        spec_of(family, **settings)


@pytest.mark.parametrize(
    ("family", "target"),
    [
        ("phi3", "modeling_phi3.Phi3ForCausalLM"),
        ("qwen2", "modeling_qwen.Qwen2ForCausalLM"),
        ("gpt2", "modeling.GPT2LMHeadModel"),
        ("mpt", "modeling_mpt.MPTForCausalLM"),
        ("falcon", "tiiuae/falcon-7b--modeling_falcon.FalconForCausalLM"),
    ],
)
def test_code_that_has_since_moved_into_transformers_is_no_obstacle(family, target):
    assert spec_of(family, auto_map={"AutoModelForCausalLM": target}) == spec_of(family)


def test_the_first_gemma_releases_mean_the_tanh_form_of_gelu():
    assert spec_of("gemma", hidden_act="gelu").layers[0].mlp.activation == "gelu_tanh"


def test_the_common_name_of_a_size_wins_over_the_familys_own():
    assert len(spec_of("gpt2", n_layer=12, num_hidden_layers=1).layers) == 1


@pytest.mark.parametrize(("name", "kind"), ACTIVATIONS.items())
def test_activations_of_one_kind_are_one_function_in_transformers(name, kind):
    import torch
    from transformers.activations import ACT2FN

    x = torch.linspace(-6, 6, 101)
    usual_name = {"gelu_tanh": "gelu_pytorch_tanh"}.get(kind, kind)
    torch.testing.assert_close(ACT2FN[name](x), ACT2FN[usual_name](x), rtol=0, atol=2e-6)


def test_the_manual_lists_every_family():
    manual = (Path(__file__).parents[2] / "docs" / "models.md").read_text(encoding="utf-8")
    assert set(re.findall(r"^\| `(\w+)` \|", manual, re.MULTILINE)) == {
        "model_type",
        *FAMILIES,
        *WRAPPERS,
        *ENCODER_DECODERS,
    }
