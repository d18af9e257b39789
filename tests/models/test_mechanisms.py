"""The mechanisms of the hybrid and sparse families, against transformers on every target."""

import re

import numpy as np
import pytest

from qiln.errors import RequestError
from tests.models.editing import edit_config, edit_tensors
from tests.models.stepping import (
    IDS,
    TARGETS,
    adapter_on_every_layer,
    assert_matches_everywhere,
    assert_steps_match,
    chunk_of,
    open_model,
    stepped_logits,
)
from tests.models.test_settings import FULL, SLIDING, case
from tests.support.adapters import tiny_adapter
from tests.support.checkpoints import BOS, TINY_CONFIGS, tiny_checkpoint, tiny_model
from tests.support.oracle import (
    assert_logits_differ,
    assert_logits_match,
    model_logits,
    reference_logits,
)

LINEAR = "linear_attention"
LONG_IDS = np.random.default_rng(11).integers(0, BOS, 100).tolist()
GEMMA_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 48,
}
ONLY_RECURRENT = [
    pytest.param("qwen3_5_text", {"layer_types": [LINEAR] * 2}, id="delta_rule"),
    pytest.param("granitemoehybrid", {"layer_types": [LINEAR] * 2}, id="mamba2"),
]


def typed_rope(**full):
    sliding = {"rope_type": "default", "rope_theta": 1e4}
    return {SLIDING: sliding, FULL: {"rope_theta": 100.0, **full}}


YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32}
MINISTRAL_ROPE = TINY_CONFIGS["ministral3"]["rope_parameters"]

SETTINGS = [
    case("qwen3_5_text", linear_num_key_heads=4, linear_conv_kernel_dim=2),
    case("qwen3_5_text", {"layer_types": None}, full_attention_interval=2),
    case("qwen3_5_text", partial_rotary_factor=1.0),
    case("qwen3_5_text", hidden_act="gelu"),
    case("qwen3_5_text", rms_norm_eps=0.1),
    case("qwen3_5_text", attention_bias=True, tie_word_embeddings=True),
    case("qwen3_5_moe_text", num_experts_per_tok=1),
    case("qwen3_next", norm_topk_prob=False, mlp_only_layers=[1]),
    case("qwen4_text", indexer_budget=9, indexer_compress_ratio=3, partial_rotary_factor=0.5),
    case("qwen4_text", hc_count=3, attention_bias=True, output_gate_type="sigmoid"),
    case("qwen4_moe_text", ngram_size=4, ple_embed_dim=48, ple_conv_kernel_size=2),
    case("gemma4_text", num_kv_shared_layers=0),
    case("gemma4_text", hidden_size_per_layer_input=0),
    case("gemma4_text", use_double_wide_mlp=True),
    case("gemma4_text", attention_k_eq_v=True, num_global_key_value_heads=1),
    case("gemma4_text", **GEMMA_EXPERTS),
    case("gemma4_text", final_logit_softcapping=3.0),
    case("gemma4_text", rms_norm_eps=0.1),
    case("gemma4_text", attention_bias=True, hidden_activation="silu", tie_word_embeddings=False),
    case("gemma4_text", sliding_window=3),
    case(
        "gemma4_text",
        rope_parameters=typed_rope(rope_type="proportional", partial_rotary_factor=0.6, factor=2.0),
    ),
    case("gpt_oss", swiglu_limit=7.0),
    case("gpt_oss", swiglu_alpha=1.0),
    case("gpt_oss", layer_types=[FULL, SLIDING]),
    case("gpt_oss", rope_parameters={**YARN, "rope_theta": 100.0, "truncate": False}),
    case("gpt_oss", attention_bias=False, num_experts_per_tok=3),
    case("lfm2", conv_bias=True, conv_L_cache=5),
    case("lfm2", block_auto_adjust_ff_dim=False, tie_embedding=False),
    case("lfm2", block_ff_dim=100, block_ffn_dim_multiplier=1.5),
    case("lfm2", layer_types=["conv", "conv"]),
    case("lfm2_moe", norm_topk_prob=False),
    case("lfm2_moe", routed_scaling_factor=2.5),
    case("lfm2_moe", use_expert_bias=False, num_dense_layers=0),
    case("lfm3", use_sandwich_norm=False),
    case("lfm3", use_attention_gate=False),
    case("lfm3", attention_bias=True, conv_bias=True, sliding_window=3),
    case("lfm3", rope_parameters=typed_rope(rope_type="default")),
    case("granitemoe", attention_bias=True, num_experts_per_tok=3),
    case("granitemoehybrid", position_embedding_type="rope"),
    case("granitemoehybrid", num_local_experts=0),
    case("granitemoehybrid", mamba_n_groups=4, mamba_expand=1, mamba_d_conv=3),
    case("granitemoehybrid", mamba_proj_bias=True, mamba_conv_bias=False),
    case("granitemoehybrid", time_step_limit=[0.5, 0.7]),
    case("nemotron_h", {"n_routed_experts": 8}, n_group=4, topk_group=1),
    case("nemotron_h", norm_topk_prob=False),
    case("nemotron_h", routed_scaling_factor=2.5),
    case("nemotron_h", moe_latent_size=32, mlp_bias=True),
    case("nemotron_h", use_bias=True, n_groups=1, mlp_hidden_act="gelu"),
    case("nemotron_h", time_step_limit=[0.8, float("inf")]),
    case("ministral3", rope_parameters={**MINISTRAL_ROPE, "llama_4_scaling_beta": 0}),
    case("ministral3", sliding_window=8),
    case("smollm3", no_rope_layers=[0, 1]),
    case("smollm3", {"sliding_window": 8}, use_sliding_window=True),
    case("smollm3", attention_bias=True, mlp_bias=True, tie_word_embeddings=False),
    case("olmo3", rope_parameters=typed_rope(**YARN)),
    case("olmo3", sliding_window=3),
]


@pytest.mark.parametrize(("family", "beside", "setting"), SETTINGS)
def test_a_setting_matches_transformers(tmp_path, family, beside, setting):
    folder = tiny_checkpoint(tmp_path, family, tokenizer=False, **{**beside, **setting})
    want = reference_logits(folder, IDS[:26])
    assert_logits_differ(model_logits(tiny_model(family, **beside), IDS[:26]), want)
    assert_matches_everywhere(folder, want)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "beside", "setting"), SETTINGS)
def test_a_setting_matches_peft(tmp_path, family, beside, setting):
    folder = tiny_checkpoint(tmp_path / "base", family, tokenizer=False, **{**beside, **setting})
    adapter = adapter_on_every_layer(folder, tmp_path / "adapter")
    want = reference_logits(folder, IDS[:26], adapter)
    assert_logits_differ(want, reference_logits(folder, IDS[:26]))
    for target in TARGETS:
        with open_model(folder, target, adapters={"tuned": adapter}) as llm:
            assert_steps_match(llm, want, adapter=1)


@pytest.mark.parametrize(
    ("family", "settings", "tensor", "neutral"),
    [
        ("qwen3_5_text", {}, "A_log", 5),  # a state that is forgotten at once
        ("qwen3_5_text", {}, "A_log", -20),  # one that never fades
        ("qwen3_5_text", {}, "in_proj_b.weight", 0),
        ("qwen3_5_moe_text", {}, "shared_expert_gate.weight", 0),
        ("gemma4_text", {}, "layer_scalar", 1),
        ("gemma4_text", {}, "embed_tokens_per_layer.weight", 0),
        ("gemma4_text", {}, "per_layer_model_projection.weight", 0),
        ("gemma4_text", GEMMA_EXPERTS, "per_expert_scale", 1),
        ("gemma4_text", GEMMA_EXPERTS, "router.scale", 1),
        ("gpt_oss", {}, "sinks", -100),
        ("gpt_oss", {}, "router.bias", 0),
        ("gpt_oss", {}, "gate_up_proj_bias", 0),
        ("gpt_oss", {}, "down_proj_bias", 0),
        ("lfm2_moe", {}, "expert_bias", 0),
        ("lfm3", {}, "g_proj.weight", 0),
        ("granitemoehybrid", {}, "A_log", 5),
        ("granitemoehybrid", {}, "D", 0),
        ("granitemoehybrid", {}, "dt_bias", 0),
        ("granitemoehybrid", {}, "conv1d.bias", 0),
        ("granitemoehybrid", {}, "shared_mlp.output_linear.weight", 0),
        ("nemotron_h", {}, "e_score_correction_bias", 0),
    ],
)
def test_the_tiny_models_show_each_mechanism(family, settings, tensor, neutral):
    """Otherwise they would match transformers with that mechanism left out."""
    model = tiny_model(family, **settings)
    before = model_logits(model, IDS[:26])
    for name, values in model.state_dict().items():
        if name.endswith(f".{tensor}"):
            values.fill_(neutral)
    assert_logits_differ(model_logits(model, IDS[:26]), before)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *ONLY_RECURRENT,
        ("nemotron_h", {"hybrid_override_pattern": "M-ME"}),
        *((family, {}) for family in ("qwen3_5_moe_text", "gemma4_text", "gpt_oss", "lfm3")),
    ],
)
def test_a_token_64_positions_back_still_counts(tmp_path, family, settings):
    folder = tiny_checkpoint(tmp_path, family, tokenizer=False, **settings)
    want = reference_logits(folder, LONG_IDS)
    changed = [*LONG_IDS[:20], BOS, *LONG_IDS[21:]]
    assert_logits_differ(reference_logits(folder, changed)[84:], want[84:])
    for target in TARGETS:
        with open_model(folder, target, ctx_len=100, prefill_chunk=32) as llm:
            got = stepped_logits(llm.runner, LONG_IDS, prompt=83, chunk=32)
        assert_logits_match(list(got.values()), want[list(got)])


@pytest.mark.parametrize("target", ["onnxruntime", "torch"])
@pytest.mark.parametrize("slots", [True, False], ids=["slots", "plain"])
@pytest.mark.parametrize("family", ["qwen3_5_text", "nemotron_h"])
def test_a_slots_state_outlasts_padding_and_is_gone_for_its_next_sequence(
    tmp_path, family, slots, target
):
    folder = tiny_checkpoint(tmp_path, family, tokenizer=False)
    one, other = IDS[:14], IDS[20:32]
    want_one, want_other = reference_logits(folder, one), reference_logits(folder, other)
    with open_model(folder, target, continuous_batching=slots) as llm:
        runner = llm.runner

        def step(*pieces):
            return runner.step([chunk_of(runner, *piece) for piece in pieces]).logits

        step((0, other[:9], 0), (1, one[:2], 0))
        assert_logits_match(step((0, one[:3], 0)), want_one[2:3])  # slot 1 is idle meanwhile
        assert_logits_match(step((0, one[3:4], 3)), want_one[3:4])
        assert_logits_match(step((0, other, 0), (1, one[2:], 2)), [want_other[-1], want_one[-1]])
        with pytest.raises(RequestError, match="state is not that of position 13"):
            step((1, one[13:], 13))


@pytest.mark.parametrize("family", ["qwen3_5_text", "nemotron_h", "gemma4_text", "gpt_oss"])
def test_the_cacheless_graph_matches_behind_its_padding(tmp_path, family):
    from qiln import export

    folder = tiny_checkpoint(tmp_path, family, tokenizer=False)
    want, graph = reference_logits(folder, IDS[:12]), export(folder, kv_cache=False)
    for target in ("onnxruntime", "torch"):
        with open_model(graph, target, ctx_len=16, prefill_chunk=16) as llm:
            assert_steps_match(llm, want, prompt=9)


@pytest.mark.parametrize(
    ("family", "dropped", "setting"),
    [
        ("gemma4_text", "per_layer_config", {"global_head_dim": 32}),
        ("gemma4_text", "", {"layer_types": [SLIDING, FULL, SLIDING, SLIDING]}),
        ("gpt_oss", "rope_parameters", {"rope_theta": 100, "rope_scaling": YARN}),
        ("granitemoehybrid", "", {"layer_types": ["mamba", "attention"]}),
        ("lfm2", "layer_types", {"full_attn_idxs": [1]}),
        ("nemotron_h", "layers_block_type", {"hybrid_override_pattern": "ME*-"}),
        ("olmo3", "rope_parameters", {"rope_theta": 5e5, "rope_scaling": YARN}),
        ("qwen3_5_text", "layer_types", {"full_attention_interval": 2}),
    ],
)
def test_a_published_spelling_matches_transformers(tmp_path, family, dropped, setting):
    folder = edit_config(tiny_checkpoint(tmp_path, family, tokenizer=False), dropped, **setting)
    assert_matches_everywhere(folder, reference_logits(folder, IDS[:26]), targets=["cpu"])


def test_unused_keys_and_values_of_shared_layers_are_passed_over_with_a_notice(tmp_path, capsys):
    folder = tiny_checkpoint(tmp_path, "gemma4_text", tokenizer=False)
    want = reference_logits(folder, IDS[:26])

    def with_unused(tensors):
        used = filter(re.compile(r"layers\.0\.self_attn\.[kv]_").search, tensors)
        return tensors | {name.replace(".0.", ".2."): tensors[name].copy() for name in used}

    assert_matches_everywhere(edit_tensors(folder, with_unused), want, targets=["cpu"])
    assert capsys.readouterr().err.count("Passing over 3 tensors") == 1


@pytest.mark.parametrize(
    ("family", "settings", "targets"),
    [
        ("gemma4_text", {}, {"target_modules": ["embed_tokens_per_layer"]}),
        (
            "gemma4_text",
            GEMMA_EXPERTS,
            {"target_parameters": ["gate_up_proj", "experts.down_proj"]},
        ),
        ("gpt_oss", {}, {"target_parameters": ["gate_up_proj", "down_proj", "router.weight"]}),
        ("granitemoe", {}, {"target_parameters": ["gate_up_proj", "down_proj"]}),
        ("lfm2_moe", {}, {"target_parameters": ["gate_up_proj", "down_proj"]}),
        ("nemotron_h", {}, {"target_parameters": ["experts.up_proj", "experts.down_proj"]}),
        ("qwen3_5_moe_text", {}, {"target_parameters": ["gate_up_proj", "experts.down_proj"]}),
    ],
)
def test_adapters_reach_stacked_experts_and_per_layer_tables(tmp_path, family, settings, targets):
    folder = tiny_checkpoint(tmp_path / "base", family, tokenizer=False, **settings)
    adapter = tiny_adapter(folder, tmp_path / "adapter", **{"target_modules": [], **targets})
    want = reference_logits(folder, IDS[:26], adapter)
    assert_logits_differ(want, reference_logits(folder, IDS[:26]))
    with open_model(folder) as llm:
        llm.load_adapter("tuned", adapter)
        assert_logits_match(llm.logits(IDS[:26], adapter="tuned"), want)
