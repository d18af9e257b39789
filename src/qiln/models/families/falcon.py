"""Falcon, in its three layouts: one KV head (7B), groups of them (40B, 11B), and ALiBi (RW)."""

from dataclasses import replace

from qiln.models import parts
from qiln.models.config import Config
from qiln.models.names import Fused, NormNames, WeightNames
from qiln.models.parts import Described
from qiln.models.rope import read_rope
from qiln.models.spec import AlibiSpec, AttentionSpec

_NAMES = WeightNames(
    root="transformer",
    embedding="word_embeddings",
    final_norm="ln_f",
    layers="h",
    out="self_attention.dense",
    up="mlp.dense_h_to_4h",
    down="mlp.dense_4h_to_h",
)


def falcon(config: Config) -> Described:
    parts.set_sizes(config, vocab=65024, width=4544, layers=32, heads=71, context=2048)
    config.set_defaults(activation="gelu", layer_norm_epsilon=1e-5, rope_theta=1e4)
    config.set_defaults(multi_query=True, parallel_attn=True, tie_word_embeddings=True)
    config.set_spellings(hidden_size=("n_embed", "hidden_size"))
    grouped, parallel = config.flag("new_decoder_architecture"), config.flag("parallel_attn")
    norm_count = config.optional_size("num_ln_in_parallel_attn", most=2) or 1 + grouped
    if grouped and not parallel:
        config.reject("parallel_attn", "true with new_decoder_architecture")
    if parallel and norm_count == 2 and not grouped:
        config.reject("num_ln_in_parallel_attn", "1 without new_decoder_architecture")

    norm = parts.layer_norm(config, "layer_norm_epsilon")
    attention = _attention(config, grouped)
    mlp = parts.fourfold_mlp(config, "ffn_hidden_size", "activation", bias=config.flag("bias"))
    fused = Fused("self_attention.query_key_value", groups=attention.kv_heads)
    layer, names = parts.serial_layer(attention, mlp, norm), replace(_NAMES, fused=(fused,))
    if parallel and norm_count == 1:
        layer = parts.parallel_layer(attention, mlp, norm)
    elif parallel:
        layer = replace(layer, parallel=True)
        names = replace(names, attention_norms=NormNames("ln_attn"), mlp_norms=NormNames("ln_mlp"))
    return parts.decoder(config, layer, norm), names


def _attention(config: Config, grouped: bool) -> AttentionSpec:
    kv_heads = 1 if config.flag("multi_query") else None
    if grouped:
        kv_heads = parts.kv_head_count(config, "num_kv_heads")
    attention = parts.even_heads(config, bias=config.flag("bias"), kv_heads=kv_heads)
    if config.flag("alibi"):
        alibi = AlibiSpec(parts.alibi_slopes(attention.heads), attention.scale, bfloat16=True)
        return replace(attention, alibi=alibi)
    return replace(attention, rope=read_rope(config, attention.head_dim))
