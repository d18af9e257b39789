"""The settings and tensor names of released models, whose weights are too large to test with.

Settings are spelt as in their config.json, less the towers' and those that only training reads.
Tensor names are spelt as on disk, with shapes worked out from those settings.
"""

import numpy as np
import pytest

from qiln.graph.assemble import assemble
from qiln.graph.verify import verify
from qiln.models import translate
from qiln.tensor import Tensor

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"


def settings(text):
    """Reads "key=number" pairs."""
    pairs = (pair.split("=") for pair in text.split())
    return {key: int(value) if value.isdigit() else float(value) for key, value in pairs}


def tensors(prefix, text, layers=None):
    """Reads "name=AxB" pairs. With `layers`, each layer of those has them all."""
    prefixes = [prefix] if layers is None else [f"{prefix}layers.{n}." for n in layers]
    pairs = [pair.split("=") for pair in text.split()]
    return {
        at + name: tuple(map(int, shape.split("x"))) for at in prefixes for name, shape in pairs
    }


def qwen3_5_122b():
    """Its first four layers."""
    text = settings(
        """hidden_size=3072 num_hidden_layers=4 vocab_size=248320 full_attention_interval=4
        head_dim=256 num_attention_heads=32 num_key_value_heads=2 linear_conv_kernel_dim=4
        linear_key_head_dim=128 linear_value_head_dim=128 linear_num_key_heads=16
        linear_num_value_heads=64 max_position_embeddings=262144 moe_intermediate_size=1024
        num_experts=256 num_experts_per_tok=8 shared_expert_intermediate_size=1024
        mtp_num_hidden_layers=1 rms_norm_eps=1e-6"""
    )
    rope = {"mrope_interleaved": True, "mrope_section": [11, 11, 10], "rope_type": "default"}
    text |= {
        "model_type": "qwen3_5_moe_text",
        "attn_output_gate": True,
        "mlp_only_layers": [],
        "layer_types": [LINEAR, LINEAR, LINEAR, FULL],
        "rope_parameters": rope | settings("rope_theta=10000000 partial_rotary_factor=0.25"),
    }
    classes, root = ["Qwen3_5MoeForConditionalGeneration"], "model.language_model."
    stored = tensors("", "lm_head.weight=248320x3072 mtp.fc.weight=3072x6144")
    stored |= tensors("model.visual.", "merger.linear_fc1.weight=4608x4608")
    stored |= tensors(root, "embed_tokens.weight=248320x3072 norm.weight=3072")
    every = """input_layernorm.weight=3072 post_attention_layernorm.weight=3072
        mlp.gate.weight=256x3072 mlp.experts.gate_up_proj=256x2048x3072
        mlp.experts.down_proj=256x3072x1024 mlp.shared_expert_gate.weight=1x3072
        mlp.shared_expert.gate_proj.weight=1024x3072 mlp.shared_expert.up_proj.weight=1024x3072
        mlp.shared_expert.down_proj.weight=3072x1024"""
    linear = """linear_attn.A_log=64 linear_attn.dt_bias=64 linear_attn.conv1d.weight=12288x1x4
        linear_attn.in_proj_qkv.weight=12288x3072 linear_attn.in_proj_z.weight=8192x3072
        linear_attn.in_proj_a.weight=64x3072 linear_attn.in_proj_b.weight=64x3072
        linear_attn.norm.weight=128 linear_attn.out_proj.weight=3072x8192"""
    full = """self_attn.q_proj.weight=16384x3072 self_attn.k_proj.weight=512x3072
        self_attn.v_proj.weight=512x3072 self_attn.o_proj.weight=3072x8192
        self_attn.q_norm.weight=256 self_attn.k_norm.weight=256"""
    stored |= tensors(root, every, range(4)) | tensors(root, linear, range(3))
    config = {"model_type": "qwen3_5_moe", "architectures": classes, "text_config": text}
    return config, stored | tensors(root, full, [3])


def gemma4(text, period, shapes_of_layer, more=""):
    kinds = [SLIDING if (n + 1) % period else FULL for n in range(text["num_hidden_layers"])]
    far = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
    text |= settings(
        "head_dim=256 global_head_dim=512 vocab_size=262144 final_logit_softcapping=30"
    )
    text |= {
        "model_type": "gemma4_text",
        "layer_types": kinds,
        "rope_parameters": {FULL: far, SLIDING: {"rope_type": "default", "rope_theta": 1e4}},
    }
    root, width = "model.language_model.", text["hidden_size"]
    stored = tensors(root, f"embed_tokens.weight=262144x{width} norm.weight={width} {more}")
    stored |= tensors("model.", f"embed_vision.embedding_projection.weight={width}x768")
    for n, kind in enumerate(kinds):
        head, heads = 256 if kind == SLIDING else 512, text["num_attention_heads"]
        every = f"""input_layernorm.weight={width} post_attention_layernorm.weight={width}
            pre_feedforward_layernorm.weight={width} post_feedforward_layernorm.weight={width}
            self_attn.q_proj.weight={heads * head}x{width} self_attn.q_norm.weight={head}
            self_attn.o_proj.weight={width}x{heads * head} self_attn.k_norm.weight={head}
            layer_scalar=1 {shapes_of_layer(n, head)}"""
        stored |= tensors(root, every, [n])
    classes = ["Gemma4ForConditionalGeneration"]
    return {"model_type": "gemma4", "architectures": classes, "text_config": text}, stored


def gemma4_e2b():
    def layer(n, head):
        inner = 6144 if n < 15 else 12288
        return f"""self_attn.k_proj.weight={head}x1536 self_attn.v_proj.weight={head}x1536
            mlp.gate_proj.weight={inner}x1536 mlp.up_proj.weight={inner}x1536
            mlp.down_proj.weight=1536x{inner} per_layer_input_gate.weight=256x1536
            per_layer_projection.weight=1536x256 post_per_layer_input_norm.weight=1536"""

    text = settings(
        """hidden_size=1536 intermediate_size=6144 num_hidden_layers=35 num_attention_heads=8
        num_key_value_heads=1 num_kv_shared_layers=20 hidden_size_per_layer_input=256
        sliding_window=512"""
    )
    more = """embed_tokens_per_layer.weight=262144x8960 per_layer_model_projection.weight=8960x1536
        per_layer_projection_norm.weight=256"""
    return gemma4(text | {"use_double_wide_mlp": True}, 5, layer, more)


def gemma4_26b():
    """Its first six layers."""

    def layer(_, head):
        sliding = "self_attn.k_proj.weight=2048x2816 self_attn.v_proj.weight=2048x2816"
        return f"""{sliding if head == 256 else "self_attn.k_proj.weight=1024x2816"}
            mlp.gate_proj.weight=2112x2816 mlp.up_proj.weight=2112x2816
            mlp.down_proj.weight=2816x2112 router.proj.weight=128x2816 router.scale=2816
            router.per_expert_scale=128 experts.gate_up_proj=128x1408x2816
            experts.down_proj=128x2816x704 pre_feedforward_layernorm_2.weight=2816
            post_feedforward_layernorm_1.weight=2816 post_feedforward_layernorm_2.weight=2816"""

    text = settings(
        """hidden_size=2816 intermediate_size=2112 num_hidden_layers=6 num_attention_heads=16
        num_key_value_heads=8 num_global_key_value_heads=2 num_kv_shared_layers=0
        hidden_size_per_layer_input=0 sliding_window=1024 num_experts=128 top_k_experts=8
        moe_intermediate_size=704"""
    )
    flags = {"attention_k_eq_v": True, "enable_moe_block": True}
    return gemma4(text | flags | {"use_bidirectional_attention": "vision"}, 6, layer)


def gpt_oss_20b():
    """As the reader of MXFP4 hands it over."""
    config = settings(
        """hidden_size=2880 intermediate_size=2880 num_hidden_layers=24 head_dim=64
        num_attention_heads=64 num_key_value_heads=8 num_local_experts=32 num_experts_per_tok=4
        experts_per_token=4 initial_context_length=4096 rope_theta=150000 sliding_window=128
        swiglu_limit=7.0 vocab_size=201088"""
    )
    yarn = settings(
        "beta_fast=32.0 beta_slow=1.0 factor=32.0 original_max_position_embeddings=4096"
    )
    config |= {
        "model_type": "gpt_oss",
        "layer_types": [SLIDING, FULL] * 12,
        "rope_scaling": yarn | {"rope_type": "yarn", "truncate": False},
    }
    every = """input_layernorm.weight=2880 post_attention_layernorm.weight=2880 self_attn.sinks=64
        self_attn.q_proj.weight=4096x2880 self_attn.q_proj.bias=4096 self_attn.k_proj.bias=512
        self_attn.k_proj.weight=512x2880 self_attn.v_proj.weight=512x2880 self_attn.v_proj.bias=512
        self_attn.o_proj.weight=2880x4096 self_attn.o_proj.bias=2880 mlp.router.weight=32x2880
        mlp.router.bias=32 mlp.experts.gate_up_proj=32x2880x5760 mlp.experts.down_proj=32x2880x2880
        mlp.experts.gate_up_proj_bias=32x5760 mlp.experts.down_proj_bias=32x2880"""
    ends = "model.embed_tokens.weight=201088x2880 model.norm.weight=2880 lm_head.weight=201088x2880"
    return config, tensors("", ends) | tensors("model.", every, range(24))


def nemotron_3_nano():
    """Its first six blocks."""
    config = settings(
        """hidden_size=2688 head_dim=128 num_attention_heads=32 num_key_value_heads=2 conv_kernel=4
        expand=2 intermediate_size=1856 mamba_head_dim=64 mamba_num_heads=64 n_groups=8 n_group=1
        moe_intermediate_size=1856 moe_shared_expert_intermediate_size=3712 n_routed_experts=128
        n_shared_experts=1 num_experts_per_tok=6 routed_scaling_factor=2.5 ssm_state_size=128
        topk_group=1 vocab_size=131072 rope_theta=10000 partial_rotary_factor=1.0"""
    )
    config |= {
        "model_type": "nemotron_h",
        "auto_map": {"AutoModelForCausalLM": "modeling_nemotron_h.NemotronHForCausalLM"},
        "hybrid_override_pattern": "MEMEM*",
        "sliding_window": None,
    }
    mamba = """mixer.in_proj.weight=10304x2688 mixer.conv1d.weight=6144x1x4 mixer.conv1d.bias=6144
        mixer.A_log=64 mixer.D=64 mixer.dt_bias=64 mixer.norm.weight=4096
        mixer.out_proj.weight=2688x4096"""
    sparse = """mixer.gate.weight=128x2688 mixer.gate.e_score_correction_bias=128
        mixer.shared_experts.up_proj.weight=3712x2688
        mixer.shared_experts.down_proj.weight=2688x3712"""
    for n in range(128):
        sparse += f" mixer.experts.{n}.up_proj.weight=1856x2688"
        sparse += f" mixer.experts.{n}.down_proj.weight=2688x1856"
    attention = """mixer.q_proj.weight=4096x2688 mixer.k_proj.weight=256x2688
        mixer.v_proj.weight=256x2688 mixer.o_proj.weight=2688x4096"""
    stored = tensors("backbone.", "embeddings.weight=131072x2688 norm_f.weight=2688")
    stored |= tensors("", "lm_head.weight=131072x2688")
    for text, layers in ((mamba, [0, 2, 4]), (sparse, [1, 3]), (attention, [5])):
        stored |= tensors("backbone.", f"norm.weight=2688 {text}", layers)
    return config, stored


def lfm2_350m():
    config = settings(
        """hidden_size=1024 block_ff_dim=6656 block_multiple_of=256 block_ffn_dim_multiplier=1.0
        conv_L_cache=3 num_attention_heads=16 num_key_value_heads=8 num_hidden_layers=16
        vocab_size=65536 norm_eps=1e-5 rope_theta=1e6"""
    )
    attending = [2, 5, 8, 10, 12, 14]
    config |= {"model_type": "lfm2", "full_attn_idxs": attending, "tie_embedding": True}
    every = """operator_norm.weight=1024 ffn_norm.weight=1024 feed_forward.w1.weight=4608x1024
        feed_forward.w3.weight=4608x1024 feed_forward.w2.weight=1024x4608"""
    conv = "conv.conv.weight=1024x1x3 conv.in_proj.weight=3072x1024 conv.out_proj.weight=1024x1024"
    attention = """self_attn.q_proj.weight=1024x1024 self_attn.k_proj.weight=512x1024
        self_attn.v_proj.weight=512x1024 self_attn.out_proj.weight=1024x1024
        self_attn.q_layernorm.weight=64 self_attn.k_layernorm.weight=64"""
    stored = tensors("model.", "embed_tokens.weight=65536x1024 embedding_norm.weight=1024")
    for n in range(16):
        stored |= tensors("model.", f"{every} {attention if n in attending else conv}", [n])
    return config, stored


@pytest.mark.parametrize(
    ("model", "caches", "states", "parameters"),
    [
        (qwen3_5_122b, 1, 12, None),
        (gemma4_e2b, 15, 0, None),
        (gemma4_26b, 6, 0, None),
        (gpt_oss_20b, 24, 0, 20_914_757_184),
        (nemotron_3_nano, 1, 12, None),
        (lfm2_350m, 6, 10, 354_483_968),
    ],
)
def test_every_tensor_has_its_place(model, caches, states, parameters):
    config, shapes = model()
    # Only the tables are read, to be hashed, so one number stands in for any tensor's values.
    stored = {
        name: Tensor(name, shape, "float32", lambda: np.zeros((1, 1), np.float32))
        for name, shape in shapes.items()
    }
    graph = assemble(translate(config), stored, name=model.__name__, form="plain").graph()
    verify(graph)
    assert (len(graph.info.main.kv), len(graph.info.main.states)) == (caches, states)
    assert parameters in (None, graph.info.parameters)
