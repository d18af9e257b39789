"""MPT."""

from dataclasses import replace

from qiln.models import parts
from qiln.models.config import Config
from qiln.models.names import Fused, NormNames, WeightNames
from qiln.models.parts import Described
from qiln.models.spec import AlibiSpec, MlpSpec, NormSpec

_NAMES = WeightNames(
    root="transformer",
    embedding="wte",
    final_norm="norm_f",
    layers="blocks",
    attention_norms=NormNames("norm_1"),
    fused=(Fused("attn.Wqkv"),),
    out="attn.out_proj",
    mlp_norms=NormNames("norm_2"),
    up="ffn.up_proj",
    down="ffn.down_proj",
)


def mpt(config: Config) -> Described:
    parts.set_sizes(config, vocab=50368, width=2048, layers=24, heads=16, context=2048)
    config.set_defaults(layer_norm_epsilon=1e-5, tie_word_embeddings=True)
    config.set_spellings(
        hidden_size=("hidden_size", "d_model"),
        num_hidden_layers=("num_hidden_layers", "n_layers"),
        num_attention_heads=("num_attention_heads", "n_heads"),
        max_position_embeddings=("max_seq_len",),
    )
    settings = config.section("attn_config")
    _refuse_what_only_remote_code_does(config, settings)
    attention = parts.even_heads(config, bias=False)
    attention = replace(
        attention,
        scale=settings.optional_number("softmax_scale") or attention.scale,
        qkv_clip=settings.number("clip_qkv") if settings.get("clip_qkv") else None,
        alibi=AlibiSpec(parts.alibi_slopes(attention.heads)),
    )
    norm = NormSpec("layer", config.number("layer_norm_epsilon"))
    mlp = MlpSpec(4 * config.size("hidden_size"), "gelu", gated=False)
    return parts.decoder(config, parts.serial_layer(attention, mlp, norm), norm), _NAMES


def _refuse_what_only_remote_code_does(config: Config, attention: Config) -> None:
    """transformers ignores these, so it and the checkpoint's own code would disagree."""
    config.require("expansion_ratio", 4)
    config.require("no_bias", True)
    config.require("logit_scale", 1)
    config.require("norm_type", "low_precision_layernorm", "layernorm")
    config.section("ffn_config").require("ffn_type", "mptmlp")
    attention.require("attn_type", "multihead_attention")
    attention.require("alibi", True)
    attention.require("alibi_bias_max", 8)
    attention.require("sliding_window_size", -1)
    for key in ("qk_ln", "qk_gn", "prefix_lm", "rope"):
        attention.require(key, False)
