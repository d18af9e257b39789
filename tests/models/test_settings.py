"""Each setting that changes a family's maths, against transformers on every target."""

from typing import get_args

import pytest

from qiln.models.spec import Activation
from tests.models.editing import edit_config
from tests.models.stepping import IDS, TARGETS, assert_matches_everywhere, open_model
from tests.support.checkpoints import tiny_checkpoint, tiny_model
from tests.support.oracle import assert_logits_differ, logit_error, model_logits, reference_logits

SLIDING, FULL = "sliding_attention", "full_attention"
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 8}
FALCON_40B = {"new_decoder_architecture": True, "num_kv_heads": 2}
FALCON_RW = {"multi_query": False, "parallel_attn": False, "bias": True}


def case(family, beside=None, **setting):
    """`setting` is under test. The model also has the settings `beside`, with it and without."""
    name = "-".join([family, *(f"{key}={value}" for key, value in setting.items())])
    return pytest.param(family, beside or {}, setting, id=name)


SETTINGS = [
    case("llama", attention_bias=True, mlp_bias=True),
    case("llama", tie_word_embeddings=True),
    case("llama", head_dim=24),
    case("llama", num_key_value_heads=1),
    case("llama", num_key_value_heads=None),
    case("llama", hidden_size=40, intermediate_size=50, vocab_size=301),
    case("llama", rms_norm_eps=0.1),
    case("mistral", sliding_window=8),
    case("mistral", head_dim=32, sliding_window=None),
    case("mixtral", sliding_window=8),
    case("mixtral", num_experts_per_tok=1),
    case("mixtral", num_local_experts=5, num_experts_per_tok=3),
    case("mixtral", hidden_act="gelu"),
    case("granite", embedding_multiplier=1),
    case("granite", residual_multiplier=1),
    case("granite", attention_multiplier=0.05),
    case("granite", logits_scaling=8),
    case("granite", attention_bias=True, mlp_bias=True, tie_word_embeddings=True),
    case("granite_swa", layer_rope_theta=[0, 50.0]),
    case("granitemoe_swa", shared_intermediate_size=32, attention_bias=True),
    case("glm4_moe", use_qk_norm=True, attention_bias=True, head_dim=32),
    case("glm4_moe", {"n_routed_experts": 8}, n_group=4, topk_group=1, norm_topk_prob=False),
    case("glm4_moe", first_k_dense_replace=0, n_shared_experts=2, routed_scaling_factor=2.5),
    case("minicpm5_moe", mlp_layer_types=["sparse", "dense"], attention_bias=True),
    case("mellum", mlp_layer_types=["dense", "sparse"], norm_topk_prob=False),
    case("bitnet", attention_bias=True, hidden_act="silu"),
    case("olmo2", attention_bias=True, num_key_value_heads=4),
    case("qwen2", {"sliding_window": 8, "max_window_layers": 1}, use_sliding_window=True),
    case("qwen2", QWEN_WINDOW, layer_types=[SLIDING, FULL]),
    case("qwen2", tie_word_embeddings=True),
    case("qwen3", QWEN_WINDOW, max_window_layers=0),
    case("qwen3", attention_bias=True, tie_word_embeddings=True),
    case("qwen3_moe", norm_topk_prob=True),
    case("qwen3_moe", mlp_only_layers=[1]),
    case("qwen3_moe", decoder_sparse_step=2),
    case("qwen3_moe", {"sliding_window": 8}, use_sliding_window=True),
    case("qwen3_moe", attention_bias=True, head_dim=32),
    case("gemma", attention_bias=True, num_key_value_heads=1, tie_word_embeddings=False),
    case("gemma2", attn_logit_softcapping=None),
    case("gemma2", final_logit_softcapping=None),
    case("gemma2", query_pre_attn_scalar=4),
    case("gemma2", layer_types=[FULL, SLIDING]),
    case("gemma2", hidden_activation="silu", attention_bias=True),
    case("gemma3_text", final_logit_softcapping=4.0),
    case("gemma3_text", {"layer_types": None}, sliding_window_pattern=2),
    case("gemma3_text", attention_bias=True, num_key_value_heads=1),
    case("phi", qk_layernorm=True),
    case("phi", num_key_value_heads=4, tie_word_embeddings=True),
    case("phi3", sliding_window=8),
    case("phi3", num_key_value_heads=4, head_dim=32, tie_word_embeddings=True),
    case("starcoder2", sliding_window=8),
    case("starcoder2", use_bias=False, tie_word_embeddings=False),
    case("starcoder2", norm_epsilon=0.1),
    case("falcon", multi_query=False),
    case("falcon", parallel_attn=False),
    case("falcon", **FALCON_40B),
    case("falcon", FALCON_40B, num_ln_in_parallel_attn=1),
    case("falcon", bias=True, ffn_hidden_size=80, activation="relu", tie_word_embeddings=False),
    case("falcon", FALCON_RW, alibi=True),
    case("falcon", {"hidden_size": 96, "num_attention_heads": 12}, alibi=True),
    case("gpt2", scale_attn_weights=False),
    case("gpt2", {"reorder_and_upcast_attn": True}, scale_attn_by_inverse_layer_idx=True),
    case("gpt2", n_inner=80, activation_function="gelu", tie_word_embeddings=False),
    case("gpt2", layer_norm_epsilon=0.1),
    case("gpt_bigcode", multi_query=False),
    case("gpt_bigcode", scale_attn_weights=False),
    case("gptj", rotary_dim=16),
    case("gptj", n_inner=80, tie_word_embeddings=True),
    case("codegen", n_head=4, rotary_dim=20),
    case("gpt_neox", use_parallel_residual=False),
    case("gpt_neox", attention_bias=False, hidden_act="gelu_fast", tie_word_embeddings=True),
    case("mpt", attn_config={"clip_qkv": 1.0}),
    case("mpt", attn_config={"softmax_scale": 0.1}),
    case("mpt", d_model=96, n_heads=6, tie_word_embeddings=False),
    case("opt", do_layer_norm_before=False, word_embed_proj_dim=32),
    case("opt", _remove_final_layer_norm=True),
    case("opt", enable_bias=False, layer_norm_elementwise_affine=False, activation_function="gelu"),
]


@pytest.mark.parametrize(
    "targets", [TARGETS, pytest.param(["qaic"], marks=pytest.mark.slow)], ids=["hosts", "qaic"]
)
@pytest.mark.parametrize(("family", "beside", "setting"), SETTINGS)
@pytest.mark.usefixtures("qaic_sdk")
def test_a_setting_matches_transformers(tmp_path, family, beside, setting, targets):
    folder = tiny_checkpoint(tmp_path, family, tokenizer=False, **{**beside, **setting})
    want = reference_logits(folder, IDS[:26])
    without = model_logits(tiny_model(family, **beside), IDS[:26])
    assert_logits_differ(without, want[:, : without.shape[1]])
    assert_matches_everywhere(folder, want, targets=targets)


@pytest.mark.parametrize("kind", get_args(Activation))
def test_an_activation_is_the_very_function_and_not_a_near_one(tmp_path, kind):
    """The two forms of GELU are too alike for the usual tolerance to tell them apart."""
    name = {"gelu_tanh": "gelu_new"}.get(kind, kind)
    folder = tiny_checkpoint(tmp_path, tokenizer=False, hidden_act=name)
    want = reference_logits(folder, IDS[:12])
    for target in TARGETS:
        with open_model(folder, target) as llm:
            assert logit_error(llm.logits(IDS[:12]), want) < 2e-5


# Settings that transformers works out as it saves, and that published files leave to the reader.
@pytest.mark.parametrize(
    ("family", "dropped", "setting"),
    [
        ("gemma2", "layer_types", {}),
        ("gemma3_text", "layer_types", {"sliding_window_pattern": 1}),
        ("qwen2", "layer_types", {**QWEN_WINDOW, "max_window_layers": 1}),
        ("qwen2", "layer_types", {"sliding_window": 8, "max_window_layers": 0}),
        ("mistral", "", {"sliding_window": 8, "layer_types": [FULL, SLIDING]}),
        ("qwen3_moe", "num_local_experts", {"num_experts": 4}),
        ("falcon", "hidden_size", {"n_embed": 64}),
    ],
)
def test_a_published_spelling_matches_transformers(tmp_path, family, dropped, setting):
    folder = edit_config(tiny_checkpoint(tmp_path, family, tokenizer=False), dropped, **setting)
    assert_matches_everywhere(folder, reference_logits(folder, IDS[:26]))
