"""Muse Glimmer: sandwich norms, gated attention, and no RoPE in the layers that see everything."""

from dataclasses import replace

from qiln.models import parts
from qiln.models.config import Config
from qiln.models.names import NormNames, WeightNames
from qiln.models.parts import Described
from qiln.models.spec import BranchNorms, LayerSpec

_NAMES = WeightNames(
    attention_norms=NormNames("input_layernorm", "post_attention_layernorm"),
    mlp_norms=NormNames("pre_feedforward_layernorm", "post_feedforward_layernorm"),
    output_gate="self_attn.gate_proj",
)


def muse_glimmer_text(config: Config) -> Described:
    parts.set_sizes(config, vocab=202048, width=6656, layers=52, heads=32, context=131072)
    config.set_spellings(hidden_act=("hidden_activation",))
    config.set_defaults(intermediate_size=19968, num_key_value_heads=2, head_dim=128)
    config.set_defaults(hidden_act="silu", rms_norm_eps=1e-5, post_norm_eps=1e-8, rope_theta=1e4)
    config.set_defaults(sliding_window=2048, final_logit_softcapping=20.0, qk_scale_factor=3.87)
    config.set_defaults(output_multiplier=26**-0.5)
    norm = parts.rms_norm(config)
    bare, centred = replace(norm, gain=False), replace(norm, gain_offset=1.0)
    norms = BranchNorms(centred, replace(centred, eps=config.number("post_norm_eps")))
    attention = parts.rotary_attention(config, bias=config.flag("attention_bias"))
    scale = attention.scale * config.number("qk_scale_factor")
    attention = replace(attention, scale=scale, qk_norm=bare, output_gate="column")
    layer = LayerSpec(replace(attention, unbiased_gate=True), parts.mlp(config), norms, norms)

    count = parts.layer_count(config)
    local = [(count - 1 - index) % 4 > 0 for index in range(count)]
    rotates = config.sequence("layer_rope_theta") or local  # only whether an entry is zero counts
    if len(rotates) < count:
        config.reject("layer_rope_theta", f"a list with an entry for each of the {count} layers")
    layers = [
        parts.with_attention(
            layer,
            window=config.size("sliding_window") if slides else None,
            rope=attention.rope if rotates[index] else None,
        )
        for index, slides in enumerate(parts.sliding_layers(config, local.__getitem__))
    ]
    spec = parts.decoder(config, layers, norm)
    head = replace(
        spec.head,
        scale=config.number("output_multiplier"),
        soft_cap=config.number("final_logit_softcapping"),
    )
    return replace(spec, embedding=replace(spec.embedding, norm=bare), head=head), _NAMES
