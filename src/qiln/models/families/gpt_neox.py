"""GPT-NeoX, which Pythia uses."""

from dataclasses import replace

from qiln.info import ModuleNames
from qiln.models import parts
from qiln.models.config import Config
from qiln.models.names import Fused, WeightNames
from qiln.models.parts import Described
from qiln.models.rope import read_rope


def gpt_neox(config: Config) -> Described:
    parts.set_sizes(config, vocab=50432, width=6144, layers=44, heads=64, context=2048)
    config.set_defaults(intermediate_size=24576, hidden_act="gelu", layer_norm_eps=1e-5)
    config.set_defaults(rope_theta=1e4, partial_rotary_factor=0.25)
    config.set_defaults(attention_bias=True, use_parallel_residual=True)
    config.set_spellings(rope_theta=("rotary_emb_base",), partial_rotary_factor=("rotary_pct",))
    norm = parts.layer_norm(config, "layer_norm_eps")
    attention = parts.even_heads(config, bias=config.flag("attention_bias"))
    attention = replace(attention, rope=read_rope(config, attention.head_dim, partial=True))
    layer = parts.serial_layer(attention, parts.mlp(config, gated=False, bias=True), norm)
    layer = replace(layer, parallel=config.flag("use_parallel_residual"))
    names = WeightNames(
        head="embed_out",
        root="gpt_neox",
        embedding="embed_in",
        final_norm="final_layer_norm",
        fused=(Fused("attention.query_key_value", groups=attention.heads),),
        out="attention.dense",
        up="mlp.dense_h_to_4h",
        down="mlp.dense_4h_to_h",
        buffers=("rotary_emb.inv_freq", "attention.bias", "attention.masked_bias"),
        modules=ModuleNames(((".embed_out.", ".lm_head."),)),
    )
    return parts.decoder(config, layer, norm), names
